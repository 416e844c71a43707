"""Rules for the calls that move or pick elements. Most of them only change a view's strides."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from bridge._builder.graph.nodes import Constant, Value
from bridge._native import tensors
from bridge._native.scheduling.rules import NO_EMITTER, native
from bridge._native.scheduling.schedule import Schedule
from bridge._native.tensors import TAKE, Formula, Tensor, View, sliced
from bridge._runtime.quantization import dequantize

_MOST_RUNS = 4  # of evenly spaced constant indices that are copied as slices
_FILLED_WHOLE = 4096  # bytes up to which one fill is quicker than a fill for each side


class Padded(NamedTuple):
    """Not yet written, so that a convolution can add its own padding and choose the layout."""

    inner: Tensor
    widths: Sequence[tuple[int, int]]
    value: Any = 0

    @classmethod
    def by_nothing(cls, x: Tensor, value: Any = 0) -> "Padded":
        return cls(x, [(0, 0)] * len(x.shape), value)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size + sum(pair) for size, pair in zip(self.inner.shape, self.widths, strict=True))


def written(s: Schedule, x: Padded, order: Sequence[int] | None = None) -> Tensor:
    inner = x.inner
    if x.value == 0 and isinstance(inner, Formula) and inner.op is dequantize:
        q, scale, zero = inner.operands
        if all(isinstance(part, View) and part.number is not None for part in (scale, zero)):
            numbers: Any = scale, zero
            grid = [tensors.filled(part.number, part.dtype, x.shape) for part in numbers]
            return Formula(
                dequantize, [written(s, Padded(q, x.widths, grid[1].number), order), *grid], inner.dtype
            )
    return filled_in(s, x, tensors.new(x.shape, inner.dtype, order or s.order_of(inner)))


def filled_in(s: Schedule, x: Padded, y: View) -> View:
    inside = {axis: range(before, y.shape[axis] - after) for axis, (before, after) in enumerate(x.widths)}
    borders = [
        sliced(y, {axis: side})
        for axis, kept in inside.items()
        for side in (range(kept.start), range(kept.stop, y.shape[axis]))
        if side
    ]
    for border in [y] if len(borders) > 1 and y.buffer.size <= _FILLED_WHOLE else borders:
        s.write([(border, tensors.filled(x.value, y.dtype, border.shape))])
    s.write([(sliced(y, inside), x.inner)])
    return y


def _unless_constant_padding(x: Value, pad: Sequence[int], mode: str, _: Any) -> str | None:
    return None if mode == "constant" and min(pad, default=0) >= 0 else NO_EMITTER


@native(F.pad, unless=_unless_constant_padding, takes_empty=True)
def _pad(s: Schedule, node: Value, x: Tensor, pad: Sequence[int], _: str, value: Any) -> Padded:
    pairs = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    return Padded(x, [*[(0, 0)] * (len(x.shape) - len(pairs)), *pairs], 0 if value is None else value)


@native(torch.reshape, torch.unsqueeze, takes_empty=True)
def _reshape(s: Schedule, node: Any, x: Tensor, _: Any) -> Tensor:
    return s.reshaped(x, node.shape)


@native(torch.permute, takes_empty=True)
def _permute(s: Schedule, node: Value, x: Tensor, dims: Sequence[int]) -> Tensor:
    return tensors.permuted(x, dims)


@native(torch.broadcast_to, takes_empty=True)
def _broadcast_to(s: Schedule, node: Any, x: Tensor, _: Any) -> Tensor:
    return s.broadcast(x, node.shape)


@native(torch.select, takes_empty=True)
def _select(s: Schedule, node: Value, x: Tensor, dim: int, index: int) -> Tensor:
    return tensors.selected(x, dim % len(x.shape), index % x.shape[dim])


@native(torch.flip, takes_empty=True)
def _flip(s: Schedule, node: Value, x: Tensor, dims: Sequence[int]) -> Tensor:
    return sliced(x, {dim % len(x.shape): range(x.shape[dim])[::-1] for dim in dims if x.shape})


@native(torch.full, takes_empty=True)
def _full(s: Schedule, node: Any, _: Any, number: int) -> Tensor:
    return tensors.filled(number, node.dtype, node.shape)


@native(torch.arange, takes_empty=True)
def _arange(s: Schedule, node: Value, end: int) -> Tensor:
    return tensors.constant(np.arange(end, dtype=np.int64))


@native(torch.cat, takes_empty=True)
def _cat(s: Schedule, node: Any, pieces: Sequence[Tensor], dim: int) -> Tensor:
    dim %= len(pieces[0].shape)
    if len(pieces) == 1:
        return pieces[0]
    order, start = s.order_of(max(pieces, key=tensors.numel)), 0
    if max(piece.shape[dim] for piece in pieces) <= 2:  # or each would be written an element at a time
        order = [dim, *(axis for axis in order if axis != dim)]
    shape = [
        sum(piece.shape[dim] for piece in pieces) if i == dim else n for i, n in enumerate(pieces[0].shape)
    ]
    y = tensors.new(shape, pieces[0].dtype, order)
    for piece in pieces:
        s.write([(sliced(y, {dim: range(start, start := start + piece.shape[dim])}), piece)])
    return y


def _unless_in_range(x: Value, key: Sequence[Any], *_: Any) -> str | None:
    """Constant indices are checked here, and others as the function runs."""
    for size, index in zip(x.shape, key, strict=False):
        if isinstance(index, Value) and not (
            x.static_numel and index.static_numel and index.dtype == torch.int64
        ):
            return "it has an empty tensor" if index.dtype == torch.int64 else NO_EMITTER
        if isinstance(index, Constant) and not -size <= index.tensor.min() <= index.tensor.max() < size:  # type: ignore[operator]
            return "an index is out of range"
    return None


@native(operator.getitem, unless=_unless_in_range, takes_empty=True)
def _getitem(s: Schedule, node: Any, x: Tensor, key: Sequence[Any]) -> Tensor:
    indices = [part for part in key if not isinstance(part, slice)]
    if not indices:
        return sliced(x, {axis: range(x.shape[axis])[part] for axis, part in enumerate(key)})
    first = len(key) - len(indices)
    if isinstance(x, Formula) and x.op is dequantize:  # a table of int8 rows
        return Formula(
            dequantize, [_taken(s, node, s.held(part), first, indices) for part in x.operands], x.dtype
        )
    return _taken(s, node, s.held(x), first, indices)


def _taken(s: Schedule, node: Any, x: View, first: int, indices: Sequence[Tensor]) -> Tensor:
    offsets = _offsets(s, x, first, indices)
    if (view := _as_view(x, first, len(indices), offsets)) is not None:
        return view
    if offsets.is_constant and len(offsets.shape) == 1 and len(runs := _runs(offsets.array())) <= _MOST_RUNS:
        return _cat(s, node, [_as_view(x, first, len(indices), tensors.constant(run)) for run in runs], first)
    source = _spread(x, first, len(indices), offsets.shape, (0,) * len(offsets.shape))
    after = len(source.shape) - first - len(offsets.shape)
    offsets = tensors.reshaped(offsets, [*offsets.shape, *[1] * after])
    return Formula(TAKE, [source, tensors.broadcast(offsets, source.shape)], x.dtype)


def _offsets(s: Schedule, x: View, first: int, indices: Sequence[Any]) -> View:
    """How many elements of memory the indices move by, once they have been checked."""
    axes = list(zip(indices, x.shape[first:], x.strides[first:], strict=False))
    if all(isinstance(index, View) and index.is_constant for index in indices):
        return tensors.constant(
            np.asarray(sum(index.array() % size * stride for index, size, stride in axes))
        )
    total: Tensor = tensors.filled(0, torch.int64)
    for index, size, stride in axes:
        index = s.held(index)
        is_negative = s.apply(torch.lt, index, 0)
        index = s.apply(torch.where, is_negative, s.apply(torch.add, index, size), index)
        within = (s.apply(test, index, end) for test, end in ((torch.ge, 0), (torch.lt, size)))
        s.require(s.apply(torch.bitwise_and, *within))
        total = s.apply(torch.add, total, s.apply(torch.mul, index, stride))
    return s.copy(total, range(len(total.shape)))


def _spread(x: View, first: int, count: int, shape: Sequence[int], strides: Sequence[int]) -> View:
    """`x` with new axes in place of the `count` that are indexed."""
    return x._replace(
        shape=(*x.shape[:first], *shape, *x.shape[first + count :]),
        strides=(*x.strides[:first], *strides, *x.strides[first + count :]),
    )


def _as_view(x: View, first: int, count: int, offsets: View) -> Any:
    """None unless the offsets are constant, and evenly spaced along each of their axes."""
    if not (offsets.is_constant or x.number is not None):
        return None
    table = offsets.array() if offsets.is_constant else np.zeros(offsets.shape, np.int64)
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


@native(torch.index_put, unless=_unless_in_range)
def _index_put(s: Schedule, node: Value, x: Tensor, indices: Sequence[Tensor], values: Tensor) -> Tensor:
    """Where an index repeats, the last value stays."""
    y = s.copy(x)
    offsets = _offsets(s, y, 0, indices)
    values = s.broadcast(values, (*offsets.shape, *y.shape[len(indices) :]))
    place = _as_view(y, 0, len(indices), offsets)
    if place is not None and np.unique(offsets.array()).size == tensors.numel(offsets):
        s.write([(place, values)])
        return y
    rows = s.held(s.reshaped(values, [count := tensors.numel(offsets), *y.shape[len(indices) :]]))
    offsets, row = tensors.reshaped(offsets, [count]), _spread(y, 0, len(indices), (), ())

    def step(counter: str) -> None:
        s.write([(row._replace(shifts=((s.main.scalar(offsets.row(counter)), 1),)), rows.row(counter))])

    s.main.loop(count, step)
    return y
