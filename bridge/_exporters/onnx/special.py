"""ONNX for the less common calls."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Value, call
from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.operations.tensors import along, cast, full
from bridge._exporters.onnx.writer import Writer, writes
from bridge._runtime import integer

Ints = Sequence[int]


@writes(integer.dynamic_quantize)
def _dynamic_quantize(w: Writer, x: Value) -> Any:
    values, scale, zero = w.op("DynamicQuantizeLinear", cast(x, torch.float32), outputs=3)
    return values, scale if x.dtype == torch.float32 else w.cast(scale, x.dtype), zero


def _given(*zeros: Value) -> list[Value | None]:
    return [None if is_zero(zero) and zero.dims == () else zero for zero in zeros]


@writes(integer.integer_matmul)
def _integer_matmul(w: Writer, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Any:
    if a_zero.static_numel != 1:  # onnxruntime lacks a zero point for each row
        return (cast(a, torch.int32) - cast(a_zero, torch.int32)) @ (
            cast(b, torch.int32) - cast(b_zero, torch.int32)
        )
    return w.op("MatMulInteger", a, b, *_given(a_zero, b_zero))


@writes(integer.integer_conv)
def _integer_conv(
    w: Writer,
    x: Value,
    weight: Value,
    x_zero: Value,
    weight_zero: Value,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    groups: int,
) -> Any:
    window: dict[str, Any] = {"strides": list(stride), "pads": list(padding) * 2, "dilations": list(dilation)}
    if weight_zero.static_numel != 1:  # onnxruntime lacks one for each output, so their share comes off after

        def conv(kernel: Value) -> Value:
            zero = literal(0, weight.dtype)
            return call(integer.integer_conv, x, kernel, x_zero, zero, stride, padding, dilation, groups)

        sums = conv(full(weight.shape, 1, weight.dtype))
        return conv(weight) - sums * along(cast(weight_zero, torch.int32), 1, x.ndim)
    return w.op("ConvInteger", x, weight, *_given(x_zero, weight_zero), group=groups, **window)
