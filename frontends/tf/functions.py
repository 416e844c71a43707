"""Reads a GraphDef's nodes, with every function call replaced by the function's body."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from bridge._builder.graph import limits
from bridge._errors import BridgeError
from bridge.frontends.tf import frames, gradient_functions, patterns, protos
from bridge.frontends.tf.graph import BRANCHES, WHILES, Gradient, Graph, Node, Nodes, Ref, origin, reachable
from bridge.frontends.tf.tensorflow import tf

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LONGEST_MESSAGE = 200


def nodes_of(graph_def: Any, find_gradient: gradient_functions.Finder | None) -> Nodes:
    """The node `n` of the function that node `call` calls is named `call/n`."""
    library = _Library(graph_def.library, find_gradient)
    library.size(graph_def.node, depth=0)
    return library.nodes(graph_def.node, Ref.parse)


class _Library:
    def __init__(self, library: Any, find_gradient: gradient_functions.Finder | None = None) -> None:
        self._find_gradient = find_gradient
        self._gradients = {entry.function_name: entry.gradient_func for entry in library.gradient}
        self._definitions = {function.signature.name: function for function in library.function}
        self._graphs: dict[str, Graph] = {}
        self._callers: list[str] = []
        self._sizes: dict[str, int] = {}

    def size(self, messages: Sequence[Any], depth: int) -> int:
        """Holds the graph against the limits before any call is expanded."""
        limits.check_depth(depth)
        limits.check_nodes(count := len(messages))
        for message in messages:
            for name in self._function_names(Node(message.name, message.op, [], [], message.attr)):
                if name in self._definitions and name not in self._sizes:
                    self._sizes[name] = 0  # one that calls itself is refused when it is read
                    self._sizes[name] = self.size(self._definitions[name].node_def, depth + 1)
                limits.check_nodes(count := count + self._sizes.get(name, 0))
        return count

    def nodes(self, messages: Iterable[Any], parse: Callable[[str], Ref], function: Any = None) -> Nodes:
        nodes: Nodes = {}
        own = []
        for message in messages:
            inputs = [parse(text) for text in message.input if not text.startswith("^")]
            after = [text[1:] for text in message.input if text.startswith("^")]
            node = Node(message.name, message.op, inputs, after, message.attr)
            node.bodies = [self._graph(name) for name in self._function_names(node)]
            _check_arity(node)
            is_call = node.bodies and node.op not in (*WHILES, *BRANCHES)
            parts = _inlined(node) if is_call else [node]
            if is_call and (name := self._gradients.get(self._function_names(node)[0])):
                parts[-1].inputs = [*parts[-1].inputs, *node.inputs]  # as `tf.custom_gradient` spells it
                parts[-1].attrs = {gradient_functions.OVERRIDE: tf.compat.v1.AttrValue(s=name.encode())}
            own.append(parts[-1])
            for part in parts:
                if nodes.setdefault(part.name, part) is not part:
                    raise BridgeError(f"two nodes are named {part.name!r}")
        for node in own:
            if node.op == "Assert":
                node.attrs = {**node.attrs, "message": tf.compat.v1.AttrValue(s=_texts(node.inputs, nodes))}
            if name := node.attr(gradient_functions.OVERRIDE):
                self._set_gradient(node, name, nodes, function)
        return nodes

    def _set_gradient(self, node: Node, name: str, nodes: Nodes, function: Any) -> None:
        if name == node.op or gradient_functions.is_plain(node, nodes):
            return
        found = self._find_gradient(node, function) if self._find_gradient else None
        captures = [_captured(text, nodes, function) for text in found.captures] if found else []
        if found is None or None in captures or (captures and node.op != "IdentityN"):
            node.gradient = None if gradient_functions.is_old_swish(node, nodes) else Gradient(name)
            return
        library = _Library(found.library)
        library.size([tf.compat.v1.NodeDef(op=found.function)], depth=0)
        node.gradient = Gradient(name, library._graph(found.function), len(captures), found.targets)
        node.inputs = [*node.inputs, *filter(None, captures)]

    def _function_names(self, node: Node) -> Sequence[str]:
        if node.op in self._definitions:
            return [node.op]
        if node.op in ("Case", "StatelessCase"):
            return [function.name for function in node.attr("branches") or ()]
        keys = ["cond", "body"] if node.op in WHILES else ["f"] * (node.op in _CALLS)
        keys += ["then_branch", "else_branch"] * (node.op in BRANCHES)
        return [getattr(node.attr(key), "name", "") for key in keys]

    def _graph(self, name: str) -> Graph:
        if name not in self._graphs:
            if name not in self._definitions:
                raise BridgeError(f"it calls a function {name!r} that it does not hold")
            if name in self._callers:
                raise BridgeError(f"function {name!r} calls itself")
            limits.check_depth(len(self._callers) + 1)
            self._callers.append(name)
            self._graphs[name] = self._read(self._definitions[name])
            self._callers.pop()
        return self._graphs[name]

    def _read(self, function: Any) -> Graph:
        messages = {message.name: message for message in function.node_def}

        def parse(text: str) -> Ref:
            name, _, rest = text.partition(":")
            output, _, index = rest.partition(":")
            if not rest or name not in messages:
                return _parameter(name)
            if called := self._definitions.get(messages[name].op):  # each of its outputs is one tensor
                return Ref(name, [arg.name for arg in called.signature.output_arg].index(output))
            first = protos.first_port(messages[name].op, messages[name].attr, output)
            return Ref(name, first + Ref.parse(f"{output}:{index}").port)

        nodes = patterns.with_layer_norms(self.nodes(function.node_def, parse, function))
        params = [_parameter(arg.name) for arg in function.signature.input_arg]
        results = [parse(function.ret.get(arg.name, "")) for arg in function.signature.output_arg]
        acting = [name for name, node in nodes.items() if node.writes or node.checks]
        return frames.structured(reachable(nodes, results, params, acting), params, results)


def _parameter(name: str) -> Ref:
    return Ref(f"({name})")  # a node may have a parameter's name


def _captured(tensor: str, nodes: Nodes, function: Any) -> Ref | None:
    """A function's parameters were placeholders, whose names it has simplified."""
    if (ref := Ref.parse(tensor)).node in nodes:
        return ref
    name = re.sub(r"\W", "_", ref.node.lower())
    return (
        _parameter(name) if function and any(x.name == name for x in function.signature.input_arg) else None
    )


def _texts(refs: Sequence[Ref], nodes: Nodes) -> bytes:
    """The start of the constant strings among these tensors."""
    sources = filter(None, (nodes.get(origin(nodes, ref).node) for ref in refs))
    texts = (getattr(node.attr("value"), "string_val", ())[:1] for node in sources if node.op == "Const")
    return b" ".join(text[0] for text in texts if text)[:_LONGEST_MESSAGE]


def _check_arity(node: Node) -> None:
    count = len(node.inputs) - (node.op in BRANCHES)
    fits = all(len(body.params) == count for body in node.bodies)
    if node.op in WHILES:
        fits = fits and [len(body.results) for body in node.bodies] == [1, count]
    if node.op in BRANCHES:
        fits = fits and len({len(body.results) for body in node.bodies}) == 1
    if not fits:
        raise BridgeError(f"the functions of node {node.name!r} do not fit its inputs and outputs")


def _inlined(call: Node) -> list[Node]:
    (body,) = call.bodies

    def inner(ref: Ref) -> Ref:
        return Ref(f"{call.name}/{ref.node}", ref.port)

    # What waited for the call, or was waited for by it, keeps its place among reads and writes.
    nodes = [
        Node(inner(param).node, "Identity", [argument], call.after)
        for param, argument in zip(body.params, call.inputs, strict=True)
    ]
    for node in body.nodes.values():
        after = [*(f"{call.name}/{name}" for name in node.after), *(() if node.inputs else call.after)]
        nodes.append(
            replace(node, name=f"{call.name}/{node.name}", inputs=list(map(inner, node.inputs)), after=after)
        )
    everything = [*call.after, *(node.name for node in nodes)]
    return [*nodes, Node(call.name, "IdentityN", list(map(inner, body.results)), everything)]
