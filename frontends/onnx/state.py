"""State as `to_onnx` writes it: an input with a default initializer, and an output `<name>_next`."""

from collections.abc import Collection, Mapping
from typing import Any

from onnx import GraphProto

from bridge._builder import Constant
from bridge._builder.operations.tensors import to_sizes
from bridge._builder.programs.program import State
from bridge._errors import BridgeError
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.translator import Names, Translator


def carried_names(graph: GraphProto, asked_for: Collection[str]) -> list[str]:
    """A caller who asks for `<name>_next` by name gets it as an ordinary output."""
    defaults, outputs = {t.name for t in graph.initializer}, {info.name for info in graph.output}
    outputs.difference_update(asked_for)
    names = [info.name for info in graph.input if info.name in defaults and f"{info.name}_next" in outputs]
    return names if asked_for or len(names) < len(outputs) else []


def slot(graph: GraphProto, name: str, translator: Translator, inputs: Mapping[str, Any]) -> State:
    """State with a dynamic size has a default of one row, which the graph expands to the input's batch."""
    initial = Constant(protos.tensor(protos.initializers(graph)[name], translator.folder))
    readers = [node for node in graph.node if name in protos.names_read(node)]
    if [(node.op_type, len(node.input)) for node in readers] == [("Expand", 2)] and readers[0].input[
        0
    ] == name:
        target = translator.main_graph(graph, Names(dict(inputs)), [readers[0].input[1]], cut=True)
        translator.problems.raise_any()
        shape = tuple(to_sizes(target[0]))
        if len(shape) == initial.ndim and all(a in (1, b) for a, b in zip(initial.shape, shape, strict=True)):
            return State(name, initial, shape)
    (info,) = (info for info in graph.input if info.name == name)
    if protos.port(name, info).dims != initial.shape:
        raise BridgeError(
            f"{name!r} looks like state, but the graph does not say what shape it has; "
            f"to pass it yourself, list it in inputs="
        )
    return State(name, initial, initial.shape)
