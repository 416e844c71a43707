"""Reads TensorFlow's messages: dtypes, shapes, tensors, attributes and op definitions."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bridge._builder.graph.constants import from_numpy
from bridge._errors import Unsupported
from bridge._runtime.signature import TEXT
from bridge.frontends.tf.tensorflow import tf

Attrs = Mapping[str, Any]  # of AttrValue messages

_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
_DTYPES += " complex64 complex128"
_BY_NUMBER = {tf.as_dtype(name).as_datatype_enum: getattr(torch, name) for name in _DTYPES.split()}
_REFERENCE = 100  # added to the number of a TF1 variable's type
_MOST_REPEATS = 1 << 24  # a tensor's last stored element repeats to fill its shape
_MOST_PORTS = 1 << 20


def dtype(number: int) -> torch.dtype:
    if (found := _BY_NUMBER.get(number % _REFERENCE)) is None:
        what = "strings" if number == tf.string.as_datatype_enum else f"tensors of TensorFlow's type {number}"
        raise Unsupported(f"torch has no {what}; cut the graph after this node with inputs=")
    return found


def input_dtype(number: int) -> torch.dtype:
    return TEXT if number == tf.string.as_datatype_enum else dtype(number)


def dims(shape: Any) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


def tensor(proto: Any) -> Tensor:
    dtype(proto.dtype)
    numel = math.prod(dim.size for dim in proto.tensor_shape.dim)
    if not proto.tensor_content and numel > max(_MOST_REPEATS, proto.ByteSize()):
        raise Unsupported(f"it declares {numel} elements and does not hold them")
    try:
        return from_numpy(tf.make_ndarray(proto))
    except ValueError as error:
        raise Unsupported(f"its data does not fit its shape: {error}") from error


def integers(proto: Any) -> Any:
    """The number or list in a tensor of integers. None for anything else."""
    whole = _BY_NUMBER.get(getattr(proto, "dtype", None)) in (torch.int32, torch.int64)
    return tensor(proto).tolist() if whole and len(proto.tensor_shape.dim) <= 1 else None


def attribute(value: Any) -> Any:
    """Types stay numbers and tensors stay messages, until an op wants them."""
    kind = value.WhichOneof("value")
    if kind == "list":
        return [_plain(item) for _, items in value.list.ListFields() for item in items]
    return None if kind is None else _plain(getattr(value, kind))


def _plain(item: Any) -> Any:
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    return dims(item) if hasattr(item, "unknown_rank") else item


@cache
def definition(op: str) -> Any:
    """The `OpDef`, or None for an op that TensorFlow does not have."""
    from tensorflow.python.framework import op_def_registry

    return op_def_registry.get(op)


@cache
def defaults(op: str) -> dict[str, Any]:
    declared = definition(op).attr if definition(op) else ()
    return {attr.name: attribute(attr.default_value) for attr in declared if attr.HasField("default_value")}


@cache
def inferred(op: str) -> frozenset[str]:
    """The attributes that only repeat the inputs' types and number."""
    inputs = definition(op).input_arg if definition(op) else ()
    return frozenset(name for arg in inputs for name in (arg.type_attr, arg.type_list_attr, arg.number_attr))


def get(op: str, attrs: Attrs, name: str) -> Any:
    return attribute(attrs[name]) if name in attrs else defaults(op).get(name)


def first_port(op: str, attrs: Attrs, output: str) -> int:
    """A function body names a node's outputs, and each name may stand for a list of tensors."""
    port = 0
    for arg in definition(op).output_arg if definition(op) else ():
        if arg.name == output:
            break
        if arg.number_attr:
            port += get(op, attrs, arg.number_attr) or 0
        else:
            port += len(get(op, attrs, arg.type_list_attr) or ()) if arg.type_list_attr else 1
    return port


def types(op: str, attrs: Attrs, of_outputs: bool) -> list[int | None]:
    """The number of each input's or output's type."""
    found: list[int | None] = []
    for arg in getattr(definition(op), "output_arg" if of_outputs else "input_arg", ()):
        if arg.type_list_attr:
            found += get(op, attrs, arg.type_list_attr) or ()
        else:
            count = get(op, attrs, arg.number_attr) or 0 if arg.number_attr else 1
            found += [arg.type or get(op, attrs, arg.type_attr)] * min(count, _MOST_PORTS)
    return found
