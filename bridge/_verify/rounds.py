"""Plans a comparison as rounds of trials, each with the tolerances that suit it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from bridge._builder import Constant
from bridge._runtime import quantization
from bridge._verify.adapters import Afresh
from bridge._verify.given import unsampled_trials
from bridge._verify.logits import SQUASHES, Logits, is_softmax
from bridge._verify.noise import Noise
from bridge._verify.pairing import Pair
from bridge._verify.reading import Reading
from bridge._verify.runner import Arrays, Refused, Runner
from bridge._verify.samples import Sampler, Trial
from bridge._verify.tolerance import (
    CALIBRATED,
    EXACT,
    FLOAT,
    HALF,
    ROUNDED,
    Rule,
    Tolerance,
    scale_of,
    tolerance,
)
from bridge._verify.torch_runner import Torch

_PROBABILITY = 0.1  # the share of itself by which one may be off
_STEADY = 1e-3  # of the scale. Large inputs make some recurrences chaotic, and then they show nothing.
_TO_GRID = [op for op in quantization.CALLS.values() if op is not quantization.dequantize]


class Round(NamedTuple):
    source: Runner
    converted: Runner
    trials: Sequence[Trial]
    limits: Sequence[Tolerance]  # one for each output
    unusual: bool = False
    loud: bool = False
    of_logits: bool = False


def rounds(pair: Pair, inputs: Any, atol: float | None, first_calls: bool = False) -> Iterator[Round]:
    """Each round runs the source when it is asked for, so a fault in an early one saves the others' cost."""
    source = Afresh(pair.source) if first_calls else pair.source
    reading, rule, outputs = Reading(pair.program), rule_for(pair), pair.program.outputs
    noise = Noise(source, reading.runner if rule is ROUNDED else None)

    def limit(trials: Sequence[Trial], i: int) -> Tolerance:
        if atol is not None or rule is EXACT:
            return Tolerance(atol or 0.0)
        # A grid has no finer columns. Rounding moves a small probability manyfold, so its logit is judged.
        columns = rule is not CALIBRATED and not (rule.rounds and is_softmax(outputs[i]))
        found = tolerance(values_of(trials, i), noise.gaps(trials, i), rule, columns)
        exact = rule is FLOAT and outputs[i].dtype.itemsize >= 4 and is_softmax(outputs[i])
        return found._replace(probability=_PROBABILITY) if exact else found

    is_sampled, each = inputs is None and pair.program.metadata.tokenizer is None, range(len(outputs))
    sampler = Sampler(source, reading) if is_sampled else None
    usual = sampler.usual() if sampler else unsampled_trials(source, pair.program, inputs)
    yield Round(source, pair.converted, usual, [limit(usual, i) for i in each])
    if sampler and (unusual := sampler.unusual()):
        yield Round(
            source, pair.converted, unusual, [limit([*usual, *unusual], i) for i in each], unusual=True
        )
    if atol is not None:  # it is in the outputs' units, at inputs of the usual magnitude
        return
    with suppress(Refused):
        if found := _logits(pair, reading, usual, rule, first_calls):
            yield found
    narrow = any(getattr(x, "dtype", None) in (torch.half, torch.bfloat16) for x in pair.program.body.walk())
    if sampler and rule is FLOAT and not narrow and (loud := sampler.loud()):
        values = [values_of([*usual, *loud], i) for i in each]
        limits = [tolerance(values[i], noise.gaps([*usual, *loud], i), rule) for i in each]
        if all(limits[i].absolute <= _STEADY * scale_of(values[i]) for i in each):
            yield Round(source, pair.converted, loud, limits, loud=True)


def rule_for(pair: Pair) -> Rule:
    if pair.is_exact:
        return EXACT
    if any(
        node.op in _TO_GRID and not isinstance(node.args[0], Constant) for node in pair.program.body.walk()
    ):
        return CALIBRATED
    if pair.source.rounds or pair.converted.rounds:
        return ROUNDED
    return HALF if isinstance(pair.converted, Torch) and pair.converted.narrowed else FLOAT


def values_of(trials: Sequence[Trial], output: int) -> Arrays:
    return [outputs[output] for trial in trials for outputs in trial.expected]


def _logits(pair: Pair, reading: Reading, usual: Sequence[Trial], rule: Rule, afresh: bool) -> Round | None:
    if not any(node.op in SQUASHES for node in pair.program.body.walk()):
        return None
    read = Logits(reading.runner, reading.runner)
    if not any(x.size for x in read.run(usual[0].calls[:1])[0]):
        return None
    source: Runner = Logits(pair.source, pair.source if isinstance(pair.source, Torch) else reading.runner)
    source = Afresh(source) if afresh else source
    trials = [trial._replace(expected=source.run(trial.calls)) for trial in usual]
    noise, limits = Noise(source, read if rule is ROUNDED else None), []
    for i, x in enumerate(pair.program.outputs):
        own = HALF if rule is FLOAT and x.dtype in (torch.half, torch.bfloat16) else rule
        limit = tolerance(values_of(trials, i), noise.gaps(trials, i), own)
        limits.append(limit._replace(absolute=max(limit.absolute, own.fraction)))  # they may all be near 0
    return Round(source, Logits(pair.converted, pair.in_torch()), trials, limits, of_logits=True)
