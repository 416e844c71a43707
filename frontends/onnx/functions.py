"""Function bodies, the model's own and those in ONNX's schemas, as graphs for one call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, helper

from bridge._builder import Value
from bridge._builder.formats.onnx_types import ONNX_DTYPES
from bridge._errors import Unsupported
from bridge.frontends.onnx import protos


def defining_schema(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    """The op's schema, if that defines it by a function body."""
    if not onnx.defs.has(op_type, opset, domain):
        return None
    schema: Any = onnx.defs.get_schema(op_type, opset, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def from_schema(schema: Any, node: NodeProto, inputs: Sequence[Any]) -> FunctionProto:
    if schema.has_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        types = [_type(x).SerializeToString() for x in inputs]
        newest = max(schema.context_dependent_function_opset_versions)
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                newest, node.SerializeToString(), types
            )
        except (ValueError, RuntimeError, onnx.shape_inference.InferenceError) as error:
            raise Unsupported(f"ONNX cannot build its definition: {error}") from error
    function = FunctionProto.FromString(text)
    if not function.node:
        raise Unsupported("ONNX does not define it for these inputs and attributes")
    function.attribute_proto.extend(
        a.default_value for a in schema.attributes.values() if a.default_value.type
    )
    return function


def _type(x: Any) -> TypeProto:
    if x is None:
        return TypeProto()
    if not isinstance(x, Value):
        raise Unsupported(f"it cannot take {x}")
    dims = None if x.dims is None else [dim if isinstance(dim, int) else None for dim in x.dims]
    return helper.make_tensor_type_proto(ONNX_DTYPES[x.dtype], dims)


def instantiated(function: FunctionProto, call: NodeProto) -> GraphProto:
    """The body with the call's attributes filled in, and the inputs that it leaves out blanked."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise Unsupported("it has more inputs or outputs than its function")
    given = {entry.name: entry for entry in (*function.attribute_proto, *call.attribute)}
    left_out = set(function.input) - {
        name for name, actual in zip(function.input, call.input, strict=False) if actual
    }
    graph = GraphProto(node=function.node)
    _fill(graph.node, given, left_out, protos.node_name(call))
    return graph


def _fill(
    nodes: Iterable[NodeProto], given: Mapping[str, AttributeProto], left_out: set[str], path: str
) -> None:
    for node in nodes:
        node.name = f"{path}/{protos.node_name(node)}"
        node.input[:] = ["" if name in left_out else name for name in node.input]
        for graph in protos.subgraphs(node):
            _fill(graph.node, given, left_out - {info.name for info in graph.input}, path)
        for i, entry in reversed(list(enumerate(node.attribute))):
            if entry.ref_attr_name in given:
                name = entry.name
                entry.CopyFrom(given[entry.ref_attr_name])
                entry.name = name
            elif entry.ref_attr_name:
                del node.attribute[i]
