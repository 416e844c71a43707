"""TFLite for If, Scan and While. What a body reads from outside becomes further inputs of its subgraph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._builder import Block, Dim, Size, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import largest
from bridge._builder.operations.control import truth
from bridge._builder.operations.tensors import from_sizes, full, to_sizes
from bridge._builder.programs.program import Rewriter
from bridge._exporters.tflite.graph import Graph, Operator, Tensor
from bridge._exporters.tflite.micro.kernels import DTYPES
from bridge._exporters.tflite.writer import SIZE, Writer, writes
from bridge._runtime.control_flow import If, Scan, While


@writes(If)
def _if(w: Writer, condition: Value | Size, then: Block, otherwise: Block) -> list[Tensor]:
    branches = [Writer(w.model, block.scope, w) for block in (then, otherwise)]
    for branch, block in zip(branches, (then, otherwise), strict=True):
        branch.graph.outputs = branch.block(block, block.results)
    captures = list(branches[0].captures | branches[1].captures)
    for branch in branches:
        branch.graph.inputs = [branch.captures.get(outer) or outer.like() for outer in captures]
        _defer_checks(branch)
    first, second = (branch.graph for branch in branches)
    # A tensor must declare a rank. The runtime gives it that of the branch that runs.
    results = [
        like.like() if x.dims is None else w.declare(x.type)
        for x, like in zip(w.node.values, first.outputs, strict=True)
    ]
    return w.ops(
        "IF", [truth(condition), *captures], results, thenSubgraphIndex=first, elseSubgraphIndex=second
    )


def _defer_checks(w: Writer) -> None:
    """LiteRT checks the sizes in a body even if it does not run, as far as the first op that data sizes."""
    if any(-1 in x.signature for x in (*w.graph.inputs, *w.captures)):
        zero = Tensor.holding(torch.zeros(1, dtype=torch.int32))
        w.graph.operators.insert(0, Operator("UNIQUE", [zero], [zero.like(), zero.like()]))
        w.graph.effects += w.graph.operators[0].outputs


class _Loop:
    """A WHILE under construction."""

    def __init__(self, w: Writer, block: Block) -> None:
        self.outer, self.inner = w, Writer(w.model, block.scope, w)
        self._initial: list[Tensor] = []

    def carry(self, initial: Value, param: Value | None = None) -> Value:
        """The body's view of a value that starts as `initial`. The body must return its next value."""
        self._initial.append(self.outer.tensor(initial))
        if param is None:
            tensor = self._initial[-1].like()
        else:
            self.outer.model.assume(param, self._initial[-1].shape)
            tensor = self.inner.written[param] = self.inner.declare(param.type)
        self.inner.graph.inputs.append(tensor)
        return self.inner.value(tensor)

    def close(self, following: Sequence[Any], test: Callable[..., Tensor]) -> list[Value]:
        """`test` adds the condition to a graph that has the body's inputs. The last values are returned."""
        body, captures = self.inner.graph, self.inner.captures
        body.outputs = [*self.inner.tensor(following), *captures.values()]
        body.inputs += captures.values()
        condition = Writer(self.outer.model, self.inner.scope)
        condition.graph = Graph([tensor.like() for tensor in body.inputs])
        condition.graph.outputs = [condition.tensor(test(condition, *condition.graph.inputs))]
        results = self.outer.ops(
            "WHILE",
            [*self._initial, *captures],
            [tensor.like() for tensor in body.inputs],
            condSubgraphIndex=condition.graph,
            bodySubgraphIndex=body,
        )
        return list(map(self.outer.value, results[: len(self._initial)]))


_FLAG = Type(torch.bool, ())


@writes(Scan)
def _scan(
    w: Writer, body: Block, carried: Sequence[Value], sequences: Sequence[Value], **_: Any
) -> Sequence[Value]:
    steps, stacks, count = sequences[0].shape[0], w.node.values[len(carried) :], len(carried)
    if steps == 1:  # as in a streaming model
        rewriter = Rewriter()
        rewriter.replaced.update((node, node) for node in body.captures)
        results = rewriter.inline(body, [*carried, *(x[0] for x in sequences)])
        return [*results[:count], *(x[None] for x in results[count:])]
    loop = _Loop(w, body)
    inner, step, limit = loop.inner, loop.carry(w.scalar(0)), loop.carry(w.scalar(steps))
    for x, param in zip(carried, body.params, strict=False):
        loop.carry(x, param)
    for x, param in zip(sequences, body.params[count:], strict=True):
        w.model.assume(param, w.model.shape(x.shape[1:]))
        inner.written[param] = inner.tensor(_row(inner, x, step, param))
    following: list[Any] = [inner.op("ADD", step, w.scalar(1), like=SIZE), limit]
    following += inner.block(body, body.results[:count])
    finishers = [
        _stack(loop, following, row, stack, step)
        for row, stack in zip(body.results[count:], stacks, strict=True)
    ]
    last = loop.close(following, lambda test, step, limit, *_: test.op("LESS", step, limit, like=_FLAG))
    return [*last[2 : 2 + count], *(finish(last) for finish in finishers)]


def _row(w: Writer, x: Value, step: Value, like: Value) -> Value:
    if not w.model.is_micro or x.dtype in DTYPES["GATHER"]:
        return w.op("GATHER", x, step, like=like)
    sizes = [1, *x.shape[1:]]
    row = w.op("SLICE", x, _start_of_row(w, step, x.ndim), w.ints(sizes), like=Type(x.dtype, sizes))
    return w.op("RESHAPE", row, w.ints(sizes[1:]), like=like)


def _start_of_row(w: Writer, step: Value, rank: int) -> Value:
    return w.op("PACK", step, *[w.scalar(0)] * (rank - 1), like=Type(torch.int32, [rank]), valuesCount=rank)


@writes(While)
def _while(w: Writer, body: Block, condition: Value, carried: Sequence[Value], **_: Any) -> Sequence[Value]:
    loop, count = _Loop(w, body), len(carried)
    loop.carry(condition)
    for x, param in zip(carried, body.params, strict=True):
        loop.carry(x, param)
    following: list[Any] = loop.inner.block(body, body.results[: 1 + count])
    rows = zip(body.results[1 + count :], w.node.values[count:], strict=True)
    finishers = [_stack(loop, following, row, stack, None) for row, stack in rows]
    _defer_checks(loop.inner)
    last = loop.close(following, lambda test, again, *_: test.op("LOGICAL_AND", again, again, like=_FLAG))
    return [*last[1 : 1 + count], *(finish(last) for finish in finishers)]


def _stack(
    loop: _Loop, following: list[Any], row: Value, stack: Value, step: Value | None
) -> Callable[[Sequence[Value]], Value]:
    """Makes the loop collect `row`. The result takes the stack from the loop's last values."""
    at, inner = len(following), loop.inner
    unknown = [isinstance(dim, Size) and dim.args[0] is stack for dim in stack.shape]
    if step is not None and not any(unknown):
        steps, *rest = stack.shape  # the runtime checks that a row fits even if no step runs
        table = loop.carry(full([largest(steps, 1), *rest], 0, stack.dtype))
        with scope.reopened(inner.scope):
            starts = _start_of_row(inner, step, stack.ndim)
            following.append(inner.op("DYNAMIC_UPDATE_SLICE", table, row[None], starts, like=table))
        return lambda last: last[at] if largest(steps, 1) == steps else last[at][:steps]
    # Without a shape to start from, the rows are joined end to end, and their shape is carried beside them.
    empty: list[Dim] = [
        0,
        *(0 if hidden else dim for dim, hidden in zip(stack.shape[1:], unknown[1:], strict=True)),
    ]
    with scope.reopened(inner.scope):
        growing = Value(Type(stack.dtype, [None]))
    flat, shape = loop.carry(literal([], stack.dtype), growing), loop.carry(from_sizes(empty))
    with scope.reopened(inner.scope):
        following += [
            T.cat([flat, T.reshape(row, [-1])]),
            from_sizes([to_sizes(shape[0])[0] + 1, *row.shape]),
        ]
    return lambda last: T.reshape(last[at], [largest(size, 0) for size in to_sizes(last[at + 1])])
