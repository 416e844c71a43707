"""Replaces the calls that `nn.LSTM` and `nn.GRU` make."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from bridge._runtime import recurrent_ops


def replace_layers(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        # The form for packed sequences has batch sizes second, and a flag where this one has a count.
        if node.target in (torch.lstm, torch.gru) and not node.kwargs and isinstance(node.args[3], bool):
            node.target = _layers


def _layers(
    x: Tensor,
    state: Any,
    weights: Sequence[Tensor],
    has_bias: bool,
    count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    is_gru, directions = isinstance(state, Tensor), 1 + bidirectional
    each = len(weights) // (count * directions)
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer in range(count):
        x = F.dropout(x, dropout) if layer and training and dropout else x
        rows = slice(layer * directions, (layer + 1) * directions)
        w_ih, w_hh, *rest = (list(weights[i::each][rows]) for i in range(each))
        biases = rest[:2] if has_bias else [None, None]
        if is_gru:
            x, *last = recurrent_ops.gru(x, w_ih, w_hh, *biases, state[rows])
        else:
            bias = list(map(torch.add, *rest[:2])) if has_bias else None
            w_proj = rest[-1] if len(rest) % 2 else None
            x, *last = recurrent_ops.lstm(x, w_ih, w_hh, bias, state[0][rows], state[1][rows], w_proj=w_proj)
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*finals, strict=True))
