"""The quantise and dequantise steps of an integer model: how they are spelled, and how found again.

An integer op is its float op between such steps, so every pass and writer can handle it.
"""

from typing import NamedTuple

import torch

from bridge._builder import vocabulary
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.graph.nodes import Constant, Value
from bridge._builder.operations.tensors import cast
from bridge._builder.recorder.record import T

QUANTIZED_DTYPES = (torch.int8, torch.uint8, torch.int16)


class Grid(NamedTuple):
    """An integer q stands for (q - zero) * scale."""

    dtype: torch.dtype
    scale: float
    zero: int


def quantized(x: Value, grid: Grid) -> Value:
    limits = torch.iinfo(grid.dtype)
    levels = T.round(x / grid.scale) + float(grid.zero)
    return cast(T.clamp(levels, float(limits.min), float(limits.max)), grid.dtype)


def dequantized(q: Value, grid: Grid) -> Value:
    return (cast(q, torch.float32) - literal(float(grid.zero))) * grid.scale


def as_quantized(q: Value) -> tuple[Value, Grid] | None:
    """The arguments of the `quantized` that made `q`."""
    if q.op not in vocabulary.CASTS or q.dtype not in QUANTIZED_DTYPES:
        return None
    clamped, limits = q.args[0], torch.iinfo(q.dtype)
    if clamped.op is not torch.clamp or clamped.args[1:] != (limits.min, limits.max):
        return None
    rounded, zero = _without(torch.add, clamped.args[0], 0.0)
    if rounded.op is not torch.round:
        return None
    x, scale = _without(torch.div, rounded.args[0], 1.0)
    if x is clamped.args[0].args[0]:  # a bare round, whose ties must stay as they are
        return None
    return (x, Grid(q.dtype, scale, int(zero))) if _is_grid(q.dtype, x, scale, zero) else None


def as_dequantized(x: Value) -> tuple[Value, Grid] | None:
    """The arguments of the `dequantized` that made `x`."""
    centred, scale = _without(torch.mul, x, 1.0)
    floats, zero = _without(torch.sub, centred, 0.0)
    if (
        floats is x
        or floats.op not in vocabulary.CASTS
        or (q := floats.args[0]).dtype not in QUANTIZED_DTYPES
    ):
        return None
    return (q, Grid(q.dtype, scale, int(zero))) if _is_grid(q.dtype, x, scale, zero) else None


def _without(op: object, x: Value, neutral: float) -> tuple[Value, float]:
    """The operands of `x` if it is `op` with a number. Such a step is left out when it changes nothing."""
    if x.op is op and not any(x.kwargs.values()) and x.args[0].dims == x.dims:
        number = x.args[1]
        if isinstance(number, Constant) and (number_in(number) is not None or number.dims == ()):
            return x.args[0], number.tensor.item()
    return x, neutral


def _is_grid(dtype: torch.dtype, floats: Value, scale: float, zero: float) -> bool:
    limits = torch.iinfo(dtype)
    fits = zero == 0 if dtype == torch.int16 else zero % 1 == 0 and limits.min <= zero <= limits.max
    return floats.dtype == torch.float32 and 0 < scale < torch.inf and fits
