"""Shapes, and ops that move elements without changing them."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch

from bridge._builder import Constant, T, Value
from bridge._builder.formats import tf_semantics
from bridge._builder.formats.tf_semantics import pairs, ranked, require_natural
from bridge._builder.graph.constants import literal
from bridge._builder.graph.sizes import axis_of, largest, product, smallest, with_rank
from bridge._builder.operations import indexing, tensors, windows
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.indexing import require_all, unwrapped
from bridge._builder.operations.tensors import as_value, cast, from_sizes, full, to_sizes
from bridge.frontends.registry import Ints, SizeArg, Sizes
from bridge.frontends.tf import protos
from bridge.frontends.tf.ops.axes import constants, named, named_once, on_axis, permuted
from bridge.frontends.tf.ops.segments import extent
from bridge.frontends.tf.ops.table import op

Policy = Literal["", "DEFAULT", "ERROR", "IGNORE"]  # for indices that are out of range


def _per_axis(numbers: Value, x: Value, count: int = 1) -> Sizes:
    """If the graph does not say how many they are, the rank of `x` does."""
    return to_sizes(T.reshape(numbers, [x.ndim * count]) if numbers.static_numel is None else numbers)


@op
def Shape(x: Value, *, out_type: int) -> Value:
    return from_sizes(x.shape, protos.dtype(out_type))


@op
def ShapeN(*xs: Value, out_type: int) -> list[Value]:
    return [Shape(x, out_type=out_type) for x in xs]


@op
def Size(x: Value, *, out_type: int) -> Value:
    return as_value(product(x.shape), protos.dtype(out_type))


op.add("Rank", lambda x: literal(x.ndim, torch.int32))


@op
def BroadcastArgs(a: Value, b: Value) -> Value:
    rank = max(len(to_sizes(x)) for x in (a, b))
    a, b = (from_sizes(with_rank(to_sizes(x), rank), x.dtype) for x in (a, b))
    return T.maximum(a, b) * T.minimum(a * b, 1)  # a 1 stretches, even to nothing


@op
def Fill(shape: Sizes, value: Value, *, index_type: int) -> Value:
    return full(shape, T.reshape(value, []), value.dtype)


@op
def Empty(shape: Sizes, *, dtype: int, init: bool) -> Value:
    return full(shape, 0, protos.dtype(dtype))


@op
def Range(start: Value, limit: Value, delta: Value) -> Value:
    require_all(
        T.where(delta > 0, start, limit) <= T.where(delta > 0, limit, start), "a range runs the wrong way"
    )
    if not start.dtype.is_floating_point and [to_sizes(start), to_sizes(delta)] == [[0], [1]]:
        return cast(T.arange(largest(to_sizes(limit)[0], 0)), start.dtype)
    return stop_gradient(tensors.arange(start, limit, delta))


@op
def LinSpace(start: Value, stop: Value, count: SizeArg) -> Value:
    return stop_gradient(
        start + cast(T.arange(count), start.dtype) * ((stop - start) / largest(count - 1, 1))
    )


@op
def Reshape(x: Value, shape: Sizes) -> Value:
    return T.reshape(x, shape)


@op
def ExpandDims(x: Value, axis: SizeArg) -> Sequence[Value]:
    return on_axis(axis, x, lambda axis: [T.unsqueeze(x, axis)], more=1)


@op
def Squeeze(x: Value, *, squeeze_dims: Ints) -> Value:
    return tf_semantics.squeeze_axes(x, squeeze_dims)


@op
def Transpose(x: Value, order: Value) -> Value:
    return permuted(x, _per_axis(order, x))


@op
def InvertPermutation(order: Value) -> Value:
    positions = cast(T.arange(order.shape[0]), order.dtype)
    inverse = T.index_put(positions, [cast(unwrapped(order), torch.int64)], positions)
    require_all(T.eq(indexing.gather(inverse, 0, order), positions), "a permutation repeats a number")
    return inverse


@op
def ConcatV2(x: Value, *rest: Value) -> Sequence[Value]:
    return Concat(to_sizes(rest[-1])[0], x, *rest[:-1])


@op
def Concat(axis: SizeArg, x: Value, *xs: Value) -> Sequence[Value]:
    return on_axis(axis, x, lambda axis: [T.cat([x, *xs], axis)])


@op
def Pack(x: Value, *xs: Value, axis: int) -> Value:
    known = next((part.shape for part in (x, *xs) if part.dims is not None), None)
    return T.stack(
        [T.reshape(p, known) if p.dims is None and known is not None else p for p in (x, *xs)], axis
    )


@op
def Unpack(x: Value, *, num: int, axis: int) -> list[Value]:
    return tf_semantics.unpack(x, num, axis)


@op
def Split(axis: SizeArg, x: Value, *, num_split: int) -> Sequence[Value]:
    return on_axis(axis, x, lambda axis: indexing.chunk(x, axis_of(axis, x.ndim), num_split))


@op
def SplitV(x: Value, lengths: Value, axis: SizeArg, *, num_split: int) -> Sequence[Value]:
    sizes = to_sizes(T.reshape(lengths, [num_split]))
    return on_axis(axis, x, lambda axis: tf_semantics.split_sizes(x, sizes, axis))


@op
def Slice(x: Value, begin: Value, size: Value) -> Value:
    return tf_semantics.sized_slice(x, _per_axis(begin, x), _per_axis(size, x))


@op
def StridedSlice(x: Value, begin: Sizes, end: Sizes, strides: Sizes, **masks: int) -> Value:
    return tf_semantics.strided_slice(x, begin, end, strides, **masks)


@op
def TensorStridedSliceUpdate(
    x: Value, begin: Sizes, end: Sizes, strides: Sizes, updates: Value, **masks: int
) -> Value:
    positions = T.reshape(T.arange(product(x.shape)), x.shape)
    chosen = tf_semantics.strided_slice(positions, begin, end, strides, **masks)
    updates = T.reshape(T.broadcast_to(updates, chosen.shape), [-1])
    return T.reshape(T.index_put(T.reshape(x, [-1]), [T.reshape(chosen, [-1])], updates), x.shape)


@op
def Tile(x: Value, counts: Value) -> Value:
    x = ranked(x, len(multiples := _per_axis(counts, x)))
    if all(1 in pair for pair in zip(x.shape, multiples, strict=True)):  # no copy is needed
        return T.broadcast_to(x, [size * times for size, times in zip(x.shape, multiples, strict=True)])
    return T.tile(x, multiples)


@op
def BroadcastTo(x: Value, shape: Sizes) -> Value:
    return T.broadcast_to(x, shape)


@op.also("PadV2")
def Pad(x: Value, amounts: Value, value: Value | float = 0) -> Value:
    for amount in (paddings := _per_axis(amounts, x, 2)):
        require_natural(amount, "a padding is negative")
    return windows.pad(ranked(x, len(paddings) // 2), pairs(paddings), value=value)


@op
def MirrorPad(x: Value, amounts: Value, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Value:
    x = ranked(x, len(paddings := _per_axis(amounts, x, 2)) // 2)
    for size, pair in zip(x.shape, pairs(paddings), strict=True):
        require_natural(smallest(*pair), "a padding is negative")
        if pair != (0, 0):
            require_natural(
                size - (mode == "REFLECT") - largest(*pair), "a padding is more than its axis can mirror"
            )
    return windows.pad(x, pairs(paddings), mode.lower())


@op
def ReverseV2(x: Value, axes: Sizes) -> Value:
    if (known := constants(axes)) is None:
        return Reverse(x, named_once(axes, x.ndim))
    return T.flip(x, sorted(axis_of(axis, x.ndim) for axis in known))


@op
def Reverse(x: Value, chosen: Value) -> Value:
    if isinstance(chosen, Constant):
        return T.flip(x, [axis for axis, flag in enumerate(chosen.tensor.tolist()) if flag])
    for axis in range(x.ndim):
        x = T.where(chosen[axis], T.flip(x, [axis]), x)
    return x


@op
def ReverseSequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    return indexing.reverse_sequence(x, unwrapped(ranked(lengths, 1)), seq_dim, batch_dim)


@op
def Roll(x: Value, shifts: Sizes, axes: Sizes) -> Value:
    if (known := constants(axes)) is None:
        shifts = to_sizes(T.sum(named(axes, x.ndim) * from_sizes(shifts)[:, None], [0]))
        known = [*range(x.ndim)]
    for shift, axis in zip(shifts, known, strict=True):
        size = x.shape[axis_of(axis, x.ndim)]
        x = indexing.gather(x, axis, (T.arange(size) - shift) % largest(size, 1))
    return x


@op.also("Gather")
def GatherV2(x: Value, indices: Value, axis: SizeArg = 0, *, batch_dims: int = 0) -> Sequence[Value]:
    return on_axis(axis, x, lambda axis: [tf_semantics.gather(x, indices, axis, batch_dims)])


def _addressed(x: Value, indices: Value, policy: Policy) -> tuple[Value, Value]:
    """Where the policy ignores bad indices, they point at a new last row of zeros."""
    if policy != "IGNORE" or not (count := indices.shape[-1]):
        return x, unwrapped(indices)
    is_bad = (indices < 0) | (indices >= from_sizes(x.shape[:count], indices.dtype))
    spare = from_sizes([x.shape[0], *[0] * (count - 1)], indices.dtype)
    indices = T.where(T.amax(cast(is_bad, torch.int32), [-1], True) > 0, spare, indices)
    return windows.pad(x, [(0, 1), *[(0, 0)] * (x.ndim - 1)]), indices


@op
def GatherNd(x: Value, indices: Value, *, bad_indices_policy: Policy = "") -> Value:
    return indexing.gather_nd(*_addressed(x, indices, bad_indices_policy))


def scatter(how: str) -> Callable[..., Value]:
    reduce = {"Update": None, "Add": "sum", "Sub": "sum", "Max": "amax", "Min": "amin"}[how]

    def run(x: Value, indices: Value, updates: Value, *, bad_indices_policy: Policy = "") -> Value:
        if not isinstance(indices.shape[-1], int):  # the ranks tell how many coordinates an index has
            indices = T.reshape(indices, [*indices.shape[:-1], x.ndim + indices.ndim - 1 - updates.ndim])
        table, indices = _addressed(x, indices, bad_indices_policy)
        y = indexing.scatter_nd(table, indices, -updates if how == "Sub" else updates, reduce)
        return y if table is x else T.reshape(y[:-1], x.shape)

    return run


op.add_all({f"TensorScatter{how}": how for how in ("Update", "Add", "Sub", "Max", "Min")}, scatter)


@op
def ScatterNd(indices: Value, updates: Value, shape: Sizes, *, bad_indices_policy: Policy = "") -> Value:
    zeros = full(shape, 0, updates.dtype)
    return scatter("Add")(zeros, indices, updates, bad_indices_policy=bad_indices_policy)


@op
def DynamicPartition(x: Value, partitions: Value, *, num_partitions: int) -> list[Value]:
    rows = T.reshape(x, [product(partitions.shape), *x.shape[partitions.ndim :]])
    flat = indexing.checked(T.reshape(partitions, [-1]), num_partitions)
    return [indexing.gather(rows, 0, T.nonzero(T.eq(flat, i))[:, 0]) for i in range(num_partitions)]


@op.also("ParallelDynamicStitch")
def DynamicStitch(*inputs: Value) -> Value:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    element = parts[0].shape[indices[0].ndim :]
    y = full([extent(T.cat([T.reshape(index, [-1]) for index in indices])), *element], 0, parts[0].dtype)
    for index, part in zip(indices, parts, strict=True):  # a later part overwrites an earlier one
        y = indexing.scatter_nd(y, unwrapped(index)[..., None], part)
    return y


op.add("Where", lambda x: T.nonzero(x))


@op
def Bitcast(x: Value, *, type: int) -> Value:
    """Between types of one width."""
    return tensors.reinterpreted(x, protos.dtype(type))


@op
def OneHot(indices: Value, depth: SizeArg, on: Value, off: Value, *, axis: int) -> Value:
    return indexing.one_hot(indices, depth, stop_gradient(on), stop_gradient(off), axis)


@op
def SpaceToBatchND(x: Value, block: Sizes, paddings: Sizes) -> Value:
    return tf_semantics.space_to_batch(x, block, pairs(paddings))


@op
def BatchToSpaceND(x: Value, block: Sizes, crops: Sizes) -> Value:
    return tf_semantics.batch_to_space(x, block, pairs(crops))


@op
def SpaceToBatch(x: Value, paddings: Sizes, *, block_size: int) -> Value:
    return SpaceToBatchND(x, [block_size] * 2, paddings)


@op
def BatchToSpace(x: Value, crops: Sizes, *, block_size: int) -> Value:
    return BatchToSpaceND(x, [block_size] * 2, crops)


def _blocks(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def run(x: Value, *, block_size: int, data_format: Literal["NHWC", "NCHW"]) -> Value:
        if data_format == "NHWC":
            return function(x, block_size)
        return tf_semantics.channels_first(function(tf_semantics.channels_last(x), block_size))

    return run


op.add_all(
    {"SpaceToDepth": tf_semantics.space_to_depth, "DepthToSpace": tf_semantics.depth_to_space}, _blocks
)
