"""Shared operations that sort, and find equal values by sorting."""

import torch

from bridge._builder.graph.nodes import Value
from bridge._builder.graph.sizes import product
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import as_value, cast, move_axis
from bridge._builder.recorder.record import T


def ascending(keys: Value) -> Value:
    """The positions along the last axis that sort it. Equal keys keep their order."""
    return T.sort(keys, dim=keys.ndim - 1, descending=False, stable=True)[1]


def inverse(order: Value) -> Value:
    return T.scatter(order, 0, order, T.arange(order.shape[0]))


def unique(x: Value, axis: int, *, by_value: bool, nans_are_equal: bool) -> tuple[Value, Value, Value, Value]:
    """The distinct slices along `axis`, where each comes first, which each slice is, and their counts.

    They are sorted `by_value`, or else in the order in which they come.
    """
    items, count = move_axis(x, axis, 0), x.shape[axis]
    rows, order = T.reshape(items, [count, product(items.shape[1:])]), T.arange(count)
    for column in reversed(range(rows.shape[1])):
        keys = gather(rows[:, column], 0, order)
        if x.dtype.is_floating_point:  # a NaN would derail the sort of an exported file
            order = gather(order, 0, ascending(T.where(T.isnan(keys), 0.0, keys)))
            keys = cast(T.isnan(gather(rows[:, column], 0, order)), torch.int32)
        order = gather(order, 0, ascending(keys))
    this, previous = (gather(rows, 0, gather(order, 0, T.relu(T.arange(count) - back))) for back in (0, 1))
    differs = T.ne(this, previous)
    if nans_are_equal:
        differs &= T.eq(this, this) | T.eq(previous, previous)
    is_first = (T.sum(cast(differs, torch.int64), [1]) > 0) | T.eq(T.arange(count), 0)
    starts = T.nonzero(is_first)[:, 0]
    counts = T.cat([starts, as_value(count, torch.int64)[None]])[1:] - starts
    firsts = gather(order, 0, starts)
    groups = gather(T.cumsum(cast(is_first, torch.int64), 0) - 1, 0, inverse(order))
    if not by_value:
        seen = ascending(firsts)
        firsts, counts = gather(firsts, 0, seen), gather(counts, 0, seen)
        groups = gather(inverse(seen), 0, groups)
    return gather(x, axis, firsts), firsts, groups, counts
