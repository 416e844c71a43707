"""Decides which Const nodes are weights. Freezing a graph turns its variables into these."""

import re

import torch

from bridge._builder import Constant, Kind
from bridge._builder.graph.constants import from_source, literal
from bridge._errors import Unsupported
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Graph, Node
from bridge.frontends.tf.variables import is_statistic

_READ = re.compile(r"/(Read/)?ReadVariableOp(?P<number>_\d+)?(/resource)?$|/resource$")


class Constants:
    def __init__(self, frozen: bool, stored: bool = True) -> None:
        """A graph that is not `frozen` has its weights in variables. Unless `stored`, all are literals."""
        self.frozen, self._stored = frozen, stored
        self._entered: set[Graph] = set()
        self._variables: set[Node] = set()
        self._made: dict[int, tuple[protos.Attrs, Constant]] = {}  # a function's are shared by its calls

    def enter(self, graph: Graph) -> None:
        """Notes the nodes that were TF1 variables, which keep the Identity that read them."""
        if graph not in self._entered:
            self._entered.add(graph)
            self._variables.update(
                node for name, node in graph.nodes.items() if f"{name}/read" in graph.nodes
            )

    def value(self, node: Node) -> Constant:
        if id(node.attrs) in self._made:
            return self._made[id(node.attrs)][1]
        proto = node.attr("value")
        if not hasattr(proto, "tensor_shape") or None in (protos.dims(proto.tensor_shape) or ()):
            raise Unsupported("it has no value")
        was_variable = node in self._variables or bool(_READ.search(node.name))
        constant = self._classified(protos.tensor(proto), _READ.sub(r"\g<number>", node.name), was_variable)
        self._made[id(node.attrs)] = node.attrs, constant  # holding the attributes keeps their id in use
        return constant

    def _classified(self, tensor: torch.Tensor, name: str, was_variable: bool) -> Constant:
        if not self._stored:
            return literal(tensor)
        if was_variable:
            trains = tensor.is_floating_point() and not is_statistic(name)
            return Constant(tensor, name, Kind.WEIGHT if trains else Kind.STORED)
        if tensor.ndim == 0 or tensor.numel() == 0 or tensor.dtype in (torch.int32, torch.int64, torch.bool):
            return literal(tensor)
        if tensor.numel() > 1 and (tensor == tensor.flatten()[0]).all():  # such as a state of zeros
            return Constant(tensor, name if self.frozen else "")
        constant = from_source(tensor, name)
        if constant.kind == Kind.WEIGHT and (is_statistic(name) or not self.frozen):
            constant.kind = Kind.STORED
        return constant if self.frozen or constant.kind != Kind.LITERAL else literal(tensor)
