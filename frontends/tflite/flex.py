"""Flex ops. Each holds a TensorFlow node, and may make a list of tensors that loops and branches pass on."""

import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any

from flatbuffers import flexbuffers

from bridge._builder import Value
from bridge._builder.graph import scope
from bridge._errors import Invalid, Unsupported
from bridge.frontends.formats import tensorflow_node
from bridge.frontends.tflite.flatbuffer import Graph, Operator
from bridge.frontends.tflite.ops.table import op


def is_one(operator: Operator) -> bool:
    """Unless the user has registered an op for it."""
    return operator.type.startswith("CUSTOM Flex") and op.get(operator.type) is None


def causes(operator: Operator) -> list[str]:
    try:
        _converted(operator, [None], [0])
    except Unsupported as error:
        return [str(error)]
    return []


def results(operator: Operator, inputs: Sequence[Any], graph: Graph) -> list[Any]:
    """With None for those that nothing reads, which need no support."""
    read = {*graph.outputs, *(index for other in graph.operators for index in other.inputs)}
    ports = [port for port, index in enumerate(operator.outputs) if index in read or not port]
    return list(map(_converted(operator, inputs, ports).get, range(len(operator.outputs))))


def _converted(operator: Operator, inputs: Sequence[Any], ports: Collection[int]) -> dict[int, Any]:
    try:
        node_def = flexbuffers.GetRoot(operator.options["custom_options"]).AsVector[1].AsStringBytes
    except (LookupError, TypeError, ValueError, struct.error) as error:
        raise Invalid("Flex ops hold a TensorFlow node in their options, and this one does not") from error
    return tensorflow_node(bytes(node_def), operator.name, inputs, ports)


def is_list(x: Any) -> bool:
    return hasattr(x, "stacked")


def as_tensor(x: Any) -> Any:
    """Control flow carries a list as one tensor."""
    return x.stacked() if is_list(x) else x


def like(x: Any, tensor: Value) -> Any:
    return x.holding(tensor) if is_list(x) else tensor


def with_shaped_lists(
    values: Sequence[Any], changing: Collection[int], body: Callable[..., Sequence[Any]]
) -> list[Any]:
    """A list may start without the shape of its elements, so one step of the loop is tried."""
    shaped = list(values)
    if shapeless := [i for i in changing if is_list(values[i]) and not values[i].has_shape]:
        with scope.nested_scope() as inner:
            after = body(
                *(Value(x.type) if i in changing and not is_list(x) else x for i, x in enumerate(values))
            )
        for i in shapeless:
            shaped[i] = values[i].shaped_like(after[i], inner)
    return shaped
