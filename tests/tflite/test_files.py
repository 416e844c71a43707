"""Names, signatures, storage, and files that cannot be converted."""

import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import bridge
from bridge.frontends.tflite import op_counts
from tests.helpers import assert_same, outputs_of
from tests.tflite.lstms import Variant, integer_lstm, sequence_lstm
from tests.tflite.models import TANH, LiteRT, check_import, ints, new_model, normal, options
from tests.tflite.test_control import recurrence
from tests.tflite.test_quantized import hybrid_layer


def chain():
    """y = sin(x * weight) + z"""
    graph = new_model()
    x, z = (graph.input(shape=(None, 3), name=name) for name in ("x:0", "z"))
    product = graph.op(
        "MUL",
        [x, graph.constant(normal(3), name="layer/weight")],
        out=graph.tensor(shape=(None, 3), name="product"),
    )
    return graph.returns(graph.op("ADD", [graph.op("SIN", [product]), z], out=graph.tensor(name="y")))


def test_names_and_cuts():
    content, x, z = chain().pack(), normal(2, 3), normal(2, 3, seed=1)
    module = check_import(content, [x, z])
    assert list(module.state_dict()) == ["layer_weight"]
    assert_same([module(**{"z": z, "x:0": x}).detach()], LiteRT(content)(x, z))
    assert_same(outputs_of(bridge.to_torch(content, outputs=["product"]), x), [x * normal(3)])
    assert_same(outputs_of(bridge.to_torch(content, inputs=["product", "z"]), x, z), [np.sin(x) + z])
    with pytest.raises(bridge.BridgeError, match="no tensor 'produce'"):
        bridge.to_torch(content, outputs=["produce"])
    with pytest.raises(bridge.BridgeError, match="nothing makes the tensor 'z'"):
        bridge.to_torch(content, inputs=["product"])


def test_signatures():
    graph = chain()
    second = graph.subgraph()
    second.returns(second.op("NEG", [second.input(shape=(3,))]))
    ports = {
        "inputs": [schema.TensorMapT(name="value", tensorIndex=0)],
        "outputs": [schema.TensorMapT(name="negated", tensorIndex=1)],
    }
    graph.model.signatureDefs = [schema.SignatureDefT(signatureKey="negate", subgraphIndex=1, **ports)]
    module = bridge.to_torch(graph.pack(), signature="negate")
    assert_same([module(value=normal(3))], [-normal(3)])
    runner = LiteRT(bridge.to_tflite(module)).interpreter.get_signature_runner()
    assert_same([runner(value=normal(3))["negated"]], [-normal(3)])
    with pytest.raises(bridge.BridgeError, match=r"no signature 'other'.*negate"):
        bridge.to_torch(graph.pack(), signature="other")


def test_buffers_behind_the_flatbuffer(tmp_path):
    graph, offset = chain(), 4096
    graph.model.buffers[1] = schema.BufferT(offset=offset, size=12)
    (path := tmp_path / "model.bin").write_bytes(
        content := graph.pack().ljust(offset, b"\0") + normal(3).tobytes()
    )
    assert_same(outputs_of(bridge.to_torch(path), *[normal(2, 3)] * 2), LiteRT(content)(*[normal(2, 3)] * 2))
    with pytest.raises(bridge.BridgeError, match="cut short"):
        bridge.to_torch(content[:-1])


def test_every_problem_is_named_at_once():
    graph = new_model()
    x = graph.op("FlexErf", [graph.input(shape=(3,))], out=graph.tensor(name="first"))
    x = graph.op("Acme\x1b", [x], out=graph.tensor(name="second"))
    x = graph.op("LSH_PROJECTION", [x], out=graph.tensor(name="third"))
    x = graph.op("ADD", [x, x], options("Add", fusedActivationFunction=TANH), graph.tensor(name="fourth"))
    with pytest.raises(bridge.BridgeError) as caught:
        bridge.to_torch(graph.returns(x).pack())
    expected = ["FlexErf at 'first': Flex ops", r"'Acme\x1b' at 'second': custom ops"]
    expected += ["LSH_PROJECTION at 'third': the op is not", "ADD at 'fourth': the fused activation TANH"]
    assert all(line in str(caught.value) for line in expected)
    assert op_counts(graph.pack()) == {"FlexErf": 1, "Acme\x1b": 1, "LSH_PROJECTION": 1, "ADD": 1}


def test_strings_are_refused():
    graph = new_model()
    graph.returns(graph.op("RESHAPE", [graph.input("string", (2,), name="words"), ints(-1)], out="string"))
    with pytest.raises(bridge.BridgeError, match="'words': tensors of type STRING"):
        bridge.to_torch(graph.pack())


SAMPLES = {
    "lstm": lambda: sequence_lstm(Variant(peephole=True, projection=True, weights="int8")),
    "integer": lambda: integer_lstm(Variant()),
    "loop": recurrence,
    "conv": lambda: hybrid_layer("CONV_2D", per_channel=True),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_truncated_file(name):
    content = SAMPLES[name]()
    for length in range(8, len(content) - 16, 97):
        with pytest.raises(bridge.BridgeError, match="cut short"):
            bridge.to_torch(content[:length])


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_file_converts_or_is_refused(name):
    content, generator, refused = SAMPLES[name](), np.random.default_rng(0), 0
    for _ in range(100):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[generator.integers(8, len(damaged), 2)] = generator.choice([0, 1, 2, 3, 127, 255], 2)
        try:
            bridge.to_torch(damaged.tobytes())
        except bridge.BridgeError:
            refused += 1
    assert refused > 10


def test_neither_direction_imports_tensorflow(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(sequence_lstm(Variant()))
    script = "import bridge, sys; bridge.to_tflite(bridge.to_torch(sys.argv[1]))"
    script += "; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == 0
