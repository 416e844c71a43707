"""A function of LLVM IR as text: its loops, its addresses, and its loads and stores."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from bridge._native.tensors import View
from bridge._vectors.lanes import ELEMENTS, Lanes

Carried = Sequence[Lanes]
_WIDEST_SHUFFLED_STRIDE = 4  # beyond it, lanes are loaded one by one


class Pointer(NamedTuple):
    name: str
    dtype: torch.dtype
    offset: int = 0  # in elements

    def plus(self, elements: int) -> "Pointer":
        return Pointer(self.name, self.dtype, self.offset + elements)


Pointers = Sequence[Pointer]
Body = Callable[[Pointers, Carried], Carried | None]


class Axis(NamedTuple):
    """A loop over several views at once."""

    size: int
    strides: tuple[int, ...]
    members: tuple[int, ...] = ()  # the views' axes that it stands for, outermost first

    def in_steps(self, step: int) -> "Axis":
        return Axis(self.size // step, tuple(stride * step for stride in self.strides))


class Kernel(NamedTuple):
    function: "Function"
    views: Sequence[View]  # one pointer each
    cycles: float  # roughly


def axes_of(views: Sequence[View]) -> list[Axis]:
    """As few loops as cover the views' shape."""
    strides = zip(*(view.strides for view in views), strict=True)
    return merged([Axis(*axis, (i,)) for i, axis in enumerate(zip(views[0].shape, strides, strict=True))])


def merged(axes: Sequence[Axis]) -> list[Axis]:
    axes = [axis for axis in axes if axis.size != 1]
    for i, outer in enumerate(axes):
        for j, inner in enumerate(axes):
            if i != j and outer.strides == tuple(stride * inner.size for stride in inner.strides):
                axes[j] = Axis(outer.size * inner.size, inner.strides, outer.members + inner.members)
                return merged(axes[:i] + axes[i + 1 :])
    return axes


def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


def access_cycles(stride: int, count: int) -> float:
    """Of loading or storing `count` lanes."""
    return 0.5 if stride in (0, 1) or count == 1 else 1.5 * count


class Function:
    def __init__(self) -> None:
        self.lines, self.block, self.serial = ["start:"], "start", 0
        self.declarations: set[str] = set()

    def text(self, parameters: int) -> str:
        """All but the name, so that equal kernels have equal text."""
        names = ", ".join(f"ptr %p{i}" for i in range(parameters))
        return f"({names}) #0 {{\n" + "\n".join(self.lines) + "\nret void\n}"

    def emit(self, instruction: str) -> str:
        self.serial += 1
        self.lines.append(f"%v{self.serial} = {instruction}")
        return f"%v{self.serial}"

    def declare(self, function: str, result: str, parameters: list[str]) -> None:
        self.declarations.add(f"declare {result} @{function}({', '.join(parameters)})")

    def label(self) -> str:
        self.serial += 1
        return f"b{self.serial}"

    def enter(self, label: str, by: str | None = None) -> None:
        """Ends the current block `by` an instruction, which falls through unless given."""
        self.lines += [by or f"br label %{label}", f"{label}:"]
        self.block = label

    def loop(
        self, count: int, body: Callable[[str, Carried], Carried | None], carried: Carried = ()
    ) -> Carried:
        """`count` is at least 1. The body gets the counter's register, and returns what it carries on."""
        before, head, done = self.block, self.label(), self.label()
        self.enter(head)
        first, counter = len(self.lines), self.emit("")
        current = [x.made("") for x in carried]
        after = body(counter, current) or ()
        following = self.emit(f"add nuw nsw i64 {counter}, 1")
        phis = [(counter, "i64", "0", following)]
        phis += [(x.name, x.type, a.name, b.name) for x, a, b in zip(current, carried, after, strict=True)]
        for i, (name, type, start, again) in enumerate(phis, first):
            self.lines[i] = f"{name} = phi {type} [{start}, %{before}], [{again}, %{self.block}]"
        self.enter(
            done, f"br i1 {self.emit(f'icmp ne i64 {following}, {count}')}, label %{head}, label %{done}"
        )
        return after

    def nest(
        self, axes: Sequence[Axis], pointers: Pointers, body: Body, carried: Carried = (), unrolled: int = 1
    ) -> Carried:
        """The innermost loops are written out, up to `unrolled` copies of the body."""
        if not axes:
            return body(pointers, carried) or ()

        def inner(index: int | str, carried: Carried) -> Carried:
            return self.nest(axes[1:], self.moved(pointers, axes[0].strides, index), body, carried, unrolled)

        if axes[0].size > 1 and math.prod(axis.size for axis in axes) > unrolled:
            return self.loop(axes[0].size, inner, carried)
        for index in range(axes[0].size):
            carried = inner(index, carried)
        return carried

    def chunks(
        self,
        axis: Axis,
        size: int,
        pointers: Pointers,
        body: Callable[[Pointers, int, Carried], Carried | None],
        carried: Carried = (),
    ) -> Carried:
        """Walks the axis `size` elements at a time. The body is also told how many, for the last chunk."""
        if axis.size >= size:
            carried = self.nest([axis.in_steps(size)], pointers, lambda at, c: body(at, size, c), carried)
        if rest := axis.size % size:
            carried = body(self.moved(pointers, axis.strides, axis.size - rest), rest, carried) or ()
        return carried

    def moved(self, pointers: Pointers, strides: Sequence[int], index: int | str) -> Pointers:
        if isinstance(index, int):
            return [pointer.plus(stride * index) for pointer, stride in zip(pointers, strides, strict=True)]
        return [self.shifted(p, index, stride) for p, stride in zip(pointers, strides, strict=True)]

    def shifted(self, pointer: Pointer, register: str, stride: int) -> Pointer:
        if not stride:
            return pointer
        distance = self.emit(f"mul nsw i64 {register}, {stride * pointer.dtype.itemsize}")
        return pointer._replace(name=self.emit(f"getelementptr i8, ptr {pointer.name}, i64 {distance}"))

    def address(self, pointer: Pointer) -> str:
        distance = pointer.offset * pointer.dtype.itemsize
        return (
            self.emit(f"getelementptr i8, ptr {pointer.name}, i64 {distance}") if distance else pointer.name
        )

    def scratch(self, dtype: torch.dtype, count: int) -> Pointer:
        self.serial += 1
        self.lines.append(f"%v{self.serial} = alloca {ELEMENTS[dtype]}, i32 {count}, align 64")
        return Pointer(f"%v{self.serial}", dtype)

    def run(self, pointer: Pointer, count: int, dtype: torch.dtype | None = None) -> Lanes:
        """Neighbouring elements, as memory holds them."""
        dtype = dtype or _in_memory(pointer.dtype)
        name = self.emit(f"load <{count} x {ELEMENTS[dtype]}>, ptr {self.address(pointer)}, align 1")
        return Lanes(self, name, dtype, count)

    def load(self, pointer: Pointer, stride: int, count: int, lanes: int) -> Lanes:
        """Reads nothing outside the `count` elements' span. Further lanes are zero, unless the stride is."""
        if stride == 0:
            x = self.run(pointer, 1).picked([0] * lanes)
        elif count == 1 or abs(stride) <= _WIDEST_SHUFFLED_STRIDE:
            span, start = (count - 1) * abs(stride) + 1, min(0, (count - 1) * stride)
            picks = [i * stride - start if i < count else span for i in range(lanes)]
            x = self.run(pointer.plus(start), span).picked(picks)
        else:
            x = Lanes.of(self, 0, _in_memory(pointer.dtype), lanes)
            for i in range(count):
                x = self._inserted(x, self.address(pointer.plus(i * stride)), i)
        return x.to(pointer.dtype)

    def gather(self, pointer: Pointer, stride: int, offsets: Lanes, count: int) -> Lanes:
        x = Lanes.of(self, 0, _in_memory(pointer.dtype), offsets.count)
        for i in range(count):
            x = self._inserted(
                x, self.address(self.shifted(pointer, self.lane(offsets, i), 1).plus(i * stride)), i
            )
        return x.to(pointer.dtype)

    def lane(self, x: Lanes, index: int = 0) -> str:
        return self.emit(f"extractelement {x}, i32 {index}")

    def store(self, x: Lanes, pointer: Pointer, stride: int, count: int) -> None:
        x = x.to(_in_memory(pointer.dtype))
        if count == 1 or abs(stride) == 1:
            backwards = stride < 0
            run = x.picked(reversed(range(count)) if backwards else range(count))
            self.lines.append(
                f"store {run}, ptr {self.address(pointer.plus((1 - count) * backwards))}, align 1"
            )
            return
        for i in range(count):
            lane, address = self.lane(x, i), self.address(pointer.plus(i * stride))
            self.lines.append(f"store {ELEMENTS[x.dtype]} {lane}, ptr {address}, align 1")

    def _inserted(self, x: Lanes, address: str, lane: int) -> Lanes:
        element = ELEMENTS[x.dtype]
        return x.made(
            f"insertelement {x}, {element} {self.emit(f'load {element}, ptr {address}, align 1')}, i32 {lane}"
        )


def parameters(views: Sequence[View]) -> Pointers:
    return [Pointer(f"%p{i}", view.dtype) for i, view in enumerate(views)]


def _in_memory(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype
