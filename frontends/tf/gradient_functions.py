"""Finds the function that a node has in place of its op's gradient, in a SavedModel or in this process."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node, Nodes, Ref, origin
from bridge.frontends.tf.tensorflow import quietly, tf

OVERRIDE = "_gradient_op_type"  # the attribute that names it


class Found(NamedTuple):
    library: Any
    function: str
    captures: Sequence[str]  # the tensors beside the node that it reads
    targets: Sequence[int]  # the node's input that each result is for


# Takes the node and the FunctionDef that holds it, or None for the outermost graph.
Finder = Callable[[Node, Any], Found | None]


def is_plain(node: Node, nodes: Nodes) -> bool:
    """TensorFlow's swish, and its tanh in float64, spell out the true gradient to save memory or digits."""
    if node.op != "IdentityN" or len(node.inputs) not in (2, 3):
        return False
    y, x, *beta = (origin(nodes, ref) for ref in node.inputs)
    if beta:
        return _operands(_gate(y, x, nodes), "Mul", nodes) == {x, *beta}
    return _operands(y, "Tanh", nodes) == {x} and node.attr("T") == [tf.float64.as_datatype_enum] * 2


def is_old_swish(node: Node, nodes: Nodes) -> bool:
    """Before it had a `beta`, or a gradient that could be saved."""
    if node.op != "IdentityN" or len(node.inputs) != 2:
        return False
    y, x = (origin(nodes, ref) for ref in node.inputs)
    return _gate(y, x, nodes) == x


def _gate(y: Ref, x: Ref, nodes: Nodes) -> Ref | None:
    """z, if `y` is `x` * sigmoid(z)."""
    factors = _operands(y, "Mul", nodes)
    other = min(factors - {x}, default=None) if x in factors else None
    return min(_operands(other, "Sigmoid", nodes), default=None)


def _operands(ref: Ref | None, op: str, nodes: Nodes) -> set[Ref]:
    source = nodes.get(ref.node) if ref else None
    return {origin(nodes, x) for x in source.inputs} if source and source.op == op else set()


def saved(meta: Any, node: Node, function: Any) -> Found | None:
    library, objects = meta.graph_def.library, meta.object_graph_def
    names = {entry.registered_op_type: entry.gradient_func for entry in library.registered_gradients}
    if (name := names.get(node.attr(OVERRIDE), "")) not in objects.concrete_functions or function is None:
        return None
    concrete = objects.concrete_functions[name]
    captures = [objects.nodes[i].captured_tensor for i in concrete.bound_inputs]
    if any(x.concrete_function != function.signature.name for x in captures):
        return None
    results = concrete.output_signature.list_value.values
    targets = [i for i, result in enumerate(results) if not result.HasField("none_value")]
    return Found(library, name, [x.name for x in captures], targets)


def registered(node: Node, function: Any) -> Found | None:
    """Only for a live graph: a file's names mean nothing in this process."""
    from tensorflow.python.framework import ops

    name, dtypes = node.attr(OVERRIDE), protos.types(node.op, node.attrs, of_outputs=True)
    try:
        with quietly():
            gradient = tf.function(lambda *slopes: ops.gradient_registry.lookup(name)(None, *slopes))
            concrete = gradient.get_concrete_function(*(tf.TensorSpec(None, dtype) for dtype in dtypes))
        captures = concrete.captured_inputs
        if any(
            x.graph.get_operation_by_name(node.name).get_attr(OVERRIDE) != name.encode() for x in captures
        ):
            return None
    except Exception:  # a user's function may raise anything, and inference does not depend on it
        return None
    library = concrete.graph.as_graph_def().library
    library.function.append(concrete.function_def)
    targets = [i for i, x in enumerate(tf.nest.flatten(concrete.structured_outputs)) if x is not None]
    return Found(library, concrete.function_def.signature.name, [x.name for x in captures], targets)
