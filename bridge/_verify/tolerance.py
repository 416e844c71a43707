"""How far two results lie apart, and how far they may. docs/command-line.md gives the rules."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge._verify.runner import Arrays

_MASK_VALUE = 1e4  # an element this large does not set the scale for the others
_ENOUGH_VALUES = 9  # to know a column's scale by
_FAR_LARGER = 16
_MOST_TYPICAL = 0.25  # of the scale, or of the labels
_COARSEST_STEP = 0.05  # of the scale
_LEAST_PROBABILITY = 1e-30


class Rule(NamedTuple):
    """An error may be `fraction` of the scale, or `margin` times the source's noise up to `most` of it."""

    fraction: float
    margin: float
    most: float
    rounds: bool = False


EXACT = Rule(0, 0, 0)
FLOAT = Rule(1e-4, 8, 1e-2)
HALF = Rule(2e-2, 8, 1e-2)
CALIBRATED = Rule(2e-2, 2, 0.25, rounds=True)
ROUNDED = Rule(2e-2, 3, 2.0, rounds=True)  # rounding can flip a gate, and with it the sign of an element


class Tolerance(NamedTuple):
    absolute: float
    relative: float = 0.0
    columns: Sequence[np.ndarray] = ()  # tighter limits, each of which broadcasts along all axes but one
    probability: float = math.inf  # the share of itself by which an element may be off, however small it is
    typical: float = math.inf  # the limit on `typical_error`

    def excess(self, got: np.ndarray, expected: np.ndarray) -> tuple[float, float] | None:
        """The largest error that is too large, and what was allowed there."""
        magnitudes = _magnitudes(expected)
        allowed = np.full(expected.shape, self.absolute)
        for limits in self.columns:
            allowed = np.minimum(allowed, limits)
        if self.probability < math.inf:
            allowed = np.minimum(allowed, self.probability * magnitudes + _LEAST_PROBABILITY)
        allowed, errors = np.maximum(allowed, self.relative * magnitudes), distances(got, expected)
        if not (wrong := errors > allowed).any():
            return None
        worst = np.argmax(np.where(wrong, errors, 0))
        return float(errors.flat[worst]), float(np.ravel(allowed)[worst])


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


def typical_error(gaps: Arrays, values: Arrays) -> float:
    """The root mean square. A wrong label counts as 1, and a mask value not at all."""
    every, expected = _joined(gaps), _joined(values)
    every = every > 0 if _is_label(expected.dtype) else np.where(_counts(expected), every, 0)
    return math.sqrt(np.square(every, dtype=np.float64).mean()) if every.size else 0.0


def tolerance(values: Arrays, noises: Sequence[Arrays], rule: Rule, columns: bool = False) -> Tolerance:
    """For a tensor that took each of `values`. Each of `noises` is how far a harmless change moved them."""
    dtype, scale = values[0].dtype, scale_of(values)
    if rule is EXACT or (dtype.kind not in "fc" and not rule.rounds):
        return Tolerance(0.0)
    typical = rule.margin * max((typical_error(gaps, values) for gaps in noises), default=0.0)
    if _is_label(dtype):  # rounding flips the few that were nearly tied
        few = math.sqrt(max(rule.fraction, 1.5 / max(_joined(values).size, 1)))
        return Tolerance(math.inf, typical=min(max(few, typical), math.sqrt(_MOST_TYPICAL)))
    rule = HALF if dtype == np.float16 and not rule.rounds else rule
    noise = [np.maximum.reduce([np.zeros(x.shape), *gaps]) for x, *gaps in zip(values, *noises, strict=True)]
    integers = dtype.kind in "iu"
    step = 1.0 if integers else _step(values, scale) if rule is CALIBRATED else 0.0
    measured = min(rule.margin * float(_joined(noise).max(initial=0)), rule.most * scale)
    typical = max(rule.fraction * scale / 4, min(typical, min(rule.most / 2, _MOST_TYPICAL) * scale), step)
    return Tolerance(
        max(rule.fraction * scale, measured, step),
        0.0 if integers else rule.fraction,
        _columns(values, noise, rule, scale) if columns and not integers else (),
        typical=typical if rule.rounds else math.inf,
    )


def _step(values: Arrays, scale: float) -> float:
    """A little over the spacing of dequantised numbers."""
    gaps = np.diff(np.unique(np.nan_to_num(_joined(values).real, posinf=0, neginf=0)))
    return 1.01 * float(gaps.min(initial=_COARSEST_STEP * scale, where=gaps > FLOAT.fraction * scale))


def _columns(values: Arrays, noise: Arrays, rule: Rule, scale: float) -> list[np.ndarray]:
    """A column is the elements with one index along an axis whose size never changes."""
    if len({x.ndim for x in values}) > 1:
        return []
    magnitudes, found = [np.where(_counts(x), _magnitudes(x), 0) for x in values], []
    for axis, sizes in enumerate(zip(*(x.shape for x in values), strict=True)):
        if len(set(sizes)) > 1 or sizes[0] < 2:
            continue
        own, moved = (
            np.hstack([np.moveaxis(np.abs(x), axis, 0).reshape(sizes[0], -1) for x in arrays])
            for arrays in (magnitudes, noise)
        )
        if not own.any():
            continue
        scales = own.max(1)
        # A column that is seldom seen or often zero may be small by chance, with its neighbours' errors.
        unknown = (own == 0).any(1) | (own.shape[1] < _ENOUGH_VALUES)
        usual = np.quantile(scales[scales > 0], 0.5, method="lower")
        # Runtimes compute sigmoid, tanh and erf to a share of 1, however small the result.
        least = np.maximum(min(scale, 1.0), np.where(unknown, usual, 0)) / 10
        # One column gives few samples of its noise, so it shares those of all that are not far larger.
        order = np.argsort(scales)
        peers = np.searchsorted(scales[order], _FAR_LARGER * scales, side="right") - 1
        shared = np.maximum.accumulate(moved.max(1)[order])[peers]
        limits = np.maximum(rule.fraction * np.maximum(scales, least), 2 * rule.margin * shared)
        found.append(limits.reshape(-1, *[1] * (values[0].ndim - axis - 1)))
    return found


def scale_of(values: Arrays) -> float:
    every = _joined(values)
    if every.dtype.kind in "iu":  # its zero point could be anywhere
        return float(np.ptp(_wide(every))) if every.size else 0.0
    return float(_magnitudes(every).max(initial=0, where=_counts(every)))


def _is_label(dtype: np.dtype) -> bool:
    """Narrow integers are taken for quantised numbers."""
    return dtype.kind == "b" or (dtype.kind in "iu" and dtype.itemsize > 2)


def _counts(x: np.ndarray) -> np.ndarray:
    return (np.abs(_wide(x)) < _MASK_VALUE) | (x.dtype.kind in "iu")


def _magnitudes(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.abs(_wide(x)), posinf=0)


def _joined(arrays: Arrays) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in arrays])


def _wide(x: np.ndarray) -> np.ndarray:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)
