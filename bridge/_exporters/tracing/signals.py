"""Spellings for torch's signal functions, at any length."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """torch writes a ScatterND that ONNX forbids, and pads the result only if the example's is too short."""
    hop, width, norm = hop_length or n_fft // 4, win_length or n_fft, "ortho" if normalized else None
    bins = input.transpose(-1, -2)
    if return_complex:
        parts = torch.view_as_real(torch.fft.ifft(bins, norm=norm)).movedim(-1, 0)
    else:
        half = n_fft // 2 + 1
        parts = torch.fft.irfft(bins if bins.shape[-1] == half else bins[..., :half], n_fft, norm=norm)
    left = (n_fft - width) // 2
    window = functional.pad(parts.new_ones(width) if window is None else window, (left, n_fft - width - left))
    count, margin = input.shape[-1], n_fft // 2 if center else 0
    signal = _overlapped(parts * window, hop)
    envelope = _overlapped(window.square().expand(count, n_fft), hop)
    end = n_fft + hop * (count - 1)
    y = signal.narrow(-1, margin, end - margin) / envelope.narrow(-1, margin, end - margin)
    if length is None:
        y = y.narrow(-1, 0, end - 2 * margin)
    else:
        y = functional.pad(y, (0, length)).narrow(-1, 0, length)
    return torch.complex(*y.unbind()) if return_complex else y


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of [..., count, width], with each frame `hop` samples after the last."""
    count = math.ceil(frames.shape[-1] / hop)
    pieces = functional.pad(frames, (0, count * hop - frames.shape[-1])).unflatten(-1, (count, hop))
    first, *rest = (functional.pad(pieces[..., i, :], (0, 0, i, count - 1 - i)) for i in range(count))
    return sum(rest, first).flatten(-2)


def _mean(input: Tensor, *args: Any, **options: Any) -> Tensor | None:
    """Of complex numbers, torch fixes their count at the example's."""
    if not input.is_complex():
        return None
    return torch.complex(input.real.mean(*args, **options), input.imag.mean(*args, **options))


SPELLINGS: dict[Any, Callable[..., Tensor | None]] = {torch.istft: _istft, Tensor.istft: _istft}
SPELLINGS |= {torch.mean: _mean, Tensor.mean: _mean}
