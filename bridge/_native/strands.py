"""Independent loops run side by side: the directions of a layer, and the halves of its batch."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

import torch

from bridge._builder.graph.nodes import Block, Node, Results
from bridge._builder.operations import recurrent
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.recorder.record import T
from bridge._calls import GruCall, LstmCall
from bridge._native import tensors
from bridge._native.emitters.functions import Kernel, Pointer
from bridge._native.emitters.sharing import Index, Shareable, steps_over, threads_in
from bridge._native.extents import Int, smallest, usual
from bridge._native.scheduling.main_function import CYCLES_BETWEEN_POLLS, FAILED, MainFunction
from bridge._native.scheduling.rules import why_not_native
from bridge._native.scheduling.schedule import Schedule
from bridge._native.tensors import Tensor, View
from bridge._processor.team import LEAST_SHARED_CYCLES
from bridge._runtime import recurrent_ops
from bridge._runtime.control_flow import Scan

Step = Callable[[str], None]  # takes the step's register

_LAYERS: dict[Any, Any] = {recurrent_ops.lstm: LstmCall, recurrent_ops.gru: GruCall}
_ROW_AXES = {"x": 1, "h0": 1, "c0": 1, "lengths": 0, "mask": 1, "x_noise": 3, "h_noise": 2}
_LEAST_ROWS = 4  # in a group; fewer would wait for the weights, which is a loss on one thread
_LEAST_LAYER_WORK = 8_000_000  # multiply-adds
# A longer step does as well by sharing each kernel, which any number of threads can.
_MOST_STEP_WORK, _MOST_STEP_CYCLES = 2_000_000, 200_000


def with_rows_apart(program: Program) -> Program:
    """A layer whose steps are too short to share becomes one for each half of its batch."""

    def rule(rewriter: Rewriter, node: Node) -> Any:
        if not _has_rows_to_share(node):
            return None
        layer = _LAYERS[node.op](*rewriter.new(node.args), **rewriter.new(node.kwargs))
        half, halves = layer.x.shape[1] // 2, []
        for rows in (slice(half), slice(half, None)):
            given = ((name, getattr(layer, name, None), axis) for name, axis in _ROW_AXES.items())
            cut = {name: x[*[slice(None)] * axis, rows] for name, x, axis in given if x is not None}
            halves.append(recurrent.record(node.op, layer._replace(**cut)))
        return tuple(T.cat(parts, 1) for parts in zip(*halves, strict=True))

    return rewrite(program, rule) if any(map(_has_rows_to_share, program.body.walk())) else program


def _has_rows_to_share(node: Node) -> bool:
    if node.op not in _LAYERS:
        return False
    layer = _LAYERS[node.op](*node.args, **node.kwargs)
    (steps, rows, _), weights = layer.x.shape, layer.w_hh[0].static_numel
    if len(layer.w_hh) > 1 or not isinstance(rows, int) or rows < 2 * _LEAST_ROWS or not weights:
        return False
    given = ((getattr(layer, name, None), axis) for name, axis in _ROW_AXES.items())
    is_long = not isinstance(steps, int) or steps * rows * weights >= _LEAST_LAYER_WORK
    is_whole = all(x is None or (x.ndim > axis and x.shape[axis] == rows) for x, axis in given)
    return is_long and is_whole and rows * weights <= _MOST_STEP_WORK


class Strands:
    """Holds each scan's loop back until the last of its group is ready."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._followed = schedule, set[Node]()
        self._starts, self._steps = list[Callable[[], None]](), list[Step]()

    def ordered(self, nodes: Sequence[Node], in_torch: Container[Node]) -> list[Node]:
        """With independent scans of one length next to each other. Nothing moves past a call in torch."""
        done, group, postponed = list[Node](), list[Node](), dict[Node, None]()
        for node in (*nodes, None):
            is_strand = node is not None and node not in in_torch and _can_be_strand(node)
            waits = node is not None and any(x in group or x in postponed for x in node.inputs)
            joins = is_strand and group and not waits and _length(node) == _length(group[0])
            if node is None or node in in_torch or (isinstance(node, Results) and not joins):
                self._followed.update(group[:-1])
                done, group, postponed, waits = [*done, *group, *postponed], [], {}, False
            if node is not None:
                (group.append if is_strand else postponed.setdefault if waits else done.append)(node)
        return done

    def held(self, scan: Node, sequences: Sequence[Tensor]) -> list[View]:
        """The thread that runs a strand also computes its sequences, which then lie in its own cache."""
        s = self._schedule
        if scan not in self._followed and not self._steps:
            return list(map(s.held, sequences))
        views = [
            x if isinstance(x, View) else tensors.new(x.shape, x.dtype, s.order_of(x)) for x in sequences
        ]

        def start() -> None:
            for y, x in zip(views, sequences, strict=True):
                if y is not x:
                    s.write([(y, x)])

        self._starts.append(start)
        return views

    def loop(self, scan: Node, count: Int, step: Step) -> None:
        self._steps.append(step)
        if scan in self._followed:
            return
        s, starts, steps, self._starts, self._steps = self._schedule, self._starts, self._steps, [], []
        if len(steps) == 1:
            return s.main.loop(count, step)
        _Task(s, starts).run(1, is_fine_grained=False)
        return _side_by_side(s, count, steps)


def _can_be_strand(node: Node) -> bool:
    """A helper thread cannot call torch, nor be interrupted."""
    if node.op is not Scan or _length(node) == 1:
        return False
    inside = node.args[0].nodes
    return not any(why_not_native(x) or any(isinstance(y, Block) for y in x.args) for x in inside)


def _length(scan: Any) -> Any:
    return scan.args[2][0].shape[0]


def _side_by_side(s: Schedule, count: Int, steps: Sequence[Step]) -> None:
    """A stretch of steps at a time, so that the caller can notice an interrupt between them."""
    main, stretch = s.main, tensors.new([2], torch.int64)  # its first step, and how many it has

    def strand(step: Step) -> None:
        code = s.main.code
        first, length = (s.main.scalar(tensors.selected(stretch, 0, i)) for i in range(2))
        code.repeat(length, lambda counter, _: step(code.emit(f"add i64 {first}, {counter}")))

    task = _Task(s, [partial(strand, step) for step in steps])
    before, most = main.cycles, int(CYCLES_BETWEEN_POLLS / (task.cycles + 1)) + 1

    def run(counter: str) -> None:
        code = main.code
        start = code.emit(f"mul i64 {counter}, {most}")
        left = code.emit(f"sub i64 {code.integer(count)}, {start}")
        some = code.emit(f"select i1 {code.emit(f'icmp slt i64 {left}, {most}')}, i64 {left}, i64 {most}")
        for i, operand in enumerate((start, some)):
            code.store(code.splat(operand, 1), main.pointer(stretch).plus(i), 1, 1)
        task.run(smallest(count, most), task.cycles < _MOST_STEP_CYCLES * len(steps))
        main.cycles = before + CYCLES_BETWEEN_POLLS

    main.loop(steps_over(count, most), run)
    main.cycles = before + task.cycles * usual(count)


class _Task(MainFunction):
    """Calls kernels as the main function does, but is one itself, with a pointer for each buffer."""

    code: Shareable

    def __init__(self, s: Schedule, units: Sequence[Callable[[], None]]) -> None:
        """Each unit schedules its own work."""
        super().__init__()
        self.code, self._main, self._kernels = Shareable(LEAST_SHARED_CYCLES, 1), s.main, s.main._kernels
        self.code.register = "%t"  # a view may be shifted by the main function's registers and by its own
        self._bases, self._is_sound = dict[View, int](), s.copy(tensors.filled(True, torch.bool))
        self._actual_cycles: Int = 0  # at the call's sizes

        def unit(index: Index, number: int = 0) -> None:
            if number < len(units):
                is_mine = self.code.emit(f"icmp eq i64 {index}, {number}")
                self.code.branch(is_mine, units[number], lambda: unit(index, number + 1))

        s.main = self
        self.code.loops([len(units)], lambda indices: unit(indices[0]))
        self.code.lines.insert(1, f"%arguments = alloca i64, i32 {self._most_operands}")
        s.main = self._main

    def run(self, repeats: Int, is_fine_grained: bool) -> None:
        """Long kernels can use more threads than there are units, and then the units take turns."""
        main, kernel = self._main, Kernel(self.code, list(self._bases), self.cycles)

        def call(cycles: Int) -> None:
            self.code.cycles = cycles
            main.call(kernel)

        together = partial(call, self._actual_cycles * repeats)
        if is_fine_grained:
            together()
        else:
            is_spare = main.code.emit(f"icmp sgt i64 {threads_in(main.code)}, {self.code.units}")
            main.code.branch(is_spare, lambda: call(0), together)
            main.cycles -= self.cycles
        main.require(main.scalar(self._is_sound))

    def call(self, kernel: Kernel) -> None:
        super().call(kernel)
        self._actual_cycles += getattr(kernel.function, "cycles", 0)

    def call_host(self, step: int, views: Sequence[View] = ()) -> None:
        """Only a poll comes here."""

    def require(self, condition: str, status: object = FAILED) -> None:
        good, bad = self.code.label(), self.code.label()
        self.code.enter(bad, f"br i1 {condition}, label %{good}, label %{bad}")
        self.code.lines.append(f"store i8 0, ptr {self.pointer(self._is_sound).name}")
        self.code.enter(good, "ret void")

    def pointer(self, view: View) -> Pointer:
        own = [shift for shift in view.shifts if shift[0].startswith(self.code.register)]
        base = View(view.buffer, view.dtype, (), (), 0, tuple(x for x in view.shifts if x not in own))
        pointer = Pointer(f"%p{self._bases.setdefault(base, len(self._bases))}", view.dtype, view.offset)
        for register, stride in own:
            pointer = self.code.shifted(pointer, register, stride)
        return pointer

    def _entry(self, index: int) -> str:
        return "%given"
