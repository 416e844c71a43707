"""Runs recognition on a Dynamo graph, to find `nn.LSTMCell` loops and cells written by hand.

The graph is cut wherever a node has an effect. Each stretch between becomes a program in which a call that
cells are not written with is opaque: it keeps its place in the dataflow, and is copied back unchanged.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.utils import _pytree as pytree

from bridge._builder import Block, Dim, T, Value, call, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Type, map_nodes, nodes_in
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, placeholder
from bridge._compile.spellings import SPELLINGS
from bridge._errors import Unsupported
from bridge._passes.recognition import fuse_recurrences
from bridge._runtime.signature import Port, Signature

_PURE_HOMES = ("torch", "torch.nn.functional", "torch.functional", "torch._C._nn", "_operator", "builtins")
_IN_PLACE = {getattr(operator, f"i{name}", None) for name in dir(operator)} | {
    operator.setitem,
    operator.delitem,
}
_STATEFUL = ("batch_norm", "instance_norm", "backward")


def opaque(index: int, types: Sequence[Type], *operands: Value) -> None:
    """Stands for the stretch's node at `index`. It is replaced before anything runs."""


vocabulary.RULES[opaque] = lambda index, types, *operands: tuple(Type(*type) for type in types)


def fuse_cells(module: fx.GraphModule) -> None:
    nodes = [node for node in module.graph.nodes if node.op != "placeholder"]
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        return  # a cell's dtypes then vary from call to call, and no single op computes the same
    stretches = [list(group) for pure, group in itertools.groupby(nodes, _is_pure) if pure]
    for stretch in stretches:
        if any(
            "sigmoid" in _name(node) or "_cell" in _name(node) or "tanh" in _name(node) for node in stretch
        ):
            _Stretch(module, stretch).fuse(
                mutations_follow=len(stretches) > 1 or not all(map(_is_pure, nodes[:-1]))
            )


def _name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _is_pure(node: fx.Node) -> bool:
    name = _name(node)
    if node.op == "call_function":
        if getattr(node.target, "__module__", None) not in _PURE_HOMES or node.target in _IN_PLACE:
            return False
    elif node.op != "call_method":
        return False
    in_place = name.endswith("_") or "out" in node.kwargs or _is_inplace(node)
    return (
        not (in_place or name.startswith("_") or any(word in name for word in _STATEFUL))
        and _example(node) is not None
    )


def _is_inplace(node: fx.Node) -> bool:
    flagged = getattr(node.target, "__module__", None) == "torch.nn.functional" and node.args[-1:] == (True,)
    return bool(node.kwargs.get("inplace")) or (flagged and node.args[-1] is True)


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(_example(node)) if isinstance(leaf, Tensor)]


class _Stretch:
    def __init__(self, module: fx.GraphModule, nodes: list[fx.Node]) -> None:
        self.module, self.nodes = module, nodes
        self.values: dict[fx.Node, Any] = {}  # a Value or several, for each node that gives tensors
        self.sizes: dict[str, Dim] = {}  # by symbolic expression
        self.opaque: set[fx.Node] = set()

    def fuse(self, mutations_follow: bool) -> None:
        inside = set(self.nodes)
        read = dict.fromkeys(x for node in self.nodes for x in node.all_input_nodes if x not in inside)
        inputs = [node for node in read if isinstance(_example(node), Tensor)]
        escaping = [node for node in self.nodes if not inside.issuperset(node.users)]
        tensors = [tensor for node in (*read, *self.nodes) for tensor in _tensors(node)]
        whole = all(isinstance(_example(node), Tensor) or not _tensors(node) for node in (*read, *escaping))
        if not inputs or not whole or len({tensor.device for tensor in tensors}) > 1:
            return
        outputs = [node for node in escaping if _tensors(node)]
        storages = [_example(node).untyped_storage()._cdata for node in (*inputs, *outputs)]
        if mutations_follow and any(storages.count(storage) > 1 for storage in storages[len(inputs) :]):
            return  # a later write must reach every view of the same memory

        with scope.program_scope():
            ports = tuple(Port(node.name, *_static_type(_example(node))) for node in inputs)
            params = [placeholder(port) for port in ports]
            self.values |= {
                node: self._with_sizes(x, _example(node)) for node, x in zip(inputs, params, strict=True)
            }
            for index, node in enumerate(self.nodes):
                with scope.labelled(node.name):
                    self.values[node] = self._translated(node, index, params[0])
            # Every opaque call is a result, so that none is dropped.
            kept = [x for node in self.nodes if node in self.opaque for x in nodes_in(self.values[node])]
            results: list[Any] = [*(self.values[node] for node in outputs), *kept]
            program = Program(Signature(ports, tuple(map(str, range(len(results))))), Block(params, results))
        program, findings = fuse_recurrences(program)
        if any(finding.fused for finding in findings):
            self._splice(to_module(program).to(tensors[0].device), inputs, outputs)

    def _with_sizes(self, x: Value, example: Tensor) -> Value:
        """Tells the builder which dynamic sizes Dynamo knows to be equal."""
        pairs = zip(example.shape, x.shape, strict=True)
        return T.reshape(x, [self.sizes.setdefault(str(symbol), size) for symbol, size in pairs])

    def _translated(self, node: fx.Node, index: int, anchor: Value) -> Any:
        examples, operands = _tensors(node), node.all_input_nodes
        if (
            examples
            and node.target in SPELLINGS
            and not any(_tensors(x) and x not in self.values for x in operands)
        ):
            try:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._argument)
                result = SPELLINGS[node.target](*args, **kwargs)
                result = result if isinstance(result, Value) else tuple(result)
                pairs = list(zip(nodes_in(result), examples, strict=True))
                if all(_agrees(x, example) for x, example in pairs):
                    return result
            except (Unsupported, TypeError, ValueError, LookupError, AttributeError):
                pass
        self.opaque.add(node)
        read = [x for operand in operands for x in nodes_in(self.values.get(operand))]
        # The anchor keeps a call with no operands from being folded. One with no tensors gets a token.
        results = call(opaque, index, [*map(_static_type, examples)] or [(torch.bool, ())], anchor, *read)
        return _shaped(_example(node), map(self._with_sizes, results, examples)) if examples else results

    def _argument(self, node: fx.Node) -> Any:
        return self.values[node] if _tensors(node) else self.sizes[str(_example(node))]

    def _splice(self, fused: fx.GraphModule, inputs: list[fx.Node], outputs: list[fx.Node]) -> None:
        graph = self.module.graph
        new: dict[fx.Node, Any] = dict(zip(fused.graph.find_nodes(op="placeholder"), inputs, strict=True))
        copies: dict[fx.Node, fx.Node] = {}

        def copied(old: fx.Node, operands: list[fx.Node]) -> fx.Node:
            remaining = iter(operands)
            given = {}
            for x in old.all_input_nodes:
                parts = map_nodes(self.values.get(x), lambda _: next(remaining))
                given[x] = copies.get(x) or (parts if x in self.values else x)
            return graph.node_copy(old, given.__getitem__)

        with graph.inserting_before(self.nodes[-1].next):
            for node in fused.graph.nodes:
                if node.op == "get_attr":
                    tensor = fused.get_buffer(str(node.target))  # Dynamo's graphs cannot gain buffers
                    placement: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
                    flat = graph.call_function(torch.tensor, (tensor.flatten().tolist(),), placement)
                    new[node] = graph.call_function(torch.reshape, (flat, tuple(tensor.shape)))
                elif node.target is opaque:
                    old = self.nodes[node.args[0]]
                    copy = copies[old] = copied(old, [new[x] for x in node.args[3:]])
                    positions = fx.Proxy(copy, fx.proxy.GraphAppendingTracer(graph))
                    new[node] = [*_leaves(_example(old), positions), copy]
                elif node.op == "output":
                    results = node.args[0] if isinstance(node.args[0], tuple) else node.args
                    for old, result in zip(outputs, results, strict=False):
                        copies[old] = copies.get(old) or graph.call_function(
                            _like, (new[result], _example(old).is_contiguous())
                        )
                elif node.target is operator.getitem and isinstance(new[node.args[0]], list):
                    new[node] = new[node.args[0]][node.args[1]]
                elif node.op != "placeholder":
                    new[node] = graph.node_copy(node, new.__getitem__)
        for old in reversed(self.nodes):
            if old.users:
                old.replace_all_uses_with(copies[old])
            graph.erase_node(old)


def _shaped(example: Any, values: Iterator[Value]) -> Any:
    if isinstance(example, tuple | list):
        return tuple(_shaped(part, values) for part in example)
    return next(values) if isinstance(example, Tensor) else None


def _leaves(example: Any, proxy: Any) -> list[fx.Node]:
    if isinstance(example, tuple | list):
        return [leaf for i, part in enumerate(example) for leaf in _leaves(part, proxy[i])]
    return [proxy.node] if isinstance(example, Tensor) else []


def _like(x: Tensor, contiguous: bool) -> Tensor:
    """A result that shares no memory, and that `view` accepts if it accepted the original."""
    return x.clone(memory_format=torch.contiguous_format if contiguous else torch.preserve_format)


def _static_type(example: Tensor) -> tuple[torch.dtype, tuple[int | None, ...]]:
    return example.dtype, tuple(int(size) if is_concrete_int(size) else None for size in example.shape)


def _agrees(x: Any, example: Tensor) -> bool:
    if x.dtype != example.dtype or x.ndim != example.ndim:
        return False
    return all(
        a == b
        for a, b in zip(x.shape, example.shape, strict=True)
        if isinstance(a, int) and isinstance(b, int)
    )
