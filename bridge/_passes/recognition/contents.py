"""What can be proved about the elements of a tensor."""

import torch

from bridge._builder import Constant, Kind, Value, vocabulary
from bridge._builder.graph.constants import is_zero

_KEEP_ELEMENTS = (*vocabulary.VIEWS, *vocabulary.CASTS, torch.tile, torch.clone)


def number(x: Value) -> float | None:
    """The one number in every element of `x`, unless it is a weight."""
    while x.op is torch.broadcast_to:
        x = x.args[0]
    if not isinstance(x, Constant) or x.kind != Kind.LITERAL or not x.tensor.numel():
        return None
    first = x.tensor.flatten()[0]
    return float(first) if (x.tensor == first).all() else None


def is_all_zero(x: Value) -> bool:
    while x.op in _KEEP_ELEMENTS and isinstance(x.args[0], Value):
        x = x.args[0]
    if x.op in (torch.cat, torch.stack):
        return all(map(is_all_zero, x.args[0]))
    return is_zero(x)


def counts_steps(x: Value) -> bool:
    """Whether `x` is 0, 1, 2 and so on."""
    while x.op in vocabulary.CASTS and x.dtype in (torch.int32, torch.int64):
        x = x.args[0]
    if isinstance(x, Constant):
        return x.ndim == 1 and x.tensor.tolist() == list(range(len(x.tensor)))
    return x.op is torch.arange
