"""The recurrent layers of Keras 2 and Keras 3, held against Keras itself."""

import numpy as np
import pytest
import torch

import bridge
from tests.helpers import assert_same, outputs_of
from tests.onnx_models import normal
from tests.recognition.checks import GRU, LSTM, SIZES, calls_of, check
from tests.recognition.keras_models import built

tf = pytest.importorskip("tensorflow")

INPUTS, CELLS = 3, 5
FULL = {"return_sequences": True, "return_state": True}


@pytest.fixture(params=["tf_keras", "keras"])
def keras(request):
    return pytest.importorskip(request.param)


def runner(model):
    def run(*inputs):
        tensors = [tf.constant(x) for x in inputs]
        return [np.asarray(y) for y in tf.nest.flatten(model(tensors if tensors[1:] else tensors[0]))]

    return run


def padded(batch, steps):
    """Whole steps of zeros, first, last and in mid-sequence, and a row of nothing else."""
    x = normal(batch, steps, INPUTS)
    x[0, 1] = x[1:2, 0] = x[2:3, -2:] = x[3:4] = 0
    return x


def check_layer(keras, make, masked=False, unroll=False, **counts):
    """`make(unroll=...)` gives a layer. An unrolled one takes a model for each length."""
    for sizes in [[size] for size in SIZES] if unroll else [SIZES]:
        x = keras.Input((sizes[0][1] if unroll else None, INPUTS))
        model = built(keras, x, make(unroll=unroll)(keras.layers.Masking()(x) if masked else x))
        module = check(model, runner(model), [[padded(*size)] for size in sizes], **counts)
    return module


@pytest.mark.parametrize(
    "options",
    [
        {},
        {**FULL, "implementation": 1},
        {**FULL, "go_backwards": True, "use_bias": False},
        {**FULL, "recurrent_activation": "hard_sigmoid", "activation": "relu"},
    ],
    ids=str,
)
@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.sampled
def test_lstm(keras, options, unroll):
    check_layer(keras, lambda **more: keras.layers.LSTM(CELLS, **options, **more), unroll=unroll, lstm=1)


@pytest.mark.parametrize("reset_after", [True, False])
@pytest.mark.parametrize(("implementation", "unroll"), [(1, False), (2, False), (2, True)])
@pytest.mark.sampled
def test_gru(keras, reset_after, implementation, unroll):
    options = {**FULL, "reset_after": reset_after, "implementation": implementation}
    module = check_layer(
        keras, lambda **more: keras.layers.GRU(CELLS, **options, **more), unroll=unroll, gru=1
    )
    assert calls_of(module, GRU)[0].kwargs.get("reset_after", True) == reset_after


@pytest.mark.parametrize(
    "options",
    [
        {},
        FULL,
        {**FULL, "go_backwards": True},
        {**FULL, "zero_output_for_mask": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.sampled
def test_masks_anywhere_in_a_sequence(keras, options, unroll):
    check_layer(keras, lambda **more: keras.layers.LSTM(CELLS, **options, **more), True, unroll, lstm=1)


@pytest.mark.parametrize(
    ("name", "masked", "unroll"), [("LSTM", False, False), ("GRU", True, False), ("LSTM", True, True)]
)
@pytest.mark.sampled
def test_both_directions_are_one_call(keras, name, masked, unroll):
    def make(**more):
        return keras.layers.Bidirectional(getattr(keras.layers, name)(CELLS, **FULL, **more))

    module = check_layer(keras, make, masked, unroll, **{name.lower(): 1})
    assert unroll or "flip" not in module.code


@pytest.mark.parametrize(("masked", "unroll"), [(False, False), (True, False), (True, True)])
@pytest.mark.sampled
def test_cells_stacked_in_one_layer(keras, masked, unroll):
    def make(**more):
        cells = [keras.layers.LSTMCell(CELLS), keras.layers.GRUCell(4), keras.layers.LSTMCell(2)]
        return keras.layers.RNN(cells, return_sequences=True, **more)

    check_layer(keras, make, masked, unroll, lstm=2, gru=1)


def test_embedding_with_a_zero_in_mid_sequence(keras):
    tokens = keras.Input((None,), dtype="int32")
    y = keras.layers.LSTM(CELLS, return_sequences=True)(
        keras.layers.Embedding(9, INPUTS, mask_zero=True)(tokens)
    )
    model = built(keras, tokens, [y, keras.layers.LSTM(2)(y)])
    calls = [[np.int32([[4, 0, 2]])], [np.int32([[0, 3, 0, 8, 1], [5, 6, 0, 0, 0], [0, 0, 0, 0, 0]])]]
    check(model, runner(model), calls, lstm=2)


def test_supplied_state_under_a_mask(keras):
    x, h, c = keras.Input((None, INPUTS)), keras.Input((CELLS,)), keras.Input((CELLS,))
    outputs = keras.layers.LSTM(CELLS, **FULL)(keras.layers.Masking()(x), initial_state=[h, c])
    model = built(keras, [x, h, c], outputs)
    calls = [[padded(b, steps), normal(b, CELLS), normal(b, CELLS, seed=1)] for b, steps in SIZES]
    check(model, runner(model), calls, lstm=1)


def test_one_step_per_call(keras):
    x, h, c = keras.Input((INPUTS,)), keras.Input((CELLS,)), keras.Input((CELLS,))
    model = built(keras, [x, h, c], keras.layers.LSTMCell(CELLS)(x, [h, c])[1])
    calls = [[normal(batch, INPUTS), normal(batch, CELLS), normal(batch, CELLS, seed=1)] for batch in (1, 4)]
    check(model, runner(model), calls, lstm=1)


@pytest.mark.parametrize("batch", [1, 4])
def test_a_stateful_layer_called_three_times(keras, batch):
    x = keras.Input((None, INPUTS), batch_size=batch)
    model = built(keras, x, keras.layers.LSTM(CELLS, stateful=True, return_sequences=True)(x))
    check(model, runner(model), [[normal(batch, steps, INPUTS)] for steps in (3, 7, 3)], lstm=1)


def test_dropout_leaves_a_layer_stateless(keras):
    x = keras.Input((None, INPUTS))
    model = built(keras, x, keras.layers.LSTM(CELLS, dropout=0.3, recurrent_dropout=0.3)(x))
    check(model, runner(model), [[padded(*size)] for size in SIZES * 2], lstm=1)
    assert bridge.inspect(model).state == ()


def test_a_layer_inside_an_outer_loop(keras):
    x = keras.Input((None, INPUTS))
    model = built(keras, x, keras.layers.LSTM(INPUTS, return_sequences=True)(x))

    @tf.function(input_signature=[tf.TensorSpec([None, None, INPUTS])])
    def refined(x):
        return tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + model(y)), (0, x))[1]

    check(refined, lambda x: [refined(x).numpy()], [[padded(*size)] for size in SIZES], lstm=1, loops=1)


@pytest.mark.parametrize("steps", [3, 7])
def test_a_graph_frozen_at_batch_1_is_freed(keras, steps):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    x = keras.Input((steps, INPUTS), batch_size=1)
    y = keras.layers.LSTM(CELLS, return_sequences=True)(keras.layers.Masking()(x))
    model = built(keras, x, keras.layers.Flatten()(keras.layers.LayerNormalization()(y)))
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec(x.shape, name="x"))
    frozen = convert_variables_to_constants_v2(function).graph.as_graph_def()

    def row_by_row(x):
        return [np.concatenate([function(tf.constant(row[None])) for row in x])]

    calls = [[padded(batch, steps)] for batch in (1, 4)]
    check(frozen, row_by_row, calls, lstm=1, shapes={"x": (None, steps, INPUTS)})


def test_weights_are_named_and_train_as_the_source_does(keras):
    x = keras.Input((None, INPUTS))
    frozen = keras.layers.GRU(4, return_sequences=True, name="encoder", trainable=False)
    model = built(keras, x, keras.layers.LSTM(CELLS, name="decoder")(frozen(x)))
    module, inputs = bridge.to_torch(model), normal(2, 4, INPUTS)
    for name, parameter in module.named_parameters():
        assert parameter.requires_grad == ("decoder" in name) != ("encoder" in name)
    assert sum(p.numel() for p in module.parameters()) == model.count_params()

    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(tf.constant(inputs)) ** 2)
    expected = [np.asarray(grad).T for grad in tape.gradient(loss, model.trainable_weights)]
    module(torch.from_numpy(inputs)).square().sum().backward()
    grads = {name: p.grad.numpy() for name, p in module.named_parameters() if p.requires_grad}
    ordered = [
        grads[name] for end in ("weight_ih", "weight_hh", "bias") for name in grads if name.endswith(end)
    ]
    assert_same(ordered, expected, atol=1e-4, rtol=0)
    assert_same(outputs_of(module, inputs), runner(model)(inputs), atol=1e-4, rtol=0)
    assert len(calls_of(module, LSTM)) == 1
