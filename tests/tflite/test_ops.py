"""Each builtin op against LiteRT: imported, and then exported again, with fixed and with dynamic sizes."""

from dataclasses import dataclass

import numpy as np
import pytest

import bridge
from bridge.frontends.tflite.ops import op as table
from tests.helpers import assert_types_hold, outputs_of
from tests.tflite.models import (
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    VALID,
    LiteRT,
    check_both_ways,
    ints,
    new_model,
    normal,
    options,
)


@dataclass
class Fed:
    """An input of the model. Any other operand is a constant."""

    array: np.ndarray
    dynamic: tuple = ()  # the axes that may be declared dynamic


@dataclass
class Case:
    name: str
    operands: list
    table: object = None
    out: object = "float32"


def fed(*shape, dynamic=(0,), seed=None):
    return Fed(normal(*shape, seed=seed), dynamic)


X, Y, ROW = fed(2, 3, 4, dynamic=(0, 1)), fed(2, 3, 4, dynamic=(0, 1), seed=1), normal(4)
POSITIVE = Fed(np.abs(X.array) + 0.1, (0,))
HALVES = Fed(np.arange(-6, 7, dtype=np.float32) / 2, (0,))
WHOLE, DIVISORS = Fed(ints(-7, -6, -1, 0, 5, 7), (0,)), ints(2, -4, 3, 5, -2, 7)
FLAGS, OTHER_FLAGS = Fed(X.array > 0, (0,)), Fed(Y.array > 0, (0,))
IMAGE, VOLUME = fed(2, 7, 6, 4, dynamic=(0, 1, 2)), fed(2, 4, 5, 4, 3, dynamic=(0, 1))
SEGMENTS = ints(2, 0, -1, 2, 0)
BOXES = Fed(normal(12, 4) * 0.15 + np.float32([0.2, 0.2, 0.7, 0.7]), (0,)), fed(12)
ONE, PADS = np.float32(1.5), ints([0, 0], [2, 1], [1, 3])


def window(kind, padding, stride=(1, 1), **more):
    return options(kind, padding=padding, strideH=stride[0], strideW=stride[1], **more)


def pool(padding, stride, **more):
    return window("Pool2D", padding, stride, filterHeight=3, filterWidth=2, **more)


def volume(padding, **more):
    return window("Conv3D", padding, (2, 1), strideD=2, **more)


def strided(begin, end, strides, **masks):
    return Case(
        "STRIDED_SLICE", [X, ints(*begin), ints(*end), ints(*strides)], options("StridedSlice", **masks)
    )


UNARY = "ABS COS ELU EXP HARD_SWISH LOGISTIC LOG_SOFTMAX NEG SIN SQUARE TANH"
UNARY += " RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1"
COMPARISONS = "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
CASES = [
    *(Case(name, [Fed(X.array * 3, (0,))]) for name in [*UNARY.split(), "ZEROS_LIKE", "L2_NORMALIZATION"]),
    *(Case(name, [POSITIVE]) for name in ("LOG", "SQRT", "RSQRT")),
    *(Case(name, [HALVES]) for name in ("CEIL", "FLOOR", "ROUND", "SIGN")),
    *(Case(name, [WHOLE], out="int32") for name in ("ABS", "NEG", "SIGN")),
    *(
        Case(name, [X, ROW])
        for name in ["ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU"]
    ),
    *(Case(name, [X, Y]) for name in ("FLOOR_DIV", "FLOOR_MOD", "ATAN2")),
    *(
        Case(name, [WHOLE, DIVISORS], out="int32")
        for name in ["ADD", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR"]
    ),
    *(Case(name, [WHOLE, ints(0)], out="bool") for name in COMPARISONS.split()),
    *(Case(name, [FLAGS, OTHER_FLAGS], out="bool") for name in ("LOGICAL_AND", "LOGICAL_OR")),
    Case("LOGICAL_NOT", [FLAGS], out="bool"),
    Case("RIGHT_SHIFT", [WHOLE, ints(1, 40, -3, 2, 1, 0)], out="int32"),
    Case("POW", [POSITIVE, ROW]),
    Case("ADD", [X, Y], options("Add", fusedActivationFunction=RELU)),
    Case("MUL", [X, Y], options("Mul", fusedActivationFunction=RELU_N1_TO_1)),
    Case("SUB", [WHOLE, DIVISORS], options("Sub", fusedActivationFunction=RELU6), "int32"),
    Case("ADD_N", [X, Y, X]),
    Case("LEAKY_RELU", [X], options("LeakyRelu", alpha=0.3)),
    *(Case("GELU", [X], options("Gelu", approximate=flag)) for flag in (False, True)),
    Case("SOFTMAX", [X], options("Softmax", beta=0.7)),
    Case("SELECT", [Fed(np.array([True, False])), X, Y]),
    Case("SELECT_V2", [FLAGS, X, ROW]),
    *(Case("CAST", [HALVES], out=dtype) for dtype in ("int32", "int64", "bool")),
    Case("CAST", [FLAGS]),
    Case("BITCAST", [X], out="int32"),
    Case("FAKE_QUANT", [X], options("FakeQuant", min=-0.7, max=1.1, numBits=4)),
    Case("BUCKETIZE", [HALVES], options("Bucketize", boundaries=[-1.0, 0.2, 2.0]), "int32"),
    # Along axes
    *(
        Case(name, [X, ints(-1, 0)], options("Reducer", keepDims=keep))
        for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for keep in (False, True)
    ),
    *(Case(name, [FLAGS, ints(0)], options("Reducer"), "bool") for name in ("REDUCE_ANY", "REDUCE_ALL")),
    Case("MEAN", [WHOLE, ints(0)], options("Reducer"), "int32"),
    Case("ARG_MAX", [X, ints(1)], options("ArgMax", outputType=2), "int32"),
    Case("ARG_MIN", [X, ints(-1)], options("ArgMin", outputType=4), "int64"),
    *(
        Case("CUMSUM", [X, np.int32(1)], options("Cumsum", exclusive=flag, reverse=flag))
        for flag in (False, True)
    ),
    Case("UNIQUE", [Fed(ints(4, 1, 4, -2, 1), (0,))], options("Unique", idxOutType=2), ["int32", "int32"]),
    Case("NON_MAX_SUPPRESSION_V4", [*BOXES, np.int32(9), *np.float32([0.5, -1])], out=["int32", "int32"]),
    Case(
        "NON_MAX_SUPPRESSION_V5",
        [*BOXES, np.int32(9), *np.float32([0.6, 0.1, 0.4])],
        out=["int32", "float32", "int32"],
    ),
    Case("TOPK_V2", [Fed(np.round(X.array), (0,)), np.int32(3)], out=["float32", "int32"]),
    Case("SEGMENT_SUM", [fed(5, 2, dynamic=()), ints(0, 0, 1, 2, 2)]),
    *(
        Case(f"UNSORTED_SEGMENT_{how}", [fed(5, 2, dynamic=()), Fed(SEGMENTS), np.int32(4)])
        for how in ("SUM", "PROD", "MAX", "MIN")
    ),
    Case(
        "LOCAL_RESPONSE_NORMALIZATION",
        [IMAGE],
        options("LocalResponseNormalization", radius=1, bias=1.5, alpha=0.3, beta=0.75),
    ),
    # Movement
    Case("SHAPE", [X], options("Shape", outType=2), "int32"),
    Case("RANK", [X], out="int32"),
    Case("FILL", [Fed(ints(2, 3)), ONE]),
    Case("RANGE", [np.int32(7), Fed(np.int32(-2)), np.int32(-2)], out="int32"),
    Case("RANGE", [np.float32(0.5), Fed(np.float32(3)), np.float32(0.75)]),
    Case("RESHAPE", [X, ints(-1, 2)]),
    Case("RESHAPE", [X, Fed(ints(4, -1))]),
    Case("RESHAPE", [X], options("Reshape", newShape=[6, -1])),
    Case("EXPAND_DIMS", [X, np.int32(-2)]),
    *(Case("SQUEEZE", [fed(2, 1, 3, 1)], options("Squeeze", squeezeDims=axes)) for axes in ([], [-1])),
    Case("TRANSPOSE", [X, ints(2, 0, 1)]),
    Case("CONCATENATION", [X, Y], options("Concatenation", axis=-2)),
    Case("PACK", [X, Y], options("Pack", valuesCount=2, axis=-1)),
    Case("UNPACK", [X], options("Unpack", num=3, axis=1), ["float32"] * 3),
    Case("SPLIT", [np.int32(-1), X], options("Split", numSplits=2), ["float32"] * 2),
    Case("SPLIT_V", [X, ints(1, -1), np.int32(1)], options("SplitV", numSplits=2), ["float32"] * 2),
    Case("SLICE", [X, ints(0, 1, 2), ints(-1, 2, 1)]),
    Case("SLICE", [X, Fed(ints(0, 1, 2)), Fed(ints(-1, 2, 1))]),
    strided([0, 2, -1], [9, 0, -9], [1, -1, -2]),
    strided([1, -1, 1], [0, 0, 0], [1, 1, 2], beginMask=1, endMask=5, shrinkAxisMask=2),
    strided([0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    strided([0, 1, 1], [1, 2, 2], [1, 1, 1], offset=True),
    Case("DYNAMIC_UPDATE_SLICE", [X, normal(1, 2, 4), Fed(ints(1, 5, -1))]),
    Case("BROADCAST_TO", [fed(3, 1, dynamic=()), ints(2, 3, 4)]),
    Case("BROADCAST_ARGS", [Fed(ints(1, 3)), Fed(ints(2, 4, 1))], out="int32"),
    Case("TILE", [X, ints(2, 1, 3)]),
    Case("PAD", [X, PADS]),
    Case("PADV2", [X, PADS, ONE]),
    *(Case("MIRROR_PAD", [X, PADS], options("MirrorPad", mode=mode)) for mode in (0, 1)),
    Case("REVERSE_V2", [X, ints(1)]),
    Case("REVERSE_SEQUENCE", [X, Fed(ints(3, 2))], options("ReverseSequence", seqDim=2, batchDim=0)),
    Case("GATHER", [X, Fed(ints([2, 0], [1, 1]))], options("Gather", axis=1)),
    Case("GATHER", [X, Fed(ints([2, 0], [3, 1]))], options("Gather", axis=2, batchDims=1)),
    Case("GATHER_ND", [X, Fed(ints([1, 2], [0, 0], [1, 1]))]),
    Case("EMBEDDING_LOOKUP", [Fed(ints(2, 0, 2), (0,)), normal(3, 4)]),
    Case("SCATTER_ND", [Fed(ints([1], [3], [1])), fed(3, 2, dynamic=()), ints(4, 2)]),
    Case(
        "SPARSE_TO_DENSE", [Fed(ints([0, 1], [2, 0])), ints(3, 2), normal(2), ONE], options("SparseToDense")
    ),
    *(
        Case(
            "ONE_HOT",
            [Fed(ints([0, -1], [2, 3]), (0,)), np.int32(3), ONE, -ONE],
            options("OneHot", axis=axis),
        )
        for axis in (-1, 0, 1)
    ),
    Case("WHERE", [FLAGS], out="int64"),
    Case("MATRIX_DIAG", [X]),
    *(Case("MATRIX_SET_DIAG", [fed(2, *shape), normal(2, 3)]) for shape in ((3, 4), (4, 3))),
    Case("SPACE_TO_DEPTH", [fed(2, 4, 6, 3)], options("SpaceToDepth", blockSize=2)),
    Case("DEPTH_TO_SPACE", [IMAGE], options("DepthToSpace", blockSize=2)),
    Case("SPACE_TO_BATCH_ND", [IMAGE, ints(2, 3), ints([1, 0], [1, 2])]),
    Case("BATCH_TO_SPACE_ND", [fed(6, 2, 3, 2), ints(3, 2), ints([1, 0], [1, 2])]),
    # Layers
    Case("FULLY_CONNECTED", [X, normal(5, 4), normal(5)], options("FullyConnected", keepNumDims=True)),
    Case(
        "FULLY_CONNECTED", [X, normal(5, 12), None], options("FullyConnected", fusedActivationFunction=RELU)
    ),
    Case("FULLY_CONNECTED", [X, fed(5, 4), None], options("FullyConnected")),
    Case("BATCH_MATMUL", [X, Y], options("BatchMatMul", adjY=True)),
    Case("BATCH_MATMUL", [X, normal(3, 5)], options("BatchMatMul", adjX=True)),
    *(
        case
        for padding in (SAME, VALID)
        for case in (
            Case("CONV_2D", [IMAGE, normal(5, 3, 2, 4), normal(5)], window("Conv2D", padding, (2, 1))),
            Case(
                "CONV_2D",
                [IMAGE, normal(6, 2, 3, 2), normal(6)],
                window("Conv2D", padding, dilationHFactor=3),
            ),
            Case(
                "DEPTHWISE_CONV_2D",
                [IMAGE, normal(1, 3, 3, 8), normal(8)],
                window("DepthwiseConv2D", padding, (2, 2), depthMultiplier=2, fusedActivationFunction=RELU6),
            ),
            Case("CONV_3D", [VOLUME, normal(2, 3, 2, 3, 4), normal(4)], volume(padding, dilationWFactor=2)),
            *(Case(f"{kind}_POOL_2D", [IMAGE], pool(padding, (2, 1))) for kind in ("MAX", "AVERAGE", "L2")),
        )
    ),
    *(
        Case(
            "TRANSPOSE_CONV",
            [ints(2, *size, 3), normal(3, 3, 2, 4), fed(2, 3, 2, 4, dynamic=()), normal(3)],
            window("TransposeConv", padding, (2, 3)),
        )
        for padding, size in ((SAME, (6, 6)), (SAME, (5, 4)), (VALID, (7, 5)), (VALID, (8, 7)))
    ),
    Case(
        "CONV_3D_TRANSPOSE",
        [ints(2, 8, 10, 4, 2), normal(3, 2, 2, 2, 3), Fed(VOLUME.array), normal(2)],
        volume(SAME),
    ),
    *(
        Case(name, [IMAGE, ints(*size)], options(kind, alignCorners=corners, halfPixelCenters=centres))
        for name, kind in (
            ("RESIZE_BILINEAR", "ResizeBilinear"),
            ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"),
        )
        for corners, centres in ((False, False), (True, False), (False, True))
        for size in ((10, 4), (14, 12))
    ),
]


def build(case, dynamic):
    graph, operands = new_model(), []
    for operand in case.operands:
        if isinstance(operand, Fed):
            shape = [
                None if dynamic and i in operand.dynamic else n for i, n in enumerate(operand.array.shape)
            ]
            operand = graph.input(operand.array.dtype, shape)
        operands.append(operand)
    results = graph.op(case.name, operands, case.table, case.out)
    return graph.returns(*(results if isinstance(results, list) else [results])).pack()


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_op(case, dynamic):
    inputs = [operand.array for operand in case.operands if isinstance(operand, Fed)]
    module, _ = check_both_ways(
        build(case, dynamic), inputs, inputs, gradients={"singular": case.name == "SQRT"}
    )
    assert_types_hold(module, *inputs)


@pytest.mark.parametrize("part", ["REAL", "IMAG", "COMPLEX_ABS"])
@pytest.mark.parametrize("lengths", [(1, 8), (4, 4), (2, 16)])
def test_fourier_transform(lengths, part):
    graph = new_model()
    spectrum = graph.op("RFFT2D", [graph.input(shape=(None, 3, 8)), ints(*lengths)], out="complex64")
    check_both_ways(graph.returns(graph.op(part, [spectrum])).pack(), [normal(2, 3, 8)], [normal(1, 3, 8)])


@pytest.mark.parametrize(
    ("name", "mean", "deviation"), [("RANDOM_UNIFORM", 0.5, 12**-0.5), ("RANDOM_STANDARD_NORMAL", 0, 1)]
)
def test_random_numbers(name, mean, deviation):
    graph, shape = new_model(), ints(400, 500)
    module = bridge.to_torch(
        graph.returns(graph.op(name, [graph.input("int32", (2,))], options("Random"))).pack()
    )
    for run in (lambda x: outputs_of(module, x), LiteRT(bridge.to_tflite(module), xnnpack=True)):
        (first,), (second,) = run(shape), run(shape)
        assert first.shape == (400, 500)
        assert not np.array_equal(first, second)
        np.testing.assert_allclose(
            [first.mean(), first.std()], [mean, deviation], atol=0.02
        )  # 9 standard errors


def test_multinomial():
    graph, shares = new_model(), np.float32([[0.1, 0.6, 0.3]])
    draws = graph.op("MULTINOMIAL", [graph.input(shape=(1, 3)), np.int32(20000)], options("Random"), "int64")
    source = graph.returns(draws).pack()
    module = bridge.to_torch(source)
    for run in (LiteRT(source), lambda x: outputs_of(module, x), LiteRT(bridge.to_tflite(module))):
        (y,) = run(np.log(shares) + 2)
        assert (y.shape, y.dtype) == ((1, 20000), np.int64)
        np.testing.assert_allclose(np.bincount(y[0]) / 20000, shares[0], atol=0.02)


def test_every_op_has_a_test():
    elsewhere = (
        "RFFT2D REAL IMAG COMPLEX_ABS QUANTIZE DEQUANTIZE DENSIFY IF WHILE STABLEHLO_COMPOSITE CALL_ONCE"
    )
    elsewhere += (
        " VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE SVDF RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL"
    )
    recurrent = {
        prefix + cell
        for prefix in ("", "UNIDIRECTIONAL_SEQUENCE_", "BIDIRECTIONAL_SEQUENCE_")
        for cell in ("RNN", "LSTM")
    }
    assert {name for _, name in table.names()} == {case.name for case in CASES} | {
        *elsewhere.split(),
        *recurrent,
    }
