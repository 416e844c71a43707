"""TensorFlow 1's cells, in frozen graphs with its loop frames or statically unrolled."""

import re

import numpy as np
import pytest

from tests.onnx_models import normal
from tests.recognition.checks import LSTM, SIZES, calls_of, check

tf = pytest.importorskip("tensorflow").compat.v1
cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")
wrappers = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cell_wrappers")

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")

INPUTS, CELLS = 3, 5


@pytest.fixture(autouse=True)
def _frames():
    tf.disable_control_flow_v2()
    yield
    tf.enable_control_flow_v2()


def check_graph(build, sizes=SIZES, steps=None, **counts):
    """`build(x, lengths)` gives the outputs. The lengths are unequal, and one of four is 0."""
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, steps, INPUTS], "x")
        lengths = tf.placeholder(tf.int32, [None], "lengths")
        outputs = [tf.identity(y, "output") for y in tf.nest.flatten(build(x, lengths))]
        for i, variable in enumerate(tf.global_variables()):
            variable.load(normal(*variable.shape, seed=i) / 2, session)
        names = [y.op.name for y in outputs]
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), names)
        fed = [x, lengths] if any(node.name == "lengths" for node in frozen.node) else [x]
        calls = [[normal(b, n, INPUTS), np.int32([n - 1, 0, 2, n - 2][:b])][: len(fed)] for b, n in sizes]
        return check(
            frozen,
            lambda *inputs: session.run(outputs, dict(zip(fed, inputs, strict=True))),
            calls,
            inputs=[tensor.name for tensor in fed],
            outputs=[y.name for y in outputs],
            **counts,
        )


def stacked(make, **options):
    return cells.MultiRNNCell([make(CELLS, **options), make(4, **options)], **options)


# Each cell with the calls that it should become.
SPELLINGS = {
    "basic": (lambda: cells.BasicLSTMCell(CELLS), {"lstm": 1}),
    "packed": (lambda: cells.BasicLSTMCell(CELLS, forget_bias=0.3, state_is_tuple=False), {"lstm": 1}),
    "every option": (
        lambda: cells.LSTMCell(CELLS, use_peepholes=True, cell_clip=0.5, num_proj=INPUTS, proj_clip=0.2),
        {"lstm": 1},
    ),
    "gru": (lambda: cells.GRUCell(CELLS), {"gru": 1}),
    "stacked and packed": (lambda: stacked(cells.LSTMCell, state_is_tuple=False), {"lstm": 2}),
    "residual": (
        lambda: cells.MultiRNNCell([cells.GRUCell(CELLS), wrappers.ResidualWrapper(cells.LSTMCell(CELLS))]),
        {"lstm": 1, "gru": 1},
    ),
}
every_spelling = pytest.mark.parametrize("name", SPELLINGS)
with_and_without_lengths = pytest.mark.parametrize("bounded", [False, True])


@every_spelling
@with_and_without_lengths
@pytest.mark.sampled
def test_dynamic_rnn(name, bounded):
    make, counts = SPELLINGS[name]

    def build(x, lengths):
        return tf.nn.dynamic_rnn(make(), x, lengths if bounded else None, dtype=tf.float32)

    module = check_graph(build, **counts)
    assert all(("lengths" in call.kwargs) == bounded for call in calls_of(module, LSTM))
    assert ".item()" not in module.code  # a size that depends on data would hinder compiling and export


@every_spelling
@with_and_without_lengths
@pytest.mark.sampled
def test_static_rnn(name, bounded):
    make, counts = SPELLINGS[name]

    def build(x, lengths):
        steps = tf.unstack(x, axis=1)
        ys, state = tf.nn.static_rnn(
            make(), steps, dtype=tf.float32, sequence_length=lengths if bounded else None
        )
        return tf.stack(ys, 1), state

    for size in SIZES:
        check_graph(build, [size], size[1], **counts)


@with_and_without_lengths
def test_bidirectional_dynamic_rnn(bounded):
    def build(x, lengths):
        both = cells.LSTMCell(CELLS), cells.LSTMCell(CELLS)
        return tf.nn.bidirectional_dynamic_rnn(*both, x, lengths if bounded else None, dtype=tf.float32)

    assert not re.search("flip|gather|pad", check_graph(build, lstm=1).code)


def test_static_bidirectional_rnn():
    def build(x, lengths):
        both = cells.BasicLSTMCell(CELLS), cells.BasicLSTMCell(CELLS)
        ys, *states = tf.nn.static_bidirectional_rnn(*both, tf.unstack(x, axis=1), dtype=tf.float32)
        return tf.stack(ys), states

    for size in SIZES:
        assert "stack" not in check_graph(build, [size], size[1], lstm=1).code


def test_dropout_that_keeps_everything():
    def build(x, lengths):
        keep = tf.placeholder_with_default(tf.reduce_max(tf.ones_like(x)), [])
        layers = [wrappers.DropoutWrapper(cells.LSTMCell(CELLS), keep, keep) for _ in range(2)]
        return tf.nn.dynamic_rnn(cells.MultiRNNCell(layers), x, lengths, dtype=tf.float32)

    check_graph(build, lstm=2)


def test_a_constant_zero_state_does_not_split_off_the_first_step():
    def build(x, lengths):
        cell = cells.GRUCell(CELLS)
        return tf.nn.static_rnn(cell, tf.unstack(x, axis=1), cell.zero_state(4, tf.float32))

    module = check_graph(build, [(4, 3)], 3, gru=1)
    assert len(list(module.parameters())) == 3
