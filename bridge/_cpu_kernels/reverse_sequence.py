"""The reverse time loop. It takes a group of rows at a time, so its scratch is bounded."""

from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.matrix import Matrix, lay_out_matrix
from bridge._cpu_kernels.memory import CACHE_LINE, Bytes, Ints, clear_bytes, reserve, reserve_zeros, round_up
from bridge._cpu_kernels.panels import workspace_bytes
from bridge._cpu_kernels.plan import GRU_RESET_AFTER, PLAN_BYTES, Order, Plan, complete
from bridge._cpu_kernels.reverse_cells import unwind_gru_step, unwind_lstm_step
from bridge._cpu_kernels.sequence import (
    GROUP_ROWS,
    even_share,
    load_state,
    padded_copy,
    runs,
    save_state,
    time_of,
)
from bridge._cpu_kernels.tape import add_rows
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.team import Table, lay_out_team


@jit
def _lay_out_matrix(plan: Plan, matrix: Matrix, group: int) -> int:
    """Returns the workspace that it needs."""
    lay_out_matrix(matrix, plan.arena, group, (plan.batch + group - 1) // group * plan.steps)
    if plan.arena.start:  # the steps write their inputs in parts, and never the padding
        clear_bytes(matrix.inputs, group * matrix.input_stride)
    return workspace_bytes(matrix)


@jit
def _lay_out(plan: Plan, group: int) -> None:
    arena, given, padded, work, width = plan.arena, plan.given, plan.padded, plan.unwinding, plan.w_hh.depth
    arena.used = round_up(PLAN_BYTES, CACHE_LINE)
    workspace = _lay_out_matrix(plan, plan.w_hh, group)
    if plan.w_second.rows:
        workspace = max(workspace, _lay_out_matrix(plan, plan.w_second, group))
    lay_out_team(plan.team, arena, workspace)

    if given.peephole:
        padded.peephole = padded_copy(arena, given.peephole, width - plan.hidden)
    if given.norm_gain:
        padded.norm_gain = padded_copy(arena, given.norm_gain, width)
        padded.bias = padded_copy(arena, given.bias, width)

    plan.stride = stride = round_up(max(plan.hidden, plan.w_hh.rows), LANES)
    plan.h = reserve_zeros(arena, group * stride)
    plan.c = reserve_zeros(arena, group * stride)
    plan.gates = reserve_zeros(arena, 4 * stride)
    plan.live_rows = reserve(arena, 8 * group)
    work.kept = reserve_zeros(arena, plan.tape_width + LANES)
    work.values = reserve_zeros(arena, 4 * stride)
    work.slopes = reserve_zeros(arena, 4 * stride)
    work.normalized = reserve_zeros(arena, 4 * stride)
    work.inverse_deviations = reserve_zeros(arena, 4)
    work.next_c = reserve_zeros(arena, stride)
    work.unclipped_c = reserve_zeros(arena, stride)
    work.squashed = reserve_zeros(arena, stride)
    work.squash_slopes = reserve_zeros(arena, stride)
    work.spare = reserve_zeros(arena, stride)
    work.repeated = reserve_zeros(arena, group * stride)


@jit
def _receive_outputs(plan: Plan, first_row: int, rows: int, t: int) -> int:
    """Adds the gradient of y to that of h, and lists the rows that ran. Returns how many did."""
    count, width = 0, plan.w_hh.rows
    for row in range(rows):
        dy = plan.y + (t * plan.batch + first_row + row) * plan.y_stride
        dh, repeated = plan.h + row * plan.stride, plan.unwinding.repeated + row * plan.stride
        if runs(plan, t, first_row + row):
            add_rows(dh, dh, dy, width)
            if plan.options.repeat_output:
                add_rows(dh, dh, repeated, width)
                clear_bytes(repeated, 4 * width)
            plan.live_rows[count] = row
            count += 1
        elif plan.options.repeat_output:
            add_rows(repeated, repeated, dy, width)
    return count


@jit
def _run(plan: Plan, table: Table) -> int:
    group = even_share(plan.batch, GROUP_ROWS)
    _lay_out(plan, group)
    if plan.arena.used > table.scratch_bytes:
        return (plan.arena.used >> 10) + 1
    plan.arena.start = table.scratch
    _lay_out(plan, group)

    for first_row in range(0, plan.batch, group):
        rows = min(group, plan.batch - first_row)
        load_state(plan, plan.h, plan.h0, plan.w_hh.rows, first_row, rows)
        load_state(plan, plan.c, plan.c0, plan.hidden, first_row, rows)
        clear_bytes(plan.unwinding.repeated, 4 * rows * plan.stride)
        for step in range(plan.steps - 1, -1, -1):
            t = time_of(plan, step)
            count, position = _receive_outputs(plan, first_row, rows, t), t * plan.batch + first_row
            if count and plan.options.cell >= GRU_RESET_AFTER:
                unwind_gru_step(plan, position, plan.live_rows, count)
            elif count:
                unwind_lstm_step(plan, first_row, position, plan.live_rows, count)
        save_state(plan, plan.h, plan.final_h, plan.w_hh.rows, first_row, rows)
        save_state(plan, plan.c, plan.final_c, plan.hidden, first_row, rows)
    return 0


def run(order: Order, host: Bytes, context: Bytes, helpers: Ints) -> int:
    complete(order.table.scratch, order, helpers)
    return _run(order.table.scratch, order.table)
