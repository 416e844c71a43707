"""Input that TensorFlow rejects stops the module too, and the files that it exports to."""

import numpy as np
import pytest
import torch
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import bridge
from bridge._runtime.control_flow import If
from bridge._runtime.recurrent_ops import lstm
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.tf.models import (
    arrays,
    check_calls,
    floats,
    graph_of,
    ints,
    normal,
    randomised,
    session_of,
    tf,
    traced,
)
from tests.tflite.models import LiteRT

raw, X = tf.raw_ops, normal(3, 4)
FINE, NEGATIVE, INFINITE = np.float32([1, 2, 3]), np.float32([1, -2, 3]), np.float32([1, np.inf, 3])


def asserting(x):
    with tf.control_dependencies([tf.debugging.assert_positive(x, message="no debts")]):
        return x * 2


def in_loop(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y + asserting(x[i])), (0, 0.0))[1]


def in_branch(x):
    return tf.cond(x[0] > 0, lambda: asserting(x), lambda: -x)


def unread(part):
    def function(x):
        with tf.control_dependencies([part(x)]):
            return x + 1

    return function


def check_rejection(module, source, good, bad, message=None):
    with pytest.raises((tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError)):
        source(bad)
    check_calls(module, source, [good])
    with pytest.raises((RuntimeError, IndexError), match=message):
        module(bad)
    with pytest.raises((Fail, InvalidArgument)):
        run_onnx(exported_onnx(module), bad)


@pytest.mark.parametrize("function", [asserting, in_loop, in_branch, unread(in_loop), unread(in_branch)])
@pytest.mark.parametrize("frames", [False, True])
def test_an_assertion_stops_the_call(function, frames):
    graph = graph_of(lambda: function(floats(3)), frames=frames)
    module = bridge.to_torch(graph.as_graph_def(), outputs=["y0"])
    check_rejection(module, session_of(graph)[1], FINE, NEGATIVE, "assertion fails.*no debts")


def test_a_function_runs_the_checks_that_nothing_waits_for(tmp_path):
    def function(x):
        tf.debugging.check_numerics(x * 2, "twice")
        tf.debugging.assert_less(x[:, :2], [9.0, 8.0])
        return x + 1

    source, good = traced(function, X[:1]), X[:1]
    tf.saved_model.save(tf.Module(), str(tmp_path), source)
    for model in (source, tmp_path):
        module = bridge.to_torch(model)
        check_rejection(module, source, good, good * np.float32([1, 1, 1, np.nan]), "NaN.*twice")
        assert not module.state_dict() and not any(isinstance(part, If) for part in module.modules())
    runtime = LiteRT(bridge.to_tflite(module))
    assert_same(runtime(good), arrays(source(good)))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    freed = bridge.to_torch(source, shapes={"x0": [None, 4]})
    assert_same(outputs_of(freed, X), [X + 1])
    for run, bad in ((runtime, good + 20), (compiled, good + 20), (freed, X + np.float32([[0], [0], [20]]))):
        with pytest.raises(RuntimeError):
            run(torch.tensor(bad))


def test_a_check_neither_adds_an_input_nor_blocks_a_conversion():
    def build():
        x = floats(3)
        logarithm = tf.linalg.logm(tf.cast(tf.linalg.diag(x), tf.complex64), name="logarithm")
        with tf.control_dependencies([asserting(floats(name="other"))]):
            y = asserting(x)
        with tf.control_dependencies([asserting(tf.abs(logarithm[0, 0]))]):
            return y, y + 1

    graph_def = graph_of(build).as_graph_def()
    with pytest.raises(RuntimeError, match="no debts"):
        bridge.to_torch(graph_def, outputs=["y0"])(NEGATIVE)
    with pytest.warns(UserWarning, match="lacks the source's checks(.|\n)*MatrixLogarithm at 'logarithm'"):
        assert_same(outputs_of(bridge.to_torch(graph_def, outputs=["y1"]), FINE), [FINE * 2 + 1])


def test_a_check_on_all_elements_needs_no_rank():
    def total(x):
        tf.debugging.assert_positive(x)
        return tf.reduce_mean(x)

    module = bridge.to_torch(tf.function(total).get_concrete_function(tf.TensorSpec(None)))
    for x in (FINE, FINE[None, None]):
        assert_same(outputs_of(module, x), [x.mean()])
    with pytest.raises(RuntimeError, match="an assertion fails"):
        module(NEGATIVE)


def test_checks_around_a_recurrent_layer_leave_it_fused():
    keras = pytest.importorskip("keras")
    model = randomised(
        keras.Sequential([keras.Input([None]), keras.layers.Embedding(5, 3), keras.layers.LSTM(2)])
    )
    words = ints([[0, 4, 2]])
    source = traced(lambda x: tf.debugging.check_numerics(model(x), ""), words, dynamic=lambda *_: True)
    assert count_calls(check_calls(bridge.to_torch(source), source, [words]), lstm) == 1


def array():
    return tf.TensorArray(tf.float32, 3).unstack(X)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda i: tf.gather(X, i), [0, 2], [0, -1]),
        (lambda i: tf.gather(X, i), 2, -1),
        (lambda i: tf.gather(X, i, batch_dims=1), [0, 3, 1], [0, -1, 1]),
        (lambda i: tf.gather_nd(X, i), [[0, 3]], [[0, -1]]),
        (lambda i: tf.scatter_nd(i, [1.0], [3, 4]), [[0, 3]], [[0, 4]]),
        (lambda i: tf.tensor_scatter_nd_update(X, i, [1.0]), [[0, 3]], [[-1, 0]]),
        (lambda i: tf.math.unsorted_segment_sum(X, i, 2), [1, -1, 0], [1, 2, 0]),
        (lambda i: tf.math.segment_sum(X, i), [0, 0, 2], [0, 2, 1]),
        (lambda i: tf.math.segment_max(X, i), [0, 0, 2], [-1, 0, 1]),
        (lambda i: tf.dynamic_partition(X, i, 2), [0, 1, 0], [0, 2, 0]),
        (lambda i: tf.dynamic_stitch([i], [X]), [0, 2, 1], [0, -1, 1]),
        (tf.math.invert_permutation, [0, 2, 1], [0, 2, 2]),
        (lambda i: tf.reverse_sequence(X, i, 1, 0), [0, 4, 1], [0, -1, 1]),
        (lambda i: raw.DenseBincount(input=i, size=2, weights=X[0, :0]), [0, 5], [0, -1]),
        (lambda i: tf.compat.v1.sparse_to_dense(i, [3], 1.0), [0, 2], [2, 2]),
        (lambda i: tf.nn.sparse_softmax_cross_entropy_with_logits(i, X), [0, 3, 1], [0, -1, 1]),
        (lambda i: tf.slice(X, i, [1, -1]), [2, 4], [-2, 0]),
        (lambda i: tf.slice(X, [1, 1], i), [2, -1], [3, 1]),
        (lambda i: tf.pad(X, i), [[0, 1], [2, 0]], [[0, -1], [2, 0]]),
        (lambda i: tf.pad(X, i, "SYMMETRIC"), [[0, 3], [2, 0]], [[0, 4], [2, 0]]),
        (lambda i: tf.range(i), 0, -1),
        (lambda i: tf.pow(2, i), [0, 3], [0, -1]),
        (lambda i: tf.ensure_shape(tf.constant(X)[: i[0]], [2, 4]), [2], [1]),
        (lambda i: array().read(i), 2, -1),
        (lambda i: tf.reduce_sum(X, i), [1], [2]),
        (lambda i: tf.cumsum(X, i), -2, 2),
        (lambda i: tf.transpose(X, i), [1, 0], [1, 1]),
        (lambda i: tf.constant(X)[::i], -2, 0),
        (lambda i: tf.linalg.diag_part(X, k=i), -2, -3),
        (lambda i: tf.linalg.inv(tf.cast(i, tf.float32)), [[0, 2], [1, 3]], [[1, 2], [2, 4]]),
        (lambda i: tf.sparse.segment_sum(X, i, [0, 0]), [2, 0], [2, -1]),
        (
            lambda i: raw.SparseReshape(
                input_indices=[[1, 2]], input_shape=[3, 4], new_shape=tf.cast(i, tf.int64)
            ),
            [-1, 6],
            [-1, 5],
        ),
        (lambda i: tf.ragged.range(0, 5, i).values, [1, 2], [1, 0]),
        (lambda i: tf.gather(tf.RaggedTensor.from_row_splits(X, [0, 1, 3]), i).values, [1, 0], [2, 0]),
        (lambda i: tf.image.crop_and_resize(X[None, ..., None], [[0, 0, 1, 1]], i, [2, 2]), [0], [1]),
    ],
)
def test_an_op_rejects_what_tensorflows_does(function, good, bad):
    source = traced(function, ints(good))
    check_rejection(bridge.to_torch(source), source, ints(good), ints(bad))
