"""Keras files: each kind, as older releases wrote them, and those that must be refused."""

import json
import zipfile

import numpy as np
import pytest

import bridge
from tests.tf.models import check_calls, ints, normal, randomised, tf
from tests.tf.test_keras import both_generations, inference, keras2, keras3

h5py = pytest.importorskip("h5py")
both_formats = pytest.mark.parametrize("suffix", ["keras", "h5"])

X = normal(2, 5, 3)
MASKED = X * np.array([[1, 0, 1, 1, 0], [0, 1, 1, 0, 1]], np.float32)[..., None]


def chain(keras, *layers):
    return randomised(keras.Sequential([keras.Input([None, 3]), *layers]))


def saved(model, folder, suffix, change=lambda layers: None, **metadata):
    """`change` edits the list of layer configs in the file, and `metadata` says who wrote it."""
    model.save(path := folder / f"model.{suffix}")
    if suffix == "h5":
        with h5py.File(path, "r+") as file:
            config = json.loads(file.attrs["model_config"])
            change(config["config"]["layers"])
            file.attrs.update(model_config=json.dumps(config), **metadata)
        return path
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(parts["config.json"])
    change(config["config"]["layers"])
    parts["config.json"] = json.dumps(config)
    parts["metadata.json"] = json.dumps(json.loads(parts["metadata.json"]) | metadata)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return path


@both_generations
@both_formats
def test_a_file_keeps_its_generations_hard_sigmoid(keras, suffix, tmp_path):
    model = chain(
        keras, keras.layers.LSTM(2, recurrent_activation="hard_sigmoid"), keras.layers.Dense(2, "swish")
    )
    path = saved(model, tmp_path, suffix).rename(tmp_path / "no extension")
    before = path.read_bytes()
    module = check_calls(bridge.to_torch(path), inference(model), [X], [X[:1, :3]])
    assert list(bridge.to_torch(before).state_dict()) == list(module.state_dict())
    assert path.read_bytes() == before


def test_a_keras_3_model_saved_by_tensorflow(tmp_path):
    model = chain(keras3, keras3.layers.Dense(2), keras3.layers.BatchNormalization(), keras3.layers.LSTM(2))
    tf.saved_model.save(model, tmp_path)
    module = check_calls(bridge.to_torch(tmp_path), inference(model), [X], [X[:1, :3]])
    assert all(weight.requires_grad for weight in module.parameters())


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_a_file_that_keras_quantised(mode, tmp_path):
    model = chain(keras3, keras3.layers.Dense(4), keras3.layers.Dense(2))
    model.quantize(mode)
    check_calls(bridge.to_torch(saved(model, tmp_path, "keras")), inference(model), [X], atol=1e-4)


def test_batch_statistics_counted_masked_steps_before_keras_2_12(tmp_path):
    model = chain(keras2, keras2.layers.Masking(), norm := keras2.layers.BatchNormalization())
    module = bridge.to_torch(saved(model, tmp_path, "h5", keras_version="2.11.0")).train()
    np.testing.assert_allclose(module(MASKED).detach(), norm(MASKED, training=True), atol=1e-5)


def test_an_unzipped_file(tmp_path):
    model = chain(keras3, keras3.layers.Dense(2))
    model.save(tmp_path / "folder", zipped=False)
    check_calls(bridge.to_torch(tmp_path / "folder"), inference(model), [X])


@pytest.mark.parametrize(("keras", "suffix"), [(keras2, "h5"), (keras2, "keras"), (keras3, "keras")])
def test_operators_on_keras_tensors(keras, suffix, tmp_path):
    x, ops = keras.Input([5, 3]), keras3.ops if keras is keras3 else tf
    y = keras.layers.Dense(2)(ops.reshape(x[:, 1:, ::2] * 2.0, [-1, 8])) + ops.exp(x[:, 0, :2])
    model = randomised(keras.Model(x, y))
    check_calls(bridge.to_torch(saved(model, tmp_path, suffix)), inference(model), [X])


def test_a_gru_from_before_reset_after(tmp_path):
    model = chain(keras2, keras2.layers.GRU(2, reset_after=False, recurrent_activation="hard_sigmoid"))
    path = saved(
        model, tmp_path, "h5", lambda layers: layers[1]["config"].pop("reset_after"), keras_version="2.1.4"
    )
    check_calls(bridge.to_torch(path), inference(model), [X])


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_layers_load_on_a_cpu(kind, tmp_path):
    """Keras's own way to move such a model to a CPU is to load its weights into the plain layer."""
    from tf_keras.src.layers.rnn import cudnn_gru, cudnn_lstm

    path = saved(
        chain(keras2, {"LSTM": cudnn_lstm.CuDNNLSTM, "GRU": cudnn_gru.CuDNNGRU}[kind](2)), tmp_path, "h5"
    )
    plain = chain(keras2, getattr(keras2.layers, kind)(2))
    plain.load_weights(path)
    check_calls(bridge.to_torch(path), inference(plain), [X])


@pytest.mark.parametrize(("version", "zeros"), [("2.2.4", False), ("2.2.4-tf", True)])
def test_masked_steps_of_a_bidirectional_layer(version, zeros, tmp_path):
    layers = keras2.layers
    model = chain(keras2, layers.Masking(), layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True)))
    halves = []
    for backwards, weights in enumerate(np.split(np.array(model.get_weights(), object), 2)):
        layer = layers.SimpleRNN(2, return_sequences=True, go_backwards=backwards, zero_output_for_mask=zeros)
        half = chain(keras2, layers.Masking(), layer)
        half.set_weights(list(weights))
        halves.append(half(MASKED)[:, :: -1 if backwards else 1])
    module = bridge.to_torch(saved(model, tmp_path, "h5", keras_version=version))
    check_calls(module, lambda _: tf.concat(halves, -1), [MASKED])


@pytest.mark.parametrize("backwards", [False, True])
def test_masked_steps_gave_the_state_before_keras_2_3(backwards, tmp_path):
    x, h = keras2.Input([None, 3]), keras2.Input([2])
    layer = keras2.layers.SimpleRNN(2, return_sequences=True, return_state=True, go_backwards=backwards)
    model = randomised(keras2.Model([x, h], layer(keras2.layers.Masking()(x), initial_state=h)))
    kernel, recurrent, bias = model.get_weights()

    def expected(x, h):
        states = [h]
        for row in x.swapaxes(0, 1)[:: -1 if backwards else 1]:
            new = np.tanh(row @ kernel + states[-1] @ recurrent + bias)
            states.append(np.where(row.any(-1, keepdims=True), new, states[-1]))
        return np.stack(states[1:], 1), states[-1]

    module = bridge.to_torch(saved(model, tmp_path, "h5", keras_version="2.2.4"))
    check_calls(module, expected, [MASKED, normal(2, 2)])


def test_upsampling_of_standalone_keras_aligns_the_first_corner(tmp_path):
    model = keras2.Sequential(
        [keras2.layers.UpSampling2D((2, 3), interpolation="bilinear", input_shape=[2, 5, 3])]
    )
    module = bridge.to_torch(saved(model, tmp_path, "h5", keras_version="2.3.1"))
    check_calls(module, lambda x: tf.compat.v1.image.resize_bilinear(x, [4, 15]), [X[None]])


def test_the_dtype_of_an_early_embedding_is_its_inputs(tmp_path):
    model = randomised(keras2.Sequential([keras2.layers.Embedding(5, 2, name="words")]))

    def as_written(layers):
        del layers[0]
        layers[0]["config"]["dtype"] = "int32"

    module = bridge.to_torch(saved(model, tmp_path, "h5", as_written, keras_version="2.0.2"))
    check_calls(module, inference(model), [ints([[4, 0, 2]])])


def test_masks_pass_through_recurrent_layers_before_keras_3_16(tmp_path):
    layers = keras3.layers
    first, second = layers.Bidirectional(layers.GRU(2, return_sequences=True)), layers.LSTM(2)
    model = chain(keras3, layers.Masking(), first, second)

    def as_written(layers):
        layers[-1]["config"]["recurrent_initializer"]["class_name"] = "OrthogonalInitializer"

    def with_masks(x):
        mask = tf.constant(x.any(-1))
        return second(first(x, mask=mask), mask=mask)

    old = bridge.to_torch(saved(model, tmp_path, "keras", as_written, keras_version="3.3.3"))
    check_calls(old, with_masks, [MASKED])
    check_calls(bridge.to_torch(saved(model, tmp_path, "keras")), inference(model), [MASKED])


@both_generations
@both_formats
def test_code_that_only_training_uses_is_not_needed(keras, suffix, tmp_path):
    def penalty(weights):
        return tf.reduce_sum(weights)

    model = chain(keras, keras.layers.Dense(2, kernel_regularizer=keras.regularizers.L2()))
    model.compile("sgd", loss=lambda a, b: penalty(a - b))

    def customised(layers):
        layers[1]["config"]["kernel_regularizer"] = {"class_name": "Mine", "module": "mine", "config": {}}

    check_calls(bridge.to_torch(saved(model, tmp_path, suffix, customised)), inference(model), [X])


def doubled(x):
    return x * 2


def custom_layer(keras):
    return type("Doubler", (keras.layers.Layer,), {"call": lambda self, x: x * 2})()


@both_generations
@both_formats
@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (lambda keras: keras.layers.Lambda(lambda x: x * 2), "Lambda"),
        (lambda keras: keras.layers.TimeDistributed(keras.layers.Lambda(doubled)), "Lambda"),
        (lambda keras: keras.layers.Dense(2, activation=doubled), "doubled"),
        (custom_layer, "Doubler"),
    ],
)
def test_a_file_that_needs_code_is_refused_with_the_lines_that_load_it(keras, suffix, layer, name, tmp_path):
    path = saved(chain(keras, layer(keras)), tmp_path, suffix)
    with pytest.raises(bridge.BridgeError, match=f"needs Python code for '.*{name}'") as caught:
        bridge.to_torch(path)
    load, convert = map(str.strip, str(caught.value).splitlines()[-2:])
    assert load.startswith(f"model = {keras.__name__}.models.load_model({str(path)!r}, ")
    assert convert == "module = bridge.to_torch(model)"


@pytest.mark.parametrize("function", ["io.write_file", "py_function", "raw_ops.WriteFile", "no.such"])
def test_only_pure_tensorflow_functions_may_be_layers(function, tmp_path):
    x = keras2.Input([3])
    path = saved(
        keras2.Model(x, tf.exp(x)),
        tmp_path,
        "h5",
        lambda layers: layers[1]["config"].update(function=function),
    )
    with pytest.raises(bridge.BridgeError, match=f"needs Python code for 'tf.{function}'"):
        bridge.to_torch(path)


@pytest.mark.parametrize(
    "entry",
    [
        {"module": "os", "class_name": "function", "config": "getcwd"},
        {"module": "keras.config", "class_name": "function", "config": "enable_unsafe_deserialization"},
        {"module": "builtins", "class_name": "function", "config": "print"},
        {"module": "pathlib", "class_name": "Path", "config": {}},
        {"module": "keras.layers", "class_name": "TFSMLayer", "config": {"filepath": "elsewhere"}},
        {"class_name": "__lambda__", "config": {"value": []}},
    ],
    ids=lambda entry: entry["class_name"],
)
def test_a_config_cannot_name_other_python_objects(entry, tmp_path):
    model = chain(keras3, keras3.layers.Dense(2))
    path = saved(model, tmp_path, "keras", lambda layers: layers[1]["config"].update(activation=entry))
    with pytest.raises(bridge.BridgeError, match="needs Python code"):
        bridge.to_torch(path)


def test_files_that_hold_no_usable_model(tmp_path):
    def refused(source, message):
        with pytest.raises(bridge.BridgeError, match=message):
            bridge.to_torch(source)

    model = chain(keras2, keras2.layers.Conv1D(2, 2))
    model.save_weights(tmp_path / "weights.h5")
    refused(tmp_path / "weights.h5", "weights.h5.*weights and no model")
    refused(saved(model, tmp_path, "h5", keras_version="1.2.2"), "written by Keras 1.2.2")
    refused(saved(model, tmp_path, "h5", backend="theano"), "Theano")
    for suffix in ("h5", "keras"):
        refused(saved(model, tmp_path, suffix).read_bytes()[:-900], "it is damaged or cut short")
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
        archive.writestr("data.pkl", "")
    refused(tmp_path / "other.zip", "not a Keras model")
    with h5py.File(path := saved(model, tmp_path, "h5"), "r+") as file:
        file["model_weights/more"] = h5py.ExternalLink(tmp_path / "weights.h5", "/")
    refused(path, "'model_weights/more' is a link")
