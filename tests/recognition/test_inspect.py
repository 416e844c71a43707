import dataclasses

import numpy as np
import pytest
import torch

import bridge
from tests.onnx_models import normal, parse
from tests.recognition.onnx_cells import CELLS, INPUTS, Graph, cell_model, lstm


def test_a_model_that_converts():
    model = cell_model("scan", lstm, [CELLS] * 2, None)
    summary = bridge.inspect(model)
    assert [(port.name, str(port)) for port in summary.inputs] == [
        ("x", "float32[?, ?, 3]"),
        ("state0", "float32[?, 5]"),
        ("state1", "float32[?, 5]"),
    ]
    assert [port.name for port in summary.outputs] == [output.name for output in model.graph.output]
    assert [port.dims for port in summary.outputs] == [(None, 5), (None, 5), (None, None, 5)]
    assert (summary.ops["Scan"], summary.ops["Sigmoid"], summary.state, summary.unsupported) == (1, 3, (), ())
    assert summary.weight_count == 4 * CELLS * (INPUTS + CELLS + 1) == summary.weight_bytes / 4
    (found,) = summary.recurrences
    assert (found.place, found.kind, found.fused) == ("cell", "lstm", True)
    lines = str(summary).splitlines()
    assert {"  x: float32[?, ?, 3]", "  180 values, 720 bytes", "  Sigmoid: 3"} <= set(lines)
    assert lines[-2:] == ["Recurrences", "  LSTM at 'cell': fused: a loop became one call"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        summary.ops = {}


def test_the_options_are_those_of_to_torch():
    model = parse("g (float[N, 2] x) => (y) { r = Relu(x) \n y = Add(r, b) }", b=normal(2))
    summary = bridge.inspect(model, outputs=["r"], shapes={"x": (7, 2)})
    assert [(port.name, port.dims) for port in summary.outputs] == [("r", (7, 2))]
    assert (summary.weight_count, bridge.inspect(model).weight_count) == (0, 2)
    assert bridge.inspect(cell_model("scan", lstm, [CELLS] * 2, None), fuse=False).recurrences == ()
    with pytest.raises(bridge.BridgeError, match="state must be one of"):
        bridge.inspect(model, state="forget")


def test_every_unsupported_op_is_listed_and_nothing_is_raised():
    g = Graph()
    x = g.input("x", 2)
    model = g.model(g.Frob(x, domain="acme"), g.Frob(g.Relu(x), domain="acme"), g.Twiddle(x, domain="acme"))
    model.opset_import.add(domain="acme", version=1)
    summary = bridge.inspect(model)
    assert [(found.op.split(".")[-1].split(":")[-1], found.nodes) for found in summary.unsupported] == [
        ("Frob", ("Frob_t0", "Frob_t2")),
        ("Twiddle", ("Twiddle_t3",)),
    ]
    assert summary.ops["Relu"] == 1
    assert "Frob at 'Frob_t0' and 1 more: " in str(summary)


def test_a_file_that_is_no_model_still_raises():
    with pytest.raises(bridge.BridgeError, match="not an ONNX, TensorFlow, Keras or TFLite model"):
        bridge.inspect(b"plain text")


def test_a_sources_own_op_is_a_recurrence_too():
    text = "g (float[T, B, 3] x) => (y) { [layer] y = GRU <hidden_size = 2> (x, w, r) }"
    (found,) = bridge.inspect(parse(text, w=normal(1, 6, 3), r=normal(1, 6, 2))).recurrences
    assert str(found) == "GRU at 'layer': fused: the source has it as one op"


def test_weights_are_counted_as_they_are_stored():
    text = "g (float[N, 4] x) => (y) { w = DequantizeLinear(q, s) \n a = MatMul(x, w) \n y = MatMul(a, w) }"
    model = parse(text, q=np.ones((4, 4), np.int8), s=np.float32(0.5))
    stored = bridge.to_torch(model).state_dict().values()
    assert bridge.inspect(model).weight_bytes == sum(x.nbytes for x in stored) == 16 + 4


def test_names_cannot_send_control_characters_to_a_terminal():
    g = Graph()
    assert "\x1b" not in str(bridge.inspect(g.model(g.Relu(g.input("\x1b[2J", 2)))))


def test_state():
    keras = pytest.importorskip("keras")
    x = keras.Input((None, INPUTS), batch_size=2)
    model = keras.Model(x, keras.layers.LSTM(CELLS, stateful=True)(x))
    assert [(port.dtype, port.dims) for port in bridge.inspect(model).state] == [(torch.float32, (2, 5))] * 2
    assert bridge.inspect(model, state="reset").state == ()
