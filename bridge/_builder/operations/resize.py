"""Resizing, one axis at a time: where each output sample falls in the input, and how it is mixed there.

Coordinates are float32 whatever the module's dtype, because that is how the source runtimes round them.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from bridge._builder.graph.constants import contents, literal
from bridge._builder.graph.nodes import Constant, Dim, Value
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import along, as_value, cast
from bridge._builder.recorder.record import F, T, call

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
Alignment = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


class Axis(NamedTuple):
    axis: int
    size: Dim
    scale: Value | None = None  # where it is not size / input size
    region: tuple[Value, Value] | None = None  # start and end as fractions, for tf_crop_and_resize


class Filter(NamedTuple):
    mode: Mode
    alignment: Alignment
    rounding: Rounding = "floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False  # or else the edge repeats
    outside_value: float = 0.0  # for tf_crop_and_resize


def float32(x: Value | Dim | float) -> Value:
    return call(Tensor.to, as_value(x, torch.float32 if isinstance(x, float) else torch.int64), torch.float32)


def resize(x: Value, axes: Sequence[Axis], how: Filter) -> Value:
    axes = [axis._replace(scale=None) if _is_ratio(axis, x.shape[axis.axis]) else axis for axis in axes]
    changed = [a for a in axes if a.size != x.shape[a.axis] or a.scale is not None or a.region]
    if changed and (native := _native(x, changed, how)) is not None:
        return native
    return resampled(x, changed, how)


def resampled(x: Value, axes: Sequence[Axis], how: Filter) -> Value:
    """`resize` without torch's own call."""
    dtype, outside = x.dtype, []
    if how.mode != "nearest" and not dtype.is_floating_point:
        x = cast(x, torch.float32)
    for axis in axes:
        size, shape = x.shape[axis.axis], [*x.shape[: axis.axis], axis.size, *x.shape[axis.axis + 1 :]]
        if isinstance(axis.size, int):
            # Beside a dynamic size, keep this one from folding to float buffers, which .half() would round.
            axis = axis._replace(size=size + axis.size - size)
        scale = float32(axis.size) / float32(size) if axis.scale is None else float32(axis.scale)
        at = _coordinates(size, axis, scale, how.alignment)
        if axis.region:
            outside.append(along((at < 0.0) | (at > float32(size - 1)), axis.axis, x.ndim))
        x = (
            _nearest(x, axis.axis, at, how.rounding)
            if how.mode == "nearest"
            else _mix(x, axis.axis, at, scale, how)
        )
        x = T.reshape(x, shape)
    for mask in outside:
        x = T.where(mask, how.outside_value, x)
    return cast(x, dtype)


def _is_ratio(axis: Axis, size: Dim) -> bool:
    if not isinstance(axis.scale, Constant):
        return False
    scale = float(axis.scale.tensor)
    return (
        scale * size == axis.size
        if isinstance(size, int)
        else scale.is_integer() and size * int(scale) == axis.size
    )


def _native(x: Value, axes: Sequence[Axis], how: Filter) -> Value | None:
    if any(axis.axis < 2 or axis.scale is not None for axis in axes) or not 3 <= x.ndim <= 5:
        return None
    sizes = list(x.shape)
    for axis in axes:
        sizes[axis.axis] = axis.size
    alignment = how.alignment
    if alignment == "pytorch_half_pixel" and all(isinstance(a.size, int) and a.size > 1 for a in axes):
        alignment = "half_pixel"
    if not x.dtype.is_floating_point or how.antialias:
        return None
    if how.mode == "linear" and alignment in ("half_pixel", "align_corners"):
        mode = ("linear", "bilinear", "trilinear")[x.ndim - 3]
        return F.interpolate(x, sizes[2:], mode=mode, align_corners=alignment == "align_corners")
    # torch multiplies by 1 / scale, which picks the same samples only if that is exact.
    doubling = all(any(a.size == x.shape[a.axis] * times for times in (2, 4, 8, 16)) for a in axes)
    if (how.mode, alignment, how.rounding, doubling) == ("nearest", "asymmetric", "floor", True):
        return F.interpolate(x, sizes[2:], mode="nearest")
    return None


def _coordinates(size: Dim, axis: Axis, scale: Value, alignment: Alignment) -> Value:
    steps, last = float32(T.arange(axis.size)), float32(size - 1)
    several, gaps = float32(axis.size) > 1.0, T.maximum(float32(axis.size - 1), 1.0)
    if alignment == "asymmetric":
        return steps / scale
    if alignment == "align_corners":
        return steps * last / gaps
    if axis.region:
        start, end = map(float32, axis.region)
        return T.where(
            several, start * last + steps * (end - start) * last / gaps, (start + end) * 0.5 * last
        )
    centres = (steps + 0.5) / scale
    if alignment == "tf_half_pixel_for_nn":
        return centres
    if alignment == "half_pixel_symmetric":
        centres = centres + float32(size) / 2.0 * (1.0 - float32(axis.size) / (scale * float32(size)))
    return T.where(several, centres - 0.5, 0.0) if alignment == "pytorch_half_pixel" else centres - 0.5


def _nearest(x: Value, axis: int, at: Value, rounding: Rounding) -> Value:
    rounded = {
        "floor": T.floor(at),
        "ceil": T.ceil(at),
        "round_prefer_floor": T.ceil(at - 0.5),
        "round_prefer_ceil": T.floor(at + 0.5),
    }
    return gather(x, axis, _inside(cast(rounded[rounding], torch.int64), x.shape[axis]))


def _mix(x: Value, axis: int, at: Value, scale: Value, how: Filter) -> Value:
    stretch = min(1.0, contents(scale, "the scale of an antialiased resize")) if how.antialias else 1.0
    reach = math.ceil((1 if how.mode == "linear" else 2) / stretch)
    taps = cast(T.floor(at), torch.int64)[:, None] + (T.arange(2 * reach) + (1 - reach))
    d, a = T.abs(float32(taps) - at[:, None]) * stretch, how.cubic_a
    if how.mode == "linear":
        weights = T.relu(1.0 - d)
    else:
        far = T.where(d < 2.0, (((d - 5.0) * d + 8.0) * d - 4.0) * a, 0.0)
        weights = T.where(d <= 1.0, ((a + 2) * d - (a + 3)) * d * d + 1.0, far)
    inside = _inside(taps, x.shape[axis])
    if how.exclude_outside:
        weights = T.where(T.eq(inside, taps), weights, 0.0)
    if how.exclude_outside or how.antialias:
        weights = weights / T.sum(weights, [1], True)
    weights = T.reshape(
        call(Tensor.type_as, weights, literal([], x.dtype)), [*weights.shape, *[1] * (x.ndim - axis - 1)]
    )
    return T.sum(gather(x, axis, inside) * weights, [axis + 1])


def _inside(indices: Value, size: Dim) -> Value:
    return T.minimum(T.maximum(indices, 0), size - 1)
