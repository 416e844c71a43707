"""The model's own function, which calls the kernels in order and holds all control flow.

It is `i32 model(ptr table, ptr host, ptr context, ptr team)`. The table holds the addresses of the weights,
the small constants, the arena and each argument, and then the `given` sizes. It returns 0, or else stops at
once with `FAILED` or with what `host(context, step)` returned. Without a team it runs alone. It names no
address and calls no library.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from bridge._native import memory
from bridge._native.emitters import sharing
from bridge._native.emitters.functions import Function, Kernel, Pointer
from bridge._native.extents import Extent, Int, Unknowns, bounds, usual
from bridge._native.tensors import Buffer, View

FAILED = 1  # an assertion or an index
POLL = -1  # the step that lets the host notice an interrupt
_WEIGHTS, _SMALL_CONSTANTS, _ARENA, _ARGUMENTS = range(4)
_SMALL_BYTES = 4096  # such constants often follow the inputs' sizes, and would keep weights from being shared
CYCLES_BETWEEN_POLLS = 10**7
_CALLS_IN_A_BLOCK = 32  # LLVM's time grows faster than a block's length
_ATTRIBUTES = 'nounwind noinline "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Listing(NamedTuple):
    ir: str
    constants: Sequence[torch.Tensor]  # the table's first entries
    given: Sequence[int]  # the unknowns that are its last
    arena: Int  # its size
    offsets: dict[Buffer, Int]  # in the arena
    peak: int  # the most bytes that are live at once
    kernels: int
    cycles: float


class MainFunction:
    def __init__(self) -> None:
        self.code, self.cycles = Function(), 0.0
        self._kernels: dict[str, str] = {}
        self._constants = memory.Constants(), memory.Constants()
        self._places: dict[Buffer, tuple[int, int]] = {}  # of constants: the table's entry, and the offset
        self._lifetimes: dict[Buffer, memory.Lifetime] = {}
        self._unplaced: list[tuple[int, Buffer]] = []  # lines that wait for an offset in the arena
        self._touched: list[Buffer] = []
        self._time = self._most_operands = 0

    def call(self, kernel: Kernel) -> None:
        self.code.declarations |= kernel.function.declarations
        name = self._kernels.setdefault(kernel.function.text(len(kernel.views)), f"k{len(self._kernels)}")
        operands = [f"ptr {self.code.address(self.pointer(view))}" for view in kernel.views]
        operands += [f"i64 {self.code.integer(x)}" for x in kernel.function.extents]
        sharing.call(self.code, name, operands, kernel.function)
        self._most_operands = max(self._most_operands, len(operands))
        self.cycles += kernel.cycles + 10
        self._time += 1
        if self._time % _CALLS_IN_A_BLOCK == 0:  # a test that always holds, and that LLVM cannot remove
            self.require(self.code.emit(f"icmp ne ptr {self._entry(_ARENA)}, inttoptr (i64 1 to ptr)"))

    def call_host(self, step: int, views: Sequence[View] = ()) -> None:
        """The host reads or writes `views`, which are in the arena."""
        for view in views:
            self.touch(view.buffer)
        status = self.code.emit(f"call i32 %host(ptr %context, i32 {step})")
        self.require(self.code.emit(f"icmp eq i32 {status}, 0"), status)
        self._time += 1

    def scalar(self, x: View) -> str:
        """The register of a bool or an integer."""
        return self.code.lane(self.code.load(self.pointer(x), 0, 1, 1))

    def store(self, x: Extent, y: View) -> None:
        self.code.store(self.code.splat(self.code.integer(x), 1, y.dtype), self.pointer(y), 1, 1)

    def require(self, condition: str, status: object = FAILED) -> None:
        good, bad = self.code.label(), self.code.label()
        self.code.enter(bad, f"br i1 {condition}, label %{good}, label %{bad}")
        self.code.enter(good, f"ret i32 {status}")

    def branch(self, condition: View, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        self.code.branch(self.scalar(condition), then, otherwise)

    def loop(self, count: Int, body: Callable[[str], None], condition: View | None = None) -> None:
        """`count` steps, or as many as `condition` holds for. The body gets the step's register."""
        began, touched, cycles, done = self._time, len(self._touched), self.cycles, self.code.label()
        self._time += 1

        def step(counter: str, _: object) -> None:
            if condition is not None:
                again = self.code.label()
                self.code.enter(again, f"br i1 {self.scalar(condition)}, label %{again}, label %{done}")
            body(counter)
            if bounds(count)[1] * (each := self.cycles - cycles + 1) > 10 * CYCLES_BETWEEN_POLLS:
                self._poll(counter, 1 << int(CYCLES_BETWEEN_POLLS / each).bit_length())

        self.code.loop(count, step)
        self.code.enter(done)
        self.cycles += (self.cycles - cycles + 1) * (usual(count) - 1)
        # What was there before the loop is read again in each step.
        for buffer in dict.fromkeys(self._touched[touched:]):
            if self._lifetimes[buffer].first <= began:
                self.touch(buffer)
        self._time += 1

    def _poll(self, counter: str, period: int) -> None:
        now, later = self.code.label(), self.code.label()
        is_due = self.code.emit(
            f"icmp eq i64 {self.code.emit(f'and i64 {counter}, {period - 1}')}, {period - 1}"
        )
        self.code.enter(now, f"br i1 {is_due}, label %{now}, label %{later}")
        self.call_host(POLL)
        self.code.enter(later)

    def touch(self, buffer: Buffer) -> None:
        """A buffer of the arena must keep its place from its first touch to its last."""
        first = self._lifetimes[buffer].first if buffer in self._lifetimes else self._time
        self._lifetimes[buffer] = memory.Lifetime(first, self._time)
        self._touched.append(buffer)

    def pointer(self, view: View) -> Pointer:
        buffer = view.buffer
        if buffer.argument is not None:
            name = self._entry(_ARGUMENTS + buffer.argument)
        elif buffer.data is not None:
            if buffer not in self._places:
                entry = _SMALL_CONSTANTS if buffer.size <= _SMALL_BYTES else _WEIGHTS
                self._places[buffer] = entry, self._constants[entry].offset_of(buffer.data)
            entry, offset = self._places[buffer]
            name = self.code.emit(f"getelementptr i8, ptr {self._entry(entry)}, i64 {offset}")
        else:
            self.touch(buffer)
            name = self.code.emit(f"getelementptr i8, ptr {self._entry(_ARENA)}, i64 ")
            self._unplaced.append((len(self.code.lines) - 1, buffer))
        pointer = Pointer(name, view.dtype, view.offset)
        for register, stride in view.shifts:
            pointer = self.code.shifted(pointer, register, stride)
        return pointer

    def _entry(self, index: int) -> str:
        """Loaded at each use: a value that lives across every call would slow LLVM's allocator down."""
        return self.code.emit(
            f"load ptr, ptr {self.code.emit(f'getelementptr ptr, ptr %table, i64 {index}')}"
        )

    def _prologue(self, unknowns: Unknowns, entry: int) -> list[int]:
        """Computes each extent that the function uses. Returns the unknowns that it reads from `entry` on."""
        code, given, names = self.code, list[int](), list[str]()

        def computed(x: Int) -> str:
            total = "0"
            for factors, coefficient in x.terms if isinstance(x, Extent) else [((), x)]:
                term = str(coefficient)
                for factor in factors:
                    term = code.emit(f"mul i64 {term}, {names[factor]}")
                total = code.emit(f"add i64 {total}, {term}")
            return total

        for i, unknown in enumerate(unknowns.all):
            if unknown.op in (min, max):
                a, b = map(computed, unknown.args)
                is_first = code.emit(f"icmp {'slt' if unknown.op is min else 'sgt'} i64 {a}, {b}")
                names.append(code.emit(f"select i1 {is_first}, i64 {a}, i64 {b}"))
            elif unknown.op in (operator.floordiv, operator.mod):  # by a positive number, rounding down
                a, b = map(computed, unknown.args)
                sign = code.emit(f"ashr i64 {a}, 63")
                down = code.emit(f"udiv i64 {code.emit(f'xor i64 {a}, {sign}')}, {b}")
                names.append(code.emit(f"xor i64 {down}, {sign}"))
                if unknown.op is operator.mod:
                    names[-1] = code.emit(f"sub i64 {a}, {code.emit(f'mul i64 {names[-1]}, {b}')}")
            else:
                names.append(code.emit(f"ptrtoint ptr {self._entry(entry + len(given))} to i64"))
                given.append(i)
        for x, name in code.extents.items():
            code.lines.append(f"{name} = add i64 {computed(x)}, 0")
        return given

    def finished(self, unknowns: Unknowns, arguments: int) -> Listing:
        offsets, arena = memory.arena_layout(self._lifetimes)
        lines = list(self.code.lines)
        for line, buffer in self._unplaced:
            lines[line] += self.code.parameter(offsets[buffer])
        del self.code.lines[1:]
        given = self._prologue(unknowns, _ARGUMENTS + arguments)
        lines[:1] = self.code.lines
        ir = [
            *sorted(self.code.declarations),
            *(f"define internal void @{name}{text}" for text, name in self._kernels.items()),
            "define i32 @model(ptr %table, ptr %host, ptr %context, ptr %team) #0 {",
            f"%arguments = alloca i64, i32 {self._most_operands}, align 64\nbr label %start",
            *lines,
            f"ret i32 0\n}}\nattributes #0 = {{ {_ATTRIBUTES} }}",
        ]
        blocks = [constants.block() for constants in self._constants]
        peak = memory.peak(self._lifetimes)
        return Listing("\n".join(ir), blocks, given, arena, offsets, peak, len(self._kernels), self.cycles)
