import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, exported_onnx, onnxruntime_session, outputs_of
from tests.tf.models import arrays, floats, graph_of, normal, output_names, session_of, tf, traced, v1

CALLS = [normal(2, 3, seed=seed) for seed in range(4)]


def after(write, read):
    with tf.control_dependencies([write]):
        return tf.identity(read())


def replaced(x, a, b):
    old = a * 1
    with tf.control_dependencies([old]):
        return after(v1.assign(a, x), lambda: old + x)


def chained(x, a, b):
    first = v1.assign_add(a, x) * 1
    return first + v1.assign_sub(b, first * 0.5)


def scattered(x, a, b):
    writes = [
        lambda: v1.scatter_add(a, [1, 1], x),
        lambda: v1.scatter_sub(a, [0], x[1:]),
        lambda: v1.scatter_update(b, [1], x[:1]),
        lambda: v1.scatter_nd_add(b, [[0, 1]], x[0, :1]),
        lambda: v1.scatter_nd_sub(b, [[0, 0]], x[1, :1]),
        lambda: v1.scatter_nd_update(a, [[0, 2]], x[0, 2:]),
        lambda: a[:, 1].assign(x[:, 0]),
    ]
    last = x
    for write in writes:
        with tf.control_dependencies([last]):
            last = tf.convert_to_tensor(write())
    with tf.control_dependencies([last]):
        return tf.gather(a, [1, 0]) + tf.gather_nd(b, [[1], [0]])


def in_a_branch(x, a, b):
    return tf.cond(x[0, 0] > 0, lambda: v1.assign_add(a, x) * 1, lambda: a.read_value() * 2)


def in_a_loop(x, a, b):
    def step(i, y):
        with tf.control_dependencies([y]):
            return i + 1, v1.assign_add(a, y * 0.1) * 1

    return tf.while_loop(lambda i, _: i < 3, step, [0, x], parallel_iterations=1)[1]


def chosen_by_state(x, a, b):
    """The second variable is not written until the first has changed."""
    y = tf.cond(a.read_value()[0, 0] > 2, lambda: v1.assign_add(b, x) * 1, lambda: x)
    with tf.control_dependencies([y]):
        return after(v1.assign_add(a, tf.ones([2, 3])), lambda: y)


@pytest.mark.parametrize("tf1", [True, False], ids=["references and frames", "resources and functions"])
@pytest.mark.parametrize("program", [replaced, chained, scattered, in_a_branch, in_a_loop, chosen_by_state])
def test_writes_carry_over_as_in_a_session(program, tf1):
    def build():
        a, b = (
            v1.Variable(np.full((2, 3), i, np.float32), name=name, use_resource=not tf1)
            for i, name in enumerate("ab", 1)
        )
        return program(floats(2, 3), a, b)

    session, run = session_of(graph := graph_of(build, frames=tf1))
    module = bridge.to_torch(session, outputs=output_names(graph))
    expected = [[y.copy() for y in run(x)] for x in CALLS]
    for x, wanted in zip(CALLS, expected, strict=True):
        assert_same(outputs_of(module, x), wanted)
    bridge.reset_state(module)
    assert_same(outputs_of(module, CALLS[0]), expected[0])


class Averager(tf.Module):
    def __init__(self):
        self.gain = tf.Variable(normal(3), name="gain")
        self.mean = tf.Variable(normal(2, 3, seed=9), name="running", trainable=False)
        self.calls = tf.Variable(0.0, name="calls", trainable=False)

    @tf.function(input_signature=[tf.TensorSpec([2, 3], name="x")])
    def __call__(self, x):
        self.calls.assign_add(tf.math.lgamma(x[0, 0]))  # unsupported, and of no concern to the output
        y = tf.add(self.mean * 0.5, x * self.gain, name="mixed")
        self.mean.assign(y)
        return tf.tanh(y)


@pytest.fixture(params=["live", "saved"])
def averager(request, tmp_path):
    model = Averager()
    if request.param == "saved":
        tf.saved_model.save(model, tmp_path)
    return model, tmp_path if request.param == "saved" else model.__call__


def test_the_three_modes(averager):
    model, source = averager
    kept, reset, explicit = (bridge.to_torch(source, state=mode) for mode in ("keep", "reset", "explicit"))
    assert list(kept.state_dict()) == list(reset.state_dict()) == list(explicit.state_dict()) == ["gain"]
    assert_same([model.mean], [normal(2, 3, seed=9)])  # converting ran nothing
    session, state, fed = onnxruntime_session(exported_onnx(kept)), (), {}
    assert [output.name for output in session.get_outputs()] == ["output_0", "running_next"]
    expected = [arrays(model(x)) for x in CALLS]
    for x, wanted in zip(CALLS, expected, strict=True):
        assert_same(outputs_of(kept, x), wanted)
        assert_same(outputs_of(reset, CALLS[0]), expected[0])
        y, *state = outputs_of(explicit, x, *state)
        assert_same([y], wanted)
        y, fed["running"] = session.run(None, {"x": x, **fed})
        assert_same([y], wanted)


def test_a_cut_keeps_the_state_that_it_reads():
    model = Averager()
    module = bridge.to_torch(model.__call__, outputs=["mixed"])
    for x in CALLS:
        assert_same(np.tanh(outputs_of(module, x)), arrays(model(x)))


def test_a_cut_after_the_state_is_stateless():
    model = Averager()
    module = bridge.to_torch(model.__call__, inputs=["mixed"], state="explicit")
    assert_same(outputs_of(module, CALLS[0]), [np.tanh(CALLS[0])])


def test_a_variable_that_changes_shape_is_refused():
    history = tf.Variable(tf.zeros([1, 3]), shape=[None, 3], name="history")
    function = traced(lambda x: history.assign(tf.concat([history, x], 0)) * 1, CALLS[0])
    with pytest.raises(bridge.BridgeError, match=r"changes variable 'history' from float32\[1, 3\]"):
        bridge.to_torch(function)
