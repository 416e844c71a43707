"""Rules for the steps between real numbers and the integers that stand for them."""

import math
from typing import Any

import torch

from bridge._builder.graph.nodes import Value
from bridge._builder.operations.quantization import levels_of
from bridge._builder.vocabulary import SHIFTS
from bridge._native import tensors
from bridge._native.emitters.elements import EXACT, WHOLE
from bridge._native.scheduling.rules import NO_EMITTER, Call, native, unless_float32
from bridge._native.scheduling.schedule import Schedule, is_evenly_dequantised
from bridge._native.tensors import PRODUCT, Formula, Tensor, number_in
from bridge._runtime import int8
from bridge._runtime.quantization import LEVELS, dequantize, quantize, requantize

_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number, with ties to even
_KEEPING_FINITE = (PRODUCT, torch.Tensor.to, torch.add, torch.mul, torch.maximum, torch.minimum)


def _unless_plain_levels(scale: Value, zero: Value | None, levels: str, ties: str = "even") -> str | None:
    is_plain = LEVELS[levels].dtype in (torch.int8, torch.uint8, torch.int16) and ties in ("even", "any")
    return unless_float32(scale) or (None if is_plain else NO_EMITTER)


@native(quantize, unless=lambda x, *grid, **ties: unless_float32(x) or _unless_plain_levels(*grid, **ties))
def _quantize(s: Schedule, node: Call, x: Tensor, scale: Tensor, zero: Any, levels: str, **_: Any) -> Tensor:
    grid = [number_in(scale), 0 if zero is None else number_in(zero)]
    q, *own = x.operands if is_evenly_dequantised(x) else [x]
    if levels == levels_of(q.dtype) and list(map(number_in, own)) == grid:
        return s.broadcast(q, node.shape)
    ops, step = {part.op for part in tensors.parts(x)}, number_in(scale)
    # A product rounds in its own order anyway. Elsewhere an inverse would move ties that eager mode keeps.
    is_fresh = PRODUCT in ops and not any(p.op is dequantize or p.detail == EXACT for p in tensors.parts(x))
    if not (is_fresh and step and 1e-30 < abs(step) < 1e30):
        return _nearest(s, node, s.apply(torch.div, x, scale), zero, levels)
    has_floats = any(view.dtype.is_floating_point and not view.is_constant for view in tensors.views_in(x))
    is_finite = not has_floats and ops.issubset(_KEEPING_FINITE)
    return _nearest(s, node, s.apply(torch.mul, x, 1 / step), zero, levels, is_finite)


@native(requantize, unless=lambda sums, *grid, units: _unless_plain_levels(*grid))
def _requantize(s: Schedule, node: Call, sums: Tensor, scale: Tensor, *grid: Any, **_: Any) -> Tensor:
    return _nearest(s, node, s.apply(torch.mul, s.cast(sums, scale.dtype), scale), *grid)


def _nearest(
    s: Schedule, node: Call, steps: Tensor, zero: Tensor | None, levels: str, is_finite: bool = False
) -> Tensor:
    _, lowest, highest = LEVELS[levels]

    def within(x: Tensor, low: float, high: float) -> Tensor:
        return s.apply(torch.minimum, s.apply(torch.maximum, x, low), high)

    steps, offset = s.broadcast(steps, node.shape), 0 if zero is None else number_in(zero)
    if zero is None or (isinstance(offset, int) and lowest <= offset <= highest):
        held = within(steps, lowest - offset, highest - offset)
        whole = s.apply(torch.sub, s.apply(torch.add, held, _ROUNDER), _ROUNDER - offset)
        return Formula(torch.Tensor.to, [whole], node.dtype, WHOLE if is_finite else None)
    shifted = s.apply(torch.add, s.apply(torch.round, steps), s.cast(zero, steps.dtype))
    return s.cast(within(shifted, lowest, highest), node.dtype)


@native(*SHIFTS, unless=lambda x, _: None if x.dtype in (torch.int32, torch.int64) else NO_EMITTER)
def _shift(s: Schedule, node: Call, x: Tensor, count: Tensor) -> Tensor:
    """In torch, a count that is negative or too large shifts every bit out."""
    last = 8 * x.dtype.itemsize - 1
    if tensors.is_constant(count) and 0 <= count.array().min() <= count.array().max() <= last:
        return s.apply(node.op, x, count)
    fits = s.apply(torch.eq, count, s.apply(torch.bitwise_and, count, last))
    y = s.apply(node.op, x, s.apply(torch.where, fits, count, last))
    return y if node.op is torch.bitwise_right_shift else s.apply(torch.where, fits, y, 0)


@native(dequantize)
def _dequantize(s: Schedule, node: Call, q: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return s.apply(dequantize, q, scale, zero or tensors.filled(0, q.dtype), dtype=node.dtype)


@native(int8.round_rows, unless=unless_float32)
def _round_rows(s: Schedule, node: Call, x: Tensor, dims: list[int]) -> Tensor:
    """Its decomposition would hide the integers from the product that follows."""
    peak = s.held(s.reduced(torch.maximum, s.apply(torch.abs, x := s.held(x)), dims))
    inverse = s.apply(torch.mul, s.apply(torch.reciprocal, peak), 127)
    scaled = s.apply(torch.mul, x, s.apply(torch.where, s.apply(torch.lt, inverse, math.inf), inverse, 0))
    size = s.apply(torch.floor, s.apply(torch.add, s.apply(torch.abs, scaled), 0.5))
    levels = s.apply(torch.where, s.apply(torch.lt, scaled, 0), s.apply(torch.neg, size), size)
    scale = s.apply(torch.add, s.apply(torch.div, peak, 127), s.apply(torch.sub, peak, peak))  # or NaN
    return _dequantize(s, node, s.cast(levels, torch.int8), s.held(scale), None)
