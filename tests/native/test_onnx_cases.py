"""ONNX's own node cases, compiled. A seeded sample runs by default, and all with BRIDGE_ALL_CASES=1."""

import os
import random
from collections import Counter

import torch

import bridge
from bridge import onnx_backend
from bridge._builder import vocabulary
from bridge._builder.programs.lift import to_program
from tests.native.checks import assert_matches, listed, natively
from tests.native.machines import machine_for
from tests.onnx import suite

SAMPLE = 100


def outcome(case, seed, reasons):
    try:
        prepared = onnx_backend.prepare(case.model)
        prepared.run(suite._arrays(case.data_sets[0][0]))
    except bridge.BridgeError:
        return "not converted"
    module, inputs = prepared.module.eval(), list(prepared.fed.values())
    with machine_for(seed) as calls, torch.no_grad():
        actual, plan = natively(bridge.compile(module), inputs, calls, in_torch=None)
        expected = listed(module(*inputs))
    if any(node.op in vocabulary.RANDOM for node in to_program(module).body.walk()):
        assert [(y.dtype, y.shape) for y in actual] == [(y.dtype, y.shape) for y in expected]
    else:
        assert_matches(actual, expected)
    reasons.update({name if "emitter" in why else why for name, why in plan.torch_calls})
    return "partly in torch" if plan.steps else "native"


def test_node_cases():
    cases = sorted(suite.node_cases(), key=lambda case: case.name)
    cases = cases if os.environ.get("BRIDGE_ALL_CASES") else random.Random(0).sample(cases, SAMPLE)
    outcomes, reasons, failures = Counter(), Counter(), []
    for seed, case in enumerate(cases):
        try:
            outcomes[outcome(case, seed, reasons)] += 1
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:250]}")
    print(dict(outcomes), reasons.most_common())
    assert not failures, "\n".join(failures)
    assert outcomes["native"] > 0.6 * len(cases)
