"""Walks ONNX graphs and hands each node to its op."""

import re
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx import GraphProto, NodeProto, SparseTensorProto, TensorProto

from bridge._builder import Value, control, scope
from bridge._builder.constants import from_source
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops import op
from bridge.frontends.request import Problems

Names = ChainMap[str, Any]  # a Value, or None for what could not be converted

# An If whose branches differ in rank takes the rest of its graph into each branch. That can double
# the work each time.
_MOST_FORKS = 8
_ANONYMOUS = re.compile(r"onnx::.*|(val|_v|ortshared|const_fold_opt)_.*|.*Constant(_\d+)?_output_0|\d+")


class _Abandoned(Exception):
    """A subgraph could not be converted, and its problems have been noted."""


class Translator:
    def __init__(self, opsets: dict[str, int], folder: Path | None, problems: Problems, compute: str) -> None:
        self.opsets, self.folder, self.problems, self.compute = opsets, folder, problems, compute
        self._branch_depth = self._forks = 0
        self._tensors: dict[int, tuple[Any, Value]] = {}  # bodies are translated repeatedly
        self._readers: dict[str, str] = {}

    def main_graph(self, graph: GraphProto, names: Names, outputs: Sequence[str]) -> Sequence[Value]:
        try:
            return self._graph(graph, names, outputs)
        except _Abandoned:
            return []

    def _graph(self, graph: GraphProto, names: Names, outputs: Sequence[str]) -> Sequence[Value]:
        nodes, read = protos.needed(graph, outputs, given=names.maps[0])
        for node in reversed(nodes):
            self._readers.update(dict.fromkeys(node.input, protos.node_name(node)))
        for name, proto in protos.initializers(graph).items():
            if name in read and name not in names.maps[0]:
                try:
                    names[name] = self._constant(proto, name)
                except Unsupported as error:
                    names[name] = None
                    self.problems.add("initializer", str(error), name)
        return self._nodes(nodes, names, outputs)

    def _nodes(self, nodes: Sequence[NodeProto], names: Names, outputs: Sequence[str]) -> Sequence[Value]:
        for i, node in enumerate(nodes):
            results = self._guarded(node, names)
            unranked = node.op_type == "If" and results and any(x.dims is None for x in results)
            if unranked and nodes[i + 1 :] and self._forks < _MOST_FORKS:
                return self._fork(node, nodes[i + 1 :], names, outputs)
            names.update(zip(node.output, results, strict=False) if results else dict.fromkeys(node.output))
        values = [self._value(names, name, "output") for name in outputs]
        if None in values:
            raise _Abandoned
        return values

    def _fork(
        self, node: NodeProto, rest: Sequence[NodeProto], names: Names, outputs: Sequence[str]
    ) -> Sequence[Value]:
        branches = self._attributes(node, names)

        def through(branch: str) -> Sequence[Value]:
            self._forks, self._branch_depth = self._forks + 1, self._branch_depth + 1
            try:
                return self._nodes(
                    rest, names.new_child(dict(zip(node.output, branches[branch](), strict=False))), outputs
                )
            finally:
                self._forks, self._branch_depth = self._forks - 1, self._branch_depth - 1

        try:
            return control.branch(
                names[node.input[0]], lambda: through("then_branch"), lambda: through("else_branch")
            )
        except Unsupported as error:
            self._note(node, error)
            raise _Abandoned from error

    def _guarded(self, node: NodeProto, names: Names) -> Sequence[Value] | None:
        is_branch = node.op_type == "If"
        self._branch_depth += is_branch
        try:
            try:
                with scope.labelled(protos.node_name(node)):
                    return self._node(node, names)
            finally:
                self._branch_depth -= is_branch
        except Unsupported as error:
            self._note(node, error)
        except _Abandoned:
            pass
        return None

    def _note(self, node: NodeProto, error: Unsupported) -> None:
        if isinstance(error, Invalid) and self._branch_depth:  # the If will rule this branch out
            if error.__cause__ is not None and isinstance(error.__cause__, Invalid):
                raise error
            raise Invalid(f"{node.op_type} at {protos.node_name(node)!r}: {error}") from error
        self.problems.add(protos.full_name(node), str(error), protos.node_name(node))

    def _node(self, node: NodeProto, names: Names) -> Sequence[Value] | None:
        inputs = [self._value(names, name, protos.full_name(node)) if name else None for name in node.input]
        blocked = any(name and value is None for name, value in zip(node.input, inputs, strict=True))
        if not self._check(node, nested=blocked) or blocked:
            return None
        while inputs and inputs[-1] is None:
            inputs.pop()
        count = max((i + 1 for i, name in enumerate(node.output) if name), default=0)
        domain = protos.domain(node.domain)
        function: Any = op.get(node.op_type, domain)
        context = {"opset": self.opsets.get(domain, 1), "outputs": len(node.output), "compute": self.compute}
        results = function(inputs, self._attributes(node, names), name=_layer_name(node), **context)
        if len(results) < count:
            raise Unsupported(f"it has {count} outputs, and only {len(results)} are supported")
        return results

    def _check(self, node: NodeProto, nested: bool) -> bool:
        """Notes what is wrong with a node whatever its inputs. With `nested`, in its subgraphs too."""
        function = op.get(node.op_type, protos.domain(node.domain))
        attributes = {entry.name: protos.attribute(entry) for entry in node.attribute}
        causes = ["the op is not supported"] if function is None else function.check(attributes)
        for cause in causes:
            self.problems.add(protos.full_name(node), cause, protos.node_name(node))
        for graph in protos.subgraphs(node) if nested or causes else ():
            for inner in graph.node:
                self._check(inner, nested=True)
        return not causes

    def _value(self, names: Names, name: str, reader: str) -> Any:
        if name not in names and ("input", name) not in self._failed_inputs():
            self.problems.add(reader, "nothing makes this tensor, and it is not among the inputs", name)
        return names.get(name)

    def _failed_inputs(self) -> set[tuple[str, str]]:
        return {(kind, name) for (kind, _), nodes in self.problems.nodes.items() for name in nodes}

    def _attributes(self, node: NodeProto, names: Names) -> dict[str, Any]:
        attributes = {entry.name: protos.attribute(entry) for entry in node.attribute}
        for key, value in attributes.items():
            if isinstance(value, TensorProto | SparseTensorProto):
                attributes[key] = self._constant(value, node.output[0])
            elif isinstance(value, GraphProto):
                attributes[key] = self._body(value, names)
        return attributes

    def _body(self, graph: GraphProto, names: Names) -> control.Body:
        def body(*arguments: Value) -> Sequence[Value]:
            stored = protos.initializers(graph)
            params = [info.name for info in graph.input if info.name not in stored]
            if len(params) != len(arguments):
                raise Unsupported(f"its body takes {len(params)} inputs, and is given {len(arguments)}")
            inner = names.new_child(dict(zip(params, arguments, strict=True)))
            return self._graph(graph, inner, [info.name for info in graph.output])

        return body

    def _constant(self, proto: TensorProto | SparseTensorProto, name: str) -> Value:
        if id(proto) not in self._tensors:
            readable = (
                f"{self._readers[name]}_weight"
                if _ANONYMOUS.fullmatch(name) and name in self._readers
                else name
            )
            # Holding the message keeps its id from being reused.
            self._tensors[id(proto)] = (
                proto,
                from_source(protos.tensor(proto, self.folder), readable or "weight"),
            )
        return self._tensors[id(proto)][1]


def _layer_name(node: NodeProto) -> str:
    """Exporters end a node's path with its op, as in /encoder/lstm/LSTM, which adds nothing."""
    return node.name.removesuffix(f"/{node.op_type}").strip("/") or node.op_type.lower()
