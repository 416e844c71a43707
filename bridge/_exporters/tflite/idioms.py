"""Several calls that together are one builtin op. That is faster, and only so can it be an integer op."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Constant, Value
from bridge._builder.graph.constants import number_in
from bridge._builder.graph.sizes import pad_pairs
from bridge._builder.lowering.channels_last import channels_last
from bridge._builder.operations import windows
from bridge._exporters.tflite import layers
from bridge._exporters.tflite.elementwise import BROADCAST_RANK, elementwise
from bridge._exporters.tflite.writer import RULES, Writer
from bridge._runtime import gradients

_ROOTS = (torch.sqrt, gradients.sqrt)
_Idiom = Callable[..., Value | None]


def _idiom(op: Any) -> Callable[[_Idiom], _Idiom]:
    """Tries the function, on floats, before the rule for `op`."""

    def register(function: _Idiom) -> _Idiom:
        plain = RULES[op]

        def rule(w: Writer, *args: Any, **kwargs: Any) -> Any:
            is_plain = w.node.dtype.is_floating_point and not any(kwargs.values())
            found = function(w, *args) if is_plain else None
            return plain(w, *args, **kwargs) if found is None else found

        RULES[op] = rule
        return function

    return register


@_idiom(torch.mul)
def _squared_difference(w: Writer, a: Value, b: Value) -> Value | None:
    return elementwise(w, "SQUARED_DIFFERENCE", *a.args) if a is b and a.op is torch.sub else None


@_idiom(torch.where)
def _prelu(w: Writer, condition: Value, negative: Value, x: Value) -> Value | None:
    if condition.op is not torch.lt or condition.args[0] is not x or number_in(condition.args[1]) != 0:
        return None
    if negative.op is not torch.mul or negative.args[0] is not x or w.node.dims != x.dims:
        return None
    slope = negative.args[1]
    per_channel = slope.ndim and set(slope.shape[:-1]) <= {1}
    return w.op("PRELU", x, slope) if per_channel and x.ndim <= BROADCAST_RANK else None


@_idiom(torch.div)
def _l2_normalization(w: Writer, x: Value, norm: Value) -> Value | None:
    if norm.op is not torch.clamp or norm.args[1:] != (1e-6, None) or norm.args[0].op not in _ROOTS:
        return None
    total = norm.args[0].args[0]
    if total.op is not torch.sum or total.args[1:] not in (((-1,), True), ((x.ndim - 1,), True)):
        return None
    squares = total.args[0].op is torch.mul and total.args[0].args == (x, x)
    return w.op("L2_NORMALIZATION", x) if squares and x.ndim <= BROADCAST_RANK else None


@_idiom(torch.div)
def _same_average_pool(w: Writer, mean: Value, share: Value) -> Value | None:
    """torch cannot pad a pool unevenly, so the mean over a padded input is divided by the share inside."""
    is_pool = mean.op is channels_last and mean.args[1] is functional.avg_pool2d
    if not is_pool or not isinstance(share, Constant):
        return None
    padded, _, kernel, stride, padding = mean.args
    if any(padding) or padded.op is not functional.pad or padded.args[2] != "constant" or padded.args[3]:
        return None
    x, amounts = padded.args[:2]
    if not all(isinstance(size, int) for size in x.shape[1:3]):
        return None
    (top, bottom), (left, right) = pads = windows.same_pads(x.shape[1:3], kernel, stride, [1, 1])
    inside = functional.pad(torch.ones(1, 1, *x.shape[1:3]), list(map(int, (left, right, top, bottom))))
    expected = functional.avg_pool2d(inside, kernel, stride).movedim(1, -1)
    if pad_pairs(x, amounts) != [(0, 0), *pads, (0, 0)] or not share.tensor.equal(expected):
        return None
    return layers.pool(w, "AVERAGE_POOL_2D", x, kernel, stride, layers.SAME)
