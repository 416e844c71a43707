"""Records `bridge::lstm` and `bridge::gru`, and reads such a node's arguments by name.

Tensors are as in `bridge._calls`, with `Value`s in their place.
"""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder.graph.constants import is_zero, renamed
from bridge._builder.graph.nodes import Constant, Kind, Node, Value
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.quantization import (
    dequantize,
    follows_its_layer,
    quantized_parts,
    rearranged,
    rounded_last,
)
from bridge._builder.recorder.record import F, T, call
from bridge._calls import Activation, GruCall, LstmCall
from bridge._runtime import quantization, recurrent_ops

CALLS: dict[Any, Any] = {recurrent_ops.lstm: LstmCall, recurrent_ops.gru: GruCall}
MATRICES = ("w_ih", "w_hh", "w_proj")
_KEYS = {"w_ih": "weight_ih", "w_hh": "weight_hh", "w_proj": "weight_proj"}


def lstm(x: Value, name: str = "", **arguments: Any) -> tuple[Value, Value, Value]:
    """With a `name`, constant weights are stored as `name_weight_ih`, `name_bias_reverse` and so on."""
    return record(recurrent_ops.lstm, _prepared(LstmCall(x, **arguments), name))  # type: ignore[arg-type]


def gru(x: Value, name: str = "", **arguments: Any) -> tuple[Value, Value]:
    return record(recurrent_ops.gru, _prepared(GruCall(x, **arguments), name))  # type: ignore[arg-type]


def arguments_of(node: Node) -> Any:
    """The `LstmCall` or `GruCall` of a recurrent node."""
    return CALLS[node.op](*node.args, **node.kwargs)


def record(op: Any, arguments: Any) -> Any:
    given = {
        name: value
        for name, value in arguments._asdict().items()
        if value != arguments._field_defaults.get(name)
    }
    return call(op, given.pop("x"), given.pop("w_ih"), given.pop("w_hh"), **given)


def _prepared(arguments: Any, name: str) -> Any:
    changes: dict[str, Any] = {}
    for field in MATRICES:
        parts = [_per_row(weight) for weight in getattr(arguments, field, None) or ()]
        if parts and all(parts):
            changes[field], changes[f"{field}_scale"] = zip(*parts, strict=True)
    for field in ("h0", "c0"):
        if (state := getattr(arguments, field, None)) is not None and is_zero(state):
            changes[field] = None
    arguments = arguments._replace(**changes)
    lists = {
        field: value
        for field, value in arguments._asdict().items()
        if name and isinstance(value, list | tuple)
    }
    return arguments._replace(**{field: _named(tensors, name, field) for field, tensors in lists.items()})


def _per_row(weight: Value) -> tuple[Value, Value] | None:
    """The int8 values and scales of a dequantised weight, if a kernel can take them."""
    if (parts := quantized_parts(weight)) is None or any(size != 1 for size in parts[1].shape[-1:]):
        return None
    return parts[0], T.reshape(parts[1], [-1])


def _named(tensors: Sequence[Value], layer: str, field: str) -> list[Value]:
    matrix = next((name for name in _KEYS if field.startswith(name)), None)
    key = field.replace(matrix, _KEYS[matrix]) if matrix else field
    named = []
    for tensor, suffix in zip(tensors, ("", "_reverse"), strict=False):
        if (tensor := rounded_last(tensor)).op is not quantization.dequantize and follows_its_layer(tensor):
            weight, first, *rest = tensor.args
            if tensor.op is quantization.fake_quantize:
                first = renamed(first, f"{layer}_{key}_scale{suffix}")
            named.append(
                call(tensor.op, renamed(weight, f"{layer}_{key}{suffix}"), first, *rest, **tensor.kwargs)
            )
            continue
        stored = tensor.dtype == torch.int8 or field.endswith("_scale")
        frozen = isinstance(tensor, Constant) and tensor.kind in (Kind.FROZEN, Kind.STORED)
        kind = Kind.STORED if stored else None if frozen else Kind.WEIGHT
        named.append(renamed(tensor, f"{layer}_{key}{suffix}", kind))
    return named


def reorder_gates(rows: Value, source: str, target: str) -> Value:
    """The blocks of `rows` that `target` names, where `source` names all of them in their order."""
    if follows_its_layer(rows):

        def reordered(x: Value) -> Value:
            return reorder_gates(x, source, target) if x.ndim == rows.ndim and x.shape[0] != 1 else x

        return rearranged(rows, reordered, reordered)
    blocks = dict(zip(source, chunk(rows, 0, len(source)), strict=True))
    return rows if source == target else T.cat([blocks[gate] for gate in target])


def float_weight(arguments: Any, field: str, direction: int) -> Value:
    weight = getattr(arguments, field)[direction]
    scales, zeros = getattr(arguments, f"{field}_scale"), getattr(arguments, f"{field}_zero", None)
    if not scales:
        return weight
    return dequantize(weight, scales[direction][:, None], zeros[direction][:, None] if zeros else None)


def activate(function: Activation, x: Value) -> Value:
    name, alpha, beta = function
    match name:
        case "elu" | "leaky_relu":
            return getattr(F, name)(x, alpha)
        case "softsign" | "softplus":
            return getattr(F, name)(x)
        case "thresholded_relu":
            return T.where(x > alpha, x, 0.0)
        case "affine":
            return x * alpha + beta
        case "hard_sigmoid":
            return T.clamp(x * alpha + beta, 0.0, 1.0)
        case "scaled_tanh":
            return T.tanh(x * beta) * alpha
        case "clip":
            return T.clamp(x, alpha, beta)
    return getattr(T, name)(x)


def clip(x: Value, bound: float) -> Value:
    return T.clamp(x, -bound, bound) if bound > 0 else x
