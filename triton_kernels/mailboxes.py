"""How the slices of one batch tile swap their parts of a vector.

`post` is what `open_post` returned, or None in a program that owns every unit. `turn` counts the
swaps so far, and is -1 once one has timed out.
"""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import to_operand
from bridge.triton_kernels.barrier import COUNTER_STRIDE, meet
from bridge.triton_kernels.recurrence import all_units, multiply_transposed, own_units


@triton.jit
def open_post(
    mailboxes: tl.tensor,
    counters: tl.tensor,
    patience: tl.tensor,
    row_exists: tl.tensor,
    MAILBOX: tl.constexpr,
) -> tl.tuple:
    group = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    pair = mailboxes + group * (2 * MAILBOX)
    return pair, MAILBOX, counters + group * COUNTER_STRIDE, patience, row_exists


@triton.jit
def swap(
    part: tl.tensor, wanted: tl.tensor, post: tl.tuple | None, turn: tl.tensor, TILING: tl.constexpr
) -> tl.tuple:
    """The `wanted` columns of all the slices' parts put side by side, and the next turn."""
    if post is None:
        whole = part
    else:
        TILE: tl.constexpr = TILING.tile
        COLUMNS: tl.constexpr = part.shape[1]
        pair, size, counter, patience, row_exists = post
        # Two mailboxes alternate: a fast program writes its next part while a slow one still reads.
        mailbox = (pair + (turn & 1) * size).to(tl.pointer_type(part.dtype))
        rows = tl.arange(0, TILE)[:, None] * TILING.width
        tl.store(
            mailbox + (rows + tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]), part, row_exists
        )
        on_time = meet(counter, (turn + 1) * TILING.slices, patience, turn >= 0)
        written = row_exists & (wanted < TILING.slices * COLUMNS)
        whole = tl.load(mailbox + (rows + wanted), written, 0, cache_modifier=".cg")
        turn = tl.where(on_time, turn + 1, -1)
    return whole, turn


@triton.jit
def swap_operand(
    part: tl.tensor, post: tl.tuple | None, turn: tl.tensor, SIZE: tl.constexpr, TILING: tl.constexpr
) -> tl.tuple:
    """A whole vector of SIZE units, ready for `multiply`, and the next turn."""
    PRECISION: tl.constexpr = TILING.precision
    part = tl.where(
        own_units(TILING) < SIZE, part, 0.0
    )  # a zero weight would not cancel a NaN in the padding
    return swap(to_operand(part, PRECISION), all_units(TILING), post, turn, TILING)


@triton.jit
def unwind_product(
    weights: tl.tensor,
    dsums: tl.tuple,
    counts: tl.tensor,
    post: tl.tuple | None,
    turn: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tuple:
    """This program's units of the gradient of a vector that every slice multiplied, and the next turn."""
    share = multiply_transposed(weights, dsums, counts, TILING)
    if post is None:
        total = share
    else:
        TILE: tl.constexpr = TILING.tile
        UNITS: tl.constexpr = TILING.units
        WIDTH: tl.constexpr = TILING.width
        SLICES: tl.constexpr = TILING.slices
        pair, size, counter, patience, row_exists = post
        mailbox, rows = pair + (turn & 1) * size, tl.arange(0, TILE)[:, None] * WIDTH
        outbox = mailbox + tl.program_id(0) * (TILE * WIDTH)
        tl.store(outbox + (rows + tl.arange(0, WIDTH)[None, :]), share, row_exists)
        on_time = meet(counter, (turn + 1) * SLICES, patience, turn >= 0)
        # Flattened, or Triton 3.6 spreads the writers over all threads, and each then computes every cell.
        writer, cell = tl.arange(0, WIDTH // UNITS)[:, None], tl.arange(0, TILE * UNITS)[None, :]
        inbox = mailbox + tl.program_id(0) * UNITS + (cell // UNITS * WIDTH + cell % UNITS)
        written = tl.reshape(tl.broadcast_to(row_exists, (TILE, UNITS)), (1, TILE * UNITS)) & (
            writer < SLICES
        )
        parts = tl.load(inbox + writer * (TILE * WIDTH), written, 0, cache_modifier=".cg")
        total = tl.reshape(tl.sum(parts, 0), (TILE, UNITS))
        turn = tl.where(on_time, turn + 1, -1)
    return total, turn


@triton.jit
def unless_timed_out(state: tl.tensor, turn: tl.tensor) -> tl.tensor:
    return tl.where(turn < 0, float("nan"), state)
