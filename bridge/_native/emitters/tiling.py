"""Chooses how a product fills the registers, by a rough count of cycles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from bridge._native.emitters.functions import Axis, access_cycles, axes_of, merged
from bridge._native.extents import is_fixed, magnitude, usual
from bridge._native.tensors import Formula, SummedAxis, View
from bridge._processor.target import Target

A, B = 0, 1  # the places of a product's operands among a kernel's views
_LATENCY = 4  # cycles of a multiply-add, of which two start in each
_MOST_DOTS = 8
# A second operand that spans more elements leaves the cache, and comes back quickly only in packed panels.
_CACHED_SPAN, _SCATTER_COST = 2**17, 1.15
# A dynamic axis needs more tiles for what is left over, and may turn out to be too short to fill one.
_MOST_DYNAMIC_ROWS, _MOST_DYNAMIC_VECTORS = 8, 2
_DYNAMIC_ROWS_COST, _DYNAMIC_COLUMNS_COST = 1.05, 1.5


class Tiling(NamedTuple):
    """A tile is `height` rows of `width` results. The last along a fixed axis overlaps the one before it."""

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
    return _best(target, tuple(axes_of(views)), product.detail, len(views), is_packed(product), is_integer)


def is_packed(product: Formula) -> bool:
    """Whether the second operand is laid out for the tile when it is compiled."""
    return product.views[B].is_stored and all(is_fixed(x.size, x.second_stride) for x in product.detail)


def summed_axes(detail: Sequence[SummedAxis], packed: bool) -> list[Axis]:
    """In the order of the first operand's memory. Packing makes any order suit the second."""
    axes = [Axis(size, (a,) if packed else (a, b), (i,)) for i, (size, a, b) in enumerate(detail)]
    return merged(sorted(axes, key=lambda axis: -magnitude(axis.strides[A]))) or [
        Axis(1, (1, 1)[: 2 - packed])
    ]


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
    terms = math.prod(usual(axis.size) for axis in summed) / (target.dot.depth if is_integer else 1)
    results = math.prod(usual(axis.size) for axis in axes)
    in_pairs = is_integer and target.dot.depth == 2  # a multiply and then an add

    weights = terms * math.prod(usual(axis.size) for axis in axes if axis.strides[B])
    is_uncached = (weights if packed else terms * magnitude(summed[-1].strides[B])) > _CACHED_SPAN

    def tiled(each: float, columns: Axis, width: int, rows: Axis, height: int, in_lanes: bool) -> Tiling:
        """`each` is the cycles of one tile."""
        cycles = each * results
        for axis, size, cost in ((rows, height, _DYNAMIC_ROWS_COST), (columns, width, _DYNAMIC_COLUMNS_COST)):
            cycles *= -(-axis.size // size) / axis.size if isinstance(axis.size, int) else cost / size
        outer = [axis for axis in axes if axis is not rows and axis is not columns]
        return Tiling(cycles, columns, width, rows, height, outer, in_lanes)

    def rows_for(columns: Axis) -> list[Axis]:
        return [*(axis for axis in reversed(axes) if axis is not columns and 0 in axis.strides[:2]), single]

    def finish(columns: Axis, count: int) -> float:
        return 1 + sum(access_cycles(stride, count) for stride in columns.strides[2:])

    def tilings(columns: Axis) -> Iterator[Tiling]:
        size = columns.size if isinstance(columns.size, int) else _MOST_DYNAMIC_VECTORS * target.lanes
        count = min(size, target.lanes)
        strides = columns.strides[A], int(bool(columns.strides[B])) if packed else columns.strides[B]
        scatter = _SCATTER_COST if is_uncached and not (packed and strides[B]) else 1
        for rows in rows_for(columns):
            for vectors, height in _shapes(target, -(-size // target.lanes), rows, in_pairs):
                loads = sum(
                    access_cycles(stride, count) * (2 * vectors if stride else 1) * (height if moves else 1)
                    for stride, moves in zip(strides, rows.strides, strict=False)
                )
                step = (
                    max(height * vectors * (0.75 if in_pairs else 0.5), loads, min(_LATENCY, 32 / terms))
                    + loads / 8
                )
                each = terms * step * scatter + height * vectors * finish(columns, count) + 8
                yield tiled(each, columns, min(size, vectors * target.lanes), rows, height, False)

    def dots(columns: Axis) -> Iterator[Tiling]:
        depth = usual(summed[-1].size)
        steps = terms / depth * -(-depth // target.lanes)
        for rows, most in itertools.product(rows_for(columns), (min(_MOST_DOTS, target.lanes), 4)):
            width = _evened(columns.size, most) if isinstance(columns.size, int) else most
            height = _heights(rows, _tallest(target.registers - 1, width), 1)[0]
            loads = sum(
                (width if columns.strides[k] else 1) * (height if rows.strides[k] else 1) for k in (A, B)
            )
            step = max(height * width / 2, loads) + loads / 8
            each = steps * step + height * (2.5 * width + 4 + finish(columns, width)) + 16
            yield tiled(each, columns, width, rows, height, True)

    # An integer instruction takes neighbours of the sum from one operand, the same for every lane.
    possible = [axis for axis in axes if not (is_integer and axis.strides[A])] or [single]
    kinds = (tilings, dots) if not is_integer and set(summed[-1].strides) == {1} else (tilings,)
    found = (tiling for kind in kinds for columns in reversed(possible) for tiling in kind(columns))
    return min(found, key=lambda tiling: tiling.cycles)


def _shapes(target: Target, vectors: int, rows: Axis, in_pairs: bool) -> Iterator[tuple[int, int]]:
    for wide in sorted({_evened(vectors, most) for most in range(1, 9)}):
        tallest = _tallest(target.registers - 2, wide)
        # Pairs need no long tile to hide a latency, so one that overlaps less may be better.
        for height in _heights(rows, tallest, -(-tallest // 2) if in_pairs else 1):
            yield wide, height


def _tallest(registers: int, wide: int) -> int:
    """The sums must leave registers for one side's operands."""
    return max(h for h in range(1, 13) if h == 1 or h * wide + min(h, wide) <= registers)


def _heights(rows: Axis, tallest: int, choices: int) -> list[int]:
    if isinstance(rows.size, int):
        return [_evened(rows.size, tallest - less) for less in range(choices)]
    return [min(tallest, _MOST_DYNAMIC_ROWS)]


def _evened(total: int, most: int) -> int:
    """The least size that covers `total` in as few parts as `most` does."""
    return -(-total // -(-total // most))
