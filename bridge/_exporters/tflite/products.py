"""TFLite for linear layers, matrix products and einsum."""

import functools
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Constant, F, T, Value, call
from bridge._builder.graph.constants import as_stored
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import product
from bridge._builder.lowering import ranks
from bridge._builder.lowering.table import decomposes
from bridge._builder.operations.indexing import slice_axis
from bridge._builder.operations.tensors import cast, dequantize, move_axis, reduce
from bridge._exporters.tflite import weights
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime import int8, integer

ROUNDINGS = (int8.round_rows, int8.round_rows_asymmetric)
_MOST_AXES = 5
_EXACT_TERMS = 2**24 // 255**2


@writes(functional.linear)
def _linear(w: Writer, x: Value, weight: Value, bias: Value | None) -> Value:
    options: dict[str, Any] = {"keepNumDims": 2 != x.ndim <= _MOST_AXES}
    operands: list[Any] = [x, weight, bias if bias is None or bias.dims == weight.shape[:1] else None]
    if _rounds_rows(x) and (integers := weights.hybrid(weight, channel_axis=0)):
        options["asymmetricQuantizeInputs"] = x.op is int8.round_rows_asymmetric
        operands[:2] = x.args[0], integers
    if x.ndim <= _MOST_AXES:
        y = w.op("FULLY_CONNECTED", *operands, **options)
    else:
        rows = T.reshape(operands[0], [product(x.shape[:-1]), x.shape[-1]])
        y = w.op(
            "FULLY_CONNECTED",
            rows,
            *operands[1:],
            like=Type(x.dtype, [rows.shape[0], weight.shape[0]]),
            **options,
        )
        y = T.reshape(y, [*x.shape[:-1], weight.shape[0]])
    return y if bias is operands[2] else y + bias


def _rounds_rows(x: Value) -> bool:
    return x.op in ROUNDINGS and [axis % x.ndim for axis in x.args[1]] == [x.ndim - 1]


@decomposes(int8.linear)
def _int8_linear(x: Value, weight: Value, scale: Value, bias: Value | None) -> Value:
    return F.linear(call(int8.round_rows, x, [-1]), dequantize(weight, scale[:, None]), bias)


@writes(torch.matmul)
def _matmul(w: Writer, a: Value, b: Value) -> Value | None:
    if a.ndim == 1 or b.ndim == 1:
        return None
    if not a.dtype.is_floating_point:
        return T.sum(a[..., None] * b[..., None, :, :], [-2])
    if max(a.ndim, b.ndim) > _MOST_AXES:
        return ranks.matmul_in_one_batch(a, b)
    flipped = move_axis(b, -1, -2)
    adjoint = b.op is torch.permute and flipped is b.args[0]
    return w.op("BATCH_MATMUL", a, flipped if adjoint else b, like=Type(a.dtype, w.node.dims), adjY=adjoint)


def centred(integers: Value, zero: Value) -> Value:
    return cast(as_stored(integers), torch.float32) - cast(zero, torch.float32)


def sums_exactly(weight: Value, zero: Value, axis: int) -> bool:
    """Whether float32 holds every sum along `axis` of the weight times centred 8-bit integers."""
    if not (isinstance(weight, Constant) and isinstance(zero, Constant)):
        return int(weight.shape[axis]) <= _EXACT_TERMS
    return bool(((weight.tensor.long() - zero.tensor.long()).abs().sum(axis) * 255 <= 2**24).all())


@decomposes(integer.integer_matmul)
def _integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    """TFLite's integer products round their results, so this is done in floats, in parts that are exact."""
    axis = max(b.ndim - 2, 0)
    size, exact = int(b.shape[axis]), sums_exactly(b, b_zero, axis)
    a, b = centred(a, a_zero), centred(b, b_zero)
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
