"""Cases, as in `op_cases`, for matrices, and for ops whose axes, strides and windows come at run time."""

from functools import partial

import numpy as np

from tests.tf.models import ints, normal, tf
from tests.tf.op_cases import CUBE, FLAGS, IMAGE, TIES, WHOLE, X, Y, call, case, raw

for name in ("Sum", "Mean", "EuclideanNorm"):
    call(name, CUBE, ints([-1, 0]))
call("Prod", CUBE, ints(1), keep_dims=True)
call("Max", TIES, ints([1, 0]), keep_dims=True)
call("Mean", WHOLE, ints([0]))
call("Any", FLAGS, ints([-2]))
call("ArgMax", CUBE, ints(-2))
call("Cumsum", CUBE, ints(1), exclusive=True, reverse=True)
call("ExpandDims", X, ints(-1))
call("Transpose", CUBE, ints([2, 0, 1]))
case("ConcatV2", lambda a, b, axis: tf.concat([a, b], axis), X, Y[:2], ints(0))
case("Split", lambda x, axis: tf.split(x, 2, axis), CUBE, ints(-1))
call("SplitV", CUBE, ints([-1, 1]), ints(1), num_split=2)
call("GatherV2", CUBE, ints([[2, 0]]), ints(1))
call("ReverseV2", CUBE, ints([-1, 0]))
call("Reverse", CUBE, [False, True, True])
call("Roll", CUBE, ints([1, -5, 2]), ints([1, -1, 1]))
call("StridedSlice", CUBE, ints([0, 9, -9]), ints([2, -9, 3]), ints([1, -2, 2]))
case(
    "StridedSlice",
    lambda x, step: (x[None, ..., ::step], x[1, 1::step], x[..., :1:-step, None]),
    CUBE,
    ints(-2),
)
call("SpaceToBatchND", IMAGE, ints([2, 3]), ints([[1, 0], [2, 1]]))
call("BatchToSpaceND", normal(6, 2, 3), ints([3]), ints([[1, 2]]))
for padding in ("SAME", "VALID"):
    call("MaxPoolV2", IMAGE, ints([1, 3, 2, 1]), ints([1, 2, 3, 1]), padding=padding)
case("Pad", lambda x, n: tf.abs(tf.signal.rfft(x, n)), X, ints([6]), fixed=(1,))
case("Tile", lambda counts, x: tf.tile(x, counts), ints([2, 3]), X)
call("ToBool", X[:0])
call("ToBool", X[0, 0])
call("Bitcast", X, type=tf.int32)
call("InTopKV2", np.float32([*TIES, [0, np.inf, 0, 0], [1, 2, 3, 4]]), ints([2, 2, 0, 1, 4]), ints(2))
case(
    "SoftmaxCrossEntropyWithLogits", lambda x: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=abs(Y)), X
)
call("SparseSoftmaxCrossEntropyWithLogits", labels=ints([3, 0, 1]), features=X)
case("SplitV", lambda sizes: tf.split(X, sizes, 1, 2), ints([1, -1]))
case("TensorScatterAdd", lambda at: tf.tensor_scatter_nd_add(CUBE, at, Y[:2]), ints([[1, 2], [0, 1]]))
case(
    "DepthwiseConv2dNative",
    lambda w: tf.nn.depthwise_conv2d(IMAGE, w, [1] * 4, "SAME"),
    normal(2, 3, 4, 2),
    fixed=(0, 1, 3),
)
for name in ("Equal", "NotEqual"):
    call(name, X, Y[:2], incompatible_shape_error=False, fixed=(0,))
call("RightShift", np.uint64([2**63 + 5, 9]), np.uint64([3, 2**63]), onnx=False)

ALIGNMENTS = ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")
for align, k in zip(ALIGNMENTS, ((-1, 2), (-2, 3), (1, 3), (-2, -1)), strict=True):
    diagonals = tf.linalg.diag_part(CUBE, k=k).numpy() + 1
    call("MatrixDiagPartV3", CUBE, k=k, padding_value=9.0, align=align)
    call("MatrixSetDiagV3", CUBE, diagonals, k=k, align=align, fixed=(0, 1, 2))
    call("MatrixDiagV3", diagonals, k=k, num_rows=-1, num_cols=-1, padding_value=9.0, align=align, fixed=(1,))
call("MatrixSetDiagV3", CUBE, CUBE[:, :2, :3], ints([-1, 0]), fixed=(0, 1, 2))
call("MatrixDiagPartV2", CUBE, k=(-2, 1), padding_value=9.0)
call("MatrixDiagPartV3", CUBE, ints(-1), np.float32(9))
call("MatrixSetDiagV2", CUBE, X[:2, :2], k=2)
call("MatrixDiagV3", WHOLE, ints([-1]), ints(-1), ints(6), ints(7))
call("MatrixDiagV3", WHOLE[0], ints([1, 1]), ints(6), ints(-1), ints(7))
for k in ([-1, 0], [1, 1]):  # the rank depends on whether these are equal
    case(
        "MatrixDiagPartV3",
        lambda x, k: tf.reshape(raw.MatrixDiagPartV3(input=x, k=k, padding_value=9.0), [-1]),
        CUBE,
        ints(k),
    )
    diag = partial(raw.MatrixDiagV3, num_rows=-1, num_cols=-1, padding_value=9.0)
    case(
        "MatrixDiagV3", lambda x, k, diag=diag: tf.reshape(diag(diagonal=x, k=k), [-1]), CUBE[:, :2], ints(k)
    )

call("Diag", X)
call("DiagPart", normal(2, 3, 2, 3))

SQUARES = (normal(2, 4, 4) + np.eye(4, dtype=np.float32)[[2, 0, 3, 1]] * 4) * (
    1 - np.eye(4, dtype=np.float32)
)  # which need pivoting
call("MatrixDeterminant", SQUARES)
call("LogMatrixDeterminant", SQUARES)
call("MatrixInverse", SQUARES, adjoint=True)
call("MatrixSolve", SQUARES[0], X.T)
