"""Writes checkpoints as TensorFlow 1 does and TensorFlow.js models as its converter does, and checks them."""

import json

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict

import bridge
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.recognition.checks import LSTM
from tests.tf.models import graph_of, normal, session_of, tf, v1

X = normal(2, 5, 3)


def check_whole(module, x, expected, cells=1):
    """It is right, fused and trainable, and goes out to both formats."""
    assert_same(outputs_of(module, x), [expected])
    assert count_calls(module, LSTM) == cells
    assert_same(run_onnx(exported_onnx(module), x), [expected])
    pytest.importorskip("ai_edge_litert")
    from tests.tflite.models import LiteRT, op_counts

    assert_same(LiteRT(content := bridge.to_tflite(module, x))(x), [expected])
    assert op_counts(content)["UNIDIRECTIONAL_SEQUENCE_LSTM"] + op_counts(content)["WHILE"] >= cells
    module(x).square().sum().backward()
    assert (weights := list(module.parameters())) and all(weight.grad.any() for weight in weights)


def dense(x, name, size=2, resource=False):
    def variable(part, *shape):
        return v1.Variable(normal(*shape, seed=len(name)), name=f"{name}/{part}", use_resource=resource)

    return tf.nn.bias_add(x @ variable("kernel", x.shape[-1], size), variable("bias", size), name=name)


def lstm(x, **options):
    cells = pytest.importorskip("tf_keras.src.layers.rnn.legacy_cells")
    return v1.nn.dynamic_rnn(cells.BasicLSTMCell(4), x, dtype=tf.float32, **options)[0][:, -1]


def checkpoint(build, folder, **options):
    """The prefix, and the session that wrote it."""

    def saved():
        build()
        savers.append(v1.train.Saver(**options))
        return ()

    savers = []
    session = session_of(graph := graph_of(saved))[0]
    with graph.as_default():
        return folder / savers[0].save(session, str(folder / "model.ckpt"), 7), session


def write_tfjs(folder, topology, arrays, quantised=None, shard_bytes=200, **more):
    """Returns the path of its model.json, and the weights as TensorFlow.js would load them."""
    entries, data, loaded = [], b"", {}
    for name, array in arrays.items():
        loaded[name] = array = np.asarray(array, np.int32 if array.dtype == np.int64 else array.dtype)
        entries.append({"name": name, "shape": list(array.shape), "dtype": array.dtype.name})
        if quantised and array.dtype == np.float32:
            grid = {"dtype": quantised, "original_dtype": "float32"}
            if quantised != "float16":
                grid["min"] = low = float(array.min())
                grid["scale"] = scale = (float(array.max()) - low) / np.iinfo(quantised).max or 1.0
                array = np.round((array - low) / scale)
            entries[-1]["quantization"], array = grid, array.astype(quantised)
            loaded[name] = np.float32(np.float64(array) * grid.get("scale", 1) + grid.get("min", 0))
        data += array.tobytes()
    starts = range(0, len(data), shard_bytes)
    paths = [f"group1-shard{i + 1}of{len(starts)}.bin" for i in range(len(starts))]
    for name, start in zip(paths, starts, strict=True):
        (folder / name).write_bytes(data[start : start + shard_bytes])
    document = {"modelTopology": topology, "weightsManifest": [{"paths": paths, "weights": entries}], **more}
    (path := folder / "model.json").write_text(json.dumps(document))
    return path, loaded


def write_graph_model(folder, graph_def, **options):
    """Takes the constants out of `graph_def`, and names those of a function after it."""
    arrays = {}
    for function in graph_def.library.function:
        prefix, constants = function.signature.name, {x.name for x in function.node_def if x.op == "Const"}
        for node in function.node_def:
            node.name = f"{prefix}/{node.name}" if node.op == "Const" else node.name
            node.input[:] = [f"{prefix}/{x}" if x.split(":")[0] in constants else x for x in node.input]
    for node in (*graph_def.node, *(x for f in graph_def.library.function for x in f.node_def)):
        if node.op == "Const":
            arrays[node.name] = tf.make_ndarray(tensor := node.attr["value"].tensor)
            tensor.CopyFrom(type(tensor)(dtype=tensor.dtype, tensor_shape=tensor.tensor_shape))
    return write_tfjs(folder, MessageToDict(graph_def), arrays, format="graph-model", **options)[0]


def write_layers_model(folder, model, **options):
    """The converter goes through an .h5 file, and keeps its config and its names."""
    h5py = pytest.importorskip("h5py")
    model.save(path := folder / "model.h5")
    with h5py.File(path) as file:
        topology = {key: file.attrs[key] for key in ("keras_version", "backend")}
        topology["model_config"] = json.loads(file.attrs["model_config"])
        groups = [file["model_weights"][name] for name in file["model_weights"].attrs["layer_names"]]
        arrays = {x.removesuffix(":0"): group[x][()] for group in groups for x in group.attrs["weight_names"]}
    path.unlink()
    return write_tfjs(folder, topology, arrays, format="layers-model", **options)
