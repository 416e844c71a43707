"""For ops whose axes are an input, and may be known only at run time."""

from collections.abc import Callable, Sequence

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.sizes import axis_of, largest, product
from bridge._builder.operations import control, indexing, sorting
from bridge._builder.operations.tensors import along, cast, from_sizes, to_sizes
from bridge._errors import Invalid


def constants(numbers: Sequence[Dim]) -> list[int] | None:
    known = [number for number in numbers if isinstance(number, int)]
    return known if len(known) == len(numbers) else None


def _positive(axes: Sequence[Dim], rank: int) -> Value:
    return indexing.checked(indexing.wrap_negative(from_sizes(axes), rank), rank)


def on_axis(axis: Dim, x: Value, build: Callable[[int], Sequence[Value]], more: int = 0) -> Sequence[Value]:
    """`build(axis)`, or else a branch for each axis of `x`, and for `more` after those."""
    if isinstance(axis, int):
        return build(axis)
    if not (rank := x.ndim + more):
        raise Invalid("a scalar has no axis")
    chosen = _positive([axis], rank)

    def among(first: int) -> Sequence[Value]:
        if first == rank - 1:
            return build(first)
        return control.branch(T.eq(chosen, first), lambda: build(first), lambda: among(first + 1))

    return among(0)


def named(axes: Sequence[Dim], rank: int) -> Value:
    """A matrix of integers, with 1 where the row's axis is the column's number."""
    return cast(T.eq(_positive(axes, rank)[:, None], T.arange(rank)), torch.int64)


def named_once(axes: Sequence[Dim], rank: int) -> Value:
    """For each axis, whether it is among `axes`."""
    counts = T.sum(named(axes, rank), [0])
    indexing.require_all(counts <= 1, "an axis is named twice")
    return counts > 0


def sizes_at(sizes: Sequence[Dim], axes: Value) -> list[Dim]:
    return [largest(size, 0) for size in to_sizes(indexing.gather(from_sizes(sizes), 0, axes))]


def permuted(x: Value, order: Sequence[Dim]) -> Value:
    if (known := constants(order)) is not None:
        return T.permute(x, [axis_of(axis, len(known)) for axis in known])
    x, rank = ranked(x, len(order)), len(order)
    named_once(order, rank)
    strides = [product(x.shape[axis + 1 :]) for axis in range(rank)]
    sizes, strides = (sizes_at(numbers, _positive(order, rank)) for numbers in (x.shape, strides))
    first, *rest = (along(T.arange(sizes[axis]) * strides[axis], axis, rank) for axis in range(rank))
    return T.reshape(indexing.gather(T.reshape(x, [-1]), 0, sum(rest, first)), sizes)


def reduced(x: Value, axes: Sequence[Dim], keep_dims: bool, build: Callable[..., Value]) -> Value:
    """`build(x, axes, keep_dims)`. Axes that are not constants are moved to the end first."""
    if (known := constants(axes)) is not None:
        return build(x, known, keep_dims)
    is_named = named_once(axes, x.ndim)
    moved = permuted(x, to_sizes(sorting.ascending(cast(is_named, torch.int32))))
    y = build(moved, range(x.ndim - len(axes), x.ndim), False)
    return T.reshape(y, to_sizes(T.where(is_named, 1, from_sizes(x.shape)))) if keep_dims else y
