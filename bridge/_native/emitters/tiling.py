"""Chooses how a product fills the registers, by a rough count of cycles."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from bridge._native.emitters.functions import Axis, access_cycles, axes_of, merged
from bridge._native.target import Target
from bridge._native.tensors import Formula, SummedAxis, View

A, B = 0, 1  # the places of a product's operands among a kernel's views
_LATENCY = 4  # cycles of a multiply-add, of which two start in each
_MOST_DOTS = 8


class Tiling(NamedTuple):
    """A tile is `height` rows of `width` results. The last along an axis overlaps the one before it."""

    cycles: float
    columns: Axis  # which the lanes of the results follow
    width: int
    rows: Axis
    height: int
    outer: Sequence[Axis]
    sums_in_lanes: bool  # or else each lane sums a result of its own


def tiling_of(target: Target, product: Formula, others: Sequence[View] = ()) -> Tiling:
    """`others` are the views that the tile's results are combined with and written to."""
    views, is_integer = [*product.views, *others], not product.dtype.is_floating_point
    return _best(target, tuple(axes_of(views)), product.detail, len(views), views[B].is_constant, is_integer)


def summed_axes(detail: Sequence[SummedAxis], packed: bool) -> list[Axis]:
    """In the order of the first operand's memory. Packing makes any order suit the second."""
    axes = [Axis(size, (a,) if packed else (a, b), (i,)) for i, (size, a, b) in enumerate(detail)]
    return merged(sorted(axes, key=lambda axis: -abs(axis.strides[A]))) or [Axis(1, (1, 1)[: 2 - packed])]


@lru_cache(maxsize=4096)
def _best(
    target: Target,
    axes: tuple[Axis, ...],
    detail: Sequence[SummedAxis],
    views: int,
    packed: bool,
    is_integer: bool,
) -> Tiling:
    summed, single = summed_axes(detail, packed), Axis(1, (0,) * views)
    terms = math.prod(axis.size for axis in summed) / (target.dot.depth if is_integer else 1)
    results = math.prod(axis.size for axis in axes)
    in_pairs = is_integer and target.dot.depth == 2  # a multiply and then an add

    def tilings(columns: Axis) -> Iterator[Tiling]:
        others = [axis for axis in axes if axis is not columns]
        count = min(columns.size, target.lanes)
        strides = columns.strides[A], min(abs(columns.strides[B]), 1) if packed else columns.strides[B]
        finish = 1 + sum(access_cycles(stride, count) for stride in columns.strides[2:])
        for rows in (*(axis for axis in reversed(others) if 0 in axis.strides[:2]), single):
            outer = [axis for axis in others if axis is not rows]
            repeats = results // (rows.size * columns.size)
            for vectors, height in _shapes(target, -(-columns.size // target.lanes), rows.size, in_pairs):
                loads = sum(
                    access_cycles(stride, count) * (2 * vectors if stride else 1) * (height if moves else 1)
                    for stride, moves in zip(strides, rows.strides, strict=False)
                )
                step = (
                    max(height * vectors * (0.75 if in_pairs else 0.5), loads, min(_LATENCY, 32 / terms))
                    + loads / 8
                )
                width = min(columns.size, vectors * target.lanes)
                tiles = repeats * -(-rows.size // height) * -(-columns.size // width)
                cycles = tiles * (terms * step + height * vectors * finish + 8)
                yield Tiling(cycles, columns, width, rows, height, outer, False)

    def dots(columns: Axis) -> Tiling:
        width, depth = _evened(columns.size, min(_MOST_DOTS, target.lanes)), summed[-1].size
        steps = terms / depth * -(-depth // target.lanes)
        tiles = results // columns.size * -(-columns.size // width)
        cycles = tiles * (steps * (width + 1) + 5 * width + 16)
        return Tiling(cycles, columns, width, single, 1, [x for x in axes if x is not columns], True)

    # An integer instruction takes neighbours of the sum from one operand, the same for every lane.
    possible = [axis for axis in axes if not (is_integer and axis.strides[A])] or [single]
    found = [tiling for columns in reversed(possible) for tiling in tilings(columns)]
    if not is_integer and set(summed[-1].strides) == {1}:
        found += map(dots, reversed(possible))
    return min(found, key=lambda tiling: tiling.cycles)


def _shapes(target: Target, vectors: int, rows: int, in_pairs: bool) -> list[tuple[int, int]]:
    """Each (vectors, height) whose sums leave registers for one side's operands and a little more."""
    shapes = []
    for wide in sorted({_evened(vectors, most) for most in range(1, 9)}):
        free = target.registers - 2
        height = max(h for h in range(1, 13) if h == 1 or h * wide + min(h, wide) <= free)
        # Pairs need no long tile to hide a latency, so one that overlaps less may be better.
        shapes += [
            (wide, _evened(rows, h)) for h in range(height, height // 2 if in_pairs else height - 1, -1)
        ]
    return shapes


def _evened(total: int, most: int) -> int:
    """The least size that covers `total` in as few parts as `most` does."""
    return -(-total // -(-total // most))
