"""The backward's whole matrix products. On Zen 5 `torch.mm` has half the speed of our tiles."""

import ctypes

import torch
from torch import Tensor

from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.execution import execute
from bridge._cpu_kernels.launch import empty
from bridge._cpu_kernels.memory import Bytes, Floats, Ints, copy_floats, struct
from bridge._cpu_kernels.panels import multiply_floats, pack_columns
from bridge._cpu_kernels.tape import add_rows
from bridge._cpu_kernels.team import WORK_IN_A_CYCLE, Table, deal
from bridge._cpu_kernels.tiles import PANEL

# A block of the right-hand matrix takes half of a 1 MB L2.
_DEPTH, _COLUMNS = 256, 512 // PANEL * PANEL
_SCRATCH_BYTES = 4 * (_DEPTH * (_COLUMNS + PANEL) + PANEL * PANEL)
# In multiply-adds. Below the first, the call costs more than the tiles save.
_LEAST_WORK, _WORK_PER_THREAD = 1 << 20, 1 << 24


@struct
class _Product(ctypes.Structure):
    table: Table
    shares: int  # of the rows, each with scratch of its own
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
    result, blocks = empty((rows, columns), (columns, 1), torch.float32), -(-rows // PANEL)
    shares = max(1, min(torch.get_num_threads(), blocks, rows * depth * columns // _WORK_PER_THREAD))
    sides = left.data_ptr(), *left.stride(), right.data_ptr(), right.stride(0)
    execute(_run, _multiply_shares, shares, rows, depth, columns, *sides, result.data_ptr())
    return result


@jit
def _multiply_block(
    product: _Product, panels: Floats, top: int, bottom: int, start: int, depth: int, first: int, columns: int
) -> None:
    """Takes the left-hand matrix a few rows at a time, past the panels of that part of the right-hand one."""
    block, width = panels + _DEPTH * _COLUMNS, product.columns
    spare = block + _DEPTH * PANEL
    for row in range(top, bottom, PANEL):
        rows, y = min(PANEL, bottom - row), product.result + (row * width + first)
        x = product.left + (row * product.left_row_stride + start * product.left_depth_stride)
        x_stride, word_stride = 4 * product.left_row_stride, 4
        if product.left_depth_stride != 1:
            pack_columns(block, x, product.left_depth_stride, depth, rows)
            x, x_stride, word_stride = block, 4, 4 * PANEL
        for column in range(0, columns, PANEL):
            count, panel, target = min(PANEL, columns - column), panels + column * _DEPTH, y + column
            if count == PANEL:
                multiply_floats(rows, depth, count, panel, x, x_stride, word_stride, target, width, start > 0)
                continue
            multiply_floats(rows, depth, count, panel, x, x_stride, word_stride, spare, PANEL, False)
            for n in range(rows):
                if start:
                    add_rows(spare + n * PANEL, spare + n * PANEL, target + n * width, count)
                copy_floats(target + n * width, spare + n * PANEL, count)


@jit
def _multiply(product: _Product, panels: Floats, top: int, bottom: int) -> None:
    for first in range(0, product.columns, _COLUMNS):
        columns = min(_COLUMNS, product.columns - first)
        for start in range(0, product.depth, _DEPTH):
            depth = min(_DEPTH, product.depth - start)
            for column in range(0, columns, PANEL):
                source = product.right + (start * product.right_stride + first + column)
                pack_columns(panels + column * _DEPTH, source, product.right_stride, depth, columns - column)
            _multiply_block(product, panels, top, bottom, start, depth, first, columns)


def _multiply_shares(product: _Product, first: int, end: int, helpers: Ints) -> None:
    blocks = (product.rows + PANEL - 1) // PANEL
    top, bottom = first * blocks // product.shares * PANEL, end * blocks // product.shares * PANEL
    _multiply(product, product.table.scratch + first * _SCRATCH_BYTES, top, min(bottom, product.rows))


def _run(product: _Product, host: Bytes, context: Bytes, helpers: Ints) -> int:
    if product.shares * _SCRATCH_BYTES > product.table.scratch_bytes:
        return (product.shares * _SCRATCH_BYTES >> 10) + 1
    cycles = product.rows * product.depth * product.columns // WORK_IN_A_CYCLE
    deal(helpers, product.table.task, product, product.shares, cycles)
    return 0
