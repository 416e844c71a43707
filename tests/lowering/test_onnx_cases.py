"""ONNX's own node cases, lowered to the core, against the eager module.

A seeded sample runs by default, and all of them with BRIDGE_ALL_CASES=1.
"""

import random
import re
from collections import Counter

import torch

import bridge
from bridge._builder import vocabulary
from bridge._builder.lowering import lowered
from bridge._builder.programs.lift import to_program
from bridge._passes.inference import for_inference
from bridge._passes.real_pairs import with_real_pairs
from tests.helpers import ALL_CASES
from tests.lowering import interpreter
from tests.onnx import suite

SAMPLE = 120
NOT_LOWERED = "length of a Fourier transform must be fixed"


def outcome(case):
    if (prepared := suite.converted(case)) is None:
        return "not converted"
    program = with_real_pairs(for_inference(to_program(prepared.module)))
    ops = {node.op for node in program.body.walk()}
    try:
        core = lowered(program)
    except bridge.BridgeError as error:
        assert re.search(NOT_LOWERED, str(error))
        return "not lowered"
    with torch.no_grad():
        expected = prepared.module(*prepared.fed.values())
    actual = interpreter.run(core, *prepared.fed.values())
    for got, want in zip(actual, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if not ops.isdisjoint(vocabulary.RANDOM):
            return "random"
        got, want = (y.float() if y.is_floating_point() and y.itemsize == 1 else y for y in (got, want))
        # A transform's error in each bin follows its largest bin.
        scaled = (
            {} if ops.isdisjoint(vocabulary.FFTS) else {"rtol": 0, "atol": 1e-6 * float(want.abs().max())}
        )
        torch.testing.assert_close(got, want, equal_nan=True, **scaled)
    return "equal"


def test_node_cases():
    cases = sorted(suite.node_cases(), key=lambda case: case.name)
    cases = cases if ALL_CASES else random.Random(0).sample(cases, SAMPLE)
    outcomes, failures = Counter(), []
    for case in cases:
        try:
            outcomes[outcome(case)] += 1
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:250]}")
    print(dict(outcomes))
    assert not failures, "\n".join(failures)
    assert outcomes["equal"] > 0.9 * len(cases)
