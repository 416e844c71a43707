"""How far two results lie apart, and how far they may. docs/command-line.md gives the rules."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bridge._verify.runner import Arrays, Refused, Runner, refusals
from bridge._verify.samples import Trial

FLOAT, HALF, ROUNDED = 1e-4, 2e-2, 2e-2  # fractions of an output's scale
_NUDGE = 2**-22  # two steps of a float32
_NOISE_MARGIN, _MOST_NOISE = 8, 1e-2
_KERNEL_MARGIN, _MOST_DISAGREEMENT = 2, 0.25
_MASK_VALUE = 1e4  # an element this large does not set the scale for the others


class Tolerance(NamedTuple):
    absolute: float
    relative: float = 0.0

    def admits(self, got: np.ndarray, expected: np.ndarray) -> bool:
        magnitudes = np.nan_to_num(np.abs(_wide(expected)), posinf=0)
        return bool((distances(got, expected) <= np.maximum(self.absolute, self.relative * magnitudes)).all())


def distances(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Infinite where only one is NaN."""
    if a.dtype.kind in "iu" and a.dtype == b.dtype:  # float64 cannot tell large integers apart
        with np.errstate(over="ignore"):
            return np.asarray(np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}").astype(np.float64)
    a, b = _wide(a), _wide(b)
    with np.errstate(invalid="ignore"):
        gaps = np.abs(a - b)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.where(np.isnan(gaps), np.inf, gaps))


def largest_error(got: np.ndarray, expected: np.ndarray) -> float:
    return float(distances(got, expected).max(initial=0)) if got.shape == expected.shape else math.inf


def tolerances(source: Runner, trials: Sequence[Trial], half: bool) -> list[Tolerance]:
    """One for each output. Only the source is consulted, so a fault cannot widen its own tolerance."""
    columns = list(zip(*(outputs for trial in trials for outputs in trial.expected), strict=True))
    if source.rounds:
        others: Sequence[Runner] = ()
        with suppress(Refused), refusals():
            others = source.other_kernels()
        reruns = [(other, trial.calls, trial) for other in others for trial in trials]
        margin, most = _KERNEL_MARGIN, _MOST_DISAGREEMENT
    else:
        reruns, margin, most = [], _NOISE_MARGIN, _MOST_NOISE
    random = np.random.default_rng(0)
    reruns += [(source, [_nudged(inputs, random) for inputs in trial.calls], trial) for trial in trials]
    noise = [0.0] * len(columns)
    for runner, calls, trial in reruns:
        with suppress(Refused):
            for got, expected in zip(runner.run(calls), trial.expected, strict=True):
                errors = map(largest_error, got, expected)
                noise = [max(a, b) if b < math.inf else a for a, b in zip(noise, errors, strict=True)]
    found = []
    for values, spread in zip(columns, noise, strict=True):
        absolute, relative = plain_tolerance(values, source.rounds, half)
        measured = min(margin * spread, most * _scale(values)) if absolute or relative else 0.0
        found.append(Tolerance(max(absolute, measured), relative))
    return found


def plain_tolerance(values: Arrays, rounds: bool, half: bool) -> Tolerance:
    """For a tensor that took each of `values`. Integers must be equal, unless they are quantised numbers."""
    dtype = values[0].dtype
    if dtype.kind not in "fc" and not (rounds and dtype.kind in "iu" and dtype.itemsize <= 2):
        return Tolerance(0.0)
    fraction = ROUNDED if rounds else HALF if half or dtype == np.float16 else FLOAT
    if dtype.kind in "iu":
        return Tolerance(max(fraction * _scale(values), 1.0))
    return Tolerance(fraction * _scale(values), fraction)


def _scale(values: Arrays) -> float:
    if values[0].dtype.kind in "iu":  # its zero point could be anywhere
        every = np.concatenate([x.reshape(-1) for x in values]).astype(np.float64)
        return float(np.ptp(every)) if every.size else 0.0
    magnitudes = [np.abs(_wide(x)) for x in values]
    return max(float(x.max(initial=0, where=x < _MASK_VALUE)) for x in magnitudes)


def _nudged(inputs: Arrays, random: np.random.Generator) -> Arrays:
    """Whole numbers stay, since they may be token ids or mask values."""

    def nudged(x: np.ndarray) -> np.ndarray:
        moved = x * (1 + _NUDGE * random.choice((-1.0, 1.0), x.shape))
        return np.where(x == np.round(x), x, moved).astype(x.dtype)

    return [nudged(x) if x.dtype.kind == "f" else x for x in inputs]


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
