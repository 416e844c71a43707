"""Live Keras models of both generations."""

import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, outputs_of
from tests.tf.models import arrays, check_calls, ints, normal, randomised, tf

keras3, keras2 = pytest.importorskip("keras"), pytest.importorskip("tf_keras")
both_generations = pytest.mark.parametrize("keras", [keras2, keras3], ids=["Keras 2", "Keras 3"])

TOKENS = [ints([[3, 0, 5, 1, 0], [0, 2, 2, 8, 4]])], [ints([[1, 7, 0]])]
SEQUENCES = [normal(2, 12, 3)], [normal(1, 9, 3)]
IMAGES = [normal(2, 12, 10, 3)], [normal(1, 9, 14, 3)]


def vision(layers):
    return [
        layers.Rescaling(0.5, 0.1),
        layers.ZeroPadding2D(((1, 0), (0, 2))),
        layers.Conv2D(4, 3, strides=2, padding="same", activation="relu"),
        layers.BatchNormalization(),
        layers.SeparableConv2D(4, 2, dilation_rate=2, padding="same", activation="swish"),
        layers.DepthwiseConv2D(2, depth_multiplier=2, activation="hard_sigmoid"),
        layers.Conv2DTranspose(4, 3, strides=2, padding="same"),
        layers.UpSampling2D(interpolation="bilinear"),
        layers.MaxPooling2D(3, 2, "same"),
        layers.UpSampling2D(),
        layers.GroupNormalization(2),
        layers.Cropping2D(1),
        layers.GlobalAveragePooling2D(),
    ]


def audio(layers):
    return [
        layers.Conv1D(4, 3, dilation_rate=2, padding="causal"),
        layers.BatchNormalization(),
        layers.PReLU(shared_axes=[1]),
        layers.Conv1DTranspose(3, 4, strides=2),
        layers.AveragePooling1D(2),
        layers.LayerNormalization(),
        layers.TimeDistributed(layers.Dense(3, "gelu")),
        layers.SpatialDropout1D(0.5),
        layers.SimpleRNN(3, return_sequences=True),
        layers.GlobalMaxPooling1D(),
    ]


def text(layers):
    return [
        layers.Embedding(9, 4, mask_zero=True),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True, dropout=0.2, recurrent_dropout=0.2)),
        layers.GRU(3, go_backwards=True),
        layers.Dense(2, "softmax"),
    ]


def inference(model):
    return lambda *xs: model(list(xs) if len(xs) > 1 else xs[0], training=False)


@both_generations
@pytest.mark.parametrize(("layers", "calls"), [(vision, IMAGES), (audio, SEQUENCES), (text, TOKENS)])
@pytest.mark.sampled
def test_sequential(keras, layers, calls):
    x = calls[0][0]
    shape = [None, None] if layers is text else [*[None] * (x.ndim - 1), 3]
    if layers is vision:  # GroupNormalization needs static sizes in Keras 2
        shape, calls = x.shape, calls[:1]
    model = randomised(keras.Sequential([keras.Input(shape[1:], dtype=x.dtype.name), *layers(keras.layers)]))
    module = check_calls(bridge.to_torch(model), inference(model), *calls, atol=1e-4)
    assert module.current_signature().outputs == (model.layers[-1].name,)
    assert len(bridge.to_torch(model, state="explicit").current_signature().inputs) == 1


@both_generations
def test_attention_with_named_inputs_and_outputs(keras):
    query, memory = keras.Input([None, 4], name="query"), keras.Input([None, 3], name="memory")
    mixed = keras.layers.MultiHeadAttention(2, 3, name="mixed")(query, memory, use_causal_mask=True)
    pooled = keras.layers.Attention(use_scale=True, name="pooled")([mixed, query + 1])
    model = randomised(keras.Model([query, memory], [pooled, mixed]))
    calls = [normal(2, 5, 4), normal(2, 3, 3)], [normal(1, 2, 4), normal(1, 6, 3)]
    module = check_calls(bridge.to_torch(model), inference(model), *calls)
    signature = module.current_signature()
    assert ([port.name for port in signature.inputs], signature.outputs) == (
        ["query", "memory"],
        ("pooled", "mixed"),
    )


@both_generations
def test_dictionaries_go_by_sorted_key(keras):
    b, a = keras.Input([3], name="b"), keras.Input([3], name="a")
    model = keras.Model({"b": b, "a": a}, {"z": keras.layers.Subtract()([a, b]), "y": keras.layers.ReLU()(a)})
    module = bridge.to_torch(model)
    check_calls(module, lambda a, b: (np.maximum(a, 0), a - b), [normal(2, 3), normal(2, 3, seed=1)])
    assert module.current_signature().outputs == ("y", "z")


def stack(keras):
    layers = keras.layers
    named = [
        layers.Dense(4, name="early"),
        layers.BatchNormalization(name="norm"),
        layers.Dense(1, name="late"),
    ]
    return randomised(keras.Sequential([keras.Input([3], name="x"), *named], name="net"))


@both_generations
@pytest.mark.parametrize("saved", [False, True], ids=["live", "SavedModel"])
def test_weights_keep_their_names_and_roles(keras, saved, tmp_path):
    model = stack(keras)
    model.get_layer("early").trainable = False
    if saved:
        model.export(tmp_path, verbose=False) if keras is keras3 else model.save(tmp_path)
    module = check_calls(bridge.to_torch(tmp_path if saved else model), inference(model), [normal(2, 3)])
    trains = {name.removeprefix("net_"): p.requires_grad for name, p in module.named_parameters()}
    stored = {name.removeprefix("net_") for name in module.state_dict()} - trains.keys()
    assert trains == {"early_kernel": False, "early_bias": False} | dict.fromkeys(
        ("norm_gamma", "norm_beta", "late_kernel", "late_bias"), True
    )
    assert stored == {"norm_moving_mean", "norm_moving_variance"}


@both_generations
def test_cut_at_layers(keras):
    model = stack(keras)
    module = bridge.to_torch(model, inputs=["early"], outputs=["norm"])
    check_calls(module, inference(model.get_layer("norm")), [normal(2, 4)])
    check_calls(
        bridge.to_torch(model, outputs=["early"]), inference(model.get_layer("early")), [normal(2, 3)]
    )


@both_generations
def test_shapes_free_a_length(keras):
    model = randomised(keras.Sequential([keras.Input([12, 3], name="x"), keras.layers.GRU(2)]))
    module = bridge.to_torch(model, shapes={"x": (None, None, 3)})
    check_calls(module, inference(model.layers[0]), *SEQUENCES)


@both_generations
def test_stateful_layers_carry_h_then_c(keras):
    model = randomised(
        keras.Sequential([keras.Input([None, 3], batch_size=2), keras.layers.LSTM(4, stateful=True)])
    )
    model(normal(2, 2, 3))  # the module starts from the state that the model has now
    kept, explicit, state = bridge.to_torch(model), bridge.to_torch(model, state="explicit"), ()
    for steps in (3, 1, 4):
        x = normal(2, steps, 3)
        expected = arrays(model(x))
        assert_same(outputs_of(kept, x), expected)
        y, *state = outputs_of(explicit, x, *state)
        assert_same([y, *state], [*expected, *(s.numpy() for s in model.layers[0].states)])


@both_generations
def test_a_subclassed_model_needs_shapes(keras):
    class Gated(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            y = self.dense(x)
            return tf.cond(tf.reduce_sum(x) > 0, lambda: -y, lambda: y)

    model, x = Gated(), normal(2, 3)
    model(x)
    with pytest.raises(bridge.BridgeError, match="shapes="):
        bridge.to_torch(model)
    check_calls(bridge.to_torch(model, shapes={"x": (None, 3)}), inference(model), [x], [-x[:1]], [-x])


@pytest.mark.parametrize("steps", [12, None])
@pytest.mark.parametrize(
    "inner",
    [
        lambda: keras3.layers.Dense(2),
        lambda: keras3.layers.Lambda(lambda x: x - tf.reduce_mean(x, 0)),
        lambda: keras3.layers.Softmax(0),
    ],
    ids=["by row", "custom", "across rows"],
)
def test_time_distributed_is_traced_once_and_matches_eager_keras(inner, steps):
    original = keras3.layers.TimeDistributed.call
    model = keras3.Sequential([keras3.Input([steps, 3]), keras3.layers.TimeDistributed(inner())])
    module = check_calls(bridge.to_torch(model), inference(model), SEQUENCES[0])
    assert len(module.graph.nodes) < 20
    assert keras3.layers.TimeDistributed.call is original
