"""The arithmetic of int8 weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._runtime.integer import dynamic_quantize
from bridge._runtime.quantization import dequantize, kept_whole


def quantize_rows(x: Tensor, dims: Sequence[int] = (-1,)) -> tuple[Tensor, Tensor]:
    """Whole numbers within ±127, still as floats, and the scale that restores each row.

    Ties round away from zero, as in TFLite's hybrid kernels.
    """
    peak = x.abs().amax(list(dims), keepdim=True)
    scaled = x * torch.where((127 / peak).isfinite(), 127 / peak, 0.0)
    return torch.sign(scaled) * torch.floor(scaled.abs() + 0.5), peak / 127


@kept_whole
def round_rows(x: Tensor, dims: Sequence[int] = (-1,)) -> Tensor:
    """`x` as an int8 dot product sees it. Gradients pass straight through."""
    values, scale = quantize_rows(x.detach(), dims)
    return values * scale + (x - x.detach())


def round_rows_asymmetric(x: Tensor, dims: Sequence[int] = (-1,)) -> Tensor:
    """As `round_rows`, with 256 levels that span each row's own range and include zero."""
    fixed = x.detach()
    low, high = fixed.amin(list(dims), True).clamp(max=0), fixed.amax(list(dims), True).clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1.0)
    zero = torch.floor(0.5 - low / scale)
    levels = torch.floor(fixed / scale + zero + 0.5).clamp(0, 255)
    return (levels - zero) * scale + (x - fixed)


def round_whole(x: Tensor, dims: Sequence[int] = ()) -> Tensor:
    """One set of 256 levels for all of `x`, whatever `dims`, as in onnxruntime's dynamic quantisation."""
    values, scale, zero = dynamic_quantize(x)
    return dequantize(values, scale, zero) + (x - x.detach())


# What each `compute` of a recurrent op does to a row that meets an int8 weight.
ROUNDINGS = {"int8": round_rows, "int8_asymmetric": round_rows_asymmetric, "uint8": round_whole}


@torch.library.custom_op("bridge::int8_linear", mutates_args=())
def _linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer with int8 `weight`, one `scale` per row or in all, and inputs rounded to int8."""
    if x.device.type != "cpu" or x.dtype != torch.float32:
        return F.linear(round_rows(x), dequantize(weight, scale[:, None]), bias)
    values, row_scale = quantize_rows(x)
    sums = torch._int_mm(values.to(torch.int8).reshape(-1, x.shape[-1]).contiguous(), weight.T)
    y = sums.reshape(*x.shape[:-1], len(weight)) * (row_scale * scale)
    return (y if bias is None else y + bias).contiguous()


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, scale = ctx.saved_tensors
    bias = grad.reshape(-1, grad.shape[-1]).sum(0) if any(ctx.needs_input_grad[3:]) else None
    return (grad @ dequantize(weight, scale[:, None]), None, None, bias)[: len(ctx.needs_input_grad)]


_linear.register_fake(lambda x, weight, scale, bias=None: x.new_empty(*x.shape[:-1], weight.shape[0]))
_linear.register_autograd(
    _linear_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1:3])
)
linear = torch.ops.bridge.int8_linear.default
