"""Every kind of TensorFlow source but Keras, and the files that must be refused."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import bridge
from tests.helpers import assert_same
from tests.tf.models import arrays, check_calls, floats, graph_of, normal, session_of, tf, traced, v1

from bridge.frontends.tf import op_counts  # isort: skip

X, W, B = normal(2, 3), normal(3, 4), normal(4)


def dense(x):
    return np.tanh(x @ W + B)


def with_variables(resources=False, **options):
    with v1.variable_scope("layer", use_resource=resources):
        w = v1.get_variable(
            "w",
            [3, 4],
            initializer=lambda shape, dtype, partition_info: tf.slice(
                W, partition_info.var_offset if partition_info else [0, 0], shape
            ),
            **options,
        )
        b = v1.get_variable("b", initializer=B, trainable=False)
    return tf.tanh(floats(None, 3) @ tf.convert_to_tensor(w) + b)


@pytest.fixture(scope="module")
def frozen():
    session, _ = session_of(graph := graph_of(with_variables))
    return v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y0"])


@pytest.mark.parametrize("form", ["message", "graph", "bytes", "binary", "text", "text with a comment"])
def test_frozen_graph(frozen, form, tmp_path):
    source = frozen
    if form == "graph":
        with tf.Graph().as_default() as source:
            tf.import_graph_def(frozen, name="")
    elif form != "message":
        text = f"{'# a model' if 'comment' in form else ''}\n{frozen}".encode()
        source = text if "text" in form else frozen.SerializeToString()
    if form in ("binary", "text"):
        (path := tmp_path / "my módel.DAT").write_bytes(source)
        source = path
    before = frozen.SerializeToString()
    module = check_calls(bridge.to_torch(source), dense, [X], [X[:1]])
    assert dict(module.named_parameters()).keys() == {"layer_w", "layer_b"}
    assert frozen.SerializeToString() == before


def test_frozen_function_has_parameters_for_its_variables_only():
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    w, b = tf.Variable(W[:, :1]), tf.Variable(B[:1])

    def function(x):
        with tf.name_scope("head"):
            return (x @ w + b) * 0.5 + tf.zeros([2, 1])

    module = bridge.to_torch(convert_variables_to_constants_v2(traced(function, X)))
    check_calls(module, function, [X])
    assert dict(module.named_parameters()).keys() == module.state_dict().keys() == {"head_matmul", "head_add"}


@pytest.mark.parametrize(
    "options",
    [{}, {"resources": True}, {"partitioner": v1.fixed_size_partitioner(2, axis=1)}],
    ids=["references", "resources", "partitioned"],
)
@pytest.mark.parametrize("as_text", [False, True])
def test_tf1_saved_model(options, as_text, tmp_path):
    session, _ = session_of(graph := graph_of(lambda: with_variables(**options)))
    x, y = map(graph.get_tensor_by_name, ("x:0", "y0:0"))
    with graph.as_default():
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        signature = v1.saved_model.predict_signature_def({"features": x}, {"scores": y})
        builder.add_meta_graph_and_variables(session, ["serve"], {"predict": signature})
        builder.save(as_text)
    module = check_calls(bridge.to_torch(tmp_path / "model"), dense, [X])
    assert_same([module(features=X).detach()], [dense(X)])
    assert [p.requires_grad for p in module.parameters()] == [True, False]


class Network(tf.Module):
    def __init__(self):
        self.w, self.b = tf.Variable(W, name="w"), tf.Variable(B, name="b", trainable=False)
        self.table = tf.constant(normal(4, seed=5))

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="z"), tf.TensorSpec([4], name="a")])
    def both(self, z, a):
        hidden = tf.tanh(z @ self.w + self.b, name="hidden")
        return {"second": hidden * a, "first": hidden + self.table}

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name="x")])
    def words(self, x):
        return tf.strings.as_string(x)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, network = tmp_path_factory.mktemp("saved"), Network()
    tf.saved_model.save(network, folder, {"serving_default": network.both, "words": network.words})
    return folder


@pytest.mark.parametrize("form", ["folder", "file", "loaded", "signature"])
def test_tf2_saved_model_orders_by_sorted_key(saved, form):
    loaded = tf.saved_model.load(saved) if form in ("loaded", "signature") else None
    source = {"folder": saved, "file": saved / "saved_model.pb"}.get(form, loaded)
    module = bridge.to_torch(loaded.signatures["serving_default"] if form == "signature" else source)
    network = Network()
    check_calls(module, lambda a, z: network.both(z, a), [B, X])
    signature = module.current_signature()
    assert ([port.name for port in signature.inputs], signature.outputs) == (["a", "z"], ("first", "second"))
    assert {name: p.requires_grad for name, p in module.named_parameters()} == {"w": True, "b": False}


def test_a_saved_model_is_cut_inside_its_functions(saved):
    check_calls(bridge.to_torch(saved, outputs=["hidden"]), dense, [X])
    with pytest.raises(bridge.BridgeError, match=r"no tensor 'Identity'.*'StatefulPartitionedCall/Identity'"):
        bridge.to_torch(saved, outputs=["Identity"])


def test_signatures(saved):
    with pytest.raises(bridge.BridgeError, match="AsString at"):
        bridge.to_torch(saved, signature="words")
    with pytest.raises(bridge.BridgeError, match=r"no signature 'other'.*\['serving_default', 'words'\]"):
        bridge.to_torch(saved, signature="other")


def test_op_counts_cover_the_signature_and_its_functions(saved):
    counts = op_counts(saved)
    assert (counts["MatMul"], counts["Tanh"], counts["SaveV2"], counts["AsString"]) == (1, 1, 0, 0)


def test_functions():
    network = Network()
    check_calls(bridge.to_torch(network.both), network.both, [X, B])
    function = tf.function(lambda x, scale: tf.tanh(x @ W + B) * scale)
    with pytest.raises(bridge.BridgeError, match=r"0 traces.*get_concrete_function"):
        bridge.to_torch(function)
    expected = function(X, 2.0)
    module = bridge.to_torch(function)
    assert_same([module(x=X).detach()], arrays(expected))


def test_the_module_does_not_share_memory_with_live_variables():
    network = Network()
    for parameter in bridge.to_torch(network.both).parameters():
        parameter.data.zero_()
    assert_same([network.w, network.b], [W, B])


def test_a_graph_takes_its_variables_from_the_default_session():
    session, _ = session_of(graph := graph_of(with_variables))
    with pytest.raises(bridge.BridgeError, match=r"VariableV2 at 'layer/w'.*freeze the graph"):
        bridge.to_torch(graph, outputs=["y0"])
    with session.as_default():
        check_calls(bridge.to_torch(graph), dense, [X])


def without_variables(folder):
    shutil.rmtree(folder / "variables")


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:40])


def only_the_checkpoint(folder):
    return folder / "variables"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without_variables, "variables are missing"),
        (cut_short("saved_model.pb"), "cut short"),
        (cut_short("variables/variables.index"), "variables cannot be read"),
        (cut_short("variables/variables.data-00000-of-00001"), "cannot be read"),
        (only_the_checkpoint, "checkpoint, which holds weights and no model"),
        (lambda folder: (folder / "saved_model.pb").unlink(), "no saved_model.pb"),
    ],
)
def test_damaged_saved_model(saved, tmp_path, damage, message):
    folder = shutil.copytree(saved, tmp_path / "copy")
    other = damage(folder)
    with pytest.raises(bridge.BridgeError, match=f"copy.*{message}"):
        bridge.to_torch(other if isinstance(other, os.PathLike) else folder)


def test_loading_a_saved_model_runs_none_of_it(tmp_path):
    marker = tmp_path / "marker"

    def build():
        y = with_variables()
        with tf.control_dependencies([tf.io.write_file(str(marker), "ran")]):
            return tf.identity(y)

    session, _ = session_of(graph := graph_of(build))
    with graph.as_default():
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        builder.add_meta_graph_and_variables(
            session, ["serve"], main_op=graph.get_operation_by_name("WriteFile")
        )
        builder.save()
    check_calls(bridge.to_torch(tmp_path / "model", outputs=["y0"]), dense, [X])
    assert not marker.exists()


PLACEHOLDER = "node { name: 'x' op: 'Placeholder' attr { key: 'dtype' value { type: DT_FLOAT } } }"
RECURSIVE = """node { name: 'y' op: 'f' input: 'x' }
library { function {
  signature { name: 'f' input_arg { name: 'a' type: DT_FLOAT } output_arg { name: 'b' type: DT_FLOAT } }
  node_def { name: 'again' op: 'f' input: 'a' } ret { key: 'b' value: 'again:b:0' } } }"""
HUGE = """node { name: 'y' op: 'Const' attr { key: 'value' value { tensor {
  dtype: DT_FLOAT tensor_shape { dim { size: 1000000 } dim { size: 1000000 } } float_val: 1 } } } }"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node { name: 'y' op: 'Neg' input: 'z' } node { name: 'z' op: 'Neg' input: 'y' }", "cycle"),
        ("node { name: 'y' op: 'Neg' input: 'gone' }", "'gone:0': nothing makes this tensor"),
        ("node { name: 'y' op: 'Neg' input: 'x' } node { name: 'y' op: 'Abs' input: 'x' }", "two nodes"),
        ("node { name: 'y' op: 'Frob' input: 'x' }", "Frob at 'y': the op is not supported"),
        (
            "node { name: 'y' op: 'Neg' input: 'x' attr { key: 'twice' value { b: true } } }",
            "attribute 'twice'",
        ),
        ("node { name: 'y' op: 'Exit' input: 'x' }", "Exit at 'y'.*loop"),
        ("node { name: 'y' op: 'While' input: 'x' }", "function '' that it does not hold"),
        ("node { name: 'y' op: 'Neg' input: ", "cut short"),
        (RECURSIVE, "calls itself"),
        (HUGE, "declares 1000000000000 elements"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_graph(text, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.to_torch(f"{PLACEHOLDER} {text}".encode(), outputs=["y"])


def test_converting_prints_nothing_and_leaves_the_process_as_it_was(saved, tmp_path):
    import keras

    layers = [keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    keras.Sequential([keras.Input([3]), *layers]).save(tmp_path / "model.keras")
    script = """if True:
        import os, random, sys, bridge, torch
        from unittest.mock import patch
        bridge.to_torch(sys.argv[1])
        import keras, tensorflow as tf
        from tensorflow.python.eager import context
        before = dict(os.environ), random.getstate()
        tf.config.set_visible_devices = None
        with patch.object(tf.config, "get_visible_devices", lambda kind: ["a GPU"]):
            apart = bridge.to_torch(sys.argv[2])
        assert not context.context_safe() or not context.context()._initialized  # so it holds no device
        here = bridge.to_torch(sys.argv[2])
        assert here.code == apart.code and "dropout" in here.code
        torch.testing.assert_close(here.state_dict(), apart.state_dict(), atol=0, rtol=0)
        assert before == (dict(os.environ), random.getstate()) and "TF_CPP_MIN_LOG_LEVEL" not in os.environ
        assert keras.Model(x := keras.Input([1]), x + 1).name == "functional"
    """
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_CPP")}
    command = [sys.executable, "-c", script, saved, tmp_path / "model.keras"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert (done.stdout, done.stderr, done.returncode) == ("", "", 0)


def test_a_folders_name_is_no_pattern(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "model [v2] *?")
    torch.testing.assert_close(bridge.to_torch(copy).state_dict(), bridge.to_torch(saved).state_dict())


def test_a_function_that_has_been_differentiated_keeps_its_outputs():
    x = tf.constant(normal(3))
    function = traced(lambda x: {"b": tf.tanh(tf.sin(x) * x) + 1, "a": -x}, x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        function(x)
    assert len(function.outputs) > 2
    check_calls(bridge.to_torch(function), function, [x.numpy()])
