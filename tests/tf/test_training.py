"""`module.train()` against Keras's `training=True`."""

import io

import numpy as np
import pytest
import torch

import bridge
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.tf.models import arrays, ints, normal, randomised, tf

keras3, keras2 = pytest.importorskip("keras"), pytest.importorskip("tf_keras")
both_generations = pytest.mark.parametrize("keras", [keras2, keras3], ids=["Keras 2", "Keras 3"])
every_source = pytest.mark.parametrize("source", ["Keras 2", "Keras 3", "SavedModel"])
TOKENS = ints([[3, 0, 5, 1, 0], [0, 2, 2, 8, 4], [7, 0, 0, 0, 0]])


def sequential(keras, x, *layers):
    return randomised(keras.Sequential([keras.Input(x.shape[1:], dtype=x.dtype.name), *layers]))


def imported(source, model, folder, **options):
    if source == "SavedModel":
        model.save(folder, save_format="tf")
    return bridge.to_torch(folder if source == "SavedModel" else model, **options)


def converted(source, x, layers, folder):
    keras = keras3 if source == "Keras 3" else keras2
    keras.utils.set_random_seed(0)
    model = sequential(keras, x, *layers(keras.layers))
    return model, imported(source, model, folder)


def assert_same_outcomes(model, module, x):
    """The model is so small that its rows take few values, and these many rows show each of them."""
    x = np.repeat(x, 6000, axis=0)
    assert_same(outputs_of(module, x[:2]), arrays(model(x[:2], training=False)))
    ours, theirs = outputs_of(module.train(), x)[0], np.asarray(model(x, training=True))
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=0.1 * theirs.std(0).max())
    ours, theirs = (np.unique(y.reshape(len(x), -1), axis=0) for y in (ours, theirs))
    distances = np.abs(ours[:, None] - theirs).max(-1)
    assert len(theirs) > 1
    assert max(distances.min(0).max(), distances.min(1).max()) < 1e-5


DROPOUTS = {
    "dropout": lambda layers: [layers.Dense(2), layers.Dropout(0.4), layers.Dense(1)],
    "spatial": lambda layers: [layers.Conv1D(2, 1), layers.SpatialDropout1D(0.4), layers.Conv1D(1, 1)],
    "noise shape": lambda layers: [layers.Dense(2), layers.Dropout(0.4, noise_shape=(None, 3, 1))],
    "between LSTMs": lambda layers: [
        layers.LSTM(1, return_sequences=True),
        layers.Dropout(0.4),
        layers.LSTM(1),
    ],
    "in each step": lambda layers: [layers.TimeDistributed(layers.Dropout(0.4))],
    "LSTM input": lambda layers: [layers.LSTM(1, dropout=0.4, return_sequences=True)],
    "LSTM input in the cell": lambda layers: [layers.LSTM(1, "softsign", dropout=0.4)],
    "LSTM input by gate": lambda layers: [layers.RNN(layers.LSTMCell(1, dropout=0.4, implementation=1))],
    "LSTM state": lambda layers: [layers.LSTM(1, recurrent_dropout=0.4)],
    "LSTM both": lambda layers: [layers.LSTM(1, dropout=0.5, recurrent_dropout=0.5)],
    "LSTM backwards": lambda layers: [layers.LSTM(1, recurrent_dropout=0.4, go_backwards=True)],
    "LSTM unrolled": lambda layers: [layers.LSTM(1, recurrent_dropout=0.4, unroll=True)],
    "bidirectional input": lambda layers: [layers.Bidirectional(layers.LSTM(1, dropout=0.4))],
    "bidirectional state": lambda layers: [layers.Bidirectional(layers.LSTM(1, recurrent_dropout=0.5))],
    "after an LSTM's own": lambda layers: [layers.LSTM(1, recurrent_dropout=0.5), layers.Dropout(0.4)],
    "stacked cells": lambda layers: [
        layers.RNN([layers.GRUCell(1, dropout=0.4), layers.LSTMCell(1), layers.LSTMCell(1, dropout=0.5)])
    ],
    "GRU input": lambda layers: [layers.GRU(1, dropout=0.4)],
    "GRU both": lambda layers: [layers.GRU(1, dropout=0.5, recurrent_dropout=0.5)],
    "GRU early reset": lambda layers: [layers.GRU(1, recurrent_dropout=0.4, reset_after=False)],
}
SAVED = ("dropout", "spatial", "LSTM input", "bidirectional state", "stacked cells")  # saving is slow


@pytest.mark.parametrize(
    ("source", "name"),
    [*((f"Keras {n}", name) for n in (2, 3) for name in DROPOUTS), *(("SavedModel", name) for name in SAVED)],
)
@pytest.mark.sampled
def test_dropout_has_the_outcomes_of_keras(source, name, tmp_path):
    x = normal(1, 3, 1) + 1
    assert_same_outcomes(*converted(source, x, DROPOUTS[name], tmp_path), x)


@every_source
@pytest.mark.parametrize("kind", ["MultiHeadAttention", "Attention"])
def test_attention_drops_its_weights(source, kind, tmp_path):
    keras = keras3 if source == "Keras 3" else keras2
    x = keras.Input([2, 1])
    sizes = [1, 2] if kind == "MultiHeadAttention" else []
    layer = getattr(keras.layers, kind)(*sizes, dropout=0.4)
    model = randomised(keras.Model(x, layer(x, x) if sizes else layer([x, x])))
    assert_same_outcomes(model, imported(source, model, tmp_path), normal(1, 2, 1))


@every_source
def test_a_layer_called_twice_drops_twice(source, tmp_path):
    keras = keras3 if source == "Keras 3" else keras2
    x, layer = keras.Input([2, 1]), keras.layers.GRU(1, "softsign", dropout=0.4, return_sequences=True)
    model = randomised(keras.Model(x, layer(layer(x))))
    assert_same_outcomes(model, imported(source, model, tmp_path), normal(1, 2, 1))


@both_generations
def test_nested_models_may_repeat_a_name(keras):
    x = y = keras.Input([2, 1])
    for rate in (0, 0.4):
        layer = keras.layers.LSTM(1, "softsign", dropout=rate, return_sequences=True, name="same")
        y = keras.Model(inner := keras.Input([2, 1]), layer(inner))(y)
    model = randomised(keras.Model(x, y))
    assert_same_outcomes(model, bridge.to_torch(model), normal(1, 2, 1))


@every_source
def test_a_cut_trains_whatever_lies_outside_it(source, tmp_path):
    keras = keras3 if source == "Keras 3" else keras2
    model = sequential(
        keras,
        normal(1, 3, 2),
        keras.layers.SimpleRNN(2, dropout=0.5, return_sequences=True),
        keras.layers.GRU(2, "softsign", dropout=0.5),
        keras.layers.Dense(3, name="before"),
        norm := keras.layers.BatchNormalization(momentum=0.5),
    )
    module = imported(
        source, model, tmp_path, inputs=["before/BiasAdd" if source == "SavedModel" else "before"]
    )
    assert module.current_signature().inputs[0].dims[1] == 3
    assert_trains_alike(norm, module, normal(5, 3))


@both_generations
def test_a_cut_at_a_layers_last_op_keeps_its_training(keras):
    norm = keras.layers.BatchNormalization(momentum=0.5, name="norm")
    model = sequential(keras, x := normal(5, 3), norm, keras.layers.Dense(2))
    assert_trains_alike(norm, bridge.to_torch(model, outputs=["batchnorm/add_1"]), x)


def assert_trains_alike(model, module, x):
    """Two steps, and then inference with the statistics that they left."""
    for training in (False, True, True, False):
        assert_same(outputs_of(module.train(training), x), arrays(model(x, training=training)), 1e-4)


BATCH_NORMS = {
    "rows": (normal(5, 3), lambda layers: [layers.BatchNormalization(momentum=0.5, scale=False)]),
    "steps": (normal(3, 4, 2), lambda layers: [layers.Conv1D(3, 2), layers.BatchNormalization(momentum=0.6)]),
    "images": (
        normal(2, 3, 2, 2),
        lambda layers: [layers.Conv2D(3, 2), layers.BatchNormalization(momentum=0.6)],
    ),
    "axis 1": (normal(3, 4, 2), lambda layers: [layers.BatchNormalization(1, momentum=0.6, center=False)]),
    "frozen": (normal(5, 3), lambda layers: [layers.BatchNormalization(trainable=False), layers.Dense(2)]),
}


@every_source
@pytest.mark.parametrize("name", BATCH_NORMS)
@pytest.mark.sampled
def test_batch_norm_follows_keras(source, name, tmp_path):
    x, layers = BATCH_NORMS[name]
    assert_trains_alike(*converted(source, x, layers, tmp_path), x)


def masked(layers):
    return [layers.Embedding(9, 3, mask_zero=True), layers.BatchNormalization(momentum=0.5), layers.LSTM(2)]


@pytest.mark.parametrize("source", ["Keras 2", "Keras 3"])
def test_masked_steps_stay_out_of_the_statistics(source):
    model, module = converted(source, TOKENS, masked, None)
    assert count_calls(module, torch.ops.bridge.lstm.default) == 1
    assert_trains_alike(model, module, TOKENS)


@both_generations
def test_a_shared_batch_norm_moves_once_for_each_call(keras):
    x, norm = keras.Input([3]), keras.layers.BatchNormalization(momentum=0.5)
    model = randomised(keras.Model(x, norm(keras.layers.Dense(3)(norm(x)))))
    assert_trains_alike(model, bridge.to_torch(model), normal(5, 3))


@both_generations
def test_a_backbone_called_for_inference_stays_so(keras):
    backbone = sequential(keras, normal(1, 3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))

    class Tuned(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.backbone, self.head = backbone, keras.layers.BatchNormalization(momentum=0.5)

        def call(self, x, training=None):
            return self.head(self.backbone(x, training=False), training=training)

    model = sequential(keras, normal(1, 3), Tuned())
    assert_trains_alike(model, bridge.to_torch(model), normal(5, 3))


@pytest.mark.parametrize("is_custom", [False, True])
def test_a_saved_backbone_called_for_inference_stays_so(is_custom, tmp_path):
    layers = keras2.layers
    backbone = sequential(keras2, normal(1, 3), layers.BatchNormalization(), layers.Dropout(0.5))

    class Fixed(layers.Layer):
        def __init__(self):
            super().__init__()
            self.backbone = backbone

        def call(self, x):
            return self.backbone(x, training=False)

    x = keras2.Input([3])
    y = Fixed()(x) if is_custom else backbone(x, training=False)
    model = keras2.Model(x, layers.BatchNormalization(momentum=0.5)(y[:, 1:] * 2))
    assert_trains_alike(model, imported("SavedModel", model, tmp_path), normal(5, 3))


def test_a_custom_layer_saved_without_traces_refuses_to_train(tmp_path):
    class Halving(keras2.layers.Layer):
        def call(self, x, training=None):
            return x / 2 if training else x + 1

    model = sequential(keras2, x := normal(2, 3), Halving(name="odd"))
    serve = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 3])])
    model.save(tmp_path, save_format="tf", save_traces=False, signatures=serve)
    with pytest.raises(bridge.BridgeError, match="training mode: layer 'odd'"):
        bridge.to_torch(tmp_path).train()(x)


UNKNOWN = {
    "noise": lambda layers: [layers.Dense(2), layers.GaussianNoise(0.5, name="odd")],
    "simple cell": lambda layers: [layers.SimpleRNN(2, recurrent_dropout=0.5, name="odd")],
}


@every_source
@pytest.mark.parametrize("name", UNKNOWN)
def test_what_is_not_reproduced_refuses_to_train(source, name, tmp_path):
    model, module = converted(source, x := normal(2, 3, 2), UNKNOWN[name], tmp_path)
    assert_same(outputs_of(module, x), arrays(model(x)))
    assert_same(run_onnx(exported_onnx(module), x), arrays(model(x)))
    with pytest.raises(bridge.BridgeError, match="training mode: layer 'odd'"):
        module.train()(x)


def test_an_unfused_cell_does_not_train_without_its_dropout():
    model = sequential(keras3, x := normal(2, 3, 2), keras3.layers.LSTM(2, recurrent_dropout=0.5, name="odd"))
    with pytest.raises(bridge.BridgeError, match="'odd' has dropout inside a cell"):
        bridge.to_torch(model, fuse=False).train()(x)


def test_a_saved_model_that_hides_its_training_refuses(tmp_path):
    module = converted("SavedModel", TOKENS, masked, tmp_path)[1]
    with pytest.raises(bridge.BridgeError, match="may take a mask"):
        module.train()(TOKENS)
    with pytest.raises(bridge.BridgeError, match="convert the SavedModel's folder"):
        bridge.to_torch(tf.saved_model.load(str(tmp_path))).train()(TOKENS)


def test_a_model_with_dropout_is_saved_compiled_and_exported(tmp_path):
    def layers(layers):
        cell = layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3)
        return [*masked(layers)[:2], layers.Dropout(0.3), layers.Bidirectional(cell)]

    model, module = converted("Keras 3", TOKENS, layers, None)
    model.save(tmp_path / "model.keras")
    expected, tokens = arrays(model(TOKENS)), torch.from_numpy(TOKENS)
    assert_same(run_onnx(exported_onnx(module.train()), TOKENS), expected)
    assert_same(outputs_of(bridge.to_torch(bridge.to_tflite(module)), TOKENS), expected)
    torch.save(bridge.to_torch(tmp_path / "model.keras"), stored := io.BytesIO())
    loaded = torch.load(io.BytesIO(stored.getvalue()), weights_only=False)
    compiled = torch.compile(loaded, fullgraph=True, backend="aot_eager")
    assert_same(outputs_of(compiled, tokens), expected)
    loaded.train()
    assert not torch.equal(compiled(tokens), compiled(tokens))
    compiled(tokens).sum().backward()
    assert all(weight.grad.any() for weight in loaded.parameters())
