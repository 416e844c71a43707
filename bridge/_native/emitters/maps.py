"""Kernels that write formulas element by element, or reduce one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from bridge._native.emitters.elements import ARITHMETIC, Place, instructions, views_read
from bridge._native.emitters.functions import (
    Axis,
    Carried,
    Function,
    Kernel,
    Pointers,
    access_cycles,
    axes_of,
    lanes_for,
    parameters,
)
from bridge._native.emitters.sharing import Shareable
from bridge._native.extents import Extent, Int, magnitude, smallest, usual
from bridge._native.tensors import TAKE, Tensor, View, numel, parts
from bridge._processor.target import Target
from bridge._vectors.lanes import Lanes, where

_FOLD_CYCLES = 12  # of combining a vector's lanes
_UNROLLED_TERMS = 9  # a window of three by three


def map_kernel(target: Target, writes: Sequence[tuple[View, Tensor]]) -> Kernel:
    """All have one shape. Every element is read before any at its place is written."""
    results, formulas = zip(*writes, strict=True)
    views = [*results, *(read := views_read(*formulas))]
    outer, along, cycles = _loops(target, views, formulas)
    code = Shareable(cycles, numel(results[0]))

    def write(at: Pointers, count: Int, _: Carried) -> None:
        place = Place(code, read, at[len(results) :], along.strides[len(results) :], count, lanes_for(count))
        for y, pointer, stride in zip([place.value(x) for x in formulas], at, along.strides, strict=False):
            code.store(y, pointer, stride, count)

    code.over(outer, along, target.lanes, parameters(views), write)
    return Kernel(code, views, cycles)


def reduction_kernel(target: Target, result: View, x: Tensor, op: Any, identity: Any) -> Kernel:
    """`result` has the shape of `x`, and a stride of 0 along the axes that `op` combines."""
    read, combine = views_read(x), ARITHMETIC[op]
    views = [result, *read]
    loops, along, cycles = _loops(target, views, [x])
    code = Shareable(cycles, numel(x))
    outer, reduced = ([axis for axis in loops if bool(axis.strides[0]) == kept] for kept in (True, False))

    def value(at: Pointers, count: Int, lanes: int) -> Lanes:
        return Place(code, read, at[1:], along.strides[1:], count, lanes).value(x)

    def side_by_side(at: Pointers, count: Int, _: Carried) -> None:
        start = Lanes.of(code, identity, x.dtype, lanes := lanes_for(count))
        unrolled = _UNROLLED_TERMS if instructions(x) < 4 else 1
        (y,) = code.nest(reduced, at, lambda p, c: [combine(c[0], value(p, count, lanes))], [start], unrolled)
        code.store(y, at[0], along.strides[0], count)

    def across(at: Pointers) -> None:
        start = Lanes.of(code, identity, x.dtype, lanes := lanes_for(smallest(along.size, target.lanes)))

        def add(at: Pointers, count: Int, carried: Carried) -> Carried:
            terms = value(at, count, lanes)
            if isinstance(count, Extent):
                terms = where(code.mask(count, lanes), terms, identity)
            else:
                terms = terms.picked([i if i < count else lanes for i in range(lanes)], identity)
            return [combine(carried[0], terms)]

        (y,) = code.nest(reduced, at, lambda p, c: code.chunks(along, lanes, p, add, c), [start])
        code.store(folded(y, combine), at[0], 0, 1)

    if along.strides[0]:
        code.over(outer, along, target.lanes, parameters(views), side_by_side)
    else:
        code.loops([axis.size for axis in outer], lambda i: across(code.at(parameters(views), outer, i)))
    return Kernel(code, views, cycles)


def ramp_kernel(target: Target, result: View) -> Kernel:
    """Writes each position of a vector."""
    code, (size,) = Function(), result.shape

    def write(at: Pointers, count: Int, carried: Carried) -> Carried:
        code.store(carried[0], at[0], 1, count)
        return [carried[0] + target.lanes]

    first = code.positions(target.lanes, result.dtype)
    code.chunks(Axis(size, (1,)), target.lanes, parameters([result]), write, [first])
    return Kernel(code, [result], usual(size) / target.lanes)


def folded(x: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    while half := x.count // 2:
        x = combine(x.picked(range(half)), x.picked(range(half, 2 * half)))
    return x


def _loops(
    target: Target, views: Sequence[View], formulas: Sequence[Tensor]
) -> tuple[list[Axis], Axis, float]:
    """The outer loops in the order of memory, the axis that best fills the lanes, and their cycles."""
    axes = axes_of(views) or [Axis(1, (1,) * len(views))]
    axes.sort(key=lambda axis: -magnitude(axis.strides[0] or max(axis.strides, key=magnitude)))
    work, elements = instructions(*formulas) / 2 + 1, math.prod(usual(axis.size) for axis in axes)
    offsets = {part.operands[1] for x in formulas for part in parts(x) if part.op == TAKE}
    results = math.prod(usual(axis.size) for axis in axes if axis.strides[0])

    def cycles(axis: Axis) -> float:
        count = min(size := usual(axis.size), target.lanes)
        memory = sum(
            access_cycles(2 * stride if view in offsets else stride, count)
            for view, stride in zip(views, axis.strides, strict=True)
        )
        folds = 0 if axis.strides[0] else results * _FOLD_CYCLES
        return elements / size * -(-size // target.lanes) * (work + memory) + folds

    along = axes.pop(min(reversed(range(len(axes))), key=lambda i: cycles(axes[i])))
    return axes, along, cycles(along)
