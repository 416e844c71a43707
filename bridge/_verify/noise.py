"""Measures how far harmless changes move a source's results.

The converted model is not consulted, so a fault cannot widen its own tolerance.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from bridge._verify.reading import Rounding
from bridge._verify.runner import Arrays, Calls, Refused, Runner, refusals
from bridge._verify.samples import Trial
from bridge._verify.tolerance import distances

_NUDGE = 2**-22  # two steps of a float32
_LEVELS = (127, 113)  # each rounds differently, about as coarsely as int8


class Noise:
    """`reading` is the source in torch, if the converted model rounds where the source has no fixed grid."""

    def __init__(self, source: Runner, reading: Runner | None) -> None:
        self._source, self._reading = source, reading
        self._measured: dict[int, tuple[Trial, list[Calls]]] = {}
        self._kernels: Sequence[Runner] | None = None

    def gaps(self, trials: Sequence[Trial], output: int) -> list[Arrays]:
        """For each kind of change, how far each element of `output` moved in each call of `trials`."""
        for trial in trials:
            if id(trial) not in self._measured:
                self._measured[id(trial)] = trial, self._measure(trial)
        kinds = zip(*(self._measured[id(trial)][1] for trial in trials), strict=True)
        return [[outputs[output] for calls in kind for outputs in calls] for kind in kinds]

    def _measure(self, trial: Trial) -> list[Calls]:
        random = np.random.default_rng(0)
        nudged = [[_nudged(x, random) for x in inputs] for inputs in trial.calls]
        if self._kernels is None:  # token ids cannot be nudged, so other kernels must show the noise
            is_still = all(map(np.array_equal, nudged[0], trial.calls[0]))
            self._kernels = ()
            with suppress(Refused), refusals():
                self._kernels = self._source.other_kernels() if self._source.rounds or is_still else ()
        runs = [partial(self._source.run, nudged), *(partial(k.run, trial.calls) for k in self._kernels)]
        found = [_moved(run, trial.expected) for run in runs]
        if self._reading:
            exact: Calls = ()
            with suppress(Refused):
                exact = self._reading.run(trial.calls)
            for levels in _LEVELS:
                with Rounding(levels):
                    found.append(_moved(partial(self._reading.run, trial.calls), trial.expected, exact))
        return found


def _moved(run: Callable[[], Calls], expected: Calls, start: Calls | None = None) -> Calls:
    """Zero wherever the change proves nothing: it fails, or it gives NaN or another shape."""

    def gap(got: np.ndarray, before: np.ndarray, like: np.ndarray) -> np.ndarray:
        alike = got.shape == before.shape == like.shape
        return np.nan_to_num(distances(got, before), posinf=0) if alike else np.zeros(like.shape)

    with suppress(Refused):
        if start := expected if start is None else start:
            return [list(map(gap, *outputs)) for outputs in zip(run(), start, expected, strict=True)]
    return [[np.zeros(x.shape) for x in outputs] for outputs in expected]


def _nudged(x: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whole numbers stay, since they may be token ids or mask values."""
    if x.dtype.kind != "f":
        return x
    moved = x * (1 + _NUDGE * random.choice((-1.0, 1.0), x.shape))
    return np.where(x == np.round(x), x, moved).astype(x.dtype)
