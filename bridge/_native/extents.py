"""Sizes, strides and offsets that are known only when the function is called.

An `Extent` is a polynomial of the inputs' sizes, and of quotients, remainders, minima and maxima of those.
Whatever is constant is a plain int, so code for fixed sizes never meets one.

| `a == b`, `bool(a)` | whether they are provably equal, and whether `a` is not provably zero |
| `a < b`, `same(a, b)` | as in the example call; unless that is provable, each call is checked for it |
| `usual(a)` | a likely value, for choices that change only the speed |
| `range(a)`, `int(a)` | raise `NeedsFixedSize` |
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from bridge._errors import Unsupported

Factors = tuple[int, ...]  # the numbers of unknowns, in order
LARGEST = 2**31 - 2  # of an input's size; models write the next number for a slice that runs to the end


class NeedsFixedSize(Unsupported):
    pass


@dataclass
class Unknown:
    """`op(*args)`, or else a size that the caller gives."""

    op: Any
    args: tuple["Int", ...]
    example: int
    usual: int
    lowest: int
    highest: int


class Unknowns:
    """Those of one function, and all that has been assumed about them."""

    def __init__(self) -> None:
        self.all: list[Unknown] = []
        self.nonnegative: dict[Extent, None] = {}
        self.zero: dict[Extent, None] = {}
        self._derived: dict[tuple[Any, ...], Extent] = {}

    def given(self, example: int, usual: int) -> "Extent":
        """A size of at least 1. These come before all others."""
        return self._added(Unknown(None, (), example, usual, 1, LARGEST))

    def derived(
        self, op: Any, args: Sequence["Int"], lowest: int = -(2**63), highest: int = 2**63
    ) -> "Extent":
        if (key := (op, *args)) not in self._derived:
            values = op(*map(example, args)), op(*map(usual, args))
            self._derived[key] = self._added(Unknown(op, tuple(args), *values, lowest, highest))
        return self._derived[key]

    def _added(self, unknown: Unknown) -> "Extent":
        self.all.append(unknown)
        return Extent(self, (((len(self.all) - 1,), 1),))

    def assume_nonnegative(self, x: "Extent") -> None:
        self.nonnegative[x] = None
        varying, constant = split(x)
        (factors, scale), *others = _terms(varying)
        if not others and len(factors) == 1:
            unknown = self.all[factors[0]]
            if scale > 0:
                unknown.lowest = max(unknown.lowest, -(constant // scale))
            else:
                unknown.highest = min(unknown.highest, constant // -scale)


@dataclass(frozen=True, slots=True)
class Extent:
    unknowns: Unknowns
    terms: tuple[tuple[Factors, int], ...]  # each with its coefficient, the highest degree first

    __array_ufunc__ = None  # or NumPy would make arrays of objects

    def __add__(self, other: "Int") -> "Int":
        return self._of((*self.terms, *_terms(other)))

    def __mul__(self, other: "Int") -> "Int":
        return self._of((tuple(sorted(f + g)), a * b) for f, a in self.terms for g, b in _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Int":
        return self * -1

    def __sub__(self, other: "Int") -> "Int":
        return self + -other

    def __rsub__(self, other: "Int") -> "Int":
        return -self + other

    def __floordiv__(self, other: "Int") -> "Int":
        return self._divided(operator.floordiv, self, other)

    def __rfloordiv__(self, other: "Int") -> "Int":
        return self._divided(operator.floordiv, other, self)

    def __mod__(self, other: "Int") -> "Int":
        return self._divided(operator.mod, self, other)

    def __rmod__(self, other: "Int") -> "Int":
        return self._divided(operator.mod, other, self)

    def __ge__(self, other: "Int") -> bool:
        holds = example(self) >= example(other)
        slack = self - other if holds else other - self - 1
        if isinstance(slack, Extent) and bounds(slack)[0] < 0:
            self.unknowns.assume_nonnegative(slack)
        return holds

    def __gt__(self, other: "Int") -> bool:
        return self >= other + 1

    def __le__(self, other: "Int") -> bool:
        return not self > other

    def __lt__(self, other: "Int") -> bool:
        return not self >= other

    def __index__(self) -> NoReturn:
        raise NeedsFixedSize("it needs a fixed size")

    def __repr__(self) -> str:
        """In Python, where `n0` is the first unknown."""
        terms = ([*([str(k)] if k != 1 or not f else []), *(f"n{i}" for i in f)] for f, k in self.terms)
        return " + ".join(map("*".join, terms)).replace("+ -", "- ")

    def _of(self, terms: Iterable[tuple[Factors, int]]) -> "Int":
        sums: dict[Factors, int] = {}
        for factors, coefficient in terms:
            sums[factors] = sums.get(factors, 0) + coefficient
        kept = sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
        return Extent(self.unknowns, tuple(kept)) if kept and kept[0][0] else sums.get((), 0)

    def _divided(self, op: Any, a: "Int", b: "Int") -> "Int":
        """`floordiv` or `mod`, with the whole multiples of `b` taken out."""
        if b < 1:
            raise NeedsFixedSize("it divides by a size that is not positive")
        whole = quotient(a, b)
        if whole is None and isinstance(b, int):
            whole = self._of((f, k // b) for f, k in _terms(a) if not f or k % b == 0)
        rest = a - (whole := whole or 0) * b
        (low, high), (least, most) = bounds(rest), bounds(b)
        if low >= 0 and high < least:
            return rest if op is operator.mod else whole
        if op is operator.mod:
            return self.unknowns.derived(op, (rest, b), 0, most - 1)
        ends = [end // divisor for end in (low, high) for divisor in (max(least, 1), most)]
        return whole + self.unknowns.derived(op, (rest, b), min(ends), max(ends))


Int = int | Extent


def _terms(x: Int) -> Sequence[tuple[Factors, int]]:
    return x.terms if isinstance(x, Extent) else [((), operator.index(x))]


def is_fixed(*numbers: Int) -> bool:
    return Extent not in map(type, numbers)


def evaluated(x: Int, value_of: Callable[[int], int]) -> int:
    """`value_of` takes an unknown's number."""
    return sum(k * math.prod(map(value_of, f)) for f, k in x.terms) if isinstance(x, Extent) else x


def example(x: Int) -> int:
    return evaluated(x, lambda i: x.unknowns.all[i].example) if isinstance(x, Extent) else x


def usual(x: Int) -> int:
    """Of an extent, it has the example's sign and is never 0."""
    if not isinstance(x, Extent):
        return x
    value = evaluated(x, lambda i: x.unknowns.all[i].usual)
    return value if value * example(x) > 0 else example(x) or 1


def bounds(x: Int) -> tuple[int, int]:
    """The least and the most that it can be, as far as is provable."""
    if not isinstance(x, Extent):
        return x, x
    lowest = highest = 0
    for factors, coefficient in x.terms:
        ends = [coefficient]
        for unknown in map(x.unknowns.all.__getitem__, factors):
            ends = [a * b for a in ends for b in (unknown.lowest, unknown.highest)]
        lowest, highest = lowest + min(ends), highest + max(ends)
    return lowest, highest


def split(x: Int) -> tuple[Int, int]:
    """The part that varies, and the constant."""
    constant = dict(_terms(x)).get((), 0)
    return x - constant, constant


def quotient(a: Int, b: Int) -> Int | None:
    """None unless `b` provably divides `a`. It is not zero."""
    if not isinstance(some := a if isinstance(a, Extent) else b, Extent):
        return None if a % b else a // b
    (divisors, divisor), total = _terms(b)[0], some * 0
    while a:
        factors, coefficient = _terms(a)[0]
        if coefficient % divisor or Counter(divisors) - Counter(factors):
            return None
        part = some._of([(tuple((Counter(factors) - Counter(divisors)).elements()), coefficient // divisor)])
        a, total = a - part * b, total + part
    return total


def same(a: Int, b: Int) -> bool:
    """If they are equal in the example, every call is checked for that. Nothing follows from False."""
    if example(a) != example(b):
        return False
    if isinstance(difference := a - b, Extent) and -difference not in difference.unknowns.zero:
        difference.unknowns.zero[difference] = None
    return True


def largest(a: Int, b: Int) -> Int:
    return _extreme(max, a, b)


def smallest(a: Int, b: Int) -> Int:
    return _extreme(min, a, b)


def _extreme(op: Any, a: Int, b: Int) -> Int:
    low, high = bounds(difference := a - b)
    if not isinstance(difference, Extent) or low >= 0 or high <= 0:
        return a if (low >= 0) == (op is max) else b
    return difference.unknowns.derived(op, (a, b), *map(op, bounds(a), bounds(b)))


def magnitude(x: Int) -> int:
    """Of a stride, for choosing an order of axes."""
    return abs(usual(x))
