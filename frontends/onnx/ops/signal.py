"""Fourier transforms and mel weights. The window ops are expanded from their definitions."""

import math

import torch

from bridge._builder import FFT, Dim, T, Value
from bridge._builder.graph.sizes import axis_of, largest
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.movement import unlearned
from bridge.frontends.onnx.ops.table import in_float32, op
from bridge.frontends.registry import SizeArg


@op
@in_float32
def DFT(
    x: Value,
    length: SizeArg | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    _opset: int,
) -> Value:
    axis = axis_of(axis if axis is not None else 1 if _opset < 20 else -2, x.ndim)
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise Unsupported(f"its last axis must hold real or complex numbers, and be known to; it has {x}")
    signal = x[..., 0] if x.shape[-1] == 1 else T.complex(x[..., 0], x[..., 1])
    n: Dim = (
        length if length is not None else 2 * x.shape[axis] - 2 if inverse and onesided else x.shape[axis]
    )
    if inverse and onesided:
        return FFT.irfft(cast(signal, x.dtype.to_complex()), n, axis)[..., None]
    if onesided and signal.dtype.is_complex:
        raise Invalid("a one-sided transform needs a real signal")
    y = (FFT.ifft if inverse else FFT.rfft if onesided else FFT.fft)(signal, n, axis)
    return T.stack([T.real(y), T.imag(y)], -1)


@op
@in_float32
def STFT(
    x: Value, step: SizeArg, window: Value | None = None, length: SizeArg | None = None, *, onesided: int = 1
) -> Value:
    x = x[..., None] if x.ndim == 2 else x  # as PyTorch's exporter writes it
    n = length if length is not None else x.shape[1] if window is None else window.shape[0]
    frames = gather(x, 1, T.arange(largest((x.shape[1] - n) // step + 1, 0))[:, None] * step + T.arange(n))
    frames = frames if window is None else frames * unlearned(window)[:, None]
    return DFT(frames, n, onesided=onesided and x.shape[-1] == 1, _opset=20)


@op
def MelWeightMatrix(
    mel_bins: int,
    dft_length: int,
    sample_rate: int,
    lower_hertz: float,
    upper_hertz: float,
    *,
    output_datatype: int = 1,
) -> Value:
    if min(mel_bins, dft_length, sample_rate) < 1 or not 0 <= lower_hertz <= upper_hertz:
        raise Invalid("its sizes must be positive, and its edges in order")
    low, high = math.log1p(lower_hertz / 700), math.log1p(upper_hertz / 700)
    mels = cast(T.arange(mel_bins + 2), torch.float64) * ((high - low) / (mel_bins + 2)) + low
    edges = T.floor(T.expm1(mels) * 700.0 * (dft_length + 1) / sample_rate)
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = cast(T.arange(dft_length // 2 + 1), torch.float64)[:, None]
    slope = T.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return cast(T.where(T.eq(bins, peak), 1.0, T.relu(slope)), protos.dtype(output_datatype))
