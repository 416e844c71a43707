"""Faults that hide from a plain comparison of outputs."""

import numpy as np
import pytest
import torch

import bridge
from tests.cli.test_verify import altered
from tests.onnx_models import normal, parse


def dense(w, b, last="Identity"):
    text = f"g (float[n, {len(w)}] x) => (y) {{ p = MatMul(x, w) z = Add(p, b) y = {last}(z) }}"
    return parse(text, w=np.float32(w), b=np.float32(b))


def forms(model):
    """The model as each kind of converted model."""
    module = bridge.to_torch(model)
    return model, module, bridge.to_tflite(module)


@pytest.mark.parametrize("last", ["Identity", "ReduceSum"])
def test_empty_inputs_prove_nothing(last):
    one, other = (dense(normal(4, 3, seed=seed), np.zeros(3), last) for seed in (0, 1))
    with pytest.raises(bridge.BridgeError, match=r"no numbers|empty"):
        bridge.verify(one, other, np.zeros((0, 4), np.float32))


def test_results_that_are_always_empty_prove_nothing_but_their_shape():
    text = "g (float[n] x) => (y) { keep = Greater(x, limit) y = Compress(x, keep) }"
    source = parse(text, limit=np.float32(1e3))
    with pytest.raises(bridge.BridgeError, match="no numbers"):
        bridge.verify(source, parse(text, limit=np.float32(2e3)))
    assert not bridge.verify(source, parse(text, limit=np.float32(0))).ok


def test_results_that_no_input_changes_prove_nothing():
    one, other = (dense(normal(4, 3, seed=seed), np.full(3, -1e3), "Relu") for seed in (0, 1))
    with pytest.raises(bridge.BridgeError, match="inputs of your own"):
        bridge.verify(one, other)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("offset", [0, 1], ids=["varying", "constant"])
def test_small_columns_have_their_own_scale(axis, offset):
    def along(*numbers):
        return np.float32(numbers).reshape(3, *[1] * (2 - axis))

    dims = ", ".join("3" if i == axis else "n" for i in range(3))
    text = f"g (float[{dims}] x) => (y) {{ p = Mul(x, gain) y = Add(p, shift) }}"
    shift, big = along(9000 * offset, 600 * offset, 0), 1 if offset else 500
    source = parse(text, gain=along(big, big, 0.01), shift=shift)
    assert bridge.verify(source, bridge.to_torch(source)).ok
    assert not bridge.verify(source, parse(text, gain=along(big, big, 0.0101), shift=shift)).ok


def test_a_column_that_is_small_by_cancellation_is_no_alarm():
    w = 100 * normal(64, 8)
    text = "g (float[n, 64] x) => (y) { a = MatMul(x, w) b = MatMul(x, v) y = Sub(a, b) }"
    v = w * np.float32([1, 1.0001, 0, 0, 0, 0, 0, 0])
    assert bridge.verify(parse(text, w=w, v=v), dense(w - v, np.zeros(8))).ok


@pytest.mark.parametrize(
    ("last", "biases"),
    [("Softmax", [30, 0, 0]), ("Softmax", [300, 0, 0]), ("Sigmoid", [0, 60, 60]), ("Sigmoid", [0, -60, -60])],
)
def test_swapped_classes_show_through_saturation(last, biases):
    pytest.importorskip("ai_edge_litert")
    w = normal(4, 3) / 8
    source, swapped = dense(w, biases, last), dense(w[:, [0, 2, 1]], biases, last)
    assert all(bridge.verify(source, right).ok for right in forms(source))
    assert not any(bridge.verify(source, wrong).ok for wrong in forms(swapped))
    assert not bridge.verify(source, altered(source, lambda y: y[:, [0, 2, 1]])).ok
    assert not bridge.verify(source, swapped, normal(2, 4)).ok


@pytest.mark.parametrize("format", ["onnx", "tflite", "function", "graph"])
def test_logits_come_from_the_sources_own_runtime(format, monkeypatch):
    """A frontend's fault is in the module and in bridge's reading of the source alike."""
    w, b = normal(4, 3) / 8, np.float32([0, 60, 60])
    source = dense(w, b, "Sigmoid")
    if format == "tflite":
        pytest.importorskip("ai_edge_litert")
        source = bridge.to_tflite(bridge.to_torch(source))
    elif format != "onnx":
        tf = pytest.importorskip("tensorflow")
        source = tf.function(lambda x: tf.sigmoid(x @ w + b), input_signature=[tf.TensorSpec([None, 4])])
        source = source if format == "function" else source.get_concrete_function().graph.as_graph_def()
    assert bridge.verify(source, bridge.to_torch(source)).ok
    read = bridge.frontends.formats.read

    def misread(*arguments):
        program = read(*arguments)
        (weight,) = (x for x in program.body.captures if x.static_numel == w.size)
        weight.tensor = weight.tensor * torch.where(torch.isin(weight.tensor, torch.tensor(w[:, 2])), 2, 1)
        return program

    monkeypatch.setattr(bridge.frontends.formats, "read", misread)
    assert "logit" in str(bridge.verify(source, bridge.to_torch(source)))


def test_logits_may_be_shifted_or_in_another_layout():
    w = normal(4, 3)
    assert bridge.verify(dense(w, [9, 0, 0], "Softmax"), dense(w, [10, 1, 1], "Softmax")).ok
    late = parse("g (float[3, 3] x) => (y) { t = Transpose(x) y = Sigmoid(t) }")
    assert bridge.verify(late, parse("g (float[3, 3] x) => (y) { s = Sigmoid(x) y = Transpose(s) }")).ok


def test_a_small_probability_is_judged_where_the_softmax_is_spelled_out():
    source = dense(w := normal(4, 3) / 8, [30, 0, 0], "Softmax")
    text = """g (float[n, 4] x) => (y) { p = MatMul(x, w) z = Add(p, b) e = Exp(z)
        total = ReduceSum(e, axes) y = Div(e, total) }"""
    for order in ([0, 1, 2], [0, 2, 1]):
        converted = parse(text, w=w[:, order], b=np.float32([30, 0, 0]), axes=np.int64([1]))
        assert bridge.verify(source, converted).ok == (order == [0, 1, 2])


def test_large_inputs_reach_a_clip():
    source = parse(
        "g (float[n, 4] x) => (y) { y = Clip(x, low, high) }", low=np.float32(0), high=np.float32(6)
    )
    assert "large inputs" in str(bridge.verify(source, parse("g (float[n, 4] x) => (y) { y = Relu(x) }")))


def test_each_branch_that_a_scalar_picks_is_taken():
    text = """g (float[2] x, int64 rate) => (y) { wide = Equal(rate, usual)
        y = If(wide) <then_branch = a () => (p) { p = Neg(x) },
            else_branch = b () => (q) { q = Mul(x, k) }> }"""
    source, wrong = (parse(text, usual=np.int64(16000), k=np.float32(k)) for k in (2, 3))
    assert bridge.verify(source, bridge.to_torch(source)).ok and not bridge.verify(source, wrong).ok


def test_a_model_that_rounds_may_lose_what_rounding_loses_and_no_more():
    source = dense(w := normal(32, 4) / 100, b := [1013, 0, 0, 0])
    for gains, right in ((1, True), (1.1, False), ([1, 1, 1, 0], False)):
        module = bridge.quantize(bridge.to_torch(dense(w * gains, b)), compute="int8")
        assert [bridge.verify(source, x).ok for x in (module, bridge.to_onnx(module))] == [right] * 2


def test_rounded_weights_alone_do_not_widen_the_tolerance():
    text = """g (float[n, 4] x) => (y) {
        q = QuantizeLinear(w, scale) v = DequantizeLinear(q, scale) y = MatMul(x, v) }"""
    source = parse(text, w=abs(normal(4, 3)), scale=np.float32(0.02))
    assert bridge.verify(source, bridge.to_torch(source)).ok
    assert not bridge.verify(source, altered(source, lambda y: y * 1.001)).ok


def test_rounding_may_flip_a_few_labels():
    source, wrong = (dense(w, np.zeros(8), "ArgMax<axis = 1>") for w in (normal(32, 8), normal(32, 8)[::-1]))
    assert bridge.verify(source, bridge.quantize(bridge.to_torch(source), compute="int8")).ok
    assert not bridge.verify(source, bridge.quantize(bridge.to_torch(wrong), compute="int8")).ok
