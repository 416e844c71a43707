"""The product of a program's recurrent weights with h, and the swap of h that comes before it.

A program owns `units` hidden units for `tile` batch rows. If it owns every unit, h never leaves it.
Otherwise it is one of several slices, which swap their parts of h through memory at every step.
"""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import product, to_operand
from bridge.triton_kernels.barrier import COUNTER_STRIDE, meet


@triton.jit
def own_units(TILING: tl.constexpr) -> tl.tensor:
    UNITS: tl.constexpr = TILING.units
    return tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]


@triton.jit
def own_weight_rows(CELL: tl.constexpr, TILING: tl.constexpr) -> tl.tuple:
    """The rows, and which exist. Gates are interleaved, so that a unit's sums end up in one thread."""
    SLOTS: tl.constexpr = 4 * TILING.units
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)[:, None]
    unit, gate = slot // 4, slot % 4
    return gate * CELL.hidden + unit, (gate < CELL.gate_count) & (unit < CELL.hidden)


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
def recur(weights: tl.tensor, h: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """Four gates' sums. The weights go on the left, because a tensor core wants 16 rows but 8 columns."""
    PRECISION: tl.constexpr = TILING.precision
    TILE: tl.constexpr = TILING.tile
    UNITS: tl.constexpr = TILING.units
    if TILING.slices == 1:
        sums = tl.reshape(tl.trans(product(weights, tl.trans(h), None, PRECISION)), (TILE, UNITS, 2, 2))
    else:
        shares = product(weights, tl.permute(h, (0, 2, 1)), None, PRECISION)
        # Halving passes through shared memory once. `tl.sum` takes several rounds, and spills.
        sums = tl.reshape(tl.permute(shares, (2, 1, 0)), (TILE, UNITS, 2, 2, 2, 2, 2))
        for _ in tl.static_range(3):
            left, right = tl.split(sums)
            sums = left + right
    even, odd = tl.split(sums)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def swap(
    h: tl.tensor,
    row_exists: tl.tensor,
    step: tl.tensor,
    mailboxes: tl.tensor,
    counters: tl.tensor,
    patience: tl.tensor,
    on_time: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    """Publishes this slice of h. Returns all of h, and whether every swap so far has been on time."""
    PRECISION: tl.constexpr = TILING.precision
    TILE: tl.constexpr = TILING.tile
    group = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    # Two mailboxes take turns: a fast program writes the next h while a slow one still reads this one.
    mailbox = mailboxes + (group * 2 + (step & 1)) * (TILE * TILING.width)
    rows = tl.arange(0, TILE)[:, None] * TILING.width

    tl.store(mailbox + (rows + own_units(TILING)), to_operand(h, PRECISION), row_exists)
    on_time = meet(counters + group * COUNTER_STRIDE, (step + 1) * TILING.slices, patience, on_time)
    unit = all_units(TILING)
    written = row_exists & (unit < TILING.slices * TILING.units)
    return tl.load(mailbox + (rows + unit), written, 0, cache_modifier=".cg"), on_time
