"""Past the limits of docs/limits.md, a small file is refused quickly and in little memory."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.bad_input.capped import outcomes
from tests.onnx_models import parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps need Linux")
NODES, DEPTH, SIZE = "more than 1,000,000 nodes", "more than 32 deep", "past the limit"


def assert_outcomes(folder, cases, *libraries):
    paths = [folder / str(i) for i in range(len(cases))]
    for path, (content, _) in zip(paths, cases, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    for outcome, (_, wanted) in zip(outcomes(paths, *libraries), cases, strict=True):
        assert wanted in outcome


def onnx_calls(depth, width):
    """Each function calls the one before it `width` times."""
    model = parse(f"g (float[2] x) => (y) {{ y = own.f{depth}(x) }}")
    model.opset_import.append(helper.make_opsetid("own", 1))
    for i in range(1, depth + 1):
        op, domain = (f"f{i - 1}", "own") if i > 1 else ("Tanh", "")
        nodes = [helper.make_node(op, [f"v{k}"], [f"v{k + 1}"], domain=domain) for k in range(width)]
        model.functions.append(
            helper.make_function("own", f"f{i}", ["v0"], [f"v{width}"], nodes, model.opset_import)
        )
    return model


def test_onnx(tmp_path):
    flat = parse("g (float[2] x) => (y) { y = Tanh(x) }").SerializeToString()
    flat += (
        onnx.ModelProto(graph={"node": [{"op_type": "Tanh"}]}).SerializeToString() * 1_000_000
    )  # these merge
    sparse = parse("g (float[1] x) => (y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(np.ones(1, "f"), "w"), numpy_helper.from_array(np.zeros(1, int))
    sparse.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 31]))
    hollow = parse("g (float[1] x) => (y) { y = Add(x, w) }", w=np.ones(1, "f"))
    hollow.graph.initializer[0].dims[0] = 1 << 34
    filled = "g (float[1] x) => (y) { w = ConstantOfShape(s) y = Add(x, w) }"
    cases = [
        (flat, NODES),
        (onnx_calls(20, 10), NODES),
        (onnx_calls(33, 1), DEPTH),
        (onnx_calls(32, 1), "converted"),
        (parse(f"g (float[{1 << 36}, 2] x) => (y) {{ y = Tanh(x) }}"), SIZE),
        (parse(filled, s=[1 << 20, 1 << 20]), SIZE),
        (parse(filled, s=[1 << 18, 1 << 18]), "converted"),
        (sparse, SIZE),
        (hollow, "does not fit its shape"),
    ]
    assert_outcomes(tmp_path, cases)


def test_tflite(tmp_path):
    pytest.importorskip("ai_edge_litert")
    from tests.tflite.models import new_model, options

    def branches(depth):
        main = g = new_model()
        (leaf := g.subgraph()).returns(leaf.input(shape=[2]))
        for _ in range(depth):
            inner = g.subgraph()
            table = options("If", thenSubgraphIndex=inner.index, elseSubgraphIndex=leaf.index)
            g.returns(g.op("IF", [np.array([True]), g.input(shape=[2])], table))
            g = inner
        g.returns(g.op("TANH", [g.input(shape=[2])]))
        return main.pack()

    large, hollow = new_model(), new_model()
    large.returns(large.op("TANH", [large.input(shape=[1 << 30, 1 << 30])]))
    hollow.returns(
        hollow.op("ADD", [hollow.input(shape=[1]), hollow.constant(np.ones(1, "f"), shape=[1 << 30])])
    )
    cases = [
        (branches(33), DEPTH),
        (branches(32), "converted"),
        (large.pack(), SIZE),
        (hollow.pack(), "holds only"),
    ]
    assert_outcomes(tmp_path, cases)


def test_tensorflow(tmp_path):
    pytest.importorskip("tensorflow")

    def graph(size, op, library=""):
        shape = f'attr {{ key: "shape" value {{ shape {{ dim {{ size: {size} }} }} }} }}'
        dtype = 'attr { key: "dtype" value { type: DT_FLOAT } }'
        x = f'node {{ name: "x" op: "Placeholder" {dtype} {shape} }}'
        return f'{x} node {{ name: "y" op: "{op}" input: "x" }} library {{ {library} }}'.encode()

    def calls(depth, width):
        library = ""
        for i in range(1, depth + 1):
            op, names = f"f{i - 1}" if i > 1 else "Tanh", ["x", *(f"v{k}:y:0" for k in range(width))]
            body = " ".join(
                f'node_def {{ name: "v{k}" op: "{op}" input: "{names[k]}" }}' for k in range(width)
            )
            ports = 'input_arg { name: "x" type: DT_FLOAT } output_arg { name: "y" type: DT_FLOAT }'
            library += f'function {{ signature {{ name: "f{i}" {ports} }} {body} '
            library += f'ret {{ key: "y" value: "{names[-1]}" }} }}'
        return graph(2, f"f{depth}", library)

    cases = [
        (calls(20, 10), NODES),
        (calls(33, 1), DEPTH),
        (calls(32, 1), "converted"),
        (graph(1 << 40, "Tanh"), SIZE),
    ]
    assert_outcomes(tmp_path, cases, "tensorflow")
