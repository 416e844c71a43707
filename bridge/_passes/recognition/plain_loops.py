"""Restates a loop that could hold a cell as a scan that carries only what changes.

Before: `while t < n: h, w = cell(x[t], h, w), w; t += 1`. After: `scan(cell, [h, t], [arange(n)])`.
Exporters from TensorFlow write ONNX's Loop that way.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

from bridge._builder import Block, Dim, Node, T, Value
from bridge._builder.graph.sizes import largest, smallest
from bridge._builder.operations import control
from bridge._builder.operations.control import is_true
from bridge._builder.operations.tensors import cast, to_sizes
from bridge._builder.programs.program import Program, Rewriter
from bridge._passes.recognition.affine import is_product
from bridge._passes.recognition.contents import INDICES, number, unwidened
from bridge._passes.recognition.graph import carried_by, rebuilt
from bridge._runtime.control_flow import Scan, While


class _Limit(NamedTuple):
    """The loop goes on while a counter that began at `start` is less than `bound`."""

    start: Value
    bound: Value
    lag: int  # 1 if the test reads the counter before it is raised


class _Form(NamedTuple):
    fixed: list[int]  # the carried values that never change
    limits: list[_Limit]  # of a While


def with_plain_loops(program: Program) -> Program:
    forms = {node: form for node in program.body.walk() if node.op in (Scan, While) and (form := _form(node))}
    return rebuilt(program, {node: partial(_scan, node, forms[node]) for node in forms}) if forms else program


def _form(node: Node) -> _Form | None:
    body: Block = node.args[0]
    if not any(isinstance(x, Value) and is_product(x) for x in body.nodes):
        return None
    initial, following = carried_by(node)
    fixed = [i for i, param in enumerate(initial) if following[param] is param]
    if node.op is Scan:
        return _Form(fixed, []) if fixed else None
    counters: dict[Value, tuple[Value, int]] = {}
    for param, raised in following.items():
        if raised.op is torch.add and raised.args[0] is param and number(raised.args[1]) == 1:
            counters |= {raised: (initial[param], 0), param: (initial[param], 1)}
    limits = []
    for test in _conjuncts(body.results[0]):
        if (sides := _sides(test)) is None or sides[0] not in counters:
            return None
        (start, lag), bound = counters[sides[0]], sides[1]
        if bound.scope is body.scope and following.get(bound) is not bound:
            return None
        limits.append(_Limit(start, initial.get(bound, bound), lag))
    return _Form(fixed, limits) if limits else None


def _conjuncts(test: Value) -> list[Value]:
    test = _bare(test)
    if test.op is torch.logical_and:
        return [part for x in test.args for part in _conjuncts(x)]
    return [] if is_true(test) else [test]


def _sides(test: Value) -> tuple[Value, Value] | None:
    """a and b, if `test` is `a < b` for two integers."""
    if test.op not in (torch.lt, torch.gt) or test.static_numel != 1 or test.args[0].dtype not in INDICES:
        return None
    a, b = map(_bare, test.args if test.op is torch.lt else test.args[::-1])
    return (a, b) if a.static_numel == b.static_numel == 1 else None


def _bare(x: Value) -> Value:
    while x.op is torch.reshape or unwidened(x) is not x:
        x = x.args[0]
    return x


def _steps(rewriter: Rewriter, first: Value, limits: list[_Limit]) -> Dim:
    """`first` decides on the first step, whatever the limits say."""

    def distance(a: Value, b: Value) -> Dim:
        return to_sizes(b)[0] - to_sizes(a)[0]

    counts = [distance(*rewriter.new((start, bound))) + lag for start, bound, lag in limits]
    steps = reduce(smallest, counts)
    tested = {distance(*sides) if (sides := _sides(test)) else None for test in _conjuncts(first)}
    if tested == {count for count in counts if not isinstance(count, int) or count < 1}:
        return largest(steps, 0)  # it is the same test
    return largest(largest(steps, 1) * to_sizes(cast(first, torch.int64))[0], 0)


def _scan(node: Node, form: _Form, rewriter: Rewriter) -> list[Any]:
    body, initial = node.args[0], rewriter.new([*carried_by(node)[0].values()])
    changing = [i for i in range(len(initial)) if i not in form.fixed]

    def merged(values: Sequence[Value]) -> list[Value]:
        given = dict(zip(changing, values, strict=False))
        return [*(given.get(i, x) for i, x in enumerate(initial)), *values[len(changing) :]]

    def step(*params: Value) -> Sequence[Value]:
        results = rewriter.inline(body, merged(params)[: len(body.params)])[node.op is While :]
        return [x for i, x in enumerate(results) if i not in form.fixed]

    if node.op is Scan:
        sequences = rewriter.new(node.args[2])
    else:
        sequences = [T.arange(_steps(rewriter, rewriter.new(node.args[1]), form.limits))]
    return merged(control.scan(step, [initial[i] for i in changing], sequences))
