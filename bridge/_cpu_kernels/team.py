"""Runs a matrix product, one panel at a time."""

import ctypes

from bridge._cpu_kernels.compiler import jit
from bridge._cpu_kernels.matrix import Matrix, multiply_panel
from bridge._cpu_kernels.memory import Bytes, round_up, struct
from bridge._cpu_kernels.tiles import PANEL


@struct
class Team(ctypes.Structure):
    workspaces: Bytes


@jit
def multiply(team: Team, matrix: Matrix, height: int) -> None:
    """Multiplies the first `height` staged rows by the matrix."""
    matrix.height = height
    panels = round_up(matrix.rows, PANEL) // PANEL
    for turn in range(panels):
        # Each sweep starts where the last ended, on the weights that are still in cache.
        multiply_panel(matrix, panels - 1 - turn if matrix.products & 1 else turn, team.workspaces)
    matrix.products += 1
