"""What is left of a call once its gradient does not matter."""

import torch
import torch.nn.functional

from bridge._builder.lowering.table import DECOMPOSITIONS
from bridge._builder.recorder.record import F, T
from bridge._runtime import gradients

DECOMPOSITIONS |= dict.fromkeys((torch.detach, gradients.with_slope, gradients.refuse), lambda y, *_: y)
DECOMPOSITIONS |= {
    torch.clamp_min: T.maximum,
    torch.clamp_max: T.minimum,
    torch.nn.functional.relu6: lambda x: T.clamp(x, 0, 6),
    gradients.elu: F.elu,
    gradients.sqrt: T.sqrt,
    gradients.rsqrt: T.rsqrt,
    gradients.reciprocal: T.reciprocal,
}
