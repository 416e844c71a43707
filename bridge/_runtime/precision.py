"""Where half precision is not enough, or torch lacks it."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Half precision becomes float32."""
    return x if x.dtype == torch.float64 else x.float()
