"""No exporter returns a file that its format's checker rejects."""

import numpy as np
import onnx
import pytest
import torch

import bridge
from bridge._exporters import onnx as onnx_exporter
from bridge._exporters import tflite as tflite_exporter
from bridge._exporters import tracing
from bridge._exporters.tflite import flatbuffer
from tests.helpers import assert_same, exported_onnx, run_onnx
from tests.onnx_models import normal, parse
from tests.tflite.models import LiteRT

X, WEIGHT = normal(2, 100), normal(100, 300)


def layer():
    return bridge.to_torch(parse("g (float[2, 100] x) => (y) { p = MatMul(x, w)\n y = Sin(p) }", w=WEIGHT))


def mistyped(model):
    """Only type inference sees this fault, and only if it is told of the large weight."""
    (weight,) = (tensor for tensor in model.graph.initializer if len(tensor.dims) == 2)
    weight.data_type = onnx.TensorProto.INT32
    return model


@pytest.mark.parametrize("route", ["converted", "traced"])
def test_a_faulty_onnx_model_is_refused_before_any_file_is_touched(route, monkeypatch, tmp_path):
    home, module = (onnx_exporter, layer()) if route == "converted" else (tracing, torch.nn.Linear(100, 300))
    monkeypatch.setattr(home, "stamped", lambda *args, real=home.stamped: mistyped(real(*args)))
    with pytest.raises(bridge.BridgeError, match=r"ONNX file that is not valid.*int32"):
        bridge.to_onnx(module, X, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_checker_is_not_given_the_weights(monkeypatch):
    """So it neither copies them nor meets protobuf's limit of 2 GB."""
    sizes = []
    monkeypatch.setattr(onnx.checker, "check_model", lambda model, full_check: sizes.append(model.ByteSize()))
    assert bridge.to_onnx(layer()).ByteSize() > WEIGHT.nbytes > 100 * sizes[0]


def test_an_unknown_rank_needs_an_example():
    source = parse("g (float[2] x) => (y) { y = Relu(x) }")
    source.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(bridge.BridgeError, match=r"rank of 'x'.*example_inputs"):
        bridge.to_onnx(bridge.to_torch(source))
    assert_same(run_onnx(exported_onnx(bridge.to_torch(source), X), X), [np.maximum(X, 0)])


@pytest.mark.parametrize("fault", ["version", "operand"])
def test_a_faulty_tflite_model_is_refused_before_any_file_is_touched(fault, monkeypatch, tmp_path):
    def pack(graph, metadata):
        graph.operators[-1].inputs *= 2
        return flatbuffer.pack(graph, metadata)

    if fault == "version":
        monkeypatch.setattr(flatbuffer, "version", lambda *_: 99)
    else:
        monkeypatch.setattr(tflite_exporter, "pack", pack)
    with pytest.raises(bridge.BridgeError, match="TFLite file that LiteRT refuses"):
        bridge.to_tflite(layer(), path=tmp_path / "model.tflite")
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_run_at_size_one_needs_no_example():
    source = parse("g (float[n] x) => (y) { y = Reshape(x, shape) }", shape=np.int64([-1, 4]))
    assert_same(LiteRT(bridge.to_tflite(bridge.to_torch(source)))(X[0]), [X[0].reshape(-1, 4)])
