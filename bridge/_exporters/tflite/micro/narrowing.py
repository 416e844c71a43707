"""The last rewrites of a graph for TFLite Micro, which come after its integer ops have been made."""

import torch

from bridge._builder.formats.tflite_schema import schema
from bridge._errors import BridgeError
from bridge._exporters.tflite.graph import Graph, Operator, Tensor
from bridge._exporters.tflite.micro.kernels import DTYPES, data_of

_PICKING = ("GATHER", "MIRROR_PAD", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN")


def narrow(graph: Graph) -> None:
    operators, graph.operators = graph.operators, []
    for x in (*graph.inputs, *(x for o in operators for x in (*o.inputs, *o.outputs))):
        if x is not None and x.dtype == torch.int64 and not x.scales:  # a bias of 16-bit layers has scales
            _to_int32(x)
    same: dict[Tensor, Tensor] = {}
    for operator in operators:
        inputs = operator.inputs = [same.get(x, x) for x in operator.inputs]
        if "outputType" in operator.options:
            operator.options["outputType"] = schema.TensorType.INT32
        if operator.type == "CAST" and (y := operator.outputs[0]).dtype == inputs[0].dtype == torch.int32:
            if y not in graph.outputs:
                same[y] = inputs[0]
                continue
        elif operator.type == "FILL" and inputs[1].dtype not in DTYPES["FILL"]:
            operator.type, operator.inputs = "BROADCAST_TO", inputs[::-1]
        elif operator.type in _PICKING and (x := data_of(operator)) and x.dtype == torch.int16:
            _through_floats(graph, operator, x)
            continue
        graph.add(operator)


def _to_int32(x: Tensor) -> None:
    x.dtype = torch.int32
    if x.data is not None:
        if not torch.equal(narrowed := x.data.int(), x.data):
            raise BridgeError(
                f"TFLite Micro has no int64, and {x.name or 'a constant'!r} does not fit in int32"
            )
        x.data = narrowed


def _through_floats(graph: Graph, operator: Operator, x: Tensor) -> None:
    """An op that only picks among its numbers gives the same on floats that hold them."""

    def as_float(like: Tensor) -> Tensor:
        return Tensor(torch.float32, like.shape, like.signature, like.name)

    operator.inputs[0] = graph.add(Operator("CAST", [x], [as_float(x)])).outputs[0]
    if (y := operator.outputs[0]).dtype != x.dtype:
        graph.add(operator)
        return
    operator.outputs = [as_float(y)]
    graph.add(Operator("CAST", graph.add(operator).outputs, [y]))
