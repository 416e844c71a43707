"""One kernel for every linear layer, matrix product and convolution, with what follows it as its epilogue."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from bridge._native.emitters.elements import Place, instructions, views_read
from bridge._native.emitters.functions import (
    Axis,
    Carried,
    Function,
    Kernel,
    Pointer,
    Pointers,
    lanes_for,
    parameters,
)
from bridge._native.emitters.maps import folded
from bridge._native.emitters.tiling import A, B, Tiling, summed_axes, tiling_of
from bridge._native.target import Target
from bridge._native.tensors import Formula, Tensor, View, constant
from bridge._vectors.lanes import Lanes, fma

_RESULT = 2  # its place among the kernel's views
_BUSY_SUMS = 8  # so many independent multiply-adds hide their latency
_UNROLLED = 96  # multiply-adds in the body of a loop
_INLINE_EPILOGUE = 64  # instructions; a longer one loops over the tile's rows, to compile sooner


def product_kernel(target: Target, result: View, x: Tensor, product: Formula) -> Kernel:
    """Writes `x`, in which `product` is the only product."""
    read = views_read(x)
    tiling = tiling_of(target, product, [result, *read])
    tile = _Tile(target, x, product, tiling, read)
    views = [product.views[A], tile.b, result, *read]
    code, rows = tile.code, tile.rows

    def over_rows(at: Pointers, _: Carried) -> None:
        _overlapping(code, rows, tiling.height, at, tile.write)

    # The columns are outermost, so that a panel of weights stays in the cache for all of its rows.
    def panel(at: Pointers) -> None:
        code.nest(tile.outer, at, over_rows)

    _overlapping(code, tile.columns, tiling.width, parameters(views), panel, tile.panel_stride)
    return Kernel(code, views, tiling.cycles)


def _overlapping(
    code: Function,
    axis: Axis,
    size: int,
    at: Pointers,
    body: Callable[[Pointers], None],
    panel_stride: int = 0,
) -> None:
    """The last block starts early, so that all are whole. Packed weights have a panel for each."""

    def block(index: str, _: Carried) -> None:
        start = code.emit(f"mul nsw i64 {index}, {size}")
        if axis.size % size:
            code.declare("llvm.umin.i64", "i64", ["i64", "i64"])
            start = code.emit(f"call i64 @llvm.umin.i64(i64 {start}, i64 {axis.size - size})")
        moved = list(code.moved(at, axis.strides, start))
        if panel_stride:
            moved[B] = code.shifted(at[B], index, panel_stride)
        body(moved)

    if axis.size == size:
        body(at)
    else:
        code.loop(-(-axis.size // size), block)


class _Tile:
    """The results whose sums are in registers at one time."""

    def __init__(
        self, target: Target, x: Tensor, product: Formula, tiling: Tiling, read: Sequence[View]
    ) -> None:
        self.code, self.target, self.tiling = Function(), target, tiling
        self.x, self.product, self.read = x, product, read
        self.is_integer = not product.dtype.is_floating_point
        self.depth = target.dot.depth if self.is_integer else 1
        is_narrow = not (self.is_integer or tiling.sums_in_lanes)
        self.lanes = min(target.lanes, lanes_for(tiling.width)) if is_narrow else target.lanes
        self.b = product.views[B]
        self.columns, self.rows, self.outer, self.panel_stride = tiling.columns, tiling.rows, tiling.outer, 0
        self.summed = summed_axes(product.detail, self.b.is_constant)
        self.is_padded = False  # whether the second operand has whole vectors
        if self.b.is_constant:
            self._pack()
        self.starts = range(0, tiling.width, 1 if tiling.sums_in_lanes else self.lanes)
        self.cells = [(row, start) for row in range(tiling.height) for start in self.starts]
        is_long = tiling.height > 1 and len(self.cells) * instructions(x) > _INLINE_EPILOGUE
        self.spill = self.code.scratch(product.dtype, len(self.cells) * self.lanes) if is_long else None

    def _pack(self) -> None:
        """Lays the weights out in the order in which the tile reads them."""
        tiling, detail = self.tiling, self.product.detail
        loops = [*tiling.outer, tiling.rows, tiling.columns]
        sums = [detail[i] for axis in self.summed for i in axis.members]
        shape = [axis.size if axis.strides[B] else 1 for axis in loops] + [axis.size for axis in sums]
        strides = [axis.strides[B] for axis in loops] + [axis.second_stride for axis in sums]
        values = self.b._replace(shape=tuple(shape), strides=tuple(strides)).array()
        values = values.reshape(*shape[: len(loops)], terms := math.prod(shape[len(loops) :]))
        self.is_padded = not tiling.sums_in_lanes and (self.is_integer or bool(tiling.columns.strides[B]))
        term_stride = 1
        if self.is_padded:
            size, width = values.shape[-2], min(values.shape[-2], tiling.width)
            starts = np.minimum(np.arange(0, size, width), size - width)
            term_stride = -(-tiling.width // self.lanes) * self.lanes
            picks = np.minimum(starts[:, None] + np.arange(term_stride), size - 1)
            panels = values[..., picks, :].reshape(*shape[: len(loops) - 1], *picks.shape, -1, self.depth)
            values = panels.swapaxes(-3, -2)  # [..., panel, term / depth, column, depth]
        self.b = constant(values)
        *outer, self.rows, self.columns = map(_with_weights_stride, loops, self.b.strides)
        self.outer = outer
        if self.is_padded:
            self.panel_stride = self.columns.strides[B]
            self.columns = _with_weights_stride(self.columns, self.depth * bool(tiling.columns.strides[B]))
        for i, axis in enumerate(self.summed):
            terms //= axis.size
            self.summed[i] = Axis(axis.size, (axis.strides[A], terms * term_stride))

    def write(self, at: Pointers) -> None:
        sums, tiling = self._sums(at[:_RESULT]), self.tiling
        if tiling.sums_in_lanes:
            totals = Lanes.of(self.code, 0, self.product.dtype, lanes_for(tiling.width))
            for i, total in enumerate(sums):
                totals = totals.made(
                    f"insertelement {totals}, float {self.code.lane(folded(total, operator.add))}, i32 {i}"
                )
            self._finish(at, [totals])
        elif self.spill is None:
            for row in range(tiling.height):
                mine = sums[row * len(self.starts) : (row + 1) * len(self.starts)]
                self._finish(self.code.moved(at, self.rows.strides, row), mine)
        else:
            for i, total in enumerate(sums):
                self.code.store(total, self.spill.plus(i * self.lanes), 1, self.lanes)
            rows = Axis(tiling.height, (*self.rows.strides, len(self.starts) * self.lanes))
            self.code.nest([rows], [*at, self.spill], self._finish_spilled)

    def _finish_spilled(self, at: Pointers, _: Carried) -> None:
        self._finish(at[:-1], [self.code.run(at[-1].plus(start), self.lanes) for start in self.starts])

    def _finish(self, at: Pointers, sums: Sequence[Lanes]) -> None:
        """One row of the tile."""
        strides = self.columns.strides
        for start, total in zip(self.starts, sums, strict=False):
            here, count = self.code.moved(at, strides, start), min(total.count, self.tiling.width - start)
            place = Place(
                self.code, self.read, here[_RESULT + 1 :], strides[_RESULT + 1 :], count, total.count
            )
            place.known[self.product] = total
            self.code.store(place.value(self.x), here[_RESULT], strides[_RESULT], count)

    def _sums(self, at: Pointers) -> list[Lanes]:
        """A small tile splits each sum several ways, and adds those at the end."""
        *outer, inner = self.summed
        cells, unit = len(self.cells), self.lanes if self.tiling.sums_in_lanes else self.depth
        steps, copies = -(-inner.size // unit), max(1, _UNROLLED // cells)
        ways = max(1, min(-(-_BUSY_SUMS // cells), steps // 4))
        chunk = unit * (steps if steps <= min(copies, 16) else max(ways, min(copies, 4) // ways * ways))

        def add(at: Pointers, count: int, carried: Carried) -> Carried:
            sums, loaded = list(carried), dict[Any, Lanes]()
            for step, term in enumerate(range(0, count, unit)):
                for i, cell in enumerate(self.cells, step % ways * cells):
                    a, b = (self._operand(at, k, cell, term, min(unit, count - term), loaded) for k in (A, B))
                    sums[i] = self._dot(a, b, sums[i]) if self.is_integer else fma(a, b, sums[i])
            return sums

        zeros = [Lanes.of(self.code, 0, self.product.dtype, self.lanes)] * (ways * cells)
        sums = self.code.nest(
            outer, at, lambda p, c: self.code.chunks(inner, chunk, p, add, c), zeros, copies // steps
        )
        return [reduce(operator.add, sums[i::cells]) for i in range(cells)]

    def _operand(
        self, at: Pointers, k: int, cell: tuple[int, int], term: int, terms: int, loaded: dict[Any, Lanes]
    ) -> Lanes:
        (row, start), stride = cell, self.columns.strides[k]
        pointer = at[k].plus(row * self.rows.strides[k] + start * stride + term * self.summed[-1].strides[k])
        if self.tiling.sums_in_lanes:
            stride, count = 1, terms
        elif k == B and self.is_padded:
            stride, count = 1, self.lanes
        else:
            count = min(self.lanes, self.tiling.width - start) if stride else self.lanes
        if (key := (k, pointer, count)) not in loaded:
            loaded[key] = self._loaded(pointer, k, stride, count)
        return loaded[key]

    def _loaded(self, pointer: Pointer, k: int, stride: int, count: int) -> Lanes:
        if not self.is_integer:
            return self.code.load(pointer, stride, count, self.lanes).to(self.product.dtype)
        if k == A:
            return self.code.run(pointer, 1, torch.int32).picked([0] * self.lanes).bits_as(pointer.dtype)
        return self.code.run(pointer, self.lanes * self.depth).to(
            torch.int16 if self.depth == 2 else torch.int8
        )

    def _dot(self, a: Lanes, b: Lanes, total: Lanes) -> Lanes:
        if (intrinsic := self.target.dot.intrinsic) is None:
            terms = a.to(torch.int32) * b.to(torch.int32)
            return total + terms.picked(range(0, a.count, 2)) + terms.picked(range(1, a.count, 2))
        return (
            total.called(intrinsic, total, a, b) if self.depth == 4 else total + total.called(intrinsic, a, b)
        )


def _with_weights_stride(axis: Axis, stride: int) -> Axis:
    return axis._replace(strides=(axis.strides[A], stride, *axis.strides[_RESULT:]))
