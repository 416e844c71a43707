"""Calls on narrow dtypes, computed in wider ones."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from bridge._builder.graph.nodes import Size, Value, nodes_in
from bridge._builder.operations.tensors import extreme
from bridge._builder.recorder.record import T, call, computed_in

_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)


def widened(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A writer's rule that computes narrow integers as int32, since runtimes have few kernels for them."""

    def run(w: Any, *args: Any, **kwargs: Any) -> Any:
        op = w.node.op
        x = next(x for x in nodes_in(args[op is torch.where :]) if isinstance(x, Value))
        if x.dtype not in _NARROW:
            return rule(w, *args, **kwargs)
        may_be_empty = op in (torch.amax, torch.amin) and any(isinstance(x.shape[i], Size) for i in args[1])
        return computed_in(torch.int32, op, args, kwargs, partial(_within, x.dtype) if may_be_empty else call)

    return run


def _within(dtype: torch.dtype, op: Any, *args: Any) -> Value:
    """The extreme of no elements is the limit of the narrow dtype, not of the wide one."""
    if op is torch.amax:
        return T.maximum(call(op, *args), int(extreme(dtype, highest=False)))
    return T.minimum(call(op, *args), int(extreme(dtype, highest=True)))


def in_float32(decomposition: Callable[..., Value]) -> Callable[..., Value]:
    """For a decomposition that in half precision would overflow, or add up its rounding errors."""

    def run(*args: Any, **kwargs: Any) -> Value:
        if args[0].dtype not in (torch.float16, torch.bfloat16):
            return decomposition(*args, **kwargs)
        return computed_in(torch.float32, decomposition, args, kwargs, operator.call)

    return run
