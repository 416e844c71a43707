"""Shares matrix products between the process's helper threads, which `_processor/team.py` runs.

A product has a share of its panels for each thread, which therefore stay in that thread's cache.
"""

import ctypes
from typing import Any

from llvmlite import ir

from bridge._cpu_kernels.compiler import jit, primitive
from bridge._cpu_kernels.matrix import Matrix
from bridge._cpu_kernels.memory import CACHE_LINE, I64, Arena, Bytes, Ints, reserve, round_up, struct
from bridge._cpu_kernels.panels import multiply_panel
from bridge._cpu_kernels.tiles import PANEL

WORK_IN_A_CYCLE = 16  # multiply-adds, roughly
_PARTS = 4  # of a share, so that the others can take over from a thread that is held up


@struct
class Table(ctypes.Structure):
    """What every kernel's arguments start with."""

    scratch: Bytes  # on a cache line
    scratch_bytes: int
    task: int  # the address of the function that threads share


@struct
class Team(ctypes.Structure):
    size: int  # the caller sets the most threads that would pay
    helpers: Ints  # null, or what the entry gives: the address of `share`, and the most threads
    task: int  # the address of `multiply_shares`
    matrix: Bytes
    workspaces: Bytes  # one for each part that may start a piece of work
    workspace_bytes: int


@primitive
def deal(builder: Any, helpers: Ints, task: int, arguments: Bytes, units: int, cycles: int) -> None:
    """Runs `task(arguments, first, end, helpers)` over all of the units."""

    def call_at(address: Any, *values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    with builder.if_else(builder.icmp_unsigned("==", helpers, helpers.type(None))) as (alone, together):
        with alone:
            call_at(task, arguments, I64(0), units, helpers)
        with together:
            call_at(builder.load(helpers), helpers, task, arguments, units, cycles)


@jit
def lay_out_team(team: Team, arena: Arena, workspace_bytes: int) -> None:
    team.workspace_bytes = round_up(workspace_bytes, CACHE_LINE)
    team.workspaces = reserve(arena, (team.size * _PARTS if team.helpers else 1) * team.workspace_bytes)


@jit
def multiply(team: Team, matrix: Matrix, height: int) -> None:
    """Multiplies the first `height` staged rows by the matrix."""
    matrix.height, team.matrix = height, matrix
    cycles = matrix.rows * matrix.depth * max(height, 3) // WORK_IN_A_CYCLE
    deal(team.helpers, team.task, team, team.size * _PARTS, cycles)
    matrix.products += 1


@jit
def _sweep(team: Team, matrix: Matrix, first_unit: int, end_unit: int) -> None:
    """Each sweep of a share starts where the last ended, on the weights that are still in cache."""
    panels, parts, backwards = (matrix.rows + PANEL - 1) // PANEL, team.size * _PARTS, matrix.products & 1
    workspace = team.workspaces + first_unit * team.workspace_bytes
    for unit in range(first_unit, end_unit):
        part = unit ^ (_PARTS - 1) if backwards else unit
        first, end = part * panels // parts, (part + 1) * panels // parts
        for turn in range(end - first):
            multiply_panel(matrix, end - 1 - turn if backwards else first + turn, workspace)


def multiply_shares(team: Team, first: int, end: int, helpers: Ints) -> None:
    """Both time loops call it by its address, so the tiles are compiled once."""
    _sweep(team, team.matrix, first, end)
