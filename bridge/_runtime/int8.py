"""The arithmetic of int8 weights."""

import torch
from torch import Tensor


def dequantize(weight: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    values = weight.to(scale.dtype)
    return (values if zero is None else values - zero.to(scale.dtype)) * scale


def quantize_rows(x: Tensor, dims: int | list[int] = -1) -> tuple[Tensor, Tensor]:
    """Whole numbers within ±127, still as floats, and the scale that restores each row.

    Ties round away from zero, as in TFLite's hybrid kernels.
    """
    peak = x.abs().amax(dims, keepdim=True)
    scaled = x * torch.where(peak > 0, 127 / peak, 0.0)
    return torch.sign(scaled) * torch.floor(scaled.abs() + 0.5), peak / 127


def round_rows(x: Tensor) -> Tensor:
    """`x` as an int8 dot product sees it. Gradients pass straight through."""
    values, scale = quantize_rows(x.detach())
    return values * scale + (x - x.detach())
