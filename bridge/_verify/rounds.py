"""Plans a comparison as rounds of trials, each with the tolerances that suit it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from bridge._verify import tolerance as rules
from bridge._verify.adapters import Afresh
from bridge._verify.given import given_trial
from bridge._verify.logits import SQUASHES, Logits, is_softmax
from bridge._verify.noise import Noise
from bridge._verify.pairing import Pair
from bridge._verify.reading import Reading
from bridge._verify.runner import Arrays, Refused, Runner
from bridge._verify.samples import Sampler, Trial
from bridge._verify.tolerance import Rule, Tolerance, scale_of, tolerance
from bridge._verify.torch_runner import Torch

_PROBABILITY = 0.1


class Round(NamedTuple):
    source: Runner
    converted: Runner
    trials: Sequence[Trial]
    limits: Sequence[Tolerance]  # one for each output
    remark: str = ""  # on what sets its inputs apart
    of_logits: bool = False


def rounds(pair: Pair, inputs: Any, atol: float | None, first_calls: bool = False) -> Iterator[Round]:
    """Each round runs the source when it is asked for, so a fault in an early one saves the others' cost."""
    source = Afresh(pair.source) if first_calls else pair.source
    reading, rule = Reading(pair.program), rule_for(pair)
    outputs = pair.program.outputs
    simulates = rule is rules.ROUNDED
    noise = Noise(source, reading.runner if simulates else None)

    def limits(trials: Sequence[Trial]) -> Iterator[Tolerance]:
        for i, x in enumerate(outputs):
            if atol is not None:
                yield Tolerance(atol)
                continue
            # Rounding moves a small probability by a large factor. Its logit is the better judge.
            columns = rule is not rules.CALIBRATED and not (rule.rounds and is_softmax(x))
            limit = tolerance(values_of(trials, i), noise.gaps(trials, i), rule, columns)
            exact = rule is rules.FLOAT and x.dtype.itemsize >= 4 and is_softmax(x)
            yield limit._replace(probability=_PROBABILITY) if exact else limit

    sampler = Sampler(source, reading) if inputs is None else None
    usual = sampler.usual() if sampler else [given_trial(source, pair.program.signature.inputs, inputs)]
    yield Round(source, pair.converted, usual, list(limits(usual)))
    if sampler and (unusual := sampler.unusual()):
        yield Round(source, pair.converted, unusual, list(limits([*usual, *unusual])))
    if atol is not None:  # it is in the outputs' units, at inputs of the usual magnitude
        return
    with suppress(Refused):
        if found := _logits(pair, reading, usual, rule, first_calls):
            yield found
    narrow = any(getattr(x, "dtype", None) in (torch.half, torch.bfloat16) for x in pair.program.body.walk())
    if sampler and rule is rules.FLOAT and not narrow and (loud := sampler.loud()):
        values = [values_of([*usual, *loud], i) for i in range(len(outputs))]
        wide = [tolerance(x, noise.gaps([*usual, *loud], i), rule) for i, x in enumerate(values)]
        if all(map(_is_steady, wide, values)):
            yield Round(source, pair.converted, loud, wide, " with large inputs")


def rule_for(pair: Pair) -> Rule:
    if pair.source.calibrated:
        return rules.CALIBRATED
    if pair.source.rounds or pair.converted.rounds:
        return rules.ROUNDED
    return rules.HALF if isinstance(pair.converted, Torch) and pair.converted.narrowed else rules.FLOAT


def values_of(trials: Sequence[Trial], output: int) -> Arrays:
    return [outputs[output] for trial in trials for outputs in trial.expected]


def _is_steady(limit: Tolerance, values: Arrays) -> bool:
    """Large inputs make some recurrences chaotic, and then they show nothing."""
    return limit.absolute <= 10 * rules.FLOAT.fraction * scale_of(values)


def _logits(pair: Pair, reading: Reading, usual: Sequence[Trial], rule: Rule, afresh: bool) -> Round | None:
    if not any(node.op in SQUASHES for node in pair.program.body.walk()):
        return None
    read = Logits(reading.runner, reading.runner)
    if not any(x.size for x in read.run(usual[0].calls[:1])[0]):
        return None
    source: Runner = Logits(pair.source, pair.source if isinstance(pair.source, Torch) else reading.runner)
    source = Afresh(source) if afresh else source
    trials = [trial._replace(expected=source.run(trial.calls)) for trial in usual]
    noise, limits = Noise(source, read if rule is rules.ROUNDED else None), []
    for i in range(len(pair.program.outputs)):
        limit = tolerance(values_of(trials, i), noise.gaps(trials, i), rule)
        limits.append(limit._replace(absolute=max(limit.absolute, rule.fraction)))  # they may all be near 0
    return Round(source, Logits(pair.converted, pair.in_torch()), trials, limits, of_logits=True)
