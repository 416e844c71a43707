"""Shared operations that pick or place elements: slice, split, gather, scatter and one-hot."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder.graph.nodes import Constant, Dim, Size, Value
from bridge._builder.graph.sizes import agree, axis_of, nonnegative, product
from bridge._builder.operations.tensors import (
    along,
    as_value,
    cast,
    full,
    move_axis,
    reduce,
    require,
    to_sizes,
)
from bridge._builder.recorder.record import T, call
from bridge._builder.vocabulary import VIEWS
from bridge._errors import Invalid

_FAR = 2**31 - 1  # exporters write "to the end" as this or more


def index(x: Value, key: Any) -> Value:
    """`x[key]` for ints, sizes, slices with any step, None and an ellipsis."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if ... in parts:
        at = parts.index(...)
        parts[at : at + 1] = [slice(None)] * (x.ndim - sum(part is not None for part in parts) + 1)
    indexed = [part for part in parts if part is not None]
    if len(indexed) > x.ndim:
        raise Invalid(f"{len(indexed)} indices are too many for {x}")
    slices = [part if isinstance(part, slice) else slice(None) for part in indexed]
    backwards = [axis for axis, part in enumerate(slices) if part.step is not None and part.step < 0]
    x = call(operator.getitem, T.flip(x, backwards), list(map(_forwards, slices, x.shape)))
    axis = 0
    for part in parts:
        if part is None or isinstance(part, slice):
            x = T.unsqueeze(x, axis) if part is None else x
            axis += 1
        else:
            x = T.select(x, axis, part)
    return x


def _forwards(part: slice, size: Dim) -> slice:
    start, stop, step = part.start, part.stop, 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise Invalid("a slice's step is zero")
    if step < 0:  # the axis has been flipped, which takes index i to -1 - i
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    end = size if isinstance(size, int) else _FAR
    start, stop = (max(-end, min(b, end)) if isinstance(b, int) else b for b in (start, stop))
    first, last = start in (None, 0, -end), stop in (None, end, size)
    return slice(
        None if first else start, None if last else stop, None if abs(step) == 1 else min(abs(step), _FAR)
    )


def slice_axis(x: Value, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Value:
    return x[(*[slice(None)] * axis_of(axis, x.ndim), slice(start, stop, step))]


def split(x: Value, axis: int, sizes: Sequence[Dim]) -> list[Value]:
    axis = axis_of(axis, x.ndim)
    agree(x.shape[axis], sum(sizes), what="the axis and the sum of its parts")
    if sizes[-1] != x.shape[axis] - sum(sizes[:-1]):
        whole = T.eq(as_value(x.shape[axis], torch.int64), sum(sizes))
        require(whole, f"the parts of a split must add up to its axis {axis}")
    parts, start = [], 0
    for size in sizes:
        # The reshape tells the type system what a slice of a dynamic axis cannot.
        shape = [*x.shape[:axis], size, *x.shape[axis + 1 :]]
        part = slice_axis(x, axis, start, start := start + size)
        parts.append(T.reshape(part, shape) if isinstance(size, int) else part)
    return parts


def chunk(x: Value, axis: int, count: int) -> list[Value]:
    return split(x, axis, [x.shape[axis] // count] * count)


def gather(x: Value, axis: int, indices: Value) -> Value:
    """`numpy.take`. Negative indices count from the end."""
    axis = axis_of(axis, x.ndim)
    if indices.dims == ():
        if isinstance(indices, Constant) or indices.items is not None:
            return T.select(x, axis, *to_sizes(indices))
        # Indexing with a 0-d tensor would read its value, which a compiled graph cannot.
        return T.select(gather(x, axis, T.unsqueeze(indices, 0)), axis, 0)
    return call(operator.getitem, x, [*[slice(None)] * axis, cast(indices, torch.int64)])


def wrap_negative(indices: Value, size: Dim) -> Value:
    indices = cast(indices, torch.int64)
    if isinstance(indices, Constant) and (indices.tensor >= 0).all():
        return indices
    return T.where(indices < 0, indices + size, indices)


def require_all(condition: Value, message: str) -> None:
    """`require`, for each element. It holds if there are none."""
    if condition.dims != ():
        failures = cast(~condition, torch.int64)
        failures = T.reshape(failures, [-1]) if failures.dims is None else failures
        condition = T.eq(reduce(torch.sum, failures, range(failures.ndim), False), 0)
    require(condition, message)


def unwrapped(indices: Value) -> Value:
    """`indices`, for a source that rejects a negative one, which torch would count from the end."""
    if not _is_natural(indices):
        require_all(indices >= 0, "an index is negative")
    return indices


def _is_natural(x: Value, depth: int = 10) -> bool:
    """Whether no element can be negative, as with positions that are made from ranges."""
    if isinstance(x, Constant):
        return bool((x.tensor >= 0).all())
    if x.op is torch.full:
        return nonnegative(x.args[1])
    if x.op in (torch.arange, torch.argmax, torch.argmin, torch.nonzero):
        return True
    sources = x.args[: 2 if x.op in (torch.add, torch.mul) else int(x.op in (*VIEWS, torch.Tensor.to))]
    are_wide = all(getattr(source, "dtype", None) in (torch.int32, torch.int64) for source in (x, *sources))
    return bool(depth and sources) and are_wide and all(_is_natural(source, depth - 1) for source in sources)


def checked(indices: Value, size: Dim) -> Value:
    """`indices` as int64. The run stops unless each is in [0, size)."""
    indices = cast(indices, torch.int64)
    require_all((indices >= 0) & (indices < size), "an index is out of range")
    return indices


def flat_position(indices: Sequence[Value], shape: Sequence[Dim]) -> Value:
    """One index for the first axes of `shape`. Unchecked, too large a one would reach the next row."""
    flat, *rest = (checked(wrap_negative(i, size), size) for i, size in zip(indices, shape, strict=False))
    for index, size in zip(rest, shape[1:], strict=False):
        flat = flat * size + index
    return flat


def _columns(indices: Value) -> list[Value]:
    return [T.select(cast(indices, torch.int64), -1, i) for i in range(indices.shape[-1])]


def _first_row(indices: Value) -> Value:
    """For indices with no coordinates, each of which addresses the whole tensor."""
    return full([*indices.shape[:-1], 1], 0, torch.int64)


def gather_nd(x: Value, indices: Value, batch_dims: int = 0) -> Value:
    if indices.ndim == 1:
        return gather_nd(x, indices[None])[0]
    if indices.shape[-1] == 0:
        return gather_nd(T.unsqueeze(x, batch_dims), _first_row(indices), batch_dims)
    rows = [along(T.arange(x.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return call(operator.getitem, x, [*rows, *_columns(indices)])


def scatter_nd(x: Value, indices: Value, updates: Value, reduce: str | None = None) -> Value:
    """`reduce` is None to overwrite, or one of `torch.scatter_reduce`'s."""
    if indices.ndim == 1:
        indices, updates = indices[None], updates[None]
    if indices.shape[-1] == 0:
        return scatter_nd(x[None], _first_row(indices), updates, reduce)[0]
    columns = _columns(indices)
    if reduce is None:
        return T.index_put(x, columns, updates)
    rows, width = flat_position(columns, x.shape), product(x.shape[len(columns) :])
    table = T.reshape(x, [product(x.shape[: len(columns)]), width])
    updates = T.reshape(updates, [product(rows.shape), width])
    rows = T.broadcast_to(T.reshape(rows, [-1, 1]), updates.shape)
    return T.reshape(T.scatter_reduce(table, 0, rows, updates, reduce), x.shape)


def arg_extreme(find: Any, x: Value, axis: int, keepdim: bool, unless_first: bool = False) -> Value:
    """`find` is `torch.argmax` or `torch.argmin`. They would pick a NaN, which the runtimes pass over."""
    is_softmax = x.op is torch.softmax and x.dims and (x.args[1] - axis) % x.ndim == 0  # all NaN, or none
    if x.dtype.is_floating_point and not is_softmax:
        x = T.where(T.isnan(x), nan_stand_in(find, x, axis, unless_first), x)
    return call(find, x, axis, keepdim)


def nan_stand_in(find: Any, x: Value, axis: int, unless_first: bool) -> Value:
    """A number that `find` passes over, or else chooses if it comes first."""
    worst = as_value(torch.inf if find is torch.argmin else -torch.inf, x.dtype)
    if not unless_first:
        return worst
    return T.where(along(T.eq(T.arange(x.shape[axis]), 0), axis, x.ndim), -worst, worst)


def one_hot(indices: Value, depth: Dim, on: Value, off: Value, axis: int) -> Value:
    """An index outside [0, depth) gives a row that is all `off`."""
    if not isinstance(depth, Size) and not nonnegative(depth):
        raise Invalid(f"the depth is {depth}")
    indices = T.unsqueeze(cast(indices, torch.int64), axis)
    classes = T.arange(depth) if axis == -1 else along(T.arange(depth), axis, indices.ndim)
    return T.where(T.eq(indices, classes), on, off)


def reverse_sequence(x: Value, lengths: Value, time_axis: int, batch_axis: int) -> Value:
    """Each row's first `length` steps reversed, and the rest left in place."""
    steps = along(T.arange(x.shape[time_axis]), time_axis, x.ndim)
    lengths = along(cast(lengths, torch.int64), batch_axis, x.ndim)
    require_all(lengths <= x.shape[time_axis], "a sequence's length is more than its axis")
    source = T.where(steps < lengths, lengths - 1 - steps, steps)
    return T.gather(x, time_axis, T.broadcast_to(source, x.shape))


def top_k(x: Value, k: Dim, axis: int, largest: bool) -> tuple[Value, Value]:
    """Of equal values the lower index comes first, which `torch.topk` does not promise."""
    require(as_value(k, torch.int64) >= 0, "k is negative")
    values, order = T.sort(x, dim=axis, descending=largest, stable=True)
    shape = list(x.shape)
    shape[axis] = k
    return T.reshape(slice_axis(values, axis, 0, k), shape), T.reshape(slice_axis(order, axis, 0, k), shape)


def cumulate(op: Any, x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """`op` is `torch.cumsum` or `torch.cumprod`."""
    flipped = [axis] if reverse else []
    x = T.flip(x, flipped)
    if exclusive:
        shape, last = x.shape, move_axis(x, axis, -1)
        shifted = call(torch.nn.functional.pad, last, [1, 0], value=float(op is torch.cumprod))[..., :-1]
        x = T.reshape(move_axis(shifted, -1, axis), shape)
    return T.flip(call(op, x, axis), flipped)
