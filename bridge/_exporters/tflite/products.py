"""TFLite for linear layers and matrix products."""

from typing import Any

import torch
from torch.nn import functional

from bridge._builder import T, Value
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import product
from bridge._builder.lowering import ranks
from bridge._builder.operations.tensors import move_axis
from bridge._exporters.tflite import weights
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime import int8

ROUNDINGS = (int8.round_rows, int8.round_rows_asymmetric)
_MOST_AXES = 5


@writes(functional.linear)
def _linear(w: Writer, x: Value, weight: Value, bias: Value | None) -> Value:
    options: dict[str, Any] = {"keepNumDims": 2 != x.ndim <= _MOST_AXES}
    operands: list[Any] = [x, weight, bias if bias is None or bias.dims == weight.shape[:1] else None]
    if _rounds_rows(x) and not w.model.is_micro and (integers := weights.hybrid(weight, channel_axis=0)):
        options["asymmetricQuantizeInputs"] = x.op is int8.round_rows_asymmetric
        operands[:2] = x.args[0], integers
    if x.ndim <= _MOST_AXES:
        y = w.op("FULLY_CONNECTED", *operands, **options)
    else:
        rows = T.reshape(operands[0], [product(x.shape[:-1]), x.shape[-1]])
        like = Type(x.dtype, [rows.shape[0], weight.shape[0]])
        y = w.op("FULLY_CONNECTED", rows, *operands[1:], like=like, **options)
        y = T.reshape(y, [*x.shape[:-1], weight.shape[0]])
    return y if bias is operands[2] else y + bias


def _rounds_rows(x: Value) -> bool:
    return x.op in ROUNDINGS and [axis % x.ndim for axis in x.args[1]] == [x.ndim - 1]


@writes(torch.matmul)
def _matmul(w: Writer, a: Value, b: Value) -> Value | None:
    if a.ndim == 1 or b.ndim == 1:
        return None
    if not a.dtype.is_floating_point:
        return T.sum(a[..., None] * b[..., None, :, :], [-2])
    if max(a.ndim, b.ndim) > _MOST_AXES:
        return ranks.matmul_in_one_batch(a, b)
    flipped = move_axis(b, -1, -2)
    adjoint = b.op is torch.permute and flipped is b.args[0]
    return w.op("BATCH_MATMUL", a, flipped if adjoint else b, like=Type(a.dtype, w.node.dims), adjY=adjoint)
