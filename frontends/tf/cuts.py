"""Chooses the part of a model to convert, and finds the types of its inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from bridge._builder import Value
from bridge._builder.graph import scope
from bridge._builder.programs.program import placeholder
from bridge._errors import BridgeError, Unsupported
from bridge._runtime.signature import TEXT, Port, Signature
from bridge.frontends.request import Problems, Request, check_names
from bridge.frontends.tf import frames, patterns, predictions, protos, ranks, writes
from bridge.frontends.tf.constants import Constants
from bridge.frontends.tf.graph import MARK, Graph, Node, Nodes, Ref, reachable
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.predictions import PLACEHOLDERS, QUEUES
from bridge.frontends.tf.translator import Translator
from bridge.frontends.tf.variables import Store, Variable


class Cut(NamedTuple):
    graph: Graph  # takes the inputs, and then the model's variables
    signature: Signature


def cut(model: Model, request: Request) -> Cut:
    nodes = model.nodes
    if request.outputs is not None:
        outputs = [(name, _find(name, model, model.outputs)) for name in request.outputs]
    else:
        outputs = list((predictions.outputs(nodes) if model.outputs is None else model.outputs).items())
    if not outputs:
        raise BridgeError("the model has no outputs; name some with outputs=")
    names, results = zip(*outputs, strict=True)
    inputs = {name: _find(name, model, model.inputs) for name in request.inputs or ()}
    if len(set(inputs.values())) < len(request.inputs or ()):
        raise BridgeError("inputs= names one tensor twice")
    if request.inputs is None:
        inputs = _placeholders(nodes, model) if model.inputs is None else dict(model.inputs)
    whole = request.inputs is None and request.outputs is None
    graph = _between(nodes, list(inputs.values()), results, model, whole)
    plan = graph.plan(range(len(results)), checked=False)
    if request.inputs is None and (model.inputs is None or not whole):
        inputs = {name: ref for i, (name, ref) in enumerate(inputs.items()) if i in plan.params}
        graph = replace(graph, params=[*inputs.values(), *map(Ref, model.variables)])
    _refuse_wav(node for node, _, _ in plan.steps)
    spelled = {Ref.parse(name): name for name in request.shapes}  # "x" and "x:0" are one tensor
    problems, ports, plain = Problems(), [], model.inference or model
    for name, ref in inputs.items():
        ref = ref if plain is model else _find(name, plain, plain.inputs)
        try:
            ports.append(_port(spelled.get(Ref.parse(name), name), ref, plain.nodes, plain))
        except Unsupported as error:
            problems.add("input", str(error), name)
    problems.raise_any()
    return Cut(graph, Signature(_with_ranks(request.ports(ports), graph, model), names))


def _between(nodes: Nodes, inputs: Sequence[Ref], results: Sequence[Ref], model: Model, whole: bool) -> Graph:
    params = [*inputs, *map(Ref, model.variables)]
    # State must move on even where the cut leaves out the outputs that waited for it.
    in_any_call = reachable(nodes, [*results, *(model.outputs or {}).values()], (), model.targets)
    # A cut keeps the checks that its outputs wait for.
    awaited = in_any_call if whole else reachable(nodes, results, params)
    checks = [name for name, node in awaited.items() if node.checks and not node.writes]
    kept = writes.relevant(in_any_call, [*results, *map(Ref, checks)], inputs, model.variables)
    needed = writes.only(reachable(nodes, results, params, [*kept, *checks]), set(kept))
    return frames.structured(patterns.simplified(needed, params), params, results)


def _find(name: str, model: Model, declared: dict[str, Ref] | None) -> Ref:
    """A live layer's last op stands for the mark after it, which adds what the layer does in training."""
    ref = _named(name, model, declared)
    for node in model.nodes.values() if model.inference else ():
        if (
            MARK in node.attrs
            and node.inputs[0] == ref
            and ref.node.startswith(node.name.rpartition("/")[0] + "/")
        ):
            return Ref(node.name)
    return ref


def _named(name: str, model: Model, declared: dict[str, Ref] | None) -> Ref:
    """A tensor inside a function may be named without the calls that lead to it."""
    known = {**model.aliases, **(model.outputs or {}), **(model.inputs or {}), **(declared or {})}
    if name in known or (ref := Ref.parse(name)).node in model.nodes:
        return known.get(name, Ref.parse(name))
    used = reachable(model.nodes, model.outputs.values()) if model.outputs else {}
    matches = [inner for inner in used if inner.endswith(f"/{ref.node}")]
    if len(matches) != 1:
        check_names([name], matches or [*known, *(used or model.nodes)], "tensor")
    return Ref(matches[0], ref.port)


def _placeholders(nodes: Nodes, model: Model) -> dict[str, Ref]:
    """What an input queue gives counts too."""
    found = {name: Ref(name) for name, node in nodes.items() if node.op in PLACEHOLDERS}
    read = {ref for node in nodes.values() for ref in node.inputs if ref.node in nodes}
    found |= {str(ref): ref for ref in sorted(read) if nodes[ref.node].op in QUEUES}
    return {name: ref for name, ref in found.items() if name not in model.variables}


def _with_ranks(ports: tuple[Port, ...], graph: Graph, model: Model) -> tuple[Port, ...]:
    """What is found of one input may let more of the graph be converted, which then tells of another."""
    unranked = {i for i, port in enumerate(ports) if port.dims is None}
    for _ in range(2 * len(unranked)):  # a rank, and then a number of features
        with scope.program_scope():
            arguments = [None if port.dtype == TEXT else placeholder(port) for port in ports]
            translator, wanted = Translator(Store({}), Constants(frozen=True)), range(len(graph.results))
            values = translator.values(graph, [*arguments, *model.variables.values()], wanted, checked=False)
            found = ranks.shapes(graph, values)
        known = tuple(
            port._replace(dims=found.get(graph.params[i], port.dims)) if i in unranked else port
            for i, port in enumerate(ports)
        )
        if known == ports:
            break
        ports = known
    return ports


def _refuse_wav(nodes: Iterable[Node]) -> None:
    """Its input is a string, which would be refused with less helpful advice."""
    problems = Problems()
    for name in (node.name for node in nodes if node.op == "DecodeWav"):
        inputs = [f"{name}:0", f"{name}:1"]
        cause = (
            f"torch cannot take the bytes of a WAV file; cut the graph with inputs={inputs}, "
            "and pass the samples, as [samples, channels] between -1 and 1, and the sample rate"
        )
        problems.add("DecodeWav", cause, name)
    problems.raise_any()


def _port(name: str, ref: Ref, nodes: Nodes, model: Model) -> Port:
    if ref.node not in nodes:
        raise Unsupported("the graph has no such tensor")
    node = nodes[ref.node]
    if node.op in (*PLACEHOLDERS, "PlaceholderWithDefault"):
        return Port(name, protos.input_dtype(node.attr("dtype") or 0), _declared_dims(node, model))
    if node.op == "DecodeWav":
        sizes = (node.attr(key) for key in ("desired_samples", "desired_channels"))
        samples = Port(name, torch.float32, tuple(size if size > 0 else None for size in sizes))
        return Port(name, torch.int32, ()) if ref.port else samples
    if node.op not in QUEUES and (x := _computed(ref, nodes, model)) is not None:
        dims = None if x.dims is None else tuple(dim if isinstance(dim, int) else None for dim in x.dims)
        return Port(name, x.dtype, dims)
    hint = _hinted_dims(node, ref.port)
    dims = hint if node.op in QUEUES else hint and (None,) * len(hint)
    return Port(name, protos.input_dtype(_dtype_number(ref, nodes)), dims)


def _hinted_dims(node: Node, port: int) -> tuple[int | None, ...] | None:
    """What was known when the graph was built, if the file has kept that."""
    hints = node.attr("_output_shapes") or node.attr("output_shapes") or ()
    return hints[port] if port < len(hints) else None


def _declared_dims(node: Node, model: Model) -> tuple[int | None, ...] | None:
    dims = node.attr("shape")
    if dims == () and node.op == "Placeholder" and model.graph_def.versions.producer <= 21:
        dims = None  # these files write an unknown shape as a scalar's, unless the version was dropped
    if dims is None and Ref(node.name) in model.declared:
        dims = protos.dims(model.declared[Ref(node.name)])
    return _hinted_dims(node, 0) if dims is None else dims


def _computed(ref: Ref, nodes: Nodes, model: Model) -> Value | None:
    """An inner tensor as the graph before it would make it, if that much can be converted."""
    before = reachable(nodes, [ref])
    sources = list(_placeholders(before, model).values())
    sources += [Ref(name, port) for name, node in before.items() if node.op == "DecodeWav" for port in (0, 1)]
    graph = _between(before, sources, [ref], Model(model.graph_def, variables=model.variables), whole=False)
    with scope.program_scope():
        arguments: list[Value | None] = []
        for source in sources:
            try:
                port = _port(source.node, source, nodes, model)
                arguments.append(None if port.dtype == TEXT else placeholder(port))
            except Unsupported:
                arguments.append(None)
        translator = Translator(Store({}), Constants(frozen=True))
        x = translator.try_run(graph, [*arguments, *model.variables.values()])
    return x.initial if isinstance(x, Variable) else x if isinstance(x, Value) else None


def _dtype_number(ref: Ref, nodes: Nodes) -> int:
    """From the definition of the op that makes the tensor, or else of one that reads it."""
    uses = [(nodes[ref.node], ref.port, True)]
    uses += [(node, i, False) for node in nodes.values() for i, read in enumerate(node.inputs) if read == ref]
    for node, position, is_output in uses:
        if (types := protos.types(node.op, node.attrs, is_output)[position:]) and types[0]:
            return types[0]
    raise Unsupported("its dtype cannot be told from the graph")
