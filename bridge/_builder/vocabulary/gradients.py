"""Calls that differ from a plainer one only in their gradient."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from bridge._builder.graph.nodes import Type, Value
from bridge._builder.vocabulary.rules import broadcast_dims, float_dtype, types
from bridge._runtime import gradients


@types(torch.detach, F.relu6, gradients.sqrt, gradients.rsqrt, gradients.reciprocal)
def _unary(x: Value) -> Type:
    return Type(float_dtype(x), x.dims)


@types(gradients.elu)
def _elu(x: Value, alpha: float, /) -> Type:
    return _unary(x)


@types(torch.clamp_min, torch.clamp_max)
def _bounded(x: Value, bound: Value, /) -> Type:
    """At a tie `x` gets the whole gradient, which `torch.maximum` and `torch.minimum` would halve."""
    return Type(float_dtype(x, bound), broadcast_dims(x, bound))


@types(gradients.with_slope)
def _with_slope(y: Value, x: Value, slope: Value) -> Type:
    return _unary(y)


@types(gradients.refuse)
def _refuse(y: Value, sources: Sequence[Value], message: str) -> Type:
    return _unary(y)
