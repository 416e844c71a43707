"""Reading ONNX files, cutting their graphs, and saying what is wrong with them."""

import numpy as np
import onnx
import pytest
from onnx import helper

import bridge
from tests.helpers import assert_same, outputs_of
from tests.onnx_models import check_model, normal, parse

TWO_LAYERS = """g (float[n, 3] x) => (float[n, 2] y) {
    hidden = MatMul(x, w1)
    active = Relu(hidden)
    y = MatMul(active, w2) }"""
W1, W2, X = normal(3, 4), normal(4, 2), normal(5, 3)
EXPECTED = [np.maximum(X @ W1, 0) @ W2]


def two_layers(opset=18):
    return parse(TWO_LAYERS, opset, w1=W1, w2=W2)


def save_with_external_data(path):
    onnx.save(two_layers(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


@pytest.mark.parametrize("opset", [7, onnx.defs.onnx_opset_version()])
def test_a_path_bytes_or_the_model_which_stays_unchanged(tmp_path, opset):
    model = two_layers(opset)
    (path := tmp_path / "modèle 1.ONNX.bak").write_bytes(before := model.SerializeToString())
    for source in (path, str(path), before, model):
        module = bridge.to_torch(source)
        assert_same(outputs_of(module, X), EXPECTED)
        module.w1.data.zero_()
    assert model.SerializeToString() == before


def test_nodes_out_of_order_and_initializers_listed_as_inputs():
    model = two_layers()
    model.graph.node.reverse()
    model.graph.input.append(helper.make_tensor_value_info("w1", onnx.TensorProto.FLOAT, [3, 4]))
    assert_same(outputs_of(bridge.to_torch(model), X), EXPECTED)


def test_external_data_also_through_a_download_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    assert_same(outputs_of(bridge.to_torch(save_with_external_data(blobs / "m.onnx")), X), EXPECTED)
    for i, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(i)))
    assert_same(outputs_of(bridge.to_torch(snapshot / "m.onnx"), X), EXPECTED)


def test_external_data_that_cannot_be_read_names_the_cause(tmp_path):
    path = save_with_external_data(tmp_path / "m.onnx")
    with pytest.raises(bridge.BridgeError, match="pass the model's path"):
        bridge.to_torch(path.read_bytes())
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(bridge.BridgeError, match=r"m\.onnx.*weights\.bin' is cut short"):
        bridge.to_torch(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(bridge.BridgeError, match="is missing"):
        bridge.to_torch(path)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "sub/../../weights.bin"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(bridge.BridgeError, match="leaves the model's folder"):
        bridge.to_torch(path)


def test_cutting_at_named_tensors():
    model = two_layers()
    model.graph.node[0].op_type = "Frob"
    model.graph.value_info.append(helper.make_tensor_value_info("hidden", onnx.TensorProto.FLOAT, ["n", 4]))
    module = bridge.to_torch(model, inputs=["hidden"], outputs=["y", "active"])
    assert_same(outputs_of(module, X @ W1), [*EXPECTED, np.maximum(X @ W1, 0)])
    with pytest.raises(bridge.BridgeError, match=r"no tensor 'activ'.*'active'"):
        bridge.to_torch(model, outputs=["activ"])


def test_one_error_lists_every_unsupported_op_attribute_and_type():
    text = """g (float[2] x, string[2] words, bool c) => (y, z, v) {
        [first] a = acme.Frob(x)
        [second] b = Gelu<approximate = "roughly">(a)
        [third] d = Relu<flavour = 1>(b)
        y = If(c) <then_branch = p () => (t) { [inner] t = Grind(d) },
                   else_branch = q () => (e) { e = Neg(d) }>
        [fourth] z = Cast<to = 8>(x)
        v = Identity(words) }"""
    with pytest.raises(bridge.BridgeError) as caught:
        bridge.to_torch(parse(text, opset=20))
    lines = str(caught.value).splitlines()[1:]
    wanted = ["'words': tensors of type string", "acme.Frob at 'first'", "'second': approximate='roughly'"]
    wanted += ["'third': attribute 'flavour'", "Grind at 'inner'", "'fourth': tensors of type string"]
    assert [part in line for part, line in zip(wanted, lines, strict=True)] == [True] * 6


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (two_layers().SerializeToString()[:-40], "cut short"),
        (parse("g (float x) => (y) { y = Add(x, x) }", opset=6), "opset 6.*version_converter"),
        (parse("g (float x) => (y) { a = Add(x, y) y = Relu(a) }"), "cycle"),
        (parse("g (float x) => (y) { y = Add(x, ghost) }"), "'ghost': nothing makes this tensor"),
        (parse("g (float[2] x, float[3] z) => (y) { y = Add(x, z) }"), "Add at 'y'.*2 and 3"),
        ("no/such/file.onnx", "cannot read 'no/such/file.onnx'"),
        (42, "not a int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_model_gets_its_cause(source, cause):
    with pytest.raises(bridge.BridgeError, match=cause):
        bridge.to_torch(source)


@pytest.mark.parametrize(
    "name", ["self", "class", "training", "torch", "x'); import os #\n", "0", "forward", "é", "_device"]
)
def test_names_stay_text(name):
    for renamed in ("x", "w1", "hidden", "y"):
        model = two_layers()
        for item in (*model.graph.input, *model.graph.output, *model.graph.initializer):
            item.name = name if item.name == renamed else item.name
        for node in model.graph.node:
            node.name = name + node.output[0]
            for names in (node.input, node.output):
                names[:] = [name if old == renamed else old for old in names]
        module = check_model(model, [X])
        assert module(**{model.graph.input[0].name: X}).shape == (5, 2)
        assert "import os" not in module.code


def test_a_large_weight_from_a_file_can_be_trained_and_is_checked(tmp_path):
    model = parse("g (float[n] x) => (y) { y = Mul(x, w) }", w=(weight := normal(2**20 + 1)))
    onnx.save(model, path := tmp_path / "m.onnx")
    module = bridge.to_torch(path)
    module.w.data.mul_(2)
    assert_same(
        [*outputs_of(module, weight), *outputs_of(bridge.to_torch(path), weight)], [2 * weight**2, weight**2]
    )
    model.graph.initializer[0].raw_data = bytes(7)
    onnx.save(model, path)
    with pytest.raises(bridge.BridgeError, match="'w': its data does not fit its shape"):
        bridge.to_torch(path)
