"""The calls whose result depends on the sign, for uint64 values that are held in the bits of an int64."""

from typing import Any

import torch

from bridge._builder.graph.nodes import Value, map_nodes
from bridge._builder.recorder.record import T, call
from bridge._errors import Unsupported

_SIGN = -(2**63)  # adding it turns unsigned order into signed order, and back
_RANKS = (torch.lt, torch.le, torch.gt, torch.ge, torch.argmax, torch.argmin)
_PICKS = (torch.maximum, torch.minimum, torch.amax, torch.amin)


def compute(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op in (*_RANKS, *_PICKS, torch.sort):
        result = call(op, *map_nodes(args, lambda x: x + _SIGN), **kwargs)
        return (
            (result[0] + _SIGN, result[1]) if op is torch.sort else result + _SIGN if op in _PICKS else result
        )
    if op is torch.bitwise_right_shift:
        return T.where(T.eq(args[1], 0), args[0], T.bitwise_right_shift(_halved(args[0]), args[1] - 1))
    if op is torch.div:
        return _quotient(*args)
    if op in (torch.fmod, torch.remainder):
        return args[0] - _quotient(*args) * args[1]
    raise Unsupported("torch cannot compute this on uint64")


def _halved(x: Value) -> Value:
    return T.where(x < 0, x // 2 + _SIGN, x // 2)


def _quotient(a: Value, b: Value) -> Value:
    """Dividing half of `a` gives a quotient that is at most one short."""
    guess = T.where(b < 0, 0, _halved(a) // b * 2)
    return T.where(compute(torch.ge, a - guess * b, b), guess + 1, guess)
