from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bridge
from tests.helpers import count_calls, outputs_of
from tests.tf.models import (
    check_calls,
    check_graph,
    floats,
    ints,
    normal,
    tf,
    torch_gradients,
    traced,
    v1,
)

raw = tf.raw_ops
INPUTS, HIDDEN = 3, 4
BLOCK = {"w": normal(INPUTS + HIDDEN, 4 * HIDDEN), "b": normal(4 * HIDDEN)}
BLOCK |= {name: normal(HIDDEN, seed=i) for i, name in enumerate(("wci", "wcf", "wco"))}
OPTIONS = [{}, {"use_peephole": True, "cell_clip": 0.6}, {"cell_clip": -1.0}]


def state(batch, seed=0):
    return normal(batch, HIDDEN, seed=seed) * 3


def recurrent_calls(module):
    return sum(
        count_calls(module, op.default) + count_calls(module, op)
        for op in (torch.ops.bridge.lstm, torch.ops.bridge.gru)
    )


def scans(module):
    return sum(type(part).__name__ == "Scan" for part in module.modules())


@pytest.mark.parametrize("options", [*OPTIONS, {"forget_bias": 0.3}])
def test_block_cell(options):
    def build():
        x, c, h = floats(None, INPUTS), floats(None, HIDDEN, name="c"), floats(None, HIDDEN, name="h")
        return raw.LSTMBlockCell(x=x, cs_prev=c, h_prev=h, **BLOCK, **options)

    calls = ([normal(batch, INPUTS), state(batch), state(batch, 1)] for batch in (1, 3))
    assert recurrent_calls(check_graph(build, *calls)) == 1


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("function", [raw.BlockLSTM, raw.BlockLSTMV2], ids=["V1", "V2"])
def test_block_lstm_with_every_output_and_a_limit(function, options):
    def build():
        x, c, h = floats(None, None, INPUTS), floats(None, HIDDEN, name="c"), floats(None, HIDDEN, name="h")
        limit = v1.placeholder(tf.int64, [], "limit")
        results = function(seq_len_max=limit, x=x, cs_prev=c, h_prev=h, **BLOCK, **options)
        # TensorFlow leaves the gates past the limit uninitialised.
        return results.h, results.cs, results.cs[-1], [rows[:limit] for rows in results]

    calls = (
        [normal(steps, batch, INPUTS), state(batch), state(batch, 1), ints(limit, np.int64)]
        for steps, batch, limit in ((5, 2, 5), (4, 3, 2))
    )
    module = check_graph(build, *calls)
    assert recurrent_calls(module) == 1
    assert (
        sum(p.numel() for p in module.parameters())
        == BLOCK["w"].size + (7 if "use_peephole" in options else 4) * HIDDEN
    )


def test_block_lstm_needs_no_loop_for_its_last_state():
    def build():
        x = floats(None, 2, INPUTS)
        limit = tf.cast(tf.shape(x)[0], tf.int64)
        results = raw.BlockLSTM(
            seq_len_max=limit, x=x, cs_prev=tf.zeros([2, HIDDEN]), h_prev=tf.zeros([2, HIDDEN]), **BLOCK
        )
        return results.h, results.cs[-1]

    module = check_graph(build, [normal(6, 2, INPUTS)], fuse=False)
    assert (recurrent_calls(module), scans(module)) == (1, 0)


def test_gru_block_cell():
    def build():
        weights = {"w_ru": normal(7, 8), "w_c": normal(7, 4), "b_ru": normal(8), "b_c": normal(4)}
        return raw.GRUBlockCell(x=floats(None, INPUTS), h_prev=floats(None, HIDDEN, name="h"), **weights)

    assert recurrent_calls(check_graph(build, [normal(2, INPUTS), state(2)])) == 1


@pytest.mark.parametrize("masked", [False, True], ids=["CudnnRNN", "CudnnRNNV3"])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_cudnn_matches_the_cpu_function_that_keras_swaps_it_for(kind, backwards, masked):
    """The op has no CPU kernel. Keras holds these two functions to be the same."""
    layers = pytest.importorskip(f"tf_keras.src.layers.rnn.{kind}")
    gates = 4 if kind == "lstm" else 3
    weights = normal(INPUTS, gates * HIDDEN), normal(HIDDEN, gates * HIDDEN)
    weights += (normal(4 * HIDDEN) if kind == "lstm" else normal(2, 3 * HIDDEN),)

    def run(function, x, h, lengths, **options):
        states = (h, h * 2) if kind == "lstm" else (h,)
        mask = tf.sequence_mask(lengths, tf.shape(x)[1]) if masked else None
        arguments = {"time_major": False, "go_backwards": backwards, "sequence_lengths": None}
        return function(
            x, *states, *map(tf.constant, weights), mask=mask, return_sequences=True, **arguments, **options
        )[1:-1]

    inputs = [normal(3, 5, INPUTS), state(3) / 3, ints([5, 2, 4])]
    function = traced(
        lambda *xs: run(getattr(layers, f"gpu_{kind}"), *xs), *inputs, dynamic=lambda i, axis: axis == 0
    )
    module = bridge.to_torch(function)
    standard = getattr(layers, f"standard_{kind}")
    check_calls(module, lambda *xs: run(standard, *map(tf.constant, xs), zero_output_for_mask=True), inputs)
    assert recurrent_calls(module) == 1


def torch_layers(mode, layers, bidirectional):
    """torch's module, and its weights in the vector that cuDNN takes."""
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(mode) or partial(
        torch.nn.RNN, nonlinearity=mode[4:]
    )
    module = kind(INPUTS, HIDDEN, layers, bidirectional=bidirectional).requires_grad_(False)
    parts = sorted(module.named_parameters(), key=lambda item: item[0].startswith("bias"))
    return module, torch.cat([part.flatten() for _, part in parts]).numpy()


@pytest.mark.parametrize(
    ("function", "mode", "layers", "sides"),
    [
        (raw.CudnnRNN, "lstm", 3, 1),
        (raw.CudnnRNNV2, "gru", 2, 2),
        (raw.CudnnRNNV3, "lstm", 2, 2),
        (raw.CudnnRNNV3, "gru", 1, 2),
        (raw.CudnnRNNV3, "rnn_tanh", 2, 2),
        (raw.CudnnRNN, "rnn_relu", 2, 1),
    ],
)
def test_cudnn_with_several_layers_and_directions_matches_torchs_layers(function, mode, layers, sides):
    reference, params = torch_layers(mode, layers, sides == 2)
    has_lengths, count = function is raw.CudnnRNNV3, 3 if mode == "lstm" else 2
    options = {"rnn_mode": mode, "direction": "bidirectional" if sides == 2 else "unidirectional"}

    def source(x, h, lengths):
        given = {"sequence_lengths": lengths} if has_lengths else {}
        return function(input=x, input_h=h, input_c=h * 2, params=params, **options, **given)[:count]

    def expected(x, h, lengths):
        x, h = torch.tensor(x), torch.tensor(h)
        packed = pack_padded_sequence(x, lengths if has_lengths else [5] * 3, enforce_sorted=False)
        y, last = reference(packed, (h, h * 2) if mode == "lstm" else h)
        return pad_packed_sequence(y)[0], last

    inputs = [normal(5, 3, INPUTS), normal(layers * sides, 3, HIDDEN), ints([2, 5, 4])]
    module = bridge.to_torch(traced(source, *inputs, dynamic=lambda i, axis: axis in ((0, 1), (1,), (0,))[i]))
    check_calls(module, expected, inputs)
    assert recurrent_calls(module) == layers * (mode in ("lstm", "gru"))
    weights = list(module.parameters())
    assert len(weights) == layers * sides * (4 if mode == "gru" else 3)
    assert all(gradient.any() for gradient in torch_gradients(module, inputs, weights))


def test_cudnn_takes_canonical_weights_and_batch_major_input():
    reference, _ = torch_layers("gru", 2, True)
    parts = {
        key: [
            gate.numpy()
            for name, p in reference.named_parameters()
            if name[0] == key[0]
            for gate in p.chunk(3)
        ]
        for key in ("weights", "biases")
    }
    options = {"rnn_mode": "gru", "direction": "bidirectional"}

    def source(x):
        params = raw.CudnnRNNCanonicalToParams(
            num_layers=2, num_units=HIDDEN, input_size=INPUTS, **parts, **options
        )
        h = tf.zeros([3, 4, HIDDEN])
        return raw.CudnnRNNV3(
            input=x,
            input_h=h,
            input_c=h,
            params=params,
            sequence_lengths=[5] * 3,
            time_major=False,
            **options,
        )

    x = normal(3, 5, INPUTS)
    module = bridge.to_torch(traced(lambda x: source(x).output, x))
    check_calls(module, lambda x: reference(torch.tensor(x).transpose(0, 1))[0].transpose(0, 1), [x])
    with pytest.raises(bridge.BridgeError, match=r"CudnnRNNV3.*lay out the states"):
        bridge.to_torch(traced(lambda x: source(x).output_h, x))


@pytest.mark.parametrize("is_training", [False, True])
def test_cudnn_drops_between_layers_if_it_trains(is_training):
    identity = np.float32([1, 0, 1, 0, 0, 0, 0, 0])  # two layers of one unit
    x, h = np.ones((1, 4000, 1), np.float32), np.zeros((2, 4000, 1), np.float32)
    layers = partial(raw.CudnnRNN, input_h=h, input_c=h, params=identity, rnn_mode="rnn_relu", dropout=0.75)
    module = bridge.to_torch(traced(lambda x: layers(input=x, is_training=is_training).output, x))
    (y,) = outputs_of(module, x)
    assert set(y.flat) == ({0, 4} if is_training else {1}) and y.mean() == pytest.approx(1, abs=0.1)
