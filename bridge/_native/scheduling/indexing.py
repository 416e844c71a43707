"""Rules for the calls that read or write by index. No index is used before it has been checked."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bridge._builder.graph.nodes import Value
from bridge._native import tensors
from bridge._native.extents import Int, is_fixed, largest, smallest
from bridge._native.scheduling.movement import joined
from bridge._native.scheduling.rules import EMPTY, INVALID, NO_EMITTER, Call, native
from bridge._native.scheduling.schedule import Schedule
from bridge._native.sizing import shape_of
from bridge._native.tensors import TAKE, Formula, Span, Tensor, View, sliced
from bridge._runtime.quantization import dequantize

_MOST_RUNS = 4  # of evenly spaced constant indices that are copied as slices
_COMBINED_BY = {None: None, "sum": torch.add, "prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def _unless_positions(x: Value, key: Sequence[Any], *_: Any) -> str | None:
    indices = [part for part in key if isinstance(part, Value)]
    if any(index.dtype != torch.int64 for index in indices):
        return NO_EMITTER
    return EMPTY if indices and any(0 in part.shape for part in (x, *indices)) else None


def _unless_along(
    x: Value, dim: int, index: Value, src: Value | None = None, reduce: str | None = None
) -> str | None:
    if not x.ndim or reduce not in _COMBINED_BY or index.dtype != torch.int64:
        return NO_EMITTER
    fits = src is None or (src.ndim == index.ndim and all(map(operator.le, shape_of(index), shape_of(src))))
    return None if fits else INVALID


@native(operator.getitem, unless=_unless_positions, takes_empty=True)
def _getitem(s: Schedule, node: Call, x: Tensor, key: Sequence[Any]) -> Tensor:
    slices = [part for part in key if isinstance(part, slice)]
    x, first = sliced(x, dict(enumerate(map(_span, slices, x.shape, node.shape)))), len(slices)
    if not (
        indices := [_checked(s, key[axis], x.shape[axis], wraps=True) for axis in range(first, len(key))]
    ):
        return x
    if tensors.is_call(x, dequantize):  # a table of int8 rows
        return Formula(dequantize, [_taken(s, s.held(part), first, indices) for part in x.operands], x.dtype)
    return _taken(s, s.held(x), first, indices)


def _span(part: slice, size: Int, count: Int) -> Span:
    start = part.start or 0
    return Span(smallest(start, size) if start >= 0 else largest(start + size, 0), count, part.step or 1)


@native(torch.gather, unless=_unless_along)
def _gather(s: Schedule, node: Call, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _taken(s, s.held(x), 0, _along(s, x, dim, index))


@native(torch.index_put, unless=_unless_positions)
def _index_put(s: Schedule, node: Call, x: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    checked = [_checked(s, index, x.shape[axis], wraps=True) for axis, index in enumerate(indices)]
    return _put(s, x, checked, values)


@native(torch.scatter, torch.scatter_reduce, unless=_unless_along)
def _scatter(
    s: Schedule, node: Call, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str | None = None
) -> Tensor:
    values = sliced(src, {axis: Span(0, size) for axis, size in enumerate(index.shape)})
    return _put(s, x, _along(s, x, dim, index), values, _COMBINED_BY[reduce])


def _along(s: Schedule, x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    """A gather's or a scatter's index for every axis."""
    rank, dim = len(x.shape), dim % len(x.shape)
    if not all(axis == dim or size <= x.shape[axis] for axis, size in enumerate(index.shape)):
        s.require(tensors.filled(False, torch.bool))
    checked = _checked(s, index, x.shape[dim], wraps=False)
    return [checked if axis == dim else s.ramp(size, axis, rank) for axis, size in enumerate(index.shape)]


def _checked(s: Schedule, index: Tensor, size: Int, wraps: bool) -> Tensor:
    """Within the axis, or else the function stops here. If it `wraps`, -1 is the last."""
    values = index.array() if tensors.is_constant(index) and is_fixed(size) else None
    if values is not None and -size * wraps <= values.min() <= values.max() < size:
        return tensors.constant(np.asarray(values % size))
    mask = tensors.number_in(index.operands[1]) if tensors.is_call(index, torch.bitwise_and) else None
    if mask is not None and is_fixed(size) and 0 <= mask < size:  # as in the tables of integer ops
        return index
    index = s.held(index)
    if wraps:
        index = s.apply(torch.where, s.apply(torch.lt, index, 0), s.apply(torch.add, index, size), index)
    s.require(s.apply(torch.bitwise_and, s.apply(torch.ge, index, 0), s.apply(torch.lt, index, size)))
    return index


def _offsets(s: Schedule, x: View, first: int, indices: Sequence[Any]) -> View:
    """How many elements of memory the checked indices move by."""
    axes = list(zip(indices, x.strides[first:], strict=False))
    known = {i for i, (index, stride) in enumerate(axes) if tensors.is_constant(index) and is_fixed(stride)}
    total: Tensor = tensors.constant(
        np.asarray(sum(axes[i][0].array() * axes[i][1] for i in known), np.int64)
    )
    for i, (index, stride) in enumerate(axes):
        if i not in known:
            total = s.apply(torch.add, total, s.apply(torch.mul, index, stride))
    return total if isinstance(total, View) else s.copy(total, range(len(total.shape)))


def _taken(s: Schedule, x: View, first: int, indices: Sequence[Tensor]) -> Tensor:
    offsets = _offsets(s, x, first, indices)
    if (view := _as_view(x, first, len(indices), offsets)) is not None:
        return view
    if offsets.is_constant and len(offsets.shape) == 1 and len(runs := _runs(offsets.array())) <= _MOST_RUNS:
        return joined(s, [_as_view(x, first, len(indices), tensors.constant(run)) for run in runs], first)
    source = _spread(x, first, len(indices), offsets.shape, (0,) * len(offsets.shape))
    after = len(source.shape) - first - len(offsets.shape)
    offsets = tensors.reshaped(offsets, [*offsets.shape, *[1] * after])
    return Formula(TAKE, [source, tensors.broadcast(offsets, source.shape)], x.dtype)


def _put(s: Schedule, x: Tensor, indices: Sequence[Tensor], values: Tensor, combine: Any = None) -> View:
    """The values go in one after another, so where an index repeats and nothing combines, the last stays."""
    y = s.copy(x)
    offsets = _offsets(s, y, 0, indices)
    values = s.broadcast(values, (*offsets.shape, *y.shape[len(indices) :]))

    def write(place: View, value: Tensor) -> None:
        s.write([(place, s.apply(combine, place, value) if combine else value)])

    place, count = _as_view(y, 0, len(indices), offsets), tensors.numel(offsets)
    if place is not None and offsets.is_constant and np.unique(offsets.array()).size == count:
        write(place, values)
        return y
    rows = s.held(s.reshaped(values, [count, *y.shape[len(indices) :]]))
    offsets, row = tensors.reshaped(offsets, [count]), _spread(y, 0, len(indices), (), ())

    def step(counter: str) -> None:
        write(row._replace(shifts=((s.main.scalar(offsets.row(counter)), 1),)), rows.row(counter))

    s.main.loop(count, step)
    return y


def _spread(x: View, first: int, count: int, shape: Sequence[Int], strides: Sequence[Int]) -> View:
    """`x` with new axes in place of the `count` that are indexed."""
    return x._replace(
        shape=(*x.shape[:first], *shape, *x.shape[first + count :]),
        strides=(*x.strides[:first], *strides, *x.strides[first + count :]),
    )


def _as_view(x: View, first: int, count: int, offsets: View) -> Any:
    """None unless the offsets are constant, and evenly spaced along each of their axes."""
    if not offsets.is_constant:
        return None if x.number is None else _spread(x, first, count, offsets.shape, [0] * len(offsets.shape))
    table = offsets.array()
    steps = [np.diff(table, axis=axis) for axis in range(table.ndim)]
    if any(step.size and step.min() != step.max() for step in steps):
        return None
    strides = [int(step.flat[0]) if step.size else 0 for step in steps]
    return _spread(x, first, count, table.shape, strides)._replace(offset=x.offset + int(table.flat[0]))


def _runs(offsets: np.ndarray) -> list[np.ndarray]:
    """Evenly spaced parts. It stops counting beyond `_MOST_RUNS`."""
    runs: list[np.ndarray] = []
    while len(offsets) and len(runs) <= _MOST_RUNS:
        steps = np.diff(offsets)
        changes = np.flatnonzero(steps != steps[:1])
        run, offsets = np.split(offsets, [changes[0] + 1 if len(changes) else len(offsets)])
        runs.append(run)
    return runs
