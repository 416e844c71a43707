"""Shapes, fills, and ops that move elements without changing them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.formats import tf_semantics as tf
from bridge._builder.graph import sizes
from bridge._builder.graph.constants import literal
from bridge._builder.graph.sizes import axis_of, largest, smallest
from bridge._builder.operations import indexing, tensors, windows
from bridge._builder.operations.tensors import cast, from_sizes, full, to_sizes
from bridge._errors import Invalid
from bridge.frontends.registry import Ints, SizeArg, Sizes
from bridge.frontends.tflite.ops.table import op
from bridge.frontends.tflite.storage import dtype_of

op.add("RANK", lambda x: literal(x.ndim, torch.int32))
op.add("ZEROS_LIKE", lambda x: full(x.shape, 0, x.dtype))
op.add("RANGE", lambda start, limit, delta: tensors.arange(start, limit, delta))
op.add("SQUEEZE", lambda x, *, squeeze_dims=(): tf.squeeze_axes(x, squeeze_dims))
op.add("PACK", lambda x, *xs, values_count=0, axis=0: T.stack([x, *xs], axis))
op.add("UNPACK", lambda x, *, num, axis=0: tf.unpack(x, num, axis))
op.add("GATHER", lambda x, indices, *, axis=0, batch_dims=0: tf.gather(x, indices, axis, batch_dims))
op.add("GATHER_ND", lambda x, indices: indexing.gather_nd(x, indexing.unwrapped(indices)))
op.add("WHERE", lambda x: T.nonzero(x))
op.add("SPACE_TO_DEPTH", lambda x, *, block_size: tf.space_to_depth(x, block_size))
op.add("DEPTH_TO_SPACE", lambda x, *, block_size: tf.depth_to_space(x, block_size))


@op
def SHAPE(x: Value, *, out_type: int = 0, _outputs: Sequence[Any]) -> Value:
    return from_sizes(x.shape, dtype_of(_outputs[0]))


@op
def FILL(shape: Sizes, value: Value) -> Value:
    return T.broadcast_to(T.reshape(value, []), shape)


def _random(draw: Callable[[Value], Value]) -> Callable[..., Value]:
    def run(shape: Sizes, *, seed: int = 0, seed2: int = 0) -> Value:
        """The numbers come from torch's generator, whatever the seeds."""
        return draw(full(shape, 0.0, torch.float32))

    return run


op.add_all({"RANDOM_UNIFORM": T.rand_like, "RANDOM_STANDARD_NORMAL": T.randn_like}, _random)


@op
def RESHAPE(x: Value, shape: Value | None = None, *, new_shape: Ints = ()) -> Value:
    if shape is not None and shape.ndim == 1 and shape.dtype == torch.int32:
        return T.reshape(x, to_sizes(shape))
    return T.reshape(x, [] if new_shape == [0] else new_shape)  # how old files write a scalar's shape


@op
def EXPAND_DIMS(x: Value, axis: int) -> Value:
    return T.unsqueeze(x, axis)


@op
def TRANSPOSE(x: Value, order: Ints) -> Value:
    return T.permute(x, [axis_of(axis, x.ndim) for axis in order])


@op
def CONCATENATION(*parts: Value, axis: int = 0) -> Value:
    return T.cat([x for x in parts if x.shape[axis] != 0] or parts, axis)


@op
def SPLIT(axis: int, x: Value, *, num_splits: int, _outputs: Sequence[Any]) -> list[Value]:
    sizes.agree(num_splits, len(_outputs), what="its numbers of outputs")
    return indexing.chunk(x, axis, num_splits)


@op
def SPLIT_V(x: Value, lengths: Sizes, axis: int, *, num_splits: int) -> list[Value]:
    return tf.split_sizes(x, lengths, axis)


@op
def SLICE(x: Value, begin: Sizes, size: Sizes) -> Value:
    return tf.sized_slice(x, begin, size)


@op
def STRIDED_SLICE(
    x: Value,
    begin: Sizes,
    end: Sizes,
    strides: Ints,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    end = [start + length for start, length in zip(begin, end, strict=True)] if offset else end
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return tf.strided_slice(x, begin, end, strides, *masks)


@op
def DYNAMIC_UPDATE_SLICE(x: Value, update: Value, starts: Sizes) -> Value:
    def spliced(whole: Value, axis: int) -> Value:
        if whole.shape[axis:] == update.shape[axis:]:
            return update
        size, length = whole.shape[axis], update.shape[axis]
        if size == length:
            return spliced(whole, axis + 1)
        start = smallest(largest(starts[axis], 0), size - length)  # the update moves until it fits
        before, old, after = (
            indexing.slice_axis(whole, axis, *bounds)
            for bounds in ((0, start), (start, start + length), (start + length, None))
        )
        return T.reshape(CONCATENATION(before, spliced(old, axis + 1), after, axis=axis), whole.shape)

    sizes.agree(x.ndim, update.ndim, len(starts), what="the ranks")
    return spliced(x, 0)


@op
def BROADCAST_TO(x: Value, shape: Sizes) -> Value:
    return T.broadcast_to(x, shape)


@op
def BROADCAST_ARGS(first: Value, second: Value) -> Value:
    def stretched(a: Dim, b: Dim) -> Dim:
        known = sizes.broadcast([a], [b])[0]
        return largest(a, b) * smallest(a * b, 1) if known is None else known

    shapes = to_sizes(first), to_sizes(second)
    aligned = (sizes.with_rank(shape, max(map(len, shapes))) for shape in shapes)
    return from_sizes(list(map(stretched, *aligned)), first.dtype)


@op
def TILE(x: Value, repeats: Sizes) -> Value:
    return T.tile(x, repeats)


@op
def PAD(x: Value, amounts: Sizes, value: Value | float = 0) -> Value:
    sizes.agree(2 * x.ndim, len(amounts), what="twice the rank and the number of paddings")
    indexing.require_all(from_sizes(amounts) >= 0, "a padding is negative")
    return windows.pad(x, tf.pairs(amounts), value=value)


op.add("PADV2", PAD)


@op
def MIRROR_PAD(x: Value, amounts: Sizes, *, mode: Literal[0, 1] = 0) -> Value:
    sizes.agree(2 * x.ndim, len(amounts), what="twice the rank and the number of paddings")
    return windows.pad(x, tf.pairs(amounts), "symmetric" if mode else "reflect")


@op
def REVERSE_V2(x: Value, axes: Ints) -> Value:
    return T.flip(x, [axis_of(axis, x.ndim) for axis in axes])


@op
def REVERSE_SEQUENCE(x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0) -> Value:
    return indexing.reverse_sequence(x, lengths, seq_dim, batch_dim)


@op
def SPACE_TO_BATCH_ND(x: Value, block: Ints, pads: Sizes) -> Value:
    return tf.space_to_batch(x, block, tf.pairs(pads))


@op
def BATCH_TO_SPACE_ND(x: Value, block: Ints, crops: Sizes) -> Value:
    return tf.batch_to_space(x, block, tf.pairs(crops))


@op
def ONE_HOT(indices: Value, depth: SizeArg, on: Value, off: Value, *, axis: int = 0) -> Value:
    narrowed = cast(indices, torch.int32)  # as the kernel does
    return indexing.one_hot(narrowed, depth, T.reshape(on, []), T.reshape(off, []), axis)


@op
def SCATTER_ND(indices: Value, updates: Value, shape: Sizes) -> Value:
    how = "amax" if updates.dtype == torch.bool else "sum"
    return indexing.scatter_nd(full(shape, 0, updates.dtype), indexing.unwrapped(indices), updates, how)


@op
def SPARSE_TO_DENSE(
    indices: Value, shape: Sizes, values: Value, default: Value, *, validate_indices: bool = False
) -> Value:
    indices = T.reshape(indexing.unwrapped(indices), [-1, len(shape)])
    return indexing.scatter_nd(FILL(shape, default), indices, T.broadcast_to(values, indices.shape[:1]))


def _on_diagonal(rows: Dim, columns: Dim) -> Value:
    return T.eq(T.arange(rows)[:, None], T.arange(columns))


@op
def MATRIX_DIAG(x: Value) -> Value:
    return T.where(_on_diagonal(x.shape[-1], x.shape[-1]), x[..., None], 0)


@op
def MATRIX_SET_DIAG(x: Value, diagonal: Value) -> Value:
    if x.ndim < 2:
        raise Invalid(f"{x} is not a matrix")
    by_row = windows.pad(diagonal, [(0, x.shape[-2] - diagonal.shape[-1])])
    return T.where(_on_diagonal(*x.shape[-2:]), by_row[..., None], x)
