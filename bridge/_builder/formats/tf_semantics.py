"""Operations as TensorFlow and TFLite both define them. Images are channels last."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import (
    axis_of,
    ceil_div,
    from_start,
    is_negative,
    largest,
    nonnegative,
    product,
    smallest,
)
from bridge._builder.operations import control, indexing, resize, windows
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.resize import float32
from bridge._builder.operations.tensors import along, as_value, cast, full, require, squeeze
from bridge._builder.recorder.record import T, call
from bridge._errors import Invalid

Ints = Sequence[int]
Dims = Sequence[Dim]


def ranked(x: Value, rank: int) -> Value:
    """`x`, for an op that takes one rank only. An unknown rank becomes that one."""
    if x.dims is not None and x.ndim != rank:
        raise Invalid(f"it needs an input of rank {rank}, and gets {x}")
    return T.permute(x, list(range(rank)))


def require_natural(size: Dim, message: str) -> None:
    if not nonnegative(size):
        require(as_value(size, torch.int64) >= 0, message)


def channels_first(x: Value, rank: int = 4) -> Value:
    return T.permute(x, [0, rank - 1, *range(1, rank - 1)])


def channels_last(x: Value) -> Value:
    return T.permute(x, [0, *range(2, x.ndim), 1])


def pairs(amounts: Dims) -> windows.Pads:
    """A flattened [n, 2] table of paddings or crops."""
    if len(amounts) % 2:
        raise Invalid("paddings and crops come in pairs")
    return list(zip(amounts[::2], amounts[1::2], strict=True))


def window_pads(same: bool, sizes: Dims, kernel: Dims, strides: Dims, dilations: Ints) -> windows.Pads:
    """SAME or VALID padding."""
    return windows.same_pads(sizes, kernel, strides, dilations) if same else [(0, 0)] * len(kernel)


def transposed_crops(
    pads: windows.Pads, given: Dims, wanted: Dims, kernel: Dims, strides: Ints, dilations: Ints
) -> windows.Pads:
    """For `conv_transpose` to undo a convolution that, with `pads`, takes `wanted` sizes to `given`."""
    axes = zip(pads, given, wanted, kernel, strides, dilations, strict=True)
    return [(p, (n - 1) * s + d * (k - 1) + 1 - p - size) for (p, _), n, size, k, s, d in axes]


def strided_slice(
    x: Value,
    begin: Dims,
    end: Dims,
    strides: Dims,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    if not len(begin) == len(end) == len(strides) or ellipsis_mask.bit_count() > 1:
        raise Invalid("begin, end and strides must be equally long, with at most one ellipsis")
    key: list[Any] = []
    for i, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if ellipsis_mask >> i & 1:
            key.append(...)
        elif new_axis_mask >> i & 1:
            key.append(None)
        elif shrink_axis_mask >> i & 1:
            key.append(start)
        else:
            key.append(
                slice(None if begin_mask >> i & 1 else start, None if end_mask >> i & 1 else stop, step)
            )
    axes = [i for i, part in enumerate(key) if part is not None]
    for axis, i in enumerate(axes):
        if isinstance(key[i], slice) and not isinstance(key[i].step, int):
            at = axis - len(axes) if ... in key[:i] else axis
            x, key[i] = indexing.gather(x, at, _stepped(key[i], x.shape[axis_of(at, x.ndim)])), slice(None)
    return x[tuple(key)]


def _stepped(part: slice, size: Dim) -> Value:
    """The indices in a slice whose step is known only at run time."""
    step, back = part.step, is_negative(part.step)
    length = largest(step, -step)
    require_natural(length - 1, "a slice's step is zero")
    start, stop = (
        whole - back if bound is None else smallest(largest(from_start(bound, size), -back), size - back)
        for bound, whole in ((part.start, size * back), (part.stop, size * (1 - back)))
    )
    return T.arange(largest(ceil_div((stop - start) * (1 - 2 * back), largest(length, 1)), 0)) * step + start


def sized_slice(x: Value, begin: Dims, size: Dims) -> Value:
    """A size of -1 means the rest of the axis."""
    if len(begin) != len(size):
        raise Invalid("begin and size must be equally long")
    x = ranked(x, len(begin))
    counts = [_or_rest(n, whole - start) for start, n, whole in zip(begin, size, x.shape, strict=True)]
    for start, n, whole in zip(begin, counts, x.shape, strict=True):
        room = 0 if isinstance(n, int) else whole - start - n  # the reshape checks a fixed size
        for amount in (start, n, room):
            require_natural(amount, "a slice is not inside its tensor")
    part = x[tuple(slice(start, start + n) for start, n in zip(begin, counts, strict=True))]
    return T.reshape(part, [n if nonnegative(n) else dim for n, dim in zip(counts, part.shape, strict=True)])


def _or_rest(size: Dim, rest: Dim) -> Dim:
    if isinstance(size, int) or size.nonnegative:
        return rest if size == -1 else size
    return size - smallest(size, 0) * (rest + 1)


def split_sizes(x: Value, sizes: Dims, axis: int) -> list[Value]:
    """One size may be -1, for what the others leave."""
    rest = x.shape[axis_of(axis, x.ndim)] - sum(largest(size, 0) for size in sizes)
    return indexing.split(x, axis, [_or_rest(size, rest) for size in sizes])


def unpack(x: Value, count: int, axis: int) -> list[Value]:
    size = as_value(x.shape[axis_of(axis, x.ndim)], torch.int64)
    require(T.eq(size, count), f"axis {axis} must have size {count} to be unpacked")
    return [T.select(x, axis, i) for i in range(count)]


def squeeze_axes(x: Value, axes: Ints) -> Value:
    """No axes means all those of size 1."""
    return squeeze(x, axes) if axes else control.squeeze_ones(x)


def select_rows(condition: Value, a: Value, b: Value) -> Value:
    """`a` and `b` have one shape, and a vector chooses whole rows."""
    if a.dims is not None or b.dims is not None:
        shape = b.shape if a.dims is None else a.shape
        a, b = (T.reshape(x, shape) if x.dims is None else x for x in (a, b))
    if condition.dims is None:  # whatever its rank, each of its elements chooses one run of elements
        runs = T.reshape(condition, [-1, 1])
        table = [runs.shape[0], product(a.shape) // largest(runs.shape[0], 1)]
        return T.reshape(T.where(runs, T.reshape(a, table), T.reshape(b, table)), a.shape)
    return T.where(along(condition, 0, a.ndim) if condition.ndim == 1 else condition, a, b)


def gather(x: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
    """The first `batch_dims` axes of `x` and `indices` run together."""
    indices = indexing.unwrapped(indices)
    if batch_dims == 0:
        return indexing.gather(x, axis, indices)
    axis, batch = axis_of(axis, x.ndim), batch_dims + indices.ndim * (batch_dims < 0)
    if not 0 <= batch <= min(axis, indices.ndim):
        raise Invalid(f"batch_dims={batch_dims} does not fit axis {axis} and indices {indices}")
    rows = [along(T.arange(x.shape[i]), i, indices.ndim) for i in range(batch)]
    front = T.permute(x, [*range(batch), axis, *range(batch, axis), *range(axis + 1, x.ndim)])
    y = call(operator.getitem, front, [*rows, cast(indices, torch.int64)])
    n, skipped = indices.ndim, axis - batch
    return T.permute(
        y, [*range(batch), *range(n, n + skipped), *range(batch, n), *range(n + skipped, y.ndim)]
    )


def segment_reduce(x: Value, ids: Value, count: Dim, reduce: str, empty: float) -> Value:
    """`reduce` is one of `torch.scatter_reduce`'s. Rows with a negative id are left out."""
    indexing.require_all(cast(ids, torch.int64) < count, "a segment id is out of range")
    table = full([count + 1, *x.shape[ids.ndim :]], empty, x.dtype)
    rows = T.where(ids < 0, count, cast(ids, torch.int64))
    y = indexing.scatter_nd(table, rows[..., None], x, reduce)
    return T.reshape(y[:count], [count, *table.shape[1:]])


def _positive(block: Dims) -> Dims:
    for size in block:
        require_natural(size - 1, "a block is empty")
    return [largest(size, 1) for size in block]


def space_to_batch(x: Value, block: Dims, pads: windows.Pads) -> Value:
    n, block = len(block), _positive(block)
    x = windows.pad(x, [*pads, *[(0, 0)] * (x.ndim - n - 1)])
    batch, rest = x.shape[0], x.shape[n + 1 :]
    counts = [size // b for size, b in zip(x.shape[1:], block, strict=False)]
    x = T.reshape(x, [batch, *(size for pair in zip(counts, block, strict=True) for size in pair), *rest])
    x = T.permute(x, [*range(2, 2 * n + 1, 2), 0, *range(1, 2 * n, 2), *range(2 * n + 1, x.ndim)])
    return T.reshape(x, [batch * product(block), *counts, *rest])


def batch_to_space(x: Value, block: Dims, crops: windows.Pads) -> Value:
    block = _positive(block)
    n, batch = len(block), x.shape[0] // product(block)
    sizes, rest = [size * b for size, b in zip(x.shape[1:], block, strict=False)], x.shape[n + 1 :]
    x = T.reshape(x, [*block, batch, *x.shape[1:]])
    x = T.permute(x, [n, *(axis for i in range(n) for axis in (n + 1 + i, i)), *range(2 * n + 1, x.ndim)])
    kept = (slice(before, size - after) for size, (before, after) in zip(sizes, crops, strict=True))
    return T.reshape(x, [batch, *sizes, *rest])[(slice(None), *kept)]


def space_to_depth(x: Value, block: int) -> Value:
    batch, height, width, channels = ranked(x, 4).shape
    x = T.reshape(x, [batch, height // block, block, width // block, block, channels])
    x = T.permute(x, [0, 1, 3, 2, 4, 5])
    return T.reshape(x, [batch, height // block, width // block, channels * block**2])


def depth_to_space(x: Value, block: int) -> Value:
    batch, height, width, channels = ranked(x, 4).shape
    x = T.reshape(x, [batch, height, width, block, block, channels // block**2])
    x = T.permute(x, [0, 1, 3, 2, 4, 5])
    return T.reshape(x, [batch, height * block, width * block, channels // block**2])


def resize_bilinear(x: Value, size: Dims, align_corners: bool, half_pixel_centers: bool) -> Value:
    alignment: Any = (
        "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    )
    axes = [resize.Axis(axis, n) for axis, n in zip((2, 3), size, strict=True)]
    return channels_last(resize.resize(channels_first(x), axes, resize.Filter("linear", alignment)))


def resize_coordinates(old: Dim, new: Dim, align_corners: bool, half_pixel_centers: bool) -> Value:
    """Where each new sample's centre falls. It multiplies by old / new in float32, which decides ties."""
    top, bottom = (old - 1, largest(new - 1, 1)) if align_corners else (old, new)
    steps = float32(T.arange(new))
    return (steps + 0.5 if half_pixel_centers else steps) * (float32(top) / float32(bottom))


def resize_nearest(x: Value, size: Dims, align_corners: bool, half_pixel_centers: bool) -> Value:
    x = ranked(x, 4)
    for axis, new in zip((1, 2), size, strict=True):
        at = resize_coordinates(x.shape[axis], new, align_corners, half_pixel_centers)
        nearest = cast(T.floor(at + 0.5 if align_corners else at), torch.int64)
        x = indexing.gather(x, axis, T.minimum(nearest, x.shape[axis] - 1))
    return x


def local_response_norm(x: Value, radius: int, bias: float, alpha: float, beta: float) -> Value:
    size, pads = 2 * radius + 1, [(radius, radius)]
    squares = T.reshape(x * x, [product(x.shape[:-1]), 1, x.shape[-1]])
    mean = windows.average_pool(squares, [size], [1], pads, [1], pads)
    return x / (T.reshape(mean, x.shape) * (alpha * size) + bias) ** beta


def uniform(shape: Dims) -> Value:
    """In float32, whatever the module's dtype."""
    return T.rand_like(float32(full(shape, 0, torch.int64)))


def multinomial(logits: Value, count: Dim, dtype: torch.dtype) -> Value:
    """`count` draws for each row. A class whose logit is not finite is never drawn."""
    logits = float32(stop_gradient(ranked(logits, 2)))
    sums = T.cumsum(T.softmax(T.where(T.isnan(logits) | T.isinf(logits), -torch.inf, logits), 1), 1)[:, None]
    draws = uniform([logits.shape[0], largest(count, 0), 1]) * sums[..., -1:]
    return T.sum(cast(sums <= draws, dtype), [2])
