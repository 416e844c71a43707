"""The persistent kernel: a program loads its recurrent weights once, then runs every step.

The grid is (slices of the hidden units, tiles of the batch, directions). Where the batch has more tiles
than the grid, a program keeps its weights and goes on to further tiles.

Each loop is a `while` on purpose. Triton then leaves the weights in registers, where a `for` reads
them from shared memory at every step, and it never pipelines a load ahead of the barrier.
"""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import add_gates, clip, to_operand
from bridge.triton_kernels.cells import biased, gru_cell, lstm_cell
from bridge.triton_kernels.mailboxes import open_post, swap_operand, unless_timed_out
from bridge.triton_kernels.recurrence import all_units, hold_vector, hold_weights, multiply, own_units
from bridge.triton_kernels.weights import load_floats, load_gates, load_state, store_gates

_INTEGERS = """
    steps batch reverse start stop first_direction patience
    scale_stride zero_stride proj_scale_stride
"""


@triton.jit(do_not_specialize=_INTEGERS.split())
def time_loop(
    projected: tl.tensor,  # float32 [D, T, B, G*H]
    y: tl.tensor,
    tape: tl.tensor | None,  # float32, for the backward: see the call's `tape_widths`
    lengths: tl.tensor | None,
    mask: tl.tensor | None,
    steps: tl.int64,
    batch: tl.int64,
    reverse: tl.int32,
    # This launch's share of the call.
    start: tl.int64,
    stop: tl.int64,
    first_direction: tl.int64,
    h0: tl.tensor | None,  # the state before step `start`
    c0: tl.tensor | None,
    h_n: tl.tensor,  # the state before step `stop`
    c_n: tl.tensor | None,
    # Slices without mailboxes read all of h from h0, and so run one step per launch.
    mailboxes: tl.tensor | None,  # float32 [tiles in the grid * directions, 2, tile, width]
    counters: tl.tensor | None,  # [tiles in the grid * directions, COUNTER_STRIDE], zeroed
    timed_out: tl.tensor | None,
    patience: tl.int32,
    # A tuple holds one tensor per direction.
    weight: tl.tuple,  # [G*H, O]
    scale: tl.tuple | None,
    scale_stride: tl.int32,
    zero: tl.tuple | None,
    zero_stride: tl.int32,
    bias: tl.tuple | None,  # whatever could not be added to `projected`
    peephole: tl.tuple | None,
    norm_gain: tl.tuple | None,
    w_proj: tl.tuple | None,  # [O, H]
    proj_scale: tl.tuple | None,
    proj_scale_stride: tl.int32,
    proj_bias: tl.tuple | None,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    H: tl.constexpr = CELL.hidden
    OUT: tl.constexpr = CELL.outputs
    GATES: tl.constexpr = CELL.gate_count
    Y_STRIDE: tl.constexpr = len(weight) * OUT
    PRECISION: tl.constexpr = TILING.precision
    TILE: tl.constexpr = TILING.tile
    MAILBOX: tl.constexpr = TILE * TILING.width
    TAPE_STRIDE: tl.constexpr = OUT + GATES * H + H + CELL.projects * OUT

    # Scalar offsets are 64-bit. Offsets within a tile are small, and stay 32-bit to save registers.
    d = first_direction + tl.program_id(2).to(tl.int64)
    row, unit = tl.arange(0, TILE)[:, None], own_units(TILING)
    projected += d * steps * batch * (GATES * H)
    y += d * OUT
    in_projected, in_y = row * (GATES * H) + unit, row * Y_STRIDE + unit

    weights = hold_weights(weight, zero, zero_stride, d, GATES, H, OUT, TILING)
    scales = None if scale is None else hold_vector(scale, scale_stride, d, GATES, H, TILING)
    biases = None if bias is None else hold_vector(bias, 1, d, GATES, H, TILING)
    peepholes = None if peephole is None else hold_vector(peephole, 1, d, GATES - 1, H, TILING)
    gains = None if norm_gain is None else hold_vector(norm_gain, 1, d, GATES, H, TILING)
    projection = None if w_proj is None else hold_weights(w_proj, None, 0, d, 1, OUT, H, TILING)
    proj_scales = (
        None if proj_scale is None else hold_vector(proj_scale, proj_scale_stride, d, 1, OUT, TILING)
    )
    proj_biases = None if proj_bias is None else hold_vector(proj_bias, 1, d, 1, OUT, TILING)

    first_row, turn = tl.program_id(1).to(tl.int64) * TILE, tl.zeros((), tl.int64)
    while first_row < batch:
        row_exists = row < batch - first_row
        c_exists, h_exists = row_exists & (unit < H), row_exists & (unit < OUT)
        state_row = d * batch + first_row + row
        length = None if lengths is None else tl.load(lengths + first_row + row, row_exists, 0)
        post = None if mailboxes is None else open_post(mailboxes, counters, patience, row_exists, MAILBOX)

        step = start.to(tl.int64)
        dt = tl.where(d + reverse > 0, -1, 1)
        t = tl.where(dt < 0, steps - 1 - step, step)
        token = t * batch + first_row
        inputs = load_gates(projected + token * (GATES * H) + in_projected, c_exists, H, GATES)
        h = load_state(h0, state_row * OUT + unit, h_exists)
        c = load_state(c0, state_row * H + unit, c_exists)
        output = tl.zeros_like(h)
        if CELL.repeat_output and step > 0:
            output = load_floats(y + (token - dt * batch) * Y_STRIDE + in_y, h_exists)

        while step < stop:
            if TILING.slices > 1 and mailboxes is None:
                column = all_units(TILING)
                whole = to_operand(
                    load_state(h0, state_row * OUT + column, row_exists & (column < OUT)), PRECISION
                )
            else:
                whole, turn = swap_operand(h, post, turn, OUT, TILING)

            # The next step's inputs come from far memory, so ask for them now.
            next_token = token + tl.where(step + 1 < stop, dt * batch, 0)
            next_inputs = load_gates(projected + next_token * (GATES * H) + in_projected, c_exists, H, GATES)
            runs = row_exists
            if lengths is not None:
                runs = runs & (t < length)
            if mask is not None:
                runs = runs & (tl.load(mask + token + row, row_exists, 0) != 0)

            sums = multiply(weights, scales, whole, GATES, TILING)
            if CELL.gates == "rzn":
                next_h, turn, kept = gru_cell(
                    inputs, sums, h, weights, scales, biases, post, turn, CELL, TILING
                )
            else:
                kept = add_gates(inputs, sums)
                kept += (c,)
                next_h, next_c, turn, _ = lstm_cell(
                    kept, c, peepholes, gains, biases, post, turn, CELL, TILING
                )
                c = unless_timed_out(tl.where(runs, next_c, c), turn)
            if tape is not None:
                on_tape = tape + (d * steps * batch + token) * TAPE_STRIDE + (row * TAPE_STRIDE + unit)
                tl.store(on_tape, h, h_exists & runs)
                store_gates(on_tape + OUT, kept, c_exists & runs, H)
            if w_proj is not None:
                whole, turn = swap_operand(next_h, post, turn, H, TILING)
                sums = multiply(projection, proj_scales, whole, 1, TILING)
                next_h = biased(sums, proj_biases, 0)
                if tape is not None:
                    tl.store(on_tape + (TAPE_STRIDE - OUT), next_h, h_exists & runs)
                next_h = clip(next_h, CELL.proj_clip)
            h = unless_timed_out(tl.where(runs, next_h, h), turn)

            output = tl.where(runs, h, output if CELL.repeat_output else 0.0)
            tl.store(y + token * Y_STRIDE + in_y, output, h_exists)
            inputs, token, t, step = next_inputs, next_token, t + dt, step + 1

        tl.store(h_n + state_row * OUT + unit, h, h_exists)
        if c_n is not None:
            tl.store(c_n + state_row * H + unit, c, c_exists)
        first_row += tl.num_programs(1) * TILE

    if mailboxes is not None and turn < 0:
        tl.store(timed_out, 1)
