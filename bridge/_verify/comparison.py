"""Runs both models on the same calls, and judges the results."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from bridge._errors import BridgeError
from bridge._verify.batches import with_converted_batch, with_static_sizes
from bridge._verify.divergence import first_divergence
from bridge._verify.pairing import Pair, paired
from bridge._verify.report import Report
from bridge._verify.rounds import Round, rounds, rule_for, values_of
from bridge._verify.runner import Arrays, Calls, CannotCheck, Refused, random_state_kept, refusals
from bridge._verify.samples import Trial
from bridge._verify.texts import source_ports
from bridge._verify.tolerance import Tolerance, distances, largest_error, typical_error
from bridge._verify.torch_runner import Guarded, Torch
from bridge.frontends.request import Request


class Fault(NamedTuple):
    output: int
    calls: Calls  # up to the one that went wrong
    note: str


def compare(
    source: Any, converted: Any, inputs: Any, request: Request, atol: float | None, first_calls: bool = False
) -> Report:
    """`first_calls` is for a converted model that is meant to start afresh on every call."""
    if atol is not None and not 0 <= atol < math.inf:
        raise BridgeError(f"atol must be a finite number, and not negative; it is {atol}")
    with random_state_kept(), paired(source, converted, request) as pair:
        pair = with_static_sizes(with_converted_batch(pair, request))
        names, done = pair.program.signature.outputs, []
        errors, allowed, fault = [0.0] * len(names), [0.0] * len(names), None
        for round in rounds(pair, inputs, atol, first_calls):
            done.append(round)
            found = errors.copy()
            fault, *_ = *faults(pair, round, found), None  # all of them, so that `found` is complete
            if not round.of_logits and (fault or not round.loud):  # their numbers are on another scale
                errors, allowed = found, [limit.absolute for limit in round.limits]
            if fault:
                break
        trials = [trial for round in done if not round.of_logits for trial in round.trials]
        count, sizes = sum(len(trial.calls) for trial in trials), dict.fromkeys(map(str, trials))
        notes = [f"Compared with {pair.source.runtime} over {count} calls at {' and at '.join(sizes)}."]
        if fault:
            first, notes = _located(pair, fault) or names[fault.output], [*notes, fault.note]
        else:
            _require_evidence(pair, done, generated=inputs is None)
            first, notes = None, [*notes, *_gaps(pair, trials, generated=inputs is None)]
        by_name = [dict(zip(names, numbers, strict=True)) for numbers in (errors, allowed)]
        return Report(by_name[0], by_name[1], first, (*notes, *_remarks(pair, atol)))


def faults(pair: Pair, round: Round, errors: list[float]) -> Iterator[Fault]:
    """Raises each of `errors` to the largest that its output has shown so far."""
    names = pair.program.signature.outputs
    titles = [f"the logit of {name!r}" if round.of_logits else repr(name) for name in names]
    gaps: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in names]
    for trial in round.trials:
        where = f"{trial} with large inputs" if round.loud else trial
        try:
            results = round.converted.run(trial.calls)
            if wrong := [len(outputs) for outputs in results if len(outputs) != len(names)]:
                raise Refused(f"it returns {wrong[0]} outputs, and the source {len(names)}")
        except Refused as error:
            if not round.of_logits and not (round.unusual and isinstance(error, Guarded)):
                errors[:] = [math.inf] * len(names)
                yield Fault(0, (), f"The converted model fails at {where}: {error}")
            continue
        for call, outputs in enumerate(zip(results, trial.expected, strict=True)):
            for i, (got, expected) in enumerate(zip(*outputs, strict=True)):
                if round.of_logits and got.shape != expected.shape:  # one model spells its softmax out
                    continue
                errors[i] = max(errors[i], largest_error(got, expected))
                if cause := _difference(pair, got, expected, round.limits[i]):
                    carried = call and _agree_afresh(pair, round, trial.calls[call], i)
                    hint = " As a first call it agrees, so check the state." if carried else ""
                    note = f"In call {call + 1} at {where}, {titles[i]} {cause}.{hint}"
                    yield Fault(i, trial.calls[: call + 1], note)
                elif round.limits[i].typical < math.inf:
                    gaps[i].append((distances(got, expected), expected))
    for i, (limit, pairs) in enumerate(zip(round.limits, gaps, strict=True)):
        if pairs and (typical := typical_error(*zip(*pairs, strict=True))) > limit.typical:
            cause = f"is {typical:.2g} where {limit.typical:.2g} is allowed"
            yield Fault(i, round.trials[0].calls, f"The root mean square error in {titles[i]} {cause}.")


def _agree_afresh(pair: Pair, round: Round, inputs: Arrays, output: int) -> bool:
    with suppress(Refused):
        got, expected = (runner.run([inputs])[0][output] for runner in (round.converted, round.source))
        return _difference(pair, got, expected, round.limits[output]) is None
    return False


def _keeps_dtypes(pair: Pair) -> bool:
    """A module that has been through `.half()` or `.double()` does not."""
    dtypes = pair.converted.dtypes if isinstance(pair.converted, Torch) else []
    return all(
        dtype == port.dtype for dtype, port in zip(dtypes, pair.program.signature.inputs, strict=False)
    )


def _difference(pair: Pair, got: np.ndarray, expected: np.ndarray, limit: Tolerance) -> str | None:
    if got.shape != expected.shape:
        return f"has shape {list(got.shape)}, not {list(expected.shape)}"
    if got.dtype != expected.dtype and (_keeps_dtypes(pair) or got.dtype.kind + expected.dtype.kind != "ff"):
        return f"is {got.dtype}, not {expected.dtype}"
    if (excess := limit.excess(got, expected)) is None:
        return None
    if excess[0] == math.inf:
        return "differs in a NaN or an infinity"
    return "is off by {:.2g} where {:.2g} is allowed".format(*excess)


def _located(pair: Pair, fault: Fault) -> str | None:
    """A runtime may refuse to show its inner tensors. The verdict does not depend on them."""
    with suppress(Refused), refusals():
        if fault.calls and pair.converted.names is not None:  # an adapter has none, and nor has saved code
            return first_divergence(pair.source, pair.in_torch(), fault.calls, fault.output, rule_for(pair))
    return None


def _require_evidence(pair: Pair, done: Sequence[Round], generated: bool) -> None:
    """Agreement on nothing, or on results that no input changed, would hold for an unrelated model too."""
    ports, names = pair.program.signature
    trials = [trial for round in done if not round.of_logits for trial in round.trials]
    outputs = [_numbers(trials, i) for i in range(len(names))]
    for name, values in zip(names, outputs, strict=True):
        if values.size and values.dtype.kind in "fc" and np.isnan(values).all():
            raise CannotCheck(f"the source's {name!r} is all NaN on these inputs")
    if not any(np.isfinite(values).any() for values in outputs):
        raise CannotCheck("the source gives no numbers to compare on these inputs")
    arrays = [x for x in trials[0].calls[0] if x.ndim]
    if arrays and not any(x.size for x in arrays):
        raise CannotCheck("these inputs are empty")
    logits = (_varies(round.trials, i) for round in done if round.of_logits for i in range(len(names)))
    if generated and ports and not any(_varies(trials, i) for i in range(len(names))) and not any(logits):
        raise CannotCheck("no generated input changes the source's results; give inputs of your own")


def _gaps(pair: Pair, trials: Sequence[Trial], generated: bool) -> Iterator[str]:
    """What a pass does not cover."""
    ports, names = source_ports(pair.program), pair.program.signature.outputs
    for i, port in enumerate(ports if generated else ()):
        if port.dims is None:
            yield f"The source does not give the rank of {port.name!r}, so it was tried only as one number."
        sizes = zip(*(trial.shapes[i] for trial in trials), strict=True)
        for axis, (dim, seen) in enumerate(zip(port.dims or (), sizes, strict=True)):
            if not isinstance(dim, int) and len(set(seen)) == 1:
                yield f"The source ran at only one size of axis {axis} of {port.name!r}."
    for guard in pair.converted.guards if isinstance(pair.converted, Torch) else ():
        yield f"The exported program raises an error unless {guard}."
    for i, name in enumerate(names):
        if not (values := _numbers(trials, i)).size:
            yield f"{name!r} was always empty, so only its shape was compared."
        elif generated and ports and not _varies(trials, i):
            yield f"{name!r} never varied, so it proves little; give inputs of your own."
        if values.dtype.kind in "fc" and np.isnan(values).any():
            yield f"The source's own {name!r} holds NaN."


def _remarks(pair: Pair, atol: float | None) -> Iterator[str]:
    ports, names = pair.program.signature
    if pair.is_part:
        yield f"Only the source's part from {[port.name for port in ports]} to {list(names)} was compared."
    if atol is None and rule_for(pair).rounds:
        yield "Activations are rounded to integers, which no two kernels do alike, so the tolerance is wide."


def _numbers(trials: Sequence[Trial], output: int) -> np.ndarray:
    return np.concatenate([x.reshape(-1) for x in values_of(trials, output)])


def _varies(trials: Sequence[Trial], output: int) -> bool:
    """A result that is one number throughout does not vary by being longer."""
    first, *others = values_of(trials, output)
    return len(np.unique(_numbers(trials, output))) > 1 and any(largest_error(x, first) for x in others)
