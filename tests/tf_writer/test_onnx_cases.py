"""ONNX's own node cases in TensorFlow, against the eager module.

A seeded sample runs by default, and all of them with BRIDGE_ALL_CASES=1.
"""

import re
from collections import Counter

import numpy as np
import tensorflow as tf
import torch
from onnx.backend.test.runner import Runner

import bridge
from bridge._builder import vocabulary
from bridge._builder.programs.lift import to_program
from bridge._exporters.tensorflow.tensors import array_of
from tests.onnx import suite
from tests.tf_writer.test_calls import sample

REFUSED = "no kernels for torch.float8_....fnuz"


def outcome(case):
    if (prepared := suite.converted(case)) is None:
        return "not converted"
    try:
        model = bridge.to_tensorflow(prepared.module)
    except bridge.BridgeError as error:
        assert re.search(REFUSED, str(error)), error
        return "refused"
    inputs = list(map(torch.as_tensor, prepared.fed.values()))
    with torch.no_grad():
        expected = tf.nest.flatten(prepared.module(*inputs))
    ops = {node.op for node in to_program(prepared.module).body.walk()}
    for got, want in zip(tf.nest.flatten(model(*map(array_of, inputs))), expected, strict=True):
        got, want = np.asarray(got), array_of(want)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if not ops.isdisjoint(vocabulary.RANDOM):
            return "random"
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
            continue
        # A transform's error in each bin follows its largest bin.
        atol = case.atol if ops.isdisjoint(vocabulary.FFTS) else 1e-6 * np.abs(want).max()
        Runner.assert_similar_outputs([want], [got], case.rtol, atol)
    return "equal"


def test_node_cases():
    cases = sample(sorted(suite.node_cases(), key=lambda case: case.name), 60)
    outcomes, failures = Counter(), []
    for case in cases:
        try:
            outcomes[outcome(case)] += 1
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:330]}")
    print(dict(outcomes))
    assert not failures, "\n".join(failures)
    assert outcomes["equal"] > 0.85 * len(cases)
