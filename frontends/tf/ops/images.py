"""Resizing."""

from collections.abc import Callable

import torch

from bridge._builder import T, Value, call
from bridge._builder.formats import tf_semantics
from bridge._builder.operations import indexing
from bridge._builder.operations.resize import float32
from bridge._builder.operations.tensors import cast
from bridge._errors import Invalid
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
        weights = T.reshape(call(torch.Tensor.type_as, weights, x), [new, 4, *[1] * (3 - axis)])
        x = T.sum(indexing.gather(x, axis, inside) * weights, [axis + 1])
    return x


def _resize(function: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, size: Sizes, *, align_corners: bool, half_pixel_centers: bool) -> Value:
        if len(size) != 2 or (align_corners and half_pixel_centers):
            raise Invalid("it needs a height and a width, and at most one kind of alignment")
        x = x if function is tf_semantics.resize_nearest else cast(x, torch.float32)
        return function(x, size, align_corners, half_pixel_centers)

    return run


op.add_all(
    {
        "ResizeBilinear": tf_semantics.resize_bilinear,
        "ResizeNearestNeighbor": tf_semantics.resize_nearest,
        "ResizeBicubic": _bicubic,
    },
    _resize,
)
