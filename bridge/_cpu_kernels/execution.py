"""Gives compiled code its scratch memory and its helper threads, and runs it."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache, partial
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
        self.requests: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.count = 0

    def invite(self, tasks: Sequence[Callable[[], object]]) -> None:
        """A task may be run late, or never."""
        while self.count < len(tasks):
            try:
                threading.Thread(target=self._serve, name="bridge-cpu-kernel", daemon=True).start()
            except RuntimeError:  # at a limit on threads, or at exit: the leader does their share
                break
            self.count += 1
        for task in tasks[: self.count]:
            self.requests.put(task)

    def _serve(self) -> None:
        while True:
            self.requests.get()()


# Only memory is reused, to spare page faults. Each call writes its scratch before it reads it.
_idle_scratch: list[_Scratch] = []
_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)


def execute(plan: Plan, loop: Callable[[int, int], bool] = sequence.run) -> None:
    """The size of the plan's team is the most that it could use."""
    kernel, size, scratch = compiled(loop), _team_size(plan), _take_scratch()
    plan.team.size, plan.scratch, plan.scratch_bytes = size, scratch.address, scratch.size
    try:
        if size > 1:
            _helpers.invite([partial(_assist, plan, member) for member in range(1, size)])
        while not kernel(ctypes.addressof(plan), 0):
            scratch = _Scratch(plan.arena.used)
            plan.scratch, plan.scratch_bytes = scratch.address, scratch.size
    finally:
        if size > 1:
            team.dismiss(plan.team)
    if scratch.size <= _MOST_SCRATCH_KEPT:
        _idle_scratch.append(scratch)


def share(tasks: Sequence[Callable[[], None]]) -> None:
    """Runs the tasks side by side. The caller takes any that no helper has begun."""
    futures: list[Future[None]] = [Future() for _ in tasks[1:]]
    offered = list(zip(futures, tasks[1:], strict=True))
    _helpers.invite([partial(_run_unless_cancelled, *offer) for offer in offered])
    tasks[0]()
    for future, task in reversed(offered):
        if future.cancel():
            task()
        else:
            future.result()


def with_scratch(kernel: Callable[[int, int], bool], address: int, size: int) -> None:
    scratch = _take_scratch()
    scratch = scratch if scratch.size >= size else _Scratch(size)
    kernel(address, scratch.address)
    _idle_scratch.append(scratch)


def _take_scratch() -> _Scratch:
    try:
        return _idle_scratch.pop()
    except IndexError:
        return _Scratch(0)


def _assist(plan: Plan, member: int) -> None:
    compiled(sequence.run)(ctypes.addressof(plan), member)


def _run_unless_cancelled(future: Future[None], task: Callable[[], None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            task()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)


def _team_size(plan: Plan) -> int:
    return 1 if (size := plan.team.size) == 1 else min(size, torch.get_num_threads())


def useful_threads(plan: Plan) -> int:
    w_hh = plan.w_hh
    row_work = w_hh.rows * w_hh.depth // (4 if w_hh.arithmetic == INTEGER else 1)
    rows = max(plan.batch, 3)  # fewer take as long, since they wait on the weights
    if row_work * rows * plan.steps < _LEAST_SHARED_WORK:
        return 1
    useful = min(row_work * min(rows, sequence.GROUP_ROWS) // _PRODUCT_WORK_PER_THREAD, w_hh.rows // PANEL)
    return max(1, min(useful, _MOST_THREADS))


@cache
def compiled(loop: Callable[[int, int], bool]) -> Callable[[int, int], bool]:
    """Each loop is compiled on its own, so that inference never waits for the backward's."""
    return entry_point(loop)
