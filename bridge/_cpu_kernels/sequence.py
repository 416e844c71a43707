"""The time loop. It takes a group of rows and a chunk of steps at a time, so its scratch is bounded."""

from bridge._cpu_kernels.cells import gru_step, lstm_step
from bridge._cpu_kernels.compiler import inline, jit
from bridge._cpu_kernels.matrix import lay_out_matrix, stage, widen_range
from bridge._cpu_kernels.memory import (
    CACHE_LINE,
    Arena,
    Bytes,
    Floats,
    Ints,
    clear_bytes,
    copy_floats,
    reserve,
    reserve_zeros,
    round_up,
)
from bridge._cpu_kernels.panels import workspace_bytes
from bridge._cpu_kernels.plan import GRU_RESET_AFTER, PLAN_BYTES, Order, Plan, complete
from bridge._cpu_kernels.tape import keep_state, keep_sums
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.team import Table, lay_out_team, multiply

# Whole numbers of tiles. On Zen 5, chunks of 48 rows were up to 20% slower and 576 at most 8% faster.
GROUP_ROWS = 48
_CHUNK_ROWS = 144  # steps times rows in one product with w_ih


@jit
def even_share(total: int, most: int) -> int:
    """The size of each of the fewest equal parts of `total` that are at most `most`."""
    parts = (total + most - 1) // most
    return (total + parts - 1) // parts


@jit
def padded_copy(arena: Arena, values: Floats, count: int) -> Floats:
    copy = reserve_zeros(arena, count + LANES)
    if arena.start and values:
        copy_floats(copy, values, count)
    return copy


@jit
def _lay_out(plan: Plan, group: int, chunk: int) -> None:
    arena, given, padded, rows = plan.arena, plan.given, plan.padded, plan.w_ih.rows
    arena.used = round_up(PLAN_BYTES, CACHE_LINE)
    groups, chunks = (plan.batch + group - 1) // group, (plan.steps + chunk - 1) // chunk
    lay_out_matrix(plan.w_ih, arena, group * chunk, groups * chunks)
    lay_out_matrix(plan.w_hh, arena, group, groups * plan.steps)
    workspace = max(workspace_bytes(plan.w_ih), workspace_bytes(plan.w_hh))
    if plan.w_second.rows:
        lay_out_matrix(plan.w_second, arena, group, groups * plan.steps)
        workspace = max(workspace, workspace_bytes(plan.w_second))
    lay_out_team(plan.team, arena, workspace)

    padded.bias = padded_copy(arena, given.bias, rows)
    if plan.options.cell >= GRU_RESET_AFTER:
        padded.recurrent_bias = padded_copy(arena, given.recurrent_bias, rows)
    elif plan.w_second.rows:
        padded.proj_bias = padded_copy(arena, given.proj_bias, plan.w_second.rows)
    if given.peephole:
        padded.peephole = padded_copy(arena, given.peephole, rows - plan.hidden)
    if given.norm_gain:
        padded.norm_gain = padded_copy(arena, given.norm_gain, rows)

    plan.stride = round_up(max(plan.hidden, plan.w_hh.depth), LANES)
    plan.h = reserve_zeros(arena, group * plan.stride)
    plan.c = reserve_zeros(arena, group * plan.stride)
    plan.gates = reserve_zeros(arena, 4 * plan.stride)
    plan.x_row = reserve_zeros(arena, plan.w_ih.depth + LANES)
    plan.live_rows = reserve(arena, 8 * group * chunk)
    plan.live_counts = reserve(arena, 8 * chunk)


@jit
def time_of(plan: Plan, step: int) -> int:
    return plan.steps - 1 - step if plan.options.reverse else step


@inline
def runs(plan: Plan, t: int, row: int) -> bool:
    if plan.lengths and t >= plan.lengths[row]:
        return False
    return plan.mask[t * plan.batch + row] != 0 if plan.mask else True


@jit
def _find_input_range(plan: Plan) -> None:
    for t in range(plan.steps):
        for row in range(plan.batch):
            if runs(plan, t, row):
                copy_floats(plan.x_row, plan.x + (t * plan.batch + row) * plan.w_ih.depth, plan.w_ih.depth)
                widen_range(plan.w_ih, plan.x_row)


@jit
def _find_state_range(plan: Plan) -> None:
    plan.w_hh.high = plan.w_hh.negated_low = 0.0
    for row in range(plan.batch):
        widen_range(plan.w_hh, plan.h + row * plan.stride)


@jit
def _project_inputs(plan: Plan, first_row: int, rows: int, first_step: int, steps: int) -> None:
    """Lists the rows that run at each step, and multiplies their inputs by `w_ih`."""
    slot, width = 0, plan.w_ih.depth
    for step in range(steps):
        t, first_slot = time_of(plan, first_step + step), slot
        for row in range(rows):
            position = t * plan.batch + first_row + row
            if not runs(plan, t, first_row + row):
                continue
            copy_floats(plan.x_row, plan.x + position * width, width)
            stage(plan.w_ih, slot, plan.x_row)
            plan.live_rows[slot] = row
            slot += 1
        plan.live_counts[step] = slot - first_slot
    if slot:
        multiply(plan.team, plan.w_ih, slot)


@jit
def _write_outputs(plan: Plan, first_row: int, rows: int, step: int, slot: int, end: int) -> None:
    width = plan.w_hh.depth
    for row in range(rows):
        column = plan.y + (first_row + row) * plan.y_stride
        y = column + time_of(plan, step) * plan.batch * plan.y_stride
        if slot < end and plan.live_rows[slot] == row:
            copy_floats(y, plan.h + row * plan.stride, width)
            slot += 1
        elif plan.options.repeat_output and step > 0:
            copy_floats(y, column + time_of(plan, step - 1) * plan.batch * plan.y_stride, width)
        else:
            clear_bytes(y, 4 * width)


@jit
def load_state(plan: Plan, state: Floats, initial: Floats, width: int, first_row: int, rows: int) -> None:
    clear_bytes(state, 4 * rows * plan.stride)
    if initial:
        for row in range(rows):
            copy_floats(state + row * plan.stride, initial + (first_row + row) * width, width)


@jit
def save_state(plan: Plan, state: Floats, final: Floats, width: int, first_row: int, rows: int) -> None:
    if final:
        for row in range(rows):
            copy_floats(final + (first_row + row) * width, state + row * plan.stride, width)


@jit
def _run(plan: Plan, table: Table) -> int:
    group = plan.batch if plan.w_hh.rounds_whole else even_share(plan.batch, GROUP_ROWS)
    chunk = even_share(plan.steps, max(1, _CHUNK_ROWS // group))
    _lay_out(plan, group, chunk)
    if plan.arena.used > table.scratch_bytes:
        return (plan.arena.used >> 10) + 1
    plan.arena.start = table.scratch
    _lay_out(plan, group, chunk)
    if plan.w_ih.rounds_whole:
        _find_input_range(plan)

    for first_row in range(0, plan.batch, group):
        rows = min(group, plan.batch - first_row)
        load_state(plan, plan.h, plan.h0, plan.w_hh.depth, first_row, rows)
        load_state(plan, plan.c, plan.c0, plan.hidden, first_row, rows)
        for first_step in range(0, plan.steps, chunk):
            steps, slot = min(chunk, plan.steps - first_step), 0
            _project_inputs(plan, first_row, rows, first_step, steps)
            for step in range(steps):
                live, count = plan.live_rows + slot, plan.live_counts[step]
                if count:
                    position = time_of(plan, first_step + step) * plan.batch + first_row
                    if plan.tape:
                        keep_state(plan, position, live, count)
                    if plan.w_hh.rounds_whole:
                        _find_state_range(plan)
                    for n in range(count):
                        stage(plan.w_hh, n, plan.h + live[n] * plan.stride)
                    multiply(plan.team, plan.w_hh, count)
                    if plan.options.cell >= GRU_RESET_AFTER:
                        gru_step(plan, live, count, slot)
                    else:
                        lstm_step(plan, live, count, slot)
                    if plan.tape:
                        keep_sums(plan, position, live, count, slot)
                _write_outputs(plan, first_row, rows, first_step + step, slot, slot + count)
                slot += count
        save_state(plan, plan.h, plan.final_h, plan.w_hh.depth, first_row, rows)
        save_state(plan, plan.c, plan.final_c, plan.hidden, first_row, rows)
    return 0


def run(order: Order, host: Bytes, context: Bytes, helpers: Ints) -> int:
    complete(order.table.scratch, order, helpers)
    return _run(order.table.scratch, order.table)
