"""Normalisations, pools, transposed convolutions and resizing, in simpler calls."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import product
from bridge._builder.lowering.table import decomposes
from bridge._builder.lowering.widening import in_float32
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.resize import Alignment, Axis, Filter, float32, resampled
from bridge._builder.operations.tensors import along, cast, full, move_axis
from bridge._builder.recorder.record import T, call
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS, MAX_POOLS, TRANSPOSED_CONVS
from bridge._builder.vocabulary.rules import Ints
from bridge._errors import Unsupported
from bridge._runtime import small_inputs


@decomposes(functional.batch_norm)
@in_float32
def _batch_norm(x: Value, mean: Value, var: Value, weight: Value, bias: Value, eps: float) -> Value:
    scale = weight / T.sqrt(var + eps)
    return x * along(scale, 1, x.ndim) + along(bias - mean * scale, 1, x.ndim)


def _normalised(x: Value, axes: Ints, eps: float) -> Value:
    mean = T.mean(x, axes, True)
    return (x - mean) * T.rsqrt(T.mean((x - mean) * (x - mean), axes, True) + eps)


@decomposes(functional.layer_norm)
@in_float32
def _layer_norm(x: Value, shape: Ints, weight: Value | None, bias: Value | None, eps: float) -> Value:
    y = _normalised(x, list(range(-len(shape), 0)), eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@decomposes(functional.group_norm)
@in_float32
def _group_norm(x: Value, groups: int, weight: Value, bias: Value, eps: float) -> Value:
    y = _normalised(T.reshape(x, [x.shape[0], groups, product(x.shape[1:]) // groups]), [2], eps)
    return T.reshape(y, x.shape) * along(weight, 1, x.ndim) + along(bias, 1, x.ndim)


@decomposes(*TRANSPOSED_CONVS)
def _transposed_conv(
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    extra: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    """A convolution, with a mirrored filter, of the input with zeros between its samples."""
    for axis, step in enumerate(stride, 2):
        if step > 1:
            spaced = windows.pad(T.unsqueeze(x, axis + 1), [(0, step - 1), *[(0, 0)] * (x.ndim - axis - 1)])
            x = T.reshape(spaced, [*x.shape[:axis], x.shape[axis] * step, *x.shape[axis + 1 :]])
    inputs, outputs, *kernel = w.shape
    axes = zip(kernel, stride, padding, extra, dilation, strict=True)
    x = windows.pad(x, [(d * (k - 1) - p, d * (k - 1) - p + e - (s - 1)) for k, s, p, e, d in axes])
    w = move_axis(T.reshape(w, [groups, inputs // groups, outputs, *kernel]), 2, 1)
    w = T.flip(T.reshape(w, [groups * outputs, inputs // groups, *kernel]), list(range(2, x.ndim)))
    return call(CONVS[x.ndim - 3], x, w, bias, [1] * len(stride), [0] * len(stride), dilation, groups)


@decomposes(small_inputs.pool)
def _pool(
    x: Value, kind: str, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, overhang: bool
) -> Value:
    return windows.plain_pool(x, kind, kernel, stride, [(p, p) for p in padding], dilation, overhang)


@decomposes(*MAX_POOLS)
def _max_pool(x: Value, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints) -> Value:
    x = windows.pad(x, [(p, p) for p in padding], value=-torch.inf)
    return T.amax(windows.windows(x, kernel, stride, dilation), [-1])


@decomposes(*AVERAGE_POOLS)
def _average_pool(x: Value, kernel: Ints, stride: Ints, padding: Ints, count_include_pad: bool) -> Value:
    if not any(padding):
        return T.mean(windows.windows(x, kernel, stride, [1] * len(kernel)), [-1])

    def padded_mean(t: Value) -> Value:
        t = windows.pad(t, [(p, p) for p in padding])
        return call(AVERAGE_POOLS[x.ndim - 3], t, kernel, stride, [0] * len(kernel), count_include_pad=True)

    mean = padded_mean(x)
    return mean if count_include_pad else mean / padded_mean(full([1, 1, *x.shape[2:]], 1.0, x.dtype))


@decomposes(functional.interpolate)
def _interpolate(x: Value, size: Sequence[Dim], mode: str, align_corners: bool | None) -> Value:
    axes = [Axis(axis, wanted) for axis, wanted in enumerate(size, 2) if wanted != x.shape[axis]]
    if mode.endswith(("linear", "cubic")):
        alignment: Alignment = "align_corners" if align_corners else "half_pixel"
        return resampled(x, axes, Filter("cubic" if mode == "bicubic" else "linear", alignment))
    if mode != "nearest":
        raise Unsupported(f"it resizes with mode {mode!r}")
    for axis, wanted, *_ in axes:  # torch multiplies by the inverse scale, where the formats divide
        at = float32(T.arange(wanted)) * (float32(x.shape[axis]) / float32(wanted))
        x = gather(x, axis, T.minimum(cast(at, torch.int64), x.shape[axis] - 1))
    return x
