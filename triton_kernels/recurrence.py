"""The product of the weights that a program holds with a whole vector, such as h."""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import product, to_operand
from bridge.triton_kernels.integer_product import integer_product
from bridge.triton_kernels.weights import load_block, load_gates, of_direction


@triton.jit
def own_units(TILING: tl.constexpr) -> tl.tensor:
    UNITS: tl.constexpr = TILING.units
    return tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]


@triton.jit
def all_units(TILING: tl.constexpr) -> tl.tensor:
    """The axis that the product sums over. A slice has too few rows for 8 warps, so they share this."""
    WIDTH: tl.constexpr = TILING.width
    if TILING.slices == 1:
        unit = tl.arange(0, WIDTH)[None, :]
    else:
        unit = tl.arange(0, 8)[:, None, None] * (WIDTH // 8) + tl.arange(0, WIDTH // 8)[None, None, :]
    return unit


@triton.jit
def _own_rows(slots: tl.tensor, SLOTS: tl.constexpr, GATES: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """The matrix row for each of this program's `slots`, and whether there is one."""
    slot = tl.program_id(0) * SLOTS + slots
    unit, gate = slot // 4, slot % 4
    return gate * SIZE + unit, (gate < GATES) & (unit < SIZE)


@triton.jit
def hold_weights(
    weight: tl.tuple,
    zero: tl.tuple | None,
    zero_stride: tl.tensor,
    direction: tl.tensor,
    GATES: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """This program's rows of a [GATES * SIZE, COLUMNS] matrix.

    Each unit gets four rows side by side, so that its gates' sums end up in one thread.
    """
    PRECISION: tl.constexpr = "int8" if TILING.keeps_int8 else TILING.precision
    SLOTS: tl.constexpr = 4 * TILING.units
    row, exists = _own_rows(tl.arange(0, SLOTS)[:, None], SLOTS, GATES, SIZE)
    return load_block(
        weight, zero, zero_stride, direction, row, exists, all_units(TILING), COLUMNS, PRECISION
    )


@triton.jit
def hold_vector(
    vector: tl.tuple,
    stride: tl.tensor,
    direction: tl.tensor,
    GATES: tl.constexpr,
    SIZE: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """This program's part of a [GATES * SIZE] vector, gate by gate."""
    unit = own_units(TILING)
    return load_gates(of_direction(vector, direction) + unit * stride, unit < SIZE, SIZE * stride, GATES)


@triton.jit
def multiply(
    weights: tl.tensor, scales: tl.tuple | None, whole: tl.tensor, GATES: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """Each gate's sums. The weights go on the left, because a tensor core wants 16 rows but 8 columns."""
    PRECISION: tl.constexpr = TILING.precision
    TILE: tl.constexpr = TILING.tile
    UNITS: tl.constexpr = TILING.units
    if TILING.slices == 1:
        sums = tl.reshape(tl.trans(product(weights, tl.trans(whole), None, PRECISION)), (TILE, UNITS, 2, 2))
    else:
        if TILING.keeps_int8:
            shares = integer_product(weights, whole)
        else:
            shares = product(weights, tl.permute(whole, (0, 2, 1)), None, PRECISION)
        # Halving passes through shared memory once. `tl.sum` takes several rounds, and spills.
        sums = tl.reshape(tl.permute(shares, (2, 1, 0)), (TILE, UNITS, 2, 2, 2, 2, 2))
        for _ in tl.static_range(3):
            left, right = tl.split(sums)
            sums = left + right
    even, odd = tl.split(sums)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    slots = first, second, third, fourth
    gates: tl.tuple = ()
    for gate in tl.static_range(GATES):
        gates += (slots[gate] if scales is None else slots[gate] * scales[gate],)
    return gates


@triton.jit
def hold_transposed(
    weight: tl.tuple,
    direction: tl.tensor,
    GATES: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tensor:
    """The rows of `hold_weights`, as the columns of a [width, 4 * units] block."""
    PRECISION: tl.constexpr = TILING.precision
    SLOTS: tl.constexpr = 4 * TILING.units
    WIDTH: tl.constexpr = TILING.width
    row, exists = _own_rows(tl.arange(0, SLOTS)[None, :], SLOTS, GATES, SIZE)
    return load_block(
        weight, None, 0, direction, row, exists, tl.arange(0, WIDTH)[:, None], COLUMNS, PRECISION
    )


@triton.jit
def multiply_transposed(
    weights: tl.tensor, gates: tl.tuple, counts: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """This program's share of a whole vector, [tile, width], from the values of its own that `counts`."""
    PRECISION: tl.constexpr = TILING.precision
    TILE: tl.constexpr = TILING.tile
    SLOTS: tl.constexpr = 4 * TILING.units
    slots: tl.tuple = ()
    for gate in tl.static_range(4):
        slots += (tl.where(counts, gates[gate], 0.0) if gate < len(gates) else tl.zeros_like(gates[0]),)
    packed = tl.reshape(tl.join(tl.join(slots[0], slots[2]), tl.join(slots[1], slots[3])), (TILE, SLOTS))
    return tl.trans(product(weights, tl.trans(to_operand(packed, PRECISION)), None, PRECISION))
