"""Cases, as in `op_cases`, for the ops of sparse and ragged tensors, sets and counts."""

from functools import partial

import numpy as np

from tests.tf.models import ints, normal, tf
from tests.tf.op_cases import BINS, CUBE, WHOLE, X, Y, call, case, raw

longs = partial(ints, dtype=np.int64)
HOLES = np.float32([[0, 0, 0, 0], [1, 0, 2, 3], [0, 0, 0, 0], [0, 4, 0, 5], [0, 0, 0, 0]])
SOLID = np.where(CUBE > 0.3, CUBE, 0)


def parts(result):
    return tf.nest.flatten(result, expand_composites=True)


def on_sparse(op, function, *inputs, **options):
    case(op, lambda x, *rest: parts(function(tf.sparse.from_dense(x), *rest)), *inputs, **options)


on_sparse("SparseReorder", lambda x: tf.sparse.transpose(x, [2, 0, 1]), SOLID)
on_sparse("SparseReshape", lambda x: tf.sparse.reshape(x, [-1, 2, 3]), SOLID)
on_sparse("SparseReshape", tf.sparse.reshape, SOLID, longs([4, -1]))
call("SparseReshape", np.zeros((0, 2), np.int64), longs([0, 4]), longs([2, -1, 2]), fixed=(1,))
on_sparse("SparseFillEmptyRows", tf.sparse.fill_empty_rows, HOLES, np.float32(7))
on_sparse("SparseFillEmptyRows", lambda x: tf.sparse.fill_empty_rows(x, 7), np.zeros((2, 1, 3), np.int32))
call("SparseFillEmptyRows", longs([[3, 1], [0, 2], [3, 0]]), X[0, :3], longs([5, 3]), Y[0, 0], fixed=(1,))
on_sparse("SparseSlice", lambda x: tf.sparse.slice(x, [1, 1], [3, 9]), HOLES)
on_sparse("SparseConcat", lambda x: tf.sparse.concat(-2, [x, x * 2]), SOLID)
on_sparse("SparseSplit", lambda x: tf.sparse.split(x, 3, -2), HOLES)
on_sparse(
    "SparseAdd",
    lambda a, b: tf.sparse.add(a, tf.sparse.from_dense(b), 2.5),
    HOLES,
    np.float32([[1, 0, -4, 0]] * 5),
)
on_sparse("SparseSoftmax", tf.sparse.softmax, SOLID)
on_sparse("SparseReduceMax", lambda x: tf.sparse.reduce_max(x, 1), -HOLES)
on_sparse("SparseDenseCwiseDiv", lambda x, y: x / y, SOLID, X[0])
on_sparse("SparseTensorDenseAdd", tf.sparse.add, SOLID, CUBE)
on_sparse("SparseDenseCwiseMul", lambda x, y: x * y, SOLID, X)
on_sparse("SparseReduceSum", lambda x: tf.sparse.reduce_sum(x, [0, -1]), SOLID)
on_sparse("SparseReduceSum", lambda x: tf.sparse.reduce_sum(x, 1, keepdims=True), SOLID)
on_sparse("SparseTensorDenseMatMul", tf.sparse.sparse_dense_matmul, HOLES, normal(4, 3))
on_sparse(
    "SparseTensorDenseMatMul", lambda a, b: tf.sparse.sparse_dense_matmul(a, b, True, True), HOLES, HOLES.T
)
for name in ("Sum", "Mean", "SqrtN"):
    call(f"SparseSegment{name}", CUBE[0], ints([2, 0, 2, 1]), ints([0, 0, 3, 3]))
    call(f"SparseSegment{name}WithNumSegments", CUBE, longs([1, 0, 1]), ints([1, 1, 2]), ints(5))
call("SparseSegmentSum", X[:0], ints([]), ints([]))
case(
    "SparseSegmentMean",
    lambda w, x: tf.nn.safe_embedding_lookup_sparse(w, tf.sparse.from_dense(x)),
    normal(6, 2),
    longs(HOLES),
    fixed=(1,),
)

SETS = (
    ints([[[5, 1, 1, 9], [2, 2, 2, 2]], [[7, 3, 4, 0], [0, 1, 2, 3]]]),
    ints([[[1, 9, 1], [3, 3, 4]], [[8, 8, 8], [3, 0, 1]]]),
)
for operation in ("a-b", "b-a", "intersection", "union"):
    call("DenseToDenseSetOperation", *SETS, set_operation=operation)
call("DenseToDenseSetOperation", WHOLE, WHOLE, set_operation="a-b")
call("ListDiff", ints([4, 1, 7, 1, 3]), ints([3, 9, 4]))
call("Unique", np.float32([2, np.nan, 0, 2, -0.0, np.nan, np.inf, 1, 0]))
call("Unique", longs([]), out_idx=tf.int64)
call("UniqueWithCounts", ints([4, 1, 4, 4, -2, 1]))
call("UniqueV2", BINS[[1, 0, 1]], axis=[0], fixed=(1,))
call("UniqueWithCountsV2", BINS[:, [1, 0, 1]], axis=[-1], fixed=(0,))
call("Bincount", BINS, ints(5), weights=ints([]))
call("Bincount", BINS[0], ints(9), X[0])
call("DenseBincount", longs([[2**63 - 1, 1], [0, 1]]), size=longs(2), weights=longs([]))
on_sparse("SparseBincount", lambda x: tf.math.bincount(x, minlength=5, maxlength=5, axis=-1), BINS)

LENGTHS, INNER = ints([2, 0, 3, 1]), ints([1, 0, 2, 2, 0, 1])
ROWS, ROW = normal(6, 2), tf.RaggedTensorSpec([None], tf.float32, ragged_rank=0)


def on_ragged(op, function, *inputs, **options):
    def nested(x, *lengths):
        return tf.RaggedTensor.from_nested_row_lengths(x, lengths)

    case(op, lambda x, a, *rest: parts(function(nested(x, a), *rest)), ROWS, LENGTHS, *inputs, **options)
    case(
        op,
        lambda x, a, b, *rest: parts(function(nested(x, a, b), *rest)),
        ROWS,
        LENGTHS,
        INNER,
        *inputs,
        **options,
    )


on_ragged("RaggedGather", tf.gather, ints([2, 1, 2, 0]))
on_ragged("RaggedGather", tf.gather, ints([[3, 2], [1, 1], [0, 2]]))
on_ragged("RaggedTensorToSparse", lambda x: x.to_sparse())
on_ragged("RaggedTensorToTensor", lambda x, default: x.to_tensor(default), X[0, :2], fixed=(1,))
on_ragged("RaggedTensorToTensor", lambda x: x.to_tensor(shape=[5, 2, *[None] * (x.shape.rank - 2)]))
on_ragged("RaggedRange", lambda x: x[:, 1:])
case(
    "RaggedTensorToTensor",
    lambda x, ids: tf.RaggedTensor.from_value_rowids(x, ids, 5).to_tensor(-1.0, shape=[3, None, 2]),
    ROWS,
    longs([0, 0, 2, 3, 3, 3]),
)
case("RaggedTensorToTensor", lambda x: tf.ragged.boolean_mask(x, x > 0).to_tensor(), X)
case("RaggedTensorToTensor", lambda x: tf.ragged.boolean_mask(x, x > 9).to_tensor(), X)
case(
    "RaggedBincount",
    lambda x: tf.math.bincount(tf.ragged.boolean_mask(x, x > 0), minlength=4, maxlength=4, axis=-1),
    BINS,
)
call("RaggedRange", ints([0, 5, 8, 3]), ints([3, 5, 1, -4]), ints([2, 1, -3, 1]))
call("RaggedRange", np.float32(0.5), np.float32([2, 0.5, 1.3]), np.float32(0.4), Tsplits=tf.int32)
call("RaggedFillEmptyRows", longs([1, 1, 3]), X[0, :3], longs(5), Y[0, 0])
call("RaggedRange", longs(2), longs(9), longs(3))
on_ragged("RaggedGather", tf.gather, ints(2))
on_ragged("RaggedTensorFromVariant", lambda x: tf.map_fn(lambda row: row[::-1] * 2, x))
on_ragged("RaggedTensorToVariant", lambda x: tf.map_fn(tf.reduce_sum, x, fn_output_signature=tf.float32))
for rows in (X, X[:0]):
    case(
        "RaggedTensorToVariant",
        lambda x: parts(tf.map_fn(lambda row: row[row > 0], x, fn_output_signature=ROW)),
        rows,
    )
case("Bincount", lambda weights: raw.Bincount(arr=BINS, size=5, weights=weights), np.float32([]))
case(
    "SparseFillEmptyRows",
    lambda shape: raw.SparseFillEmptyRows(
        indices=[[1, 1]], values=[2.0], dense_shape=shape, default_value=7.0
    ),
    longs([3, 2]),
)
