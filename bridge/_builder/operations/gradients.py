"""Shared operations that decide where gradients go."""

import torch

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Constant, Kind, Value
from bridge._builder.recorder.record import T, rerouted
from bridge._runtime import gradients


def may_have_gradient(x: Value) -> bool:
    """False for integers, for numbers made from sizes, and for constants that are never trained."""
    while x.op in (*vocabulary.CASTS, torch.broadcast_to) and x.dtype.is_floating_point:
        x = x.args[0]
    is_fixed = x.kind < Kind.FROZEN if isinstance(x, Constant) else x.items is not None
    return (x.dtype.is_floating_point or x.dtype.is_complex) and not is_fixed


def stop_gradient(x: Value) -> Value:
    if x.dtype.is_complex:
        return T.complex(stop_gradient(T.real(x)), stop_gradient(T.imag(x)))
    return rerouted(torch.detach, x) if may_have_gradient(x) and x.op is not torch.detach else x


def with_slopes(y: Value, *slopes: tuple[Value, Value]) -> Value:
    """`y`, whose gradient goes only to the first of each pair, times the second."""
    y = stop_gradient(y)
    for x, slope in slopes:
        y = rerouted(gradients.with_slope, y, x, slope) if may_have_gradient(x) else y
    return y
