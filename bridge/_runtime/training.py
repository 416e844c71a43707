"""Layers that act differently after `module.train()`. The graph passes each its module's `training`."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._errors import BridgeError


def refuse(message: str, *, training: bool = False) -> None:
    """Stands for what the source does in training and the module cannot."""
    if training:
        raise BridgeError(message)


def dropout(x: Tensor, rate: float, shared_axes: Sequence[int] = (), *, training: bool = False) -> Tensor:
    """One draw serves all of each shared axis."""
    if not training:
        return x
    shape = [1 if axis in shared_axes else size for axis, size in enumerate(x.shape)]
    return x * F.dropout(x.new_ones(shape), rate) if shared_axes else F.dropout(x, rate)


def dropout_mask(x: Tensor, shape: Sequence[int], rate: float, *, training: bool = False) -> Tensor | None:
    """A recurrent op's `x_noise` or `h_noise`, in the dtype of `x`."""
    return F.dropout(x.new_ones(shape), rate) if training else None


def batch_norm(
    x: Tensor,
    mean: Tensor,
    var: Tensor,
    weight: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    *,
    eps: float,
    momentum: float,
    unbiased: bool = False,
    training: bool = False,
) -> Tensor:
    """Channels are axis 1. `momentum` is the share of the old statistics that an update keeps.

    Only elements where `mask`, which has size 1 on axis 1, is true count towards the statistics.
    """
    if not training:
        # For rank 3, torch.compile predicts the wrong strides from any other layout.
        return F.batch_norm(x.contiguous() if x.ndim == 3 else x, mean, var, weight, bias, eps=eps)
    axes, shape = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    counts = torch.ones_like(wide[:, :1], dtype=torch.bool) if mask is None else mask.expand_as(wide[:, :1])
    count = counts.sum().clamp(min=1)
    batch_mean = torch.where(counts, wide, 0).sum(axes) / count
    centred = wide - batch_mean.reshape(shape)
    batch_var = torch.where(counts, centred, 0).square().sum(axes) / count
    running_var = batch_var * count / (count - 1).clamp(min=1) if unbiased else batch_var
    for running, new in ((mean, batch_mean), (var, running_var)):
        running.copy_(running * momentum + new.detach() * (1 - momentum))
    scale = weight * torch.rsqrt(batch_var + eps)
    return (centred * scale.reshape(shape) + bias.reshape(shape)).to(x.dtype)
