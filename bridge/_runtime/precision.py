"""Where half precision or torch's own call is not precise enough, or torch lacks half precision."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Half precision becomes float32."""
    return x if x.dtype == torch.float64 else x.float()


def log_softmax(x: Tensor, dim: int) -> Tensor:
    """torch rounds the log of a probability near 1 to 0. Summing the other classes keeps its digits."""
    y = torch.log_softmax(widen(x), dim)
    likely = y > -0.5  # at most one class
    others = torch.where(likely, 0.0, torch.exp(y)).sum(dim, keepdim=True)
    return torch.where(likely, torch.log1p(-others.clamp(max=0.5)), y).type_as(x)


def gelu(x: Tensor) -> Tensor:
    """In float32, torch's own is 0.2% off at -4."""
    if x.dtype != torch.float32:
        return torch.nn.functional.gelu(x)
    return x * (torch.erf(x * 0.5**0.5) + 1.0) * 0.5
