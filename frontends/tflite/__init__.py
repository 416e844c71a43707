"""Reads TFLite flatbuffers."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from bridge._builder import Block, Dim, Node, Size, T, Value
from bridge._builder.formats.tflite_metadata import refitted
from bridge._builder.graph import scope
from bridge._builder.graph.sizes import agree
from bridge._builder.programs.names import Namer
from bridge._builder.programs.program import Program, State, placeholder
from bridge._errors import BridgeError, Unsupported
from bridge._runtime.metadata import Metadata
from bridge._runtime.signature import Port, Signature
from bridge.frontends.request import Problems, Request, check_names
from bridge.frontends.tflite import storage
from bridge.frontends.tflite.flatbuffer import Entry, File, Graph, Operator, unpack
from bridge.frontends.tflite.translator import Abandoned, Frame, Translator, from_inputs
from bridge.frontends.tflite.variables import Handle, state_tensors

_CONVERTERS = (
    "MLIR Converted.",
    "TOCO Converted.",
    "bridge",
)  # descriptions that only say who wrote the file


def op_counts(source: Path | bytes) -> Counter[str]:
    graphs = unpack(source).graphs
    return Counter(operator.type.removeprefix("CUSTOM ") for graph in graphs for operator in graph.operators)


def read(source: Path | bytes, request: Request) -> Program:
    file, problems = unpack(source), Problems()
    entry = _entry(file, request.signature)
    graph = file.graphs[entry.graph]
    outputs = _named(graph, entry.outputs, request.outputs, graph.outputs)
    inputs = _named(graph, entry.inputs, request.inputs, graph.inputs)
    if not outputs:
        raise BridgeError("the model has no outputs; name some with outputs=")
    operators, needed = _needed(graph, outputs.values(), inputs.values())
    if request.outputs and request.inputs is None:
        inputs = {name: index for name, index in inputs.items() if index in needed}
    ports = request.ports(_ports(graph, inputs, problems))
    translator = Translator(file, entry.graph, problems, request.compute)
    with scope.program_scope():
        params = [placeholder(port) for port in ports]
        frame = Frame(translator, entry.graph, dict(zip(inputs.values(), params, strict=True)))
        results, state = [], []
        try:
            results = frame.run(operators, list(outputs.values()))
            if not all(isinstance(result, Value) for result in results):
                raise Unsupported("a resource cannot be an output")
            lasts = [
                translator.resources[k] if isinstance(k, Handle) else frame.values[k]
                for k in translator.state
            ]
            nodes = Block(params, [*results, *lasts]).nodes
            for (slot, param), last in zip(translator.state.values(), lasts, strict=True):
                params.append(param)
                state.append(replace(slot, shape=_shape_as_read(param, last, nodes)))
                results.append(_next_state(last, param, state[-1]))
        except Unsupported as error:
            problems.add("output", str(error), ", ".join(outputs))
        except Abandoned:
            pass
        problems.raise_any()
        metadata = _metadata(file, entry.graph, inputs, outputs)
        return Program(
            Signature(ports, tuple(outputs)), Block(params, results), tuple(state), metadata=metadata
        )


def _metadata(file: File, index: int, inputs: dict[str, int], outputs: dict[str, int]) -> Metadata:
    """What the file says that holds for subgraph `index`, between these tensors."""

    def renamed(aliases: dict[str, int], ports: dict[str, int]) -> dict[str, str]:
        names = {tensor: name for name, tensor in ports.items()}
        return {alias: names[tensor] for alias, tensor in aliases.items() if tensor in names}

    signatures = {
        key: (renamed(entry.inputs, inputs), renamed(entry.outputs, outputs))
        for key, entry in file.entries.items()
        if entry.graph == index
    }
    graph, entries = file.graphs[index], file.metadata
    sides = [(graph.inputs, tuple(inputs.values())), (graph.outputs, tuple(outputs.values()))]
    if index or any(old != new for old, new in sides):
        positions = ([old.index(i) if i in old else None for i in new] for old, new in sides)
        entries = refitted(entries, index, *positions)
    description = "" if file.description in _CONVERTERS else file.description
    return Metadata(entries, description, signatures=signatures)


def _entry(file: File, key: str | None) -> Entry:
    """Without a signature, the first subgraph runs under its tensors' names, as in an interpreter."""
    if key is None:
        return Entry(0, {}, {})
    check_names([key], file.entries, "signature")
    return file.entries[key]


def _named(
    graph: Graph, aliases: dict[str, int], wanted: Sequence[str] | None, declared: Sequence[int]
) -> dict[str, int]:
    """Tensors by name. A signature's name for one comes before its own."""
    if wanted is None:
        namer, names = Namer(), {index: name for name, index in aliases.items()}
        return {namer.unique(names.get(index) or graph.names[index]): index for index in declared}
    indices = {name: index for index, name in enumerate(graph.names)} | aliases
    check_names(wanted, indices, "tensor")
    return {name: indices[name] for name in wanted}


def _needed(
    graph: Graph, outputs: Collection[int], given: Collection[int]
) -> tuple[list[Operator], set[int]]:
    """The operators that lead to the outputs or may change state, and the tensors that they read."""
    needed, operators = set(outputs), []
    cut = {index for index in given if not graph.tensors[index].isVariable}
    for operator in reversed(graph.operators):
        written = {*operator.outputs, *state_tensors(graph, operator)}
        may_write = operator.subgraphs or any(graph.tensors[i].isVariable for i in operator.outputs)
        acts = not operator.outputs or (may_write and set(outputs) == set(graph.outputs))
        if acts or not needed.isdisjoint(written - cut):
            operators.append(operator)
            needed.update(operator.inputs)
    return operators[::-1], needed


def _ports(graph: Graph, inputs: dict[str, int], problems: Problems) -> list[Port]:
    ports = []
    for name, index in inputs.items():
        try:
            ports.append(
                Port(name, storage.dtype_of(graph.tensors[index]), storage.dims_of(graph.tensors[index]))
            )
        except Unsupported as error:
            problems.add("input", str(error), name)
    problems.raise_any()
    return ports


def _shape_as_read(first: Value, last: Value, nodes: Sequence[Node]) -> tuple[Dim, ...]:
    """A variable may start as one row, which is only ever read broadcast to the inputs' batch."""
    shapes = {node.args[1] if node.op is torch.broadcast_to else () for node in nodes if first in node.inputs}
    shape = shapes.pop() if len(shapes) == 1 else ()
    if not len(shape) == first.ndim == last.ndim:
        return first.shape
    sizes = zip(first.shape, shape, last.shape, strict=True)
    return tuple(
        b if isinstance(b, Size) and isinstance(c, Size) and from_inputs(b) else a for a, b, c in sizes
    )


def _next_state(last: Value, first: Value, slot: State) -> Value:
    if (last.dtype, last.ndim) != (first.dtype, first.ndim):
        raise Unsupported(f"the variable {slot.name!r} changes from {first} to {last}")
    for sizes in zip(slot.shape, last.shape, strict=True):
        agree(*sizes, what=f"the sizes of the variable {slot.name!r} before and after a call")
    return T.reshape(last, slot.shape)
