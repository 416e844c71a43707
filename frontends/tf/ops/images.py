"""Resizing and cropping."""

from collections.abc import Callable
from typing import Literal

import torch

from bridge._builder import Dim, T, Value, call
from bridge._builder.formats import tf_semantics
from bridge._builder.graph.sizes import largest, smallest
from bridge._builder.operations import indexing
from bridge._builder.operations.gradients import may_have_gradient, stop_gradient
from bridge._builder.operations.resize import float32
from bridge._builder.operations.tensors import along, as_value, cast, to_sizes
from bridge._errors import Invalid
from bridge._runtime import gradients
from bridge.frontends.registry import Sizes
from bridge.frontends.tf.ops.table import op

_CUBIC_TABLE = 1024  # TensorFlow looks its weights up at this many offsets


def _bicubic(x: Value, size: Sizes, align_corners: bool, half_pixel_centers: bool) -> Value:
    a, x = -0.5 if half_pixel_centers else -0.75, tf_semantics.ranked(x, 4)
    for axis, new in zip((1, 2), size, strict=True):
        at = tf_semantics.resize_coordinates(x.shape[axis], new, align_corners, half_pixel_centers)
        at = at - 0.5 if half_pixel_centers else at
        offset = T.round((at - T.floor(at)) * _CUBIC_TABLE) / _CUBIC_TABLE
        taps = cast(T.floor(at), torch.int64)[:, None] + (T.arange(4) - 1)
        d = T.abs(offset[:, None] - float32(T.arange(4) - 1))
        weights = T.where(
            d <= 1.0, ((a + 2) * d - (a + 3)) * d * d + 1.0, (((d - 5.0) * d + 8.0) * d - 4.0) * a
        )
        inside = T.minimum(T.maximum(taps, 0), x.shape[axis] - 1)
        if half_pixel_centers:
            weights = T.where(T.eq(inside, taps), weights, 0.0)
            weights = weights / T.sum(weights, [1], True)
        x = T.sum(indexing.gather(x, axis, inside) * _beside(weights, x, axis), [axis + 1])
    return x


def _beside(weights: Value, x: Value, axis: int) -> Value:
    """[samples, taps], to broadcast against what those taps gather along an axis of the image."""
    return T.reshape(call(torch.Tensor.type_as, weights, x), [*weights.shape, *[1] * (3 - axis)])


def _area(x: Value, size: Sizes, align_corners: bool, half_pixel_centers: bool) -> Value:
    x = tf_semantics.ranked(x, 4)
    for axis, new in zip((1, 2), size, strict=True):
        old = x.shape[axis]
        corner = smallest(smallest(old, new) - 1, 1) * int(align_corners)
        scale = float32(old - corner) / float32(new - corner)
        start, end = (float32(T.arange(new)[:, None] + side) * scale for side in (0, 1))
        taps = cast(start, torch.int64) + T.arange(old // largest(new - corner, 1) + 2)
        covered = T.minimum(float32(taps + 1), end) - T.maximum(float32(taps), start)
        shares, pixels = _beside(covered / scale, x, axis), indexing.gather(x, axis, T.minimum(taps, old - 1))
        x = T.sum(T.where(shares <= 0.0, 0.0, pixels) * shares, [axis + 1])
    return x


def _resize(function: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool = False) -> Value:
        if align_corners and half_pixel_centers:
            raise Invalid("it takes at most one kind of alignment")
        x = x if function is tf_semantics.resize_nearest else cast(x, torch.float32)
        return function(x, to_sizes(T.reshape(size, [2])), align_corners, half_pixel_centers)

    return run


op.add_all(
    {
        "ResizeBilinear": tf_semantics.resize_bilinear,
        "ResizeNearestNeighbor": tf_semantics.resize_nearest,
        "ResizeBicubic": _bicubic,
        "ResizeArea": _area,
    },
    _resize,
)


def _crop_coordinates(start: Value, stop: Value, count: Dim, size: Dim) -> Value:
    """[boxes, count]. The ends are fractions of the distance between the first and the last pixel."""
    tf_semantics.require_natural(count - 1, "a crop is empty")
    steps = cast(T.arange(largest(count, 1)), start.dtype)
    spaced = start * (size - 1) + steps * ((stop - start) * (size - 1) / largest(count - 1, 1))
    return T.where(as_value(count, torch.int64) > 1, spaced, (start + stop) * 0.5 * (size - 1))


@op
def CropAndResize(
    x: Value,
    boxes: Value,
    images: Value,
    crop: Value,
    *,
    method: Literal["bilinear", "nearest"],
    extrapolation_value: float,
) -> Value:
    size = to_sizes(T.reshape(crop, [2]))
    x, boxes = cast(tf_semantics.ranked(x, 4), boxes.dtype), tf_semantics.ranked(boxes, 2)
    images, (height, width) = along(indexing.checked(images, x.shape[0]), 0, 3), x.shape[1:3]
    rows, columns = (
        _crop_coordinates(boxes[:, i, None], boxes[:, i + 2, None], size[i], x.shape[i + 1]) for i in (0, 1)
    )
    has_row, has_column = ((at >= 0.0) & (at <= n - 1) for at, n in ((rows, height), (columns, width)))
    rows, columns = T.where(has_row, rows, 0.0)[:, :, None], T.where(has_column, columns, 0.0)[:, None]

    def pixels(x: Value, row: Value, column: Value) -> Value:
        at = (images * height + cast(row, torch.int64)) * width + cast(column, torch.int64)
        return indexing.gather(T.reshape(x, [x.shape[0] * height * width, x.shape[3]]), 0, at)

    def mixed(at: Value, value_at: Callable[[Value], Value]) -> Value:
        low = value_at(T.floor(at))
        return low + (value_at(T.ceil(at)) - low) * (at - T.floor(at))[..., None]

    def bilinear(x: Value) -> Value:
        return mixed(rows, lambda row: mixed(columns, lambda column: pixels(x, row, column)))

    y = bilinear(x) if method == "bilinear" else pixels(x, T.floor(rows + 0.5), T.floor(columns + 0.5))
    if method == "nearest" and may_have_gradient(boxes):  # TensorFlow gives them the bilinear gradient
        y = call(gradients.with_slope, y, bilinear(stop_gradient(x)), as_value(1.0, x.dtype))
    return T.where((has_row[:, :, None] & has_column[:, None])[..., None], y, extrapolation_value)
