"""Runs both models on the same calls, and judges the results."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from bridge._api import to_torch
from bridge._builder.programs.program import Program
from bridge._errors import BridgeError
from bridge._verify.divergence import first_divergence
from bridge._verify.given import given_trial
from bridge._verify.pairing import Pair, paired
from bridge._verify.report import Report
from bridge._verify.runner import Arrays, Calls, CannotCheck, Refused, Runner, refusals
from bridge._verify.samples import CALLS, Trial, generated_trials
from bridge._verify.tolerance import Tolerance, largest_error, tolerances
from bridge._verify.torch_runner import Torch
from bridge.frontends.request import Request


class _Fault(NamedTuple):
    output: int
    calls: Calls  # up to the one that went wrong
    note: str


def compare(
    source: Any, converted: Any, inputs: Any, request: Request, atol: float | None, first_calls: bool = False
) -> Report:
    """`first_calls` is for a converted model that is meant to start afresh on every call."""
    if atol is not None and not 0 <= atol < math.inf:
        raise BridgeError(f"atol must be a finite number, and not negative; it is {atol}")
    with paired(source, converted, request) as pair:
        if first_calls:
            pair = pair._replace(source=_Afresh(pair.source))
        trials = trials_for(pair, inputs, request)
        names = pair.program.signature.outputs
        half = isinstance(pair.converted, Torch) and pair.converted.narrowed
        limits = tolerances(pair.source, trials, half) if atol is None else [Tolerance(atol)] * len(names)
        errors, fault = _judged(pair, trials, limits)
        notes = [
            f"Compared with {pair.source.runtime} over {CALLS} calls at {' and at '.join(map(str, trials))}."
        ]
        notes += [*([fault.note] if fault else []), *_caveats(pair, trials, generated=inputs is None)]
        first = None if fault is None else _located(pair, converted, fault) or names[fault.output]
        allowed = {name: limit.absolute for name, limit in zip(names, limits, strict=True)}
        return Report(dict(zip(names, errors, strict=True)), allowed, first, tuple(notes))


def trials_for(pair: Pair, inputs: Any, request: Request) -> list[Trial]:
    for port in pair.program.signature.inputs:
        for size, wanted in zip(port.dims or (), request.shapes.get(port.name, ()), strict=False):
            if wanted is not None and size != wanted:
                raise CannotCheck(f"the source takes {port.name!r} only as {port}")
    return trials_on(pair.source, pair.program, inputs)


def trials_on(runner: Runner, program: Program, inputs: Any) -> list[Trial]:
    if inputs is None:
        return generated_trials(runner, program)
    return [given_trial(runner, program.signature.inputs, inputs)]


def _judged(
    pair: Pair, trials: Sequence[Trial], limits: Sequence[Tolerance]
) -> tuple[list[float], _Fault | None]:
    names = pair.program.signature.outputs
    errors, faults = [0.0] * len(names), []
    for trial in trials:
        try:
            results = pair.converted.run(trial.calls)
            if wrong := [len(outputs) for outputs in results if len(outputs) != len(names)]:
                raise Refused(f"it returns {wrong[0]} outputs, and the source {len(names)}")
        except Refused as error:
            errors = [math.inf] * len(names)
            faults.append(_Fault(0, (), f"The converted model fails at {trial}: {error}"))
            continue
        for call, outputs in enumerate(zip(results, trial.expected, strict=True)):
            for i, (got, expected) in enumerate(zip(*outputs, strict=True)):
                errors[i] = max(errors[i], largest_error(got, expected))
                if cause := _difference(got, expected, limits[i], _keeps_dtypes(pair)):
                    carried = call and not faults and _agree_afresh(pair, trial.calls[call], i, limits[i])
                    hint = " As a first call it agrees, so check the state." if carried else ""
                    note = f"In call {call + 1} at {trial}, {names[i]!r} {cause}.{hint}"
                    faults.append(_Fault(i, trial.calls[: call + 1], note))
    return errors, faults[0] if faults else None


def _agree_afresh(pair: Pair, inputs: Arrays, output: int, limit: Tolerance) -> bool:
    with suppress(Refused):
        got, expected = (runner.run([inputs])[0][output] for runner in (pair.converted, pair.source))
        return _difference(got, expected, limit, _keeps_dtypes(pair)) is None
    return False


def _keeps_dtypes(pair: Pair) -> bool:
    """A module that has been through `.half()` or `.double()` does not."""
    dtypes = pair.converted.dtypes if isinstance(pair.converted, Torch) else []
    return all(
        dtype == port.dtype for dtype, port in zip(dtypes, pair.program.signature.inputs, strict=False)
    )


def _difference(got: np.ndarray, expected: np.ndarray, limit: Tolerance, keeps_dtypes: bool) -> str | None:
    if got.shape != expected.shape:
        return f"has shape {list(got.shape)}, not {list(expected.shape)}"
    if got.dtype != expected.dtype and (keeps_dtypes or got.dtype.kind + expected.dtype.kind != "ff"):
        return f"is {got.dtype}, not {expected.dtype}"
    if limit.admits(got, expected):
        return None
    error = largest_error(got, expected)
    return f"is off by {error:.2g}" if error < math.inf else "differs in a NaN or an infinity"


def _located(pair: Pair, converted: Any, fault: _Fault) -> str | None:
    """A runtime may refuse to show its inner tensors. The verdict does not depend on them."""
    with suppress(Refused), refusals():
        if fault.calls and pair.converted.names is not None:  # an adapter has none, and nor has saved code
            module = pair.converted if isinstance(pair.converted, Torch) else Torch(to_torch(converted))
            return first_divergence(pair.source, module, fault.calls, fault.output)
    return None


def _caveats(pair: Pair, trials: Sequence[Trial], generated: bool) -> Iterator[str]:
    ports, names = pair.program.signature
    if pair.is_part:
        yield f"Only the source's part from {[port.name for port in ports]} to {list(names)} was compared."
    if pair.source.rounds:
        yield "The source rounds to integers, which no two kernels do alike, so the tolerance is wide."
    elif pair.converted.rounds:
        yield "The converted model rounds to integers and the source does not; choose an atol that suits you."
    for i, port in enumerate(ports if generated else ()):
        if port.dims is None:
            yield f"The source does not give the rank of {port.name!r}, so it was tried only as one number."
        sizes = zip(*(trial.calls[0][i].shape for trial in trials), strict=True)
        for axis, (dim, seen) in enumerate(zip(port.dims or (), sizes, strict=True)):
            if not isinstance(dim, int) and len(set(seen)) == 1:
                yield f"The source ran at only one size of axis {axis} of {port.name!r}."
    for i, name in enumerate(names):
        values = np.concatenate([outputs[i].reshape(-1) for trial in trials for outputs in trial.expected])
        if generated and ports and len(np.unique(values)) <= 1:
            yield f"{name!r} never varied, so it proves little; give inputs of your own."
        if values.dtype.kind in "fc" and np.isnan(values).any():
            if np.isnan(values).all():
                raise CannotCheck(f"the source's {name!r} is all NaN on these inputs")
            yield f"The source's own {name!r} holds NaN."


class _Afresh(Runner):
    def __init__(self, runner: Runner) -> None:
        self._runner, self.runtime, self.rounds = runner, runner.runtime, runner.rounds

    def reset(self) -> None:
        self._runner.reset()

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._runner.run([inputs])[0]

    def sample_rates(self) -> Sequence[int]:
        return self._runner.sample_rates()

    def other_kernels(self) -> Sequence[Runner]:
        return list(map(_Afresh, self._runner.other_kernels()))
