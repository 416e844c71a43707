"""Checks a call's sizes against all that its function assumes, and works out the memory that it needs."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from bridge._native import extents
from bridge._native.extents import Extent, Int, Unknowns
from bridge._native.plan import Plan

PATIENCE = 10_000  # calls of one set of dynamic sizes, which about pay for a function of their own
_REMEMBERED = 256  # sets of sizes
_LONG_CYCLES = 8_000  # a shorter call is mostly Python, so other threads would gain nothing

_SOURCE = """
def sizes_of({shapes}):
    try:
        {steps}
    except (ArithmeticError, RuntimeError):
        return None
    if {checks}:
        return Sizes(unknowns, {fields})
"""


@dataclass(slots=True)
class Sizes:
    unknowns: Unknowns
    values: dict[int, int]  # of the unknowns that have been asked for, by number
    given: tuple[int, ...]  # those that the function takes
    arena: int
    state: Sequence[tuple[int, ...]]
    written: Sequence[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    unlocks: int  # whether the call releases the interpreter's lock
    calls: int = 0  # so far

    def of(self, x: Int) -> int:
        return extents.evaluated(x, self._value)

    def _value(self, i: int) -> int:
        if i not in self.values:
            self.values[i] = self.unknowns.all[i].op(*map(self.of, self.unknowns.all[i].args))
        return self.values[i]


def checker(plan: Plan) -> Callable[..., Sizes | None]:
    """It takes each input's shape, whose rank and fixed sizes it trusts. It is written without loops, because
    every call may bring new sizes."""
    unknowns, inputs = plan.unknowns, plan.shapes[: plan.inputs]
    places: dict[Int, list[str]] = {}
    for i, shape in enumerate(inputs):
        for axis, size in enumerate(shape):
            if isinstance(size, Extent):
                places.setdefault(size, []).append(f"shape{i}[{axis}]")
    checks = [f"{' == '.join([str(size), *others])}" for size, (_, *others) in places.items() if others]
    checks += [f"0 < {size} <= {extents.LARGEST}" for size in places]
    checks += [f"{x} >= 0" for x in unknowns.nonnegative] + [f"{x} == 0" for x in unknowns.zero]
    work = math.prod(places)  # the cycles were counted at the usual sizes
    fields = [
        f"{{{', '.join(f'{i}: n{i}' for i in plan.listing.given)}}}",
        f"({''.join(f'n{i}, ' for i in plan.listing.given)})",
        *map(str, (plan.listing.arena, list(plan.shapes[plan.inputs :]), list(plan.written))),
        f"int({work} > {_LONG_CYCLES * extents.usual(work) / (plan.listing.cycles + 1)})",
    ]
    steps: list[str] = []
    names: dict[str, Any] = {"Sizes": Sizes, "torch": torch, "unknowns": unknowns}
    needed = set(re.findall(r"n\d+", " ".join([*checks, *fields])))
    for i, unknown in reversed(list(enumerate(unknowns.all))):
        if unknown.op and f"n{i}" in needed:
            names[f"op{i}"] = unknown.op
            steps.append(f"n{i} = op{i}{unknown.args}")
            needed.update(re.findall(r"n\d+", steps[-1]))
    steps += [f"{size} = {first}" for size, (first, *_) in places.items()]
    source = _SOURCE.format(
        shapes=", ".join(f"shape{i}" for i in range(plan.inputs)),
        steps="; ".join(reversed(steps)) or "pass",
        checks=" and ".join(checks) or True,
        fields=", ".join(fields),
    )
    exec(source, names)  # it holds no name from the model
    return lru_cache(_REMEMBERED)(names["sizes_of"])
