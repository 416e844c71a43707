"""Writes the placeholders of a traced model as ONNX, and adds the checks of its sizes."""

import ast
import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from bridge._builder import Block, Constant, Kind, Value, call
from bridge._builder.formats.onnx_placeholders import CALLS, DOMAIN
from bridge._builder.graph import scope
from bridge._builder.graph.constants import from_numpy
from bridge._builder.graph.nodes import Type
from bridge._exporters.onnx.writer import Writer, add_initializers, live_nodes
from bridge._exporters.tracing import assumptions


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Innermost first."""
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
    yield graph


def rewrite(model: ModelProto, opset: int, conditions: assumptions.Conditions, expand: bool) -> None:
    """Adds the checks of sizes, and with `expand` writes the placeholders out."""
    main, graphs = model.graph, list(_graphs(model.graph))
    inputs = {info.name for info in main.input}
    stored = {tensor.name: tensor for tensor in main.initializer if tensor.name not in inputs}
    taken = [
        name for graph in graphs for node in graph.node for name in (node.name, *node.input, *node.output)
    ]
    w = Writer(opset, [*taken, *stored, *inputs])

    @cache
    def weight(name: str) -> Constant | None:
        if name not in stored:
            return None
        tensor = from_numpy(numpy_helper.to_array(stored[name]))
        return Constant(tensor, name, Kind.WEIGHT if tensor.is_floating_point() else Kind.STORED)

    for graph in graphs:
        w.nodes = []
        if graph is main:
            conditions.write(w, main)
        for node in graph.node:
            node.name = node.name if expand else _with_path(node)
            del node.metadata_props[:]  # stack traces, with the paths of this computer
            if expand and node.domain == DOMAIN:
                _write_placeholder(w, node, weight)
            else:
                w.nodes.append(node)
        nodes, read = live_nodes(w.nodes, {info.name for info in graph.output} | w.kept)
        rebuilt = GraphProto(node=nodes)
        del graph.node[:]
        graph.node.extend(rebuilt.node)
    read |= inputs
    for i in reversed(range(len(main.initializer))):
        if main.initializer[i].name not in read:
            del main.initializer[i]
    made = {name for node in main.node for name in node.output}
    infos = GraphProto(value_info=[info for info in main.value_info if info.name in made])
    del main.value_info[:], main.metadata_props[:]
    main.value_info.extend(infos.value_info)
    add_initializers(main, w.tensors, read)


def _with_path(node: NodeProto) -> str:
    """Its name behind that of its submodule, such as `encoder.0/linear`, for errors and `keep_float`."""
    scopes = (entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes")
    path = ["", "", *ast.literal_eval(next(scopes, "[]"))][-2]
    name = node.op_type if node.domain == DOMAIN else node.name.removeprefix("node_").lstrip("_")
    return f"{path}/{name}".lstrip("/")


def _write_placeholder(w: Writer, node: NodeProto, weight: Callable[[str], Constant | None]) -> None:
    names, params = iter(node.input), {}

    def restore(entry: dict[str, Any]) -> Any:
        if "dtype" not in entry:
            return entry
        if (constant := weight(name := next(names))) is not None:
            return constant
        value = Value(Type(getattr(torch, entry["dtype"].removeprefix("torch.")), entry["dims"]))
        params[value] = name
        return value

    with scope.nested_scope(), scope.labelled(node.name):
        args, kwargs = json.loads(node.attribute[0].s, object_hook=restore)
        results = call(CALLS[node.op_type], *args, **kwargs)
        block = Block(list(params), [results] if isinstance(results, Value) else results)
    for result, name in zip(w.block(block, list(params.values())), node.output, strict=False):
        w.nodes.append(helper.make_node("Identity", [result], [name]))
