"""The table of type rules, and the checks that rules share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import axis_of, broadcast
from bridge._errors import Invalid, Unsupported

RULES: dict[Any, Callable[..., Any]] = {}

Ints = Sequence[int]
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def registrar(table: dict[Any, Callable[..., Any]]) -> Callable[..., Callable[[_Rule], _Rule]]:
    """Makes a decorator, `@name(*ops)`, that enters its function in `table` for each op."""

    def register(ops: Sequence[Any], rule: _Rule) -> _Rule:
        table.update(dict.fromkeys(ops, rule))
        return rule

    return lambda *ops: partial(register, ops)


types = registrar(RULES)


def shared_dtype(*values: Value | None) -> torch.dtype:
    dtypes = list(dict.fromkeys(value.dtype for value in values if value is not None))
    if len(dtypes) > 1:
        raise Invalid(f"its operands must share a dtype, and are {' and '.join(map(str, dtypes))}")
    return dtypes[0]


def float_dtype(*values: Value | None) -> torch.dtype:
    if not ((dtype := shared_dtype(*values)).is_floating_point or dtype.is_complex):
        raise Unsupported(f"it is supported on floats only, not on {dtype}")
    return dtype


def of_rank(x: Value, rank: int, what: str) -> tuple[Dim, ...]:
    if x.ndim != rank:
        raise Invalid(f"{what} must have rank {rank}, and is {x}")
    return x.shape


def broadcast_dims(*values: Value) -> Sequence[Dim | None] | None:
    return None if any(x.dims is None for x in values) else broadcast(*(x.shape for x in values))


def replace_axis(x: Value, axis: int, *dims: Dim | None) -> list[Dim | None]:
    axis = axis_of(axis, x.ndim)
    return [*x.shape[:axis], *dims, *x.shape[axis + 1 :]]
