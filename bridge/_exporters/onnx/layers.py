"""ONNX for linear layers, convolutions, pools, normalisations and resizing."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Dim, T, Value, call, vocabulary
from bridge._builder.operations import windows
from bridge._builder.operations.tensors import full
from bridge._builder.vocabulary.rules import Ints
from bridge._exporters.onnx.writer import RULES, UnknownCall, Writer, writes
from bridge._runtime import small_inputs


@writes(functional.linear)
def _linear(w: Writer, x: Value, weight: Value, bias: Value | None) -> str:
    if x.dims is not None and x.ndim == 2:
        return w.op("Gemm", x, weight, bias, transB=1)
    if x.dtype == torch.float16 and x.op is torch.permute:
        # onnxruntime's optimiser crashes on a float16 MatMul of a transposed batch with a matrix.
        rows = w.op("Gemm", w.op("Flatten", x, axis=x.ndim - 1), weight, bias, transB=1)
        return RULES[torch.reshape](w, rows, w.node.shape)
    columns = w.op("Transpose", weight, perm=[1, 0]) if weight in w.tied else T.permute(weight, [1, 0])
    y = w.op("MatMul", x, columns)
    return y if bias is None else w.op("Add", y, bias)


def window(stride: Ints, padding: Ints, dilation: Ints | None = None, groups: int | None = None) -> Any:
    return {"strides": stride, "pads": [*padding, *padding], "dilations": dilation, "group": groups}


@writes(*vocabulary.CONVS)
def _conv(w: Writer, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> str:
    return w.op("Conv", x, weight, bias, **window(*geometry))


@writes(*vocabulary.TRANSPOSED_CONVS)
def _transposed_conv(w: Writer, x: Value, weight: Value, bias: Value | None, *geometry: Any) -> str:
    stride, padding, extra, groups, dilation = geometry
    options = window(stride, padding, dilation, groups)
    return w.op("ConvTranspose", x, weight, bias, output_padding=extra, **options)


@writes(*vocabulary.MAX_POOLS)
def _max_pool(w: Writer, x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> str:
    return w.op("MaxPool", x, kernel_shape=kernel, **window(stride, padding, dilation))


@writes(*vocabulary.AVERAGE_POOLS)
def _average_pool(
    w: Writer, x: Value, kernel: Ints, stride: Ints, pads: Ints, count_include_pad: bool
) -> str:
    options = window(stride, pads)
    return w.op("AveragePool", x, kernel_shape=kernel, count_include_pad=int(count_include_pad), **options)


@writes(functional.grid_sample)
def _grid_sample(w: Writer, x: Value, grid: Value, mode: str, padding_mode: str, align_corners: bool) -> str:
    w.needs(16 if x.ndim == 4 else 20, f"GridSample of rank {x.ndim}")
    mode = mode.removeprefix("bi") if w.opset >= 20 else mode
    return w.op("GridSample", x, grid, mode=mode, padding_mode=padding_mode, align_corners=int(align_corners))


@writes(small_inputs.pool)
def _pool(
    w: Writer, x: Value, kind: str, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, overhang: bool
) -> Value | None:
    if overhang and kind == "padded mean" and w.opset >= 19:  # onnxruntime would not count what overhangs
        return None
    pads = [(p, p) for p in padding]
    y = windows.plain_pool(x, kind, kernel, stride, pads, dilation, overhang=False)  # onnxruntime overhangs
    counts = windows.window_counts(x.shape[2:], kernel, stride, pads, dilation)
    return y if overhang else call(operator.getitem, y, [slice(None)] * 2 + [slice(n) for n in counts])


@writes(functional.interpolate)
def _interpolate(w: Writer, x: Value, size: Sequence[Dim], mode: str, align_corners: bool | None) -> str:
    alignment = "align_corners" if align_corners else "half_pixel"
    how: dict[str, Any] = {"mode": "linear", "coordinate_transformation_mode": alignment}
    if mode == "nearest":
        how = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    elif not mode.endswith("linear"):
        raise UnknownCall(f"interpolate with mode {mode!r} has no ONNX form")
    return w.op("Resize", x, None, None, w.ints([*x.shape[:2], *size]), **how)


@writes(functional.batch_norm)
def _batch_norm(w: Writer, x: Value, mean: Value, var: Value, weight: Value, bias: Value, eps: float) -> str:
    return w.op("BatchNormalization", x, weight, bias, mean, var, epsilon=float(eps))


@writes(functional.layer_norm)
def _layer_norm(w: Writer, x: Value, shape: Ints, weight: Value | None, bias: Any, eps: float) -> str | None:
    if w.opset < 17:
        return None
    weight = full(shape, 1.0, x.dtype) if weight is None else weight
    return w.op("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=float(eps))


@writes(functional.group_norm)
def _group_norm(w: Writer, x: Value, groups: int, weight: Value, bias: Value, eps: float) -> str | None:
    by_channel = x.shape[1] == groups and x.ndim > 2
    return w.op("InstanceNormalization", x, weight, bias, epsilon=float(eps)) if by_channel else None
