"""Writes ONNX."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import GraphProto, ModelProto, helper
from onnx.external_data_helper import set_external_data

from bridge._builder import Constant, Node, Size
from bridge._builder.formats import onnx_metadata
from bridge._builder.graph import scope
from bridge._builder.programs.program import Program
from bridge._errors import BridgeError
from bridge._exporters.onnx import (  # noqa: F401  (they register rules)
    control,
    integers,
    layers,
    ops,
    recurrent,
    spectral,
)
from bridge._exporters.onnx.checks import check
from bridge._exporters.onnx.quantization import opset_for_steps, with_kernel_weights
from bridge._exporters.onnx.writer import NeedsOpset, Writer, add_initializers, live_nodes, value_info
from bridge._files import staged
from bridge._runtime.metadata import Metadata

OLDEST_OPSET, DEFAULT_OPSET, _BFLOAT16_OPSET = 13, 18, 22
_MOST_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the graph
_SMALLEST_EXTERNAL = 1024  # runtimes need shapes and axes inside the model


def checked_opset(opset: int | None, dtypes: set[torch.dtype]) -> int:
    if opset is None:
        return _BFLOAT16_OPSET if torch.bfloat16 in dtypes else DEFAULT_OPSET
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise BridgeError(f"opset must be from {OLDEST_OPSET} to {newest}, not {opset}")
    return opset


def from_program(program: Program, opset: int | None) -> ModelProto:
    """With no `opset`, the default is raised as far as the graph needs."""
    program = with_kernel_weights(program, opset)
    version = opset_for_steps(program) if opset is None else opset
    while True:
        try:
            return _written(program, version)
        except NeedsOpset as error:
            if opset is not None:
                raise
            version = error.opset


def _written(program: Program, opset: int | None) -> ModelProto:
    ports, state, body = program.signature.inputs, program.state, program.body
    input_names = [*(port.name for port in ports), *(slot.name for slot in state)]
    output_names = [*program.signature.outputs, *(f"{slot.name}_next" for slot in state)]
    w = Writer(
        checked_opset(opset, {getattr(x, "dtype", torch.bool) for x in (*body.params, *body.captures)}),
        input_names + output_names,
    )
    w.tied = _tied(program)
    # A dynamic size takes the name that the source gave it, wherever it turns up.
    size_names: dict[Any, Any] = {
        size: name
        for port, x in zip(ports, program.inputs, strict=True)
        for size, name in zip(x.dims or (), port.dims or (), strict=True)
        if isinstance(size, Size)
    }

    params = input_names[: len(ports)]
    w.names.update(zip(program.inputs, params, strict=True))
    with scope.reopened(body.scope):
        for slot in state:
            w.tensors[slot.name] = start = slot.start()
            static = tuple(start.shape) == slot.shape
            params.append(slot.name if static else w.op("Expand", slot.name, w.ints(slot.shape)))
    for name, result in dict(zip(output_names, w.block(body, params), strict=True)).items():
        if name != result:
            if name in input_names:
                raise BridgeError(f"{name!r} names both an input and a different output, which ONNX forbids")
            w.nodes.append(helper.make_node("Identity", [result], [name]))

    graph = (model := ModelProto()).graph
    graph.name = "main"
    nodes, read = live_nodes(w.nodes, {*output_names, *w.kept})
    graph.node.extend(nodes)
    for infos, names, values in (
        (graph.input, input_names, body.params),
        (graph.output, output_names, body.results),
    ):
        for name, x in zip(names, values, strict=True):
            named = name not in (slot.name for slot in state)  # its default has one row, whatever the batch
            dims = x.dims if infos is graph.input else control.declared_dims(x)
            dims = dims and [size_names.get(d, d) if named else d for d in dims]
            infos.append(value_info(name, x.dtype, dims))
    add_initializers(graph, w.tensors, read | set(input_names))
    return stamped(model, w.opset)


def _tied(program: Program) -> set[Node]:
    readers = defaultdict(set)
    for node in program.body.walk():
        for x in node.args:
            if isinstance(x, Constant):
                readers[x].add(node.op)
    return {x for x, readers_of_x in readers.items() if len(readers_of_x) > 1}


def finished(model: ModelProto, metadata: Metadata) -> ModelProto:
    """The last step of every export."""
    onnx_metadata.write(model, metadata)
    check(model)
    return model


def stamped(model: ModelProto, opset: int) -> ModelProto:
    """The oldest IR version that fits is the one that most runtimes load."""
    imports = {entry.domain: entry.version for entry in model.opset_import} | {"": opset}
    del model.opset_import[:]
    model.opset_import.extend(
        helper.make_opsetid(d, imports.get(d, 1)) for d in sorted({"", *_domains(model.graph)})
    )
    model.ir_version = max(model.ir_version, helper.find_min_ir_version_for(model.opset_import[:1]))
    model.producer_name = "bridge"
    return model


def _domains(graph: GraphProto) -> set[str]:
    inner = (_domains(attribute.g) for node in graph.node for attribute in node.attribute)
    return {node.domain for node in graph.node}.union(*inner)


def save(model: ModelProto, path: Path) -> None:
    """Past protobuf's limit, weights go to `<name>.data`, and `model` then refers to that file."""
    sizes = (
        helper.tensor_dtype_to_np_dtype(t.data_type).itemsize * math.prod(t.dims)
        for t in model.graph.initializer
    )
    with staged(path) as draft:
        if sum(sizes) > _MOST_BYTES:
            with draft.with_name(location := f"{path.name}.data").open("wb") as file:
                for tensor in model.graph.initializer:
                    if len(data := tensor.raw_data) >= _SMALLEST_EXTERNAL:
                        set_external_data(tensor, location, file.tell(), len(data))
                        tensor.ClearField("raw_data")
                        file.write(data)
        draft.write_bytes(model.SerializeToString())
