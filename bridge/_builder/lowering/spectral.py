"""Fourier transforms as matrix products."""

import math
from functools import partial
from typing import Any

import torch

from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.lowering.table import DECOMPOSITIONS
from bridge._builder.operations import windows
from bridge._builder.operations.tensors import move_axis
from bridge._builder.recorder.record import F, T
from bridge._builder.vocabulary import FFTS
from bridge._errors import Unsupported

_LONGEST = 4096  # its two matrices take 128 MB


def with_length(x: Value, axis: int, n: Dim) -> Value:
    """`x`, cut or padded with zeros along an axis that counts from the front."""
    padded = windows.pad(x, [(0, n - x.shape[axis]), *[(0, 0)] * (x.ndim - axis - 1)])
    return T.reshape(padded, [*x.shape[:axis], n, *x.shape[axis + 1 :]])


def _fourier(op: Any, x: Value, n: Dim, dim: int) -> Value:
    if not isinstance(n, int):
        raise Unsupported("the length of a Fourier transform must be fixed")
    if n > _LONGEST:
        raise Unsupported(f"it would be a matrix product, which is limited to {_LONGEST} points, not {n}")
    mirrored, inverse = op is torch.fft.irfft, op in (torch.fft.ifft, torch.fft.irfft)
    inputs, outputs = (torch.arange(n // 2 + 1 if half else n) for half in (mirrored, op is torch.fft.rfft))
    angles = (outputs[:, None] * inputs % n).double() * (2 * math.pi / n * (1 if inverse else -1))
    # A mirrored bin stands for its conjugate too.
    weights = (1 + mirrored * (2 * inputs % n != 0).double()) / (n if inverse else 1)
    cos, sin = (literal(part * weights, x.dtype.to_real()) for part in (angles.cos(), angles.sin()))

    def times(matrix: Value, part: Value) -> Value:
        return F.linear(with_length(move_axis(part, dim, -1), x.ndim - 1, len(inputs)), matrix)

    real, imag = times(cos, T.real(x)), times(sin, T.real(x))
    if x.dtype.is_complex:
        real, imag = real - times(sin, T.imag(x)), imag + times(cos, T.imag(x))
    real, imag = move_axis(real, -1, dim), move_axis(imag, -1, dim)
    return real if mirrored else T.complex(real, imag)


DECOMPOSITIONS |= {op: partial(_fourier, op) for op in FFTS}
