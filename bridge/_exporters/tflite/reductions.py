"""TFLite for the calls that work along axes, Fourier transforms among them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._builder import Dim, F, T, Value, vocabulary
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import product
from bridge._builder.operations import control, windows
from bridge._builder.operations.tensors import cast, full, move_axis
from bridge._errors import Unsupported
from bridge._exporters.tflite.elementwise import widened
from bridge._exporters.tflite.writer import RULES, Writer, spelled, writes

_LONGEST_DFT = 4096  # its two matrices take 128 MB


def _reduction(type: str) -> Callable[..., Value]:
    def rule(w: Writer, x: Value, dim: Any, keepdim: bool) -> Value:
        axes = sorted(axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim))
        return w.op(type, x, w.ints(axes), keepDims=keepdim)

    return widened(rule)


_REDUCTIONS = {torch.sum: "SUM", torch.mean: "MEAN", torch.prod: "REDUCE_PROD"}
_REDUCTIONS |= {torch.amax: "REDUCE_MAX", torch.amin: "REDUCE_MIN"}
RULES |= {op: _reduction(type) for op, type in _REDUCTIONS.items()}
RULES[torch.cumsum] = lambda w, x, dim: w.op("CUMSUM", x, w.scalar(dim % x.ndim))


@writes(torch.logsumexp)
@spelled
def _logsumexp(x: Value, dim: Sequence[int], keepdim: bool) -> Value:
    peak = T.amax(x, dim, True)
    peak = T.where(T.isinf(peak), 0.0, peak)
    y = T.log(T.sum(T.exp(x - peak), dim, keepdim))
    return y + T.reshape(peak, y.shape)


@writes(torch.argmax, torch.argmin)
@widened
def _arg_extreme(w: Writer, x: Value, dim: int, keepdim: bool) -> Value:
    highest, dim = w.node.op is torch.argmax, dim % x.ndim
    if x.dtype == torch.int64:
        return T.argmax(T.eq(x, (T.amax if highest else T.amin)(x, [dim], True)), dim, keepdim)
    like = Type(torch.int64, [*x.shape[:dim], *x.shape[dim + 1 :]])
    y = w.op("ARG_MAX" if highest else "ARG_MIN", x, w.scalar(dim), like=like, outputType=4)
    return T.unsqueeze(y, dim) if keepdim else y


@writes(torch.softmax, torch.log_softmax)
def _softmax(w: Writer, x: Value, dim: int) -> Value:
    x = move_axis(x, dim, -1)
    y = w.op("SOFTMAX", x, like=x, beta=1.0) if w.node.op is torch.softmax else w.op("LOG_SOFTMAX", x, like=x)
    return move_axis(y, -1, dim)


@writes(torch.cumprod)
@spelled
def _cumprod(x: Value, dim: int) -> Value:
    rows = move_axis(x, dim, 0)
    _, products = control.scan(
        lambda so_far, row: [so_far * row] * 2, [full(rows.shape[1:], 1, x.dtype)], [rows]
    )
    return move_axis(products, 0, dim)


@writes(torch.sort)
def _sort(w: Writer, x: Value, dim: int, descending: bool, stable: bool) -> tuple[Value, Value]:
    def ordered(keys: Value) -> Value:
        return keys if descending else -keys if keys.dtype.is_floating_point else T.bitwise_not(keys)

    keys = ordered(move_axis(cast(x, torch.int32) if x.dtype.itemsize < 4 else x, dim, -1))
    results = [w.declare(Type(dtype, keys.dims)) for dtype in (keys.dtype, torch.int32)]
    values, order = (
        w.value(t, keys.dims) for t in w.ops("TOPK_V2", [keys, w.scalar(keys.shape[-1])], results)
    )
    return move_axis(cast(ordered(values), x.dtype), -1, dim), move_axis(cast(order, torch.int64), -1, dim)


RULES[torch.complex] = lambda w, real, imag: (real, imag)
RULES[torch.real] = lambda w, z: w.tensor(z)[0]
RULES[torch.imag] = lambda w, z: w.tensor(z)[1]


@writes(*vocabulary.FFTS)
def _fourier(w: Writer, x: Value, n: Dim, dim: int) -> Any:
    if not isinstance(n, int):
        raise Unsupported("the length of a Fourier transform must be fixed")
    op, inverse = w.node.op, w.node.op in (torch.fft.ifft, torch.fft.irfft)
    taken = n // 2 + 1 if op is torch.fft.irfft else n
    parts = [w.value(part, x.dims) for part in w.tensor(x)] if x.dtype.is_complex else [x]
    parts = [move_axis(part, dim, -1) for part in parts]
    parts = [T.reshape(windows.pad(p, [(0, taken - p.shape[-1])]), [*p.shape[:-1], taken]) for p in parts]
    if op is torch.fft.rfft and n > 1 and n.bit_count() == 1:
        results = _rfft2d(w, parts[0], n)
    else:
        cos, sin = _dft(n, n // 2 + 1 if op is torch.fft.rfft else n, taken, inverse, op is torch.fft.irfft)
        results = [F.linear(parts[0], cos), F.linear(parts[0], sin)]
        if len(parts) == 2:
            results = [results[0] - F.linear(parts[1], sin), results[1] + F.linear(parts[1], cos)]
    real, imag = (move_axis(part, -1, dim) for part in results)
    return real if op is torch.fft.irfft else (real, imag)


def _rfft2d(w: Writer, x: Value, n: int) -> list[Value]:
    rows, bins = product(x.shape[:-1]), n // 2 + 1
    spectrum = w.op(
        "RFFT2D", T.reshape(x, [rows, 1, n]), w.ints([1, n]), like=Type(torch.complex64, [rows, 1, bins])
    )
    parts = (w.op(part, spectrum, like=Type(x.dtype, spectrum.dims)) for part in ("REAL", "IMAG"))
    return [T.reshape(part, [*x.shape[:-1], bins]) for part in parts]


def _dft(n: int, outputs: int, inputs: int, inverse: bool, mirrored: bool) -> tuple[Value, Value]:
    """The real and imaginary parts of the transform's matrix. A mirrored bin stands for its conjugate too."""
    if n > _LONGEST_DFT:
        raise Unsupported(f"it would be a matrix product, which is limited to {_LONGEST_DFT} points, not {n}")
    bins = torch.arange(inputs)
    angles = (torch.arange(outputs)[:, None] * bins % n).double() * (2 * math.pi / n * (1 if inverse else -1))
    weights = (1 + mirrored * (2 * bins % n != 0).double()) / (n if inverse else 1)
    return literal((angles.cos() * weights).float()), literal((angles.sin() * weights).float())
