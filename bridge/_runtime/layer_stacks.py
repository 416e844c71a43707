"""`torch.lstm` and `torch.gru`, the calls that torch's layers make, on bridge's ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._runtime import recurrent_ops

# From the input, both directions' tensors for each kind of weight, the state and the lengths.
Layer = Callable[[Tensor, list[Any], list[Tensor], Tensor | None], Sequence[Tensor]]


def stack(
    layer: Layer,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_bias: bool,
    count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """After `layer` come the arguments of `torch.lstm`."""
    states, directions = [state] if isinstance(state, Tensor) else state, 1 + bidirectional
    each = len(weights) // (count * directions)
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for depth in range(count):
        x = F.dropout(x, dropout) if depth and training and dropout else x
        rows = slice(depth * directions, (depth + 1) * directions)
        kinds: list[Any] = [list(weights[i::each][rows]) for i in range(each)]
        kinds[2:2] = [] if has_bias else [None, None]
        x, *last = layer(x, kinds, [s[rows] for s in states], lengths)
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _lstm(x: Tensor, weights: list[Any], state: list[Tensor], lengths: Tensor | None) -> Sequence[Tensor]:
    w_ih, w_hh, bias_ih, bias_hh, *w_proj = weights
    bias = bias_ih and list(map(torch.add, bias_ih, bias_hh))
    return recurrent_ops.lstm(x, w_ih, w_hh, bias, *state, lengths, w_proj=w_proj[0] if w_proj else None)


def _gru(x: Tensor, weights: list[Any], state: list[Tensor], lengths: Tensor | None) -> Sequence[Tensor]:
    return recurrent_ops.gru(x, *weights, *state, lengths)


LAYERS: dict[Any, Layer] = {torch.lstm: _lstm, torch.gru: _gru}
