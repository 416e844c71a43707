"""A loop of known length as a scan, in which each tensor that is indexed by the step is a sequence."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge._builder import Block, Dim, Node, Size, T, Value, call
from bridge._builder.graph.constants import number_in
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import nonnegative
from bridge._builder.operations import control
from bridge._builder.operations.tensors import move_axis
from bridge._builder.programs.program import Rewriter


def scan_steps(body: control.Body, steps: Dim, carried: Sequence[Value]) -> Sequence[Value]:
    """As `control.counted_loop`."""

    def numbered(*arguments: Value) -> Sequence[Value]:
        step = arguments[-1]
        size = call(Tensor.item, step)
        size.nonnegative, items = True, np.empty((), object)
        items[()] = size
        step.items = items  # so every way of indexing by it is recorded as a select
        return body(*arguments)

    results = control.scan(numbered, carried, [T.arange(steps)])
    if not results:
        return results
    block: Block = results[0].args[0].args[0]
    walks = {node: walk for node in block.nodes if (walk := _walked(node, block, steps)) is not None}
    if not walks:
        return results
    sequences = list(dict.fromkeys(walks.values()))
    indices = {node.args[2] for node in walks}
    idle = {node: () for node in block.scope.effects if _tested_for_sign(node.args[0]) in indices}
    needs_step = _needs(block, block.params[-1], without={*walks, *idle})

    def by_element(*arguments: Value) -> Sequence[Value]:
        elements = dict(zip(sequences, arguments[len(carried) :], strict=False))
        rewriter = Rewriter(lambda _, node: elements[walks[node]] if node in walks else idle.get(node))
        rewriter.replaced.update({node: node for node in block.captures})
        step = arguments[-1] if needs_step else Value(Type(torch.int64, ()))
        return rewriter.inline(block, [*arguments[: len(carried)], step])

    return control.scan(by_element, carried, [*sequences, *[T.arange(steps)] * needs_step])


def _walked(node: Node, block: Block, steps: Dim) -> Value | None:
    """The values that `node` takes over all steps, if it selects from an outer tensor by the step."""
    if node.op is not torch.select or node.args[0].scope is block.scope:
        return None
    x, axis, index = node.args
    slope, start = _line(index, block) or (0, 0)
    if not (nonnegative(start) if slope == 1 else slope == -1 and start + 1 == steps):
        return None
    x, first = move_axis(x, axis, 0), start if slope == 1 else 0
    # A tensor that is too short must fail here, as it does in TensorFlow, and not shorten the loop.
    x = T.reshape(x[first : first + steps], [steps, *x.shape[1:]])
    return x if slope == 1 else T.flip(x, [0])


def _tested_for_sign(condition: Value) -> Dim | None:
    """n, if the condition is n >= 0."""
    is_test = condition.op is torch.ge and condition.dims == () and number_in(condition.args[1]) == 0
    return condition.args[0].items.item() if is_test and condition.args[0].items is not None else None


def _line(index: Any, block: Block, depth: int = 4) -> tuple[int, Dim] | None:
    """The slope and start of an index as a function of the step."""
    if not isinstance(index, Size) or index.scope is not block.scope:
        return 0, index
    if index.op is Tensor.item and index.args[0] is block.params[-1]:
        return 1, 0
    if depth and index.op in (operator.add, operator.sub, operator.mul):
        a, b = (_line(arg, block, depth - 1) for arg in index.args)
        if a and b and index.op is not operator.mul:
            return index.op(a[0], b[0]), index.op(a[1], b[1])
        if a and isinstance(factor := index.args[1], int):
            return a[0] * factor, a[1] * factor
    return None


def _needs(block: Block, param: Value, without: Any) -> bool:
    live: set[Node] = {*block.results, *block.scope.effects}
    for node in reversed(block.nodes):
        if node in live and node not in without:
            live.update(node.inputs)
    return param in live
