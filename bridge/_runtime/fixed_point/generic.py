"""What the kernels need beyond operators and `torch.*` functions.

The kernels run on tensors, and also on the builder's values, which records them in calls of the core.
The builder registers its own form of each function here that dispatches on its first argument.
"""

import operator
from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import torch
from torch import Tensor


@singledispatch
def apply(x: Any, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return op(x, *args, **kwargs)


@singledispatch
def constant(like: Any, data: Any) -> Any:
    return torch.as_tensor(data, device=like.device)


@singledispatch
def arange(like: Any, count: Any) -> Any:
    return torch.arange(count, device=like.device)


@singledispatch
def scan(sequence: Any, body: Callable[..., Sequence[Any]], *carried: Any) -> Sequence[Any]:
    """`body(*carried, element)` gives the next `carried`. The results are the last ones, then all stacked."""
    history = [carried]
    for element in sequence:
        history.append(tuple(body(*history[-1], element)))
    return *history[-1], *(torch.stack(values)[1:] for values in zip(*history, strict=True))


@singledispatch
def sums(x: Any, zero: int, op: Callable[..., Any], weight: Any, weight_zero: int, *rest: Any) -> Any:
    """The product `op` of two integer tensors less their zero points, exactly."""
    return op(x.double() - zero, weight.double() - weight_zero, *rest).round().long()


@singledispatch
def high_half(a: Any, b: Any) -> Any:
    """Of the product of two int32."""
    return ((a.long() * b) >> 32).int()


@singledispatch
def largest(x: Any) -> float:
    """A bound on the magnitudes of integers."""
    return x.double().abs().max().item() if x.numel() else 0


def cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else apply(x, Tensor.to, dtype)


def wide(x: Any) -> Any:
    return cast(x, torch.int64)


def taken(x: Any, index: Any, axis: int = 0) -> Any:
    return apply(x, operator.getitem, (*[slice(None)] * axis, index))


def lookup(table: Tensor, index: Any) -> Any:
    return wide(taken(constant(index, table), index))
