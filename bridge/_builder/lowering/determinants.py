"""Determinants, by elimination with partial pivoting."""

import torch

from bridge._builder.graph.nodes import Value
from bridge._builder.lowering.table import decomposes
from bridge._builder.operations.tensors import full
from bridge._builder.recorder.record import T

_MOST_ROWS = 64  # each is a step of the graph


@decomposes(torch.det)
def _det(x: Value) -> Value | None:
    if not isinstance(size := x.shape[-1], int) or size > _MOST_ROWS:
        return None
    result = full(x.shape[:-2], 1.0, x.dtype)
    for rows in range(size, 1, -1):
        place = T.argmax(T.abs(x[..., 0]), -1, False)
        is_pivot = T.eq(T.arange(rows), place[..., None])[..., None]
        row, rest = (
            T.sum(T.where(is_pivot, x, 0.0), [-2], True),
            T.where(is_pivot, x[..., :1, :], x)[..., 1:, :],
        )
        pivot = row[..., :1]
        x = rest[..., 1:] - rest[..., :1] / T.where(T.eq(pivot, 0.0), 1.0, pivot) * row[..., 1:]
        result = result * T.where(T.eq(place, 0), pivot[..., 0, 0], -pivot[..., 0, 0])
    return result * x[..., 0, 0] if size else result
