"""Finds generated inputs that the source accepts: at several sizes and magnitudes, and down each branch."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from bridge._builder.graph import limits
from bridge._builder.programs.program import Program
from bridge._verify.ranges import uses_of_inputs
from bridge._verify.reading import Reading, TooSmall
from bridge._verify.runner import Calls, CannotCheck, Refused, Runner
from bridge._verify.values import Draw, Shapes, cases, drawn

# Files do not say which sizes a model needs, so these are tried in turn. The larger ones are frames of audio.
_LENGTHS = (7, 12, 32, 64, 128, 224, 256, 512, 576, 1024, 4096, 16000, 24000)
_MOST_ELEMENTS, _FEW_ELEMENTS = 1 << 20, 1 << 16
_SAMPLE_RATE = 16000
_QUIET, _LOUD = 1 / 8, 16.0
_MOST_CASES = 4
_MANY_ROWS = 256
_RANKINGS = (torch.argmax, torch.argmin, torch.sort, torch.topk)


class Trial(NamedTuple):
    """Consecutive calls from the initial state, and the source's answers."""

    calls: Calls
    expected: Calls
    draw: Draw = Draw()

    @property
    def shapes(self) -> Shapes:
        return tuple(x.shape for x in self.calls[0])

    def __str__(self) -> str:
        return ", ".join(str(list(shape)) for shape in self.shapes) or "no inputs"


class _AtAnySize(Refused):
    """Larger inputs would not help, and in a model that makes speech from text they would take gigabytes."""


class Sampler:
    def __init__(self, source: Runner, reading: Reading) -> None:
        self._source, self._reading = source, reading
        self._program: Program = reading.program
        self._uses = uses_of_inputs(self._program)
        for i in source.sample_rates():
            self._uses[i].special.insert(0, _SAMPLE_RATE)
        self._causes: dict[Shapes, Refused] = {}
        self._taken: dict[Shapes, tuple[int, int]] = {}
        self.first = self._search(batch=2) or self._last_resort()

    def usual(self) -> list[Trial]:
        """The first trial, the same with smaller numbers, and one at other sizes."""
        first = self.first
        quiet = self._optional(first.shapes, first.draw._replace(gain=_QUIET))
        return [trial for trial in (first, quiet, self._search(batch=3, unlike=first.shapes)) if trial]

    def unusual(self) -> list[Trial]:
        """The other cases of a scalar that picks a branch, and each at sizes that are 1, long or unequal."""
        count = max(map(len, map(cases, self._program.inputs, self._uses)), default=0)
        found = (self._search(batch=2, case=case) for case in range(1, min(count, _MOST_CASES)))
        others = [trial for trial in found if trial]
        return [*others, *(trial for start in (self.first, *others) for trial in self._resized(start))]

    def _resized(self, start: Trial) -> Iterator[Trial]:
        batch, n = self._taken[start.shapes]
        choices = [(1, n), (batch, 1, n), (batch, n, 1), (1, 1), (batch, 2 * n, n), (batch, 9 * n, 8 * n)]
        if any(x.dtype.kind in "biu" for x in start.expected[0]):  # a label shows little, so see many
            choices.append((_MANY_ROWS, n))
        most = max(_FEW_ELEMENTS, 2 * _elements(start.shapes))
        for shapes in dict.fromkeys(itertools.starmap(self._shapes, choices)):
            fits = shapes != start.shapes and _elements(shapes) <= most
            if fits and (trial := self._optional(shapes, start.draw._replace(calls=2))):
                yield trial

    def loud(self) -> list[Trial]:
        """Large numbers reach clips. They also saturate scores, and runtimes rank the ties differently."""
        if self.first.draw.tame or any(node.op in _RANKINGS for node in self._program.body.walk()):
            return []
        trial = self._optional(self.first.shapes, Draw(gain=_LOUD))
        return [trial] if trial else []

    def _search(self, batch: int, unlike: Shapes | None = None, case: int = 0) -> Trial | None:
        candidates = self._candidates(batch)
        if unlike is not None:
            candidates = [shapes for shapes in candidates if shapes != unlike and shapes not in self._causes]
            candidates.sort(key=lambda shapes: _sizes_in_common(shapes, unlike))
        for shapes, tame in itertools.product(candidates, (False, True)):
            try:
                return self._trial(shapes, Draw(tame, case=case))
            except Refused as error:
                if tame:
                    self._causes[shapes] = error
                if tame and isinstance(error, _AtAnySize):
                    return None
        return None

    def _last_resort(self) -> Trial:
        """A size that seems too small may still show a wrong shape, or a fault in how the source was read."""
        for shapes, cause in self._causes.items():
            if isinstance(cause, TooSmall) and (trial := self._optional(shapes, Draw(), strict=False)):
                return trial
        shapes, cause = next(iter(self._causes.items()))
        raise CannotCheck(
            f"the source needs inputs of your own. Of generated ones with shapes {list(map(list, shapes))}, "
            f"{self._source.runtime} says: {cause}"
        )

    def _optional(self, shapes: Shapes, draw: Draw, strict: bool = True) -> Trial | None:
        try:
            return self._trial(shapes, draw, strict)
        except Refused:
            return None

    def _trial(self, shapes: Shapes, draw: Draw, strict: bool = True) -> Trial:
        calls = drawn(self._program, self._uses, shapes, draw)
        if strict and self._reading.is_too_small(calls[0]):
            raise TooSmall("they are smaller than one of the model's windows")
        trial = Trial(calls, self._source.run(calls), draw)
        results = list(itertools.chain(*trial.expected))
        if any(x.dtype.kind in "fc" and np.isnan(x).any() for x in results):
            is_large = sum(x.size for x in trial.expected[0]) > _FEW_ELEMENTS
            raise (_AtAnySize if is_large else Refused)("the results hold NaN")
        if strict and not any(x.size for x in results):  # as for audio that is shorter than one frame
            raise TooSmall("the results are empty")
        if is_random(self._source, trial):
            raise _AtAnySize("the results are random")
        return trial

    def _candidates(self, batch: int) -> list[Shapes]:
        for shape in (first := self._shapes(batch, _LENGTHS[0])):
            limits.check_size(shape, allocated=True)

        def within(most: int, pairs: Iterable[tuple[int, int]]) -> Iterator[Shapes]:
            for pair in pairs:
                if _elements(shapes := self._shapes(*pair)) <= max(most, _elements(first)):
                    self._taken.setdefault(shapes, pair)
                    yield shapes

        usual = within(_MOST_ELEMENTS, ((batch, n) for n in _LENGTHS))
        alike = within(_FEW_ELEMENTS, ((n, n) for n in _LENGTHS))  # where the first axis is no batch
        single = within(
            _MOST_ELEMENTS, ((1, n) for n in (*_LENGTHS, 1))
        )  # where the graph bakes its batch in
        return list(dict.fromkeys([*usual, *alike, *single]))

    def _shapes(self, batch: int, *others: int) -> Shapes:
        """An input's first dynamic axis is taken for its batch, and axes of one name share their size."""
        named: dict[str, int] = {}

        def sizes(dims: Sequence[int | str | None]) -> Iterator[int]:
            choices = itertools.chain([batch], itertools.cycle(others))
            for dim in dims:
                if isinstance(dim, int):
                    yield dim
                else:
                    yield next(choices) if dim is None else named.setdefault(dim, next(choices))

        return tuple(tuple(sizes(port.dims or ())) for port in self._program.signature.inputs)


def is_random(source: Runner, trial: Trial) -> bool:
    pairs = zip(trial.expected[0], source.run(trial.calls[:1])[0], strict=True)
    return any(a.shape != b.shape or not np.allclose(a, b, 1e-3, 1e-5, equal_nan=True) for a, b in pairs)


def _elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _sizes_in_common(a: Shapes, b: Shapes) -> int:
    return sum(x == y for x, y in zip(itertools.chain(*a), itertools.chain(*b), strict=True))
