"""For each op, calls of it: a function of tensors, and the arrays to feed it."""

import inspect
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tests.tf.models import ints, normal, tf

raw = tf.raw_ops


class Case(NamedTuple):
    function: Any
    inputs: tuple
    fixed: tuple  # the axes of the first input that must stay static
    onnx: bool
    atol: float


CASES = defaultdict(list)
# TensorFlow has no gradient for these,
WITHOUT_GRADIENT = {"PreventGradient", "Snapshot", "DeepCopy", "GuaranteeConst", "DenseBincount"}
WITHOUT_GRADIENT |= {
    "RFFT3D",
    "IRFFT3D",
    "AudioSpectrogram",
    "Mfcc",
    "Unique",
    "Bincount",
    "SparseReduceMax",
    "SparseSplit",
}
WITHOUT_GRADIENT |= {
    "AdjustHue",
    "AdjustSaturation",
    "ResizeArea",
    "NonMaxSuppressionV5",
    "CombinedNonMaxSuppression",
}
# and its gradient fails on a cropped transform, an ignored index, one without coordinates, or
# a pool over channels, or a diagonal outside its matrix.
FAILING_GRADIENT = {"RFFT", "IRFFT", "RFFT2D", "IRFFT2D", "GatherNd", "ScatterNd"}
FAILING_GRADIENT |= {"TensorScatterUpdate", "TensorScatterSub", "MaxPool", "MatrixDiagV3"}


def case(op, function, *inputs, fixed=(), onnx=True, atol=1e-5):
    CASES[op].append(Case(function, tuple(map(np.asarray, inputs)), fixed, onnx, atol))


def call(op, *inputs, fixed=(), onnx=True, atol=1e-5, **options):
    """The raw op. Arrays are fed in the order of its inputs, and `options` are constants and attributes."""
    function = getattr(raw, op)
    names = [name for name in inspect.signature(function).parameters if name not in options]
    case(
        op,
        lambda *xs: function(**dict(zip(names, xs, strict=False)), **options),
        *inputs,
        fixed=fixed,
        onnx=onnx,
        atol=atol,
    )


X, Y, CUBE, IMAGE = normal(3, 4), normal(3, 4, seed=1), normal(2, 3, 4), normal(2, 7, 6, 4)
POSITIVE, UNIT = abs(X) + 0.1, np.tanh(X)
WHOLE, DIVISOR = ints([[7, -7, 6, 0], [-1, 9, -8, 3]]), ints([2, 3, -4, -3])
FLAGS, OTHER_FLAGS = X > 0, Y > 0
ODD = np.array([0.0, -0.0, 0.5, 1.5, 2.5, -2.5, np.nan, np.inf, -np.inf], np.float32)
WITH_ZEROS = np.where(Y > 0, POSITIVE, 0).astype(np.float32)

# Element by element

for name in [
    "Abs",
    "Asinh",
    "Atan",
    "Ceil",
    "Cos",
    "Cosh",
    "Erf",
    "Erfc",
    "Exp",
    "Expm1",
    "Floor",
    "Neg",
    "Sigmoid",
    "Sin",
    "Sinh",
    "Square",
    "Tan",
    "Tanh",
]:
    call(name, X)
for name in ["Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign", "ZerosLike", "OnesLike", "Identity"]:
    call(name, X * 8)
for name in ["Log", "Log1p", "Sqrt", "Rsqrt", "Reciprocal", "Inv"]:
    call(name, POSITIVE)
for name in ["Acos", "Asin", "Atanh"]:
    call(name, UNIT)
for name in ["IsNan", "IsInf", "IsFinite", "Round", "Rint", "Sign"]:
    call(name, ODD)
for name in ["Abs", "Neg", "Sign", "Square", "Round", "Invert", "Relu"]:
    call(name, WHOLE)
for name in ["StopGradient", "PreventGradient", "Snapshot", "DeepCopy", "GuaranteeConst"]:
    call(name, X)
call("CheckNumerics", X, message="x")
call("CheckNumericsV2", X, message="x")
call("EnsureShape", X, shape=[None, 4])
call("Acosh", POSITIVE + 1)
call("LogicalNot", FLAGS)
call("LeakyRelu", X)
call("LeakyRelu", X, alpha=1.5)
for name in [
    "Add",
    "AddV2",
    "Sub",
    "Mul",
    "Div",
    "RealDiv",
    "Maximum",
    "Minimum",
    "SquaredDifference",
    "Atan2",
    "FloorDiv",
    "FloorMod",
]:
    call(name, X, Y[0])
for name in [
    "Div",
    "FloorDiv",
    "FloorMod",
    "Mod",
    "TruncateDiv",
    "TruncateMod",
    "BitwiseAnd",
    "BitwiseOr",
    "BitwiseXor",
]:
    call(name, WHOLE, DIVISOR)
for name in ["Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"]:
    call(name, WHOLE, ints([7, 0, -8, 1]))
for name in ["LeftShift", "RightShift"]:
    call(name, WHOLE, ints([1, 40, -1, 3]))
for name in ["LogicalAnd", "LogicalOr"]:
    call(name, FLAGS, OTHER_FLAGS)
for name in ["Xdivy", "Xlogy", "Xlog1py"]:
    call(name, WITH_ZEROS, WITH_ZEROS * 2)
call("DivNoNan", X, WITH_ZEROS)
call("MulNoNan", ODD, np.array([1, 2, 3, 0, 0, 1, 0, 0, 1], np.float32))
case("Mul", lambda x: x * tf.ones_like(x), X)
case("Mul", lambda x: x[:1] * tf.ones_like(x), X)
call("FloorDiv", np.float32([1.0, -1.0]), np.float32([0.1, 0.1]))
call("Pow", POSITIVE, Y)
call("Pow", WHOLE, y=3)
call("ApproximateEqual", X, X + (Y > 0) * np.float32(0.2), tolerance=0.1)
case("AddN", lambda a, b: tf.add_n([a, b, a]), X, Y)
call("ClipByValue", X, clip_value_min=-0.5, clip_value_max=0.25)
for dtype in (tf.int32, tf.int64, tf.bool, tf.float64, tf.float16):
    call("Cast", WITH_ZEROS * X * 3, DstT=dtype)
call("Cast", FLAGS, DstT=tf.float32)
call("Select", FLAGS, X, Y)
call("Select", FLAGS[:, 0], X, Y)
call("Select", np.array(False), X, Y)
call("SelectV2", FLAGS[0], X, Y[:, :1])
call("Bucketize", np.float32([-1, 0, 0.5, 1, 7]), boundaries=[0.0, 1.0, 2.0])
call("FakeQuantWithMinMaxArgs", X, min=-1.1, max=0.9, num_bits=5)
call("FakeQuantWithMinMaxVars", X, np.float32(0.3), np.float32(1.7), narrow_range=True)
call("FakeQuantWithMinMaxVars", X, np.float32(0), np.float32(0))
call("FakeQuantWithMinMaxVarsPerChannel", X, -POSITIVE[0], POSITIVE[1])

# Ties, kinks and guarded points, where two right forward passes can have different gradients

KINKS, OTHER_KINKS = np.float32([-1, 0, 0, 1, 1, 6, 6, 7]), np.float32([-1, 0, 2, 0, 1, 6, 2, 8])
TIES = np.float32([[1, 3, 3, 0], [2, 2, 0, 0], [1, 3, 0, 0]])
for name in ["Abs", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softsign", "Sign", "Floor", "Square"]:
    call(name, KINKS)
for name in ["Maximum", "Minimum", "DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py"]:
    call(name, KINKS, OTHER_KINKS)
    call(name, TIES, np.float32(0))
call("Xlog1py", np.float32([0, 0]), np.float32([-1, -2]))
case("Maximum", lambda x: tf.maximum(x, 0.0) + tf.maximum(1.0, x) + tf.clip_by_value(x, 0.0, 6.0), KINKS)
call("ClipByValue", KINKS, np.float32(0), np.float32(6))
call("Pow", np.float32([0, 0, 0, -2, -2, 2]), np.float32([2, 1, 0.5, 2, 3, 0]))
call("FloorMod", KINKS, np.float32(3))
for name in ["Sqrt", "Rsqrt", "Reciprocal"]:
    case(name, lambda x, name=name: tf.where(x > 0, getattr(raw, name)(x=x), 0.0), TIES)
for name in ["Max", "Min", "Prod", "EuclideanNorm", "Cumprod"]:
    call(name, TIES, axis=0)
for name in ["Max", "Min", "Prod"]:
    call(f"UnsortedSegment{name}", TIES, ints([1, 0, 1]), num_segments=2)
for name in ["Max", "Min"]:
    call(f"Segment{name}", TIES, ints([0, 0, 0]))
    call(f"TensorScatter{name}", TIES, ints([[0], [0], [1]]), TIES[[2, 1, 0]])
call("TopKV2", TIES, k=2)
for padding in ("SAME", "VALID"):
    call("MaxPool", TIES[None, ..., None], ksize=[1, 2, 3, 1], strides=[1] * 4, padding=padding)
case("ComplexAbs", lambda a, b: tf.abs(tf.complex(a, b)), KINKS, OTHER_KINKS)
case("StopGradient", lambda x: x + tf.stop_gradient(tf.round(x) - x), X)
case("StopGradient", lambda x: tf.abs(tf.stop_gradient(z := tf.complex(x, x)) + z * z), X)
case("StopGradient", lambda x: (*tf.nn.moments(x, [0]), tf.reduce_logsumexp(x, 1)), X)
case("StopGradient", lambda x: tf.reduce_mean(tf.math.squared_difference(x, tf.stop_gradient(x[:1])), 0), X)
case("DynamicStitch", lambda a, b: tf.dynamic_stitch([[0, 1, 2], 1], [a, b]), X, Y[0])
case("Erfc", lambda x: tf.math.log(tf.math.erfc(x)), np.float32([-3, 0, 0.5, 3, 5, 9]))
case("Erfc", tf.nn.gelu, X * 3)
for dtype in (np.float32, np.float64):
    case("IdentityN", lambda x: tf.nn.silu(tf.tanh(x), 2.0), X.astype(dtype))

# Shapes and movement

call("Shape", CUBE, out_type=tf.int64)
call("Size", CUBE)
case("Rank", lambda x: raw.Rank(input=x), CUBE)
case("ShapeN", lambda a, b: raw.ShapeN(input=[a, b]), CUBE, X)
case("BroadcastArgs", lambda a, b: raw.BroadcastArgs(s0=tf.shape(a), s1=tf.shape(b)), CUBE[:, :1], X)
case("Fill", lambda x, value: tf.fill(tf.shape(x), value), X, np.float32(2.5))
case("Empty", lambda x: raw.Empty(shape=tf.shape(x), dtype=tf.float32, init=True), X)
case("Range", lambda x: tf.range(tf.shape(x)[1]), X)
call("Range", ints(9), ints(-2), ints(-3))
call("Range", np.float32(0.5), np.float32(2), np.float32(0.4))
call("LinSpace", np.float32(1), np.float32(3), num=5)
call("Reshape", CUBE, shape=[-1, 2, 2])
call("Reshape", CUBE, ints([4, -1]))
call("ExpandDims", X, axis=-2)
call("Squeeze", CUBE[:, :1], axis=[-2])
call("Squeeze", CUBE[:1, :, :1], fixed=(0, 2))
call("Transpose", CUBE, perm=[2, 0, 1])
call("InvertPermutation", ints([3, 0, 1, 2]))
case("ConcatV2", lambda a, b: tf.concat([a, b, a], -1), X, Y)
case("Concat", lambda a, b: raw.Concat(concat_dim=0, values=[a, b]), X, Y)
case("Pack", lambda a, b: tf.stack([a, b], -2), X, Y)
call("Unpack", CUBE, num=3, axis=-2)
call("Split", CUBE, axis=-1, num_split=2)
call("SplitV", CUBE, size_splits=[1, -1, 1], axis=2, num_split=3)
call("SplitV", CUBE, ints([-1, 1]), axis=1, num_split=2)
call("Slice", CUBE, begin=[0, 1, 1], size=[-1, 2, -1])
call("Slice", CUBE, ints([1, 0, 2]), ints([1, -1, 2]))
for key in (
    np.s_[1],
    np.s_[-1, :, 1:3],
    np.s_[..., -2],
    np.s_[None, :, None, ..., ::2],
    np.s_[::-1, 2:0:-1, -1::-3],
    np.s_[:, -9:9, 9:-9:-2],
    np.s_[0, ..., None, 1:],
    np.s_[:, 2:1],
    np.s_[:, :-1, :-5:-1],
):
    case("StridedSlice", lambda x, key=key: x[key], CUBE)
case("StridedSlice", lambda x, i, j: x[:, i, j:], CUBE, ints(-2), ints(-3))
case("StridedSlice", lambda x, i: x[..., i::-1], CUBE, ints(2))
call(
    "TensorStridedSliceUpdate",
    CUBE,
    X[:2, :2],
    begin=[0, 1, 3],
    end=[0, 2, 0],
    strides=[1, 1, -2],
    end_mask=1,
    shrink_axis_mask=2,
)
call("Tile", X, multiples=[2, 3])
call("Tile", X[:, :1], multiples=[1, 3], fixed=(1,))
call("BroadcastTo", X[:, :1], shape=[2, 3, 5])
call("Pad", CUBE, paddings=[[0, 0], [1, 2], [3, 0]])
call("Pad", WHOLE, ints([[1, 0], [0, 2]]))
call("PadV2", X, paddings=[[1, 0], [0, 2]], constant_values=1.5)
for mode in ("REFLECT", "SYMMETRIC"):
    call("MirrorPad", IMAGE, paddings=[[0, 0], [2, 1], [0, 3], [0, 0]], mode=mode)
call("ReverseV2", CUBE, axis=[-1, 0])
call("Reverse", CUBE, dims=[False, True, True])
call("ReverseSequence", CUBE, ints([0, 3, 4]), seq_dim=2, batch_dim=1)
call("Roll", CUBE, shift=[1, -5], axis=[1, 2])
call("Gather", X, ints([[2, 0], [1, 1]]))
call("GatherV2", CUBE, ints(2), axis=-1)
call("GatherV2", CUBE, ints([[2, 0], [1, 1]]), axis=1, batch_dims=1)
call("GatherV2", CUBE, ints([[3, 0], [1, 1]]), axis=2, batch_dims=1)
call("GatherV2", CUBE, ints([[3, 0, 1], [1, 1, 2]]), axis=2, batch_dims=2)
call("GatherNd", CUBE, ints([[[1, 2]], [[0, 1]]]))
call("ScatterNd", ints([[1], [3], [1]]), X, shape=[5, 4], fixed=(1,))
for name in ["Add", "Sub", "Max", "Min"]:
    call(f"TensorScatter{name}", X, ints([[0, 1], [2, 3], [0, 1]]), Y[:, 0])
call("GatherNd", X, np.zeros((2, 0), np.int32))
IGNORED, BAD = {"bad_indices_policy": "IGNORE"}, ints([[0, 1], [-1, 0], [1, 4], [3, 0], [2, 2]])
call("GatherNd", X, BAD, **IGNORED)
call("ScatterNd", BAD, normal(5), shape=[3, 4], fixed=(1,), **IGNORED)
for name in ["Update", "Sub", "Max"]:
    call(f"TensorScatter{name}", X, BAD, normal(5), **IGNORED)
call("TensorScatterUpdate", X, ints([[2], [0]]), Y[:2])
call("SparseToDense", ints([[0, 1], [2, 3]]), Y[0, :2], output_shape=[3, 4], default_value=7.0, fixed=(1,))
call("DynamicPartition", X, ints([1, 0, 1]), num_partitions=3)
for name in ("DynamicStitch", "ParallelDynamicStitch"):
    case(name, lambda a, b, name=name: getattr(raw, name)(indices=[[3, 0, 1], 2], data=[a, b]), X, Y[0])
call("Where", FLAGS)
call("OneHot", ints([[0, -1], [4, 2]]), depth=4, on_value=2.0, off_value=-1.0)
call("OneHot", ints([[0, 3], [1, 2]], np.int64), depth=4, on_value=1, off_value=0, axis=1)
case("OneHot", lambda on: tf.one_hot([0, 2], 3, on, -on), np.float32(2))
call("MatrixBandPart", CUBE, num_lower=-1, num_upper=0)
call("MatrixBandPart", CUBE, num_lower=1, num_upper=-1)
call("MatrixDiag", X)
call("MatrixDiagPart", CUBE)
call("MatrixSetDiag", CUBE, X[:2, :3])
for version in ("V2", "V3"):
    call(f"MatrixDiag{version}", X, k=0, num_rows=5, num_cols=4, padding_value=2.0, fixed=(1,))
    call(f"MatrixDiagPart{version}", CUBE, k=0, padding_value=0.0)
    call(f"MatrixSetDiag{version}", CUBE, X[:2, :3], k=0)
call("SpaceToBatchND", IMAGE, block_shape=[2, 3], paddings=[[1, 0], [2, 1]])
call("BatchToSpaceND", normal(6, 2, 3), block_shape=[3], crops=[[1, 2]])
call("SpaceToBatch", IMAGE, paddings=[[1, 0], [0, 0]], block_size=2)
call("BatchToSpace", normal(8, 2, 3, 1), crops=[[1, 0], [0, 2]], block_size=2)
call("SpaceToDepth", IMAGE[:, :4], block_size=2)
call("DepthToSpace", normal(2, 3, 2, 8), block_size=2)

# Along axes

for name in ["Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm"]:
    call(name, CUBE, axis=[0, -1])
    call(name, WHOLE if name != "EuclideanNorm" else X, axis=1, keep_dims=True)
call("Sum", X, axis=ints([]))
for name in ("Any", "All"):
    call(name, FLAGS, axis=[1])
for name in ("ArgMax", "ArgMin"):
    call(name, ints([[1, 3, 3, 1], [2, 2, 0, 0]]), dimension=-1, output_type=tf.int32)
    call(name, CUBE, dimension=1)
    call(name, np.float32([[np.nan, 1, 3], [1, np.nan, -1], [np.nan] * 3]), dimension=1)
for name in ("Cumsum", "Cumprod"):
    call(name, CUBE, axis=1)
    call(name, X, axis=-1, exclusive=True, reverse=True)
for name in ["Softmax", "LogSoftmax", "L2Loss"]:
    call(name, CUBE)
call("TopKV2", ints([[1, 3, 3, 1], [2, 2, 0, 5]]), k=3)
call("TopKV2", X, ints(2))
case(
    "SoftmaxCrossEntropyWithLogits",
    lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y)[0],
    X,
    POSITIVE,
)
case(
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda x, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, x),
    X,
    ints([3, 0, 1]),
)
for name in ("LowerBound", "UpperBound"):
    call(name, ints([[1, 3, 3, 7]]), ints([[0, 3, 4, 9]]))
for name in ["Sum", "Prod", "Max", "Min"]:
    call(f"UnsortedSegment{name}", CUBE, ints([[2, 0, -1], [2, 2, 0]]), num_segments=4)
for name in ["Sum", "Prod", "Max", "Min", "Mean"]:
    call(f"Segment{name}", X, ints([0, 2, 2]))
BINS = ints([[2, 0, 2, 7], [1, 1, 1, 3], [0, 4, 3, 0]])
for binary in (False, True):
    call("DenseBincount", BINS, size=4, weights=np.float32([]), binary_output=binary)
call("DenseBincount", BINS[0], size=3, weights=ints([]))
call("DenseBincount", BINS, X, size=5)

# Layers

call("MatMul", X, b=normal(4, 5))
call("MatMul", X, normal(5, 3), transpose_a=True, transpose_b=True)
call("SparseMatMul", X, Y, transpose_b=True)
call("BatchMatMul", CUBE, normal(2, 3, 5), adj_x=True)
call("BatchMatMulV2", CUBE, normal(3, 1, 5, 4), adj_y=True)
call("BatchMatMulV3", CUBE, normal(4, 2), Tout=tf.float32)
for equation, other in (
    ("abc,cde->abde", normal(4, 2, 3)),
    ("...ij,...kj->...ik", CUBE),
    ("abc,b->ca", X[:, 0]),
):
    case("Einsum", partial(tf.einsum, equation), CUBE, other)
call("BiasAdd", CUBE, bias=X[0])
call("BiasAdd", IMAGE, bias=normal(7), data_format="NCHW")
call("BiasAddV1", CUBE, bias=X[0])
for padding in ("SAME", "VALID"):
    call("Conv2D", IMAGE, filter=normal(2, 3, 4, 5), strides=[1, 3, 2, 1], padding=padding)
    call("Conv2D", IMAGE, filter=normal(3, 2, 4, 2), strides=[1] * 4, dilations=[1, 2, 3, 1], padding=padding)
    call("DepthwiseConv2dNative", IMAGE, filter=normal(3, 2, 4, 2), strides=[1, 2, 2, 1], padding=padding)
    call(
        "Conv3D",
        normal(1, 4, 5, 3, 2),
        filter=normal(2, 3, 2, 2, 3),
        strides=[1, 2, 1, 2, 1],
        padding=padding,
    )
    for name in ("MaxPool", "MaxPoolV2", "AvgPool"):
        call(name, IMAGE, ksize=[1, 3, 2, 1], strides=[1, 2, 3, 1], padding=padding)
    for name in ("MaxPool3D", "AvgPool3D"):
        call(name, normal(1, 4, 5, 3, 2), ksize=[1, 2, 3, 2, 1], strides=[1, 3, 2, 2, 1], padding=padding)
    call(
        "ExtractImagePatches",
        IMAGE,
        ksizes=[1, 2, 3, 1],
        strides=[1, 2, 1, 1],
        rates=[1, 2, 1, 1],
        padding=padding,
    )
call(
    "Conv2D",
    IMAGE,
    normal(2, 2, 4, 3),
    strides=[1] * 4,
    padding="EXPLICIT",
    explicit_paddings=[0, 0, 1, 2, 0, 3, 0, 0],
)
call("Conv2D", IMAGE, filter=normal(2, 2, 2, 6), strides=[1] * 4, padding="SAME", fixed=(3,))
case("Conv2D", lambda x: tf.nn.convolution(x, normal(2, 4, 3), padding="SAME", dilations=3), normal(2, 8, 4))
for padding, size in (("SAME", [2, 13, 18, 3]), ("SAME", [2, 14, 16, 3]), ("VALID", [2, 16, 17, 3])):
    call(
        "Conv2DBackpropInput",
        IMAGE,
        input_sizes=size,
        filter=normal(3, 2, 3, 4),
        strides=[1, 2, 3, 1],
        padding=padding,
    )
call(
    "Conv3DBackpropInputV2",
    normal(1, 2, 3, 2, 2),
    input_sizes=[1, 4, 3, 4, 3],
    filter=normal(3, 2, 2, 3, 2),
    strides=[1, 2, 1, 2, 1],
    padding="SAME",
)
call("LRN", IMAGE, depth_radius=1, bias=2.0, alpha=0.3, beta=0.75)
for name in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    for options in ({"is_training": False}, {"exponential_avg_factor": 0.25}, {}):
        norm = partial(
            getattr(raw, name), scale=X[0], offset=X[1], mean=X[2], variance=POSITIVE[0], **options
        )
        case(name, lambda x, norm=norm: norm(x=x, epsilon=0.01)[:3], IMAGE)
for scale, offset in ((X[0], X[1]), (None, X[1]), (X[0], None), (None, None)):
    norm = partial(tf.nn.batch_normalization, offset=offset, scale=scale, variance_epsilon=0.01)
    case("Rsqrt", lambda x, norm=norm: norm(x, tf.constant(X[2]), tf.constant(POSITIVE[0])), CUBE, fixed=(2,))
    case("Rsqrt", lambda x, norm=norm: norm(x, *tf.nn.moments(x, [2], keepdims=True)), CUBE)
for name in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"):
    for options in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        call(name, IMAGE, size=[13, 4], **options)
call("ResizeBilinear", (IMAGE * 9).astype(np.int32), ints([1, 9]))

# Signals. ONNX has no complex tensors, so each case starts and ends with real ones.


def on_complex(op, function, *inputs, **options):
    def run(x):
        y = function(tf.complex(x, tf.reverse(x, [-1]) + 1))
        return (tf.math.real(y), tf.math.imag(y)) if y.dtype.is_complex else y

    case(op, run, *inputs, **options)


for name in ["Real", "Imag", "Angle", "Conj", "FFT", "IFFT", "FFT2D", "IFFT2D", "FFT3D", "IFFT3D"]:
    on_complex(name, lambda z, name=name: getattr(raw, name)(input=z), CUBE)
on_complex("Complex", lambda z: z * z / (z + 2) - z, X)
on_complex("ComplexAbs", tf.abs, X)
on_complex("PadV2", lambda z: tf.pad(z, [[0, 1], [1, 0]], constant_values=2j), X, onnx=False)
on_complex("Exp", tf.exp, X)
on_complex("ConjugateTranspose", lambda z: tf.transpose(z, [1, 0], conjugate=True), X)
for suffix, lengths in (("", [6]), ("", [3]), ("2D", [2, 4]), ("2D", [3, 4]), ("3D", [2, 3, 4])):
    forward, inverse = (getattr(tf.signal, name + suffix.lower()) for name in ("rfft", "irfft"))
    on_complex(f"RFFT{suffix}", lambda z, f=forward, n=lengths: f(tf.math.real(z), n), CUBE)
    case(f"IRFFT{suffix}", lambda x, f=forward, g=inverse, n=lengths: g(f(x, n) * 2, n), CUBE)
on_complex("IRFFT", lambda z: tf.signal.irfft(z, [6]), CUBE)
case("RFFT", lambda x: tf.abs(tf.signal.stft(x, 16, 6, pad_end=True)), normal(2, 50))
case("IRFFT", lambda x: tf.signal.inverse_stft(tf.signal.stft(x, 16, 4), 16, 4), normal(2, 40))
call("AudioSpectrogram", normal(100, 2), window_size=24, stride=10)
call("AudioSpectrogram", normal(64, 1), window_size=16, stride=16, magnitude_squared=True, atol=1e-4)
call("Mfcc", normal(2, 3, 129) ** 2, sample_rate=16000)
call(
    "Mfcc",
    normal(1, 2, 65) ** 2,
    ints(8000),
    lower_frequency_limit=90.0,
    filterbank_channel_count=12,
    dct_coefficient_count=12,
)
call("Mfcc", np.zeros((1, 2, 257), np.float32), sample_rate=44100, upper_frequency_limit=7600.0, atol=1e-4)

# Lists, outside loops

FLOAT = {"element_dtype": tf.float32}
ANY_SHAPE = {"element_shape": -1}


def as_list(x):
    return raw.TensorListFromTensor(tensor=x, **ANY_SHAPE)


def stacked(handle):
    return raw.TensorListStack(input_handle=handle, **ANY_SHAPE, **FLOAT)


def array(size, **options):
    return tf.TensorArray(tf.float32, size, **options)


case("TensorListFromTensor", lambda x: stacked(as_list(x)), CUBE)
case("TensorListStack", lambda x: array(3).write(1, x).stack(), X)
case("TensorListReserve", lambda x: array(2, element_shape=[4]).stack() + x[0], X)
case("TensorListSetItem", lambda x, i: array(3).unstack(x).write(i, x[0] * 2).stack(), X, ints(2))
case(
    "TensorListSetItem", lambda x, i: array(0, dynamic_size=True).write(0, x).write(i, -x).stack(), X, ints(1)
)
case("TensorListGetItem", lambda x, i: array(3).unstack(x).read(i), X, ints(1))
case("TensorListGather", lambda x: array(3).unstack(x).gather([2, 0]), X)
case("TensorListLength", lambda x: raw.TensorListLength(input_handle=as_list(x)), X)
case("TensorListConcatV2", lambda x: array(2).unstack(x).concat(), CUBE)
case("TensorListScatterIntoExistingList", lambda x: array(4).scatter([3, 0, 1], x).stack(), X)
case(
    "TensorListScatter", lambda x: stacked(raw.TensorListScatter(tensor=x, indices=[1, 2, 0], **ANY_SHAPE)), X
)
case(
    "TensorListScatterV2",
    lambda x: stacked(raw.TensorListScatterV2(tensor=x, indices=[0, 1, 2], num_elements=4, **ANY_SHAPE)),
    X,
)
for size in (2, 5):
    case(
        "TensorListResize",
        lambda x, size=size: stacked(raw.TensorListResize(input_handle=as_list(x), size=size)),
        X,
    )
case(
    "TensorListPushBack", lambda x: stacked(raw.TensorListPushBack(input_handle=as_list(x), tensor=-x[0])), X
)
case(
    "EmptyTensorList",
    lambda x: stacked(
        raw.TensorListPushBack(
            input_handle=raw.EmptyTensorList(max_num_elements=-1, **ANY_SHAPE, **FLOAT), tensor=x
        )
    ),
    X,
)


def popped(x):
    rest, last = raw.TensorListPopBack(input_handle=as_list(x), **ANY_SHAPE, **FLOAT)
    return stacked(rest), last


case("TensorListPopBack", popped, X)
case("IdentityN", lambda a, b: tf.identity_n([a, b])[1], X, Y)
