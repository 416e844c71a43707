"""One step of an LSTM cell, replayed from the tape and differentiated. `dv` is the gradient of `v`."""

import triton
import triton.language as tl

from bridge.triton_kernels.arithmetic import activate, clip, slope, unless_clipped


@triton.jit
def unwind_cell(
    sums: tl.tuple,
    c: tl.tensor,
    dh: tl.tensor,
    dnext_c: tl.tensor,
    peepholes: tl.tuple | None,
    CELL: tl.constexpr,
) -> tl.tuple:
    """The gradients of `sums` and of `c`, and the step's own h (before any projection) and c."""
    GATE: tl.constexpr = CELL.gate_function
    CANDIDATE: tl.constexpr = CELL.candidate_function
    SQUASH: tl.constexpr = CELL.cell_function
    OUTPUT: tl.constexpr = CELL.gate_count - 1

    first, first_slope = _replay(_peeping(sums[0], peepholes, 0, c), GATE, CELL.gate_clip)
    g, g_slope = _replay(sums[OUTPUT - 1], CANDIDATE, CELL.gate_clip)
    if CELL.gates == "ifgo":
        i = first
        f, f_slope = _replay(_peeping(sums[1], peepholes, 1, c), GATE, CELL.gate_clip)
    elif CELL.gates == "igo":
        i, f = first, 1 - first
    else:
        i, f = 1 - first, first
    unclipped = f * c + i * g
    next_c = clip(unclipped, CELL.cell_clip)
    o, o_slope = _replay(_peeping(sums[OUTPUT], peepholes, OUTPUT - 1, next_c), GATE, CELL.gate_clip)
    squashed, squash_slope = _replay(next_c, SQUASH, 0.0)

    do = dh * squashed * o_slope
    dnext_c = _peeping(dnext_c + dh * o * squash_slope, peepholes, OUTPUT - 1, do)
    dnext_c = unless_clipped(dnext_c, unclipped, CELL.cell_clip)
    dsums: tl.tuple = ()
    if CELL.gates == "ifgo":
        dsums += (dnext_c * g * first_slope, dnext_c * c * f_slope)
    else:
        dsums += (dnext_c * (g - c if CELL.gates == "igo" else c - g) * first_slope,)
    dc = dnext_c * f
    for gate in tl.static_range(OUTPUT - 1):
        dc = _peeping(dc, peepholes, gate, dsums[gate])
    dsums += (dnext_c * i * g_slope, do)
    return dsums, dc, o * squashed, next_c


@triton.jit
def _peeping(total: tl.tensor, peepholes: tl.tuple | None, INDEX: tl.constexpr, seen: tl.tensor) -> tl.tensor:
    return total if peepholes is None else total + peepholes[INDEX] * seen


@triton.jit
def _replay(z: tl.tensor, FUNCTION: tl.constexpr, BOUND: tl.constexpr) -> tl.tuple:
    """The value and the slope of a function that follows a clip."""
    x = clip(z, BOUND)
    y = activate(x, FUNCTION)
    return y, unless_clipped(slope(x, y, FUNCTION), z, BOUND)
