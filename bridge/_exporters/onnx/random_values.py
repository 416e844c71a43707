"""ONNX for random tensors. Their distribution is kept, not their stream."""

import torch

from bridge._exporters.onnx.writer import RULES

RULES[torch.rand_like] = lambda w, x: w.op("RandomUniformLike", x)
RULES[torch.randn_like] = lambda w, x: w.op("RandomNormalLike", x)
