"""Replaces the calls that `nn.LSTM` and `nn.GRU` make."""

from typing import Any

import torch
from torch import Tensor, fx

from bridge._runtime.layer_stacks import LAYERS, stack


def replace_layers(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        # The form for packed sequences has batch sizes second, and a flag where this one has a count.
        if node.target in LAYERS and not node.kwargs and isinstance(node.args[3], bool):
            node.target = _layers


def _layers(x: Tensor, state: Any, *rest: Any) -> tuple[Tensor, ...]:
    return stack(LAYERS[torch.gru if isinstance(state, Tensor) else torch.lstm], x, state, *rest)
