"""The processors and the layouts of memory under which compiled code is tested.

A stray access beside a guard page ends the process, and pytest's fault handler names the test.
"""

import ctypes
import mmap
import os
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from llvmlite import binding

from bridge._errors import BridgeError
from bridge._native import families, function, memory, shortcuts
from bridge._processor import machine, target

CPUS = ("host", "avx2", "neon+dotprod", "avx512", "avxvnni", "sse4", "neon")
LAYOUTS = ("packed", "guard after", "guard before")
ROUNDS = int(os.environ.get("BRIDGE_NATIVE_ROUNDS", "1"))  # multiplies each test's seeds
_POISON = 0xFF  # NaN, or -1


def seeds(count):
    """Any 7 in a row meet every processor, and any 21 every pair of a processor and a layout."""
    return pytest.mark.parametrize("seed", range(count * ROUNDS))


def target_for(cpu):
    """None if this machine cannot run it."""
    if cpu.startswith("neon"):
        return target.described("aarch64-unknown-linux-gnu", "generic", f"+{cpu.replace('+', ',+')}")
    if cpu == "avxvnni":
        wanted = target.described(binding.get_process_triple(), "alderlake", "+avx2,+fma,+avxvnni")
        has = binding.get_host_cpu_features()
        if has.get("avx512vnni"):  # the same instruction, in another encoding
            return wanted._replace(cpu="cascadelake", features="")
        return wanted if has.get("avxvnni") else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BRIDGE_CPU", "" if cpu == "host" else cpu)
        try:
            return target.host()
        except BridgeError:
            return None


class _Fenced:
    """Regions that each end, or each start, at a page that cannot be touched."""

    def __init__(self, after):
        self.after, self.size, self.pages = after, mmap.PAGESIZE, []

    def place(self, size):
        start, room = self.size, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.pages.append((start, room))
        self.size += room + mmap.PAGESIZE
        return start + room - size if self.after else start

    def block(self):
        block, protect = (
            torch.frombuffer(mmap.mmap(-1, self.size), dtype=torch.uint8),
            ctypes.CDLL(None).mprotect,
        )
        block.fill_(_POISON)
        for start, room in (*self.pages, (0, 0)):
            guard = ctypes.c_void_p(block.data_ptr() + start + room)
            assert protect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        return block


def _fenced_tensor(after, shape, dtype):
    fence, size = _Fenced(after), int(np.prod(shape)) * dtype.itemsize
    offset = fence.place(size)
    return fence.block()[offset : offset + size].view(dtype).view(shape)


def _guard_buffers(patch, after):
    """Each buffer of the arena, and each constant."""

    def arena_layout(lifetimes):
        offsets, size = {}, mmap.PAGESIZE
        for buffer in lifetimes:
            room = (buffer.size + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
            offsets[buffer] = size + (room - buffer.size) * after
            size += room + mmap.PAGESIZE
        return offsets, size

    def fit(self, sizes, fit=function.Workspace.fit):
        fence = _Fenced(after)
        for buffer, offset in self._plan.listing.offsets.items():
            assert fence.place(sizes.of(buffer.size)) == sizes.of(offset)
        self._room, self.sizes = -1, None
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(memory, "aligned_bytes", lambda _: fence.block())
            fit(self, sizes)

    class Constants:
        def __init__(self):
            self.fence, self.placed = _Fenced(after), {}

        def offset_of(self, data):
            self.placed[offset := self.fence.place(data.nbytes)] = data
            return offset

        def block(self):
            block = self.fence.block()
            for offset, data in self.placed.items():
                block.numpy()[offset : offset + data.nbytes] = data.view(np.uint8)
            return block

    patch.setattr(memory, "arena_layout", arena_layout)
    patch.setattr(function.Workspace, "fit", fit)
    patch.setattr(memory, "Constants", Constants)


def _guard_arguments(patch, after, calls):
    call = function.NativeFunction.__call__

    def guarded(self, params):
        copies = [_fenced_tensor(after, x.shape, x.dtype).copy_(x) for x in params]
        results = call(self, copies)
        for x, copy in zip(params, copies, strict=True):
            x.copy_(copy)  # state changes in place
        calls.append(SimpleNamespace(plan=self.plan, failed=results is None))
        return results

    allocator = SimpleNamespace(
        _empty_strided_cpu=lambda shape, _, dtype: _fenced_tensor(after, shape, dtype)
    )
    patch.setattr(function, "guards", allocator)
    patch.setattr(function.NativeFunction, "__call__", guarded)
    patch.setattr(shortcuts, "shortcut", lambda *_: lambda args: None)
    patch.setattr(families, "RARE_CALLS", 0)


@contextmanager
def running_on(cpu, layout):
    """Gives the list of native calls that are made inside. Memory starts out poisoned."""
    if sys.platform == "win32" or (chosen := target_for(cpu)) is None:
        pytest.skip(f"this machine cannot run {cpu} beside guard pages")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, "host", lambda: chosen)
        if cpu.startswith("neon"):
            from tests.native import emulator

            patch.setattr(machine, "load", emulator.load)
            patch.setattr(machine, "entry_point", lambda: emulator.enter)
        if layout == "packed":
            aligned_bytes = memory.aligned_bytes
            patch.setattr(memory, "aligned_bytes", lambda size: aligned_bytes(size).fill_(_POISON))
        else:
            _guard_buffers(patch, layout == "guard after")
        _guard_arguments(patch, layout != "guard before", calls := [])
        yield calls


def machine_for(seed):
    """The seed's processor, or else this one."""
    cpu = CPUS[seed % len(CPUS)]
    return running_on(cpu if target_for(cpu) else "host", LAYOUTS[seed % len(LAYOUTS)])
