"""Tells the calls that a vocabulary rule means as torch does from torch's other spellings of them.

bridge's own ops use the first kind only. A user's op or an edited graph may use any, and those stay foreign.
"""

from typing import Any

import torch

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Value


def is_canonical(op: Any, args: tuple[Any, ...]) -> bool:
    """`args` are bound to the rule's signature."""
    if op in (*vocabulary.LOGICAL, torch.logical_not) and any(
        getattr(x, "dtype", torch.bool) != torch.bool for x in args
    ):
        return False
    if op in vocabulary.BINARY or op is torch.where:
        return _keeps_dtype(args[-2:])
    if op is torch.clamp:
        return not any(isinstance(bound, Value) for bound in args[1:]) and _keeps_dtype(args)
    if op in vocabulary.REDUCTIONS:
        return bool(args[1]) and not (op is torch.sum and args[0].dtype == torch.bool)
    if op is torch.einsum:
        return "->" in args[0] and not {" ", "."} & set(args[0])
    if op in (torch.permute, torch.broadcast_to):
        return not any(isinstance(number, int) and number < 0 for number in args[1])
    return True


def _keeps_dtype(operands: tuple[Any, ...]) -> bool:
    """A fraction beside an integer tensor makes torch promote."""
    dtypes = [x.dtype for x in operands if isinstance(x, Value)]
    fraction = any(isinstance(x, float) and not x.is_integer() for x in operands)
    return bool(dtypes) and (dtypes[0].is_floating_point or dtypes[0].is_complex or not fraction)
