"""Hybrid and full-integer layers, and the other ways in which a file stores its weights."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.tflite.models import (
    RELU,
    RELU6,
    SAME,
    VALID,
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


class Integers:
    """Builds a full-integer graph of one dtype."""

    def __init__(self, dtype):
        self.graph, self.dtype, self.limits = new_model(), dtype, np.iinfo(dtype)
        self.x = self.graph.input(dtype, (None, *IMAGE[1:]), **self.grid(4))

    def grid(self, reach, shift=3):
        """For real numbers within about `reach`."""
        zero = {"int8": shift, "uint8": 128 + shift, "int16": 0}[self.dtype]
        return {"scale": 2 * reach / 2**self.limits.bits, "zero": zero}

    def op(self, name, inputs, table=None, **grid):
        return self.graph.op(name, inputs, table, self.graph.tensor(self.dtype, **grid or self.grid(4)))

    def constant(self, array):
        grid = self.grid(
            np.abs(array).max() * 1.1 if self.limits.bits == 8 else np.abs(array).max() * 32768 / 32767
        )
        return self.graph.constant(
            (np.round(array / grid["scale"]) + grid["zero"]).astype(self.dtype), **grid
        )

    def layer(self, name):
        (shape, axis, table), graph = LAYERS[name], self.graph
        values, quantization = int8_weights(normal(*shape) / 3, None if self.dtype == "uint8" else axis)
        if self.dtype == "uint8":
            values, quantization = (values // 2 + 100).astype(np.uint8), quantization | {"zero": 100}
        scale = quantization["scale"] * self.grid(4)["scale"]
        bias = np.round(normal(shape[axis]) / scale).astype(np.int64 if self.dtype == "int16" else np.int32)
        operands = graph.constant(values, **quantization), graph.constant(bias, scale=scale)
        return layer(graph, name, self.x, *operands, table, graph.tensor(self.dtype, **self.grid(9)))

    def unit(self):
        return (
            {"scale": 2.0**-15, "zero": 0}
            if self.dtype == "int16"
            else {"scale": 2.0**-8, "zero": self.limits.min}
        )


def pool(padding, size):
    return options("Pool2D", padding=padding, strideH=2, strideW=2, filterHeight=size, filterWidth=size)


INTEGER_OPS = {
    **{name: lambda q, name=name: q.layer(name) for name in LAYERS},
    "ADD": lambda q: q.op(
        "ADD", [q.x, q.constant(normal(4))], options("Add", potScaleInt16=False), **q.grid(7)
    ),
    "MUL": lambda q: q.op("MUL", [q.x, q.x], **q.grid(9)),
    "MEAN": lambda q: q.op("MEAN", [q.x, ints(1, 2)], options("Reducer"), **q.grid(1)),
    "MAX_POOL_2D": lambda q: q.op("MAX_POOL_2D", [q.x], pool(SAME, 3)),
    "AVERAGE_POOL_2D": lambda q: q.op("AVERAGE_POOL_2D", [q.x], pool(VALID, 3)),
    "AVERAGE_POOL_2D same": lambda q: q.op("AVERAGE_POOL_2D", [q.x], pool(SAME, 3)),
    "PAD": lambda q: q.op("PAD", [q.x, ints([0, 0], [1, 2], [0, 1], [0, 0])]),
    "CONCATENATION": lambda q: q.op(
        "CONCATENATION", [q.x, q.op("RELU", [q.x])], options("Concatenation", axis=3)
    ),
    "PACK": lambda q: q.op("PACK", [q.x, q.op("RELU", [q.x])], options("Pack", valuesCount=2, axis=1)),
    "TRANSPOSE": lambda q: q.op("TRANSPOSE", [q.op("RESHAPE", [q.x, ints(-1, 36, 4)]), ints(0, 2, 1)]),
    "LEAKY_RELU": lambda q: q.op("LEAKY_RELU", [q.x], options("LeakyRelu", alpha=0.2), **q.grid(3)),
    "LOGISTIC": lambda q: q.op("LOGISTIC", [q.x], **q.unit()),
    "TANH": lambda q: q.op("TANH", [q.x], **q.grid(1, shift=0)),
    "SOFTMAX": lambda q: q.op("SOFTMAX", [q.x], options("Softmax", beta=1.0), **q.unit()),
    "QUANTIZE": lambda q: q.op("QUANTIZE", [q.x], **q.grid(2.5)),
}
INT8_OPS = {
    "HARD_SWISH": lambda q: q.op("HARD_SWISH", [q.x]),
    "PRELU": lambda q: q.op("PRELU", [q.x, q.constant(normal(1, 1, 4))]),
    "SQUARED_DIFFERENCE": lambda q: q.op("SQUARED_DIFFERENCE", [q.x, q.constant(normal(4))], **q.grid(20)),
    "BATCH_MATMUL": lambda q: q.op(
        "BATCH_MATMUL", [q.x, q.x], options("BatchMatMul", adjY=True), **q.grid(20)
    ),
    "RESIZE_BILINEAR": lambda q: q.op(
        "RESIZE_BILINEAR", [q.x, ints(9, 9)], options("ResizeBilinear", halfPixelCenters=True)
    ),
    "RESIZE_NEAREST_NEIGHBOR": lambda q: q.op(
        "RESIZE_NEAREST_NEIGHBOR", [q.x, ints(9, 9)], options("ResizeNearestNeighbor")
    ),
    "L2_NORMALIZATION": lambda q: q.op("L2_NORMALIZATION", [q.x], **q.grid(1, shift=0)),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in INTEGER_OPS for dtype in ("int8", "uint8", "int16")),
        *((name, "int8") for name in INT8_OPS),
    ],
)
def test_full_integer(name, dtype):
    q = Integers(dtype)
    content = q.graph.returns((INTEGER_OPS | INT8_OPS)[name](q)).pack()
    x = (
        (normal(*IMAGE) / q.grid(4)["scale"] + q.grid(4)["zero"])
        .clip(q.limits.min, q.limits.max)
        .astype(dtype)
    )
    module, expected = bridge.to_torch(content), LiteRT(content)(x)
    # LiteRT's 16-bit kernels read these from coarse tables.
    steps = 2**15 // 2000 if dtype == "int16" and name in ("LOGISTIC", "TANH", "SOFTMAX") else 1
    assert_within_steps(outputs_of(module, x), expected, steps)
    assert_within_steps(run_onnx(exported_onnx(module), x), expected, steps)
    exported = bridge.to_tflite(module, [x])
    assert schema.TensorType.FLOAT32 not in {
        tensor.type for tensor in unpacked(exported).subgraphs[0].tensors
    }
    assert_within_steps(LiteRT(exported)(x), expected, 0)
    assert_within_steps(LiteRT(exported, xnnpack=True)(x), expected, steps)
    for ports in ("get_input_details", "get_output_details"):
        (ours,), (theirs,) = (getattr(LiteRT(model).interpreter, ports)() for model in (exported, content))
        assert ours["quantization"] == theirs["quantization"]


def test_op_without_an_integer_form_is_reported():
    q, x = Integers("int8"), (normal(*IMAGE) * 30).astype(np.int8)
    content = q.graph.returns(q.op("RESIZE_BILINEAR", [q.x, ints(9, 9)], options("ResizeBilinear"))).pack()
    with pytest.warns(UserWarning, match="no integer form in TFLite, and is computed in float"):
        exported = bridge.to_tflite(bridge.to_torch(content))
    assert_within_steps(LiteRT(exported)(x), LiteRT(content)(x), 1)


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
