"""Computes the nodes of a scan's body outside it: once, for all steps at once, or else in a smaller scan."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._builder import Constant, Dim, Node, Size, T, Value, call, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import map_nodes
from bridge._builder.graph.sizes import agree
from bridge._builder.operations import control
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import as_value, cast, move_axis
from bridge._passes.recognition.contents import INDICES, is_all_zero
from bridge._passes.recognition.graph import in_order
from bridge._passes.recognition.loops import Loop, is_impure
from bridge._passes.recognition.plan import PlannedRewriter
from bridge._passes.recognition.sequences import Varying, over_time, repeated, taken
from bridge._runtime import training

_ON_TENSORS = {operator.add: torch.add, operator.sub: torch.sub, operator.mul: torch.mul}


class Timeline:
    def __init__(self, loop: Loop, rewriter: PlannedRewriter) -> None:
        self.loop, self.rewriter = loop, rewriter
        self.sequences: dict[Node, Value] = {
            element: rewriter.new(sequence) for element, sequence in loop.projections.sequences.items()
        }
        self.steps: Dim = agree(*(x.shape[0] for x in self.sequences.values()))
        self._fixed: set[Node] = set()  # the same on every step, and recorded in the rewriter
        self._stuck: set[Node] = set()  # only a loop can compute them
        self._numbers: dict[Node, Value] = {}  # every step's value of a size that varies
        self._seen: set[Node] = set(self.sequences)
        for param, following in loop.following.items():
            if _is_counter(param, following):
                self.provide(param, self._counted(param, following.args[1]))

    def provide(self, node: Node, result: Any) -> None:
        """Gives the sequence of a value, or the one value of a size."""
        self._seen.add(node)
        self._stuck.discard(node)
        if isinstance(node, Size):
            self._fixed.add(node)
            self.rewriter.replaced[node] = result
        else:
            self.sequences[node] = result

    def fixed(self, x: Value) -> Any:
        """`x` outside the loop, or None if it varies."""
        self._advance([x])
        return self.rewriter.new(x) if self._is_fixed(x) else None

    def sequence(self, x: Value) -> Value:
        if (fixed := self.fixed(x)) is not None:
            return repeated(fixed, self.steps)
        if x not in self.sequences:
            self.provide(x, self._scan([], [x])[0])
        return self.sequences[x]

    def finish(self, params: Sequence[Value], stacks: Sequence[Value]) -> list[Value]:
        """The last value of each carried param, and then each stack, with at most one loop for them all."""
        self._advance([*(self.loop.following[param] for param in params), *stacks])
        last = {param: value for param in params if (value := self._last(param)) is not None}
        carried, looped = [p for p in params if p not in last], [x for x in stacks if x in self._stuck]
        if carried or looped:
            results = self._scan(carried, looped)
            last |= zip(carried, results, strict=False)
            for x, result in zip(looped, results[len(carried) :], strict=True):
                self.provide(x, result)
        return [*(last[param] for param in params), *map(self.sequence, stacks)]

    def _last(self, param: Value) -> Value | None:
        following, initial = self.loop.following[param], self.rewriter.new(self.loop.initial[param])
        if following is param:
            return initial
        if following in self._stuck or following.dims is None:
            return None
        sequence = self.sequence(following)
        if isinstance(self.steps, int):
            return sequence[-1] if self.steps else initial
        return T.cat([initial[None], sequence[-1:]])[-1] if param.dims == initial.dims else None

    def _counted(self, param: Value, increment: Value) -> Value:
        start = self.rewriter.new(self.loop.initial[param])
        counts = T.reshape(cast(T.arange(self.steps), param.dtype), [self.steps, *param.shape]) * increment
        return counts if is_all_zero(start) else counts + start

    def _is_fixed(self, node: Node) -> bool:
        return node in self._fixed or node.scope is not self.loop.body.scope

    def _advance(self, targets: Sequence[Node]) -> None:
        for node in in_order(targets, self.loop.needs, self._seen):
            self._seen.add(node)
            if not self._is_fixed(node):
                with scope.labelled(node.label):
                    self._place(node)

    def _place(self, node: Node) -> None:
        if isinstance(node, Value) and (noise := self._all_draws(node)) is not None:
            self.sequences[node] = noise
        elif node.op is None or is_impure(node):
            self._stuck.add(node)
        elif all(map(self._is_fixed, self.loop.needs(node))):
            self.rewriter.record_one(node)
            self._fixed.add(node)
        elif node.op is Tensor.size and node.args[0] in self.sequences:
            x, axis = node.args
            self.provide(node, self.sequences[x].shape[axis % x.ndim + 1])
        elif isinstance(node, Value) and (sequence := self._all_steps(node)) is not None:
            self.sequences[node] = sequence
        else:
            self._stuck.add(node)
            if isinstance(node, Size) and (numbers := self._all_numbers(node)) is not None:
                self._numbers[node] = numbers

    def _all_draws(self, node: Value) -> Value | None:
        """A random call on all the steps at once, each with a draw of its own."""
        if node.op not in (*vocabulary.RANDOM, training.dropout) or node.dims is None:
            return None
        x, *options = node.args
        if x in self._stuck:
            return None
        if node.op is training.dropout:
            options[1] = [axis + 1 for axis in options[1]]
        return call(node.op, self.sequence(x), *options)

    def _all_steps(self, node: Value) -> Value | None:
        if node.op is torch.full and not node.args[0]:
            return self._numbers.get(node.args[1])
        if node.op in (torch.select, operator.getitem) and (read := self._read(node)) is not None:
            return read
        if not self._stuck.isdisjoint(node.inputs):
            return None

        def argument(x: Node) -> Any:
            return Varying(self.sequences[x]) if x in self.sequences else self.rewriter.new(x)

        return over_time(node, map_nodes(node.args, argument), self.steps)

    def _read(self, node: Value) -> Value | None:
        """Every step of `x[i]`, where `x` is fixed and `i` is a size or a tensor that varies."""
        x = node.args[0]
        if not isinstance(x, Value) or not self._is_fixed(x):
            return None
        if node.op is torch.select:
            _, axis, index = node.args
            return taken(self.rewriter.new(x), axis, self._numbers[index]) if index in self._numbers else None
        *whole, index = node.args[1]
        axis = len(whole)
        if whole != [slice(None)] * axis or not isinstance(index, Value) or index not in self.sequences:
            return None
        if index.dims == (1,):
            return T.unsqueeze(taken(self.rewriter.new(x), axis, self.sequences[index][:, 0]), axis + 1)
        return move_axis(gather(self.rewriter.new(x), axis, self.sequences[index]), axis, 0)

    def _all_numbers(self, size: Size) -> Value | None:
        if size.op is Tensor.item:
            return self.sequences.get(size.args[0])
        if size.op not in _ON_TENSORS or any(
            x in self._stuck and x not in self._numbers for x in size.inputs
        ):
            return None
        operands = [
            self._numbers[x] if x in self._numbers else as_value(self.rewriter.new(x), torch.int64)
            for x in size.args
        ]
        return call(_ON_TENSORS[size.op], *operands)

    def _scan(self, finals: Sequence[Value], stacks: Sequence[Value]) -> list[Value]:
        loop, rewriter = self.loop, self.rewriter
        self._advance(
            [x for x in loop.reach([*finals, *stacks], self._ready()) if x.scope is loop.body.scope]
        )
        ready = self._ready()
        region = loop.reach([*stacks, *(loop.following[param] for param in finals)], ready)
        carried = [*finals, *(p for p in loop.following if p in region and p not in finals)]
        results = [*(loop.following[param] for param in carried), *stacks]
        wanted = loop.frontier(results, ready)
        elements = [x for x in self.sequences if x in wanted and x not in carried]

        def body(*arguments: Value) -> Sequence[Value]:
            rewriter.replaced.update(zip([*carried, *elements], arguments, strict=False))
            rewriter.record(loop.body, results, ready | set(carried))
            return rewriter.new(results)

        sequences = [self.sequences[x] for x in elements] or [T.arange(self.steps)]
        scanned = control.scan(body, rewriter.new([loop.initial[param] for param in carried]), sequences)
        return [*scanned[: len(finals)], *scanned[len(carried) :]]

    def _ready(self) -> set[Node]:
        return self._fixed | self.sequences.keys()


def _is_counter(param: Value, following: Value) -> bool:
    steps = (
        following.op is torch.add and following.args[0] is param and isinstance(following.args[1], Constant)
    )
    return steps and param.dims in ((), (1,)) and param.dtype in INDICES
