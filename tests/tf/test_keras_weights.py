"""Keras models whose weights are in another file, or were written on Windows."""

import io
import json
import zipfile

import numpy as np
import pytest

import bridge
from tests.bad_input.models import write_graph_def, write_onnx, write_saved_model
from tests.cli.test_commands import run
from tests.helpers import assert_same, outputs_of
from tests.tf.formats import X, check_whole
from tests.tf.models import randomised
from tests.tf.test_keras import both_generations, keras2, keras3

h5py = pytest.importorskip("h5py")


def dense(keras, *sizes):
    return randomised(keras.Sequential([keras.Input([5, 3]), *map(keras.layers.Dense, sizes)]))


def pair(model, folder, name="model.weights.h5"):
    (path := folder / "model.json").write_text(model.to_json())
    (model.save if name.startswith("whole") else model.save_weights)(str(folder / name))
    return path, folder / name


def as_on_windows(data, layers):
    """Each object's path was joined with backslashes, and HDF5 took that for one name."""
    with h5py.File(io.BytesIO(data)) as old, h5py.File(buffer := io.BytesIO(), "w") as new:
        old.visit((names := []).append)
        for name in (name for name in names if name.endswith("vars")):
            path = name.replace("layers", layers).removesuffix("/vars").replace("/", "\\")
            path = path if layers == "layers" else path.replace("dense_1", "dense_2")  # as Keras 2.13 counts
            old.copy(name, new, "vars" if name == "vars" else f"{path}/vars")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("keras", "layers"), [(keras3, "layers"), (keras2, "layers"), (keras2, "_layer_checkpoint_dependencies")]
)
def test_files_from_windows(keras, layers, tmp_path):
    inner = keras.Sequential([keras.layers.Dense(2), keras.layers.Dense(2)])
    model = randomised(keras.Sequential([keras.Input([5, 3]), keras.layers.TimeDistributed(inner)]))
    description, path = pair(model, tmp_path, "whole.keras")
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["model.weights.h5"] = as_on_windows(parts["model.weights.h5"], layers)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    (weights := tmp_path / "weights").write_bytes(parts["model.weights.h5"])
    for module in (bridge.to_torch(path), bridge.to_torch(description, weights=weights)):
        assert_same(outputs_of(module, X), [model(X)])


def test_the_pair_from_tutorials(tmp_path):
    """As Keras 2.2.2 wrote it: a list of layers, of which the first has the input's shape."""
    layers = [keras2.layers.LSTM(4, recurrent_activation="hard_sigmoid", input_shape=[5, 3])]
    model = randomised(keras2.Sequential([*layers, keras2.layers.Dense(2)]))
    path, weights = pair(model, tmp_path, "model.h5")
    config = [{"class_name": type(x).__name__, "config": x.get_config()} for x in model.layers]
    path.write_text(json.dumps({"class_name": "Sequential", "config": config, "keras_version": "2.2.2"}))
    check_whole(bridge.to_torch(path, weights=str(weights)), X, model(X).numpy())


def test_a_pair_from_keras_1(tmp_path):
    """Its options had other names, and each gate had its own arrays, with the candidate's second."""
    layer = keras2.layers.LSTM(4, recurrent_activation="hard_sigmoid", input_shape=[5, 3])
    model = randomised(keras2.Sequential([layer]))
    arrays = {
        f"{i}{j}": np.split(w, 4, -1)[i] for i in (0, 2, 1, 3) for j, w in enumerate(model.get_weights())
    }
    with h5py.File(weights := tmp_path / "weights.h5", "w") as file:
        file.attrs["layer_names"] = ["lstm_1"]
        file.create_group("lstm_1").update(arrays)
        file["lstm_1"].attrs["weight_names"] = list(arrays)
    config = {"name": "lstm_1", "batch_input_shape": [None, 5, 3], "input_dtype": "float32", "input_dim": 3}
    config |= {"output_dim": 4, "inner_activation": "hard_sigmoid", "init": "uniform", "consume_less": "cpu"}
    document = {"class_name": "Sequential", "config": [{"class_name": "LSTM", "config": config}]}
    assert_same(outputs_of(bridge.to_torch(json.dumps(document).encode(), weights=weights), X), [model(X)])


@pytest.mark.parametrize(
    ("keras", "name"),
    [
        *((keras3, name) for name in ("w.weights.h5", "whole.h5", "whole.keras")),
        *((keras2, name) for name in ("w.weights.h5", "checkpoints/cp.ckpt")),
    ],
)
def test_each_kind_of_weights_file(keras, name, tmp_path):
    path, weights = pair(model := dense(keras, 4, 2), tmp_path, name)
    assert_same(outputs_of(bridge.to_torch(path, weights=weights), X), [model(X)])
    for other in (dense(keras, 4), dense(keras, 4, 3), dense(keras, 4, 2, 2)):
        path.write_text(other.to_json())
        with pytest.raises(bridge.BridgeError, match=f"{name}': .*do not fit the model"):
            bridge.to_torch(path, weights=weights)


def test_other_ways_to_hold_the_model(tmp_path):
    path, weights = pair(model := dense(keras3, 2), tmp_path)
    model.set_weights([0 * x for x in model.get_weights()])
    model.save(untrained := tmp_path / "untrained.keras")
    model.load_weights(weights)
    for source in (untrained, tmp_path, json.dumps(path.read_text()).encode()):
        assert_same(outputs_of(bridge.to_torch(source, weights=weights), X), [model(X)])


def test_json_of_keras_3_tells_whether_masks_pass_through(tmp_path):
    first, second = keras3.layers.SimpleRNN(2, return_sequences=True), keras3.layers.GlobalAveragePooling1D()
    model = randomised(keras3.Sequential([keras3.Input([5, 3]), keras3.layers.Masking(), first, second]))
    path, weights = pair(model, tmp_path)
    x = X * np.float32([1, 1, 0, 1, 0])[:, None]
    assert_same(outputs_of(bridge.to_torch(path, weights=weights), x), [model(x)])
    (document := json.loads(path.read_text()))["config"]["build_input_shape"] = [None, 5, 3]  # until 3.15
    mask = keras3.ops.any(x != 0, -1)
    expected = second(first(x, mask=mask), mask=mask)
    assert_same(outputs_of(bridge.to_torch(json.dumps(document).encode(), weights=weights), x), [expected])


def test_every_command_takes_weights(tmp_path, monkeypatch):
    monkeypatch.setattr("bridge._cli.bench._milliseconds", lambda *_: 1.0)
    monkeypatch.setattr("bridge.compile", lambda module: module)
    path, weights = pair(dense(keras3, 2), tmp_path)
    out = tmp_path / "out.onnx"
    assert "--weights, such as 'model.weights.h5'" in run("inspect", path, code=3)
    assert run("inspect", path, "--weights", weights, "--json")["weight_count"] == 8
    assert run("convert", path, out, "--weights", weights, "--json")["check"]["ok"]
    assert "Only" not in run("verify", path, out, "--weights", weights)
    assert "TensorFlow" in run("bench", path, "--weights", weights)
    other = keras3.Sequential([keras3.Input([5, 3]), keras3.layers.Dense(2)])
    other.save_weights(weights)
    run("verify", path, out, "--weights", weights, code=1)


@both_generations
def test_files_that_cannot_be_used(keras, tmp_path):
    def refused(message, source, weights):
        with pytest.raises(bridge.BridgeError, match=message):
            bridge.to_torch(source, weights=weights)

    path, weights = pair(dense(keras, 2), tmp_path)
    refused("absent.h5.*No such file", path, tmp_path / "absent.h5")
    refused("model.json.*not a file of Keras weights", path, path)
    refused("cut short", path.read_bytes()[:-20], weights)
    refused("JSON, and not a Keras", b'{"epochs": 3}', weights)
    refused("needs Python code for 'Lambda'", path.read_bytes().replace(b'"Dense"', b'"Lambda"'), weights)
    refused("elements", path.read_bytes().replace(b'"units": 2', b'"units": 2000000000'), weights)
    with h5py.File(weights, "r+") as file:
        file["more"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
    refused("weights.h5.*'more' is a link", path, weights)
    weights.write_bytes(weights.read_bytes()[:900])
    refused("weights.h5.*truncated", path, weights)


def test_weights_for_a_model_that_has_its_own(tmp_path):
    _, weights = pair(model := dense(keras3, 2), tmp_path)
    for write in (write_onnx, write_graph_def, write_saved_model):
        write(tmp_path / write.__name__)
    for source in (model, *tmp_path.glob("write_*")):
        with pytest.raises(bridge.BridgeError, match="weights= is for"):
            bridge.to_torch(source, weights=weights)
    with pytest.raises(bridge.BridgeError, match="weights= is for"):
        bridge.verify(model, bridge.to_torch(model), weights=weights)


def test_weights_in_shards(tmp_path):
    path, _ = pair(model := dense(keras3, 4, 4, 2), tmp_path)
    model.save_weights(index := tmp_path / "w.weights.json", max_shard_size=70 / 2**30)
    assert_same(outputs_of(bridge.to_torch(path, weights=index), X), [model(X)])
    (shard := tmp_path / "w_00001.weights.h5").write_bytes(shard.read_bytes()[:900])
    with pytest.raises(bridge.BridgeError, match=r"'w_00001\.weights\.h5' is damaged or cut short"):
        bridge.to_torch(path, weights=index)
    shard.unlink()
    with pytest.raises(bridge.BridgeError, match=r"'w_00001\.weights\.h5' is missing"):
        bridge.to_torch(path, weights=index)


@pytest.mark.parametrize("name", ["config.json", "model.weights.h5"])
def test_the_damaged_part_of_an_unzipped_model_is_named(name, tmp_path):
    dense(keras3, 2).save(tmp_path / "model", zipped=False)
    (part := tmp_path / "model" / name).write_bytes(part.read_bytes()[:-9])
    with pytest.raises(bridge.BridgeError, match=f"'{name}' is damaged or cut short"):
        bridge.to_torch(tmp_path / "model")
