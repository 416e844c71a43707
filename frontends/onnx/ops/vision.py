"""Ops on images and boxes: sampling at coordinates, undoing windows, and suppression."""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Literal

import torch

from bridge._builder import Dim, F, T, Value
from bridge._builder.graph.constants import as_weight, literal
from bridge._builder.graph.sizes import largest, product
from bridge._builder.operations import control, windows
from bridge._builder.operations.boxes import suppress
from bridge._builder.operations.indexing import checked, gather, gather_nd
from bridge._builder.operations.tensors import along, cast, full, move_axis, to_sizes
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx.ops.layers import geometry
from bridge.frontends.onnx.ops.table import in_float32, op, widened
from bridge.frontends.registry import Ints, Sizes


@op
@in_float32
def GridSample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    """For floats, and 2 or 3 spatial axes; cubic for 2."""
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)  # type: ignore[assignment]
    if x.ndim not in ((4,) if mode == "bicubic" else (4, 5)) or not x.dtype.is_floating_point:
        raise Unsupported(f"torch has no {mode} sampling of {x}")
    return F.grid_sample(
        x, cast(grid, x.dtype), mode=mode, padding_mode=padding_mode, align_corners=bool(align_corners)
    )


def _corners(x: Value, image: Value, point: Sequence[Value]) -> Iterator[Value]:
    """The weighted neighbours of points in `x`, [images, *sizes, channels]. Outside it is zero."""
    table = T.reshape(x, [product(x.shape[:-1]), x.shape[-1]])
    for corner in itertools.product((0.0, 1.0), repeat=len(point)):
        row, weight = image, literal(1.0, x.dtype)
        for at, step, size in zip(point, corner, x.shape[1:], strict=False):
            index = cast(T.floor(at) + step, torch.int64)
            inside = T.minimum(T.maximum(index, 0), size - 1)
            share = at - T.floor(at) if step else 1.0 - (at - T.floor(at))
            row, weight = row * size + inside, weight * T.where(T.eq(index, inside), share, 0.0)
        yield gather(table, 0, row) * weight[..., None]


@op
def DeformConv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    offset_group: int = 1,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    (batch, channels, *sizes), kernel, counts = x.shape, w.shape[2:], offset.shape[2:]
    strides, padding, dilations = geometry(x, kernel, strides, dilations, pads, "NOTSET")
    images, axes = batch * offset_group, len(kernel)
    shifts, rank = T.reshape(widened(offset), [images, *kernel, axes, *counts]), 1 + 2 * axes
    point = []
    for i in range(axes):
        taps = along(T.arange(kernel[i]) * dilations[i], 1 + i, rank)
        starts = along(T.arange(counts[i]) * strides[i] - padding[i][0], 1 + axes + i, rank)
        point.append(T.select(shifts, 1 + axes, i) + cast(taps + starts, shifts.dtype))
    pixels = move_axis(T.reshape(widened(x), [images, channels // offset_group, *sizes]), 1, -1)
    samples = cast(reduce(T.add, _corners(pixels, along(T.arange(images), 0, rank), point)), x.dtype)
    samples = samples if mask is None else samples * T.reshape(mask, [images, *kernel, *counts, 1])
    width = product(w.shape[1:])
    columns = T.reshape(move_axis(samples, -1, 1), [batch, group, width, product(counts)])
    y = T.reshape(
        T.reshape(as_weight(w), [group, w.shape[0] // group, width]) @ columns, [batch, w.shape[0], *counts]
    )
    return y if bias is None else y + along(as_weight(bias), 1, x.ndim)


@op
@in_float32
def RoiAlign(
    x: Value,
    rois: Value,
    images: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    _opset: int,
) -> Value:
    half_pixel = _opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    pixels = T.clone(move_axis(x, 1, -1))

    def samples(start: Value, stop: Value, bins: int, size: Dim) -> tuple[Value, Value]:
        """[bins, samples in a bin] along one axis, and which of them count."""
        width = (stop - start if half_pixel else T.maximum(stop - start, 1.0)) / bins
        wanted = literal(sampling_ratio) if sampling_ratio > 0 else cast(T.ceil(width), torch.int64)
        count = largest(to_sizes(wanted)[0], 1)
        within = (cast(T.arange(count), x.dtype) + 0.5) * width / count
        at = start + cast(T.arange(bins), x.dtype)[:, None] * width + within
        return T.minimum(T.maximum(at, 0.0), size - 1), (at >= -1.0) & (at <= size) & (wanted > 0)

    def one(box: Value, image: Value) -> list[Value]:
        rows, rows_count = samples(box[1], box[3], output_height, x.shape[2])
        columns, columns_count = samples(box[0], box[2], output_width, x.shape[3])
        corners = _corners(pixels, image, [rows[:, :, None, None], columns])
        values = reduce(T.add if mode == "avg" else T.maximum, corners)
        values = T.where((rows_count[:, :, None, None] & columns_count)[..., None], values, 0.0)
        return [move_axis((T.mean if mode == "avg" else T.amax)(values, [1, 3]), -1, 0)]

    return control.scan(one, [], [rois * spatial_scale - 0.5 * half_pixel, checked(images, x.shape[0])])[0]


@op
def MaxUnpool(
    x: Value,
    indices: Value,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    strides, padding, _ = geometry(x, kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], kernel_shape, strides, padding, strict=True)
    shape = output_shape or [*x.shape[:2], *((size - 1) * s + k - a - b for size, k, s, (a, b) in axes)]
    zeros = full([product(shape)], 0, x.dtype)
    return T.reshape(
        T.scatter(zeros, 0, T.reshape(checked(indices, product(shape)), [-1]), T.reshape(x, [-1])), shape
    )


@op
def Col2Im(
    x: Value,
    image_shape: Sizes,
    block_shape: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    blank = full([1, 1, *image_shape], 0, torch.int64)
    strides, padding, dilations = geometry(blank, block_shape, strides, dilations, pads, "NOTSET")
    padded = [size + a + b for size, (a, b) in zip(image_shape, padding, strict=True)]
    pixels = T.reshape(T.arange(product(padded)), [1, 1, *padded])
    targets = T.reshape(move_axis(windows.windows(pixels, block_shape, strides, dilations), -1, 0), [-1])
    front = [x.shape[0], x.shape[1] // product(block_shape)]
    columns = T.reshape(x, [*front, targets.shape[0]])
    zeros = full([*front, product(padded)], 0, x.dtype)
    sums = T.scatter_reduce(zeros, 2, T.broadcast_to(targets, columns.shape), columns, "sum")
    return windows.pad(T.reshape(sums, [*front, *padded]), [(-a, -b) for a, b in padding])


@op
def NonMaxSuppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Value:
    """A loop over the boxes that it keeps, which `torch.compile` leaves to Python."""
    if (boxes.ndim, scores.ndim) != (3, 3):
        raise Invalid(f"boxes and scores must have rank 3, and are {boxes} and {scores}")
    if center_point_box:
        centres, sizes = boxes[..., :2], boxes[..., 2:]
        boxes = T.cat([centres - sizes / 2.0, centres + sizes / 2.0], -1)
    limit = T.reshape(literal(0) if most is None else most, [])
    threshold = 0.0 if iou_threshold is None else T.reshape(iou_threshold, [])
    lowest = None if score_threshold is None else T.reshape(score_threshold, [])
    picks, _ = suppress(boxes[:, None], scores, limit, lambda overlap: overlap > threshold, lowest)
    found = T.nonzero(picks >= 0)
    return T.cat([found[:, :2], gather_nd(picks, found)[:, None]], 1)
