"""The table of the calls that run natively."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from bridge._builder.graph.nodes import Block, Node, Results, Value, nodes_in
from bridge._native.sizing import Known, is_known
from bridge._native.tensors import Shape
from bridge._vectors.lanes import ELEMENTS

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

# A rule takes the schedule, its node, and the node's arguments with tensors in place of values.
RULES: dict[Any, Callable[..., Any]] = {}
_OBJECTIONS: dict[Any, Callable[..., str | None]] = {}
_TAKING_EMPTY: set[Any] = set()
NO_EMITTER, EMPTY, INVALID = "it has no emitter", "it has an empty tensor", "torch refuses its arguments"
BY_VALUES = "its sizes depend on values"


class Call(NamedTuple):
    """A value that reaches its rule."""

    op: Any
    dtype: torch.dtype
    shape: Shape


def native(
    *ops: Any, unless: Callable[..., str | None] | None = None, takes_empty: bool = False
) -> Callable[[_Rule], _Rule]:
    """`unless` takes a node's own arguments, and says why the rule cannot run it."""

    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops, rule))
        _OBJECTIONS.update(dict.fromkeys(ops, unless) if unless else {})
        _TAKING_EMPTY.update(ops if takes_empty else ())
        return rule

    return register


def unless_float32(x: Value, *_: Any, **__: Any) -> str | None:
    return None if x.dtype == torch.float32 else "it has an emitter only for float32"


def why_not_held(node: Node) -> str | None:
    """Why a value cannot be in the arena."""
    if not isinstance(node, Value) or node.dims is None or not is_known(*node.dims):
        return BY_VALUES
    return None if node.dtype in ELEMENTS else f"it has {str(node.dtype).removeprefix('torch.')} values"


def why_not_typed(node: Node) -> str | None:
    """Why no rule could run the node, nor any call that it decomposes into."""
    values = _values_of(node)
    if reason := next(filter(None, map(why_not_held, values)), None):
        return reason
    has_empty = any(isinstance(x, Value) and 0 in x.shape for x in values)
    return EMPTY if has_empty and node.op not in _TAKING_EMPTY else None


def why_not_native(node: Node) -> str | None:
    if reason := why_not_typed(node):
        return reason
    if node.op not in RULES:
        return NO_EMITTER
    return _OBJECTIONS[node.op](*node.args, **node.kwargs) if node.op in _OBJECTIONS else None


def _values_of(node: Node) -> list[Node]:
    operands = nodes_in(tuple(x for x in (*node.args, *node.kwargs.values()) if not isinstance(x, Block)))
    results = node.values if isinstance(node, Results) else () if type(node) is Node else (node,)
    return [*(x for x in operands if not isinstance(x, Known)), *results]
