"""Gives a plan its scratch memory and its helper threads, and runs it."""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

import numpy as np
import torch

from bridge._cpu_kernels import sequence, team
from bridge._cpu_kernels.compiler import entry_point
from bridge._cpu_kernels.plan import Plan
from bridge._cpu_kernels.tiles import INTEGER, PANEL

_HUGE_PAGE = 2 << 20
_MOST_SCRATCH_KEPT = 64 << 20

# In multiply-adds. On Zen 5 a second thread gained at hidden 256 with one row, or 128 with 16 rows,
# and repaid its waking from about 200 µs a call.
_PRODUCT_WORK_PER_THREAD = 350_000
_LEAST_SHARED_WORK = 12_000_000
_MOST_THREADS = 8  # each member visits every share, so the traffic between them grows as the square


class _Scratch:
    def __init__(self, size: int) -> None:
        self.size = max(1, -(-size // _HUGE_PAGE)) * _HUGE_PAGE
        self.memory = np.empty(self.size + _HUGE_PAGE, np.uint8)  # NumPy asks for huge pages from 4 MB
        self.address = -(-self.memory.ctypes.data // _HUGE_PAGE) * _HUGE_PAGE


class _Helpers:
    """Threads that sleep between calls. Those of a process serve all of its callers."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.requests: SimpleQueue[tuple[Plan, int]] = SimpleQueue()
        self.count = 0

    def invite(self, plan: Plan, helpers: int) -> None:
        while self.count < helpers:
            try:
                threading.Thread(target=self._serve, name="bridge-cpu-kernel", daemon=True).start()
            except RuntimeError:  # at a limit on threads, or at exit: the leader does their share
                break
            self.count += 1
        for member in range(1, min(helpers, self.count) + 1):
            self.requests.put((plan, member))

    def _serve(self) -> None:
        while True:
            plan, member = self.requests.get()
            _kernel()(ctypes.addressof(plan), member)


# Only memory is reused, to spare page faults. Each call writes its scratch before it reads it.
_idle_scratch: list[_Scratch] = []
_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)


def execute(plan: Plan) -> None:
    kernel, address = _kernel(), ctypes.addressof(plan)
    plan.team.size = size = _team_size(plan)
    try:
        scratch = _idle_scratch.pop()
    except IndexError:
        scratch = _Scratch(0)
    try:
        if size > 1:
            _helpers.invite(plan, size - 1)
        plan.scratch, plan.scratch_bytes = scratch.address, scratch.size
        while not kernel(address, 0):
            scratch = _Scratch(plan.arena.used)
            plan.scratch, plan.scratch_bytes = scratch.address, scratch.size
    finally:
        if size > 1:
            team.dismiss(plan.team)
    if scratch.size <= _MOST_SCRATCH_KEPT:
        _idle_scratch.append(scratch)


def _team_size(plan: Plan) -> int:
    w_hh = plan.w_hh
    row_work = w_hh.rows * w_hh.depth // (4 if w_hh.arithmetic == INTEGER else 1)
    rows = max(plan.batch, 3)  # fewer take as long, since they wait on the weights
    if row_work * rows * plan.steps < _LEAST_SHARED_WORK:
        return 1
    useful = min(row_work * min(rows, sequence.GROUP_ROWS) // _PRODUCT_WORK_PER_THREAD, w_hh.rows // PANEL)
    return max(1, min(torch.get_num_threads(), useful, _MOST_THREADS))


@cache
def _kernel() -> Callable[[int, int], bool]:
    return entry_point(sequence.run)
