"""ONNX for FFTs. A complex value is written as a real one with a last axis of two."""

import torch

from bridge._builder import Dim, T, Value, vocabulary
from bridge._builder.graph.constants import literal
from bridge._builder.lowering.spectral import with_length
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast
from bridge._exporters.onnx.writer import RULES, Writer, writes

RULES[torch.complex] = lambda w, real, imag: T.stack([real, imag], -1)
RULES[torch.real] = lambda w, x: w.op("Gather", x, literal(0), axis=-1)
RULES[torch.imag] = lambda w, x: w.op("Gather", x, literal(1), axis=-1)


@writes(*vocabulary.FFTS)
def _fft(w: Writer, x: Value, n: Dim, dim: int) -> str:
    op, axis = w.node.op, dim % x.ndim
    pairs = T.stack([T.real(x), T.imag(x)], -1) if x.dtype.is_complex else x[..., None]
    pairs = with_length(pairs, axis, n // 2 + 1 if op is torch.fft.irfft else n)
    if op is torch.fft.irfft:  # the upper half of the spectrum mirrors the lower, conjugated
        bins = T.arange(n)
        signs = T.stack([bins * 0 + 1, T.where(bins * 2 > n, literal(-1), 1)], -1)
        shape = [n, *[1] * (x.ndim - axis - 1), 2]
        pairs = gather(pairs, axis, T.minimum(bins, n - bins)) * T.reshape(cast(signs, pairs.dtype), shape)
    options = {"inverse": int(op in (torch.fft.ifft, torch.fft.irfft)), "onesided": int(op is torch.fft.rfft)}
    batched = pairs[None]  # ONNX never transforms the first axis
    if w.opset >= 20:
        result = w.op("DFT", batched, None, literal(axis + 1), **options)  # type: ignore[arg-type]
    else:
        result = w.op("DFT", batched, axis=axis + 1, **options)  # type: ignore[arg-type]
    result = w.op("Squeeze", result, w.ints([0]))
    return w.op("Gather", result, literal(0), axis=-1) if op is torch.fft.irfft else result
