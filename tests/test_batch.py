"""Freeing a baked-in batch size. The expected rows come from the source, run at its own size."""

import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal, parse

LSTM = {"w": normal(1, 20, 3), "r": normal(1, 20, 5), "h": normal(1, 1, 5)}
# Each takes x of [B, 4, 3], and has the batch first in y.
INDEPENDENT = {
    "flatten": ("f = Reshape(x, flat) y = MatMul(f, w)", lambda b: {"flat": [b, -1], "w": normal(12, 2)}),
    "time distributed": (
        "f = Reshape(x, merged) m = MatMul(f, w) s = Softmax(m) y = Reshape(s, back)",
        lambda b: {"merged": [b * 4, 3], "w": normal(3, 2), "back": [b, 4, 2]},
    ),
    "unrolled": (
        """t = Transpose<perm = [1, 0, 2]>(x) f = Reshape(t, merged) a, b, c, d = Split<num_outputs = 4>(f)
        j = Concat<axis = 1>(a, zeros) k = MatMul(j, w) l = Add(k, d) all = Concat<axis = 0>(l, b, c)
        r = Reshape(all, back) y = Transpose<perm = [1, 0, 2]>(r)""",
        lambda b: {
            "merged": [-1, 3],
            "zeros": np.zeros((b, 2), np.float32),
            "w": normal(5, 3),
            "back": [3, b, 3],
        },
    ),
    "lstm": (
        """t = Transpose<perm = [1, 0, 2]>(x) h0 = Expand(h, state)
        all, last = LSTM<hidden_size = 5>(t, w, r, "", "", h0) y = Reshape(last, back)""",
        lambda b: {**LSTM, "state": [1, b, 5], "back": [b, 5]},
    ),
    "scan": (
        """y = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = b (h, row) => (next) {
            m = MatMul(h, w) s = Add(m, row) next = Tanh(s) }>(ones, x)""",
        lambda b: {"w": normal(3, 3), "ones": np.ones((b, 3), np.float32)},
    ),
    "attention and convolution": (
        """t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) e = Einsum<equation = "bij,bjk->bki">(s, x)
        c = Conv(e, w) m = ReduceMax<keepdims = 0>(c, last) i = ArgMax<axis = 1>(m) y = Gather(table, i)""",
        lambda b: {"w": normal(6, 3, 2), "last": [-1], "table": normal(6, 2)},
    ),
}


def frozen(nodes, batch, **stored):
    return parse(f"g (float[{batch}, 4, 3] x) => (y) {{ {nodes} }}", **stored)


@pytest.mark.parametrize("size", [None, 6])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_freed(name, batch, size):
    nodes, stored = INDEPENDENT[name]
    model, x = frozen(nodes, batch, **stored(batch)), normal(6, 4, 3)
    expected = [np.concatenate([run_onnx(model, part)[0] for part in np.split(x, 6 // batch)])]
    module = bridge.to_torch(model, shapes={"x": (size, 4, 3)})
    assert_same(outputs_of(module, x), expected)
    assert_same(run_onnx(exported_onnx(module), x), expected)


@pytest.mark.parametrize(
    ("nodes", "batch", "stored"),
    [
        ("[culprit] y = ReduceMean(x, axes)", 1, {"axes": [0]}),
        ("[culprit] y = Softmax<axis = 0>(x)", 1, {}),
        ("[culprit] y = Gather(x, first)", 1, {"first": 0}),
        ("[culprit] y = Reshape(x, shape)", 2, {"shape": [3, 8]}),
        ("[culprit] y = Add(x, each)", 2, {"each": normal(2, 1, 1)}),
        ("[culprit] y = Add(x, each)", 1, {"each": normal(5, 1, 1)}),
        ("f = Flatten(x) t = Transpose(f) [culprit] y = MatMul(f, t)", 2, {}),
    ],
)
def test_rows_that_mix_are_refused_at_their_node(nodes, batch, stored):
    with pytest.raises(bridge.BridgeError, match="batch size cannot change at 'culprit'"):
        bridge.to_torch(frozen(nodes, batch, **stored), shapes={"x": (None, 4, 3)})


def test_a_time_major_source_frees_its_time_and_its_batch():
    text = """g (float[{}, {}, 3] x, float[1, {}, 5] h0) => (y) {{
        y = LSTM<hidden_size = 5>(x, w, r, "", "", h0) }}"""
    shapes = {"x": (None, None, 3), "h0": (1, None, 5)}
    module = bridge.to_torch(parse(text.format(4, 1, 1), **LSTM), shapes=shapes)
    inputs = normal(7, 3, 3), normal(1, 3, 5)
    assert_same(outputs_of(module, *inputs), run_onnx(parse(text.format(7, 3, 3), **LSTM), *inputs))


@pytest.mark.parametrize("name", ["opposed", "clipped"])
def test_a_custom_gradient_does_not_hold_the_batch(name):
    from tests.tf import rerouted
    from tests.tf.models import tensorflow_gradients, tf, torch_gradients

    def function(x):
        return getattr(rerouted, name)(tf.reshape(x, [2, 12]))

    source, x = (
        tf.function(function).get_concrete_function(tf.TensorSpec([2, 4, 3], name="x")),
        normal(4, 4, 3),
    )
    module = bridge.to_torch(source, shapes={"x": (None, 4, 3)})
    assert_same(outputs_of(module, x), [np.concatenate([source(x[:2]), source(x[2:])])])
    if name == "opposed":
        assert_same(torch_gradients(module, [x[:2]]), tensorflow_gradients(source, [x[:2]]))
