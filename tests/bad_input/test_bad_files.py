"""Each of these gets a BridgeError that names the file and the cause."""

import gzip
import os
import re
import sys

import pytest
import torch

import bridge
from tests.bad_input.models import FILES, keras_model
from tests.onnx_models import parse


def assert_refused(path, cause):
    for function in (bridge.to_torch, bridge.inspect):
        with pytest.raises(bridge.BridgeError, match=f"(?s){re.escape(repr(str(path)))}.*{cause}"):
            function(path)


CONTENTS = {
    "empty": b"",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "web page": b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>",
    "archive": gzip.compress(b"model"),
    "not an ONNX, TensorFlow": b"404: Not Found",
    "cycle": parse("g (float x) => (y) { a = Add(x, y) y = Relu(a) }").SerializeToString(),
}


@pytest.mark.parametrize("cause", CONTENTS)
def test_what_is_not_a_model(cause, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(CONTENTS[cause])
    assert_refused(path, cause)


def test_what_is_not_a_file(tmp_path):
    assert_refused(tmp_path / "absent", "No such file")
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file")


def test_a_pytorch_file(tmp_path):
    torch.save({}, path := tmp_path / "model.pt")
    assert_refused(path, "PyTorch file")


@pytest.mark.parametrize("format", FILES)
def test_a_truncated_file(format, tmp_path):
    FILES[format](path := tmp_path / "model")
    whole = path.read_bytes()
    for fraction in (0.3, 0.5, 0.8):  # a GraphDef that is cut between two nodes is a valid, smaller one
        path.write_bytes(whole[: int(len(whole) * fraction)])
        assert_refused(path, "(cut short|truncated|not a zip file)")


def test_weights_without_a_model(tmp_path):
    keras_model().save_weights(path := tmp_path / "model.weights.h5")
    assert_refused(path, "weights and no model")


def test_a_checkpoint_by_any_of_its_names(tmp_path):
    tf = pytest.importorskip("tensorflow")
    prefix = tf.train.Checkpoint(w=tf.Variable([1.0, 2.0])).save(str(tmp_path / "ckpt"))
    for path in (tmp_path, prefix, *tmp_path.iterdir()):
        assert_refused(path, "it is a checkpoint")


def test_a_cycle_in_a_graph_def(tmp_path):
    pytest.importorskip("tensorflow")
    nodes = [("a", "b"), ("b", "a"), ("y", "b")]
    text = "".join(f'node {{ name: "{name}" op: "Tanh" input: "{source}" }}\n' for name, source in nodes)
    (path := tmp_path / "graph.pbtxt").write_text(text)
    assert_refused(path, "cycle")


@pytest.mark.parametrize(
    ("content", "library", "extra"),
    [(b"\0\0\0\0TFL3", "ai_edge_litert", "tflite"), (b"\x89HDF", "tensorflow", "tf")],
)
def test_a_missing_extra_comes_with_its_install_command(content, library, extra, tmp_path, monkeypatch):
    for name in list(sys.modules):
        if f"{name}.".startswith((f"bridge.frontends.{extra}.", "bridge._builder.formats.tflite_schema.")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    (path := tmp_path / "model").write_bytes(content)
    assert_refused(path, re.escape(f"pip install '.[{extra}]'"))
