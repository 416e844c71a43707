"""TensorFlow.js: layers models that Keras or it has written, and graph models."""

import json
import shutil

import numpy as np
import pytest

import bridge
from tests.cli.test_commands import run
from tests.helpers import assert_same, outputs_of
from tests.tf.formats import X, check_whole, write_graph_model, write_layers_model, write_tfjs
from tests.tf.models import floats, graph_of, normal, randomised, session_of, tf, traced, v1
from tests.tf.test_keras import both_generations, keras2, keras3


def mixed(keras):
    x, layers = keras.Input([5, 3]), keras.layers
    inner = keras.Sequential([keras.Input([5, 3]), layers.BatchNormalization(), layers.Dense(3)])
    return randomised(keras.Model(x, layers.TimeDistributed(layers.Dense(2))(inner(x))))


def test_a_recurrent_layers_model(tmp_path):
    layer = keras3.layers.Bidirectional(keras3.layers.LSTM(2))
    write_layers_model(tmp_path, model := randomised(keras3.Sequential([keras3.Input([5, 3]), layer])))
    check_whole(bridge.to_torch(tmp_path), X, model(X).numpy())


@pytest.mark.parametrize(("keras", "quantised"), [(keras2, "uint8"), (keras3, "uint16"), (keras3, "float16")])
def test_weights_are_found_by_name_and_dequantised(keras, quantised, tmp_path):
    path, loaded = write_layers_model(tmp_path, model := mixed(keras), quantised=quantised, shard_bytes=25)
    for weight in model.weights:
        weight.assign(min(loaded.values(), key=lambda x, w=weight: distance(x, w.numpy())))
    assert_same(outputs_of(bridge.to_torch(path), X), [model(X)], atol=1e-6)


def distance(a, b):
    return np.abs(a - b).max() if a.shape == b.shape else np.inf


@both_generations
def test_a_layers_model_made_from_a_keras_file(keras, tmp_path):
    """The converter drops the modules from the config, and names each weight by its place in HDF5."""
    h5py = pytest.importorskip("h5py")
    (model := mixed(keras)).save_weights(weights := tmp_path / "model.weights.h5")
    with h5py.File(weights) as file:
        file.visit((names := []).append)
        arrays = {name: file[name][()] for name in names if isinstance(file[name], h5py.Dataset)}
    config = json.loads(
        model.to_json(), object_pairs_hook=lambda pairs: {k: v for k, v in pairs if k not in DROPPED}
    )
    path, _ = write_tfjs(tmp_path, {"keras_version": keras.__version__, "model_config": config}, arrays)
    assert_same(outputs_of(bridge.to_torch(path), X), [model(X)])


DROPPED = ("module", "registered_name")
CELL = {"units": 2, "recurrent_activation": "hard_sigmoid", "unit_forget_bias": None, "implementation": None}
MASKING = {"class_name": "Masking", "config": {"name": "mask", "batch_input_shape": [None, 5, 3]}}


def trained_in_a_browser(folder, layers, arrays):
    topology = {"class_name": "Sequential", "config": {"name": "sequential_1", "layers": layers}}
    return write_tfjs(folder, topology | {"keras_version": "tfjs-layers 4.22.0"}, arrays)[0]


def test_a_model_that_tensorflow_js_wrote(tmp_path):
    """There a masked step repeats the state in both directions, and counts towards an average."""
    lstm = {"class_name": "LSTM", "config": {"name": "lstm_LSTM1", "return_sequences": True, **CELL}}
    both = {"class_name": "Bidirectional", "config": {"name": "both", "merge_mode": "concat", "layer": lstm}}
    shapes = {"kernel": (3, 8), "recurrent_kernel": (2, 8), "bias": (8,)}
    sides = {side: [normal(*x, seed=len(side)) for x in shapes.values()] for side in ("backward", "forward")}
    arrays = {
        f"both/{side}_lstm_LSTM1/{name}": x
        for side in sides
        for name, x in zip(shapes, sides[side], strict=True)
    }

    def outputs(steps, kernel, recurrent, bias):
        h = c = np.zeros(2)
        for step in steps:
            if step.any():
                z = np.split(step @ kernel + h @ recurrent + bias, 4)
                i, f, _, o = np.clip(0.2 * np.array(z) + 0.5, 0, 1)
                h = o * np.tanh(c := f * c + i * np.tanh(z[2]))
            yield h

    x = X[0] * np.float32([0, 1, 0, 1, 1])[:, None]
    halves = [list(outputs(x, *sides["forward"])), list(outputs(x[::-1], *sides["backward"]))]
    pool = {"class_name": "GlobalAveragePooling1D", "config": {"name": "pool"}}
    module = bridge.to_torch(trained_in_a_browser(tmp_path, [MASKING, both, pool], arrays))
    assert_same(outputs_of(module, x[None]), [np.float32(np.mean(halves, 1)).reshape(1, 4)])


def test_a_mask_that_tensorflow_js_would_reuse_is_refused(tmp_path):
    pool = {"class_name": "MaxPooling1D", "config": {"name": "pool"}}
    cell = {"class_name": "SimpleRNNCell", "config": {"name": "cell", "units": 2}}
    rnn = {"class_name": "RNN", "config": {"name": "rnn_RNN1", "units": 2, "cell": cell}}
    with pytest.raises(bridge.BridgeError, match="give 'rnn_RNN1' a mask that is not its input's"):
        bridge.to_torch(trained_in_a_browser(tmp_path, [MASKING, pool, rnn], {}))


def test_a_recurrent_graph_model(tmp_path):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = randomised(keras3.Sequential([keras3.Input([None, 3]), keras3.layers.LSTM(4)]))
    function = traced(model, X, dynamic=lambda _, axis: axis < 2)
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False).graph.as_graph_def()
    signature = {"inputs": {"frames": {"name": "x0:0"}}, "outputs": {"last": {"name": "Identity:0"}}}
    path = write_graph_model(tmp_path, frozen, signature=signature)
    check_whole(bridge.to_torch(path), X, model(X).numpy())
    assert [port["name"] for port in run("inspect", path, "--json")["inputs"]] == ["frames"]
    assert "with TensorFlow (not TensorFlow.js)" in run("convert", path, tmp_path / "out.onnx")


def conv(x):
    return tf.nn.conv2d(x[None], normal(2, 2, 3, 3), [1, 1, 2, 1], "SAME", name="product")


def depthwise(x):
    return v1.nn.depthwise_conv2d_native(x[None], normal(2, 2, 3, 1), [1] * 4, "VALID", name="product")


@pytest.mark.parametrize(
    ("op", "product"),
    [
        ("_FusedMatMul", lambda x: tf.matmul(x[0], normal(3, 3), transpose_b=True, name="product")),
        ("_FusedConv2D", conv),
        ("FusedDepthwiseConv2dNative", depthwise),
    ],
)
@pytest.mark.parametrize("last", ["Prelu", "LeakyRelu", "Relu6"])
def test_the_ops_that_the_converter_fuses(op, product, last, tmp_path):
    def build():
        tf.constant(bias, name="bias"), tf.constant(slopes, name="slopes")
        tf.constant([2, 0], tf.int64, name="indices")  # stored in 32 bits
        return product(floats(2, 5, 3))

    bias, slopes = 5 * normal(3), normal(3, seed=1)
    y = session_of(graph := graph_of(build))[1](X)[0] + bias
    graph_def = graph.as_graph_def()
    nodes = {node.name: node for node in graph_def.node}
    nodes["product"].op = op
    nodes["product"].input.extend(["bias", "slopes"][: 1 + (last == "Prelu")])
    nodes["product"].attr["fused_ops"].list.s.extend([b"BiasAdd", last.encode()])
    nodes["product"].attr["leakyrelu_alpha"].f = 0.3
    graph_def.node.add(name="picked", op="Gather", input=["y0", "indices"])
    expected = (
        y.clip(0, 6) if last == "Relu6" else np.where(y > 0, y, y * (slopes if last == "Prelu" else 0.3))
    )
    path = write_graph_model(tmp_path, graph_def)
    assert_same(outputs_of(bridge.to_torch(path, outputs=["y0"]), X), [expected])
    assert bridge.inspect(path, outputs=["indices"]).outputs[0].dtype.itemsize == 8


def edited(change):
    def damage(path):
        change(document := json.loads(path.read_text()))
        path.write_text(json.dumps(document))

    return damage


def first_shard(name):
    return edited(lambda document: document["weightsManifest"][0]["paths"].__setitem__(0, name))


def first_weight(**fields):
    return edited(lambda document: document["weightsManifest"][0]["weights"][0].update(fields))


def resized(number, size):
    return lambda path: path.with_name(f"group1-shard{number}of3.bin").write_bytes(bytes(size))


DAMAGE = {
    "shard2of3.bin' is missing": lambda path: path.with_name("group1-shard2of3.bin").unlink(),
    "shard2of3.bin' is cut short": resized(2, 3),
    "shard3of3.bin' is cut short": resized(3, 3),
    "bytes more than it lists": resized(3, 99),
    "JSON is damaged or cut short": lambda path: path.write_text(path.read_text()[:-9]),
    "'../secret' leaves the model's folder": first_shard("../secret"),
    "secret' leaves the model's folder": first_shard("..\\secret"),
    "'/secret' leaves the model's folder": first_shard("/secret"),
    "one shard twice": first_shard("./group1-shard2of3.bin"),
    "cut short, before the end": first_weight(shape=[1 << 40, 1 << 40]),
    "has the type 'object'": first_weight(dtype="object"),
    "do not fit its .* lack": first_weight(name="other"),
    r"do not fit its .*\[4, 3\]": first_weight(shape=[4, 3]),
}


@pytest.mark.parametrize("kind", ["layers", "graph"])
def test_damage_is_named(kind, tmp_path):
    (whole := tmp_path / "whole").mkdir()
    if kind == "layers":
        model = keras2.Sequential([keras2.layers.Dense(4, use_bias=False, input_shape=[3])])
        write_layers_model(whole, model, shard_bytes=16)
    else:
        graph = graph_of(lambda: floats(None, 3) @ normal(3, 4))
        write_graph_model(whole, graph.as_graph_def(), shard_bytes=16)
    (tmp_path / "secret").write_bytes(bytes(16))
    for i, (message, damage) in enumerate(DAMAGE.items()):
        damage(path := shutil.copytree(whole, tmp_path / str(i)) / "model.json")
        with pytest.raises(bridge.BridgeError, match=f"model.json': .*{message}"):
            bridge.to_torch(path)
    with pytest.raises(bridge.BridgeError, match="pass the path of its model"):
        bridge.to_torch(path.read_bytes())
