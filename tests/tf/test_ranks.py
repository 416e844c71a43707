"""Placeholders of unknown rank, as `strip_unused` and `optimize_for_inference` leave them."""

import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, outputs_of
from tests.tf.formats import X, check_whole, lstm
from tests.tf.models import graph_of, ints, normal, session_of, tf, v1

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
W = normal(3, 4)


def stripped(function, x):
    """The frozen graph without its input's shape, and what it gives."""
    graph = graph_of(lambda: function(v1.placeholder(x.dtype, [None, *x.shape[1:]], "x")))
    session, run = session_of(graph)
    frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y0"])
    del next(node for node in frozen.node if node.name == "x").attr["shape"]
    return frozen, run(x)[0]


def unrolled(x):
    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")
    return v1.nn.static_rnn(cells.BasicLSTMCell(4), tf.unstack(x, axis=1), dtype=tf.float32)[0][-1]


@pytest.mark.parametrize("model", [lstm, lambda x: lstm(x, time_major=True), unrolled])
def test_a_recurrent_model_gets_its_rank_and_features(model):
    frozen, expected = stripped(model, X)
    check_whole(module := bridge.to_torch(frozen), X, expected)
    assert module.current_signature().inputs[0].dims == (None, None, 3)


USES = {
    "product": (lambda x: tf.tanh(x * 2) @ W, X[0], (None, 3)),
    "transposed": (lambda x: tf.matmul(x, normal(5, 2), transpose_a=True), X[0], (None, None)),
    "last step": (lambda x: x[:, -1, :] @ W, X, (None, None, 3)),
    "some columns": (lambda x: x[:, 0, :2] @ W[:2], X, (None,) * 3),
    "first column": (lambda x: x[..., 0] @ normal(5, 2), X, (None,) * 3),
    "mean": (lambda x: tf.reduce_mean(x, 2) @ normal(5, 2), X, (None,) * 3),
    "normalised": (lambda x: (x - W[:, 0]) @ W, X[0, :, :1], (None, None)),
    "convolution": (lambda x: tf.nn.conv1d(x, normal(2, 3, 4), 1, "SAME"), X, (None,) * 3),
    "embedding": (lambda x: tf.transpose(tf.gather(W, x), [1, 0, 2]), ints([[0, 2, 1]]), (None, None)),
    "joined": (lambda x: tf.concat([x, np.ones([5, 1], "f")], 1) @ W.T, X[0], (None, 3)),
    "unstacked shape": (lambda x: tf.reshape(x, tf.unstack(tf.shape(x))[::-1]), X, (None,) * 3),
    "padded": (lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 0]]), X, (None,) * 3),
}


@pytest.mark.parametrize("name", USES)
def test_a_use_tells_the_rank(name):
    function, x, dims = USES[name]
    frozen, expected = stripped(lambda x: (y := function(x)) + tf.cast(tf.shape(x)[0], y.dtype), x)
    module = bridge.to_torch(frozen)
    assert module.current_signature().inputs[0].dims == dims
    assert_same(outputs_of(module, x), [expected])


@pytest.mark.parametrize("use", [lambda x: tf.reshape(x, [-1, 3]) @ W, lambda x: (x + X[0]) @ W])
def test_an_open_rank_asks_for_shapes(use):
    frozen, expected = stripped(lambda x: use(x) + tf.cast(tf.shape(x)[0], tf.float32), X[0])
    with pytest.raises(bridge.BridgeError, match=r"Shape at .*shapes="):
        bridge.to_torch(frozen)
    assert_same(outputs_of(bridge.to_torch(frozen, shapes={"x": (None, 3)}), X[0]), [expected])
