"""Steps that the source already has as one op each, such as TensorFlow's LSTMBlockCell."""

import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, outputs_of
from tests.onnx_models import normal
from tests.recognition.checks import LSTM, calls_of, census

tf = pytest.importorskip("tensorflow").compat.v1
cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")

INPUTS, CELLS, STEPS = 3, 5, 3


class BlockCell(cells.RNNCell):
    """As `tf.contrib.rnn` had them."""

    output_size = CELLS

    def __init__(self, name, inputs=INPUTS, gru=False, **options):
        super().__init__(name=name)
        rows, self.gru, self.options = inputs + CELLS, gru, options
        shapes = {"w": (rows, 4 * CELLS), "b": (4 * CELLS,), **dict.fromkeys(("wci", "wcf", "wco"), (CELLS,))}
        if gru:
            shapes = {"w_ru": (rows, 2 * CELLS), "w_c": (rows, CELLS), "b_ru": (2 * CELLS,), "b_c": (CELLS,)}
        for i, (key, shape) in enumerate(shapes.items()):
            self.options[key] = tf.constant(normal(*shape, seed=i + len(name)) / 2, name=f"{name}/{key}")

    @property
    def state_size(self):
        return CELLS if self.gru else cells.LSTMStateTuple(CELLS, CELLS)

    def call(self, x, state):
        if self.gru:
            return [tf.raw_ops.GRUBlockCell(x=x, h_prev=state, **self.options).h] * 2
        self.last = tf.raw_ops.LSTMBlockCell(x=x, cs_prev=state[0], h_prev=state[1], **self.options)
        return self.last.h, cells.LSTMStateTuple(self.last.cs, self.last.h)


def check_graph(build, **counts):
    """The weights must keep the keys that they have as separate calls, which stored `state_dict`s use."""
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x, lengths = (
            tf.placeholder(tf.float32, [None, STEPS, INPUTS], "x"),
            tf.placeholder(tf.int32, [None], "n"),
        )
        outputs = [tf.identity(y, "output") for y in tf.nest.flatten(build(x, lengths))]
        options = {"inputs": ["x", "n"], "outputs": [y.name for y in outputs]}
        fused, apart = (bridge.to_torch(graph.as_graph_def(), fuse=fuse, **options) for fuse in (True, False))
        fused.load_state_dict(apart.state_dict())
        for batch in (1, 4):
            inputs = normal(batch, STEPS, INPUTS), np.int32([2, 0, 3, 1][:batch])
            expected = session.run(outputs, dict(zip((x, lengths), inputs, strict=True)))
            assert_same(outputs_of(fused, *inputs), expected, 1e-5)
        found = bridge.inspect(graph.as_graph_def(), **options).recurrences
        assert census(fused) == {"lstm": 0, "gru": 0, "loops": 0} | counts, found
        assert all(finding.fused for finding in found)
        return fused, [finding.detail for finding in found]


def unrolled(cell, x, lengths=None):
    ys, state = tf.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32, sequence_length=lengths)
    return tf.stack(ys, 1), state


def looped(cell, x, lengths):
    return tf.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32)


@pytest.mark.parametrize("repeat, bounded", [(unrolled, False), (unrolled, True), (looped, True)])
def test_a_stack_of_block_cells_is_one_call_for_each(repeat, bounded):
    def build(x, lengths):
        first = BlockCell("first", use_peephole=True, cell_clip=0.4, forget_bias=0.3)
        stack = cells.MultiRNNCell([first, BlockCell("gru", CELLS, gru=True), BlockCell("last", CELLS)])
        return repeat(stack, x, lengths if bounded else None)

    module, details = check_graph(build, lstm=2, gru=1)
    assert len(details) == 3 and all("became one call" in detail for detail in details)
    assert all(("lengths" in call.kwargs) == bounded for call in calls_of(module, LSTM))
    assert repeat is looped or "stack" not in module.code


def test_two_directions_are_one_call():
    def build(x, lengths):
        both = BlockCell("forward"), BlockCell("back")
        return tf.stack(tf.nn.static_bidirectional_rnn(*both, tf.unstack(x, axis=1), dtype=tf.float32)[0])

    check_graph(build, lstm=1)


@pytest.mark.parametrize("read, calls", [("cs", 2), ("h", 1), ("f", 1), ("co", 2)])
def test_a_chain_breaks_only_where_something_reads_inside_it(read, calls):
    def build(x, lengths):
        cell, steps = BlockCell("cell"), tf.unstack(x, axis=1)
        _, state = tf.nn.static_rnn(cell, steps[:2], dtype=tf.float32)
        return getattr(cell.last, read), tf.nn.static_rnn(cell, steps[2:], state)[0][-1]

    check_graph(build, lstm=calls)


def test_cells_with_other_options_or_that_feed_themselves_stay_apart():
    def build(x, lengths):
        cell, other = BlockCell("cell", CELLS), BlockCell("cell", CELLS)
        other.options = cell.options | {"cell_clip": 0.1}
        y, state = BlockCell("start")(x[:, 0], cell.zero_state(tf.shape(x)[0], tf.float32))
        first, state = other(y, state)
        return cell(*cell(y, state))[0], first

    assert set(check_graph(build, lstm=4)[1]) == {"the source has it as one op"}
