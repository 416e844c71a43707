"""Random tensors. They come from torch's generator, whatever the seeds."""

from collections.abc import Sequence

import torch

from bridge._builder import T, Value
from bridge._builder.formats.tf_semantics import multinomial, uniform
from bridge._builder.graph.constants import literal
from bridge._builder.operations import control, sorting, windows
from bridge._builder.operations.indexing import gather, require_all
from bridge._builder.operations.resize import float32
from bridge._builder.operations.tensors import cast, from_sizes, full
from bridge.frontends.registry import Floats, SizeArg, Sizes
from bridge.frontends.tf import protos
from bridge.frontends.tf.ops.table import op

_BITS = 21  # three draws of float32 fill an int64


@op
def RandomUniform(shape: Sizes, *, dtype: int) -> Value:
    # With TensorFlow's coarser grid, the floor(1 + u) of a dropout that keeps everything is never 2.
    grid = 1 / torch.finfo(protos.dtype(dtype)).eps
    return T.floor(T.rand_like(full(shape, 0, protos.dtype(dtype))) * grid) / grid


@op
def RandomStandardNormal(shape: Sizes, *, dtype: int) -> Value:
    return T.randn_like(full(shape, 0, protos.dtype(dtype)))


@op
def TruncatedNormal(shape: Sizes, *, dtype: int) -> Value:
    def redrawn(x: Value) -> list[Value]:
        x = T.where(T.abs(x) < 2.0, x, T.randn_like(x))
        return [T.sum(cast(T.reshape(T.abs(x) >= 2.0, [-1]), torch.int32), [0]) > 0, x]

    return control.loop(redrawn, literal(True), [full(shape, 2, protos.dtype(dtype))])[0]


@op
def RandomUniformInt(shape: Sizes, low: Value, high: Value) -> Value:
    start, stop = cast(low, torch.int64), cast(high, torch.int64)
    require_all((start < stop) & (stop - start > 0), "the range is empty, or wider than 63 bits")
    a, b, c = (cast(uniform(shape) * 2.0**_BITS, torch.int64) for _ in range(3))
    return cast(((a * 2**_BITS + b) * 2**_BITS + c) % (stop - start) + start, low.dtype)


@op
def RandomShuffle(x: Value) -> Value:
    return gather(x, 0, sorting.ascending(uniform(x.shape[:1]))) if x.ndim else x


@op
def Multinomial(logits: Value, count: SizeArg, *, output_dtype: int) -> Value:
    return multinomial(logits, count, protos.dtype(output_dtype))


def _whole_up_to(last: Value) -> Value:
    return T.floor(uniform(last.shape) * (T.relu(last) + 1.0))


@op.also("SampleDistortedBoundingBox")
def SampleDistortedBoundingBoxV2(
    image_size: Value,
    boxes: Value,
    min_object_covered: Value | float,
    *,
    aspect_ratio_range: Floats,
    area_range: Floats,
    max_attempts: int,
    use_image_if_no_bounding_boxes: bool,
) -> Sequence[Value]:
    image, (narrowest, widest) = float32(image_size[:2]), aspect_ratio_range
    least, most = (T.prod(image, 0) * share for share in area_range)
    ratio = uniform([max_attempts]) * (widest - narrowest) + narrowest

    def area(height: Value) -> Value:
        return height * T.round(height * ratio)

    # All attempts are made at once, each as a height and a width, and the first good one counts.
    tallest = T.minimum(
        T.minimum(T.round(T.sqrt(most / ratio)), T.ceil((image[1] + 0.5) / ratio) - 1.0), image[0]
    )
    height = T.minimum(T.round(T.sqrt(least / ratio)), tallest)
    height += _whole_up_to(tallest - height)
    height += float32(area(height) < least)
    height -= float32(area(height) > most)
    size = T.stack([height, T.round(height * ratio)], 1)
    start = _whole_up_to(image - size - 1.0)
    fits = (
        (area(height) >= T.maximum(least, 1.0)) & (area(height) <= most) & (T.amin(image - size, [1]) >= 0.0)
    )

    boxes = float32(T.reshape(boxes, [-1, 4]))
    is_bare = T.eq(from_sizes(boxes.shape[:1]), 0)
    require_all(~is_bare | use_image_if_no_bounding_boxes, "there are no bounding boxes")
    boxes = T.cat([boxes, float32(literal([[0, 0, 1, 1]])) * float32(is_bare)])
    low, high = T.floor(boxes[:, :2] * image), T.floor(boxes[:, 2:] * image)
    shared = T.prod(T.relu(T.minimum((start + size)[:, None], high) - T.maximum(start[:, None], low)), 2)
    whole = T.prod(high - low, 1)
    covers = (whole >= 1.0) & (shared / whole >= float32(min_object_covered))
    good = cast(fits & (T.sum(cast(covers, torch.int32), [1]) > 0), torch.int32)

    first = T.argmax(windows.pad(good, [(0, 1)], value=1), 0, False)  # the whole image is the last resort
    start, size = (
        gather(T.cat([x, rest[None]]), 0, first) for x, rest in ((start, image * 0.0), (size, image))
    )
    box = T.reshape(T.stack([start, start + size]) / image, [1, 1, 4])
    begin, size = (
        windows.pad(cast(x, image_size.dtype), [(0, 1)], value=c) for x, c in ((start, 0), (size, -1))
    )
    return begin, size, cast(box, torch.float32)
