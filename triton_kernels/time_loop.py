"""The persistent kernel: a program loads its recurrent weights once, then runs every step.

The grid is (slices of the hidden units, tiles of the batch, directions).

The loop is a `while` on purpose. Triton then leaves the weights in registers, where a `for` reads
them from shared memory at every step, and it never pipelines a load ahead of the barrier.
"""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import to_operand
from bridge.triton_kernels.cells import lstm_cell
from bridge.triton_kernels.recurrence import all_units, own_units, own_weight_rows, recur, swap
from bridge.triton_kernels.weights import load_block, load_floats, load_gates, of_direction

_INTEGERS = "scale_stride zero_stride patience steps batch reverse start stop first_tile first_direction"


@triton.jit(do_not_specialize=_INTEGERS.split())
def time_loop(
    projected: tl.tensor,  # float32 [D, T, B, G*H]
    weight: tl.tuple,  # [G*H, H]
    scale: tl.tuple | None,
    scale_stride: tl.int32,
    zero: tl.tuple | None,
    zero_stride: tl.int32,
    peephole: tl.tuple | None,
    lengths: tl.tensor | None,
    mask: tl.tensor | None,
    h0: tl.tensor | None,  # the state before step `start`
    c0: tl.tensor | None,
    y: tl.tensor,
    h_n: tl.tensor,  # the state before step `stop`
    c_n: tl.tensor,
    # Slices without mailboxes read all of h from h0, and so run one step per launch.
    mailboxes: tl.tensor | None,  # [tiles * directions, 2, tile, width]
    counters: tl.tensor | None,  # [tiles * directions, COUNTER_STRIDE], zeroed
    timed_out: tl.tensor | None,
    patience: tl.int32,
    steps: tl.int64,
    batch: tl.int64,
    reverse: tl.int32,
    start: tl.int64,
    stop: tl.int64,
    first_tile: tl.int64,
    first_direction: tl.int64,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    H: tl.constexpr = CELL.hidden
    GATES: tl.constexpr = CELL.gate_count
    PRECISION: tl.constexpr = TILING.precision
    TILE: tl.constexpr = TILING.tile

    # Scalar offsets are 64-bit. Offsets within a tile are small, and stay 32-bit to save registers.
    direction = first_direction + tl.program_id(2).to(tl.int64)
    first_row = (first_tile + tl.program_id(1).to(tl.int64)) * TILE
    row, unit, column = tl.arange(0, TILE)[:, None], own_units(TILING), all_units(TILING)
    row_exists, unit_exists = row < batch - first_row, unit < H
    exists = row_exists & unit_exists

    weight_row, in_matrix = own_weight_rows(CELL, TILING)
    weights = load_block(weight, zero, zero_stride, direction, weight_row, in_matrix, column, H, PRECISION)
    scales, peepholes = None, None
    if scale is not None:
        scales = of_direction(scale, direction) + unit * scale_stride
        scales = load_gates(scales, unit_exists, H * scale_stride, GATES)
    if peephole is not None:
        peepholes = load_gates(of_direction(peephole, direction) + unit, unit_exists, H, GATES - 1)
    if lengths is not None:
        length = tl.load(lengths + first_row + row, row_exists, 0)

    state = (direction * batch + first_row) * H + row * H
    h, c = _load_state(h0, state + unit, exists), _load_state(c0, state + unit, exists)

    step = start.to(tl.int64)
    dt = tl.where(direction + reverse > 0, -1, 1)
    t = tl.where(dt < 0, steps - 1 - step, step)
    token = t * batch + first_row
    projected += direction * steps * batch * (GATES * H)
    y += direction * H
    Y_STRIDE: tl.constexpr = len(weight) * H
    in_projected, in_y = row * (GATES * H) + unit, row * Y_STRIDE + unit
    inputs = load_gates(projected + token * (GATES * H) + in_projected, exists, H, GATES)
    output = tl.zeros_like(h)
    if CELL.repeat_output and step > 0:
        output = load_floats(y + (token - dt * batch) * Y_STRIDE + in_y, exists)
    on_time = tl.full((), True, tl.int1)

    while step < stop:
        if TILING.slices == 1:
            whole_h = to_operand(h, PRECISION)
        elif mailboxes is None:
            whole_h = to_operand(_load_state(h0, state + column, row_exists & (column < H)), PRECISION)
        else:
            whole_h, on_time = swap(h, row_exists, step, mailboxes, counters, patience, on_time, TILING)
            h, c = tl.where(on_time, h, float("nan")), tl.where(on_time, c, float("nan"))

        # The next step's inputs come from far memory, so ask for them now.
        next_token = token + tl.where(step + 1 < stop, dt * batch, 0)
        next_inputs = load_gates(projected + next_token * (GATES * H) + in_projected, exists, H, GATES)
        runs = row_exists
        if lengths is not None:
            runs = runs & (t < length)
        if mask is not None:
            runs = runs & (tl.load(mask + token + row, row_exists, 0) != 0)
        runs = runs & unit_exists

        sums = _scaled(recur(weights, whole_h, TILING), scales)
        next_h, next_c = lstm_cell(inputs, sums, c, peepholes, CELL)
        h, c = tl.where(runs, next_h, h), tl.where(runs, next_c, c)
        output = tl.where(runs, h, output if CELL.repeat_output else 0.0)
        tl.store(y + token * Y_STRIDE + in_y, output, exists)
        inputs, token, t, step = next_inputs, next_token, t + dt, step + 1

    tl.store(h_n + state + unit, h, exists)
    tl.store(c_n + state + unit, c, exists)
    if mailboxes is not None and not on_time:
        tl.store(timed_out, 1)


@triton.jit
def _scaled(sums: tl.tuple, scales: tl.tuple | None) -> tl.tuple:
    if scales is None:
        gates = sums
    else:
        gates = ()
        for gate in tl.static_range(len(scales)):
            gates += (sums[gate] * scales[gate],)
    return gates


@triton.jit
def _load_state(state: tl.tensor | None, offsets: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return tl.zeros(exists.shape, tl.float32) if state is None else load_floats(state + offsets, exists)
