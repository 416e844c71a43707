"""Infers the rank of an input, and its number of features, from the ops that use it."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bridge._builder import Constant, Value
from bridge.frontends.tf.graph import WHILES, Graph, Node, Ref
from bridge.frontends.tf.variables import Variable


def _names(*texts: str) -> list[str]:
    return " ".join(texts).split()


# The rank that an op demands of each input.
_DEMANDED: dict[str, tuple[int | None, ...]] = {
    **dict.fromkeys(_names("MaxPool AvgPool FusedBatchNorm FusedBatchNormV2 LRN DepthToSpace"), (4,)),
    **dict.fromkeys(_names("SpaceToDepth ResizeBilinear ResizeNearestNeighbor ResizeBicubic"), (4,)),
    **dict.fromkeys(_names("Conv2D DepthwiseConv2dNative"), (4, 4)),
    **dict.fromkeys(_names("Conv3D MaxPool3D AvgPool3D"), (5,)),
    **dict.fromkeys(_names("CudnnRNN CudnnRNNV2 CudnnRNNV3"), (3,)),
    **dict.fromkeys(_names("CTCGreedyDecoder CTCBeamSearchDecoder"), (3, 1)),
    **dict.fromkeys(_names("BlockLSTM BlockLSTMV2"), (0, 3, 2, 2)),
}
_DEMANDED |= {"LSTMBlockCell": (2, 2, 2), "GRUBlockCell": (2, 2), "MatMul": (2, 2), "Mfcc": (3, 0)}
_DEMANDED |= {"AudioSpectrogram": (2,), "ReverseSequence": (None, 1), "Range": (0, 0, 0)}
# Their first input has the shape of their result, or else its rank.
_SAME_SHAPE = _names(
    "Identity StopGradient CheckNumerics EnsureShape Cast Neg Abs Sign Square Sqrt Rsqrt Exp Log Log1p Floor",
    "Ceil Round Reciprocal Sin Cos Erf Tanh Sigmoid Relu Relu6 LeakyRelu Elu Selu Softplus Softsign Softmax",
    "LogSoftmax BiasAdd ClipByValue LogicalNot ZerosLike OnesLike Cumsum ReverseV2 ReverseSequence",
)
_ITEM_PER_AXIS = _names("Transpose Slice Tile Pad PadV2 MirrorPad")  # in their second input
_SAME_RANK = [*_SAME_SHAPE, *_ITEM_PER_AXIS, *_names("SplitV SpaceToBatchND BatchToSpaceND TopKV2")]
_BROADCASTING = _names(
    "Add AddV2 Sub Mul Div RealDiv DivNoNan FloorDiv FloorMod Pow Maximum Minimum SquaredDifference",
    "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr SelectV2",
)
_REDUCING = _names("Sum Mean Max Min Prod All Any ArgMax ArgMin")
_ADDED_AXES = {"ExpandDims": 1, "OneHot": 1, "Unpack": -1}
_RATE = re.compile(r"(^|/)dropout(_\d+)?/(div|truediv|RealDiv)$")  # `tf.nn.dropout` divides by one number
# The positions of a cell's input, output and kernel.
_CELLS = {
    "BlockLSTM": (1, 3, 4),
    "BlockLSTMV2": (1, 3, 4),
    "LSTMBlockCell": (0, 2, 3),
    "GRUBlockCell": (0, 1, 2),
}

Found = Iterator[tuple[int, int | None]]  # the position of an input, and a number or None where it is open


def shapes(graph: Graph, values: Mapping[Ref, Any]) -> dict[Ref, tuple[int | None, ...]]:
    """Those without which the graph cannot run. `values` has what could be converted so far.

    Of the sizes only the last is looked for, because a cell is fused only if it has that one.
    """
    ranks, widths = (_backwards(graph, values, rule) for rule in (_ranks, _widths))
    return {ref: (*[None] * rank, widths.get(ref))[1:] for ref, rank in ranks.items() if rank <= 32}


def _backwards(graph: Graph, values: Mapping[Ref, Any], rule: Callable[..., Found]) -> dict[Ref, int]:
    found: dict[Ref, int] = {}
    results: dict[str, int] = {}  # of any of a node's outputs
    for node in reversed(graph.nodes.values()):
        operands = [_operand(ref, graph, values) for ref in node.inputs]
        result = results.get(node.name) if node.op in ("Unpack", "Split") else found.get(Ref(node.name))
        pairs = [*rule(node, result, [*operands, *[None] * 5])]
        source = graph.nodes.get(node.inputs[0].node) if node.op == "Unpack" and node.inputs else None
        if rule is _ranks and source and source.op == "Shape":
            found |= dict.fromkeys(source.inputs, node.attr("num"))
        for i, number in pairs:
            if number is not None and number >= 0 and i < len(node.inputs):
                found[node.inputs[i]] = results[node.inputs[i].node] = number
    return found


def _operand(ref: Ref, graph: Graph, values: Mapping[Ref, Any]) -> Any:
    """Of a TensorArray, whose length may be waiting for the rank, only the shape of an element."""
    if (source := graph.nodes.get(ref.node)) and source.op == "TensorArrayV3":
        return source.attr("element_shape")
    return x.initial if isinstance(x := values.get(ref), Variable) else x


def _rank(x: Any) -> int | None:
    return x.ndim if isinstance(x, Value) and x.dims is not None else None


def _size(x: Any, axis: int) -> int | None:
    return size if _rank(x) and isinstance(size := x.shape[axis], int) else None


def _numbers(x: Any) -> list[Any]:
    return x.tensor.flatten().tolist() if isinstance(x, Constant) and x.ndim < 2 else []


def _element(node: Node, operands: list[Any]) -> tuple[int, Sequence[Any]] | None:
    """If the node fills a list from an input's rows: that input's position, and the shape of a row."""
    if node.op == "TensorListFromTensor" and _numbers(operands[1]):
        return 0, _numbers(operands[1])
    if node.op == "TensorArrayScatterV3" and isinstance(operands[0], tuple) and operands[0]:
        return 2, operands[0]
    return None


def _ranks(node: Node, result: int | None, operands: list[Any]) -> Found:
    op, known, second = node.op, list(map(_rank, operands[: len(node.inputs)])), operands[1]
    yield from enumerate(_DEMANDED.get(op, ()))
    if op in _ITEM_PER_AXIS:
        yield 0, _size(second, 0)
    elif op in ("ConcatV2", "Pack", "AddN", "BatchMatMul"):
        parts = known[: len(known) - (op == "ConcatV2")]
        own = None if result is None else result - (op == "Pack")
        yield from ((i, next((rank for rank in parts if rank is not None), own)) for i in range(len(parts)))
    elif op in WHILES:
        yield from enumerate(map(_backwards(node.bodies[1], {}, _ranks).get, node.bodies[1].params))
    elif op == "If" and node.name.endswith("/(if)"):  # TF1's
        yield 0, 0
    elif _RATE.search(node.name):
        yield 1, 0
    elif element := _element(node, operands):
        yield element[0], len(element[1]) + 1
    if result is None:
        return
    if op in _SAME_RANK or op == "Split":
        yield int(op == "Split"), result
    elif op in _ADDED_AXES:
        yield 0, result - _ADDED_AXES[op]
    elif op in _BROADCASTING:
        wide = [i for i, rank in enumerate(known) if rank is None or rank >= result]
        yield from ((i, result) for i in wide if len(wide) == 1 or not result)
    elif op in _REDUCING and isinstance(second, Value) and second.static_numel is not None:
        yield 0, result + (0 if node.attr("keep_dims") else second.static_numel)
    elif op == "Squeeze" and node.attr("squeeze_dims"):
        yield 0, result + len(node.attr("squeeze_dims"))
    elif op == "StridedSlice":
        dropped, added = (node.attr(f"{kind}_axis_mask").bit_count() for kind in ("shrink", "new"))
        yield 0, result + dropped - added
    elif op in ("Gather", "GatherV2", "ResourceGather") and known[0] and not node.attr("batch_dims"):
        yield 1, result - known[0] + 1


def _widths(node: Node, result: int | None, operands: list[Any]) -> Found:
    op, (first, second, *_) = node.op, operands
    if op == "MatMul" and not node.attr("transpose_a") and _rank(second) == 2:
        yield 0, _size(second, int(node.attr("transpose_b")))
    elif op in _CELLS:
        x, h, kernel = _CELLS[op]
        if (rows := _size(operands[kernel], 0)) and (cells := _size(operands[h], -1)):
            yield x, rows - cells
    elif (element := _element(node, operands)) and isinstance(element[1][-1], int):
        yield element[0], element[1][-1]
    elif result is None or not (rank := _rank(second if op == "Split" else first)):
        return
    elif op == "ConcatV2" and _numbers(operands[len(node.inputs) - 1]) in ([-1], [rank - 1]):
        sizes = [_size(x, -1) for x in operands[: len(node.inputs) - 1]]
        if sizes.count(None) == 1:
            yield sizes.index(None), result - sum(filter(None, sizes))
    elif (
        op in _SAME_SHAPE or (op in _BROADCASTING and _rank(second) == 0) or _keeps_last(node, rank, operands)
    ):
        yield int(op == "Split"), result


def _keeps_last(node: Node, rank: int, operands: list[Any]) -> bool:
    if node.op == "Transpose":
        return _numbers(operands[1])[-1:] == [rank - 1]
    if node.op == "StridedSlice" and not (node.attr("ellipsis_mask") or node.attr("new_axis_mask")):
        strides, whole = _numbers(operands[3]), node.attr("begin_mask") & node.attr("end_mask")
        is_whole = strides[-1:] == [1] and (whole & ~node.attr("shrink_axis_mask")) >> (rank - 1)
        return 0 < len(strides) < rank or bool(is_whole)
    axes = {
        "Unpack": [node.attr("axis")],
        "Squeeze": node.attr("squeeze_dims"),
        "Split": _numbers(operands[0]),
    }
    return bool(axes.get(node.op)) and not {-1, rank - 1} & set(axes[node.op])
