"""Interprets a launch with one process per program, in the order that most endangers a barrier.

The last slice of each tile lags. It holds back its part of h until every other slice has either read
the mailbox or is polling, and it reads the mailbox only once they have all written their next parts.
"""

import math
import os
import time
import traceback
from itertools import product

import torch
from torch.utils import _pytree as pytree
from triton.runtime.interpreter import GridExecutor, interpreter_builder

from tests.triton_kernels import watched_memory


class ForkedGrid:
    def __init__(self, kernel):
        self.kernel, self.grids = kernel, []

    def __getitem__(self, grid):
        return lambda **arguments: self._launch(grid, arguments)

    def _launch(self, grid, arguments):
        self.grids.append(grid)
        pytree.tree_map_only(torch.Tensor, torch.Tensor.share_memory_, arguments)
        swaps_reached = torch.zeros(grid).share_memory_().numpy()
        children = []
        for program in product(*map(range, grid)):
            if child := os.fork():
                children.append(child)
                continue
            status = 1
            try:
                watched_memory.listeners.append(_Schedule(program, swaps_reached))
                self._run_alone(program, grid, arguments)
                status = 0
            except Exception:
                traceback.print_exc()
            finally:
                swaps_reached[program] = math.inf
                os._exit(status)
        if any([os.waitpid(child, 0)[1] for child in children]):  # noqa: C419  (wait for all of them)
            raise ChildProcessError("a program crashed")

    def _run_alone(self, program, grid, arguments):
        def set_grid_idx(*_):
            interpreter_builder.grid_dim, interpreter_builder.grid_idx = grid, program

        interpreter_builder.set_grid_idx = set_grid_idx
        GridExecutor._restore_args_dev = lambda *_: None  # the tensors were written in place
        self.kernel[1, 1, 1](**arguments)


class _Schedule:
    def __init__(self, program, swaps_reached):
        self.program, self.swaps_reached = program, swaps_reached
        self.swap = self.atomics = 0

    def __call__(self, kind, name):
        if (kind, name) == ("store", "mailboxes"):
            self.swap, self.atomics = self.swap + 1, 0
            self._lag_until(self.swap)
        elif (kind, name) == ("load", "mailboxes"):
            self.swaps_reached[self.program] = self.swap
            self._lag_until(self.swap + 1)
        elif kind == "atomic":
            self.atomics += 1
            if self.atomics > 2:  # it has arrived, and its first poll did not let it through
                self.swaps_reached[self.program] = self.swap
                time.sleep(0.01)

    def _lag_until(self, swap):
        slice_index, *group = self.program
        if slice_index == len(self.swaps_reached) - 1:
            while self.swaps_reached[:-1, *group].min() < swap:
                time.sleep(0.002)
