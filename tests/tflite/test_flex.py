"""Flex ops, which LiteRT cannot run. TensorFlow gives the expected values."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import bridge
from bridge.frontends.tflite import op_counts
from tests.cli.test_commands import run
from tests.helpers import assert_same, outputs_of, sweep
from tests.tf.formats import X, check_whole
from tests.tf.models import randomised, tf, v1
from tests.tflite.models import LiteRT, ints, new_model, normal, options, schema


def flex(graph, name, inputs, out="float32", **attributes):
    """As the converter writes it: a flexbuffer of two strings, the op's name and its node."""
    node = v1.NodeDef(op=name, input=[""] * len(inputs))
    for key, value in attributes.items():
        is_type = isinstance(value, tf.DType)
        node.attr[key].CopyFrom(v1.AttrValue(**{"type": value.as_datatype_enum} if is_type else {"i": value}))
    builder = flexbuffers.Builder()
    with builder.Vector():
        builder.String(name)
        builder._WriteBlob(node.SerializeToString(), append_zero=True, type_=flexbuffers.Type.STRING)
    results = graph.op(f"Flex{name}", inputs, out=out)
    graph.packed.operators[-1].customOptions = list(builder.Finish())
    return results


def converted(model):
    """With the two settings that TensorFlow's error message asks for."""
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
    converter._experimental_lower_tensor_list_ops = False
    return converter.convert()


@sweep
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_stacked_lstms_from_the_converter(package):
    keras = pytest.importorskip(package)
    layers = [
        keras.layers.LSTM(4, return_sequences=True, recurrent_dropout=0.1),
        keras.layers.LSTM(2, "relu"),
    ]
    model = randomised(keras.Sequential([keras.Input([None, 3]), *layers]))
    content = converted(model)
    assert op_counts(content)["FlexTensorListSetItem"] == 2
    check_whole(module := bridge.to_torch(content), X, model(X).numpy(), cells=2)
    assert bridge.verify(model, module).ok


W, U, B = normal(16, 3), normal(16, 4), normal(16)


def lstm_loop():
    """What the converter makes of Keras 2's LSTM with recurrent dropout, less a second counter."""
    graph, add, mul, shape = new_model(), options("Add"), options("Mul"), options("Shape", outType=2)
    test, body = graph.subgraph(), graph.subgraph()
    kinds = ["int32", "variant", "float32", "float32", "float32"]
    (i, *_), (j, items, h, c, rows) = ([g.input(kind) for kind in kinds] for g in (test, body))
    test.returns(test.op("LESS", [i, np.int32(5)], out="bool"))
    ones = body.op("BROADCAST_TO", [np.float32(1), body.op("SHAPE", [h], shape, "int32")])
    parts = [
        [body.op("GATHER", [rows, j], options("Gather")), W, B],
        [body.op("MUL", [h, ones], mul), U, None],
    ]
    z = body.op("ADD", [body.op("FULLY_CONNECTED", inputs) for inputs in parts], add)
    gates = body.op("SPLIT", [np.int32(1), z], options("Split", numSplits=4), ["float32"] * 4)
    enter, forget, new, show = (body.op("TANH" if k == 2 else "LOGISTIC", [x]) for k, x in enumerate(gates))
    c = body.op("ADD", [body.op("MUL", pair, mul) for pair in ([forget, c], [enter, new])], add)
    h = body.op("MUL", [show, body.op("TANH", [c])], mul)
    items = flex(body, "TensorListSetItem", [items, j, h], "variant", element_dtype=tf.float32)
    body.returns(body.op("ADD", [j, np.int32(1)], add, "int32"), items, h, c, rows)
    x = graph.input(shape=(None, 5, 3))
    batch = graph.op("GATHER", [graph.op("SHAPE", [x], shape, "int32"), ints(0)], options("Gather"), "int32")
    sizes = graph.op("CONCATENATION", [batch, ints(4)], options("Concatenation"), "int32")
    zeros, x = graph.op("FILL", [sizes, np.float32(0)]), graph.op("TRANSPOSE", [x, ints(1, 0, 2)])
    table = schema.WhileOptionsT(condSubgraphIndex=1, bodySubgraphIndex=2)
    results = graph.op("WHILE", [np.int32(0), new_list(graph, 5), zeros, zeros, x], table, kinds)
    return graph.returns(stacked(graph, results[1])).pack()


def test_a_loop_over_a_list_is_fused_and_written_without_flex(tmp_path):
    (path := tmp_path / "lstm_model.tflite").write_bytes(lstm_loop())
    layer = pytest.importorskip("keras").layers.LSTM(4, return_sequences=True)
    layer.build(X.shape)
    layer.set_weights([W.T, U.T, B])
    check_whole(bridge.to_torch(path), X, layer(X).numpy().swapaxes(0, 1))
    assert run("inspect", path, "--json")["ops"]["FlexTensorListSetItem"] == 1
    assert "Not checked: this LiteRT cannot run Flex ops" in run("convert", path, tmp_path / "out.tflite")
    assert not any("Flex" in name for name in op_counts(tmp_path / "out.tflite"))
    assert "cannot run Flex ops" in run("verify", path, tmp_path / "out.tflite", code=3)


def test_ops_with_attributes_and_several_results():
    graph = new_model()
    x = flex(graph, "Roll", [graph.input(shape=(None, 5, 3)), ints(2), ints(1)], T=tf.float32)
    _, second = flex(graph, "Unpack", [flex(graph, "Erf", [x])], ["float32"] * 2, num=2, axis=0)
    module = bridge.to_torch(graph.returns(graph.op("TANH", [second])).pack())
    expected = [tf.tanh(tf.math.erf(tf.roll(X, 2, 1)))[1]]
    assert_same(outputs_of(module, X), expected)
    assert_same(LiteRT(bridge.to_tflite(module, X))(X), expected)


def new_list(graph, length):
    return flex(graph, "TensorListReserve", [ints(-1), np.int32(length)], "variant", element_dtype=tf.float32)


def stacked(graph, items):
    return flex(graph, "TensorListStack", [items, ints(-1)], element_dtype=tf.float32)


def filling_loop(length, position):
    """Writes row i of the input at `position(body, i)`, for i of 0, 1 and 2."""
    graph = new_model()
    test, body = graph.subgraph(), graph.subgraph()
    (i, *_), (j, items, rows) = (
        [g.input(kind) for kind in ("int32", "variant", "float32")] for g in (test, body)
    )
    test.returns(test.op("LESS", [i, np.int32(3)], out="bool"))
    row = body.op("GATHER", [rows, j], options("Gather"))
    items = flex(
        body, "TensorListSetItem", [items, position(body, j), row], "variant", element_dtype=tf.float32
    )
    body.returns(body.op("ADD", [j, np.int32(1)], options("Add"), "int32"), items, rows)
    inputs = [np.int32(0), new_list(graph, length), graph.input(shape=(3, 4))]
    table = schema.WhileOptionsT(condSubgraphIndex=1, bodySubgraphIndex=2)
    return graph.returns(stacked(graph, graph.op("WHILE", inputs, table, ["int32", "variant", "float32"])[1]))


@pytest.mark.parametrize(
    ("length", "position", "rows"),
    [
        (3, lambda body, i: i, [0, 1, 2]),
        (4, lambda body, i: i, [0, 1, 2, None]),
        (1, lambda body, i: np.int32(0), [2]),
        (2, lambda body, i: np.int32(0), [2, None]),
        (3, lambda body, i: body.op("SUB", [np.int32(2), i], options("Sub"), "int32"), [2, 1, 0]),
        (2, lambda body, i: i, None),
    ],
    ids=["each step", "some left", "last step", "one place", "backwards", "too short"],
)
def test_a_loop_that_fills_a_list(length, position, rows):
    module, x = bridge.to_torch(filling_loop(length, position).pack()), normal(3, 4)
    if rows is None:
        with pytest.raises(IndexError):
            module(x)
    else:
        assert_same(outputs_of(module, x), [np.stack([0 * x[0] if i is None else x[i] for i in rows])])


def test_a_branch_that_writes_a_list():
    graph = new_model()
    for place in range(2):
        branch = graph.subgraph()
        inputs = [branch.input("variant"), np.int32(place), branch.input()]
        branch.returns(flex(branch, "TensorListSetItem", inputs, "variant", element_dtype=tf.float32))
    inputs = [graph.input("bool"), new_list(graph, 2), graph.input(shape=(3,))]
    table = schema.IfOptionsT(thenSubgraphIndex=1, elseSubgraphIndex=2)
    module = bridge.to_torch(graph.returns(stacked(graph, graph.op("IF", inputs, table, "variant"))).pack())
    x = normal(3)
    assert_same(outputs_of(module, np.True_, x), [np.stack([x, 0 * x])])
    assert_same(outputs_of(module, np.False_, x), [np.stack([0 * x, x])])


def test_each_op_that_cannot_be_converted_is_named():
    graph = new_model()
    x = flex(graph, "WriteFile", [graph.input(shape=(3,))], graph.tensor(name="first"))
    x = flex(graph, "Erf", [x], graph.tensor(name="second"), gain=2)
    x = flex(graph, "While", [x], graph.tensor(name="third"))
    assert list(map(str, bridge.inspect(graph.returns(x).pack()).unsupported)) == [
        "FlexWriteFile at 'first': the op is not supported",
        "FlexErf at 'second': attribute 'gain' is not supported",
        "FlexWhile at 'third': it calls TensorFlow functions, which the file does not hold",
    ]
