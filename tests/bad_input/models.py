"""One small model in each format, and each computes `expected`."""

import numpy as np
import pytest

from tests.onnx_models import normal, parse

W, X = normal(3, 4), normal(2, 3)
EXPECTED = [np.tanh(X @ W)]


def write_onnx(path):
    model = parse("g (float[n, 3] x) => (float[n, 4] y) { h = MatMul(x, w) y = Tanh(h) }", w=W)
    path.write_bytes(model.SerializeToString())


def write_tflite(path, name="x"):
    pytest.importorskip("ai_edge_litert")
    from tests.tflite.models import new_model

    g = new_model()
    h = g.op("FULLY_CONNECTED", [g.input(shape=(None, 3), name=name), W.T.copy(), None])
    path.write_bytes(g.returns(g.op("TANH", [h])).pack())


def write_graph_def(path):
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        tf.tanh(tf.compat.v1.placeholder(tf.float32, [None, 3], "x") @ W, "y")
    path.write_bytes(graph.as_graph_def().SerializeToString())


def write_saved_model(path):
    tf = pytest.importorskip("tensorflow")
    (module := tf.Module()).w = tf.Variable(W)
    module.f = tf.function(
        lambda x: tf.tanh(x @ module.w), input_signature=[tf.TensorSpec([None, 3], name="x")]
    )
    tf.saved_model.save(module, str(path), module.f)


def keras_model():
    pytest.importorskip("tensorflow")
    import keras

    model = keras.Sequential([keras.Input([3], name="x"), keras.layers.Dense(4, "tanh", use_bias=False)])
    model.set_weights([W])
    return model


def write_keras(path, suffix=".keras"):
    keras_model().save(draft := path.with_name(f"draft{suffix}"))
    draft.rename(path)


FILES = {
    "onnx": write_onnx,
    "tflite": write_tflite,
    "graph_def": write_graph_def,
    "keras": write_keras,
    "h5": lambda path: write_keras(path, ".h5"),
}
