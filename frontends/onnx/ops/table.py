"""The table of ONNX ops, and decorators for them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch

from bridge._builder import Value
from bridge._builder.tensors import cast
from bridge.frontends.registry import OpTable

_Function = TypeVar("_Function", bound=Callable[..., Any])

op = OpTable()
HALVES = (torch.float16, torch.bfloat16)


def op_in(domain: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        op.add(function.__name__, function, domain)
        return function

    return register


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
