"""Sequences and optionals, in `to_torch` and through the backend."""

import numpy as np
import pytest
from onnx import helper

import bridge
from bridge import onnx_backend
from tests.helpers import assert_same, outputs_of, run_onnx
from tests.onnx_models import check_model, normal, parse

# As PyTorch exports `for row in x.unbind(1): outputs.append(...)` from a script.
APPENDING = """g (float[n, t, 3] x, float[n, 3] h0) => (float[n, m, 3] y, float[k, 3] z, float[n, 3] last) {
    rows = SplitToSequence<axis = 1, keepdims = 0>(x)
    count = SequenceLength(rows)
    first = SequenceConstruct(h0)
    all, h = Loop(count, "", first, h0) <body = b (int64 i, bool go, seq(float[n, 3]) before, float[n, 3] old)
            => (bool on, seq(float[n, 3]) after, float[n, 3] new) {
        on = Identity(go)
        row = SequenceAt(rows, i)
        sum = Add(row, old)
        new = Tanh(sum)
        more = SequenceInsert(before, sum)
        after = SequenceInsert(more, new) }>
    y = ConcatFromSequence<axis = 1, new_axis = 1>(all)
    z = ConcatFromSequence<axis = 0>(all)
    last = SequenceAt(all, minus_one) }"""


def test_a_loop_of_dynamic_length_appends_to_a_sequence():
    check_model(
        parse(APPENDING, minus_one=-1), *([normal(n, t, 3), normal(n, 3)] for n, t in ((2, 4), (3, 1)))
    )


def test_such_a_loop_cannot_read_the_sequence():
    with pytest.raises(
        bridge.BridgeError, match="SequenceAt at 'row': it cannot take a sequence that a loop"
    ):
        bridge.to_torch(parse(APPENDING.replace("(rows, i)", "(before, i)"), minus_one=-1))


def test_mapping_over_a_sequence_of_dynamic_length():
    text = """g (float[n, 3] x, float[3] w) => (float[m] y) {
        rows = SplitToSequence<keepdims = 0>(x)
        mapped = SequenceMap(rows, w)
            <body = b (float[3] row, float[3] v) => (float[3] out) { out = Mul(row, v) }>
        y = ConcatFromSequence<axis = 0>(mapped) }"""
    check_model(parse(text), [normal(4, 3), normal(3)], [normal(1, 3), normal(3)])


def test_a_sequence_output_becomes_its_tensors_if_their_number_is_known():
    model = parse(
        "g (float[n, 5] x) => (seq(float[n, k]) y) { y = SplitToSequence<axis = 1>(x, two) }", two=2
    )
    module = bridge.to_torch(model)
    assert_same(outputs_of(module, normal(3, 5)), run_onnx(model, normal(3, 5))[0])
    assert [info.name for info in bridge.to_onnx(module).graph.output] == ["y[0]", "y[1]", "y[2]"]
    with pytest.raises(bridge.BridgeError, match="output at 'y': it needs the length of a sequence"):
        bridge.to_torch(parse("g (float[n] x) => (seq(float[1]) y) { y = SplitToSequence(x) }"))


def test_an_op_for_tensors_refuses_a_sequence():
    with pytest.raises(bridge.BridgeError, match="Relu at 'y': it cannot take a sequence"):
        bridge.to_torch(parse("g (float[2] x) => (y) { s = SequenceConstruct(x) y = Relu(s) }"))


def test_the_backend_converts_again_only_when_a_constant_changes():
    prepared = onnx_backend.prepare(
        parse("g (float[n, m] x, int64[1] axes) => (float[k] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    )
    modules = []
    for x, axis in ((normal(2, 3), 0), (normal(4, 5), 0), (normal(4, 5), 1)):
        assert_same([prepared.run({"axes": np.array([axis]), "x": x})["y"]], [x.sum(axis)])
        modules.append(prepared.module)
    assert modules[0] is modules[1] is not modules[2]


def test_the_backend_takes_sequences_and_optionals_that_change():
    text = """g (seq(float[n]) s, optional(float[2]) o) => (float[m] y, bool has) {
        y = ConcatFromSequence<axis = 0>(s)
        has = OptionalHasElement(o) }"""
    prepared = onnx_backend.prepare(parse(text))
    for items, optional in (([normal(2)], None), ([normal(2), normal(3)], normal(2)), ([normal(4)], None)):
        assert_same(prepared.run([items, optional]), [np.concatenate(items), optional is not None])


def test_the_backend_runs_one_node_and_lets_a_caller_override_a_default():
    x = normal(2, 3)
    assert_same(
        onnx_backend.run_node(helper.make_node("Clip", ["x", "", "top"], ["y"]), [x, np.float32(0)]),
        [np.minimum(x, 0)],
    )
    prepared = onnx_backend.prepare(
        parse("g (float[2, 3] x, float[3] w) => (y) { y = Mul(x, w) }", w=normal(3))
    )
    assert_same([*prepared.run(x), *prepared.run({"x": x, "w": x[0]})], [x * normal(3), x * x[0]])
    with pytest.raises(bridge.BridgeError, match=r"got the inputs \['z'\]"):
        prepared.run({"z": x})
