"""One step of each kind of cell, on float32 blocks of [batch rows, units].

A value per gate travels as a tuple of blocks, in the order of the weight's rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from bridge._calls import Activation, GruCall, LstmCall
from bridge.triton_kernels.arithmetic import activate, clip
from bridge.triton_kernels.layer_norm import normalise
from bridge.triton_kernels.mailboxes import swap_operand
from bridge.triton_kernels.recurrence import multiply


class Cell(NamedTuple):
    """What a kernel is compiled for."""

    hidden: int
    outputs: int
    gates: str  # "rzn" is a GRU's
    gate_count: int
    gate_function: Activation
    candidate_function: Activation
    cell_function: Activation
    gate_clip: float
    repeat_output: bool
    cell_clip: float = 0.0
    projects: bool = False
    proj_clip: float = 0.0
    normalises: bool = False
    norm_eps: float = 0.0
    resets_first: bool = False

    @property
    def swaps_within_a_step(self) -> bool:
        return self.projects or self.normalises or self.resets_first


def cell_of(call: LstmCall | GruCall, direction: int = 0) -> Cell:
    functions = call.functions[direction]
    gates = call.gates if isinstance(call, LstmCall) else "rzn"
    cell = Cell(
        hidden=call.hidden_size,
        outputs=call.w_hh[0].shape[1],
        gates=gates,
        gate_count=len(gates),
        gate_function=functions[0],
        candidate_function=functions[1],
        cell_function=functions[-1],
        gate_clip=call.gate_clip,
        repeat_output=call.repeat_output,
    )
    if isinstance(call, GruCall):
        return cell._replace(resets_first=not call.reset_after)
    return cell._replace(
        cell_clip=call.cell_clip,
        projects=bool(call.w_proj),
        proj_clip=call.proj_clip,
        normalises=bool(call.norm_gain),
        norm_eps=call.norm_eps,
    )


@triton.jit
def lstm_cell(
    sums: tl.tuple,
    c: tl.tensor,
    peepholes: tl.tuple | None,
    gains: tl.tuple | None,
    biases: tl.tuple | None,
    post: tl.tuple | None,
    turn: tl.tensor,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The next h (before any projection), c and turn, then the workings that only the backward reads."""
    GATE: tl.constexpr = CELL.gate_function
    CANDIDATE: tl.constexpr = CELL.candidate_function
    SQUASH: tl.constexpr = CELL.cell_function
    OUTPUT: tl.constexpr = CELL.gate_count - 1

    gates: tl.tuple = ()
    totals: tl.tuple = ()
    norms: tl.tuple = ()
    for gate in tl.static_range(OUTPUT + 1):
        if gate == OUTPUT:  # the output gate's peephole sees the new c
            i = 1 - gates[0] if CELL.gates == "fgo" else gates[0]
            f = 1 - gates[0] if CELL.gates == "igo" else gates[OUTPUT - 2]
            unclipped = f * c + i * gates[OUTPUT - 1]
            c = clip(unclipped, CELL.cell_clip)
        total = sums[gate]
        if peepholes is not None and gate != OUTPUT - 1:  # the candidate has none
            total += peepholes[gate - gate // OUTPUT] * c
        if gains is not None:
            norm, turn = normalise(total, post, turn, CELL, TILING)
            norms += (norm,)
            total = norm[0] * gains[gate]
        if biases is not None:
            total += biases[gate]
        totals += (total,)
        gates += (activate(clip(total, CELL.gate_clip), CANDIDATE if gate == OUTPUT - 1 else GATE),)
    squashed = activate(c, SQUASH)
    return gates[OUTPUT] * squashed, c, turn, (gates, totals, norms, i, f, unclipped, squashed)


@triton.jit
def gru_cell(
    inputs: tl.tuple,
    sums: tl.tuple,
    h: tl.tensor,
    weights: tl.tensor,
    scales: tl.tuple | None,
    biases: tl.tuple | None,
    post: tl.tuple | None,
    turn: tl.tensor,
    CELL: tl.constexpr,
    TILING: tl.constexpr,
) -> tl.tuple:
    """The next h and turn, and what the tape keeps beside h."""
    GATE: tl.constexpr = CELL.gate_function
    CANDIDATE: tl.constexpr = CELL.candidate_function

    reset_sum, update_sum = inputs[0] + biased(sums, biases, 0), inputs[1] + biased(sums, biases, 1)
    reset = activate(clip(reset_sum, CELL.gate_clip), GATE)
    update = activate(clip(update_sum, CELL.gate_clip), GATE)
    if CELL.resets_first:
        whole, turn = swap_operand(reset * h, post, turn, CELL.hidden, TILING)
        sums = multiply(weights, scales, whole, 3, TILING)
    recurred = biased(sums, biases, 2)
    candidate_sum = inputs[2] + (recurred if CELL.resets_first else reset * recurred)
    candidate = activate(clip(candidate_sum, CELL.gate_clip), CANDIDATE)
    return (1 - update) * candidate + update * h, turn, (reset_sum, update_sum, inputs[2], recurred)


@triton.jit
def biased(sums: tl.tuple, biases: tl.tuple | None, GATE: tl.constexpr) -> tl.tensor:
    return sums[GATE] if biases is None else sums[GATE] + biases[GATE]
