"""Joins a forward call and a reverse call on the same sequence into one, which a GPU runs side by side."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from bridge._builder import Block, Node, T, Value
from bridge._builder.graph import scope
from bridge._builder.operations import recurrent
from bridge._builder.operations.tensors import full
from bridge._builder.programs.program import Program
from bridge._passes.recognition.graph import blocks_of
from bridge._passes.recognition.plan import Plan, PlannedRewriter, Replacement

_STATES = ("h0", "c0")


def with_directions_joined(program: Program) -> Program:
    plan = Plan()
    for block in blocks_of(program):
        for pair in _pairs(block):
            with scope.reopened(block.scope), scope.labelled(pair[0].label):
                both = Node()
            plan[both] = Replacement([*pair[0].inputs, *pair[1].inputs], partial(_record, *pair))
            for direction, node in enumerate(pair):
                plan[node] = Replacement([both], partial(_half, both, direction))
    return PlannedRewriter(plan).program(program) if plan else program


def _pairs(block: Block) -> Iterator[tuple[Node, Node]]:
    waiting: dict[Any, Node] = {}
    late: set[Node] = set()  # computed from some call's result
    for node in block.nodes:
        if node.op in recurrent.CALLS or not late.isdisjoint(node.inputs):
            late.add(node)
        if node.op not in recurrent.CALLS or len((call := recurrent.arguments_of(node)).w_hh) == 2:
            continue
        # With nothing else late, neither of a pair can be waiting for the other.
        if late.isdisjoint(set(node.inputs) - {call.x, call.mask, call.lengths}):
            key = node.op, *(_shared(name, value) for name, value in call._asdict().items())
            if (other := waiting.pop((not call.reverse, key), None)) is not None:
                yield (other, node) if call.reverse else (node, other)
            else:
                waiting[call.reverse, key] = node


def _shared(name: str, value: Any) -> Any:
    """What both directions must have in common."""
    if name == "reverse" or name in _STATES:
        return None
    return value[0].type if isinstance(value, tuple) else value


def _record(forward: Node, backward: Node, rewriter: PlannedRewriter) -> tuple[Value, ...]:
    first, second = (
        recurrent.CALLS[node.op](*rewriter.new(node.args), **rewriter.new(node.kwargs))
        for node in (forward, backward)
    )
    changes: dict[str, Any] = {}
    for name, a, b in zip(first._fields, first, second, strict=True):
        if isinstance(a, tuple):
            changes[name] = a + b
        elif name in _STATES and (a, b) != (None, None):
            given = b if a is None else a
            changes[name] = T.cat([full(given.shape, 0.0, given.dtype) if x is None else x for x in (a, b)])
    return recurrent.record(forward.op, first._replace(**changes))


def _half(both: Node, direction: int, rewriter: PlannedRewriter) -> tuple[Value, ...]:
    y, *finals = rewriter.replaced[both]
    width = y.shape[2] // 2
    return y[..., direction * width : (direction + 1) * width], *(x[direction][None] for x in finals)
