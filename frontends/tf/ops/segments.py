"""Ops that group elements: segments, counts and distinct values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.formats import tf_semantics
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.sizes import largest, product, smallest
from bridge._builder.operations import indexing, sorting, windows
from bridge._builder.operations.tensors import cast, full, to_sizes
from bridge._errors import Invalid
from bridge.frontends.registry import Ints, SizeArg
from bridge.frontends.tf import protos
from bridge.frontends.tf.ops.elementwise import Div
from bridge.frontends.tf.ops.table import op


def segments(how: str, x: Value, ids: Value, count: Dim) -> Value:
    """`how` is one of `torch.scatter_reduce`'s."""
    empty = int(how == "prod")
    if how in ("amax", "amin"):
        limits: Any = torch.finfo(x.dtype) if x.dtype.is_floating_point else torch.iinfo(x.dtype)
        empty = limits.min if how == "amax" else limits.max
    return tf_semantics.segment_reduce(x, ids, largest(count, 0), how, empty)


def members(ids: Value, count: Dim) -> Value:
    """How often each number below `count` comes. The sum is in int32, because TFLite has no other."""
    return cast(segments("sum", full(ids.shape, 1, torch.int32), ids, count), torch.int64)


def extent(indices: Value) -> Dim:
    """The size of an axis that just holds the vector `indices`."""
    return largest(to_sizes(T.amax(T.cat([indices, full([1], -1, indices.dtype)]), [0]))[0] + 1, 0)


def _unsorted(how: str) -> Callable[..., Value]:
    def run(x: Value, ids: Value, count: SizeArg) -> Value:
        return segments(how, x, ids, count)

    return run


def _in_order(how: str, x: Value, ids: Value, count: Dim | None) -> Value:
    indexing.require_all(ids[:-1] <= indexing.unwrapped(ids)[1:], "segment ids are not sorted")
    y = segments("sum" if how in ("mean", "sqrtn") else how, x, ids, extent(ids) if count is None else count)
    sizes = T.reshape(members(ids, y.shape[0]), [y.shape[0], *[1] * (x.ndim - 1)])
    if how in ("amax", "amin"):
        return T.where(sizes > 0, y, 0)
    divisor = cast(T.maximum(sizes, 1), x.dtype)
    if how == "mean":
        return Div(y, divisor)
    return y / T.sqrt(divisor) if how == "sqrtn" else y


def _sorted(how: str) -> Callable[..., Value]:
    return lambda x, ids: _in_order(how, x, ranked(ids, 1), None)


def _of_rows(how: str) -> Callable[..., Value]:
    def run(
        x: Value, rows: Value, ids: Value, count: SizeArg | None = None, *, sparse_gradient: bool = False
    ) -> Value:
        return _in_order(how, tf_semantics.gather(x, ranked(rows, 1), 0), ranked(ids, 1), count)

    return run


_SEGMENTS = {"Sum": "sum", "Prod": "prod", "Max": "amax", "Min": "amin"}
op.add_all({f"UnsortedSegment{name}": how for name, how in _SEGMENTS.items()}, _unsorted)
op.add_all({f"Segment{name}": how for name, how in (_SEGMENTS | {"Mean": "mean"}).items()}, _sorted)
for _suffix in ("", "WithNumSegments"):
    op.add_all({f"SparseSegment{name}{_suffix}": name.lower() for name in ("Sum", "Mean", "SqrtN")}, _of_rows)


def bincount(x: Value, rows: Value, shape: Sequence[Dim], weights: Value, binary: bool) -> Value:
    """`rows` says in which row of the result each element counts. Empty weights count 1 each."""
    size = shape[-1]
    ids = cast(indexing.unwrapped(x), torch.int64)
    ids = T.where(ids < size, T.minimum(ids, size) + rows * size, -1)
    if binary or 0 in weights.shape:
        counts = members(ids, product(shape))
        return T.reshape(cast(T.minimum(counts, 1) if binary else counts, weights.dtype), shape)
    if weights.shape != x.shape:  # they may still turn out to be empty
        missing = product(x.shape) * (1 - smallest(product(weights.shape), 1))
        weights = windows.pad(T.reshape(weights, [-1]), [(0, missing)], value=1)
    return T.reshape(segments("sum", T.reshape(weights, x.shape), ids, product(shape)), shape)


@op
def DenseBincount(x: Value, size: SizeArg, weights: Value, *, binary_output: bool) -> Value:
    rows = T.arange(x.shape[0])[:, None] if x.ndim == 2 else T.arange(1)
    return bincount(x, rows, [*x.shape[:-1], size], weights, binary_output)


@op
def Bincount(x: Value, size: SizeArg, weights: Value) -> Value:
    return DenseBincount(T.reshape(x, [-1]), size, weights, binary_output=False)


@op.also("Unique", "UniqueV2", "UniqueWithCounts")
def UniqueWithCountsV2(x: Value, axis: Ints = (), *, out_idx: int) -> Sequence[Value]:
    """With an `axis`, the other axes must have fixed sizes. In 16-bit floats too, -0 equals 0."""
    if len(axis) > 1:
        raise Invalid("it takes one axis at most")
    x = x if axis else ranked(x, 1)
    y, _, *numbers = sorting.unique(x, axis[0] if axis else 0, by_value=False, nans_are_equal=False)
    return y, *(cast(part, protos.dtype(out_idx)) for part in numbers)


@op
def ListDiff(x: Value, y: Value, *, out_idx: int) -> Sequence[Value]:
    matches = T.sum(cast(T.eq(ranked(x, 1)[:, None], ranked(y, 1)), torch.int32), [1])
    kept = T.nonzero(T.eq(matches, 0))[:, 0]
    return indexing.gather(x, 0, kept), cast(kept, protos.dtype(out_idx))
