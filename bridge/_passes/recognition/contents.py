"""What can be proved about the elements of a tensor."""

import torch

from bridge._builder import Constant, Kind, Value, vocabulary
from bridge._builder.graph.constants import is_zero
from bridge._passes.recognition.graph import behind

INDICES = (torch.int32, torch.int64)
_KEEP_ELEMENTS = (*vocabulary.VIEWS, *vocabulary.CASTS, torch.tile, torch.clone)


def number(x: Value) -> float | None:
    """The one number in every element of `x`, unless it is a weight."""
    x = behind(x, [torch.broadcast_to])
    if not isinstance(x, Constant) or x.kind != Kind.LITERAL or not x.tensor.numel():
        return None
    first = x.tensor.flatten()[0]
    return float(first) if (x.tensor == first).all() else None


def is_all_zero(x: Value) -> bool:
    x = behind(x, _KEEP_ELEMENTS)
    return all(map(is_all_zero, x.args[0])) if x.op in (torch.cat, torch.stack) else is_zero(x)


def uncast_counter(x: Value) -> Value:
    while x.op in vocabulary.CASTS and x.dtype in INDICES:
        x = x.args[0]
    return x


def unwidened(x: Value) -> Value:
    return x.args[0] if x.op in vocabulary.CASTS and (x.args[0].dtype, x.dtype) == INDICES else x


def counts_steps(x: Value) -> bool:
    """Whether `x` is 0, 1, 2 and so on."""
    if isinstance(x := uncast_counter(x), Constant):
        return x.ndim == 1 and x.tensor.tolist() == list(range(len(x.tensor)))
    return x.op is torch.arange
