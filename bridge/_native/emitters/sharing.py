"""A kernel whose outer loops threads can share. They are counted through as one range of units."""

import math
from collections.abc import Callable, Sequence

import torch

from bridge._native.emitters.functions import Axis, Carried, Function, Pointer, Pointers
from bridge._native.extents import Int, bounds, usual
from bridge._processor.team import LEAST_SHARED_CYCLES
from bridge._vectors.lanes import Lanes

Index = int | str  # of a loop: 0, or its counter's register
_ENOUGH_UNITS = 128
_FRACTION = 256  # of a cycle, to which the time of one operation is known

# Runs `task(arguments, first, end, team)` over all of the units, on the team if the job is long. A task gets
# the team only if it runs alone.
TOGETHER = f"""
define internal void @together(ptr %team, ptr %task, ptr %arguments, i64 %units, i64 %cycles) #0 {{
  %is_long = icmp sge i64 %cycles, {LEAST_SHARED_CYCLES}
  %has_team = icmp ne ptr %team, null
  %shares = and i1 %is_long, %has_team
  br i1 %shares, label %shared, label %alone
shared:
  %share = load ptr, ptr %team
  tail call void %share(ptr %team, ptr %task, ptr %arguments, i64 %units, i64 %cycles)
  ret void
alone:
  tail call void %task(ptr %arguments, i64 0, i64 %units, ptr %team)
  ret void
}}"""


class Shareable(Function):
    """It becomes a task if it can be long enough. Its units must not read what other units write."""

    def __init__(self, cycles: float, operations: Int) -> None:
        """The time is `cycles` at the usual sizes, and follows the count of `operations`."""
        super().__init__()
        self.units: Int = 1
        each = math.ceil(cycles * _FRACTION / usual(operations))
        self.cycles = int(cycles) if isinstance(operations, int) else operations * each // _FRACTION

    def text(self, parameters: int) -> str:
        if self.units == 1:
            return super().text(parameters)
        names = [
            *((f"%p{i}", "ptr") for i in range(parameters)),
            *((n, "i64") for n in self.extents.values()),
        ]
        loads = [
            f"{name}.at = getelementptr i64, ptr %given, i64 {i}\n{name} = load {type}, ptr {name}.at"
            for i, (name, type) in enumerate(names)
        ]
        lines = "\n".join([self.lines[0], *loads, *self.lines[1:]])
        return f"(ptr %given, i64 %first, i64 %end, ptr %team) #0 {{\n{lines}\nret void\n}}"

    def loops(self, counts: Sequence[Int], body: Callable[[Sequence[Index]], object]) -> None:
        """The kernel's outermost loops, each of at least one step."""
        depth = 0
        while bounds(self.cycles)[1] >= LEAST_SHARED_CYCLES and depth < len(counts):
            self.units, depth = self.units * counts[depth], depth + 1
            if bounds(self.units)[0] >= _ENOUGH_UNITS:
                break

        def level(indices: Sequence[Index], before: str) -> None:
            if (i := len(indices)) == len(counts):
                body(indices)
            elif counts[i] == 1:
                level([*indices, 0], before)
            elif i < depth:
                each = math.prod(counts[i + 1 : depth])
                self._clipped(counts[i], each, before, lambda index, more: level([*indices, index], more))
            else:
                self.repeat(self.integer(counts[i]), lambda index, _: level([*indices, index], before))

        level([], "0")

    def _clipped(self, count: Int, each: Int, before: str, body: Callable[[str, str], None]) -> None:
        """The steps, of `each` units, that meet the task's range. `before` counts the units before a loop."""
        size = self.integer(each)
        skipped = self.extreme("smax", self.emit(f"sub i64 %first, {before}"), "0")
        reached = self.extreme("smin", self.emit(f"sub i64 %end, {before}"), self.integer(count * each))
        first = self.emit(f"udiv i64 {skipped}, {size}")
        last = self.emit(f"udiv i64 {self.emit(f'sub i64 {reached}, 1')}, {size}")

        def step(counter: str, _: object) -> None:
            index = self.emit(f"add i64 {first}, {counter}")
            body(index, self.emit(f"add i64 {before}, {self.emit(f'mul i64 {index}, {size}')}"))

        self.repeat(self.emit(f"add i64 {self.emit(f'sub i64 {last}, {first}')}, 1"), step)

    def extreme(self, name: str, a: str, b: str) -> str:
        self.declare(f"llvm.{name}.i64", "i64", ["i64", "i64"])
        return self.emit(f"call i64 @llvm.{name}.i64(i64 {a}, i64 {b})")

    def at(self, pointers: Pointers, axes: Sequence[Axis], indices: Sequence[Index]) -> Pointers:
        for axis, index in zip(axes, indices, strict=True):
            pointers = self.moved(pointers, axis.strides, index)
        return pointers

    def overlapping(self, at: Pointers, axis: Axis, size: int, index: Index) -> Pointers:
        """Where a block starts. The last starts early, so that all are whole."""
        start = self.emit(f"mul nsw i64 {index}, {size}")
        return self.moved(at, axis.strides, self.extreme("smin", start, self.integer(axis.size - size)))

    def chunk(
        self, axis: Axis, size: int, index: Index, at: Pointers, body: Callable[[Pointers, Int], None]
    ) -> None:
        """One of those that `chunks` walks."""
        whole, rest = axis.in_steps(size), axis.size % size
        at = self.moved(at, whole.strides, index)
        if whole.size and rest:
            is_whole = self.emit(f"icmp slt i64 {index}, {self.integer(whole.size)}")
            self.branch(is_whole, lambda: body(at, size), lambda: body(at, rest))
        else:
            body(at, rest or size)

    def over(
        self, outer: Sequence[Axis], along: Axis, size: int, at: Pointers, body: Callable[..., None]
    ) -> None:
        """The loops of `nest`, and inside them those of `chunks`."""
        counts = [axis.size for axis in outer]
        if bounds(math.prod(counts))[0] >= _ENOUGH_UNITS or bounds(self.cycles)[1] < LEAST_SHARED_CYCLES:
            self.loops(counts, lambda indices: self.chunks(along, size, self.at(at, outer, indices), body))
            return

        def chunk(indices: Sequence[Index]) -> None:
            here = self.at(at, outer, indices[:-1])
            self.chunk(along, size, indices[-1], here, lambda at, count: body(at, count, ()))

        self.loops([*counts, steps_over(along.size, size)], chunk)


def steps_over(total: Int, size: int) -> Int:
    return (total + size - 1) // size


def call(caller: Function, name: str, operands: Sequence[str], kernel: Function) -> None:
    """The caller has a `%team`, and room for a task's `%arguments`."""
    if not isinstance(kernel, Shareable) or kernel.units == 1:
        caller.lines.append(f"call void @{name}({', '.join(operands)})")
        return
    caller.declarations.add(TOGETHER)
    for i, operand in enumerate(operands):
        caller.lines.append(
            f"store {operand}, ptr {caller.emit(f'getelementptr i64, ptr %arguments, i64 {i}')}"
        )
    sizes = f"i64 {caller.integer(kernel.units)}, i64 {caller.integer(kernel.cycles)}"
    caller.lines.append(f"call void @together(ptr %team, ptr @{name}, ptr %arguments, {sizes})")


def threads_in(caller: Function) -> str:
    """The most that its `%team` may use."""

    def read() -> Carried:
        return [caller.run(Pointer("%team", torch.int64, 1), 1)]

    one = Lanes.of(caller, 1, torch.int64, 1)
    (threads,) = caller.branch(caller.emit("icmp ne ptr %team, null"), read, lambda: [one])
    return caller.lane(threads)
