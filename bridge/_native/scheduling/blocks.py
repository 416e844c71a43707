"""Walks a program's blocks, and gives each node to its rule or to torch."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from bridge._builder.graph.constants import number_in
from bridge._builder.graph.nodes import Block, Constant, Node, Results, Value, map_nodes
from bridge._builder.programs.emit import to_function
from bridge._builder.vocabulary import CONVS
from bridge._native import stages, tensors, upsampling  # noqa: F401  (its rule)
from bridge._native.extents import Extent, Int, usual
from bridge._native.scheduling import elementwise, indexing, layers, quantization  # noqa: F401  (their rules)
from bridge._native.scheduling.fusion import shared_values
from bridge._native.scheduling.movement import Padded, written
from bridge._native.scheduling.rules import RULES, Call, native, why_not_held, why_not_native
from bridge._native.scheduling.schedule import Schedule
from bridge._native.sizing import Known, shape_of
from bridge._native.strands import Strands
from bridge._native.tensors import Formula, Tensor, View
from bridge._processor.target import Target
from bridge._runtime.control_flow import If, Scan, While
from bridge._runtime.integer import integer_conv

_TORCH_CYCLES = 10_000  # a guess for each call
_UNBOUNDED = 2**62
_ROWS_THAT_REPAY_TURNING = 64


class TorchStep(NamedTuple):
    """Calls that run in torch. A value is in the arena, or else it stays in Python under its number."""

    function: fx.GraphModule | stages.Stage
    inputs: Sequence[View | Extent | int]
    results: Sequence[View | int]


class Walker(Schedule):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.values: dict[Node, Any] = {}  # a tensor, a `Padded`, a tuple of tensors, or a number in Python
        self.steps: list[TorchStep] = []
        self.native_calls, self.strands = 0, Strands(self)
        self.torch_calls: Counter[tuple[str, str]] = Counter()  # by name and reason

    def tensor(self, node: Node) -> Any:
        if isinstance(node, Known):
            return node.extent
        if node not in self.values:
            assert isinstance(node, Constant)
            self.values[node] = tensors.constant(node.tensor.detach().numpy())
        if isinstance(self.values[node], Padded):
            self.values[node] = written(self, self.values[node])
        return self.values[node]

    def in_python(self, node: Node) -> int:
        self.values[node] = node.serial
        return node.serial

    def block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Its results, which may be formulas."""
        self.values.update(zip(block.params, arguments, strict=True))
        captured = {x: self.values[x] for x in block.captures if x in self.values}
        reasons: dict[Node, str] = {}
        for node in block.nodes:
            if reason := reasons.get(node.args[0]) if _is_part(node) else why_not_native(node):
                reasons[node] = reason
        shared = shared_values(block, reasons)
        last_reader = {x: node for node in block.nodes for x in node.inputs} | dict.fromkeys(block.results)
        for in_torch, nodes in groupby(self.strands.ordered(block.nodes, reasons), reasons.__contains__):
            if in_torch:
                for part in stages.split(list(nodes)):
                    self._in_torch(part, reasons, last_reader)
                continue
            for node in nodes:
                self.values[node] = self._natively(node)
                if node in shared and isinstance(self.tensor(node), Formula):
                    self.values[node] = self.shared(self.values[node])
        # A result that torch alone can hold goes through it, even if it is a constant.
        for result in block.results:
            if result not in self.values and why_not_held(result):
                self._in_torch([], reasons, last_reader, [result])
        results = [self.tensor(result) for result in block.results]
        self.values |= captured  # a copy that was made in their place exists only if this block has run
        return results

    def _natively(self, node: Any) -> Any:
        if _is_part(node):
            return self.values[node.args[0]][node.args[1]]
        self.native_calls += 1
        call = Call(node.op, node.dtype, shape_of(node)) if isinstance(node, Value) else node
        pending = self.values.get(node.args[0]) if node.op in (*CONVS, integer_conv) else None
        zero = number_in(node.args[2]) if node.op is integer_conv else 0
        if isinstance(pending, Padded) and pending.value == zero:
            return RULES[node.op](self, call, pending, *map_nodes(node.args[1:], self.tensor))
        options = {} if node.op in (Scan, While) else map_nodes(node.kwargs, self.tensor)
        return RULES[node.op](self, call, *map_nodes(node.args, self.tensor), **options)

    def _in_torch(
        self,
        nodes: list[Node],
        reasons: dict[Node, str],
        last_reader: dict[Node, Any],
        more: Sequence[Node] = (),
    ) -> None:
        inside = set(nodes)
        inputs = [x for node in nodes for x in node.inputs if x not in inside and not isinstance(x, Constant)]
        inputs = list(dict.fromkeys(inputs))
        results = [*(x for x in nodes if x in last_reader and last_reader[x] not in inside), *more]
        given = [self._for_torch(x) for x in inputs]
        made = [self.in_python(x) if why_not_held(x) else _new_like(x) for x in results]
        self.values.update(zip(results, made, strict=True))
        self.main.call_host(len(self.steps), [x for x in (*given, *made) if isinstance(x, View)])
        self.main.cycles += _TORCH_CYCLES * len(nodes)
        if stages.is_stage(inputs, nodes, results):
            self.steps.append(TorchStep(stages.Stage(self.target, inputs, nodes, results), given, made))
            return
        self.steps.append(TorchStep(to_function(inputs, nodes, results), given, made))
        self.torch_calls.update((node.op_name, reasons[node]) for node in nodes if not _is_part(node))

    def _for_torch(self, node: Node) -> View | Extent | int:
        """Contiguous, as most calls get it in an eager module."""
        if isinstance(x := self.tensor(node), int | Extent):
            return x
        in_arena = isinstance(x, View) and x.buffer.data is None and x.buffer.argument is None
        is_ready = in_arena and x == tensors.dense(x.buffer, x.dtype, x.shape)
        return x if is_ready else self.copy(x, range(len(x.shape)))

    def hold_captures(self, *blocks: Block) -> None:
        """Or a body would compute them in each step, or in one branch alone."""
        for node in (node for block in blocks for node in block.captures if node in self.values):
            if isinstance(self.tensor(node), Formula):
                self.values[node] = self.shared(self.values[node])


def _is_part(node: Node) -> bool:
    return node.op is operator.getitem and isinstance(node.args[0], Results)


def _unless_steady(*arguments: Any, **_: Any) -> str | None:
    blocks = [x for x in arguments if isinstance(x, Block)]
    return next(
        filter(None, (why_not_held(x) for block in blocks for x in (*block.params, *block.results))), None
    )


@native(If, unless=_unless_steady, takes_empty=True)
def _if(s: Walker, node: Results, condition: Tensor, then: Block, otherwise: Block) -> Sequence[View]:
    s.hold_captures(then, otherwise)
    results = [_new_like(x) for x in node.values]

    def branch(block: Block) -> None:
        s.assign(list(zip(results, s.block(block, []), strict=True)))

    s.main.branch(s.held(condition), lambda: branch(then), lambda: branch(otherwise))
    return results


@native(Scan, unless=_unless_steady)
def _scan(
    s: Walker, node: Results, body: Block, carried: Sequence[Tensor], sequences: Sequence[Tensor]
) -> Sequence[Tensor]:
    s.hold_captures(body)
    rows, steps = s.strands.held(node, sequences), sequences[0].shape[0]
    if steps == 1:
        results = s.block(body, [*map(s.shared, carried), *(tensors.selected(x, 0, 0) for x in rows)])
        formulas = [x for x in results if isinstance(x, Formula)]
        results = tensors.substituted(results, dict(zip(formulas, s.copies(formulas), strict=True)))
        return [
            *results[: len(carried)],
            *(tensors.broadcast(x, (1, *x.shape)) for x in results[len(carried) :]),
        ]
    results = [_new_like(x) for x in node.values]
    slots, stacks = results[: len(carried)], results[len(carried) :]
    s.assign(list(zip(slots, carried, strict=True)))
    for stack in stacks:
        s.main.touch(stack.buffer)

    _turn_live_weights(s, body, steps)

    def step(counter: str) -> None:
        values = s.block(body, [*slots, *(x.row(counter) for x in rows)])
        s.assign(list(zip([*slots, *(stack.row(counter) for stack in stacks)], values, strict=True)))

    s.strands.loop(node, steps, step)
    return results


def _turn_live_weights(s: Walker, body: Block, steps: Int) -> None:
    """Weights that are not packed are laid out once for all steps, if several rows meet them in each."""
    for x, weight, *_ in (node.args for node in body.nodes if node.op is F.linear):
        if weight in body.captures and isinstance(w := s.values.get(weight), View) and not w.is_stored:
            rows, outputs = usual(math.prod(shape_of(x)[:-1])), usual(w.shape[0])
            if rows > 2 and rows * usual(steps) >= _ROWS_THAT_REPAY_TURNING and outputs >= s.target.lanes:
                s.values[weight] = w if w.strides[0] == 1 else s.copy(w, [1, 0])


@native(While, unless=_unless_steady)
def _while(
    s: Walker, node: Results, body: Block, condition: Tensor, carried: Sequence[Tensor]
) -> Sequence[View]:
    s.hold_captures(body)
    slots = [tensors.new((), torch.bool), *map(_new_like, node.values)]
    s.assign(list(zip(slots, [condition, *carried], strict=True)))
    s.main.loop(
        _UNBOUNDED, lambda _: s.assign(list(zip(slots, s.block(body, slots[1:]), strict=True))), slots[0]
    )
    return slots[1:]


def _new_like(x: Any) -> View:
    return tensors.new(shape_of(x), x.dtype)
