"""Making constants, reading them, and deciding which of them are weights."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Constant, Kind, Node, Value
from bridge._errors import Unsupported

_SHARED_NUMEL = 64
_TENSORFLOW_NOISE = re.compile(r"(Stateful)?PartitionedCall(_\d+)?/|/ReadVariableOp(/resource)?")


def literal(data: Any, dtype: torch.dtype | None = None) -> Constant:
    """A constant that is not a weight. Small equal ones are one node."""
    tensor = torch.as_tensor(data, dtype=dtype, device="cpu")
    if tensor.numel() > _SHARED_NUMEL:
        return Constant(tensor)
    key = (tensor.dtype, tensor.shape, repr(tensor.tolist()))
    recorded = scope.current.get().root.recorded
    if key not in recorded:
        recorded[key] = Constant(tensor)
    return recorded[key]


def from_source(tensor: Tensor, name: str) -> Constant:
    """A constant that a model file holds without saying what it is for.

    Single numbers are taken for epsilons and tables with infinities for masks, until an op says otherwise.
    """
    name = _TENSORFLOW_NOISE.sub("", name) or name
    if tensor.numel() > 1 and tensor.is_floating_point() and all(map(torch.isfinite, tensor.aminmax())):
        return Constant(tensor, name, Kind.WEIGHT)
    quantised = tensor.numel() > 1 and tensor.dtype in (torch.int8, torch.uint8)
    return Constant(tensor, name, Kind.STORED if quantised else Kind.LITERAL)


def from_numpy(array: np.ndarray) -> Tensor:
    if array.dtype.name == "bfloat16":
        return from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "biufc" or array.dtype.isbuiltin == 2:
        raise Unsupported(f"tensors of type {array.dtype.name} are not supported")
    return torch.from_numpy(np.require(array, requirements=["C", "A", "W"]))


def plain(x: Any) -> Any:
    """`x` as the first release had it, with no stopped or custom gradient, and a variable's masks fixed."""
    return x.plain if isinstance(x, Constant) and x.plain is not None else x


def as_weight(x: Any) -> Any:
    """`x`, from a slot that holds a weight whatever its size, such as a bias."""
    if isinstance(x, Constant) and x.name and plain(x).kind == Kind.LITERAL and x.dtype.is_floating_point:
        plain(x).kind = Kind.WEIGHT
    return x


def as_stored(x: Any) -> Any:
    """`x`, from a slot that is never trained, such as a running mean or a scale."""
    if isinstance(x, Constant) and x.name:
        x.kind = Kind.STORED
    return x


def renamed(x: Any, name: str, kind: Kind | None = None) -> Any:
    """`x`, under the name that `state_dict()` will give it if it is a constant."""
    if not isinstance(x, Constant):
        return x
    key = (renamed, x)  # a weight that two nodes share keeps its first name
    recorded = scope.current.get().root.recorded
    if key not in recorded:
        recorded[key] = named = Constant(x.tensor, name, x.kind if kind is None else kind)
        if min(x.kind, named.kind) >= Kind.FROZEN:  # so that it stays tied to the other uses of `x`
            named.origin = Node(torch.reshape, (x, x.shape))
            named.plain, named.varies = renamed(x.plain, name, kind), x.varies
    return recorded[key]


def contents(x: Value, what: str) -> Any:
    """The Python number or nested list in `x`."""
    if not isinstance(x, Constant):
        raise Unsupported(f"{what} must be a constant, and is known only at run time")
    return x.tensor.tolist()


def number_in(x: Any) -> Any:
    """The number that a one-element constant holds, unless it is a weight. Otherwise None."""
    fixed = isinstance(x, Constant) and x.kind == Kind.LITERAL and x.tensor.numel() == 1
    return x.tensor.item() if fixed else None


def is_zero(x: Value) -> bool:
    x = x.behind(torch.broadcast_to, torch.reshape, torch.permute, torch.unsqueeze, torch.select)
    return isinstance(x, Constant) and not x.tensor.any() and not _is_held(x)


def _is_held(x: Node) -> bool:
    if not isinstance(x, Constant):
        return False
    return x.is_held or any(map(_is_held, x.view[1][:1] if x.view else x.origin.inputs if x.origin else ()))
