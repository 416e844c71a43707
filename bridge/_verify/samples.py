"""Seeded inputs that the source accepts, at two sizes of each dynamic dimension."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from bridge._builder import Dim, Value
from bridge._builder.graph import limits
from bridge._builder.programs.program import Program
from bridge._runtime.signature import Port
from bridge._verify.ranges import Uses, uses_of_inputs
from bridge._verify.runner import Arrays, Calls, CannotCheck, Refused, Runner, numpy_dtype

CALLS = 3

# Files do not say which sizes a model needs, so these are tried in turn. The larger ones are frames of audio.
_LENGTHS = (7, 12, 32, 64, 128, 224, 256, 512, 576, 1024, 4096, 16000, 24000)
_MOST_ELEMENTS = 1 << 20
_SAMPLE_RATE = 16000

Shapes = tuple[tuple[int, ...], ...]


class Trial(NamedTuple):
    """Consecutive calls from the initial state, and the source's answers."""

    calls: Calls
    expected: Calls

    def __str__(self) -> str:
        return ", ".join(str(list(x.shape)) for x in self.calls[0]) or "no inputs"


def generated_trials(source: Runner, program: Program) -> list[Trial]:
    uses, ports = uses_of_inputs(program), program.signature.inputs
    for i in source.sample_rates():
        uses[i].special.insert(0, _SAMPLE_RATE)
    causes: dict[Shapes, Refused] = {}

    def first_accepted(candidates: Sequence[Shapes]) -> Trial | None:
        """Audio that is shorter than one frame is accepted too, but its results are empty."""
        empty = None
        for shapes in candidates:
            try:
                trial = _accepted(source, program, uses, shapes)
            except Refused as error:
                causes[shapes] = error
                continue
            if any(x.size for outputs in trial.expected for x in outputs):
                return trial
            empty = empty or trial
        return empty

    if (first := first_accepted(_candidates(ports, batch=2))) is None:
        shapes, cause = next(iter(causes.items()))
        raise CannotCheck(
            f"the source needs inputs of your own. Of generated ones with shapes {list(map(list, shapes))}, "
            f"{source.runtime} says: {cause}"
        )
    taken = tuple(x.shape for x in first.calls[0])
    others = [shapes for shapes in _candidates(ports, batch=3) if shapes != taken and shapes not in causes]
    second = first_accepted(sorted(others, key=lambda shapes: _sizes_in_common(shapes, taken)))
    return [first] if second is None else [first, second]


def _candidates(ports: Sequence[Port], batch: int) -> list[Shapes]:
    """An input's first dynamic axis is taken for its batch, and axes of one name share their size."""

    def shapes(first: int, other: int) -> Shapes:
        named: dict[str, int] = {}

        def sizes(port: Port) -> Iterator[int]:
            choices = itertools.chain([first], itertools.repeat(other))
            for dim in port.dims or ():
                if isinstance(dim, int):
                    yield dim
                else:
                    yield next(choices) if dim is None else named.setdefault(dim, next(choices))

        return tuple(tuple(sizes(port)) for port in ports)

    for shape in (first := shapes(batch, _LENGTHS[0])):
        limits.check_size(shape, allocated=True)

    def within(most: int, pairs: Iterable[tuple[int, int]]) -> Iterator[Shapes]:
        most = max(most, sum(map(math.prod, first)))
        return (found for found in itertools.starmap(shapes, pairs) if sum(map(math.prod, found)) <= most)

    usual = within(_MOST_ELEMENTS, ((batch, n) for n in _LENGTHS))
    alike = within(_MOST_ELEMENTS // 16, ((n, n) for n in _LENGTHS))  # where the first axis is no batch
    single = within(_MOST_ELEMENTS, ((1, n) for n in (*_LENGTHS, 1)))  # where the graph bakes its batch in
    return list(dict.fromkeys([*usual, *alike, *single]))


def _sizes_in_common(a: Shapes, b: Shapes) -> int:
    return sum(x == y for x, y in zip(itertools.chain(*a), itertools.chain(*b), strict=True))


def _accepted(source: Runner, program: Program, uses: Sequence[Uses], shapes: Shapes) -> Trial:
    """Falls back on tame inputs where varied ones are invalid: under a logarithm, or as a dropout rate."""
    try:
        return _repeatable(source, _generated(program, uses, shapes, tame=False))
    except Refused:
        return _repeatable(source, _generated(program, uses, shapes, tame=True))


def _repeatable(source: Runner, calls: Calls) -> Trial:
    expected = source.run(calls)
    if any(x.dtype.kind in "fc" and np.isnan(x).any() for outputs in expected for x in outputs):
        raise Refused("the results hold NaN")
    if is_random(source, trial := Trial(calls, expected)):
        raise Refused("the results are random")
    return trial


def is_random(source: Runner, trial: Trial) -> bool:
    pairs = zip(trial.expected[0], source.run(trial.calls[:1])[0], strict=True)
    return any(a.shape != b.shape or not np.allclose(a, b, 1e-3, 1e-5, equal_nan=True) for a, b in pairs)


def _generated(program: Program, uses: Sequence[Uses], shapes: Shapes, tame: bool) -> Calls:
    random, pairs = np.random.default_rng(0), zip(program.inputs, shapes, strict=True)
    sizes = {dim: size for x, shape in pairs for dim, size in zip(x.dims or (), shape, strict=True)}
    shortest = min((size for dim, size in sizes.items() if not isinstance(dim, int)), default=2)

    def least(dims: Sequence[Dim]) -> int:
        return min(dim if isinstance(dim, int) else sizes.get(dim, shortest) for dim in dims)

    def values(x: Value, used: Uses, shape: tuple[int, ...], call: int) -> np.ndarray:
        single = x.dims is None or x.static_numel == 1
        if used.lengths:
            return random.integers(1, max(least(used.lengths), 1), shape, endpoint=True)
        if used.tables:
            return random.integers(0, max(least(used.tables), 1), shape)
        if single and used.special:
            return np.full(shape, used.special[0])
        if x.dtype == torch.bool:
            return np.full(shape, call % 2 == 0) if single else random.random(shape) < 0.7
        if x.dtype.is_floating_point or x.dtype.is_complex:
            if tame:
                return np.ones(shape) if single else random.uniform(0.1, 0.9, shape)
            real, imaginary = random.standard_normal((2, *shape))
            return real + 1j * imaginary if x.dtype.is_complex else real
        if tame:
            return np.ones(shape)
        if x.dtype.itemsize <= 2:  # pixels, or quantised numbers
            return random.integers(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max, shape, endpoint=True)
        # A vector may hold lengths or counts, and anything larger may be a mask.
        return random.integers(1, 4, shape) if len(shape) < 2 else random.random(shape) < 0.7

    def inputs(call: int) -> Arrays:
        arrays = []
        for x, used, shape in zip(program.inputs, uses, shapes, strict=True):
            arrays.append(np.array(values(x, used, shape, call)).astype(numpy_dtype(x.dtype)))
            if used.special and len(shape) > 1 and shape[1] > 1 and call == 1 and not tame:
                arrays[-1][:1, shape[1] // 2 :] = np.asarray(used.special[0])  # a padded row
        return arrays

    return [inputs(call) for call in range(CALLS)]
