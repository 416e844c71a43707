"""The time loop of TFLite's 8x8_16 LSTM, without peepholes, layer norm or a projection."""

import ctypes
from typing import Annotated, Any, TypeAlias

import numpy as np
from numba import types

from bridge._cpu_kernels.compiler import address_of, inline
from bridge._cpu_kernels.memory import Bytes, Ints

_Shorts: TypeAlias = Annotated[Any, types.CPointer(types.int16)]
_Words: TypeAlias = Annotated[Any, types.CPointer(types.int32)]


def run(*arrays: np.ndarray) -> None:
    """Those of `_steps`, each contiguous."""
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(address_of(_steps))
    function(*(x.ctypes.data for x in arrays))


@inline
def _within(x: int, low: int, high: int) -> int:
    return min(max(x, low), high)


@inline
def _rescaled(x: int, numbers: Ints) -> int:
    product = x * numbers[0]
    return (product + numbers[2 if product < 0 else 1]) >> numbers[3]


@inline
def _halved(x: int, times: int) -> int:
    return (x + (x >> 63) + (1 << times - 1)) >> times


@inline
def _dot(row: Bytes, xs: _Shorts, start: int, count: int) -> int:
    total = np.int32(0)
    for k in range(count):
        total = np.int32(total + row[k] * xs[start + k])
    return int(total)


def _steps(
    xs: _Shorts,
    hs: _Shorts,
    cs: _Shorts,
    w_ih: Bytes,
    w_hh: Bytes,
    bias: _Words,
    gates: _Words,
    rescalings: Ints,
    sigmoid: _Words,
    tanh: _Words,
    cell_tanh: _Words,
    numbers: Ints,
) -> None:
    """Fills `hs` and `cs` after their first step. `xs` and `hs` are less their zero points.

    `rescalings` are those of each gate's sums of x, then of h, and last of the result. `gates` is scratch.
    """
    steps, rows, width, size, count = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    shift, clip, h_zero, result_zero = numbers[5], numbers[6], numbers[7], numbers[8]
    for row in range(steps * rows):
        for gate in range(count):
            table = tanh if gate == count - 2 else sigmoid
            for j in range(gate * size, (gate + 1) * size):
                z = _rescaled(_dot(w_ih + j * width, xs, row * width, width) + bias[j], rescalings + 4 * gate)
                more = _rescaled(_dot(w_hh + j * size, hs, row * size, size), rescalings + 4 * (count + gate))
                gates[j] = table[_within(_within(z, -32768, 32767) + more, -32768, 32767) & 65535]
        for j in range(size):
            at, old, new = (count - 3) * size + j, row * size + j, (row + rows) * size + j
            f, g, o = gates[at], gates[at + size], gates[at + 2 * size]
            c = _halved(f * cs[old], 15) + _halved((gates[j] if count == 4 else 32767 - f) * g, shift)
            cs[new] = c = _within(c, -clip, min(clip, 32767))
            h = _rescaled(o * cell_tanh[c & 65535], rescalings + 8 * count) + result_zero
            hs[new] = _within(h, -128, 127) - h_zero
