"""Unpacks a TFLite file into plain records, and checks that its indices point at something."""

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bridge._builder.formats import tflite_metadata
from bridge._builder.formats.tflite_schema import OP_NAMES, names_of, schema
from bridge._builder.graph import limits
from bridge._errors import BridgeError

_ACTIVATIONS = names_of(schema.ActivationFunctionType)
_PER_AXIS = {"strides": "stride_{}", "dilations": "dilation_{}_factor"}


@dataclass(frozen=True)
class Operator:
    type: str
    name: str  # its first output's, since TFLite does not name operators
    inputs: tuple[int, ...]  # -1 for one that is left out
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]  # they only hold scales
    options: dict[str, Any]  # those that differ from the schema's defaults
    subgraphs: dict[str, int]


@dataclass(frozen=True)
class Graph:
    tensors: Sequence[Any]  # of schema.TensorT
    names: Sequence[str]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: Sequence[Operator]


@dataclass(frozen=True)
class Entry:
    """A signature: a subgraph, with other names for its inputs and outputs."""

    graph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True)
class File:
    graphs: Sequence[Graph]
    buffers: Sequence[np.ndarray]  # of bytes
    entries: dict[str, Entry]
    description: str
    metadata: dict[str, bytes]


def unpack(source: Path | bytes) -> File:
    data = source.read_bytes() if isinstance(source, Path) else source
    try:
        packed, count = schema.Model.GetRootAs(data, 0), 0
        for i in range(packed.SubgraphsLength()):
            limits.check_nodes(count := count + 1 + packed.Subgraphs(i).OperatorsLength())
        model = schema.ModelT.InitFromObj(packed)
        buffers = [_buffer(buffer, data) for buffer in model.buffers or ()]
        types = [_type(code) for code in model.operatorCodes or ()]
        graphs = [_graph(graph, types, len(buffers)) for graph in model.subgraphs]
        for graph in graphs:
            _check([i for operator in graph.operators for i in operator.subgraphs.values()], len(graphs))
        _check([0], len(graphs))
        entries = {_text(s.signatureKey): _entry(s, graphs) for s in model.signatureDefs or ()}
        named = {_text(item.name): buffers[item.buffer].data for item in model.metadata or ()}
        return File(graphs, buffers, entries, _text(model.description), tflite_metadata.read(named, data))
    except (struct.error, AttributeError, IndexError, OverflowError, TypeError, ValueError) as error:
        raise BridgeError("the TFLite file is damaged or cut short") from error


def _buffer(buffer: Any, data: bytes) -> np.ndarray:
    if buffer.offset > 1:  # stored behind the flatbuffer, which cannot exceed 2 GB
        return np.frombuffer(data, np.uint8, buffer.size, buffer.offset)
    return np.asarray(() if buffer.data is None else buffer.data, np.uint8)


def _type(code: Any) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    name = OP_NAMES.get(number, f"builtin op {number}")
    return f"CUSTOM {_text(code.customCode)}" if name == "CUSTOM" else name


def _graph(graph: Any, types: Sequence[str], buffer_count: int) -> Graph:
    tensors = graph.tensors or []
    _check([tensor.buffer for tensor in tensors if tensor.buffer], buffer_count)
    names = [_text(tensor.name) or f"tensor_{i}" for i, tensor in enumerate(tensors)]
    inputs, outputs = (_check(ints(indices), len(tensors)) for indices in (graph.inputs, graph.outputs))
    return Graph(tensors, names, inputs, outputs, [_operator(o, types, names) for o in graph.operators or ()])


def _operator(operator: Any, types: Sequence[str], names: Sequence[str]) -> Operator:
    inputs, outputs = ints(operator.inputs), _check(ints(operator.outputs), len(names))
    _check([i for i in inputs if i != -1], len(names))
    type, table = types[operator.opcodeIndex], operator.builtinOptions or operator.builtinOptions2
    fields = {_snake_case(name): _plain(value) for name, value in (vars(table) if table else {}).items()}
    defaults = {
        _snake_case(name): value for name, value in (vars(table.__class__()) if table else {}).items()
    }
    subgraphs = {
        name.removesuffix("_subgraph_index"): fields.pop(name)
        for name in list(fields)
        if name.endswith("_subgraph_index")
    }
    for name, pattern in _PER_AXIS.items():
        if numbers := [fields.pop(key) for key in map(pattern.format, "dhw") if key in fields]:
            fields[name] = numbers
    options = {name: value for name, value in fields.items() if value != defaults.get(name)}
    if (activation := options.pop("fused_activation_function", None)) is not None:
        options["activation"] = _ACTIVATIONS.get(activation, str(activation))
    if operator.customOptions is not None and len(operator.customOptions):
        options["custom_options"] = bytes(operator.customOptions)
    name = names[outputs[0]] if outputs else type.lower()
    intermediates = _check(ints(operator.intermediates), len(names))
    return Operator(type, name, inputs, outputs, intermediates, options, subgraphs)


def _entry(signature: Any, graphs: Sequence[Graph]) -> Entry:
    inputs, outputs = (
        {_text(item.name): item.tensorIndex for item in items or ()}
        for items in (signature.inputs, signature.outputs)
    )
    _check([*inputs.values(), *outputs.values()], len(graphs[signature.subgraphIndex].tensors))
    return Entry(signature.subgraphIndex, inputs, outputs)


def _check(indices: Sequence[int], count: int) -> tuple[int, ...]:
    if not all(0 <= i < count for i in indices):
        raise IndexError("an index is out of range")
    return tuple(indices)


def ints(vector: Any) -> tuple[int, ...]:
    return () if vector is None else tuple(map(int, vector))


def _plain(value: Any) -> Any:
    return (
        value.tolist()
        if isinstance(value, np.ndarray)
        else _text(value)
        if isinstance(value, bytes)
        else value
    )


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="replace")


def _snake_case(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()
