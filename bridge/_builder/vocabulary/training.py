"""Type rules for the calls that act only while a module trains."""

from collections.abc import Sequence

import torch.nn.functional as F

from bridge._builder.graph.nodes import Dim, Type, Value
from bridge._builder.vocabulary.rules import RULES, Ints, float_dtype, types
from bridge._runtime import training


@types(training.batch_norm)
def _training_batch_norm(
    x: Value,
    mean: Value,
    var: Value,
    weight: Value,
    bias: Value,
    mask: Value | None = None,
    *,
    eps: float,
    momentum: float,
    unbiased: bool = False,
) -> Type:
    return RULES[F.batch_norm](x, mean, var, weight, bias, eps=eps)


@types(training.refuse)
def _refuse(message: str) -> None:
    return None


@types(training.dropout)
def _dropout(x: Value, rate: float, shared_axes: Ints = ()) -> Type:
    return Type(float_dtype(x), x.dims)


@types(training.dropout_mask)
def _dropout_mask(x: Value, shape: Sequence[Dim], rate: float) -> Type:
    return Type(float_dtype(x), shape)
