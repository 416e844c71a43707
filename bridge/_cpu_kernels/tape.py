"""Writes what a step keeps for the backward, in the order of the call's `tape_widths`.

`position` is the row of the tape that goes with row 0 of the state.
"""

from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.matrix import output_row
from bridge._cpu_kernels.memory import Floats, Ints, copy_floats
from bridge._cpu_kernels.plan import GRU_RESET_AFTER, Plan
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.vectors import load, store


@jit
def keep_state(plan: Plan, position: int, rows: Ints, count: int) -> None:
    """Comes before the step."""
    out = plan.w_hh.depth
    for n in range(count):
        kept = plan.tape + (position + rows[n]) * plan.tape_width
        copy_floats(kept, plan.h + rows[n] * plan.stride, out)
        if plan.options.cell < GRU_RESET_AFTER:
            copy_floats(kept + (out + plan.w_ih.rows), plan.c + rows[n] * plan.stride, plan.hidden)


@jit
def add_rows(total: Floats, a: Floats, b: Floats, count: int) -> None:
    """Touches only `count` values of each, so none needs padding."""
    whole = count // LANES * LANES
    for j in range(0, whole, LANES):
        store(total, j, load(a, j) + load(b, j))
    for j in range(whole, count):
        total[j] = a[j] + b[j]


@jit
def keep_sums(plan: Plan, position: int, rows: Ints, count: int, first: int) -> None:
    """Comes after the step, whose products are still in the matrices' outputs."""
    hidden, width, padded, cell = plan.hidden, plan.w_ih.rows, plan.padded, plan.options.cell
    for n in range(count):
        sums = plan.tape + ((position + rows[n]) * plan.tape_width + plan.w_hh.depth)
        projected, recurred = output_row(plan.w_ih, first + n), output_row(plan.w_hh, n)
        if cell >= GRU_RESET_AFTER:
            add_rows(sums, projected, padded.bias, width)
            add_rows(plan.gates, recurred, padded.recurrent_bias, 2 * hidden)
            add_rows(sums, sums, plan.gates, 2 * hidden)
            candidate = recurred + 2 * hidden if cell == GRU_RESET_AFTER else output_row(plan.w_second, n)
            add_rows(sums + width, candidate, padded.recurrent_bias + 2 * hidden, hidden)
        else:
            add_rows(sums, projected, recurred, width)
            if not padded.norm_gain:
                add_rows(sums, sums, padded.bias, width)
            if plan.w_second.rows:
                projection = output_row(plan.w_second, n)
                add_rows(sums + (width + hidden), projection, padded.proj_bias, plan.w_second.rows)
