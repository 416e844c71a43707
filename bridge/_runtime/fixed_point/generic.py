"""What the kernels need beyond operators and `torch.*` functions.

The kernels run on tensors, and also on the builder's values, which records them in calls of the core.
The builder registers its own form of each function here that dispatches on its first argument.
"""

import operator
from collections.abc import Callable, Sequence
from functools import singledispatch
from typing import Any

import torch
import torch.nn.functional as F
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
    is_grouped = op is F.conv2d and rest[-1] > 1 and x.is_cpu
    if is_grouped and x.dtype.itemsize == 1 and weight[0].numel() <= 2**24 // 255**2:
        # float64 takes a call for each group. In 2-D, float32 may take Winograd's form, which rounds.
        _, strides, pads, dilations, groups = rest
        x, weight = (x.float() - zero)[:, :, None], (weight.float() - weight_zero)[:, :, None]
        return F.conv3d(x, weight, None, [1, *strides], [0, *pads], [1, *dilations], groups)[:, :, 0].long()
    x, weight = (q.double().sub_(at) if at else q.double() for q, at in ((x, zero), (weight, weight_zero)))
    return op(x, weight, *rest).round_().long()


@singledispatch
def largest(x: Any) -> float:
    """A bound on its magnitudes."""
    return x.double().abs().max().item() if x.numel() else 0


def high_half(a: Tensor, b: Tensor) -> Tensor:
    """Of the product of two int32. In plain calls, a constant's widening would be folded and lost."""
    return ((a.long() * b) >> 32).int()


def cast(x: Any, dtype: torch.dtype) -> Any:
    return x if x.dtype == dtype else apply(x, Tensor.to, dtype)


def wide(x: Any) -> Any:
    return cast(x, torch.int64)


def taken(x: Any, index: Any, axis: int = 0) -> Any:
    return apply(x, operator.getitem, (*[slice(None)] * axis, index))


def lookup(table: Tensor, index: Any) -> Any:
    """By the index's last bits, which spares compiled code a check. The table's length is a power of 2."""
    return taken(constant(index, table), torch.bitwise_and(wide(index), len(table) - 1))
