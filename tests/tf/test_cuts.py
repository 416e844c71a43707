"""Choosing inputs and outputs, and graphs that leave out shapes."""

import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, outputs_of
from tests.tf.models import check_calls, check_graph, floats, graph_of, ints, normal, session_of, tf, v1

X, W = normal(2, 3), normal(3, 4)


def ports(module):
    return {port.name: str(port) for port in module.current_signature().inputs}


def sandwich():
    start = tf.math.lgamma(floats(None, 3), name="start")
    middle = tf.tanh(start @ W, name="middle")
    return tf.math.digamma(tf.nn.softmax(middle, name="scores"), name="end")


def test_one_error_lists_every_unsupported_node():
    with pytest.raises(bridge.BridgeError, match=r"Lgamma at 'start'.*\n.*Digamma at 'end'"):
        bridge.to_torch(graph_of(sandwich))


def test_unsupported_ops_in_a_body_that_is_never_reached_are_listed_too():
    def build():
        return tf.map_fn(tf.math.digamma, tf.math.lgamma(floats(2, 3)))

    with pytest.raises(bridge.BridgeError, match=r"Lgamma at .*\n.*Digamma at"):
        bridge.to_torch(graph_of(build))


@pytest.mark.parametrize("suffix", ["", ":0"])
def test_ops_outside_the_cut_need_no_support(suffix):
    module = bridge.to_torch(
        graph_of(sandwich), inputs=[f"start{suffix}"], outputs=[f"scores{suffix}", "middle"]
    )
    check_calls(module, lambda x: (tf.nn.softmax(np.tanh(x @ W)), np.tanh(x @ W)), [X], onnx=False)


def test_an_inner_input_has_the_type_that_the_graph_gives_it():
    graph = graph_of(lambda: tf.argmax(floats(None, 5, 3), -1, name="best") + 1)
    assert ports(bridge.to_torch(graph, inputs=["best"])) == {"best": "int64[?, 5]"}


def test_the_input_after_an_unknown_op_is_typed_by_its_reader():
    graph_def = graph_of(sandwich).as_graph_def()
    next(node for node in graph_def.node if node.name == "start").op = "Frob"
    module = bridge.to_torch(graph_def, inputs=["start"], outputs=["middle"], shapes={"start:0": (None, 3)})
    check_calls(module, lambda x: np.tanh(x @ W), [X])


def test_one_output_of_a_node_can_be_fed_while_another_is_computed():
    def build():
        a, b = tf.split(floats(2, 6), 2, 1, name="halves")
        return a - b

    module = bridge.to_torch(graph_of(build), inputs=["x", "halves:1"])
    check_calls(module, lambda x, b: x[:, :3] - b, [normal(2, 6), X])


def test_inputs_and_outputs_are_found():
    def build():
        floats(3, name="unused")
        b, a = floats(2, 3, name="b"), floats(2, 3, name="a")
        return a - b, tf.cond(a[0, 0] > 0, lambda: a, lambda: b), tf.map_fn(tf.abs, a)

    module = bridge.to_torch(graph_of(build))
    assert (list(ports(module)), module.current_signature().outputs) == (["b", "a"], ("y0", "y1", "y2"))


def test_a_training_graph_gets_a_list_of_candidates():
    def build():
        y = floats(2, 3) @ v1.Variable(W, use_resource=False)
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y))
        return y, tf.argmax(y)

    with pytest.raises(bridge.BridgeError, match=r"outputs=.*'y0', 'y1'"):
        bridge.to_torch(graph_of(build))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["scoers"]}, "no tensor 'scoers'.*'scores'"),
        ({"inputs": ["start"], "outputs": ["middle:1"]}, "Tanh at 'middle': its output 1"),
        ({"inputs": ["middle"], "outputs": ["x"]}, "Placeholder at 'x'.*not among the inputs"),
        ({"inputs": ["start", "start:0"], "outputs": ["middle"]}, "twice"),
        ({"signature": "serving_default"}, "only a SavedModel has signatures"),
    ],
)
def test_wrong_names(options, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.to_torch(graph_of(sandwich), **options)


def test_a_string_input_is_refused_with_advice():
    graph = graph_of(
        lambda: tf.io.decode_csv(v1.placeholder(tf.string, [2], "text"), [0.0], name="number")[0] * 2
    )
    with pytest.raises(bridge.BridgeError, match=r"DecodeCSV at 'number': .* on strings.*inputs="):
        bridge.to_torch(graph)
    assert_same(outputs_of(bridge.to_torch(graph, inputs=["number"]), X), [X * 2])


def test_a_keyword_spotter_is_cut_where_the_error_says():
    def build():
        wav = tf.audio.decode_wav(v1.placeholder(tf.string, [], "bytes"), 1, 1600, name="wav")
        power = tf.raw_ops.AudioSpectrogram(
            input=wav.audio, window_size=480, stride=320, magnitude_squared=True
        )
        features = tf.raw_ops.Mfcc(spectrogram=power, sample_rate=wav.sample_rate, dct_coefficient_count=10)
        return tf.reshape(features, [-1, 40]) @ normal(40, 3)

    graph = graph_of(build)
    with pytest.raises(bridge.BridgeError, match=r"DecodeWav at 'wav'.*inputs=\['wav:0', 'wav:1'\]"):
        bridge.to_torch(graph)
    module = bridge.to_torch(graph, inputs=["wav:0", "wav:1"])
    assert ports(module) == {"wav:0": "float32[1600, 1]", "wav:1": "int32[]"}
    samples, run = np.round(normal(1600, 1) * 4096) / 32768, session_of(graph)[1]
    calls = ([samples, ints(rate)] for rate in (16000, 8000))
    check_calls(module, lambda *audio: run(tf.audio.encode_wav(*audio).numpy()), *calls, atol=1e-4)
    assert ports(bridge.to_torch(graph, inputs=["Mfcc"])) == {"Mfcc": "float32[1, 4, 10]"}


def unranked(name="x"):
    return v1.placeholder(tf.float32, None, name)


@pytest.mark.parametrize(
    "join",
    [
        lambda x, known: tf.concat([x, known], 0),
        lambda x, known: tf.stack([x, known], 1),
        lambda x, known: v1.where(known > 0, x, known),
        lambda x, known: v1.where(x > 0, known, x),
        lambda x, known: tf.raw_ops.MatMul(a=x, b=W),
    ],
    ids=["Concat", "Pack", "Select", "Select by an unranked condition", "MatMul"],
)
def test_a_rank_is_inferred_from_the_other_inputs(join):
    def build():
        y = join(unranked(), floats(None, 3, name="known"))
        return y[..., 1], tf.shape(y)

    check_graph(build, [X, normal(2, 3, seed=1)], onnx=False)


@pytest.mark.parametrize(
    "shape",
    [
        lambda s: tf.stack([s[0], 2, 2]),
        lambda s: tf.concat([s[:1], [2, 2]], 0),
        lambda s: v1.where([True, False, False], tf.tile(s[:1], [3]), [9, 2, 2]),
        lambda s: tf.pow(tf.stack([s[0], 2, 2]), 1),
        lambda s: tf.add(tf.pow(tf.stack([s[0], 2, 7]), [1, 1, 0]), [0, 0, 1]),
    ],
    ids=["Pack", "Concat", "Select", "Pow", "Pow by element"],
)
def test_sizes_are_inferred_from_a_partly_known_shape(shape):
    def build():
        x = floats(None, 4)
        # Indices of dynamic length could not be converted.
        return tf.gather_nd(normal(3, 3), tf.cast(tf.reshape(x, shape(tf.shape(x))) > 0, tf.int32))

    check_graph(build, [normal(3, 4)], [normal(1, 4)])


def test_an_unknowable_rank_asks_for_shapes():
    def build():
        return tf.reduce_sum(unranked()[:, 1:], 1)

    with pytest.raises(bridge.BridgeError, match=r"StridedSlice at 'strided_slice'.*shapes="):
        bridge.to_torch(graph_of(build))
    check_graph(build, [X], [normal(1, 5)], shapes={"x": (None, None)})
