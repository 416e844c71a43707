"""Splits a model at its ids: what comes before is a tokenizer, and what comes after is plain tensors."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from bridge._builder import Block
from bridge._builder.graph import scope
from bridge._builder.programs.emit import to_function
from bridge._builder.programs.names import Namer
from bridge._builder.programs.program import placeholder
from bridge._errors import BridgeError
from bridge._runtime.metadata import Metadata
from bridge._runtime.signature import TEXT, Port
from bridge._runtime.strings import Pool
from bridge._runtime.tokenizer import HOW, Tokenizer
from bridge.frontends.request import Problems, Request
from bridge.frontends.tf import protos, tables
from bridge.frontends.tf.constants import Constants
from bridge.frontends.tf.cuts import Cut
from bridge.frontends.tf.graph import Graph, Node, Nodes, Ref
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.ops import op
from bridge.frontends.tf.ops import strings as string_ops
from bridge.frontends.tf.tensorflow import tf
from bridge.frontends.tf.translator import Abandoned, Translator
from bridge.frontends.tf.variables import Store

_STRING = tf.string.as_datatype_enum
_FLOATS = {x.as_datatype_enum for x in (tf.half, tf.bfloat16, tf.float32, tf.float64)}
# These are as right for handles as for strings. The empty string's handle is 0, with which they fill.
_MOVES = {
    *("Reshape", "Squeeze", "ExpandDims", "Shape", "ShapeN", "Size", "Rank", "Equal", "NotEqual", "Select"),
    *("SelectV2", "Gather", "GatherV2", "GatherNd", "StridedSlice", "Slice", "ConcatV2", "Pack", "Unpack"),
    *("Split", "SplitV", "Tile", "Transpose", "Fill", "BroadcastTo", "ReverseV2", "ZerosLike", "Pad"),
    *("PadV2", "EnsureShape", "StopGradient", "RaggedTensorToTensor", "SparseToDense", "RaggedGather"),
    *("LookupTableFind", "LookupTableFindV2"),
}
_NO_WEIGHTS = ("RaggedBincount", "SparseBincount", "LookupTableFind", "LookupTableFindV2")  # floats and all
_CONCATENATIONS = ("Add", "AddV2")
# With these, several results of string ops become one tensor of ids.
_JOINS = ("Select", "SelectV2", "RaggedTensorToTensor", "SparseToDense", "RaggedBincount", "SparseBincount")
_TOO_LATE = (
    "it works on strings that depend on weights or numeric inputs; end the model before it with outputs="
)


class _Flow(NamedTuple):
    """What a tensor depends on."""

    inputs: frozenset[int] = frozenset()  # the positions of text inputs
    roots: frozenset[Ref] = frozenset()  # the nearest results of string ops
    is_late: bool = False  # whether that includes a weight or a numeric input


def split(cut: Cut, model: Model, request: Request) -> tuple[Cut, Metadata]:
    """The model from its ids on, with its tables filled."""
    graph, ports = cut.graph, cut.signature.inputs
    nodes = _with_tables(graph.nodes, model, None)
    texts = [i for i, port in enumerate(ports) if port.dtype == TEXT]
    if not texts:
        return (cut if nodes == graph.nodes else cut._replace(graph=replace(graph, nodes=nodes))), Metadata()
    for port in ports:
        if tuple(request.shapes.get(port.name, port.dims or ())) != (port.dims or ()):
            raise BridgeError(f"shapes= cannot change the batch size of a text model, which takes {port}")
    front = _Front(graph, texts, cut.signature.outputs)
    pool = Pool((), {})
    pool.handles([b""])
    early = {name: _on_handles(graph.nodes[name], pool) for name in front.nodes()}
    early = _with_tables(early, model, partial(_numbered, pool))
    with scope.program_scope(), pool.in_use():
        inputs = [placeholder(ports[i]._replace(dtype=torch.int64)) for i in texts]
        translator = Translator(Store({}), Constants(frozen=False, stored=False))
        try:
            ids = translator.run(Graph(early, front.texts, front.ids), inputs, range(len(front.ids)))
        except Abandoned:
            ids = []
        translator.problems.raise_any()
        function = to_function(inputs, Block(inputs, ids).nodes, ids)

    namer = Namer(port.name for port in ports)
    taken = [{} if i in texts else {graph.params[i]: port} for i, port in enumerate(ports)]
    for ref, x in zip(front.ids, ids, strict=True):
        dims = x.dims and tuple(dim if isinstance(dim, int) else None for dim in x.dims)
        name = namer.unique(f"{ports[front.owner(ref)].name.removesuffix(':0')}_ids")
        taken[front.owner(ref)][ref] = Port(name, x.dtype, dims)
    given = {ref: port for own in taken for ref, port in own.items()}
    late = {name: node for name, node in nodes.items() if name not in front.own}
    rest = Graph(late, [*given, *graph.params[len(ports) :]], graph.results)
    tokenizer = Tokenizer(ports, list(map(len, taken)), list(pool.added), function)
    return Cut(rest, cut.signature._replace(inputs=tuple(given.values()))), Metadata(
        description=HOW, tokenizer=tokenizer
    )


class _Front:
    """The nodes that touch strings, and those that join their results: as few as leave no string behind."""

    def __init__(self, graph: Graph, texts: Sequence[int], outputs: Sequence[str]) -> None:
        self._graph, self.texts = graph, [graph.params[i] for i in texts]
        self._flows = {ref: _Flow(is_late=True) for ref in graph.params}
        self._flows |= {ref: _Flow(frozenset([i])) for i, ref in zip(texts, self.texts, strict=True)}
        self._given, self._strings, self._problems = set(graph.params), set(self.texts), Problems()
        self._reads: dict[str, list[Ref]] = {}
        self._checks: set[str] = set()  # those that need only the text
        anchors = [step[0].name for step in graph.plan(range(len(outputs))).steps if self._visit(*step)]
        results = [self._source(ref) for ref in graph.results]
        for name in (name for name, ref in zip(outputs, results, strict=True) if ref in self._strings):
            self._problems.add(
                "output", "it is text; end the model at a tensor of numbers with outputs=", name
            )
        self._problems.raise_any()
        inside = {name for name in self._ancestors(anchors) if self._flows[Ref(name, -1)].inputs}
        effects = [name for name in self._reads if graph.nodes[name].writes or graph.nodes[name].checks]
        outside = self._ancestors([*(ref.node for ref in results), *set(effects) - self._checks], inside)
        read = [*(ref for name in self._reads if name in outside for ref in self._reads[name]), *results]
        self.ids = sorted(dict.fromkeys(ref for ref in read if ref.node in inside), key=self.owner)
        self.own = inside | self._checks

    def owner(self, ref: Ref) -> int:
        """The first text input that it depends on."""
        return min(self._flows[ref].inputs)

    def nodes(self) -> list[str]:
        needed = self._ancestors([*(ref.node for ref in self.ids), *self._checks])
        return [name for name, node in self._graph.nodes.items() if name in needed or node.is_copy]

    def _source(self, ref: Ref) -> Ref:
        """Like `origin`, but a copy may be an input."""
        while ref not in self._flows and (node := self._graph.nodes.get(ref.node)) and node.is_copy:
            ref = node.inputs[ref.port]
        return ref

    def _ancestors(self, names: Sequence[str], short_of: Collection[str] = ()) -> set[str]:
        found, pending = set(), list(names)
        while pending:
            if (name := pending.pop()) in self._reads and name not in found and name not in short_of:
                found.add(name)
                pending += (ref.node for ref in self._reads[name] if ref not in self._given)
        return found

    def _visit(self, node: Node, used: Collection[int], ports: Collection[int]) -> bool:
        """Whether the node must be in the tokenizer."""
        if node.is_copy:
            return False
        reads = self._reads[node.name] = [self._source(node.inputs[i]) for i in used]
        flows = [self._flows.get(ref, _Flow()) for ref in reads]
        taken, made = (protos.types(node.op, node.attrs, of_outputs) for of_outputs in (False, True))
        strings = {Ref(node.name, port) for port in ports if made[port : port + 1] == [_STRING]}
        has_floats = node.op not in _NO_WEIGHTS and any(taken[i] in _FLOATS for i in used if i < len(taken))
        is_late = has_floats or node.writes or any(flow.is_late for flow in flows)
        inputs = frozenset().union(*(flow.inputs for flow in flows))
        roots = frozenset().union(*(flow.roots for flow in flows))
        touches = bool(inputs) and bool(strings or not self._strings.isdisjoint(reads))
        self._strings |= strings
        for port in (*ports, -1):
            own = frozenset([Ref(node.name, port)]) if touches else roots
            self._flows[Ref(node.name, port)] = _Flow(inputs, own, is_late)
        if touches and (is_late or not _works_on_strings(node)):
            unknown = "it is not supported on strings; cut the graph after it with inputs="
            self._problems.add(node.op, _TOO_LATE if _works_on_strings(node) else unknown, node.name)
        if inputs and node.checks and not ports and not is_late:
            self._checks.add(node.name)
        return touches or (node.op in _JOINS and not is_late and all(flow.roots < roots for flow in flows))


def _works_on_strings(node: Node) -> bool:
    is_ours = (found := op.get(node.op)) is not None and found.function.__module__ == string_ops.__name__
    return is_ours or node.op in _MOVES or node.op in _CONCATENATIONS


def _on_handles(node: Node, pool: Pool) -> Node:
    if _STRING not in protos.types(node.op, node.attrs, of_outputs=True) or node.is_copy:
        return node
    if node.op == "Const":
        handles = tf.make_tensor_proto(_numbered(pool, tables.array(node.attr("value"))))
        return replace(node, attrs={"value": tf.compat.v1.AttrValue(tensor=handles)})
    return replace(node, op="StringJoin") if node.op in _CONCATENATIONS else node


def _numbered(pool: Pool, x: np.ndarray) -> np.ndarray:
    return pool.handles(x.flat).numpy().reshape(x.shape) if x.dtype == object else x


def _with_tables(nodes: Nodes, model: Model, numbered: tables.Numbering | None) -> Nodes:
    return {
        name: tables.filled(node, model.nodes, model.assets, numbered) if node.op in tables.TABLES else node
        for name, node in nodes.items()
    }
