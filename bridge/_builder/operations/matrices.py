"""Gauss-Jordan elimination, in calls that every back end has."""

import torch

from bridge._builder.graph.nodes import Value
from bridge._builder.graph.sizes import product
from bridge._builder.operations import control
from bridge._builder.operations.tensors import cast
from bridge._builder.recorder.record import T


def eliminate(a: Value, b: Value) -> tuple[Value, Value]:
    """x such that `a @ x` is `b`, and for each matrix the pivots, signed so that they multiply to its
    determinant. If one of those is zero, x means nothing."""
    batch, size = a.shape[:-2], a.shape[-1]
    shape, numbers = [product(batch), size, size + b.shape[-1]], T.arange(size)

    def clear(rows: Value, k: Value) -> list[Value]:
        def column(x: Value) -> Value:
            return T.gather(x, 2, T.broadcast_to(k, [*x.shape[:2], 1]))

        is_own = T.eq(numbers, k)[:, None]
        best = T.argmax(T.where(numbers[:, None] < k, -1.0, T.abs(column(rows))), 1, True)
        row = T.gather(rows, 1, T.broadcast_to(best, [shape[0], 1, shape[2]]))
        own = T.gather(rows, 1, T.broadcast_to(k, row.shape))
        rows, pivot = T.where(T.eq(numbers[:, None], best), own, rows), column(row)
        row = row / T.where(T.eq(pivot, 0.0), 1.0, pivot)
        rows = T.where(is_own, row, rows - column(rows) * row)
        return [T.reshape(rows, shape), T.reshape(T.where(T.eq(best, k), pivot, -pivot), shape[:1])]

    wide = a.dtype if a.dtype.itemsize > 2 else torch.float32
    rows, pivots = control.scan(clear, [T.reshape(cast(T.cat([a, b], -1), wide), shape)], [numbers])
    x, pivots = T.reshape(rows[..., size:], b.shape), T.reshape(T.permute(pivots, [1, 0]), [*batch, size])
    return cast(x, a.dtype), cast(pivots, a.dtype)
