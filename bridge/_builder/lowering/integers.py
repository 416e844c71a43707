"""Products of 8-bit integers, and the rounding of their inputs, in float arithmetic."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder.graph.constants import as_stored
from bridge._builder.graph.nodes import Constant, Value
from bridge._builder.lowering.table import decomposes
from bridge._builder.operations.indexing import slice_axis
from bridge._builder.operations.quantization import dequantize
from bridge._builder.operations.tensors import along, cast, reduce
from bridge._builder.recorder.record import F, T, call
from bridge._builder.vocabulary import CONVS
from bridge._errors import Unsupported
from bridge._runtime import int8, integer

_EXACT_TERMS = 2**24 // 255**2


@decomposes(int8.round_rows)
def _round_rows(x: Value, dims: Sequence[int]) -> Value:
    peak = T.amax(T.abs(x), dims, True)
    scaled = x * T.where(127.0 / peak < math.inf, 127.0 / peak, 0.0)
    return T.sign(scaled) * T.floor(T.abs(scaled) + 0.5) * (peak / 127.0)


@decomposes(int8.round_rows_asymmetric)
def _round_rows_asymmetric(x: Value, dims: Sequence[int]) -> Value:
    low, high = T.minimum(T.amin(x, dims, True), 0.0), T.maximum(T.amax(x, dims, True), 0.0)
    scale = T.where(high > low, (high - low) / 255.0, 1.0)
    zero = T.floor(0.5 - low / scale)
    return (T.clamp(T.floor(x / scale + zero + 0.5), 0.0, 255.0) - zero) * scale


@decomposes(int8.round_whole)
def _round_whole(x: Value, dims: Sequence[int]) -> Value:
    return dequantize(*_dynamic_quantize(x))


@decomposes(int8.linear)
def _int8_linear(x: Value, weight: Value, scale: Value, bias: Value | None) -> Value:
    return F.linear(call(int8.round_rows, x, [-1]), dequantize(weight, scale[:, None]), bias)


def _centred(integers: Value, zero: Value) -> Value:
    return cast(as_stored(integers), torch.float32) - cast(zero, torch.float32)


def _sums_exactly(weight: Value, zero: Value, axis: int) -> bool:
    """Whether float32 holds every sum along `axis` of the weight times centred 8-bit integers."""
    if not (isinstance(weight, Constant) and isinstance(zero, Constant)):
        return int(weight.shape[axis]) <= _EXACT_TERMS
    return bool(((weight.tensor.long() - zero.tensor.long()).abs().sum(axis) * 255 <= 2**24).all())


@decomposes(integer.integer_matmul)
def _integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    """It is summed in parts that float32 holds exactly."""
    axis = max(b.ndim - 2, 0)
    size, exact = int(b.shape[axis]), _sums_exactly(b, b_zero, axis)
    a, b = _centred(a, a_zero), _centred(b, b_zero)
    step = max(size, 1) if exact else _EXACT_TERMS
    parts = [a[..., i : i + step] @ slice_axis(b, axis, i, i + step) for i in range(0, max(size, 1), step)]
    return functools.reduce(T.add, (cast(part, torch.int32) for part in parts))


@decomposes(integer.dynamic_quantize)
def _dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    axes = range(x.ndim)
    low, high = T.minimum(reduce(torch.amin, x, axes, False), 0.0), T.relu(reduce(torch.amax, x, axes, False))
    scale = T.where(high > low, (high - low) / 255.0, 1.0)
    zero = T.round(T.clamp(-low / scale, 0.0, 255.0))
    return cast(T.clamp(T.round(x / scale) + zero, 0.0, 255.0), torch.uint8), scale, cast(zero, torch.uint8)


@decomposes(integer.integer_conv)
def _integer_conv(x: Value, weight: Value, x_zero: Value, weight_zero: Value, *window: Any) -> Value:
    if not _sums_exactly(T.reshape(weight, [weight.shape[0], -1]), T.reshape(weight_zero, [-1, 1]), axis=1):
        raise Unsupported("its sums may exceed the integers that float32 holds")
    filters = _centred(weight, along(weight_zero, 0, weight.ndim))
    return cast(T.round(call(CONVS[x.ndim - 3], _centred(x, x_zero), filters, None, *window)), torch.int32)
