"""Hybrid layers, and the other ways in which a file stores its weights."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import bridge
from tests.helpers import assert_same, outputs_of
from tests.tflite.models import (
    RELU,
    RELU6,
    SAME,
    LiteRT,
    assert_within_steps,
    check_both_ways,
    check_import,
    dequantised,
    int8_weights,
    ints,
    new_model,
    normal,
    op_counts,
    options,
    unpacked,
)

IMAGE = (2, 6, 6, 4)
WINDOW = {"padding": SAME, "strideH": 2, "strideW": 2}
# The weight's shape, its axis of output channels, and the options.
LAYERS = {
    "FULLY_CONNECTED": ((5, 4), 0, options("FullyConnected", keepNumDims=True, fusedActivationFunction=RELU)),
    "CONV_2D": ((5, 3, 3, 4), 0, options("Conv2D", fusedActivationFunction=RELU6, **WINDOW)),
    "DEPTHWISE_CONV_2D": ((1, 3, 3, 8), 3, options("DepthwiseConv2D", depthMultiplier=2, **WINDOW)),
    "TRANSPOSE_CONV": ((5, 3, 3, 4), 0, options("TransposeConv", **WINDOW)),
}


def layer(graph, name, x, weight, bias, table, out="float32"):
    inputs = [ints(2, 12, 12, 5), weight, x, bias] if name == "TRANSPOSE_CONV" else [x, weight, bias]
    return graph.op(name, inputs, table, out)


def hybrid_layer(name, per_channel, table=None):
    graph, (shape, axis, usual) = new_model(), LAYERS[name]
    values, quantization = int8_weights(normal(*shape), axis if per_channel else None)
    weight = graph.constant(values, **quantization)
    return graph.returns(
        layer(graph, name, graph.input(shape=IMAGE), weight, normal(shape[axis]), table or usual)
    ).pack()


def int8_bytes(content):
    model = unpacked(content)
    stored = (t for t in model.subgraphs[0].tensors if t.type == schema.TensorType.INT8 and t.buffer)
    return sum(len(model.buffers[tensor.buffer].data) for tensor in stored)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_hybrid_weights_in_float(name, per_channel):
    content = hybrid_layer(name, per_channel)
    module, exported = check_both_ways(content, [normal(*IMAGE)], reference=dequantised(content))
    kept = sum(x.numel() for x in module.state_dict().values() if x.dtype == torch.int8)
    assert kept == int8_bytes(exported) == int8_bytes(content)


@pytest.mark.parametrize(
    ("name", "per_channel", "table"),
    [
        *((name, True, None) for name in LAYERS),
        ("CONV_2D", False, None),
        ("FULLY_CONNECTED", False, None),
        ("FULLY_CONNECTED", False, options("FullyConnected", asymmetricQuantizeInputs=True)),
    ],
)
def test_hybrid_kernel(name, per_channel, table):
    content, x = hybrid_layer(name, per_channel, table), normal(*IMAGE)
    exported = bridge.to_tflite(check_import(content, [x], compute="int8"))
    assert_same(LiteRT(exported)(x), LiteRT(content)(x))
    assert op_counts(exported)["DEQUANTIZE"] == (name == "TRANSPOSE_CONV")


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_batch_matmul(asymmetric):
    graph, (values, quantization) = new_model(), int8_weights(normal(4, 5))
    inputs = [graph.input(shape=(2, 6, 4)), graph.constant(values, **quantization)]
    y = graph.op("BATCH_MATMUL", inputs, options("BatchMatMul", asymmetricQuantizeInputs=asymmetric))
    check_import(graph.returns(y).pack(), [normal(2, 6, 4)], compute="int8")


@pytest.mark.parametrize("axis", [None, 0])
def test_int8_embedding(axis):
    graph, (values, quantization) = new_model(), int8_weights(normal(7, 4), axis)
    y = graph.op("EMBEDDING_LOOKUP", [graph.input("int32", (None,)), graph.constant(values, **quantization)])
    _, exported = check_both_ways(graph.returns(y).pack(), [ints(6, 0, 3)])
    assert int8_bytes(exported) == values.size


def dense_model(stored):
    """`stored(graph)` gives a [4, 8] weight."""
    graph = new_model()
    inputs = [graph.input(shape=(None, 8)), stored(graph), None]
    return graph.returns(graph.op("FULLY_CONNECTED", inputs, options("FullyConnected"))).pack()


def test_float16_weights():
    content = dense_model(
        lambda graph: graph.op(
            "DEQUANTIZE", [normal(4, 8).astype(np.float16)], out=graph.tensor(shape=(4, 8))
        )
    )
    module, _ = check_both_ways(content, [normal(3, 8)])
    assert [(x.dtype, x.shape) for x in module.parameters()] == [(torch.float32, (4, 8))]


@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("int8", -5), ("uint8", 131)])
def test_weights_behind_dequantize(dtype, zero):
    def stored(graph):
        integers = graph.constant((normal(4, 8) * 30 + zero).astype(dtype), scale=0.02, zero=zero)
        return graph.op("DEQUANTIZE", [integers], out=graph.tensor(shape=(4, 8)))

    _, exported = check_both_ways(dense_model(stored), [normal(3, 8)], compute="int8")
    assert int8_bytes(exported) == 32


def test_int4_weights():
    values = np.arange(32).reshape(4, 8) * 5 % 15 - 7
    packed = (values.reshape(-1, 2) % 16 @ [1, 16]).astype(np.uint8)
    content = dense_model(lambda graph: graph.constant(packed, dtype="int4", shape=(4, 8), scale=0.1))
    check_import(
        content, [normal(3, 8)], reference=dense_model(lambda graph: (values * 0.1).astype(np.float32))
    )


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("densified", [False, True])
def test_sparse_weights(block, densified):
    present = np.array([[1, 0], [0, 0], [1, 1], [0, 1]], bool).repeat(4 // block, 1)
    blocks = normal(4, 8 // block, block)

    def vector(values):
        return schema.Int32VectorT(values=list(values))

    def stored(graph):
        ref, kind = graph.constant(blocks[present], shape=(4, 8)), schema.SparseIndexVector.Int32Vector
        rows = schema.DimensionMetadataT(
            format=schema.DimensionType.SPARSE_CSR,
            arraySegmentsType=kind,
            arraySegments=vector([0, *present.sum(1).cumsum()]),
            arrayIndicesType=kind,
            arrayIndices=vector(present.nonzero()[1]),
        )
        levels = [schema.DimensionMetadataT(denseSize=4), rows, schema.DimensionMetadataT(denseSize=block)]
        count = 2 if block == 1 else 3
        graph.packed.tensors[ref.index].sparsity = schema.SparsityParametersT(
            traversalOrder=list(range(count)), blockMap=[1] * (count - 2), dimMetadata=levels[:count]
        )
        return graph.op("DENSIFY", [ref], out=graph.tensor(shape=(4, 8))) if densified else ref

    dense = dense_model(lambda graph: (blocks * present[..., None]).reshape(4, 8))
    assert_same(LiteRT(dense_model(stored))(normal(3, 8)), LiteRT(dense)(normal(3, 8)))
    check_import(dense_model(stored), [normal(3, 8)])


def test_float_ends_around_an_integer_model():
    graph = new_model()
    x = graph.op("QUANTIZE", [graph.input(shape=IMAGE)], out=graph.tensor("int8", scale=0.031, zero=3))
    y = graph.op("DEQUANTIZE", [graph.op("RELU", [x], out=graph.tensor("int8", scale=0.031, zero=3))])
    _, exported = check_both_ways(graph.returns(y).pack(), [normal(*IMAGE)])
    assert op_counts(exported) == {"QUANTIZE": 1, "RELU": 1, "DEQUANTIZE": 1}


def test_a_scale_of_zero_means_zeros():
    """TFLiteConverter's 16x8 files give one to an unrolled LSTM's first state."""
    g = new_model()
    x, zeros = g.input("int16", (2, 3), scale=0.01), g.constant(np.zeros((2, 3), np.int16), scale=0.0)
    y = g.op("ADD", [x, zeros], options("Add"), g.tensor("int16", scale=0.02))
    content, inputs = g.returns(y).pack(), np.int16([[0, 2, -4], [100, -3000, 32000]])
    assert_within_steps(outputs_of(bridge.to_torch(content), inputs), [inputs // 2], 0)
