"""Reads weights as they are stored. A tuple argument holds one tensor per direction."""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import to_operand


@triton.jit
def of_direction(tensors: tl.tuple, direction: tl.tensor) -> tl.tensor:
    return tl.where(direction == 0, tensors[0], tensors[len(tensors) - 1])


@triton.jit
def load_block(
    weights: tl.tuple,
    zeros: tl.tuple | None,
    zero_stride: tl.tensor,
    direction: tl.tensor,
    row: tl.tensor,
    row_exists: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """A block ready for `product`, zero outside the matrix. int8 values stay whole: scale the result."""
    exists = row_exists & (column < COLUMNS)
    block = tl.load(of_direction(weights, direction) + row.to(tl.int64) * COLUMNS + column, exists, 0)
    if zeros is not None:
        zero = tl.load(of_direction(zeros, direction) + row * zero_stride, row_exists, 0)
        block = tl.where(exists, block.to(tl.int16) - zero.to(tl.int16), 0)
    return block if PRECISION == "int8" else to_operand(block, PRECISION)


@triton.jit
def load_floats(pointers: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.load(pointers, exists, 0).to(tl.float32)


@triton.jit
def load_state(state: tl.tensor | None, offsets: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.zeros(exists.shape, tl.float32) if state is None else load_floats(state + offsets, exists)


@triton.jit
def load_gates(
    pointers: tl.tensor, exists: tl.tensor, gate_stride: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """One block for each gate."""
    gates: tl.tuple = ()
    for gate in tl.static_range(COUNT):
        gates += (load_floats(pointers + gate * gate_stride, exists),)
    return gates


@triton.jit
def store_gates(pointers: tl.tensor, gates: tl.tuple, exists: tl.tensor, gate_stride: tl.tensor) -> None:
    for gate in tl.static_range(len(gates)):
        tl.store(pointers + gate * gate_stride, gates[gate], exists)
