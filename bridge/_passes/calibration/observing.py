"""Runs a program on the calibration batches, and shows chosen values to functions as they are computed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Block, Constant, Node, Value, vocabulary
from bridge._builder.operations import recurrent
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, Rewriter
from bridge._builder.recorder.record import add_node
from bridge._calls import LstmCall
from bridge._errors import BridgeError
from bridge._passes.calibration.ranges import Histogram
from bridge._passes.calibration.sites import Plan, Site, blocks_of
from bridge._runtime import reference
from bridge._runtime.state import State

# One gets a value, or the arguments of a call that has several results, or nothing as a block starts.
Watchers = Mapping[Any, Sequence[Callable[..., Any]]]
_SOFTMAX_REACH = 10.0  # a logit this far below the best has no share that 16 bits could hold


class Batch(NamedTuple):
    args: tuple[Any, ...]
    named: dict[str, Any]


class Runner:
    """It carries state from one batch to the next, and starts afresh where the batch size changes."""

    def __init__(self, program: Program, watchers: Watchers) -> None:
        self._module = to_module(_Watching(watchers).program(program))
        self._passed = [] if program.keeps_state else [slot.name for slot in program.state]
        self._inputs, self._state = len(program.inputs), dict[str, Tensor]()
        for holder in self._module.modules():
            if isinstance(holder, State) and program.keeps_state:
                holder.register_forward_pre_hook(_fitting)

    def __call__(self, batch: Batch) -> tuple[Tensor, ...]:
        carried = self._state if len(batch.args) <= self._inputs else {}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self._module(*batch.args, **carried | batch.named)
        results = results if isinstance(results, tuple) else (results,)
        self._state = dict(zip(self._passed, results[len(results) - len(self._passed) :], strict=True))
        return results


def _fitting(holder: Any, args: Any) -> None:
    if holder.value.shape != args[0]:
        holder.reset()


class _Watching(Rewriter):
    def __init__(self, watchers: Watchers) -> None:
        super().__init__()
        self._watchers = watchers

    def inline(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        self._show(block)
        for param, x in zip(block.params, arguments, strict=True):
            self._show(param, x)
        return super().inline(block, arguments)

    def copy(self, node: Node) -> Any:
        if isinstance(result := super().copy(node), Value):
            self._show(node, result)
        elif node in self._watchers:
            self._show(node, *self.new(node.args), **self.new(node.kwargs))
        return result

    def _show(self, node: Node | Block, *args: Any, **kwargs: Any) -> None:
        def watch(*args: Any, **kwargs: Any) -> None:
            for watcher in self._watchers[node]:
                watcher(*args, **kwargs)

        if node in self._watchers:
            add_node(watch, args, kwargs, None)


class Mean:
    """Of each channel that a layer reads."""

    def __init__(self, axis: int) -> None:
        self._axis, self._count = axis, 0
        self._sum = torch.zeros((), dtype=torch.float64)

    def add(self, x: Tensor) -> None:
        others = [axis for axis in range(x.ndim + 1) if axis != self._axis % x.ndim + 1]
        self._sum = self._sum + x[None].sum(others)
        self._count += x.numel() // max(x.shape[self._axis], 1)

    @property
    def value(self) -> Tensor:
        return (self._sum / max(self._count, 1)).float().nan_to_num(0.0, 0.0, 0.0)


class Observations:
    """What `plan` needs to know beyond the histograms of its sites, which are filled too."""

    def __init__(self, plan: Plan, batches: Iterable[Batch]) -> None:
        self.means: dict[Node, Mean] = {}  # of each layer's input
        self.recurred: dict[Node, Mean] = {}  # of each LSTM's h
        self.gates: dict[Node, list[Histogram]] = {}  # of each LSTM with layer norm, before that
        self.reached: set[Block] = {plan.program.body}
        watchers: dict[Any, list[Callable[..., Any]]] = defaultdict(list)
        for site in plan.sites:
            for x in dict.fromkeys(site.watched):
                if isinstance(x, Constant):
                    site.seen.add(x.tensor)
                else:
                    watchers[x].append(partial(_add, site))
        for node in plan.program.body.walk():
            for block in blocks_of(node):
                watchers[block].append(partial(self.reached.add, block))
            if node in plan.cells:
                a, (h, c) = recurrent.arguments_of(node), plan.cells[node]
                self.gates[node] = [Histogram() for _ in a.gates if a.norm_gain]
                self.recurred[node] = Mean(-1)
                watchers[node].append(partial(_look_inside, h, c, self.recurred[node], self.gates[node]))
            if node in plan.cells or node.op in (functional.linear, *vocabulary.CONVS):
                self.means[node] = Mean(1 if node.op in vocabulary.CONVS else -1)
                watchers[node.args[0]].append(self.means[node].add)
        run = Runner(plan.program, watchers)
        for number, batch in enumerate(batches):
            try:
                results = run(batch)
            except (BridgeError, RuntimeError, IndexError) as error:
                raise BridgeError(f"calibration batch {number}: {error}") from error
            if any(y.isnan().any() for y in results):
                raise BridgeError(f"calibration batch {number}: the float model gives NaN")


def _add(site: Site, x: Tensor) -> None:
    if site.reader is torch.softmax and x.numel():
        x = x.maximum(x.amax(-1, keepdim=True) - _SOFTMAX_REACH)
    site.seen.add(x)


def _look_inside(h: Site, c: Site, mean: Mean, gates: list[Histogram], /, *args: Any, **kwargs: Any) -> None:
    """Every step's state counts, also where the model reads only the last."""
    call = LstmCall(*args, **kwargs)
    tape = call.x.new_empty(1, *call.x.shape[:2], sum(call.tape_widths))
    y, _, last = reference.lstm(call, tape)
    _, sums, cells, _ = tape.split(call.tape_widths, -1)
    for seen, x in ((h.seen, y), (mean, y), (c.seen, cells), (c.seen, last)):
        seen.add(x)
    peeping = call.peephole[0].abs().max() * max(map(abs, c.seen.extremes())) if call.peephole else 0.0
    for seen, part in zip(gates, sums.chunk(len(call.gates), -1), strict=False):
        seen.add(part.abs() + peeping)
