"""The backward's whole matrix products. On AMD processors `torch.mm` has half the speed of our tiles."""

import ctypes
from functools import partial

import torch
from torch import Tensor

from bridge._cpu_kernels import execution
from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.memory import CACHE_LINE, Floats, at, copy_floats, round_up, struct
from bridge._cpu_kernels.panels import pack_columns, tile_height
from bridge._cpu_kernels.tape import add_rows
from bridge._cpu_kernels.tiles import FLOAT, PACKED_HEIGHTS, PANEL, packed_float_tile, two_panel_tile

# A block of the right-hand matrix takes half of a 1 MB L2.
_DEPTH, _COLUMNS = 256, 512 // PANEL * PANEL
_ROW_STRIDE = _DEPTH + CACHE_LINE // 4  # keeps rows out of each other's cache sets
_SCRATCH_FLOATS = _DEPTH * _COLUMNS + PANEL * _ROW_STRIDE + PANEL * PANEL
# In multiply-adds. Below the first, the call costs more than the tiles save.
_LEAST_WORK, _WORK_PER_THREAD = 1 << 20, 1 << 24


@struct
class _Product(ctypes.Structure):
    rows: int
    depth: int
    columns: int
    left: Floats
    left_row_stride: int  # one of these two is 1
    left_depth_stride: int
    right: Floats
    right_stride: int
    result: Floats  # contiguous


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for float32 matrices."""
    (rows, depth), columns = left.shape, right.shape[1]
    if rows * depth * columns < _LEAST_WORK:
        return torch.mm(left, right)
    left = left if 1 in left.stride() else left.contiguous()
    right = right if right.stride(1) == 1 else right.contiguous()
    result, blocks = left.new_empty(rows, columns), -(-rows // PANEL)
    threads = min(torch.get_num_threads(), blocks, rows * depth * columns // _WORK_PER_THREAD)
    if threads < 2:
        _multiply_part(left, right, result)
        return result
    size = -(-blocks // threads) * PANEL
    parts = zip(left.split(size), result.split(size), strict=True)
    execution.compiled(_run)  # once, before the threads need it
    execution.share([partial(_multiply_part, part, right, target) for part, target in parts])
    return result


def _multiply_part(left: Tensor, right: Tensor, result: Tensor) -> None:
    sides = left.data_ptr(), *left.stride(), right.data_ptr(), right.stride(0)
    product = _Product(*left.shape, right.shape[1], *sides, result.data_ptr())
    execution.with_scratch(execution.compiled(_run), ctypes.addressof(product), 4 * _SCRATCH_FLOATS)


@jit
def _pack_left(product: _Product, block: Floats, row: int, rows: int, start: int, depth: int) -> None:
    source = product.left + (row * product.left_row_stride + start * product.left_depth_stride)
    if product.left_depth_stride == 1:
        for n in range(rows):
            copy_floats(block + n * _ROW_STRIDE, source + n * product.left_row_stride, depth)
            block[n * _ROW_STRIDE + depth] = 0  # tiles take an even depth
    else:
        pack_columns(block, source, product.left_depth_stride, depth, rows)


@jit
def _multiply_block(
    product: _Product, sums: Floats, block: Floats, rows: int, panel: Floats, depth: int
) -> None:
    row, words = 0, round_up(depth, 2)
    while row < rows:
        height, target = tile_height(rows - row, PACKED_HEIGHTS[FLOAT]), sums + row * PANEL
        if product.left_depth_stride == 1:
            packed_float_tile(height, words, panel, block + row * _ROW_STRIDE, 4 * _ROW_STRIDE, target, PANEL)
        else:
            two_panel_tile(height, words, panel, block + row, 4, target, PANEL)
        row += height


@jit
def _multiply(product: _Product, panels: Floats) -> None:
    block = panels + _DEPTH * _COLUMNS
    sums = block + PANEL * _ROW_STRIDE
    for first in range(0, product.columns, _COLUMNS):
        columns = min(_COLUMNS, product.columns - first)
        for start in range(0, product.depth, _DEPTH):
            depth = min(_DEPTH, product.depth - start)
            for column in range(0, columns, PANEL):
                source = product.right + (start * product.right_stride + first + column)
                pack_columns(panels + column * _DEPTH, source, product.right_stride, depth, columns - column)
            for row in range(0, product.rows, PANEL):
                rows = min(PANEL, product.rows - row)
                _pack_left(product, block, row, rows, start, depth)
                for column in range(0, columns, PANEL):
                    _multiply_block(product, sums, block, rows, panels + column * _DEPTH, depth)
                    count = min(PANEL, columns - column)
                    for n in range(rows):
                        target = product.result + ((row + n) * product.columns + first + column)
                        if start:
                            add_rows(target, target, sums + n * PANEL, count)
                        else:
                            copy_floats(target, sums + n * PANEL, count)


def _run(product_address: int, scratch_address: int) -> bool:
    _multiply(at(product_address), at(scratch_address))
    return True
