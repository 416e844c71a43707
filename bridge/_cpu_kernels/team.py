"""Shares the panels of each matrix product between threads.

Member 0 leads: it runs the time loop, and opens a job for each product. Every member starts on its own
share of the panels, which therefore stays in its cache, and then takes what is left of the others'.
The leader waits only for panels already begun, so helpers may come late or never.
"""

import ctypes
import sys
from typing import Any

from llvmlite import ir

from bridge._cpu_kernels.compiler import jit, primitive
from bridge._cpu_kernels.matrix import Matrix
from bridge._cpu_kernels.memory import (
    CACHE_LINE,
    I32,
    I64,
    Arena,
    Bytes,
    Ints,
    call,
    reserve,
    round_up,
    struct,
)
from bridge._cpu_kernels.panels import multiply_panel
from bridge._cpu_kernels.target import IS_X86
from bridge._cpu_kernels.tiles import PANEL

_COUNTER_STRIDE = 2 * CACHE_LINE // 8  # processors fetch lines in pairs
_SPINS_BEFORE_YIELD = 1000


@struct
class Counter(ctypes.Structure):
    value: int


@struct
class Team(ctypes.Structure):
    size: int  # set by the caller

    job: Counter  # odd while a job is open, and negative once the leader has finished
    working: Counter  # helpers inside a job. Only then may they touch the scratch or the tensors.
    matrix: Bytes
    taken: Ints  # for each share, how many of its panels are begun
    workspaces: Bytes
    workspace_bytes: int


@primitive
def _read(builder: Any, counter: Counter) -> int:
    return builder.load_atomic(builder.bitcast(counter, I64.as_pointer()), "seq_cst", 8)


@primitive
def _add(builder: Any, counter: Counter, amount: int) -> int:
    """Returns the value before."""
    return builder.atomic_rmw("add", builder.bitcast(counter, I64.as_pointer()), amount, "seq_cst")


@primitive
def _pause(builder: Any) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@primitive
def _yield_processor(builder: Any) -> None:
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@jit
def _await_change(counter: Counter, value: int) -> int:
    spins = 0
    while True:
        current = _read(counter)
        if current != value:
            return current
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            _pause()
        else:  # the thread that we wait for may need this core
            _yield_processor()


@jit
def lay_out_team(team: Team, arena: Arena, workspace_bytes: int) -> None:
    team.workspace_bytes = round_up(workspace_bytes, CACHE_LINE)
    team.workspaces = reserve(arena, team.size * team.workspace_bytes)
    team.taken = reserve(arena, team.size * 8 * _COUNTER_STRIDE)


@jit
def _panel_count(matrix: Matrix) -> int:
    return (matrix.rows + PANEL - 1) // PANEL


@jit
def _sweep_order(matrix: Matrix, first: int, end: int, turn: int) -> int:
    """Each sweep starts where the last ended, on the weights that are still in cache."""
    return end - 1 - turn if matrix.products & 1 else first + turn


@jit
def _work(team: Team, matrix: Matrix, member: int) -> None:
    panels, workspace = _panel_count(matrix), team.workspaces + member * team.workspace_bytes
    for offset in range(team.size):
        share = (member + offset) % team.size
        first, end = share * panels // team.size, (share + 1) * panels // team.size
        taken = team.taken + share * _COUNTER_STRIDE
        turn = _add(taken, 1)
        while turn < end - first:
            multiply_panel(matrix, _sweep_order(matrix, first, end, turn), workspace)
            turn = _add(taken, 1)


@jit
def multiply(team: Team, matrix: Matrix, height: int) -> None:
    """Multiplies the first `height` staged rows by the matrix."""
    matrix.height = height
    if team.size == 1:
        panels = _panel_count(matrix)
        for turn in range(panels):
            multiply_panel(matrix, _sweep_order(matrix, 0, panels, turn), team.workspaces)
    else:
        team.matrix = matrix
        for share in range(team.size):
            team.taken[share * _COUNTER_STRIDE] = 0
        _add(team.job, 1)
        _work(team, matrix, 0)
        _add(team.job, 1)
        working = _read(team.working)
        while working:
            working = _await_change(team.working, working)
    matrix.products += 1


@jit
def assist(team: Team, member: int) -> None:
    job = _read(team.job)
    while job >= 0:
        if job & 1:
            _add(team.working, 1)
            if _read(team.job) == job:  # so the leader has yet to close it, and will see `working`
                _work(team, team.matrix, member)
            _add(team.working, -1)
        job = _await_change(team.job, job)


def dismiss(team: Team) -> None:
    """Sends the helpers away, including any that have yet to start."""
    team.job.value = -1
