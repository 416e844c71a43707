"""The table of ONNX ops, and decorators for them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch

from bridge._builder import Constant, Kind, Size, Value
from bridge._builder.operations.tensors import cast
from bridge.frontends.registry import OpTable

_Function = TypeVar("_Function", bound=Callable[..., Any])

op = OpTable()
HALVES = (torch.float16, torch.bfloat16)
_MOST_GEOMETRIC, _MOST_STEPS = 10, 64  # a region has two numbers for each of five axes


def op_in(domain: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        op.add(function.__name__, function, domain)
        return function

    return register


def geometric(x: Value | None) -> Any:
    """`x`, which is a scale or a size. If only sizes and constants make it, none of those is a weight."""
    seen: set[Value] = set()
    pending = [] if x is None else [x]
    while pending:
        value = pending.pop()
        given = value.op is None and not isinstance(value, Constant)
        if given or value.static_numel not in range(_MOST_GEOMETRIC + 1) or len(seen) > _MOST_STEPS:
            return x
        seen.add(value)
        sources = [node for node in value.inputs if not isinstance(node, Size)]
        if not all(isinstance(node, Value) for node in sources):
            return x
        pending += [node for node in sources if isinstance(node, Value) and node not in seen]
    for value in seen:
        if isinstance(value, Constant):
            value.kind = Kind.LITERAL
    return x


def widened(x: Value) -> Value:
    return cast(x, torch.float32) if x.dtype in HALVES else x


def in_float32(function: Callable[..., Value]) -> Callable[..., Value]:
    """For an op of several steps, which in half precision would overflow or round at each of them."""

    @wraps(function)
    def run(x: Value, *args: Any, **kwargs: Any) -> Value:
        if x.dtype not in HALVES:
            return function(x, *args, **kwargs)
        rest = (widened(arg) if isinstance(arg, Value) else arg for arg in args)
        return cast(function(widened(x), *rest, **kwargs), x.dtype)

    return run
