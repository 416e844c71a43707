"""One step's pointwise arithmetic, on float32 blocks of [batch rows, units].

A value per gate travels as a tuple of blocks, in the order of the weight's rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from bridge._calls import Activation
from bridge.triton_kernels.arithmetic import activate, clip


class Cell(NamedTuple):
    """What a kernel is compiled for."""

    hidden: int
    gates: str
    gate_count: int
    gate_function: Activation
    candidate_function: Activation
    cell_function: Activation
    gate_clip: float
    cell_clip: float
    repeat_output: bool


@triton.jit
def lstm_cell(
    inputs: tl.tuple, recurrent: tl.tuple, c: tl.tensor, peepholes: tl.tuple | None, CELL: tl.constexpr
) -> tl.tuple:
    """The next h and c."""
    GATE: tl.constexpr = CELL.gate_function
    CANDIDATE: tl.constexpr = CELL.candidate_function
    SQUASH: tl.constexpr = CELL.cell_function
    LAST: tl.constexpr = CELL.gate_count - 1

    first = _gate(inputs[0] + recurrent[0], c, peepholes, 0, GATE, CELL)
    if CELL.gates == "ifgo":
        i, f = first, _gate(inputs[1] + recurrent[1], c, peepholes, 1, GATE, CELL)
    elif CELL.gates == "igo":
        i, f = first, 1 - first
    else:
        i, f = 1 - first, first
    g = _gate(inputs[LAST - 1] + recurrent[LAST - 1], c, None, 0, CANDIDATE, CELL)
    c = clip(f * c + i * g, CELL.cell_clip)
    o = _gate(inputs[LAST] + recurrent[LAST], c, peepholes, LAST - 1, GATE, CELL)
    return o * activate(c, SQUASH), c


@triton.jit
def _gate(
    total: tl.tensor,
    c: tl.tensor,
    peepholes: tl.tuple | None,
    PEEPHOLE: tl.constexpr,
    FUNCTION: tl.constexpr,
    CELL: tl.constexpr,
) -> tl.tensor:
    if peepholes is not None:
        total += peepholes[PEEPHOLE] * c
    return activate(clip(total, CELL.gate_clip), FUNCTION)
