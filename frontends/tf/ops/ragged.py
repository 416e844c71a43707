"""Ragged tensors, which a graph holds as dense values, and for each ragged axis where its rows split."""

from collections.abc import Iterable, Sequence

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.graph.sizes import is_negative, largest, product
from bridge._builder.operations import indexing, windows
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.indexing import gather, require_all
from bridge._builder.operations.tensors import cast, from_sizes, full, to_sizes
from bridge._errors import Unsupported
from bridge.frontends.registry import SizeArg
from bridge.frontends.tf import protos
from bridge.frontends.tf.ops.segments import bincount, extent, members
from bridge.frontends.tf.ops.sparse import SparseFillEmptyRows
from bridge.frontends.tf.ops.table import op


def _splits(lengths: Value) -> Value:
    return windows.pad(T.cumsum(cast(lengths, torch.int64), 0), [(1, 0)])


def _cells(splits: Value) -> tuple[Value, Value]:
    """Each element's row, and its place in that."""
    splits = cast(splits, torch.int64)
    require_all((splits[:-1] <= splits[1:]) & T.eq(splits[0], 0), "row splits must start at 0, and not fall")
    count = largest(to_sizes(splits[-1])[0], 0)
    rows = T.reshape(T.cumsum(members(splits[1:], count + 1), 0)[:count], [count])
    return rows, T.arange(count) - gather(splits, 0, rows)


def _coordinates(count: Dim, levels: Iterable[Value]) -> tuple[list[Value], list[Dim]]:
    """Of each value under `count` rows with these splits, and the shape that just holds them."""
    coordinates, shape = [T.arange(count)], [count]
    for rows, places in map(_cells, levels):
        coordinates = [*(gather(outer, 0, rows) for outer in coordinates), places]
        shape.append(extent(places))
    return coordinates, shape


@op
def RaggedRange(starts: Value, limits: Value, deltas: Value, *, Tsplits: int) -> Sequence[Value]:
    require_all(T.ne(deltas, 0), "a step is zero")
    spans = limits - starts
    counts = T.ceil(spans / deltas) if starts.dtype.is_floating_point else -(-spans // deltas)
    counts = T.reshape(T.relu(cast(counts, torch.int64)), [-1])
    rows, places = _cells(splits := _splits(counts))
    start, delta = (gather(T.broadcast_to(x, counts.shape), 0, rows) for x in (starts, deltas))
    return cast(splits, protos.dtype(Tsplits)), stop_gradient(start + cast(places, start.dtype) * delta)


@op
def RaggedGather(*inputs: Value, OUTPUT_RAGGED_RANK: int) -> Sequence[Value]:
    *levels, values, indices = inputs
    shape = indices.shape
    outer = [T.arange(product(shape[:axis]) + 1) * shape[axis] for axis in range(1, len(shape))]
    chosen = indexing.checked(T.reshape(indices, [-1]), levels[0].shape[0] - 1)
    for splits in levels:
        starts, stops = (cast(gather(splits, 0, at), torch.int64) for at in (chosen, chosen + 1))
        outer.append(_splits(stops - starts))
        rows, places = _cells(outer[-1])
        chosen = gather(starts, 0, rows) + places
    kept = outer if shape else outer[1:]  # a single index gives that row alone
    return *(cast(splits, levels[0].dtype) for splits in kept), gather(values, 0, chosen)


@op
def RaggedTensorToSparse(*inputs: Value) -> Sequence[Value]:
    *levels, values = inputs
    uniform = [T.arange(product(values.shape[:i]) + 1) * values.shape[i] for i in range(1, values.ndim)]
    coordinates, shape = _coordinates(levels[0].shape[0] - 1, [*levels, *uniform])
    shape[len(levels) + 1 :] = values.shape[1:]
    return T.stack(coordinates, 1), T.reshape(values, [-1]), from_sizes(shape)


@op
def RaggedTensorToTensor(
    wanted: Value, values: Value, default: Value, *partitions: Value, row_partition_types: Sequence[str]
) -> Value:
    kinds = list(zip(row_partition_types, partitions, strict=True))
    first = to_sizes(kinds.pop(0)[1])[0] if kinds[0][0] == "FIRST_DIM_SIZE" else partitions[0].shape[0] - 1
    count = first = largest(first, 0)
    levels = []
    for kind, x in kinds:
        if kind not in ("ROW_SPLITS", "VALUE_ROWIDS"):
            raise Unsupported(f"rows that are given as {kind!r} are not supported")
        if kind == "VALUE_ROWIDS":
            require_all(x[:-1] <= indexing.unwrapped(x)[1:], "row ids are not sorted")
        levels.append(x if kind == "ROW_SPLITS" else _splits(members(x, count)))
        count = largest(to_sizes(levels[-1][-1])[0], 0)
    coordinates, needed = _coordinates(first, levels)
    sizes = to_sizes(wanted) if wanted.ndim else [-1] * len(needed)
    shape = [largest(size, 0) + is_negative(size) * own for size, own in zip(sizes, needed, strict=False)]
    # What does not fit goes to a spare last row.
    flat, fits = coordinates[0], coordinates[0] < shape[0]
    for at, size in zip(coordinates[1:], shape[1:], strict=True):
        flat, fits = flat * size + at, fits & (at < size)
    table = full([product(shape) + 1, *values.shape[1:]], default, values.dtype)
    table = T.index_put(table, [T.where(fits, flat, product(shape))], values)
    return T.reshape(table[:-1], [*shape, *values.shape[1:]])


@op
def RaggedFillEmptyRows(rows: Value, values: Value, count: SizeArg, default: Value) -> Sequence[Value]:
    indices, *rest = SparseFillEmptyRows(rows[:, None], values, from_sizes([count]), default)
    return indices[:, 0], *rest


@op
def RaggedBincount(
    splits: Value, values: Value, size: SizeArg, weights: Value, *, binary_output: bool
) -> Value:
    return bincount(values, _cells(splits)[0], [splits.shape[0] - 1, size], weights, binary_output)
