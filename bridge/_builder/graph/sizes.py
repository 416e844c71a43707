"""Arithmetic on sizes, and what can be proved about dimensions."""

import operator
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any, Protocol

import torch

from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Dim, Size, Value
from bridge._errors import Invalid

OPS = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    operator.mod,
    torch.sym_max,
    torch.sym_min,
)


class Solver(Protocol):
    """A back end that checks each call's sizes may know more of them. None is no answer."""

    def computed(self, op: Any, a: Dim, b: Dim) -> Dim | None: ...

    def same(self, a: Dim | None, b: Dim | None) -> bool: ...

    def common(self, dims: Sequence[Dim], broadcasts: bool) -> Dim | None: ...

    def folded(self, op: Any, args: Sequence[Any]) -> Any: ...

    def typed(self, typed: Any, *call: Any) -> Any: ...


solver: ContextVar[Solver | None] = ContextVar("bridge_solver", default=None)


def compute(op: Any, a: Dim, b: Dim) -> Dim:
    if op in (operator.floordiv, operator.mod) and b == 0:
        raise Invalid("it divides a size by zero")
    if isinstance(a, int) and isinstance(b, int):
        return op(a, b)
    if (helper := solver.get()) and (solved := helper.computed(op, a, b)) is not None:
        return solved
    if isinstance(a, int) and op in (operator.add, operator.mul, torch.sym_max, torch.sym_min):
        a, b = b, a
    if (simpler := _simplify(op, a, b)) is not None:
        return simpler
    here = scope.current.get()
    if (size := here.find((op, a, b))) is None:
        size = here.recorded[op, a, b] = Size(op, (a, b))
        signs = nonnegative(a), nonnegative(b)
        by_op = {operator.sub: False, operator.mod: signs[1], torch.sym_max: any(signs)}
        size.nonnegative = by_op.get(op, all(signs))
    return size


def _simplify(op: Any, a: Dim, b: Dim) -> Dim | None:
    if op is operator.sub and isinstance(b, int):
        return a + -b
    if op is operator.add and isinstance(b, int) and isinstance(a, Size) and a.op is operator.add:
        return a.args[0] + (a.args[1] + b) if isinstance(a.args[1], int) else (None if b else a)
    if (op, b) in ((operator.add, 0), (operator.mul, 1), (operator.floordiv, 1)):
        return a
    if (op, b) in ((operator.mul, 0), (operator.mod, 1), (operator.sub, a)):
        return 0
    if op in (torch.sym_max, torch.sym_min):
        for low, high in ((b, a), (a, b)):
            if _at_most(low, high):
                return high if op is torch.sym_max else low
    return exact_quotient([a], [b]) if op is operator.floordiv else None


def _at_most(a: Dim, b: Dim, depth: int = 4) -> bool:
    """Whether `a <= b` follows from the minima and maxima that they are made of."""
    if isinstance(a, int) and (a <= b if isinstance(b, int) else a <= 0 and b.nonnegative):
        return True
    if a == b or not depth:
        return a == b
    of_low, of_high = {torch.sym_min: any, torch.sym_max: all}, {torch.sym_min: all, torch.sym_max: any}
    if isinstance(a, Size) and a.op in of_low and of_low[a.op](_at_most(x, b, depth - 1) for x in a.args):
        return True
    return (
        isinstance(b, Size) and b.op in of_high and of_high[b.op](_at_most(a, x, depth - 1) for x in b.args)
    )


def nonnegative(dim: Dim) -> bool:
    return dim.nonnegative if isinstance(dim, Size) else dim >= 0


def largest(a: Dim, b: Dim) -> Dim:
    return compute(torch.sym_max, a, b)


def smallest(a: Dim, b: Dim) -> Dim:
    return compute(torch.sym_min, a, b)


def is_negative(dim: Dim) -> Dim:
    """1 or 0."""
    return 0 if nonnegative(dim) else -largest(smallest(dim, 0), -1)


def from_start(index: Dim, size: Dim) -> Dim:
    """A negative index counts from the end."""
    return index + size * is_negative(index)


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """For a positive `b`."""
    return (a + (b - 1)) // b


def exact_quotient(numerator: Sequence[Dim], denominator: Sequence[Dim]) -> Dim | None:
    """The ratio of two products, if every factor of the second cancels."""
    (top, unknown), (bottom, divisors) = _factors(numerator), _factors(denominator)
    for divisor in divisors:
        if divisor not in unknown:
            return None
        unknown.remove(divisor)
    return product([*unknown, top // bottom]) if bottom and top % bottom == 0 else None


def _factors(dims: Sequence[Dim]) -> tuple[int, list[Size]]:
    known, unknown, pending = 1, [], list(dims)
    while pending:
        dim = pending.pop()
        if isinstance(dim, int):
            known *= dim
        elif dim.op is operator.mul:
            pending += dim.args
        else:
            unknown.append(dim)
    return known, sorted(unknown, key=operator.attrgetter("serial"))


def are_equal(a: Dim | None, b: Dim | None) -> bool:
    """Provably, or by a check of each call."""
    return a == b or bool((helper := solver.get()) and helper.same(a, b))


def agree(*dims: Dim, what: str = "sizes") -> Dim:
    """The best known of dimensions that must be equal."""
    known = {dim for dim in dims if isinstance(dim, int)}
    if len(known) > 1:
        raise Invalid(f"{what} must be equal, and are {' and '.join(map(str, sorted(known)))}")
    solved = _solved(dims, broadcasts=False)
    return known.pop() if known else dims[0] if solved is None else solved


def _solved(dims: Sequence[Dim], broadcasts: bool) -> Dim | None:
    return helper.common(dims, broadcasts) if (helper := solver.get()) else None


def with_rank(shape: Sequence[Dim], rank: int) -> list[Dim]:
    """`shape` behind as many ones as broadcasting would put there."""
    return [*[1] * (rank - len(shape)), *shape]


def broadcast(*shapes: Sequence[Dim]) -> list[Dim | None]:
    rank = max(map(len, shapes))
    result: list[Dim | None] = []
    for dims in zip(*(with_rank(shape, rank) for shape in shapes), strict=True):
        others = list(dict.fromkeys(dim for dim in dims if dim != 1)) or [1]
        if (solved := _solved(others, broadcasts=True)) is not None:
            others = [solved]
        best = agree(*others, what="sizes that broadcast")
        # Either of two dynamic sizes may turn out to be 1.
        result.append(best if isinstance(best, int) or len(others) == 1 else None)
    return result


def common_shape(*shapes: Sequence[Dim]) -> list[Dim]:
    """`broadcast`, with a formula in place of each None."""

    def stretched(a: Dim, b: Dim) -> Dim:
        known = broadcast([a], [b])[0]
        return largest(a, b) * smallest(a * b, 1) if known is None else known

    aligned = (with_rank(shape, max(map(len, shapes))) for shape in shapes)
    return [reduce(stretched, column) for column in zip(*aligned, strict=True)]


def pad_pairs(x: Value, pad: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """The amounts of an `F.pad`, for every axis in order."""
    return [*[(0, 0)] * (x.ndim - len(pad) // 2), *zip(pad[-2::-2], pad[::-2], strict=True)]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Invalid(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
