"""Sparse tensors, which a graph holds as three dense ones: indices, values and a shape."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.sizes import axis_of, is_negative, largest, product, smallest
from bridge._builder.operations import indexing, sorting, windows
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.indexing import gather, gather_nd, require_all, unwrapped
from bridge._builder.operations.tensors import as_value, cast, from_sizes, full, squeeze, to_sizes
from bridge.frontends.registry import Ints, SizeArg, Sizes
from bridge.frontends.tf.ops.elementwise import Div
from bridge.frontends.tf.ops.segments import bincount, extent, members, segments
from bridge.frontends.tf.ops.signals import conjugate
from bridge.frontends.tf.ops.table import op


def packed(values: Value, kept: Value) -> tuple[Value, Value, Value]:
    """The `kept` values as a sparse tensor, with no gaps between them along the last axis."""
    found = T.nonzero(kept)
    places = gather_nd(T.cumsum(cast(kept, torch.int64), -1), found) - 1
    indices = T.cat([found[:, :-1], places[:, None]], 1)
    return indices, gather_nd(values, found), from_sizes([*values.shape[:-1], extent(places)])


def _flat(indices: Value, shape: Sequence[Dim]) -> Value:
    return indexing.flat_position([unwrapped(indices)[:, axis] for axis in range(len(shape))], shape)


@op
def SparseToDense(
    indices: Value, shape: Sizes, values: Value, default: Value, *, validate_indices: bool
) -> Value:
    indices = unwrapped(indices if indices.ndim == 2 else T.reshape(indices, [-1, 1]))
    if validate_indices:
        flat = _flat(indices, shape)
        require_all(flat[:-1] < flat[1:], "sparse indices are out of order, or repeated")
    values = T.broadcast_to(values, indices.shape[:1])
    return indexing.scatter_nd(full(shape, default, values.dtype), indices, values)


@op
def SparseReorder(indices: Value, values: Value, shape: Sizes) -> Sequence[Value]:
    order = sorting.ascending(_flat(indices, shape))
    return gather(indices, 0, order), gather(values, 0, order)


@op
def SparseReshape(indices: Value, shape: Sizes, wanted: Sizes) -> Sequence[Value]:
    rest = product(shape) // largest(product(largest(size, -size) for size in wanted), 1)
    sizes = [size + is_negative(size) * (rest + 1) for size in wanted]
    require_all(T.eq(as_value(product(sizes), torch.int64), product(shape)), "the shapes do not fit")
    strides = from_sizes([largest(product(sizes[axis + 1 :]), 1) for axis in range(len(sizes))])
    return _flat(indices, shape)[:, None] // strides % T.maximum(from_sizes(sizes), 1), from_sizes(sizes)


@op
def SparseFillEmptyRows(indices: Value, values: Value, shape: Value, default: Value) -> Sequence[Value]:
    is_empty = T.eq(members(unwrapped(indices[:, 0]), to_sizes(shape[0])[0]), 0)
    added = T.nonzero(is_empty)
    rows = T.cat([indices, windows.pad(added, [(0, (shape.static_numel or indices.shape[1]) - 1)])])
    filled = T.cat([values, full(added.shape[:1], default, values.dtype)])
    order = sorting.ascending(rows[:, 0])
    places = sorting.inverse(order)[: values.shape[0]]
    return gather(rows, 0, order), gather(filled, 0, order), is_empty, places


@op
def SparseSlice(indices: Value, values: Value, shape: Value, start: Value, size: Value) -> Sequence[Value]:
    outside = cast((indices < start) | (indices >= start + size), torch.int32)
    kept = T.nonzero(T.eq(T.sum(outside, [1]), 0))[:, 0]
    return gather(indices, 0, kept) - start, gather(values, 0, kept), T.minimum(size, T.relu(shape - start))


@op
def SparseSplit(axis: int, indices: Value, values: Value, shape: Value, *, num_split: int) -> Sequence[Value]:
    whole = to_sizes(shape)[axis := axis_of(axis, len(to_sizes(shape)))]
    is_split = T.eq(T.arange(shape.shape[0]), axis)
    ends = [whole // num_split * i + smallest(whole % num_split, i) for i in range(num_split + 1)]
    pieces = [
        SparseSlice(indices, values, shape, cast(is_split, shape.dtype) * a, T.where(is_split, b - a, shape))
        for a, b in pairwise(ends)
    ]
    return [part for parts in zip(*pieces, strict=True) for part in parts]


@op
def SparseConcat(*parts: Value, concat_dim: int) -> Sequence[Value]:
    count = len(parts) // 3
    shapes, moved = list(map(to_sizes, parts[2 * count :])), []
    shape, axis = list(shapes[0]), axis_of(concat_dim, len(shapes[0]))
    shape[axis] = 0
    for indices, own in zip(parts, shapes, strict=False):
        moved.append(indices + from_sizes([size * (i == axis) for i, size in enumerate(shape)]))
        shape[axis] += own[axis]
    values = stop_gradient(T.cat(parts[count : 2 * count]))
    return *SparseReorder(T.cat(moved), values, shape), from_sizes(shape)


@op
def SparseAdd(*parts: Value) -> Sequence[Value]:
    a, a_values, shape, b, b_values, _, least = parts
    indices = T.cat([a, b])
    _, firsts, ids, counts = sorting.unique(
        _flat(indices, to_sizes(shape)), 0, by_value=True, nans_are_equal=True
    )
    sums = segments("sum", T.cat([a_values, b_values]), ids, firsts.shape[0])
    kept = T.nonzero(T.eq(counts, 1) | (T.abs(sums) >= least))[:, 0]
    return gather(indices, 0, gather(firsts, 0, kept)), gather(sums, 0, kept), shape


@op
def SparseTensorDenseAdd(indices: Value, values: Value, shape: Sizes, dense: Value) -> Value:
    return indexing.scatter_nd(ranked(dense, len(shape)), unwrapped(indices), values, "sum")


@op
def SparseTensorDenseMatMul(
    indices: Value, values: Value, shape: Sizes, b: Value, *, adjoint_a: bool, adjoint_b: bool
) -> Value:
    rows, inner = (unwrapped(indices)[:, int(axis)] for axis in (adjoint_a, not adjoint_a))
    b = conjugate(T.permute(b, [1, 0])) if adjoint_b else ranked(b, 2)
    terms = (conjugate(values) if adjoint_a else values)[:, None] * gather(b, 0, inner)
    return segments("sum", terms, rows, shape[adjoint_a])


def _groups(indices: Value, shape: Sizes, axes: Ints) -> tuple[Value, list[Dim]]:
    """Each value's place in the flattened result of a reduction, and the shape of that."""
    reduced = {axis_of(axis, len(shape)) for axis in axes}
    sizes = [1 if axis in reduced else size for axis, size in enumerate(shape)]
    return _flat(indices * from_sizes([int(axis not in reduced) for axis in range(len(shape))]), sizes), sizes


def _reduction(how: str) -> Callable[..., Value]:
    def run(indices: Value, values: Value, shape: Sizes, axes: Ints, *, keep_dims: bool) -> Value:
        ids, sizes = _groups(indices, shape, axes)
        y = T.where(members(ids, product(sizes)) > 0, segments(how, values, ids, product(sizes)), 0)
        return squeeze(T.reshape(y, sizes), () if keep_dims else axes)

    return run


op.add_all({"SparseReduceSum": "sum", "SparseReduceMax": "amax"}, _reduction)


@op
def SparseSoftmax(indices: Value, values: Value, shape: Sizes) -> Value:
    indices, values = SparseReorder(indices, values, shape)
    ids, sizes = _groups(indices, shape, [-1])
    powers = T.exp(values - gather(segments("amax", stop_gradient(values), ids, product(sizes)), 0, ids))
    return powers / gather(segments("sum", powers, ids, product(sizes)), 0, ids)


def _with_dense(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def run(indices: Value, values: Value, shape: Sizes, dense: Value) -> Value:
        return function(values, gather_nd(T.broadcast_to(dense, shape), unwrapped(indices)))

    return run


op.add_all({"SparseDenseCwiseMul": T.mul, "SparseDenseCwiseDiv": Div}, _with_dense)


@op
def SparseBincount(
    indices: Value, values: Value, shape: Sizes, size: SizeArg, weights: Value, *, binary_output: bool
) -> Value:
    rows = indices[:, 0] if len(shape) > 1 else T.arange(1)
    return bincount(values, rows, [*shape[:-1][:1], size], weights, binary_output)


@op
def DenseToDenseSetOperation(
    a: Value, b: Value, *, set_operation: Literal["a-b", "b-a", "intersection", "union"]
) -> Sequence[Value]:
    # In a run of equal values, those of `a` come first.
    values, order = T.sort(T.cat([a, b], -1), dim=a.ndim - 1, descending=False, stable=True)
    places, of_b = T.arange(values.shape[-1]), order >= a.shape[-1]
    before, after = T.relu(places - 1), T.minimum(places + 1, values.shape[-1] - 1)
    is_first, is_last = (T.ne(values, gather(values, -1, at)) | T.eq(places, at) for at in (before, after))
    kept = {
        "a-b": is_last & ~of_b,
        "b-a": is_first & of_b,
        "intersection": ~is_first & of_b & ~gather(of_b, -1, before),
        "union": is_first,
    }
    return packed(values, kept[set_operation])
