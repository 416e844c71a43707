"""Turns a WHILE that counts into a scan, which compiles, differentiates and can be fused.

Before: `while i < n: h = f(x[i], h); y = cat(y[:i], h[None], y[i + 1:]); i += 1`.
After: `h, y = scan(f, [h], [x[:n]])`.
"""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from bridge._builder import Block, Dim, Node, Size, T, Value, call
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import largest, smallest
from bridge._builder.operations import control
from bridge._builder.operations.control import Body
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import as_value, move_axis, to_sizes
from bridge._builder.programs.program import Rewriter


def while_loop(
    condition: Callable[..., Value], body: Body, initial: Sequence[Value], counters: Sequence[int]
) -> Sequence[Value]:
    """`counters` are the positions of the carried integers that each step raises by 1."""
    starts = {i: to_sizes(initial[i])[0] for i in counters}
    if (count := _step_count(condition, initial, starts)) is None:

        def tested(*carried: Value) -> Sequence[Value]:
            results = body(*carried)
            return condition(*results), *results

        return control.loop(tested, condition(*initial), initial)
    others = [i for i in range(len(initial)) if i not in starts]

    def after(steps: Dim, carried: Sequence[Value]) -> list[Value]:
        values = dict(zip(others, carried, strict=True))
        for i, start in starts.items():
            values[i] = T.reshape(as_value(start + steps, initial[i].dtype), initial[i].shape)
        return [values[i] for i in range(len(initial))]

    def counted(*params: Value) -> Sequence[Value]:
        results = body(*after(_number(params[-1]), params[:-1]))
        return [results[i] for i in others]

    carried = [initial[i] for i in others]
    if not carried:
        return after(count, [])
    draft = control.counted_loop(counted, count, carried)[0].args[0].args[0]
    return after(count, _Scan(draft, carried, count).results())


def _number(step: Value) -> Size:
    size = call(Tensor.item, step)
    size.nonnegative = True
    return size


def _rewriter(block: Block, *rule: Any) -> Rewriter:
    rewriter = Rewriter(*rule)
    rewriter.replaced.update((node, node) for node in block.captures)
    return rewriter


def _step_count(
    condition: Callable[..., Value], initial: Sequence[Value], starts: dict[int, Dim]
) -> Dim | None:
    """If the condition only holds counters against bounds that never change."""
    with scope.nested_scope():
        params = [
            Value(x.type if i in starts or x.dims is None else Type(x.dtype, [None] * x.ndim))
            for i, x in enumerate(initial)
        ]
        block = Block(params, [condition(*params)])
    varying: set[Node] = set(params)
    for node in block.nodes:
        varying.update([node] if varying.intersection(node.inputs) else [])
    counts, pending = [], list(block.results)
    while pending:
        test = _unreshaped(pending.pop())
        if test.op is torch.logical_and:
            pending += test.args
            continue
        if test.op not in (torch.lt, torch.le, torch.gt, torch.ge):
            return None
        counter, bound = test.args if test.op in (torch.lt, torch.le) else test.args[::-1]
        start = next((start for i, start in starts.items() if params[i] is _unreshaped(counter)), None)
        if start is None or bound in varying or bound.static_numel != 1:
            return None
        (limit,) = to_sizes(_rewriter(block).new(bound))
        counts.append(limit - start + int(test.op in (torch.le, torch.ge)))
    return largest(reduce(smallest, counts), 0)


def _unreshaped(x: Value) -> Value:
    return x.args[0] if x.op is torch.reshape else x


def _rows_of(x: Value) -> Value:
    """`x` without a reshape that only states its number of rows."""
    return x.args[0] if x.op is torch.reshape and x.args[0].dims and x.args[0].shape[1:] == x.shape[1:] else x


class _Scan:
    """Rebuilds a counted loop's body, with its reads as sequences and its writes as stacks."""

    def __init__(self, block: Block, initial: Sequence[Value], count: Dim) -> None:
        self.block, self.initial, self.count = block, initial, count
        readers = Counter(x for node in block.nodes for x in node.inputs if node.op is not Tensor.size)
        readers.update(block.results)
        with scope.reopened(block.scope):
            self.step = _number(block.params[-1])
            self.reads = {node: found for node in block.nodes if (found := self._read(node))}
            # For each carried value that the body never looks at, the row that each step adds.
            self.rows: dict[int, Value] = {}
            for i, (param, result) in enumerate(zip(block.params, block.results, strict=False)):
                if (row := self._written(param, result, initial[i], readers)) is not None:
                    self.rows[i] = row
        self.overwritten = [
            i
            for i, x in enumerate(initial)
            if not readers[block.params[i]] and x.dims is not None and x.dims == block.results[i].dims
        ]

    def _read(self, node: Node) -> tuple[Value, int] | None:
        """The outer tensor and the axis, if `node` takes this step's element of it."""
        if not node.inputs or node.inputs[0].scope is self.block.scope:
            return None
        if node.op is torch.select and node.args[2] is self.step:
            return node.args[0], node.args[1]
        if node.op is operator.getitem and node.args[1] == (slice(self.step, self.step + 1),):
            return node.args[0], 0
        return None

    def _written(self, table: Value, result: Value, first: Value, readers: Counter[Node]) -> Value | None:
        size, joined = table.shape[0] if table.dims else None, _rows_of(result)
        fits = size is not None and (
            first.shape[0] == self.count
            or (isinstance(size, int) and isinstance(self.count, int) and self.count <= size)
        )
        if fits and result.op is torch.index_put and readers[table] == readers[result] == 1:  # of a list
            target, (at, *more), row, *adds = result.args
            is_step = not more and at.items is not None and at.items.tolist() == [self.step]
            return row if target is table and is_step and not any(adds) else None
        if not fits or readers[table] != 2:
            return None
        if joined.op is not torch.cat or len(joined.args[0]) != 3 or joined.args[1] % joined.ndim:
            return None
        head, row, tail = joined.args[0]
        if row.shape[0] != 1 or any(readers[x] != 1 for x in (result, joined, head, tail)):
            return None
        head, tail, size = _rows_of(head), _rows_of(tail), table.shape[0]
        if any(
            x.op is not operator.getitem or x.args[0] is not table or readers[x] != 1 for x in (head, tail)
        ):
            return None
        # DYNAMIC_UPDATE_SLICE holds the position inside the table, which changes nothing if all steps fit.
        for at in (self.step, smallest(self.step, size - 1)):
            ends = [(slice(at + 1, stop),) for stop in (None, at + 1 + (size - (at + 1)))]
            if head.args[1] == (slice(None, at),) and tail.args[1] in ends:
                return row
        return None

    def results(self) -> list[Value]:
        block, count, initial = self.block, self.count, self.initial
        stacked = [*self.rows, *self.overwritten]
        kept = [i for i in range(len(initial)) if i not in stacked]
        sources = list(dict.fromkeys(self.reads.values()))
        sequences = [_first_rows(move_axis(x, axis, 0), count) for x, axis in sources]

        def body(*params: Value) -> Sequence[Value]:
            elements = dict(zip(sources, params[len(kept) :], strict=False))
            # Without a counter among the sequences, what would use it is dead code.
            step = params[-1] if len(params) > len(kept) + len(sources) else Value(block.params[-1].type)

            def rule(rewriter: Rewriter, node: Node) -> Any:
                if node in self.reads:
                    element = elements[self.reads[node]]
                    return element if node.op is torch.select else element[None]
                if node is self.step:
                    return _number(step)
                # The rest takes the step as a tensor where it can: reading its number breaks compiling.
                if node.op is torch.full and node.args == ((), self.step):
                    return step
                if node.op is torch.select and node.args[2] is self.step:
                    return gather(rewriter.new(node.args[0]), node.args[1], step)
                return None

            rewriter = _rewriter(block, rule)
            carried = dict(zip(kept, params, strict=False))
            results = rewriter.inline(block, [*(carried.get(i, x) for i, x in enumerate(initial)), step])
            rows = [rewriter.new(row)[0] for row in self.rows.values()]
            return [*(results[i] for i in kept), *rows, *(results[i] for i in self.overwritten)]

        def run(*more: Value) -> Sequence[Value]:
            return control.scan(body, [initial[i] for i in kept], [*sequences, *more])

        results = run(T.arange(count))
        if sequences and not _uses(results[0].args[0].args[0], -1):
            results = run()
        last = dict(zip([*kept, *stacked], results, strict=True))
        for i in self.rows:
            last[i] = last[i] if initial[i].shape[0] == count else T.cat([last[i], initial[i][count:]])
        for i in self.overwritten:
            last[i] = (last[i] if isinstance(count, int) and count else T.cat([initial[i][None], last[i]]))[
                -1
            ]
        return [last[i] for i in range(len(initial))]


def _first_rows(x: Value, count: Dim) -> Value:
    return x if x.shape[0] == count else T.reshape(x[:count], [count, *x.shape[1:]])


def _uses(block: Block, position: int) -> bool:
    param = block.params[position]
    return param in block.results or any(param in node.inputs for node in block.nodes)
