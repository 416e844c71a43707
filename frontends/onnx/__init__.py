"""Reads ONNX."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from bridge._builder import Block, Value
from bridge._builder.formats import onnx_metadata
from bridge._builder.formats.onnx_types import NARROW_TYPES
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Type
from bridge._builder.programs.program import Program, placeholder
from bridge._errors import BridgeError, Unsupported
from bridge._runtime.signature import Port, Signature
from bridge.frontends.onnx import protos, state
from bridge.frontends.onnx.extent import check_extent
from bridge.frontends.onnx.translator import Names, Translator
from bridge.frontends.onnx.values import Absent, Listed, Narrow, Stacked, plain
from bridge.frontends.request import Problems, Request, check_names

OLDEST_OPSET = 7


def read(source: onnx.ModelProto | Path | bytes, request: Request) -> Program:
    model = source if isinstance(source, onnx.ModelProto) else _parse(source)
    if request.signature is not None:
        raise BridgeError("an ONNX model has no signatures; choose tensors with inputs= and outputs=")
    check_extent(model)
    _check_opset(model)
    graph, problems = model.graph, Problems()
    carried = [] if request.inputs is not None else state.carried_names(graph, request.outputs or ())
    following = [f"{name}_next" for name in carried]
    outputs = list(request.outputs or (info.name for info in graph.output if info.name not in following))
    if not outputs:
        raise BridgeError("the model has no outputs; name some with outputs=")
    translator = Translator(
        model, source.parent if isinstance(source, Path) else None, problems, request.compute
    )
    declared = _inputs(model, request, outputs + following)
    ports = request.ports(list(_ports(declared, problems)))
    with scope.program_scope():
        params = list(map(placeholder, ports))
        given = {port.name: _typed(x, declared[port.name]) for port, x in zip(ports, params, strict=True)}
        slots = tuple(state.slot(graph, name, translator, given) for name in carried)
        params += [Value(Type(slot.initial.dtype, slot.shape)) for slot in slots]
        given |= zip(carried, params[len(ports) :], strict=True)
        cut = request.inputs is not None or request.outputs is not None
        results = translator.main_graph(graph, Names(given), outputs + following, cut)
        named = list(_tensors(outputs + following, results, problems))
        problems.raise_any()
        signature = Signature(ports, tuple(name for name, _ in named[: len(named) - len(slots)]))
        body = Block(params, [x for _, x in named])
        return Program(signature, body, slots, metadata=onnx_metadata.read(model, cut))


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


def _check_opset(model: onnx.ModelProto) -> None:
    opsets, newest = protos.opsets(model), onnx.defs.onnx_opset_version()
    version = opsets.get("", newest if opsets else 0)

    def unchanged(node: onnx.NodeProto) -> bool:
        known = onnx.defs.has(node.op_type, OLDEST_OPSET)
        return known and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version <= version

    if version > newest or (
        version < OLDEST_OPSET and not all(map(unchanged, protos.walk(model.graph.node)))
    ):
        step = "upgrade onnx" if version > newest else "upgrade the file with onnx.version_converter"
        raise BridgeError(
            f"it uses opset {version}, and opsets {OLDEST_OPSET} to {newest} are supported; {step}"
        )


def _inputs(model: onnx.ModelProto, request: Request, outputs: Sequence[str]) -> dict[str, Any]:
    """What the file says of each input."""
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
    return {name: declared.get(name) or inferred.get(name) or stored.get(name) for name in names}


def _ports(declared: dict[str, Any], problems: Problems) -> Iterator[Port]:
    for name, info in declared.items():
        try:
            yield protos.port(name, info)
        except Unsupported as error:
            problems.add("input", str(error), name)


def _typed(x: Value, info: Any) -> Value | Narrow:
    return Narrow(x, code) if (code := protos.element_code(info)) in NARROW_TYPES else x


def _tensors(names: Sequence[str], results: Sequence[Any], problems: Problems) -> Iterator[tuple[str, Value]]:
    """A module returns tensors only, so a sequence becomes `name[0]`, `name[1]` and so on."""
    for name, result in zip(names, results, strict=False):
        try:
            if isinstance(result, Absent):
                raise Unsupported(f"a module cannot return {result}")
            if isinstance(result, Listed | Stacked):
                yield from ((f"{name}[{i}]", item) for i, item in enumerate(result.items))
            else:
                yield name, plain(result)
        except Unsupported as error:
            problems.add("output", str(error), name)
