"""Checks a call's sizes against all that its function assumes, and works out the memory that it needs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from bridge._native import extents
from bridge._native.extents import Extent, Int
from bridge._native.plan import Plan

_REMEMBERED = 256  # sets of sizes
_LONG_CYCLES = 50_000  # a shorter call would wait longer for the interpreter's lock than it runs

_SOURCE = """
def sizes_of({shapes}):
    try:
        {unknowns}
    except (ArithmeticError, RuntimeError):
        return None
    if {checks}:
        return Sizes(({values}), ({given}), {arena}, [{state}], [{written}], int({is_long}))
"""


@dataclass(slots=True)
class Sizes:
    values: Sequence[int]  # of every unknown
    given: Sequence[int]  # those that the function takes
    arena: int
    state: Sequence[tuple[int, ...]]
    written: Sequence[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    unlocks: int  # whether the call releases the interpreter's lock
    calls: int = 0  # so far

    def of(self, x: Int) -> int:
        return extents.evaluated(x, self.values.__getitem__)


def checker(plan: Plan) -> Callable[..., Sizes | None]:
    """It takes each input's shape, whose rank and fixed sizes it trusts. It is written without loops, because
    every call may bring new sizes."""
    unknowns, inputs = plan.unknowns, plan.shapes[: plan.inputs]
    places: dict[Int, list[str]] = {}
    for i, shape in enumerate(inputs):
        for axis, size in enumerate(shape):
            if isinstance(size, Extent):
                places.setdefault(size, []).append(f"shape{i}[{axis}]")
    given = [f"{size} = {first}" for size, (first, *_) in places.items()]
    derived = [f"n{i} = op{i}{unknown.args}" for i, unknown in enumerate(unknowns.all) if unknown.op]
    checks = [f"{' == '.join([str(size), *others])}" for size, (_, *others) in places.items() if others]
    checks += [f"0 < {size} <= {extents.LARGEST}" for size in places]
    checks += [f"{x} >= 0" for x in unknowns.nonnegative] + [f"{x} == 0" for x in unknowns.zero]
    work = math.prod(places)  # the cycles were counted at the usual sizes
    source = _SOURCE.format(
        shapes=", ".join(f"shape{i}" for i in range(plan.inputs)),
        unknowns="; ".join([*given, *derived]) or "pass",
        checks=" and ".join(checks) or True,
        values="".join(f"n{i}, " for i in range(len(unknowns.all))),
        given="".join(f"n{i}, " for i in plan.listing.given),
        arena=plan.listing.arena,
        state=", ".join(map(str, plan.shapes[plan.inputs :])),
        written=", ".join(map(str, plan.written)),
        is_long=f"{work} > {_LONG_CYCLES * extents.usual(work) / (plan.listing.cycles + 1)}",
    )
    names: dict[str, Any] = {f"op{i}": unknown.op for i, unknown in enumerate(unknowns.all)}
    exec(source, names := names | {"Sizes": Sizes, "torch": torch})  # it holds no name from the model
    return lru_cache(_REMEMBERED)(names["sizes_of"])
