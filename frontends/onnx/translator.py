"""Walks ONNX graphs and hands each node to its op."""

import re
import typing
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, NodeProto, SparseTensorProto, TensorProto

from bridge._builder import Constant, Dim, Kind, T, Value
from bridge._builder.formats.onnx_types import NARROW_TYPES
from bridge._builder.graph import scope
from bridge._builder.graph.constants import from_source, literal
from bridge._builder.operations import control
from bridge._builder.operations.tensors import require
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx import functions, protos
from bridge.frontends.onnx.ops import op
from bridge.frontends.onnx.values import Narrow, tensors_only
from bridge.frontends.registry import Op
from bridge.frontends.request import Problems

Names = ChainMap[str, Any]  # a Value or one of values.py, or None for what could not be converted

_ANONYMOUS = re.compile(r"onnx::.*|(val|_v|ortshared|const_fold_opt)_.*|.*Constant(_\d+)?_output_0|\d+")
# These only move their first input's elements, so they work on whatever holds a narrow type.
_MOVES = ("Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


class _Abandoned(Exception):
    """A subgraph could not be converted, and its problems have been noted."""


class Translator:
    def __init__(self, model: onnx.ModelProto, folder: Path | None, problems: Problems, compute: str) -> None:
        self.opsets, self.folder, self.problems, self.compute = (
            protos.opsets(model),
            folder,
            problems,
            compute,
        )
        self.opsets.setdefault("", onnx.defs.onnx_opset_version())
        self._functions = {(protos.domain(f.domain), f.name, f.overload): f for f in model.functions}
        self._calls: list[tuple[str, str, str]] = []  # the functions being expanded
        self._is_ours = model.producer_name == "bridge"
        self._branch_depth = self._forks = 0
        self._tensors: dict[int, tuple[Any, Any]] = {}  # bodies are translated repeatedly
        self._slots: dict[str, str] = {}  # a name for each tensor, after the node that first reads it
        self._joined: dict[str, int] = {}  # of the graph being translated
        self._outputs: Sequence[str] = ()  # of the main graph

    def main_graph(
        self, graph: GraphProto, names: Names, outputs: Sequence[str], cut: bool
    ) -> Sequence[Value]:
        self._outputs = outputs
        try:
            return self._graph(graph, names, outputs, cut)
        except _Abandoned:
            return []

    def _is_assertion(self, node: NodeProto) -> bool:
        """`to_onnx` writes one as a Gather that nothing reads, out of range if the assertion fails."""
        return self._is_ours and node.op_type == "Gather" and bool(node.doc_string)

    def _graph(
        self, graph: GraphProto, names: Names, outputs: Sequence[str], cut: bool = False
    ) -> Sequence[Value]:
        assertions = [] if cut else [node.output[0] for node in graph.node if self._is_assertion(node)]
        nodes, read = protos.needed(graph, [*outputs, *assertions], given=names.maps[0])
        for node in reversed(nodes):
            for i, name in enumerate(node.input):
                is_bias = i == 2 and node.op_type in ("Conv", "ConvTranspose", "Gemm")
                self._slots[name] = f"{protos.node_name(node)}_{'bias' if is_bias else 'weight'}"
        for name, proto in protos.initializers(graph).items():
            if name in read and name not in names.maps[0]:
                try:
                    names[name] = self._constant(proto, name)
                except Unsupported as error:
                    names[name] = None
                    self.problems.add("initializer", str(error), name)
        outer, self._joined = self._joined, protos.joined_axes(nodes, outputs)
        try:
            return self._nodes(nodes, names, outputs)
        finally:
            self._joined = outer

    def _nodes(self, nodes: Sequence[NodeProto], names: Names, outputs: Sequence[str]) -> Sequence[Value]:
        for i, node in enumerate(nodes):
            may_fork = self._forks < control.MOST_FORKS
            if may_fork and (size := _undecided_size(node, names)) is not None:
                with self._forking(node):
                    forked = control.for_both(size, partial(self._rest, nodes[i:], names, outputs))
                # What follows a loop or a function has no branch of its own for each rank.
                if outputs is self._outputs or all(x.dims is not None for x in forked):
                    return forked
            results = self._guarded(node, names)
            unranked = (
                node.op_type == "If" and results and any(getattr(x, "dims", ()) is None for x in results)
            )
            if unranked and nodes[i + 1 :] and may_fork:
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
            with self._in_branch():
                results = dict(zip(node.output, branches[branch](), strict=False))
            return self._rest(rest, names.new_child(results), outputs)

        with self._forking(node):
            return control.branch(
                names[node.input[0]], lambda: through("then_branch"), lambda: through("else_branch")
            )

    def _rest(self, nodes: Sequence[NodeProto], names: Names, outputs: Sequence[str]) -> Sequence[Value]:
        with self._in_branch():
            return tensors_only(self._nodes)(nodes, names.new_child(), outputs)

    @contextmanager
    def _forking(self, node: NodeProto) -> Iterator[None]:
        self._forks += 1
        try:
            with scope.labelled(protos.node_name(node)):
                yield
        except Unsupported as error:
            self._note(node, error)
            raise _Abandoned from error
        finally:
            self._forks -= 1

    @contextmanager
    def _in_branch(self, depth: int = 1) -> Iterator[None]:
        self._branch_depth += depth
        try:
            yield
        finally:
            self._branch_depth -= depth

    def _guarded(self, node: NodeProto, names: Names) -> Sequence[Value] | None:
        try:
            with self._in_branch(node.op_type == "If"), scope.labelled(protos.node_name(node)):
                return self._node(node, names)
        except Unsupported as error:
            self._note(node, error)
        except (IndexError, ValueError) as error:  # an op's own arithmetic on a shape of the wrong rank
            self._note(node, Invalid(f"its operands do not fit it ({error})"))
        except _Abandoned:
            pass
        return None

    def _note(self, node: NodeProto, error: Unsupported) -> None:
        if isinstance(error, Invalid) and self._branch_depth:  # the If will rule this branch out
            if error.__cause__ is not None and isinstance(error.__cause__, Invalid):
                raise error
            raise Invalid(f"{node.op_type} at {protos.node_name(node)!r}: {error}") from error
        self.problems.add(protos.full_name(node), str(error), protos.node_name(node))

    def _node(self, node: NodeProto, names: Names) -> Sequence[Any] | None:
        inputs = [self._value(names, name, protos.full_name(node)) if name else None for name in node.input]
        blocked = any(name and value is None for name, value in zip(node.input, inputs, strict=True))
        if not self._check(node, nested=blocked) or blocked:
            return None
        if self._is_assertion(node):
            require(T.eq(inputs[1], 0), node.doc_string)
            return inputs[:1]
        if (function := op.get(node.op_type, protos.domain(node.domain))) is None:
            return self._expanded(node, inputs)
        if node.op_type in _MOVES and isinstance(narrow := next(iter(inputs), None), Narrow):
            return [Narrow(self._called(function, node, [narrow.value, *inputs[1:]], names)[0], narrow.code)]
        return self._called(function, node, inputs, names)

    def _called(self, function: Op, node: NodeProto, inputs: list[Any], names: Names) -> Sequence[Value]:
        given = inputs[: _last_used(node.input)]
        for i, x in enumerate(given):
            if not (x is None or isinstance(x, Value) or _takes(function, i, x)):
                raise Unsupported(f"it cannot take {x}")
        results = function(
            given,
            self._attributes(node, names),
            name=_layer_name(node),
            opset=self.opsets.get(protos.domain(node.domain), 1),
            outputs=len(node.output),
            joined=list(map(self._joined.get, node.output)),
            compute=self.compute,
            expand=lambda: self._expanded(node, inputs),
        )
        if len(results) < (count := _last_used(node.output)):
            raise Unsupported(f"it has {count} outputs, and only {len(results)} are supported")
        for i, (name, result) in enumerate(zip(node.output, results, strict=False)):
            if name and result is None:
                raise Unsupported(f"its output {i} is not supported")
        return results

    def _schema(self, node: NodeProto) -> Any:
        domain = protos.domain(node.domain)
        return functions.defining_schema(node.op_type, domain, self.opsets.get(domain, 1))

    def _expanded(self, node: NodeProto, inputs: Sequence[Any]) -> Sequence[Any]:
        """The results of the node's function body."""
        if (key := _function_key(node)) in self._calls:
            raise Unsupported("its function calls itself")
        if key not in self._functions and self._schema(node) is None:
            raise Unsupported("the model's opset does not have this op")
        function: FunctionProto = self._functions.get(key) or functions.from_schema(
            self._schema(node), node, inputs
        )
        graph = functions.instantiated(function, node)
        names = Names({name: x for name, x in zip(function.input, inputs, strict=False) if x is not None})
        wanted = [name for name, actual in zip(function.output, node.output, strict=False) if actual]
        outer, self.opsets = self.opsets, self.opsets | protos.opsets(function)
        self._calls.append(key)
        try:
            results = iter(self._graph(graph, names, wanted))
        finally:
            self.opsets = outer
            self._calls.pop()
        return [next(results) if name else None for name in node.output]

    def _check(self, node: NodeProto, nested: bool) -> bool:
        """Notes what is wrong with a node whatever its inputs. With `nested`, in its subgraphs too."""
        if (function := op.get(node.op_type, protos.domain(node.domain))) is not None:
            causes = function.check({entry.name: protos.attribute(entry) for entry in node.attribute})
        elif _function_key(node) in self._functions:
            causes = []
        elif (schema := self._schema(node)) is not None:
            unknown = [entry.name for entry in node.attribute if entry.name not in schema.attributes]
            causes = [f"attribute {name!r} is not supported" for name in unknown]
        else:
            causes = ["the op is not supported"]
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
                if isinstance(attributes[key], Narrow) and node.op_type != "Constant":
                    raise Unsupported(f"it cannot take {attributes[key]}")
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

    def _constant(self, proto: TensorProto | SparseTensorProto, name: str) -> Any:
        if id(proto) not in self._tensors:
            # Holding the message keeps its id from being reused.
            self._tensors[id(proto)] = proto, self._read(proto, name)
        return self._tensors[id(proto)][1]

    def _read(self, proto: TensorProto | SparseTensorProto, name: str) -> Any:
        tensor, code = (
            protos.tensor(proto, self.folder),
            (proto if isinstance(proto, TensorProto) else proto.values).data_type,
        )
        name = self._slots.get(name, name) if _ANONYMOUS.fullmatch(name) else name
        if code in NARROW_TYPES:
            return Narrow(Constant(tensor, name, Kind.STORED), code)
        in_definition = self._calls and self._calls[-1] not in self._functions  # ONNX's own hold no weights
        return literal(tensor) if in_definition else from_source(tensor, name or "weight")


def _undecided_size(node: NodeProto, names: Names) -> Dim | None:
    """The size that a Squeeze without axes may or may not drop."""
    is_bare = node.op_type == "Squeeze" and not node.attribute and _last_used(node.input) == 1
    return control.undecided(names.get(node.input[0])) if is_bare else None


def _function_key(node: NodeProto) -> tuple[str, str, str]:
    return protos.domain(node.domain), node.op_type, node.overload


def _last_used(names: Sequence[str]) -> int:
    return max((i + 1 for i, name in enumerate(names) if name), default=0)


def _takes(function: Op, position: int, x: Any) -> bool:
    parameters = [p for p in function.signature.parameters.values() if p.kind < p.KEYWORD_ONLY]
    annotation = parameters[min(position, len(parameters) - 1)].annotation if parameters else None
    return annotation is Any or type(x) in (annotation, *typing.get_args(annotation))


def _layer_name(node: NodeProto) -> str:
    """Exporters end a node's path with its op, as in /encoder/lstm/LSTM, which adds nothing."""
    return node.name.removesuffix(f"/{node.op_type}").strip("/") or node.op_type.lower()
