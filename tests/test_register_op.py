import copy
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import bridge
from tests.helpers import assert_same, assert_types_hold, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal, parse

ROOT = Path(__file__).parent.parent
X, WHOLE = normal(2, 3), np.array([1, 2, 3])
FROB = "g (float[n, 3] x, int64[3] i) => (y) { [mine] y = acme.Frob(x, i) }"


pytestmark = pytest.mark.usefixtures("own_op_tables")


def test_the_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "register_op.py"), run_name="__main__")
    assert "['alpha']" in capsys.readouterr().out


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: torch.sum(x, dim=1),
        lambda x, i: torch.sum(x > 0, [1]),
        lambda x, i: i * 0.5,
        lambda x, i: torch.clamp(i, 0.5, 1.5),
        lambda x, i: torch.where(x > 0, 1.0, 0.0),
        lambda x, i: torch.reshape(x, (x.shape[0], -1, 1)),
        lambda x, i: torch.broadcast_to(x, (4, -1, 3)),
        lambda x, i: torch.einsum("ij, kj", x, x),
        lambda x, i: torch.hypot(x, torch.ones(3)),
        lambda x, i: torch.max(x, 1)[0] * torch.tensor(2.0),
        lambda x, i: F.softmax(2 ** abs(x), dim=-1),
    ],
)
def test_a_users_op_means_what_torch_means(function):
    bridge.register_op("onnx", "Frob", domain="acme")(function)
    module, wanted = bridge.to_torch(parse(FROB)), [function(torch.tensor(X), torch.tensor(WHOLE))]
    assert_same(outputs_of(copy.deepcopy(module), X, WHOLE), wanted)
    assert_types_hold(module, X, WHOLE)


def test_annotations_ask_for_constants_and_choices_and_the_op_exports():
    @bridge.register_op("onnx", "Frob", domain="acme")
    def frob(x, axes: Sequence[int], *, mode: Literal["sum", "amax"] = "sum"):
        return getattr(torch, mode)(x, axes), -x

    text = 'g (float[n, 3] x) => (y, z) { y, z = acme.Frob<mode = "amax">(x, axes) }'
    module = bridge.to_torch(parse(text, axes=[1]))
    assert_same([*outputs_of(module, X), *run_onnx(exported_onnx(module), X)], [X.max(1), -X] * 2)
    with pytest.raises(bridge.BridgeError, match="mode='median' is not supported"):
        bridge.to_torch(parse(text.replace("amax", "median"), axes=[1]))


def test_a_call_that_bridge_does_not_know_exports_with_an_example():
    bridge.register_op("onnx", "Frob", domain="acme")(lambda x, i: torch.exp2(x))
    module = bridge.to_torch(parse(FROB))
    assert_same(run_onnx(exported_onnx(module, (X, WHOLE)), X, WHOLE), [np.exp2(X)])


def test_it_replaces_one_of_bridges_own():
    bridge.register_op("onnx", "Relu")(lambda x: -x)
    assert_same(outputs_of(bridge.to_torch(parse("g (float[2, 3] x) => (y) { y = Relu(x) }")), X), [-X])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, i: x.sum(), "raised AttributeError"),
        (lambda x, i: x == x, "must return tensors"),
        (lambda x, i: x if x > 0 else -x, "branches on a value"),
        (lambda x, i: torch.squeeze(x), "would depend on a dynamic size"),
        (lambda x: x, "do not fit the op"),
    ],
)
def test_a_fault_in_the_function_names_the_node(function, cause):
    bridge.register_op("onnx", "Frob", domain="acme")(function)
    with pytest.raises(bridge.BridgeError, match=f"acme.Frob at 'mine': .*{cause}"):
        bridge.to_torch(parse(FROB))


def test_tensorflow():
    graph = b"""
        node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "y" op: "Frob" input: "x" attr { key: "gain" value { f: 3 } } }"""
    with pytest.raises(bridge.BridgeError, match="Frob at 'y'"):
        bridge.to_torch(graph)
    bridge.register_op("tf", "Frob")(lambda x, *, gain: torch.tanh(x) * gain)
    assert_same(outputs_of(bridge.to_torch(graph), X), [np.tanh(X) * 3])


def test_tflite_with_custom_options():
    from tests.tflite.models import new_model

    graph = new_model()
    graph.returns(graph.op("Frob", [graph.input("float32", (None, 3))]))
    graph.packed.operators[0].customOptions = [3]
    bridge.register_op("tflite", "Frob")(lambda x: x)
    with pytest.raises(bridge.BridgeError, match="'custom_options' is not supported"):
        bridge.to_torch(graph.pack())
    bridge.register_op("tflite", "Frob")(lambda x, *, custom_options: torch.tanh(x) * custom_options[0])
    assert_same(outputs_of(bridge.to_torch(graph.pack()), X), [np.tanh(X) * 3])


def test_an_unknown_format_or_a_misplaced_domain():
    with pytest.raises(bridge.BridgeError, match="format must be one of"):
        bridge.register_op("keras", "Frob")
    with pytest.raises(bridge.BridgeError, match="only ONNX ops have a domain"):
        bridge.register_op("tf", "Frob", domain="acme")


def test_the_support_table_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs" / "supported_ops.py"))["page"]()
    assert (ROOT / "docs" / "supported-ops.md").read_text() == page, "run: python docs/supported_ops.py"
