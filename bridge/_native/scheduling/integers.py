"""Products with 8-bit weights."""

from typing import NamedTuple

import numpy as np
import torch

from bridge._native import tensors
from bridge._native.emitters.elements import EXACT
from bridge._native.scheduling.movement import Padded, filled_in
from bridge._native.scheduling.schedule import Schedule
from bridge._native.scheduling.windows import Windows
from bridge._native.tensors import Formula, Tensor, View, number_in
from bridge._runtime.quantization import dequantize

# With so few rows and so many weights a product waits for memory, so its weights stay int8.
_FEW_ROWS, _MANY_WEIGHTS = 4, 8192
_MOST_ROWS_IN_DIGITS = 2
_MOST_INTEGER_TERMS = 2**31 // (255 * 128) - 1


class _Weights(NamedTuple):
    values: np.ndarray  # int8, [outputs, ...]
    scale: np.ndarray  # for each output


def folded(x: Tensor) -> Tensor:
    """A constant in place of the dequantisation of constants."""
    if (grid := _constant_grid(x)) is None:
        return x
    q, scale, zero = (part.array() for part in grid)
    return tensors.constant(np.asarray((q.astype(scale.dtype) - zero.astype(scale.dtype)) * scale))


def _constant_grid(x: Tensor) -> list[View] | None:
    return x.views if tensors.is_call(x, dequantize) and all(map(tensors.is_constant, x.operands)) else None


def int8_product(s: Schedule, windows: Windows, w: Tensor) -> Tensor | None:
    """None if float weights serve as well."""
    if (weights := _int8_weights(w)) is None:
        return None
    x, terms = windows.x.inner, weights.values[0].size
    is_dense = windows.groups == 1 and w.shape[0] > 1 and terms <= _MOST_INTEGER_TERMS
    if is_dense and tensors.is_call(x, dequantize) and _has_one_grid(windows, *x.operands):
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
    scales = scale._replace(shape=w.shape[:1], strides=scale.strides[:1]).array()
    if any(scale.strides[1:]) or not -128 <= centred.min() <= centred.max() <= 127 or not scales.all():
        return None
    values = centred.astype(np.int8, copy=False)
    return _Weights(values, scales) if values is centred or (values == centred).all() else None


def _has_one_grid(windows: Windows, q: Tensor, scale: Tensor, zero: Tensor) -> bool:
    """For all that a result sums. A scale may still follow the rows of a linear layer."""
    if q.dtype not in (torch.int8, torch.uint8) or not isinstance(scale, View) or zero.dtype != q.dtype:
        return False
    by_row = windows.is_pointwise and not scale.strides[1]
    return number_in(zero) is not None and (by_row or scale.number is not None)


def _by_row(x: Tensor) -> Tensor:
    """What is the same for all of an input's channels, to broadcast against the results."""
    return tensors.reshaped(tensors.sliced(x, {1: range(1)}), [x.shape[0], 1, 1, *x.shape[2:]])


def exact_product(s: Schedule, windows: Windows, zero: Tensor, weights: np.ndarray) -> Tensor:
    """Of `(x - zero) * weights` in int32. Each output's weights span at most 256 values.

    A `zero` that is not one constant needs windows without padding.
    """
    q, known, rows = windows.x.inner, number_in(zero), weights.reshape(len(weights), -1)
    excess = np.maximum(rows.max(1) - 127, 0) + np.minimum(rows.min(1) + 128, 0)  # over int8
    q = s.held(q) if excess.any() or known is None else q
    narrow = (rows - excess[:, None]).astype(np.int8).reshape(weights.shape)
    sums = _integer_sums(s, windows, q, known or 0, narrow)
    if excess.any():
        ones = np.ones_like(narrow[:1])
        totals = _integer_sums(s, windows._replace(weight_shape=ones.shape), q, known or 0, ones)
        sums = s.apply(torch.add, sums, s.apply(torch.mul, totals, windows.by_output(excess)))
    if known is None:
        by_output = windows.by_output(rows.sum(1, dtype=np.int32))
        sums = s.apply(torch.sub, sums, s.apply(torch.mul, s.cast(zero, torch.int32), by_output))
    return Formula(torch.Tensor.to, [sums], torch.int32, EXACT)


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
    is_widened_once = dtype == torch.int16 and windows.rows > _FEW_ROWS
    stored = weights.astype(np.int16) if is_widened_once else weights
    sums = windows.product(source, tensors.constant(stored), torch.int32)
    starts = weights.reshape(len(weights), -1).sum(1, dtype=np.int32) * np.int32(-zero - shift)
    return s.apply(torch.add, sums, windows.by_output(starts)) if starts.any() else sums


def _suits_digits(s: Schedule, x: View, peak: View) -> View:
    """Not if a row is far from ordinary numbers, or if its largest dwarfs most of the others."""
    is_large = s.apply(torch.ge, s.apply(torch.abs, x), s.apply(torch.mul, peak, 2.0**-12))
    large, nonzero = (s.cast(test, torch.int32) for test in (is_large, s.apply(torch.ne, x, 0)))
    votes = s.reduced(torch.add, s.apply(torch.sub, s.apply(torch.add, large, large), nonzero), [1])
    is_ordinary = s.apply(torch.bitwise_and, s.apply(torch.gt, peak, 1e-25), s.apply(torch.lt, peak, 1e25))
    suits = s.apply(torch.bitwise_and, is_ordinary, s.apply(torch.ge, votes, 0))
    return s.held(s.reduced(torch.minimum, suits, range(len(x.shape))))


def _in_digits(s: Schedule, windows: Windows, weights: np.ndarray) -> Tensor:
    """Float rows at the speed of integer products: each value is four int8 digits of its row's largest."""
    x = s.held(windows.x.inner)
    peak = s.held(s.reduced(torch.maximum, s.apply(torch.abs, x), [1]))
    outputs_last = [0, 1, *range(3, len(x.shape) + 1), 2]
    y = tensors.new([x.shape[0], 1, len(weights), *x.shape[2:]], x.dtype, outputs_last)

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

    s.main.branch(_suits_digits(s, x, peak), in_digits, in_floats)
    return y
