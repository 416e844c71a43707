"""Gives compiled code its scratch memory, and enters it as a compiled model is entered."""

from collections.abc import Callable

import numpy as np

from bridge._cpu_kernels import sequence
from bridge._cpu_kernels.compiler import address_of
from bridge._cpu_kernels.plan import Plan
from bridge._cpu_kernels.tiles import INTEGER, PANEL
from bridge._processor.machine import entry_point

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


# Only memory is reused, to spare page faults. Each call writes its scratch before it reads it.
_idle_scratch: list[_Scratch] = []


def execute(kernel: Callable[..., int], task: Callable[..., None], *arguments: int) -> None:
    """The kernel's table is a `Table`, then the arguments. It returns 0, or else the KiB that it needs."""
    try:
        scratch = _idle_scratch.pop()
    except IndexError:
        scratch = _Scratch(0)
    enter, code, shared = entry_point(), address_of(kernel), address_of(task)
    while needed := enter(code, 1, None, scratch.address, scratch.size, shared, *arguments):
        scratch = _Scratch(needed << 10)
    if scratch.size <= _MOST_SCRATCH_KEPT:
        _idle_scratch.append(scratch)


def useful_threads(plan: Plan) -> int:
    w_hh = plan.w_hh
    row_work = w_hh.rows * w_hh.depth // (4 if w_hh.arithmetic == INTEGER else 1)
    rows = max(plan.batch, 3)  # fewer take as long, since they wait on the weights
    if row_work * rows * plan.steps < _LEAST_SHARED_WORK:
        return 1
    useful = min(row_work * min(rows, sequence.GROUP_ROWS) // _PRODUCT_WORK_PER_THREAD, w_hh.rows // PANEL)
    return max(1, min(useful, _MOST_THREADS))
