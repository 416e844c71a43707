"""A function of LLVM IR as text: its loops, its addresses, and its loads and stores."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from bridge._native.extents import Extent, Int, bounds, split
from bridge._native.tensors import View
from bridge._vectors.lanes import ELEMENTS, Lanes

Carried = Sequence[Lanes]
_WIDEST_SHUFFLED_STRIDE = 4  # beyond it, lanes are loaded one by one


class Pointer(NamedTuple):
    name: str
    dtype: torch.dtype
    offset: Int = 0  # in elements

    def plus(self, elements: Int) -> "Pointer":
        return Pointer(self.name, self.dtype, self.offset + elements)


Pointers = Sequence[Pointer]
Body = Callable[[Pointers, Carried], Carried | None]


class Axis(NamedTuple):
    """A loop over several views at once."""

    size: Int
    strides: tuple[Int, ...]
    members: tuple[int, ...] = ()  # the views' axes that it stands for, outermost first

    def in_steps(self, step: int) -> "Axis":
        return Axis(self.size // step, tuple(stride * step for stride in self.strides))


class Kernel(NamedTuple):
    function: "Function"
    views: Sequence[View]  # one pointer each
    cycles: float  # roughly, at the usual sizes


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


def lanes_for(count: Int) -> int:
    """An extent must be bounded, as a remainder is."""
    return 1 << (bounds(count)[1] - 1).bit_length()


def access_cycles(stride: Int, count: int) -> float:
    """Of loading or storing `count` lanes."""
    return 0.5 if stride in (0, 1) or count == 1 else 1.5 * count


class Function:
    register = "%v"  # starts the name of each

    def __init__(self) -> None:
        self.lines, self.block, self.serial = ["start:"], "start", 0
        self.declarations: set[str] = set()
        self.extents: dict[Extent, str] = {}  # the parameters that follow the pointers

    def text(self, parameters: int) -> str:
        """All but the name, so that equal kernels have equal text."""
        names = [*(f"ptr %p{i}" for i in range(parameters)), *(f"i64 {n}" for n in self.extents.values())]
        return f"({', '.join(names)}) #0 {{\n" + "\n".join(self.lines) + "\nret void\n}"

    def parameter(self, x: Int) -> str:
        return self.extents.setdefault(x, f"%n{len(self.extents)}") if isinstance(x, Extent) else str(x)

    def integer(self, x: Int) -> str:
        """An i64 operand. Extents that differ by a factor and a constant share their parameter."""
        if not isinstance(x, Extent):
            return str(x)
        varying, constant = split(x)
        factor = math.gcd(*(coefficient for factors, coefficient in x.terms if factors))
        name = self.parameter(varying // factor)
        name = self.emit(f"mul nsw i64 {name}, {factor}") if factor != 1 else name
        return self.emit(f"add nsw i64 {name}, {constant}") if constant else name

    def emit(self, instruction: str) -> str:
        self.serial += 1
        self.lines.append(f"{(name := self.register + str(self.serial))} = {instruction}")
        return name

    def declare(self, function: str, result: str, parameters: list[str]) -> None:
        self.declarations.add(f"declare {result} @{function}({', '.join(parameters)})")

    def label(self) -> str:
        self.serial += 1
        return f"b{self.serial}"

    def enter(self, label: str, by: str | None = None) -> None:
        """Ends the current block `by` an instruction, which falls through unless given."""
        self.lines += [by or f"br label %{label}", f"{label}:"]
        self.block = label

    def branch(
        self, condition: str, then: Callable[[], Carried | None], otherwise: Callable[[], Carried | None]
    ) -> Carried:
        """`condition` is an i1. Both sides return as many values."""
        first, second, done = self.label(), self.label(), self.label()
        self.enter(first, f"br i1 {condition}, label %{first}, label %{second}")
        ours, first = then() or (), self.block
        self.enter(second, f"br label %{done}")
        theirs, second = otherwise() or (), self.block
        self.enter(done)
        pairs = zip(ours, theirs, strict=True)
        return [a.made(f"phi {a.type} [{a.name}, %{first}], [{b.name}, %{second}]") for a, b in pairs]

    def if_positive(self, x: Int, then: Callable[[], Carried | None], carried: Carried = ()) -> Carried:
        """What `then` returns, or else `carried`. There is no branch where the answer is provable."""
        lowest, highest = bounds(x)
        if lowest > 0 or highest <= 0:
            return (then() or ()) if lowest > 0 else carried
        return self.branch(self.emit(f"icmp sgt i64 {self.integer(x)}, 0"), then, lambda: carried)

    def loop(
        self, count: Int, body: Callable[[str, Carried], Carried | None], carried: Carried = ()
    ) -> Carried:
        """The body gets the counter's register, and returns what it carries on."""
        return self.if_positive(count, lambda: self.repeat(self.integer(count), body, carried), carried)

    def repeat(
        self, count: str, body: Callable[[str, Carried], Carried | None], carried: Carried = ()
    ) -> Carried:
        """`loop` for an operand that is at least 1."""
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

        copies = math.prod(axis.size for axis in axes)
        if axes[0].size != 1 and (isinstance(copies, Extent) or copies > unrolled):
            return self.loop(axes[0].size, inner, carried)
        for index in range(axes[0].size):
            carried = inner(index, carried)
        return carried

    def chunks(
        self,
        axis: Axis,
        size: int,
        pointers: Pointers,
        body: Callable[[Pointers, Any, Carried], Carried | None],
        carried: Carried = (),
    ) -> Carried:
        """Walks the axis `size` elements at a time. The body is also told how many, for the last chunk.

        Along a dynamic axis that count is an extent, which loads and stores take as a mask.
        """
        whole, rest = axis.in_steps(size), axis.size % size
        if whole.size:
            carried = self.nest([whole], pointers, lambda at, c: body(at, size, c), carried)
        last = self.moved(pointers, whole.strides, whole.size)
        return self.if_positive(rest, lambda: body(last, rest, carried), carried)

    def moved(self, pointers: Pointers, strides: Sequence[Int], index: Int | str) -> Pointers:
        if isinstance(index, str):
            return [self.shifted(p, index, stride) for p, stride in zip(pointers, strides, strict=True)]
        return [pointer.plus(stride * index) for pointer, stride in zip(pointers, strides, strict=True)]

    def shifted(self, pointer: Pointer, register: str, stride: Int) -> Pointer:
        if not stride:
            return pointer
        distance = self.emit(f"mul nsw i64 {register}, {self.integer(stride * pointer.dtype.itemsize)}")
        return pointer._replace(name=self.emit(f"getelementptr i8, ptr {pointer.name}, i64 {distance}"))

    def address(self, pointer: Pointer) -> str:
        name, distance = pointer.name, pointer.offset * pointer.dtype.itemsize
        for part in filter(None, split(distance) if isinstance(distance, Extent) else [distance]):
            name = self.emit(f"getelementptr i8, ptr {name}, i64 {self.integer(part)}")
        return name

    def scratch(self, dtype: torch.dtype, count: int) -> Pointer:
        return Pointer(self.emit(f"alloca {ELEMENTS[dtype]}, i32 {count}, align 64"), dtype)

    def run(self, pointer: Pointer, count: int, dtype: torch.dtype | None = None) -> Lanes:
        """Neighbouring elements, as memory holds them."""
        dtype = dtype or _in_memory(pointer.dtype)
        name = self.emit(f"load <{count} x {ELEMENTS[dtype]}>, ptr {self.address(pointer)}, align 1")
        return Lanes(self, name, dtype, count)

    def load(self, pointer: Pointer, stride: Int, count: Int, lanes: int) -> Lanes:
        """Reads nothing outside the `count` elements' span. Further lanes are zero, unless the stride is."""
        if stride == 0:
            x = self.run(pointer, 1).picked([0] * lanes)
        elif isinstance(count, Extent):
            x = self._masked_load(pointer, stride, count, lanes)
        elif count == 1:
            x = self.run(pointer, 1).picked([0] + [1] * (lanes - 1))
        elif not isinstance(stride, Extent) and abs(stride) <= _WIDEST_SHUFFLED_STRIDE:
            span, start = (count - 1) * abs(stride) + 1, min(0, (count - 1) * stride)
            picks = [i * stride - start if i < count else span for i in range(lanes)]
            x = self.run(pointer.plus(start), span).picked(picks)
        else:
            x = Lanes.of(self, 0, _in_memory(pointer.dtype), lanes)
            for i in range(count):
                x = self._inserted(x, self.address(pointer.plus(i * stride)), i)
        return x.to(pointer.dtype)

    def gather(self, pointer: Pointer, stride: Int, offsets: Lanes, count: Int) -> Lanes:
        if isinstance(count, Extent):
            return self._masked_load(pointer, stride, count, offsets.count, offsets).to(pointer.dtype)
        x = Lanes.of(self, 0, _in_memory(pointer.dtype), offsets.count)
        for i in range(count):
            x = self._inserted(
                x, self.address(self.shifted(pointer, self.lane(offsets, i), 1).plus(i * stride)), i
            )
        return x.to(pointer.dtype)

    def lane(self, x: Lanes, index: int = 0) -> str:
        return self.emit(f"extractelement {x}, i32 {index}")

    def splat(self, operand: str, lanes: int, dtype: torch.dtype = torch.int64) -> Lanes:
        """An i64 operand in every lane."""
        one = Lanes(self, self.emit(f"bitcast i64 {operand} to <1 x i64>"), torch.int64, 1)
        return one.to(dtype).picked([0] * lanes)

    def positions(self, lanes: int, dtype: torch.dtype = torch.int64) -> Lanes:
        return Lanes(self, f"<{', '.join(f'{ELEMENTS[dtype]} {i}' for i in range(lanes))}>", dtype, lanes)

    def mask(self, count: Int, lanes: int) -> Lanes:
        """True in the first `count` lanes."""
        return self.positions(lanes, torch.int32) < self.splat(self.integer(count), lanes, torch.int32)

    def store(self, x: Lanes, pointer: Pointer, stride: Int, count: Int) -> None:
        x = x.to(_in_memory(pointer.dtype))
        if isinstance(count, Extent):
            suffix, type, place = self._places(pointer, stride, x)
            name, mask = (
                f"llvm.masked.{'store' if type == 'ptr' else 'scatter'}.{suffix}",
                self.mask(count, x.count),
            )
            self.declare(name, "void", [x.type, type, "i32", mask.type])
            self.lines.append(f"call void @{name}({x}, {type} {place}, i32 1, {mask})")
            return
        if count == 1 or stride in (1, -1):
            backwards = stride == -1
            run = x.picked(reversed(range(count)) if backwards else range(count))
            self.lines.append(
                f"store {run}, ptr {self.address(pointer.plus((1 - count) * backwards))}, align 1"
            )
            return
        for i in range(count):
            lane, address = self.lane(x, i), self.address(pointer.plus(i * stride))
            self.lines.append(f"store {ELEMENTS[x.dtype]} {lane}, ptr {address}, align 1")

    def _masked_load(
        self, pointer: Pointer, stride: Int, count: Int, lanes: int, offsets: Lanes | None = None
    ) -> Lanes:
        zeros, mask = Lanes.of(self, 0, _in_memory(pointer.dtype), lanes), self.mask(count, lanes)
        suffix, type, place = self._places(pointer, stride, zeros, offsets)
        name = f"llvm.masked.{'load' if type == 'ptr' else 'gather'}.{suffix}"
        self.declare(name, zeros.type, [type, "i32", mask.type, zeros.type])
        return zeros.made(f"call {zeros.type} @{name}({type} {place}, i32 1, {mask}, {zeros})")

    def _places(
        self, pointer: Pointer, stride: Int, x: Lanes, offsets: Lanes | None = None
    ) -> tuple[str, str, str]:
        """A masked intrinsic's suffix, and the type and name of one address or of one for each lane."""
        if stride == 1 and offsets is None:
            return f"{x.suffix}.p0", "ptr", self.address(pointer)
        steps = self.positions(x.count) * self.splat(self.integer(stride), x.count)
        steps = steps if offsets is None else steps + offsets
        each = self.emit(f"getelementptr {ELEMENTS[x.dtype]}, ptr {self.address(pointer)}, {steps}")
        return f"{x.suffix}.v{x.count}p0", f"<{x.count} x ptr>", each

    def _inserted(self, x: Lanes, address: str, lane: int) -> Lanes:
        element = ELEMENTS[x.dtype]
        return x.made(
            f"insertelement {x}, {element} {self.emit(f'load {element}, ptr {address}, align 1')}, i32 {lane}"
        )


def parameters(views: Sequence[View]) -> Pointers:
    return [Pointer(f"%p{i}", view.dtype) for i, view in enumerate(views)]


def _in_memory(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype
