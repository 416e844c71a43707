"""The input projections of every step and direction, as one GEMM.

cuBLAS would need a float copy of int8 weights, and follows autocast and the TF32 switch for matmuls
rather than the one for RNNs.
"""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import product, to_operand
from bridge.triton_kernels.weights import load_block, load_floats, of_direction


@triton.jit(do_not_specialize=["scale_stride", "zero_stride", "tokens"])
def input_gemm(
    x: tl.tensor,  # [tokens, INPUTS]
    weight: tl.tuple,  # [ROWS, INPUTS]
    scale: tl.tuple | None,
    scale_stride: tl.int32,
    zero: tl.tuple | None,
    zero_stride: tl.int32,
    bias: tl.tuple | None,
    projected: tl.tensor,  # float32 [directions, tokens, ROWS]
    tokens: tl.int64,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs share a block of x, which then crosses from memory to L2 once.
    ROW_BLOCKS: tl.constexpr = (ROWS + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // ROW_BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row = tl.program_id(0) % ROW_BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    direction = tl.program_id(1).to(tl.int64)

    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        inputs = tl.load(x + token * INPUTS + k[None, :], (token < tokens) & (k[None, :] < INPUTS), 0)
        block = load_block(
            weight, zero, zero_stride, direction, row, row < ROWS, k[:, None], INPUTS, PRECISION
        )
        total = product(to_operand(inputs, PRECISION), block, total, PRECISION)
    if scale is not None:
        total *= load_floats(of_direction(scale, direction) + row * scale_stride, row < ROWS)
    if bias is not None:
        total += load_floats(of_direction(bias, direction) + row, row < ROWS)
    tl.store(projected + (direction * tokens + token) * ROWS + row, total, (token < tokens) & (row < ROWS))
