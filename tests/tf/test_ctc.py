import numpy as np
import pytest
import torch

import bridge
from tests.helpers import ALL_CASES, assert_same, count_calls, outputs_of
from tests.tf.models import arrays, check_calls, ints, normal, randomised, tf, traced
from tests.tflite.models import LiteRT

raw = tf.raw_ops
LOGITS, LENGTHS = normal(9, 4, 3), ints([9, 0, 4, 7])


def everywhere(function, *calls, dynamic=lambda index, axis: axis < 2):
    """The module, its exported files and its compiled form all give TensorFlow's results."""
    source = traced(function, *calls[0], dynamic=dynamic)
    module = check_calls(bridge.to_torch(source), source, *calls)
    runtime, compiled = LiteRT(bridge.to_tflite(module)), bridge.compile(module)
    for inputs in calls:
        assert_same(runtime(*inputs), arrays(source(*inputs)))
    assert_same(outputs_of(compiled, *map(torch.tensor, inputs)), arrays(source(*inputs)))
    return module


@pytest.mark.parametrize("options", [{}, {"merge_repeated": True, "blank_index": 0}, {"blank_index": -2}])
def test_greedy_decoding(options):
    def decode(logits, lengths):
        return raw.CTCGreedyDecoder(inputs=logits, sequence_length=lengths, **options)

    everywhere(decode, [LOGITS, LENGTHS], [np.round(LOGITS), LENGTHS], [LOGITS[:2, :1], ints([0])])


@pytest.mark.parametrize(("classes", "width"), [(2, 3), (3, 2), (4, 6), (12, 4), (5, 40)])
def test_beam_search_finds_tensorflows_paths(classes, width):
    """Narrow beams over flat scores are where its order of work decides what it finds."""

    def decode(logits, lengths):
        options = {"beam_width": width, "top_paths": min(width, 3), "merge_repeated": width == 6}
        return raw.CTCBeamSearchDecoder(inputs=logits, sequence_length=lengths, **options)

    source = traced(
        decode, normal(1, 1, classes, dtype=np.float64), ints([1]), dynamic=lambda _, axis: axis < 2
    )
    module = bridge.to_torch(source)
    for seed in range(20 if ALL_CASES else 1):
        logits = normal(20, 60, classes, seed=seed, dtype=np.float64) * np.linspace(0.3, 4, 60)[:, None]
        lengths = np.random.default_rng(seed).integers(4, 21, 60, np.int32)
        assert_same(outputs_of(module, logits, lengths), arrays(source(logits, lengths)))


@pytest.mark.parametrize("xnnpack", [False, True])
def test_a_beam_that_is_not_full_in_tflite(xnnpack):
    def decode(logits, lengths):
        return raw.CTCBeamSearchDecoder(inputs=logits, sequence_length=lengths, beam_width=30, top_paths=4)

    inputs = normal(7, 20, 3), ints([7, 6, 3, 5] * 5)
    source = traced(decode, *inputs)
    assert_same(LiteRT(bridge.to_tflite(bridge.to_torch(source)), xnnpack)(*inputs), arrays(source(*inputs)))


def test_beam_search_with_impossible_labels():
    def decode(logits, lengths):
        return raw.CTCBeamSearchDecoder(inputs=logits, sequence_length=lengths, beam_width=4, top_paths=1)

    logits, lengths = normal(8, 200, 4), ints([8] * 200)
    logits[..., :-1][logits[..., :-1] < 0] = -np.inf
    source = traced(decode, logits, lengths)
    assert_same(outputs_of(bridge.to_torch(source), logits, lengths), arrays(source(logits, lengths)))


@pytest.mark.parametrize(
    ("lengths", "message"), [([9, 9, 9, 10], "more than its axis"), (LENGTHS, "fewer paths")]
)
def test_beam_search_rejects_what_tensorflow_does(lengths, message):
    def decode(logits, lengths):
        return tf.nn.ctc_beam_search_decoder(logits, lengths, 3, 2)[1]

    with pytest.raises(tf.errors.OpError):
        decode(LOGITS, ints(lengths))
    with pytest.raises(RuntimeError, match=message):
        bridge.to_torch(traced(decode, LOGITS, LENGTHS))(LOGITS, ints(lengths))


@pytest.mark.parametrize("greedy", [True, False])
def test_a_handwriting_model_ends_in_keras_2s_decoder(greedy):
    keras = pytest.importorskip("tf_keras")
    layers = [
        keras.layers.Bidirectional(keras.layers.LSTM(4, return_sequences=True)),
        keras.layers.Dense(5, "softmax"),
    ]
    model = randomised(keras.Sequential([keras.Input([None, 3]), *layers]))

    def read(x, lengths):
        return keras.backend.ctc_decode(model(x), lengths, greedy, beam_width=8, top_paths=2)

    module = everywhere(read, [normal(2, 9, 3) * 3, ints([9, 5])], [normal(1, 4, 3), ints([4])])
    assert (
        count_calls(module, torch.ops.bridge.lstm.default) + count_calls(module, torch.ops.bridge.lstm) == 1
    )


def test_the_loss_on_dense_labels():
    def loss(logits, lengths):
        return tf.nn.ctc_loss(
            ints([[1, 2], [2, 2], [1, 0], [2, 1]]), logits, [2, 2, 1, 2], lengths, blank_index=0
        )

    source = traced(loss, LOGITS, LENGTHS)
    check_calls(bridge.to_torch(source), source, [LOGITS, ints([9, 5, 4, 7])])


@pytest.mark.parametrize("strategy", ["greedy", "beam_search"])
def test_keras_3s_decoder(strategy):
    keras = pytest.importorskip("keras")
    inputs = normal(3, 7, 5), ints([7, 3, 0])
    source = traced(
        lambda x, lengths: keras.ops.ctc_decode(x, lengths, strategy), *inputs, dynamic=lambda *_: True
    )
    check_calls(bridge.to_torch(source), source, inputs)
