"""Runs ONNX's full checker on a model of any size, without copying its weights."""

import math
from typing import Any

import onnx
from onnx import ModelProto, helper

from bridge._errors import BridgeError

_MOST_READ = 4096  # elements of a tensor whose values shape inference may need


def check(model: ModelProto) -> None:
    """Large weights become inputs of a copy, since their types are all that the checker reads."""
    graph, copy = model.graph, ModelProto(graph=_without(model.graph, "initializer"))
    copy.MergeFrom(_without(model, "graph"))
    inputs = {info.name for info in graph.input}
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= _MOST_READ:
            copy.graph.initializer.append(tensor)
        elif tensor.name not in inputs:
            copy.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for info in (*graph.input, *graph.output):
        if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape"):
            advice = "; give example_inputs, or convert with shapes=" if info.name in inputs else ""
            raise BridgeError(f"ONNX requires the rank of {info.name!r}, which is not fixed{advice}")
    try:
        onnx.checker.check_model(copy, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise BridgeError(f"the module would give an ONNX file that is not valid: {str(error)!r}") from error


def _without(message: Any, name: str) -> Any:
    return type(message)(**{field.name: value for field, value in message.ListFields() if field.name != name})
