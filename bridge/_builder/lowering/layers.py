"""Products, normalisations and other layers in simpler calls."""

import torch
from torch.nn import functional

from bridge._builder.graph.nodes import Value
from bridge._builder.lowering.table import decomposes
from bridge._builder.operations.tensors import as_value, cast
from bridge._builder.recorder.record import T


@decomposes(functional.scaled_dot_product_attention)
def _attention(
    q: Value, k: Value, v: Value, bias: Value | None, is_causal: bool, scale: float | None
) -> Value:
    factor = T.rsqrt(as_value(q.shape[3], q.dtype)) if scale is None else scale
    scores = (q * factor) @ T.permute(k, [0, 1, 3, 2])
    if is_causal:
        scores = T.where(T.arange(k.shape[2]) <= T.arange(q.shape[2])[:, None], scores, -torch.inf)
    if bias is None:
        return T.softmax(scores, -1) @ v
    attends = T.amax(cast(bias > -torch.inf, torch.int32), [-1], True) > 0
    return T.where(attends, T.softmax(scores + bias, -1), 0.0) @ v
