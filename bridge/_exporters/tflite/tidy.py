"""The last rewrites of a graph: fused activations, no unread ops, and what runtimes insist on."""

import torch

from bridge._builder.formats.tflite_schema import schema
from bridge._builder.operations.quantization import QUANTIZED_DTYPES
from bridge._exporters.tflite.graph import LAYERS, Graph, Operator, Tensor

_ACTIVATED = {*LAYERS, "CONV_3D", "ADD", "SUB", "MUL", "AVERAGE_POOL_2D"}
COPYING = {"RESHAPE", "EXPAND_DIMS", "SQUEEZE", "TRANSPOSE", "STRIDED_SLICE", "GATHER", "REVERSE_V2", "TILE"}
COPYING |= {"BROADCAST_TO", "FILL", "SLICE"}


def remove_unread(graph: Graph) -> None:
    needed, kept = {*graph.outputs, *graph.effects}, []
    for operator in reversed(graph.operators):
        if not operator.outputs or not needed.isdisjoint(operator.outputs) or _asserts(operator):
            kept.append(operator)
            needed.update(operator.inputs)
    graph.operators = kept[::-1]


def _asserts(operator: Operator) -> bool:
    bodies = (value for value in operator.options.values() if isinstance(value, Graph))
    return any(graph.effects for body in bodies for graph in body.with_subgraphs())


def join_reshapes(graph: Graph) -> None:
    """A reshape of a reshape takes the first one's input, and is skipped if it restores that shape."""
    skipped: dict[Tensor, Tensor] = {}
    for operator in graph.operators:
        operator.inputs = [skipped.get(tensor, tensor) for tensor in operator.inputs]
        if operator.type == "RESHAPE" and (result := operator.outputs[0]).dtype == torch.float32:
            if (first := operator.inputs[0].producer) and first.type in ("RESHAPE", "EXPAND_DIMS", "SQUEEZE"):
                operator.inputs[0] = first.inputs[0]
            if operator.inputs[0].signature == result.signature and result.signature.count(-1) < 2:
                skipped[result] = operator.inputs[0]


def fuse_activations(graph: Graph) -> None:
    operators, readers, graph.operators = graph.operators, graph.readers(), []
    for operator in operators:
        if operator.type in ("RELU", "RELU6", "RELU_N1_TO_1") and readers[operator.inputs[0]] == 1:
            layer = operator.inputs[0].producer
            if layer and layer.type in _ACTIVATED and "fusedActivationFunction" not in layer.options:
                layer.options["fusedActivationFunction"] = getattr(
                    schema.ActivationFunctionType, operator.type
                )
                layer.outputs, operator.outputs[0].producer = operator.outputs, layer
                continue
        graph.operators.append(operator)


def share_grids(graph: Graph) -> None:
    """Runtimes want an op that copies narrow integers to have a scale, and the same one on both sides."""

    def copied(operator: Operator) -> tuple[Tensor, Tensor] | None:
        if operator.type not in COPYING or operator.outputs[0].dtype not in QUANTIZED_DTYPES:
            return None
        return operator.inputs[operator.type == "FILL"], operator.outputs[0]

    for source, result in filter(None, map(copied, reversed(graph.operators))):
        if not source.scales:
            source.scales, source.zero = result.scales, result.zero
    operators, graph.operators = graph.operators, []
    for operator in operators:
        graph.add(operator)
        if pair := copied(operator):
            source, result = pair
            source.scales = source.scales or (1.0,)
            if not result.scales:
                result.scales, result.zero = source.scales, source.zero
            elif result.grid != source.grid:
                operator.outputs = [result.like(source.grid)]
                graph.add(Operator("CAST", operator.outputs, [result]))


def pin_dequantised_weights(graph: Graph) -> None:
    """LiteRT dequantises a constant once, into memory that it lays out again at each allocation.

    If that layout changes, the weights are read from the wrong place. So they come before any op whose size
    is decided late, and a variable of dynamic size, which moves to the heap at the first call, starts empty.
    """
    graph.operators.sort(key=lambda o: o.type != "DEQUANTIZE" or o.inputs[0].data is None)
    for operator in graph.operators:
        for tensor in operator.outputs:
            if tensor.variable:
                tensor.shape = tuple(max(size, 0) for size in tensor.signature)


def separate_outputs(graph: Graph, loop_body: bool) -> None:
    """Runtimes mishandle an output that is also a constant, an input or another output.

    A loop's body may hand an input on in the same position.
    """
    for i, x in enumerate(graph.outputs):
        if (x.producer is None or x in graph.outputs[:i]) and not (loop_body and x is graph.inputs[i]):
            graph.outputs[i] = _copy(graph, x)


def _copy(graph: Graph, x: Tensor) -> Tensor:
    shape = Tensor.holding(torch.tensor(x.signature, dtype=torch.int32))
    if x.signature.count(-1) > 1 or 0 in x.signature:
        shape = graph.add(
            Operator("SHAPE", [x], [shape.like()], {"outType": schema.TensorType.INT32})
        ).outputs[0]
    return graph.add(Operator("RESHAPE", [x, shape], [x.like()])).outputs[0]
