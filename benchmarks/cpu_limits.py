"""Measures what one core can do: multiply-adds and bytes read per second, in the kernel's vectors."""

import ctypes
import time
from collections.abc import Callable

import numpy as np

from bridge._cpu_kernels.compiler import address_of, jit
from bridge._cpu_kernels.memory import Floats
from bridge._cpu_kernels.target import LANES
from bridge._cpu_kernels.vectors import fma, lane_sum, load

_CHAINS = 10  # enough to hide an FMA's latency on two pipes


@jit
def _multiply_add(values: Floats, count: int) -> float:
    a, b, c, d, e = load(values, 0), load(values, 1), load(values, 2), load(values, 3), load(values, 4)
    f, g, h, i, j = load(values, 5), load(values, 6), load(values, 7), load(values, 8), load(values, 9)
    x = load(values, 10)
    for _ in range(count):
        a, b, c, d, e = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e)
        f, g, h, i, j = fma(x, x, f), fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j)
    return lane_sum(a + b + c + d + e + f + g + h + i + j)


@jit
def _read(values: Floats, count: int, sweeps: int) -> float:
    """Reads blocks of 16 kB, in alternating order as the kernel does."""
    a = b = c = d = load(values, 0)
    blocks = count // 4096
    for sweep in range(sweeps):
        for turn in range(blocks):
            block = values + 4096 * (blocks - 1 - turn if sweep & 1 else turn)
            for j in range(0, 4096, 4 * LANES):
                a, b = a + load(block, j), b + load(block, j + LANES)
                c, d = c + load(block, j + 2 * LANES), d + load(block, j + 3 * LANES)
    return lane_sum(a + b + c + d)


def _probe(values: Floats, count: int, sweeps: int) -> float:
    return _read(values, count, sweeps) if sweeps else _multiply_add(values, count)


def _least_time(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(20))


def float_lstm_seconds(hidden: int, batch: int, steps: int) -> float:
    """The input product at peak arithmetic, and each step at that or at the speed of reading w_hh."""
    probe = ctypes.CFUNCTYPE(ctypes.c_float, *[ctypes.c_int64] * 3)(address_of(_probe))
    weights = 4 * hidden * hidden
    memory = np.ones(weights + (2 << 20), np.float32)
    address = -(-memory.ctypes.data // (2 << 20)) * (2 << 20)  # on huge pages, like the kernel's scratch
    count, sweeps = max(weights // 4096, 1) * 4096, 2 + (16 << 20) // weights
    reading = _least_time(lambda: probe(address, count, sweeps)) / (count * sweeps)
    multiplying = _least_time(lambda: probe(address, 100_000, 0)) / (100_000 * _CHAINS * LANES)
    return weights * steps * (batch * multiplying + max(batch * multiplying, reading))
