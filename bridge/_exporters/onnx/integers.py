"""ONNX for products of 8-bit integers."""

from typing import Any

import torch

from bridge._builder import Constant, Kind, T, Value, call
from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.operations.tensors import along, cast, full
from bridge._exporters.onnx.layers import window
from bridge._exporters.onnx.writer import Writer, writes
from bridge._runtime import int8, integer


def unsaturating(weight: Any, zero: Any) -> tuple[Any, Any]:
    """The same weight as uint8, where int8 could saturate.

    On x86 CPUs without VNNI, onnxruntime adds pairs of uint8 by int8 products in 16 bits.
    """
    zero = literal(0, weight.dtype) if zero is None else zero
    if weight.dtype != torch.int8 or not (isinstance(weight, Constant) and isinstance(zero, Constant)):
        return weight, zero
    if ((weight.tensor >= -64) & (weight.tensor <= 64)).all():
        return weight, zero
    return unsigned(weight), unsigned(zero)


def unsigned(x: Constant) -> Constant:
    return Constant(x.tensor.to(torch.int8).view(torch.uint8) ^ 128, x.name, Kind.STORED)


@writes(int8.linear)
def _int8_linear(w: Writer, x: Value, weight: Value, scale: Value, bias: Value | None) -> str | None:
    if x.dtype != torch.float32:
        return None
    rounded, step, zero = w.op("DynamicQuantizeLinear", x, outputs=3)
    columns, offset = unsaturating(T.permute(weight, [1, 0]), None)
    sums = w.cast(w.op("MatMulInteger", rounded, columns, zero, *_given(offset)), torch.float32)
    y = w.op("Mul", sums, w.op("Mul", step, scale))
    return y if bias is None else w.op("Add", y, bias)


@writes(integer.dynamic_quantize)
def _dynamic_quantize(w: Writer, x: Value) -> Any:
    values, scale, zero = w.op("DynamicQuantizeLinear", cast(x, torch.float32), outputs=3)
    return values, scale if x.dtype == torch.float32 else w.cast(scale, x.dtype), zero


def _given(*zeros: Value) -> list[Value | None]:
    return [None if is_zero(zero) and zero.dims == () else zero for zero in zeros]


@writes(integer.integer_matmul)
def _integer_matmul(w: Writer, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Any:
    if a_zero.static_numel != 1:  # onnxruntime lacks a zero point for each row
        a, a_zero, b, b_zero = (cast(x, torch.int32) for x in (a, a_zero, b, b_zero))
        return (a - a_zero) @ (b - b_zero)
    b, b_zero = unsaturating(b, b_zero) if a.dtype == torch.uint8 else (b, b_zero)
    return w.op("MatMulInteger", a, b, *_given(a_zero, b_zero))


@writes(integer.integer_conv)
def _integer_conv(
    w: Writer, x: Value, weight: Value, x_zero: Value, weight_zero: Value, *geometry: Any
) -> Any:
    if weight_zero.static_numel != 1:  # onnxruntime lacks one for each output, so their share comes off after

        def conv(kernel: Value) -> Value:
            return call(integer.integer_conv, x, kernel, x_zero, literal(0, weight.dtype), *geometry)

        sums = conv(full(weight.shape, 1, weight.dtype))
        return conv(weight) - sums * along(cast(weight_zero, torch.int32), 1, x.ndim)
    weight, weight_zero = unsaturating(weight, weight_zero)
    return w.op("ConvInteger", x, weight, *_given(x_zero, weight_zero), **window(*geometry))
