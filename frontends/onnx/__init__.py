"""Reads ONNX."""

from collections import Counter
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from bridge._builder import Block, scope
from bridge._builder.program import Program, placeholder
from bridge._errors import BridgeError, Unsupported
from bridge._runtime.signature import Port, Signature
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.translator import Names, Translator
from bridge.frontends.request import Problems, Request, check_names

OLDEST_OPSET = 7


def read(source: onnx.ModelProto | Path | bytes, request: Request) -> Program:
    model = source if isinstance(source, onnx.ModelProto) else _parse(source)
    if request.signature is not None:
        raise BridgeError("an ONNX model has no signatures; choose tensors with inputs= and outputs=")
    graph, problems = model.graph, Problems()
    outputs = tuple(request.outputs or (output.name for output in graph.output))
    if not outputs:
        raise BridgeError("the model has no outputs; name some with outputs=")
    folder = source.parent if isinstance(source, Path) else None
    translator = Translator(_opsets(model), folder, problems, request.compute)
    ports = request.ports(_inputs(model, request, outputs, problems))
    with scope.program_scope():
        inputs = {port.name: placeholder(port) for port in ports}
        results = translator.main_graph(graph, Names(dict(inputs)), outputs)
        problems.raise_any()
        return Program(Signature(ports, outputs), Block(list(inputs.values()), results))


def op_counts(source: onnx.ModelProto | Path | bytes) -> Counter[str]:
    """The model's nodes by op, those in subgraphs and in the model's own functions included."""
    model = source if isinstance(source, onnx.ModelProto) else _parse(source)
    bodies = (model.graph, *model.functions)
    return Counter(protos.full_name(node) for body in bodies for node in protos.walk(body.node))


def _parse(source: Path | bytes) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(source.read_bytes() if isinstance(source, Path) else source)
    except DecodeError as error:
        raise BridgeError("it is not an ONNX model, or it is cut short") from error
    if not model.HasField("graph"):
        raise BridgeError("it is not an ONNX model: it holds no graph")
    return model


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    opsets = {protos.domain(entry.domain): entry.version for entry in model.opset_import}
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= (version := opsets.get("", 0 if not opsets else newest)) <= newest:
        step = "upgrade onnx" if version > newest else "upgrade the file with onnx.version_converter"
        raise BridgeError(
            f"it uses opset {version}, and opsets {OLDEST_OPSET} to {newest} are supported; {step}"
        )
    return opsets


def _inputs(
    model: onnx.ModelProto, request: Request, outputs: tuple[str, ...], problems: Problems
) -> list[Port]:
    graph = model.graph
    stored = protos.initializers(graph)
    declared = {info.name: info for info in graph.input}
    if request.inputs is not None or request.outputs is not None:
        tensors = {*declared, *stored, *(name for node in graph.node for name in node.output)}
        check_names([*(request.inputs or ()), *outputs], tensors, "tensor")
    names = request.inputs
    if names is None:
        read = protos.needed(graph, outputs, given=())[1] if request.outputs else declared
        names = [name for name in declared if name in read and name not in stored]
    inferred = {}
    if not declared.keys() >= set(names):
        typed = onnx.shape_inference.infer_shapes(model).graph
        inferred = {info.name: info for info in (*typed.value_info, *typed.output)}
    ports = []
    for name in dict.fromkeys(names):
        try:
            ports.append(protos.port(name, declared.get(name) or inferred.get(name) or stored.get(name)))
        except Unsupported as error:
            problems.add("input", str(error), name)
    return ports
