"""Rules for quantisation, and products with int8 weights."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge._builder.graph.nodes import Value
from bridge._native import tensors
from bridge._native.emitters.elements import WHOLE
from bridge._native.scheduling.movement import Padded, filled_in
from bridge._native.scheduling.rules import NO_EMITTER, native, unless_float32
from bridge._native.scheduling.schedule import Schedule
from bridge._native.scheduling.windows import Windows
from bridge._native.tensors import PRODUCT, Formula, Tensor, View, number_in
from bridge._runtime import int8
from bridge._runtime.quantization import LEVELS, dequantize, quantize

# With so few rows and so many weights a product waits for memory, so its weights stay int8.
_FEW_ROWS, _MANY_WEIGHTS = 4, 8192
_MOST_ROWS_IN_DIGITS = 2
_MOST_INTEGER_TERMS = 2**31 // (255 * 128) - 1
_ROUNDER = 1.5 * 2**23  # adding it leaves a whole number, with ties to even
_KEEPING_FINITE = (PRODUCT, torch.Tensor.to, torch.add, torch.mul, torch.maximum, torch.minimum)


class _Weights(NamedTuple):
    values: np.ndarray  # int8, [outputs, ...]
    scale: np.ndarray  # for each output


def _unless_plain_levels(x: Value, scale: Value, zero: Value | None, levels: str, ties: str) -> str | None:
    is_narrow = LEVELS[levels].dtype in (torch.int8, torch.uint8, torch.int16)
    return (
        unless_float32(x)
        or unless_float32(scale)
        or (None if is_narrow and ties in ("even", "any") else NO_EMITTER)
    )


@native(quantize, unless=_unless_plain_levels)
def _quantize(s: Schedule, node: Value, x: Tensor, scale: Tensor, zero: Any, levels: str, **_: Any) -> Tensor:
    _, lowest, highest = LEVELS[levels]  # type: ignore[assignment]
    products, step = tensors.products_in(x), number_in(scale)
    # A product rounds in its own order anyway. Elsewhere an inverse would move ties that eager mode keeps.
    is_fresh = products and all(part.op is not dequantize for part in tensors.parts(x))
    is_inverted = is_fresh and step and 1e-30 < abs(step) < 1e30
    steps = s.apply(torch.mul, x, 1 / step) if is_inverted else s.apply(torch.div, x, scale)
    offset = 0 if zero is None else number_in(zero)
    if offset is None:
        whole = s.apply(torch.add, s.apply(torch.round, steps), s.cast(zero, steps.dtype))
        whole = s.apply(torch.minimum, s.apply(torch.maximum, whole, lowest), highest)
    else:
        held = s.apply(torch.minimum, s.apply(torch.maximum, steps, lowest - offset), highest - offset)
        whole = s.apply(torch.sub, s.apply(torch.add, held, _ROUNDER), _ROUNDER - offset)
    has_floats = any(view.dtype.is_floating_point and not view.is_constant for view in tensors.views_in(x))
    is_finite = (
        is_inverted and not has_floats and all(part.op in _KEEPING_FINITE for part in tensors.parts(x))
    )
    return Formula(torch.Tensor.to, [whole], node.dtype, WHOLE if is_finite else None)


@native(dequantize)
def _dequantize(s: Schedule, node: Value, q: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return s.apply(dequantize, q, scale, zero or tensors.filled(0, q.dtype), dtype=node.dtype)


@native(int8.round_rows, unless=unless_float32)
def _round_rows(s: Schedule, node: Value, x: Tensor, dims: list[int]) -> Tensor:
    """Its decomposition would hide the integers from the product that follows."""
    peak = s.held(s.reduced(torch.maximum, s.apply(torch.abs, x := s.held(x)), dims))
    inverse = s.apply(torch.mul, s.apply(torch.reciprocal, peak), 127)
    scaled = s.apply(torch.mul, x, s.apply(torch.where, s.apply(torch.lt, inverse, math.inf), inverse, 0))
    size = s.apply(torch.floor, s.apply(torch.add, s.apply(torch.abs, scaled), 0.5))
    levels = s.apply(torch.where, s.apply(torch.lt, scaled, 0), s.apply(torch.neg, size), size)
    scale = s.apply(torch.add, s.apply(torch.div, peak, 127), s.apply(torch.sub, peak, peak))  # or NaN
    return _dequantize(s, node, s.cast(levels, torch.int8), s.held(scale), None)


def folded(x: Tensor) -> Tensor:
    """A constant in place of the dequantisation of constants."""
    if (grid := _constant_grid(x)) is None:
        return x
    q, scale, zero = (part.array() for part in grid)
    return tensors.constant(np.asarray((q.astype(scale.dtype) - zero.astype(scale.dtype)) * scale))


def _constant_grid(x: Any) -> tuple[View, ...] | None:
    is_grid = isinstance(x, Formula) and x.op is dequantize
    return x.operands if is_grid and all(isinstance(p, View) and p.is_constant for p in x.operands) else None


def int8_product(s: Schedule, windows: Windows, w: Tensor) -> Tensor | None:
    """None if float weights serve as well."""
    if (weights := _int8_weights(w)) is None:
        return None
    x, terms = windows.x.inner, weights.values[0].size
    is_dense = windows.groups == 1 and w.shape[0] > 1 and terms <= _MOST_INTEGER_TERMS
    if is_dense and isinstance(x, Formula) and x.op is dequantize and _has_one_grid(windows, *x.operands):
        q, scale, zero = x.operands
        sums = s.cast(_integer_sums(s, windows, q, number_in(zero), weights.values), torch.float32)
        if (step := number_in(scale)) is not None:
            return s.apply(torch.mul, sums, windows.by_output(weights.scale * np.float32(step)))
        return s.apply(torch.mul, s.apply(torch.mul, sums, _by_row(scale)), windows.by_output(weights.scale))
    if windows.rows > _FEW_ROWS or weights.values.size < _MANY_WEIGHTS:
        return None
    if is_dense and windows.is_pointwise and s.target.dot.depth == 4 and windows.rows <= _MOST_ROWS_IN_DIGITS:
        sums = _in_digits(s, windows, weights.values)
    else:
        sums = windows.float_product(s, tensors.constant(weights.values))
    return s.apply(torch.mul, sums, windows.by_output(weights.scale))


def _int8_weights(w: Tensor) -> _Weights | None:
    if (grid := _constant_grid(w)) is None or grid[0].dtype not in (torch.int8, torch.uint8):
        return None
    q, scale, zero = grid
    centred = q.array() if zero.number == 0 else q.array().astype(np.int16) - zero.array()
    scales = scale.array()[(slice(None), *[0] * (len(w.shape) - 1))]
    if any(scale.strides[1:]) or not -128 <= centred.min() <= centred.max() <= 127 or not scales.all():
        return None
    return _Weights(centred.astype(np.int8, copy=False), scales)


def _has_one_grid(windows: Windows, q: Tensor, scale: Tensor, zero: Tensor) -> bool:
    """For all that a result sums. A scale may still follow the rows of a linear layer."""
    if q.dtype not in (torch.int8, torch.uint8) or not isinstance(scale, View) or zero.dtype != q.dtype:
        return False
    by_row = windows.is_pointwise and not scale.strides[1]
    return number_in(zero) is not None and (by_row or scale.number is not None)


def _by_row(x: Any) -> Tensor:
    """What is the same for all of an input's channels, to broadcast against the results."""
    return tensors.reshaped(tensors.sliced(x, {1: range(1)}), [x.shape[0], 1, 1, *x.shape[2:]])


def _integer_sums(s: Schedule, windows: Windows, q: Tensor, zero: int, weights: np.ndarray) -> Tensor:
    """Of `(q - zero) * weights`, exactly. `q` is shifted into the type that the target multiplies."""
    _, depth, dtype = s.target.dot
    shift = -zero if dtype == torch.int16 else torch.iinfo(dtype).min - torch.iinfo(q.dtype).min
    shifted = s.apply(torch.add, s.cast(q, dtype), shift) if shift else s.cast(q, dtype)
    channels, is_joined = weights.shape[1], weights.ndim > 2 and windows.dilation[-1] == 1
    spare = 0 if channels * (weights.shape[-1] if is_joined else 1) % depth == 0 else -channels % depth
    weights = np.pad(weights, [(0, 0), (0, spare), *[(0, 0)] * (weights.ndim - 2)])
    batch, (before, after), *others = windows.x.widths
    padded = Padded(shifted, [batch, (before, after + spare), *others], zero + shift)
    source = filled_in(s, padded, tensors.new(padded.shape, dtype, windows.channels_last))
    sums = windows.product(source, tensors.constant(weights), torch.int32)
    starts = weights.reshape(len(weights), -1).sum(1, dtype=np.int32) * np.int32(-zero - shift)
    return s.apply(torch.add, sums, windows.by_output(starts)) if starts.any() else sums


def _in_digits(s: Schedule, windows: Windows, weights: np.ndarray) -> Tensor:
    """Float rows at the speed of integer products: each value is four int8 digits of its row's largest.

    A row that is not finite, or whose largest dwarfs most of the others, takes the float product.
    """
    x = s.held(windows.x.inner)
    size = s.apply(torch.abs, x)
    peak = s.held(s.reduced(torch.maximum, size, [1]))
    is_large = s.cast(s.apply(torch.ge, size, s.apply(torch.mul, peak, 2.0**-12)), torch.int32)
    votes = s.apply(
        torch.sub, s.apply(torch.add, is_large, is_large), s.cast(s.apply(torch.ne, x, 0), torch.int32)
    )
    is_ordinary = s.apply(torch.bitwise_and, s.apply(torch.gt, peak, 1e-25), s.apply(torch.lt, peak, 1e25))
    suits = s.apply(torch.bitwise_and, is_ordinary, s.apply(torch.ge, s.reduced(torch.add, votes, [1]), 0))
    y = tensors.new(
        [x.shape[0], 1, len(weights), *x.shape[2:]], x.dtype, [0, 1, *range(3, len(x.shape) + 1), 2]
    )

    def in_digits() -> None:
        whole = s.cast(s.apply(torch.mul, x, s.apply(torch.div, 2.0**30, peak)), torch.int32)
        # Adding 128 to each byte makes the digits balanced, so that their sums do not cancel.
        words = s.copy(s.apply(torch.add, whole, 0x80808080 - 2**32), windows.channels_last)
        digits = View(
            words.buffer, torch.uint8, (*x.shape, 4), (*(4 * stride for stride in words.strides), 1)
        )
        ones = [1] * (len(x.shape) - 1)
        wider = Windows(Padded.by_nothing(digits), (*weights.shape, 1), ones, ones)
        sums = s.held(_integer_sums(s, wider, digits, 128, weights[..., None]))
        total = s.cast(tensors.selected(sums, len(y.shape), 0), y.dtype)
        for place in range(1, 4):
            digit = s.cast(tensors.selected(sums, len(y.shape), place), y.dtype)
            total = s.apply(torch.add, s.apply(torch.mul, total, 2.0**-8), digit)
        s.write([(y, s.apply(torch.mul, total, s.apply(torch.mul, _by_row(peak), 2.0**-6)))])

    def in_floats() -> None:
        s.write([(y, windows._replace(x=Padded.by_nothing(x)).float_product(s, tensors.constant(weights)))])

    s.main.branch(s.held(s.reduced(torch.minimum, suits, range(len(x.shape)))), in_digits, in_floats)
    return y
