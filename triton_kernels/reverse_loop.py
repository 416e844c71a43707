"""The persistent kernel of the backward. It has the grid of `time_loop`, and is a `while` likewise.

A program holds the same rows of the weights as in the forward, so its gates' gradients never leave it.
Their product is its share of the gradient of every unit of h, and the slices add up their shares.
"""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import unless_clipped
from bridge.triton_kernels.cell_gradients import unwind_gru_cell, unwind_lstm_cell
from bridge.triton_kernels.mailboxes import open_post, unless_timed_out, unwind_product
from bridge.triton_kernels.recurrence import hold_transposed, hold_vector, own_units
from bridge.triton_kernels.weights import load_floats, load_gates, load_state, store_gates


@triton.jit(do_not_specialize=["steps", "batch", "reverse", "first_direction", "patience"])
def reverse_loop(
    # The call's `tape_widths` and `Gradients` describe these. All are float32.
    tape: tl.tensor,
    dy: tl.tensor,
    dsteps: tl.tensor,
    dh_state: tl.tensor,
    dc_state: tl.tensor | None,
    dbias: tl.tensor | None,
    dpeephole: tl.tensor | None,
    dnorm_gain: tl.tensor | None,
    # The rest are as in `time_loop`.
    lengths: tl.tensor | None,
    mask: tl.tensor | None,
    steps: tl.int64,
    batch: tl.int64,
    reverse: tl.int32,
    first_direction: tl.int64,
    mailboxes: tl.tensor | None,  # float32 [tiles in the grid * directions, 2, slices, tile, width]
    counters: tl.tensor | None,
    timed_out: tl.tensor | None,
    patience: tl.int32,
    weight: tl.tuple,
    bias: tl.tuple | None,  # whatever the tape's sums lack
    peephole: tl.tuple | None,
    norm_gain: tl.tuple | None,
    w_proj: tl.tuple | None,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    H: tl.constexpr = CELL.hidden
    OUT: tl.constexpr = CELL.outputs
    GATES: tl.constexpr = CELL.gate_count
    ROWS: tl.constexpr = GATES * H
    IS_GRU: tl.constexpr = CELL.gates == "rzn"
    KEPT: tl.constexpr = GATES + 1 + IS_GRU  # blocks of the tape that a step replays from
    TAPE_STRIDE: tl.constexpr = OUT + ROWS + H + CELL.projects * OUT
    STEP_STRIDE: tl.constexpr = ROWS + IS_GRU * H + CELL.projects * (H + OUT)
    Y_STRIDE: tl.constexpr = len(weight) * OUT
    TILE: tl.constexpr = TILING.tile
    MAILBOX: tl.constexpr = TILING.slices * TILE * TILING.width

    d = first_direction + tl.program_id(2).to(tl.int64)
    row, unit = tl.arange(0, TILE)[:, None], own_units(TILING)
    tape += d * steps * batch * TAPE_STRIDE + (0 if IS_GRU else OUT)  # an LSTM's h is only for the GEMMs
    dsteps += d * steps * batch * STEP_STRIDE
    dy += d * OUT
    in_tape, in_steps, in_y = row * TAPE_STRIDE + unit, row * STEP_STRIDE + unit, row * Y_STRIDE + unit

    weights = hold_transposed(weight, d, GATES, H, OUT, TILING)
    projection = None if w_proj is None else hold_transposed(w_proj, d, 1, OUT, H, TILING)
    biases = None if bias is None else hold_vector(bias, 1, d, GATES, H, TILING)
    peepholes = None if peephole is None else hold_vector(peephole, 1, d, GATES - 1, H, TILING)
    gains = None if norm_gain is None else hold_vector(norm_gain, 1, d, GATES, H, TILING)

    first_row, turn = tl.program_id(1).to(tl.int64) * TILE, tl.zeros((), tl.int64)
    while first_row < batch:
        row_exists = row < batch - first_row
        c_exists, h_exists = row_exists & (unit < H), row_exists & (unit < OUT)
        state_row = d * batch + first_row + row
        length = None if lengths is None else tl.load(lengths + first_row + row, row_exists, 0)
        post = None if mailboxes is None else open_post(mailboxes, counters, patience, row_exists, MAILBOX)

        left = steps.to(tl.int64)
        dt = tl.where(d + reverse > 0, 1, -1)
        t = tl.where(dt < 0, left - 1, 0)
        token = t * batch + first_row
        kept = load_gates(tape + token * TAPE_STRIDE + in_tape, c_exists, H, KEPT)
        doutput = load_floats(dy + token * Y_STRIDE + in_y, h_exists)
        dh = load_floats(dh_state + state_row * OUT + unit, h_exists)
        dc = load_state(dc_state, state_row * H + unit, c_exists)
        bias_totals, peephole_totals = _zeros_like(dc, GATES), _zeros_like(dc, GATES - 1)
        gain_totals = _zeros_like(dc, GATES)

        while left > 0:
            # The next step's inputs come from far memory, so ask for them now.
            next_token = token + tl.where(left > 1, dt * batch, 0)
            next_kept = load_gates(tape + next_token * TAPE_STRIDE + in_tape, c_exists, H, KEPT)
            next_doutput = load_floats(dy + next_token * Y_STRIDE + in_y, h_exists)
            runs = row_exists
            if lengths is not None:
                runs = runs & (t < length)
            if mask is not None:
                runs = runs & (tl.load(mask + token + row, row_exists, 0) != 0)
            c_runs, h_runs = c_exists & runs, h_exists & runs
            dstep = dsteps + token * STEP_STRIDE + in_steps

            dnew = dh + doutput
            if w_proj is not None:
                if CELL.proj_clip > 0:
                    unclipped = load_floats(tape + token * TAPE_STRIDE + (ROWS + H) + in_tape, h_runs)
                    dnew = unless_clipped(dnew, unclipped, CELL.proj_clip)
                tl.store(dstep + (ROWS + H), dnew, h_runs)
                dnew, turn = unwind_product(projection, (dnew,), h_runs, post, turn, TILING)
            if IS_GRU:
                dsums, earlier_dh, turn = unwind_gru_cell(
                    kept, dnew, weights, c_runs, post, turn, CELL, TILING
                )
            else:
                dsums, earlier_dc, dbiases, dpeepholes, dgains, unprojected, turn = unwind_lstm_cell(
                    kept, dnew, dc, peepholes, gains, biases, post, turn, CELL, TILING
                )
                earlier_dh, turn = unwind_product(weights, dsums, c_runs, post, turn, TILING)
                dc = unless_timed_out(tl.where(runs, earlier_dc, dc), turn)
            dh = unless_timed_out(tl.where(runs, earlier_dh, dh), turn)

            store_gates(dstep, dsums, c_runs, H)
            if w_proj is not None:
                tl.store(dstep + ROWS, unprojected, c_runs)
            if dbias is not None:
                bias_totals = _accumulate(bias_totals, dbiases, runs)
            if dpeephole is not None:
                peephole_totals = _accumulate(peephole_totals, dpeepholes, runs)
            if dnorm_gain is not None:
                gain_totals = _accumulate(gain_totals, dgains, runs)
            if CELL.repeat_output:  # a skipped step's output belongs to the step that ran before it
                next_doutput += tl.where(runs, 0.0, doutput)
            kept, doutput, token, t, left = next_kept, next_doutput, next_token, t + dt, left - 1

        tl.store(dh_state + state_row * OUT + unit, dh, h_exists)
        if dc_state is not None:
            tl.store(dc_state + state_row * H + unit, dc, c_exists)
        if dbias is not None:
            store_gates(dbias + state_row * ROWS + unit, bias_totals, c_exists, H)
        if dpeephole is not None:
            store_gates(dpeephole + state_row * (ROWS - H) + unit, peephole_totals, c_exists, H)
        if dnorm_gain is not None:
            store_gates(dnorm_gain + state_row * ROWS + unit, gain_totals, c_exists, H)
        first_row += tl.num_programs(1) * TILE

    if mailboxes is not None and turn < 0:
        tl.store(timed_out, 1)


@triton.jit
def _zeros_like(block: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    zeros: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        zeros += (tl.zeros_like(block),)
    return zeros


@triton.jit
def _accumulate(totals: tl.tuple, shares: tl.tuple, runs: tl.tensor) -> tl.tuple:
    updated: tl.tuple = ()
    for gate in tl.static_range(len(totals)):
        updated += (totals[gate] + tl.where(runs, shares[gate], 0.0),)
    return updated
