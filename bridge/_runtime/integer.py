"""Exact products of 8-bit integers with zero points, as ONNX's quantised ops define them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 values, and the scale and zero point that make them span `x` and zero."""
    wide = x.detach().float()
    low, high = F.pad(wide.flatten(), (0, 1)).aminmax(dim=0)
    scale = torch.where(high > low, (high - low) / 255, 1.0)
    zero = (-low / scale).clamp(0, 255).round()
    values = ((wide / scale).round() + zero).clamp(0, 255)
    return values.to(torch.uint8), scale.to(x.dtype), zero.to(torch.uint8)


def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32. A zero point is one in all, per row of a or per column of b."""
    if a.device.type != "cpu" or a.ndim < 2 or b.ndim != 2 or torch.compiler.is_compiling():
        return (_centred(a, a_zero) @ _centred(b, b_zero)).to(torch.int32)
    a, b, a_zero, b_zero = map(_signed, (a, b, a_zero, b_zero))
    # A last row of ones sums the columns of b in the same pass.
    products = torch._int_mm(F.pad(a.flatten(0, -2), (0, 0, 0, 1), value=1).contiguous(), b.contiguous())
    row_sums = a.sum(-1, keepdim=True, dtype=torch.int32) - a_zero.int() * a.shape[-1]
    sums = products[:-1].view(*a.shape[:-1], b.shape[1])
    return sums.sub_(a_zero * products[-1]).addcmul_(row_sums, b_zero.int(), value=-1)


def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor,
    weight_zero: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """The int32 convolution of `x - x_zero` with `weight - weight_zero`, whose zero may be per output."""
    conv = (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3]
    centred = _centred(weight, weight_zero.reshape(-1, *[1] * (weight.ndim - 1)))
    return conv(_centred(x, x_zero), centred, None, stride, padding, dilation, groups).round().to(torch.int32)


def _centred(x: Tensor, zero: Tensor) -> Tensor:
    """float64 holds every sum that int32 does, and unlike int32 it has products on every device."""
    return x.double() - zero.double()


def _signed(x: Tensor) -> Tensor:
    return (x ^ 128).view(torch.int8) if x.dtype == torch.uint8 else x
