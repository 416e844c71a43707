"""Where each buffer goes: temporaries share one arena, and constants one block."""

import hashlib
import mmap
from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from bridge._native.extents import Int, is_fixed, largest, usual
from bridge._native.tensors import Buffer

ALIGNMENT = 64
_HUGE_PAGE = 2**21

_blocks: WeakValueDictionary[bytes, torch.Tensor] = WeakValueDictionary()


class Lifetime(NamedTuple):
    """The first and the last step of the main function that need a buffer."""

    first: int
    last: int


class Layout(NamedTuple):
    offsets: dict[Buffer, Int]
    size: Int


def arena_layout(lifetimes: Mapping[Buffer, Lifetime]) -> Layout:
    """Buffers of fixed sizes come first. The others take turns in slots, each as large as its largest."""
    offsets, size = _fixed_layout(
        {buffer: life for buffer, life in lifetimes.items() if is_fixed(buffer.size)}
    )
    slots: list[list[Buffer]] = []
    busy: list[int] = []  # a bit for each step
    for buffer in sorted((x for x in lifetimes if x not in offsets), key=lambda x: -usual(x.size)):
        steps = (2 << lifetimes[buffer].last) - (1 << lifetimes[buffer].first)
        if (slot := next((i for i, taken in enumerate(busy) if not taken & steps), len(busy))) == len(busy):
            slots, busy = [*slots, []], [*busy, 0]
        slots[slot].append(buffer)
        busy[slot] |= steps
    for buffers in slots:
        offsets |= dict.fromkeys(buffers, size)
        size += _aligned(reduce(largest, dict.fromkeys(buffer.size for buffer in buffers)))
    return Layout(offsets, size)


def _fixed_layout(lifetimes: Mapping[Buffer, Lifetime]) -> Layout:
    """No one order of placing the buffers is always the best."""

    def area(buffer: Buffer) -> Int:
        return buffer.size * (lifetimes[buffer].last - lifetimes[buffer].first + 1)

    layouts, enough = [], peak(lifetimes) * 1.05
    for rank in (lambda buffer: buffer.size, area, lambda buffer: lifetimes[buffer].last):
        layouts.append(_lowest_gaps(sorted(lifetimes, key=rank, reverse=True), lifetimes))
        if usual(layouts[-1].size) <= enough:
            break
    return min(layouts, key=lambda layout: layout.size)


def _lowest_gaps(buffers: list[Buffer], lifetimes: Mapping[Buffer, Lifetime]) -> Layout:
    firsts, lasts = np.array([lifetimes[buffer] for buffer in buffers], np.int64).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(buffers)), np.int64)
    for i, buffer in enumerate(buffers):
        beside = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]))
        beside = beside[np.argsort(starts[beside])]
        free_from = np.concatenate([[0], np.maximum.accumulate(ends[beside])])
        fits = np.append(starts[beside] - free_from[:-1] >= buffer.size, True)
        starts[i] = free_from[fits.argmax()]
        ends[i] = starts[i] + _aligned(buffer.size)
    return Layout(dict(zip(buffers, starts.tolist(), strict=True)), int(ends.max(initial=0)))


def peak(lifetimes: Mapping[Buffer, Lifetime]) -> int:
    """The most bytes that are live at once at the usual sizes, which no arena could be smaller than."""
    changes = [(first, _aligned(usual(buffer.size))) for buffer, (first, _) in lifetimes.items()]
    changes += [(last + 1, -_aligned(usual(buffer.size))) for buffer, (_, last) in lifetimes.items()]
    return max(accumulate(size for _, size in sorted(changes)), default=0)


class Constants:
    """Equal constants are stored once, and functions with the same ones share their block."""

    def __init__(self) -> None:
        self.size = 0
        self._placed: dict[bytes, tuple[int, np.ndarray]] = {}

    def offset_of(self, data: np.ndarray) -> int:
        if (digest := hashlib.sha256(data.data).digest()) not in self._placed:
            self._placed[digest] = self.size, data
            self.size += _aligned(data.nbytes)
        return self._placed[digest][0]

    def block(self) -> torch.Tensor:
        if (block := _blocks.get(key := b"".join(self._placed))) is None:
            block = _blocks[key] = aligned_bytes(self.size)
            for offset, data in self._placed.values():
                block.numpy()[offset : offset + data.nbytes] = data.view(np.uint8)
        return block


def aligned_bytes(size: int) -> torch.Tensor:
    """torch aligns to `ALIGNMENT`. In a huge page, weights of about the cache's size do not collide in it."""
    if size < _HUGE_PAGE // 4 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    pages = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = torch.frombuffer(pages, dtype=torch.uint8)
    return block[-block.data_ptr() % _HUGE_PAGE :][:size]


def _aligned(size: Any) -> Any:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
