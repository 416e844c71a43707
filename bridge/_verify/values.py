"""Seeded numbers that suit what a model does with each input."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from bridge._builder import Dim, Value
from bridge._builder.programs.program import Program
from bridge._verify.ranges import Uses
from bridge._verify.runner import Arrays, Calls, numpy_dtype

CALLS = 3

Shapes = tuple[tuple[int, ...], ...]


class Draw(NamedTuple):
    tame: bool = False  # for where varied numbers are invalid: under a logarithm, or as a dropout rate
    gain: float = 1.0
    case: int = 0  # which of its `cases` a scalar takes
    calls: int = CALLS


def cases(x: Value, used: Uses) -> list[float]:
    """Each number that a scalar is tested for, and one that fails every test."""
    tested = list(dict.fromkeys(used.special)) if _is_single(x) else []
    return tested and [*tested, max(tested) + 1 if tested[0] // 2 in tested else tested[0] // 2]


def drawn(program: Program, uses: Sequence[Uses], shapes: Shapes, draw: Draw) -> Calls:
    random = np.random.default_rng(np.float32(draw.gain).view(np.uint32))
    pairs = zip(program.inputs, shapes, strict=True)
    sizes = {dim: size for x, shape in pairs for dim, size in zip(x.dims or (), shape, strict=True)}
    shortest = min((size for dim, size in sizes.items() if not isinstance(dim, int)), default=2)

    def least(dims: Sequence[Dim]) -> int:
        return min(dim if isinstance(dim, int) else sizes.get(dim, shortest) for dim in dims)

    def values(x: Value, used: Uses, shape: tuple[int, ...], call: int) -> np.ndarray:
        single = _is_single(x)
        if used.lengths:
            return random.integers(1, max(least(used.lengths), 1), shape, endpoint=True)
        if used.tables:
            return random.integers(0, max(least(used.tables), 1), shape)
        if choices := cases(x, used):
            return np.full(shape, choices[draw.case % len(choices)])
        if x.dtype == torch.bool:
            is_on = call % 2 == 0 and not draw.tame  # it may switch training on
            return np.full(shape, is_on) if single else random.random(shape) < 0.7
        if x.dtype.is_floating_point or x.dtype.is_complex:
            if single and call == 0 and not draw.tame:  # it may be a threshold on a probability
                return random.uniform(0.5, 0.9, shape)
            if draw.tame:
                return np.ones(shape) if single else draw.gain * random.uniform(0.1, 0.9, shape)
            real, imaginary = draw.gain * random.standard_normal((2, *shape))
            return real + 1j * imaginary if x.dtype.is_complex else real
        if draw.tame:
            return np.ones(shape)
        if x.dtype.itemsize <= 2:  # pixels, or quantised numbers
            low, high = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
            if used.zero is None:
                return random.integers(low, high, shape, endpoint=True)
            spread = draw.gain * (high - low) / 6
            return np.round(used.zero + spread * random.standard_normal(shape)).clip(low, high)
        # A vector may hold lengths or counts, and anything larger may be a mask.
        return random.integers(1, 4, shape) if len(shape) < 2 else random.random(shape) < 0.7

    def inputs(call: int) -> Arrays:
        arrays = []
        for x, used, shape in zip(program.inputs, uses, shapes, strict=True):
            arrays.append(np.array(values(x, used, shape, call)).astype(numpy_dtype(x.dtype)))
            if used.special and len(shape) > 1 and shape[1] > 1 and call == 1 and not draw.tame:
                arrays[-1][:1, shape[1] // 2 :] = np.asarray(used.special[0])  # a padded row
        return arrays

    return [inputs(call) for call in range(draw.calls)]


def _is_single(x: Value) -> bool:
    return x.dims is None or x.static_numel == 1
