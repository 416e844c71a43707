"""One step of each kind of cell, replayed from the tape and differentiated. `dv` is the gradient of `v`."""

# ruff: noqa: RUF005  (Triton cannot unpack into a tuple)

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import activate, clip, slope, unless_clipped
from bridge.triton_kernels.cells import lstm_cell
from bridge.triton_kernels.layer_norm import unwind_norm
from bridge.triton_kernels.mailboxes import unwind_product


@triton.jit
def unwind_lstm_cell(
    kept: tl.tuple,
    dh: tl.tensor,
    dc: tl.tensor,
    peepholes: tl.tuple | None,
    gains: tl.tuple | None,
    biases: tl.tuple | None,
    post: tl.tuple | None,
    turn: tl.tensor,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The gradients of the sums, of the earlier c and of the three vectors, the step's own h, and the turn.

    That h and `dh` come before any projection.
    """
    GATE: tl.constexpr = CELL.gate_function
    CANDIDATE: tl.constexpr = CELL.candidate_function
    SQUASH: tl.constexpr = CELL.cell_function
    OUTPUT: tl.constexpr = CELL.gate_count - 1

    c = kept[OUTPUT + 1]
    h, next_c, turn, workings = lstm_cell(kept, c, peepholes, gains, biases, post, turn, CELL, TILING)
    gates, totals, norms, i, f, unclipped, squashed = workings

    dc += dh * gates[OUTPUT] * slope(next_c, squashed, SQUASH, 0.0)
    dgates: tl.tuple = ()
    dsums: tl.tuple = ()
    dbiases: tl.tuple = ()
    dpeepholes: tl.tuple = ()
    dgains: tl.tuple = ()
    for gate in tl.static_range(OUTPUT, -1, -1):
        dtotal = dh * squashed if gate == OUTPUT else dgates[gate]
        dtotal *= slope(totals[gate], gates[gate], CANDIDATE if gate == OUTPUT - 1 else GATE, CELL.gate_clip)
        dbiases = (dtotal,) + dbiases
        if gains is not None:
            dgains = (dtotal * norms[gate][0],) + dgains
            dtotal, turn = unwind_norm(dtotal * gains[gate], norms[gate], post, turn, CELL, TILING)
        dsums = (dtotal,) + dsums
        if peepholes is not None and gate != OUTPUT - 1:
            dpeepholes = (dtotal * (next_c if gate == OUTPUT else c),) + dpeepholes
            dc += dtotal * peepholes[gate - gate // OUTPUT]
        if gate == OUTPUT:  # from here on, dc is the earlier c's
            dc, g = unless_clipped(dc, unclipped, CELL.cell_clip), gates[OUTPUT - 1]
            if CELL.gates == "ifgo":
                dgates = dc * g, dc * c, dc * i
            else:
                dgates = dc * (g - c if CELL.gates == "igo" else c - g), dc * i
            dc *= f
    return dsums, dc, dbiases, dpeepholes, dgains, h, turn


@triton.jit
def unwind_gru_cell(
    kept: tl.tuple,
    dh: tl.tensor,
    weights: tl.tensor,
    runs: tl.tensor,
    post: tl.tuple | None,
    turn: tl.tensor,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """A row of `Gradients.steps`, the gradient of the earlier h, and the next turn."""
    GATE: tl.constexpr = CELL.gate_function
    CANDIDATE: tl.constexpr = CELL.candidate_function

    h, reset_sum, update_sum, projected, recurred = kept
    reset, reset_slope = _replay(reset_sum, GATE, CELL.gate_clip)
    update, update_slope = _replay(update_sum, GATE, CELL.gate_clip)
    candidate_sum = projected + (recurred if CELL.resets_first else reset * recurred)
    candidate, candidate_slope = _replay(candidate_sum, CANDIDATE, CELL.gate_clip)

    dupdate, dcandidate = dh * (h - candidate) * update_slope, dh * (1 - update) * candidate_slope
    dh *= update
    if CELL.resets_first:
        zero = tl.zeros_like(dh)
        dreset_h, turn = unwind_product(weights, (zero, zero, dcandidate), runs, post, turn, TILING)
        dreset, for_w_hh, drecurred = dreset_h * h * reset_slope, reset * h, zero
        dh += dreset_h * reset
    else:
        dreset, drecurred = dcandidate * recurred * reset_slope, dcandidate * reset
        for_w_hh = drecurred
    through_gates, turn = unwind_product(weights, (dreset, dupdate, drecurred), runs, post, turn, TILING)
    return (dreset, dupdate, dcandidate, for_w_hh), dh + through_gates, turn


@triton.jit
def _replay(total: tl.tensor, FUNCTION: tl.constexpr, BOUND: tl.constexpr) -> tl.tuple:
    value = activate(clip(total, BOUND), FUNCTION)
    return value, slope(total, value, FUNCTION, BOUND)
