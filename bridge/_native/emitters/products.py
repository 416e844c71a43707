"""One kernel for every linear layer, matrix product and convolution, with what follows it as its epilogue."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch

from bridge._native.emitters.elements import Place, instructions, views_read
from bridge._native.emitters.functions import Axis, Carried, Kernel, Pointer, Pointers, lanes_for, parameters
from bridge._native.emitters.sharing import Index, Shareable, steps_over
from bridge._native.emitters.tiling import A, B, Tiling, is_packed, summed_axes, tiling_of
from bridge._native.extents import Extent, Int, magnitude, smallest, usual
from bridge._native.memory import ALIGNMENT
from bridge._native.tensors import Formula, Tensor, View, constant, numel
from bridge._processor.target import Target
from bridge._vectors.lanes import Lanes, fma

_RESULT = 2  # its place among the kernel's views
_BUSY_SUMS = 8  # so many independent multiply-adds hide their latency
_UNROLLED = 96  # multiply-adds in the body of a loop
_INLINE_EPILOGUE = 64  # instructions; a longer one loops over the tile's rows, to compile sooner
_BLOCK_BYTES = 192 * 1024  # of the first operand, which stay in the second-level cache for every panel
_LEAST_BLOCK_ROWS = 256  # or the weights would come from memory too often
# For the rows that a dynamic axis leaves over. A batch is often no more than those, and each tile reads all
# of the weights, so there are many. Beside dynamic columns each would be compiled twice.
_LESSER_HEIGHTS, _FEWER_LESSER_HEIGHTS = (4, 3, 2, 1), (3, 1)


def product_kernel(target: Target, result: View, x: Tensor, product: Formula) -> Kernel:
    """Writes `x`, in which `product` is the only product."""
    read = views_read(x)
    tiling = tiling_of(target, product, [result, *read])
    # Reading the weights takes about as long as one more row does.
    operations = math.prod(axis.size for axis in (*tiling.outer, tiling.columns, *product.detail))
    code = Shareable(tiling.cycles, operations * (tiling.rows.size + 1))
    tile = _Tile(code, target, x, product, tiling, read)
    views = [product.views[A], tile.b, result, *read]
    _walk(code, tile, parameters(views))
    return Kernel(code, views, tiling.cycles)


def _walk(code: Shareable, tile: "_Tile", start: Pointers) -> None:
    """Each panel of the second operand stays in the cache while it meets a block of the first one's rows."""
    tiling, rows, columns = tile.tiling, tile.rows, tile.columns
    terms = math.prod(usual(axis.size) for axis in tile.summed)
    row_bytes = min(terms, magnitude(rows.strides[A]) or terms) * start[A].dtype.itemsize
    room = max(_BLOCK_BYTES // row_bytes, _LEAST_BLOCK_ROWS)
    if terms * usual(columns.size) * start[B].dtype.itemsize <= 2 * _BLOCK_BYTES:
        room = tiling.height  # all panels stay in the cache, and whole rows of results are written in turn
    tiles, panels = steps_over(rows.size, tiling.height), steps_over(columns.size, tiling.width)
    blocks = 1 if panels == 1 else steps_over(tiles, room // tiling.height)
    each = steps_over(tiles, blocks) if isinstance(blocks, int) else smallest(tiles, room // tiling.height)
    around, within, room = list(tile.outer), list[Axis](), room // usual(rows.size)
    while around and not around[-1].strides[B] and (room := room // usual(around[-1].size)):
        within.insert(0, around.pop())

    def body(indices: Sequence[Index]) -> None:
        block, panel, *inner, row = indices[len(around) :]
        at = code.at(start, [*around, *within], [*indices[: len(around)], *inner])
        if blocks != 1:
            row = code.emit(f"add i64 {row}, {code.emit(f'mul i64 {block}, {code.integer(each)}')}")
        if blocks * each == tiles:
            in_panel(at, panel, row)
        else:
            is_inside = code.emit(f"icmp slt i64 {row}, {code.integer(tiles)}")
            code.branch(is_inside, lambda: in_panel(at, panel, row), lambda: None)

    def in_panel(at: Pointers, panel: Index, row: Index) -> None:
        packed = code.moved([at[B]], [tile.panel_stride], panel)
        for_columns = _with_weights_stride(columns, 0) if tile.panel_stride else columns
        _block(code, for_columns, tiling.width, panel, [at[A], *packed, *at[_RESULT:]], partial(in_rows, row))

    def in_rows(row: Index, at: Pointers, width: Int) -> None:
        _block(code, rows, tiling.height, row, at, lambda at, height: tile.cover(at, height, width))

    code.loops([*(axis.size for axis in around), blocks, panels, *(axis.size for axis in within), each], body)


def _block(
    code: Shareable, axis: Axis, size: int, index: Index, at: Pointers, body: Callable[[Pointers, Int], None]
) -> None:
    """A dynamic axis may be shorter than one block, so its blocks cannot overlap."""
    if isinstance(axis.size, int) and axis.size % size:
        body(code.overlapping(at, axis, size, index), size)
    else:
        code.chunk(axis, size, index, at, body)


class _Tile:
    """The results whose sums are in registers at one time."""

    def __init__(
        self,
        code: Shareable,
        target: Target,
        x: Tensor,
        product: Formula,
        tiling: Tiling,
        read: Sequence[View],
    ) -> None:
        self.code, self.target, self.tiling = code, target, tiling
        self.x, self.product, self.read = x, product, read
        self.is_integer = not product.dtype.is_floating_point
        self.depth = target.dot.depth if self.is_integer else 1
        is_narrow = not (self.is_integer or tiling.sums_in_lanes)
        self.lanes = min(target.lanes, lanes_for(tiling.width)) if is_narrow else target.lanes
        self.b = product.views[B]
        self.columns, self.rows, self.outer = tiling.columns, tiling.rows, tiling.outer
        self.panel_stride: Int = 0
        self.summed = summed_axes(product.detail, is_packed(product))
        self.is_padded = False  # whether the second operand has whole vectors
        if is_packed(product):
            self._pack()
        self.spill = code.scratch(product.dtype, tiling.height * (tiling.width + self.lanes))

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

    def cover(self, at: Pointers, height: Int, width: Int, vectors: int | None = None) -> None:
        """An extent is what a dynamic axis leaves over. Such columns are masked, or else come one by one."""
        code, tiling = self.code, self.tiling
        starts = range(0, width if isinstance(width, int) else tiling.width, self.lanes)[:vectors]
        if isinstance(width, Extent) and tiling.sums_in_lanes:
            code.nest([self.columns._replace(size=width)], at, lambda at, _: self.cover(at, height, 1))
        elif isinstance(width, Extent) and vectors is None:
            is_wide = code.emit(f"icmp sgt i64 {code.integer(width)}, {self.lanes}")
            whole, single = (partial(self.cover, at, height, width, n) for n in (len(starts), 1))
            code.branch(is_wide, whole, single)
        elif isinstance(height, Extent):
            left = self.rows._replace(size=height)
            heights = _LESSER_HEIGHTS if isinstance(self.columns.size, int) else _FEWER_LESSER_HEIGHTS
            for lesser in heights:
                if lesser < tiling.height and (some := left.in_steps(lesser)).size:
                    code.nest([some], at, lambda at, _: self._write(at, lesser, width, starts))  # noqa: B023
                    at, left = code.moved(at, some.strides, some.size), left._replace(size=left.size % lesser)
        else:
            self._write(at, height, width, starts)

    def _write(self, at: Pointers, height: int, width: Int, starts: range) -> None:
        """`starts` are those of the vectors in a row of results."""
        is_large = usual(numel(self.x)) * self.x.dtype.itemsize > 4 * _BLOCK_BYTES
        if is_large and (height, width) == (self.tiling.height, self.tiling.width):
            self._prefetch(at)
        sums, vectors = self._sums(at[:_RESULT], height, width, starts), len(starts)
        each = len(sums) // height
        rows = [sums[row * each : (row + 1) * each] for row in range(height)]
        rows = [[_totals(row)] for row in rows] if self.tiling.sums_in_lanes else rows
        if height == 1 or height * vectors * instructions(self.x) <= _INLINE_EPILOGUE:
            for i, row in enumerate(rows):
                self._finish(self.code.moved(at, self.rows.strides, i), row, width)
            return
        lanes = rows[0][0].count
        for i, total in enumerate(total for row in rows for total in row):
            self.code.store(total, self.spill.plus(i * lanes), 1, lanes)

        def finish(at: Pointers, _: Carried) -> None:
            self._finish(at[:-1], [self.code.run(at[-1].plus(start), lanes) for start in starts], width)

        self.code.nest([Axis(height, (*self.rows.strides, vectors * lanes))], [*at, self.spill], finish)

    def _prefetch(self, at: Pointers) -> None:
        """What the epilogue reads and writes comes from memory while the tile sums."""
        self.code.declare("llvm.prefetch.p0", "void", ["ptr", "i32", "i32", "i32"])
        views = list(zip(at, self.rows.strides, self.columns.strides, strict=True))[_RESULT:]
        for pointer, down in ((pointer, down) for pointer, down, across in views if down and across == 1):
            starts = range(0, self.tiling.width, ALIGNMENT // pointer.dtype.itemsize)
            for row, start in itertools.product(range(self.tiling.height), starts):
                address = self.code.address(pointer.plus(row * down + start))
                self.code.lines.append(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 3, i32 1)")

    def _finish(self, at: Pointers, sums: Sequence[Lanes], width: Int) -> None:
        """One row of the tile."""
        strides = self.columns.strides
        for start, total in zip(itertools.count(0, self.lanes), sums):
            here, count = self.code.moved(at, strides, start), _filled(width - start, total.count)
            place = Place(
                self.code, self.read, here[_RESULT + 1 :], strides[_RESULT + 1 :], count, total.count
            )
            place.known[self.product] = total
            self.code.store(place.value(self.x), here[_RESULT], strides[_RESULT], count)

    def _sums(self, at: Pointers, height: int, width: Int, starts: range) -> list[Lanes]:
        """A small tile splits each sum several ways, and adds those at the end."""
        code, in_lanes, (*outer, inner) = self.code, self.tiling.sums_in_lanes, self.summed
        cells = list(itertools.product(range(height), range(width) if in_lanes else starts))
        unit, copies = self.lanes if in_lanes else self.depth, max(1, _UNROLLED // len(cells))
        steps = -(-usual(inner.size) // unit)
        ways = max(1, min(-(-_BUSY_SUMS // len(cells)), steps // 4))
        is_short = isinstance(inner.size, int) and steps <= min(copies, 16)
        chunk = unit * (steps if is_short else max(ways, min(copies, 4) // ways * ways))

        def add(at: Pointers, count: Int, carried: Carried) -> Carried:
            sums, loaded = list(carried), dict[Any, Lanes]()
            for step, term in enumerate(range(0, count, unit) if isinstance(count, int) else [0]):
                terms = _filled(count - term, unit)
                for i, cell in enumerate(cells, step % ways * len(cells)):
                    count_of = terms if in_lanes else _filled(width - cell[1], self.lanes)
                    a, b = (self._operand(at, k, cell, term, count_of, loaded) for k in (A, B))
                    sums[i] = self._dot(a, b, sums[i]) if self.is_integer else fma(a, b, sums[i])
            return sums

        def add_chunk(at: Pointers, count: Int, carried: Carried) -> Carried:
            if isinstance(count, int):
                return add(at, count, carried)
            return code.chunks(inner._replace(size=count), unit, at, add, carried)

        zeros = [Lanes.of(code, 0, self.product.dtype, self.lanes)] * (ways * len(cells))
        sums = code.nest(
            outer, at, lambda p, c: code.chunks(inner, chunk, p, add_chunk, c), zeros, copies // steps
        )
        return [reduce(operator.add, sums[i :: len(cells)]) for i in range(len(cells))]

    def _operand(
        self, at: Pointers, k: int, cell: tuple[int, int], term: int, count: Int, loaded: dict[Any, Lanes]
    ) -> Lanes:
        (row, start), stride = cell, self.columns.strides[k]
        pointer = at[k].plus(row * self.rows.strides[k] + start * stride + term * self.summed[-1].strides[k])
        if self.tiling.sums_in_lanes:
            stride = 1
        elif k == B and self.is_padded:
            stride, count = 1, self.lanes
        elif not stride:
            count = self.lanes
        if (key := (k, pointer, count)) not in loaded:
            loaded[key] = self._loaded(pointer, k, stride, count)
        return loaded[key]

    def _loaded(self, pointer: Pointer, k: int, stride: Int, count: Int) -> Lanes:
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


def _filled(count: Int, lanes: int) -> Int:
    """An extent becomes a mask, which takes any count."""
    return min(count, lanes) if isinstance(count, int) else count


def _totals(sums: Sequence[Lanes]) -> Lanes:
    """Lane i is the sum of the lanes of `sums[i]`. Neighbours are added, two vectors at a time."""

    def paired(a: Lanes, b: Any, lanes: int) -> Lanes:
        return a.picked(range(0, lanes, 2), b) + a.picked(range(1, lanes, 2), b)

    count = lanes_for(len(sums))
    sums = [*sums, *[sums[0].like(0)] * (count - len(sums))]
    while len(sums) > 1:
        sums = [paired(a, b, 2 * a.count) for a, b in zip(sums[::2], sums[1::2], strict=True)]
    (total,) = sums
    while total.count > count:
        total = paired(total, 0, total.count)
    return total


def _with_weights_stride(axis: Axis, stride: Int) -> Axis:
    return axis._replace(strides=(axis.strides[A], stride, *axis.strides[_RESULT:]))
