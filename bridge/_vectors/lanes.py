"""A vector of LLVM IR with Python's operators. Each one writes an instruction, and rounds as torch's does."""

import struct
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np
import torch

ELEMENTS = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "i1",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
_UNSIGNED = (torch.bool, torch.uint8)
_SUFFIXES = {"float": "f32", "double": "f64"}


class Code(Protocol):
    """Where instructions go."""

    def emit(self, instruction: str) -> str:
        """The name of its result."""

    def declare(self, function: str, result: str, parameters: list[str]) -> None: ...


def _arithmetic(for_floats: str, for_integers: str, reflected: bool = False) -> Callable[..., "Lanes"]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        return self.made(f"{for_floats if self.is_float else for_integers} {a}, {b.name}")

    return method


def _comparison(test: str) -> Callable[..., "Lanes"]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        if self.is_float:
            instruction = f"fcmp {'u' if test == 'ne' else 'o'}{test}"
        else:
            instruction = (
                f"icmp {'' if test in ('eq', 'ne') else 'u' if self.dtype in _UNSIGNED else 's'}{test}"
            )
        return self.made(f"{instruction} {self}, {self.like(other).name}", torch.bool)

    return method


class Lanes:
    __slots__ = ("code", "count", "dtype", "name", "number")

    def __init__(self, code: Code, name: str, dtype: torch.dtype, count: int, number: Any = None) -> None:
        self.code, self.name, self.dtype, self.count = code, name, dtype, count
        self.number = number  # that every lane holds, if it is a constant

    @classmethod
    def of(cls, code: Code, number: Any, dtype: torch.dtype, count: int) -> "Lanes":
        if dtype.is_floating_point:
            exact = float(np.float32(number)) if dtype == torch.float32 else float(number)
            text = f"0x{struct.unpack('<Q', struct.pack('<d', exact))[0]:016X}"
        else:
            text = str(int(number))
        return cls(code, f"splat ({ELEMENTS[dtype]} {text})", dtype, count, number)

    @property
    def type(self) -> str:
        return f"<{self.count} x {ELEMENTS[self.dtype]}>"

    @property
    def suffix(self) -> str:
        """As the name of an intrinsic spells the type."""
        return f"v{self.count}{_SUFFIXES.get(element := ELEMENTS[self.dtype], element)}"

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, x: Any) -> "Lanes":
        return x if isinstance(x, Lanes) else Lanes.of(self.code, x, self.dtype, self.count)

    def made(self, instruction: str, dtype: torch.dtype | None = None, count: int | None = None) -> "Lanes":
        return Lanes(self.code, self.code.emit(instruction), dtype or self.dtype, count or self.count)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", True)
    __and__, __or__, __xor__, __lshift__, __rshift__ = (
        _arithmetic("", name) for name in ("and", "or", "xor", "shl", "ashr")
    )
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_comparison, ("lt", "le", "gt", "ge", "eq", "ne"))

    def __neg__(self) -> "Lanes":
        return self.made(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> "Lanes":
        return self ^ (1 if self.dtype == torch.bool else -1)

    def __abs__(self) -> "Lanes":
        if self.is_float:
            return self.intrinsic("fabs")
        return self if self.dtype in _UNSIGNED else where(self < 0, -self, self)

    def truncated(self, operation: str, divisor: "Lanes") -> "Lanes":
        """The "div" or "rem" of integers. The processor never meets a divisor of 0 or -1, which can trap."""
        divisor = where(divisor.equals(0), 1, divisor)
        if self.dtype in _UNSIGNED:
            return self.made(f"u{operation} {self}, {divisor.name}")
        negates = divisor.equals(-1)
        y = self.made(f"s{operation} {self}, {where(negates, 1, divisor).name}")
        return where(negates, -y, y)

    def intrinsic(self, name: str, *others: Any) -> "Lanes":
        """Of LLVM's, one whose operands and result are all of this type."""
        return self.called(f"llvm.{name}.{self.suffix}", self, *map(self.like, others))

    def called(self, function: str, *operands: "Lanes") -> "Lanes":
        """A result of this type."""
        self.code.declare(function, self.type, [x.type for x in operands])
        return self.made(f"call {self.type} @{function}({', '.join(map(str, operands))})")

    def bits_as(self, dtype: torch.dtype) -> "Lanes":
        count = self.count * self.dtype.itemsize // dtype.itemsize
        return self.made(f"bitcast {self} to <{count} x {ELEMENTS[dtype]}>", dtype, count)

    def to(self, dtype: torch.dtype) -> "Lanes":
        """A float beyond an integer's range gives what the processor gives, as in torch."""
        if ELEMENTS[dtype] == ELEMENTS[self.dtype]:
            return Lanes(self.code, self.name, dtype, self.count)
        if dtype == torch.bool:
            return self.differs(0)
        wider = self.dtype == torch.bool or dtype.itemsize > self.dtype.itemsize
        if self.is_float and not dtype.is_floating_point:
            whole = self._cast("fptosi", torch.promote_types(dtype, torch.int32))
            return whole.made(f"freeze {whole}").to(dtype)
        if self.is_float:
            return self._cast("fpext" if wider else "fptrunc", dtype)
        if dtype.is_floating_point:
            return self._cast("uitofp" if self.dtype in _UNSIGNED else "sitofp", dtype)
        return self._cast("trunc" if not wider else "zext" if self.dtype in _UNSIGNED else "sext", dtype)

    def _cast(self, instruction: str, dtype: torch.dtype) -> "Lanes":
        return self.made(f"{instruction} {self} to <{self.count} x {ELEMENTS[dtype]}>", dtype)

    def picked(self, lanes: Iterable[int], other: Any = 0) -> "Lanes":
        """Lanes from `count` on are those of `other`."""
        if (lanes := list(lanes)) == list(range(self.count)):
            return self
        picks = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.made(f"shufflevector {self}, {self.like(other)}, {picks}", count=len(lanes))


def where(condition: Lanes, a: Any, b: Any) -> Lanes:
    typed = a if isinstance(a, Lanes) else b
    return typed.made(f"select {condition}, {typed.like(a)}, {typed.like(b)}")


def fma(a: Any, b: Any, c: Any) -> Lanes:
    """a b + c, fused where the processor can."""
    typed = next(x for x in (a, b, c) if isinstance(x, Lanes))
    return typed.like(a).intrinsic("fmuladd", b, c)


def at_least(x: Lanes, bound: Any) -> Lanes:
    """NaN in `x` stays NaN."""
    return where(x < bound, bound, x)


def at_most(x: Lanes, bound: Any) -> Lanes:
    """NaN in `x` stays NaN."""
    return where(x > bound, bound, x)
