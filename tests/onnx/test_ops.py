"""Each op against onnxruntime: imported, typed and exported again, with static and dynamic sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

from tests.onnx_models import Stored, case, check, check_model, ints, normal, one_node, run_reference

X, Y, IMAGE = normal(2, 3, 4), normal(3, 1, seed=1), normal(2, 4, 7, 6)
POSITIVE, UNIT = np.abs(X) + 0.1, np.tanh(X) * 0.9
WHOLE, DIVISORS = (X * 9).astype(np.int64), np.array([3, -2, 5, -4])
INDICES = np.array([[0, -1], [2, 1]])


def floats(*values):
    return Stored(values, np.float32)


UNARY = "Abs Atan Asinh Ceil Cos Cosh Erf Exp Floor Neg Relu Round Sigmoid Sign Sin Sinh Tanh Identity IsNaN"
ACTIVATIONS = "Softplus Softsign Mish HardSwish Elu Selu Celu LeakyRelu ThresholdedRelu HardSigmoid Shrink"
REDUCTIONS = "Sum Mean Prod Max Min L1 L2 LogSum LogSumExp SumSquare"
CHANNELS = [Stored(normal(4, seed=i)) for i in range(3)]

CASES = [
    *(case(name, X * 2) for name in f"{UNARY} {ACTIVATIONS}".split()),
    *(case(name, POSITIVE) for name in ("Log", "Reciprocal")),
    case("Sqrt", POSITIVE, gradients={"singular": True}),
    *(case(name, UNIT) for name in ("Acos", "Asin", "Atanh", "Tan")),
    case("Acosh", POSITIVE + 1),
    case("Celu", X, alpha=0.5),
    case("Gelu", X, opset=20),
    case("Gelu", X, opset=20, approximate="tanh"),
    case("Swish", X, opset=24, alpha=0.7),
    case("CastLike", X, Y.astype(np.float64)),
    case("CumProd", X, Stored(1), opset=26, exclusive=1, expected=run_reference),
    case("Scatter", X[0], INDICES % 3, X[0, :2, :2] + 1, axis=1, opset=9),
    *(case(name, POSITIVE, opset=29, expected=run_reference) for name in ("Expm1", "Log1p")),
    *(case(name, X, X[::-1].copy(), opset=29, expected=run_reference) for name in ("GeGLU", "SwiGLU")),
    case("PRelu", X, Stored(Y)),
    case("IsInf", np.array([np.inf, -np.inf, np.nan, 1], np.float32), detect_negative=0),
    *(
        case(name, X, Y)
        for name in ["Add", "Sub", "Mul", "Div", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]
    ),
    *(case(name, X, Y, X * 2) for name in ("Sum", "Mean", "Max", "Min")),
    *(case(name, X > 0, Y > 0) for name in ("And", "Or", "Xor")),
    *(case(name, WHOLE, DIVISORS) for name in ("Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    case("Mod", WHOLE, DIVISORS, fmod=1),
    case("Mod", X, Y, fmod=1),
    case("Add", np.array([2**32 - 1, 7], np.uint32), np.array([2, 3], np.uint32), expected=run_reference),
    case("BitShift", np.array([200, 7], np.uint8), np.array([1, 2], np.uint8), direction="LEFT"),
    case("Pow", POSITIVE, Y),
    case("Pow", X, Stored(3, np.int64)),
    case("Pow", np.abs(WHOLE), floats(2.0)),
    case("Where", X > 0, Y, X),
    case("Where", X > 0, Y > 0, X < 1, expected=run_reference),
    *(case("Cast", X * 9, to=to) for to in (TensorProto.INT32, TensorProto.BOOL, TensorProto.DOUBLE)),
    case("Clip", X, opset=7, min=-0.5, max=0.25),
    case("Clip", X, None, Stored(0.5, np.float32)),
    case("Clip", WHOLE, np.array(-3), np.array(4)),
    case("Dropout", X, opset=7, ratio=0.5),
    case("Dropout", X, Stored(0.5, np.float32), Stored(False), outputs=2),
    *(case(f"Reduce{name}", POSITIVE, ints(0, -1), keepdims=0) for name in REDUCTIONS.split()),
    *(case(f"Reduce{name}", POSITIVE, opset=11) for name in REDUCTIONS.split()),
    case("ReduceSum", WHOLE.astype(np.int32), ints(1)),
    case("ReduceMean", WHOLE.astype(np.int32), ints(1)),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("ArgMax", np.round(X), axis=-1, select_last_index=1),
    case("ArgMin", np.round(X), axis=1, keepdims=0),
    *(
        case(name, X, axis=1, opset=opset)
        for name in ("Softmax", "LogSoftmax", "Hardmax")
        for opset in (11, 13)
    ),
    case("CumSum", X, Stored(1), exclusive=1, reverse=1),
    case("CumSum", WHOLE.astype(np.int32), Stored(-1)),
    case("TopK", np.round(X), ints(3), outputs=2),
    case("TopK", np.round(X), np.array([2]), outputs=2, axis=1, largest=0),
    case("TopK", X, outputs=2, k=2, opset=9),
    case("MatMul", X, Stored(normal(4, 5))),
    case("MatMul", X, normal(4)),
    case("MatMul", X, normal(5, 1, 4, 2)),
    case("Gemm", X[0], Stored(normal(5, 4)), Stored(normal(5)), transB=1),
    case("Gemm", X[0], normal(3, 5), Stored(normal(4, 1)), transA=1, alpha=0.5, beta=2.0),
    case("Einsum", X, normal(2, 4, 5), equation="...ij, ...jk -> ...ki"),
    case("Einsum", X[0], X[1], equation="ij,kj"),
    case(
        "Conv",
        IMAGE,
        Stored(normal(6, 2, 3, 2)),
        Stored(normal(6)),
        group=2,
        pads=[1, 0, 2, 1],
        dilations=[2, 1],
    ),
    case(
        "Conv", normal(1, 2, 4, 5, 4), Stored(normal(3, 2, 2, 3, 1)), auto_pad="SAME_LOWER", strides=[2, 1, 3]
    ),
    case("ConvTranspose", IMAGE, Stored(normal(4, 3, 3, 2)), Stored(normal(6)), group=2, pads=[1, 0, 2, 1]),
    case(
        "ConvTranspose",
        IMAGE,
        Stored(normal(4, 1, 3, 3)),
        strides=[2, 3],
        output_padding=[1, 2],
        pads=[1] * 4,
    ),
    case("ConvTranspose", IMAGE, Stored(normal(4, 1, 3, 4)), strides=[2, 2], auto_pad="SAME_UPPER"),
    case("ConvTranspose", IMAGE, Stored(normal(4, 1, 3, 4)), strides=[2, 2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGE, Stored(normal(4, 1, 3, 4)), strides=[2, 2], output_shape=[14, 11]),
    case("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 3], pads=[1, 0, 0, 1], storage_order=1),
    case("MaxPool", (IMAGE * 20).astype(np.int8), kernel_shape=[2, 2], pads=[1] * 4),
    case("LpPool", IMAGE, kernel_shape=[2, 3], p=3, pads=[1, 0, 0, 1]),
    *(case(f"Global{name}Pool", IMAGE) for name in ("Average", "Max", "Lp")),
    case("BatchNormalization", IMAGE, *CHANNELS, Stored(POSITIVE[0, 0]), epsilon=0.01),
    case(
        "BatchNormalization", X, *(Stored(np.abs(normal(3, 4, seed=i))) for i in range(4)), opset=7, spatial=0
    ),
    case("InstanceNormalization", IMAGE, *CHANNELS[:2]),
    case("GroupNormalization", IMAGE, *CHANNELS[:2], num_groups=2, opset=21),
    case("LayerNormalization", X, *CHANNELS[:2], outputs=3),
    case("LayerNormalization", X, Stored(normal(3, 4)), axis=1),
    case("RMSNormalization", X, CHANNELS[0], opset=23),
    case("MeanVarianceNormalization", IMAGE),
    case("LpNormalization", X, p=1, axis=1),
    case("LRN", IMAGE, size=3, alpha=0.3),
    *(
        case("Pad", X, ints(0, 1, 2, 1, 2, 0), mode=mode, opset=19)
        for mode in ("constant", "edge", "reflect", "wrap")
    ),
    case("Pad", X, ints(0, 0, 2, 0, 0, 3), mode="reflect"),
    case("Pad", X, ints(0, -1, 2, 0, 2, -1), mode="edge"),
    case("Pad", X, np.array([1, -1]), np.array(2.5, np.float32), ints(-1)),
    case("Pad", X, opset=7, pads=[0, 1, 0, 0, 1, 2], value=1.5),
    case("Reshape", X, ints(0, -1, 2)),
    case("Reshape", X, np.array([0, -1, 2])),
    case("Flatten", X, axis=-1),
    case("Flatten", X, axis=0),
    case("Squeeze", X[:, :1], ints(1)),
    case("Squeeze", X[:1, :, :1], dynamic=False),
    case("Unsqueeze", X, ints(-1, 1)),
    case("Transpose", X),
    case("Concat", X, X[:, :1], axis=-2),
    case("Split", X, outputs=2, axis=1, num_outputs=2),
    case("Split", X, ints(1, 3), outputs=2, axis=-1),
    case("Split", X, outputs=2, axis=2, opset=11),
    case("Slice", X, opset=9, starts=[1, -3], ends=[9, -1], axes=[1, 2]),
    case("Slice", X, np.array([1]), np.array([-1]), ints(2)),
    case("Expand", Y, ints(2, 1, 4)),
    case("Expand", Y, np.array([2, 1, 4])),
    case("Tile", X, ints(2, 1, 3)),
    case("Shape", X, start=1),
    case("Size", X),
    case(
        "ConstantOfShape",
        np.array([2, 3]),
        value=numpy_helper.from_array(np.array([7], np.int32)),
        dynamic=False,
    ),
    case("Range", np.array(9), np.array(-2), np.array(-3)),
    case("Range", *(np.array(x, np.float32) for x in (0.5, 3, 0.75))),
    case("Gather", X, INDICES, axis=1),
    case("Gather", X, np.array(-1, np.int32), axis=2),
    case("GatherElements", X[0], INDICES, axis=1),
    case("GatherND", X, np.array([[0, -1], [1, 1]])),
    case("GatherND", X, INDICES[..., None], batch_dims=1),
    *(
        case("ScatterElements", X[0], INDICES, X[0, :2, :2] + 1, axis=1, reduction=r)
        for r in ("none", "add", "max")
    ),
    *(
        case("ScatterND", X, np.array([[0, -1], [1, 1]]), X[:, 0], reduction=r)
        for r in ("none", "mul", "min")
    ),
    case("ReverseSequence", X, np.array([3, 1]), batch_axis=0, time_axis=1),
    case("Trilu", X, np.array(1), upper=0),
    case("NonZero", np.round(X)),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("SpaceToDepth", IMAGE[:, :, :6], blocksize=3),
    case("Upsample", IMAGE, opset=7, scales=[1.0, 1.0, 2.0, 3.0], mode="linear"),
    case("Resize", IMAGE, floats(1, 1, 0.6, 1.5), opset=10),
    case("Resize", IMAGE, None, floats(1, 1, 0.6, 0.5), mode="linear", antialias=1, dynamic=False),
    case("Resize", IMAGE, None, None, ints(5, 9), axes=[2, 3], keep_aspect_ratio_policy="not_larger"),
    case(
        "Resize", IMAGE, None, np.array([1, 1, 1.5, 2], np.float32), mode="linear", gradients={"fixed": [1]}
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_op(op_type, inputs, options):
    check(op_type, *inputs, **options)


@settings(max_examples=60)
@given(
    start=st.integers(-7, 7),
    end=st.sampled_from([*range(-7, 8), -(2**63), 2**62]),
    step=st.sampled_from([-2, -1, 1, 3]),
)
def test_slice(start, end, step):
    check("Slice", normal(5, 2), ints(start), ints(end), ints(0), ints(step))


@settings(max_examples=60)
@given(data=st.data(), op_type=st.sampled_from(["MaxPool", "AveragePool"]), axes=st.integers(1, 3))
def test_pools(data, op_type, axes):
    def per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=axes, max_size=axes))

    kernel = per_axis(2, 3)
    options = {"kernel_shape": kernel, "strides": per_axis(1, 2), "ceil_mode": data.draw(st.integers(0, 1))}
    if data.draw(st.booleans()):
        options |= {"pads": per_axis(0, 1) + per_axis(0, 1), "dilations": per_axis(1, 2)}
    else:
        options["auto_pad"] = data.draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER"]))
    if op_type == "AveragePool":
        disputed = options["ceil_mode"] and 2 in options.get("dilations", ())
        options["count_include_pad"] = data.draw(st.integers(0, 0 if disputed else 1))
    model = one_node(
        op_type, [normal(1, 2, *[5] * axes)], opset=19, dynamic=lambda i, axis: axis != 1, **options
    )
    calls = [[normal(2, 2, *per_axis(5, 8))] for _ in range(2)]
    check_model(model, *calls)
    check(op_type, *calls[0], opset=19, dynamic=False, **options)


@settings(max_examples=60)
@given(
    mode=st.sampled_from(["nearest", "linear", "cubic"]),
    alignment=st.sampled_from(
        ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    ),
    rounding=st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    scales=st.lists(st.sampled_from([0.5, 0.75, 1.0, 1.5, 2.0]), min_size=2, max_size=2),
    by_size=st.booleans(),
    exclude=st.booleans(),
)
def test_resize(mode, alignment, rounding, scales, by_size, exclude):
    x = normal(1, 2, 5, 8)
    target = (
        [None, ints(1, 2, int(5 * scales[0]), int(8 * scales[1]))] if by_size else [floats(1, 1, *scales)]
    )
    options = {"mode": mode, "coordinate_transformation_mode": alignment, "nearest_mode": rounding}
    if by_size and (mode, alignment) == ("nearest", "half_pixel_symmetric"):
        options["expected"] = run_reference  # onnxruntime puts a sample that is exactly at 2 just below it
    check("Resize", x, None, *target, opset=19, exclude_outside=int(exclude and mode == "cubic"), **options)


NUMBERS = [
    np.int8,
    np.uint8,
    np.int16,
    np.uint16,
    np.int32,
    np.uint32,
    np.int64,
    np.uint64,
    np.float16,
    np.float32,
    np.float64,
]


def one_hot_by_the_spec(indices, depth, values, axis):
    depth, whole = int(depth), indices.astype(np.int64)[..., None]
    hot = (whole == np.arange(depth)) | (whole == np.arange(depth) - depth)
    return np.moveaxis(np.where(hot, values[1], values[0]), -1, axis)


@settings(max_examples=60)
@given(
    index_type=st.sampled_from(NUMBERS),
    depth_type=st.sampled_from(NUMBERS),
    value_type=st.sampled_from([*NUMBERS, np.bool_]),
    axis=st.integers(-3, 2),
    stored=st.booleans(),
)
def test_one_hot_for_every_type(index_type, depth_type, value_type, axis, stored):
    raw = np.array([[0, 1.7, 2, 3], [9, -1, -3, -4]])
    indices = (np.abs(raw) if np.dtype(index_type).kind == "u" else raw).astype(index_type)
    depth, values = np.array(3.7).astype(depth_type), np.array([0, 5]).astype(value_type)
    inputs = [indices, *(Stored(x) if stored else x for x in (depth, values))]
    check(
        "OneHot", *inputs, axis=axis, expected=lambda *_: [one_hot_by_the_spec(indices, depth, values, axis)]
    )


@pytest.mark.parametrize("opset", [9, 11])
def test_one_hot_with_int32_indices_and_a_depth_that_changes(opset):
    indices, values = np.array([0, -1, 4], np.int32), np.array([-1, 2], np.float32)
    model = one_node("OneHot", [indices, np.array([3]), Stored(values)], opset=opset)
    calls = [[indices, np.array([depth])] for depth in (3, 6)]
    check_model(model, *calls, expected=lambda _, x, depth: [one_hot_by_the_spec(x, depth[0], values, -1)])
