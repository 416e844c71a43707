"""Layers that follow a size which depends on values, such as that of speech, are compiled on their own.

That happens in the first call that reaches them, with every such size dynamic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Block, Node, Size, Value
from bridge._builder.programs.emit import to_function
from bridge._builder.programs.program import Program, Rewriter, placeholder
from bridge._builder.vocabulary import CONVS, TRANSPOSED_CONVS
from bridge._errors import BridgeError
from bridge._native.scheduling.rules import BY_VALUES, why_not_held
from bridge._processor.target import Target
from bridge._runtime import recurrent_ops
from bridge._runtime.signature import Port, Signature

_SIZING = (Tensor.item, torch.nonzero)
_LAYERS = (*CONVS, *TRANSPOSED_CONVS, torch.nn.functional.linear, recurrent_ops.lstm, recurrent_ops.gru)
_MOST_FUNCTIONS = 4


def split(nodes: list[Node]) -> list[list[Node]]:
    """Calls that would run in torch, cut after the last one that makes a size if layers follow it."""
    cut = max((i + 1 for i, node in enumerate(nodes) if node.op in _SIZING), default=0)
    return [nodes[:cut], nodes[cut:]] if cut and _has_layers(nodes[cut:]) else [nodes]


def _has_layers(nodes: Sequence[Node]) -> bool:
    return any(node.op in _LAYERS and why_not_held(node) == BY_VALUES for node in nodes)


def is_stage(inputs: Sequence[Node], nodes: Sequence[Node], results: Sequence[Node]) -> bool:
    """Some input must bring a size that was unknown, or compiling again would learn nothing."""
    tensors = [x for x in (*inputs, *results) if not (isinstance(x, Size) and x in inputs)]
    is_typed = all(isinstance(x, Value) and x.dims is not None for x in tensors)
    learns = any(x.scope is not None and why_not_held(x) == BY_VALUES for x in inputs)
    return is_typed and learns and _has_layers(nodes)


class Stage:
    """Stands in for the calls' graph, which still runs whatever the functions do not take."""

    def __init__(
        self, target: Target, inputs: Sequence[Any], nodes: Sequence[Node], results: Sequence[Node]
    ) -> None:
        self._target, self._inputs, self._nodes, self._results = target, inputs, nodes, results
        self._graph, self._tries, self._why_not = to_function(inputs, nodes, results), 0, ""
        self._functions: list[Any] = []

    def __str__(self) -> str:
        if self._why_not and not self._functions:
            return f"in torch: {len(self._nodes)} calls, because {BY_VALUES} and {self._why_not!r}"
        return f"compiled when a call has found their sizes: {len(self._nodes)} calls"

    def forward(self, *values: Any) -> Sequence[Any]:
        if all(isinstance(x, Tensor) or (isinstance(x, int) and x >= 0) for x in values):
            # A size goes in as that of a tensor without elements.
            params = [x.contiguous() if isinstance(x, Tensor) else _of_size(x) for x in values]
            function = next((f for f in self._functions if f.takes(params)), None) or self._compiled(params)
            if function and (results := function(params)) is not None:
                return results
        return self._graph.forward(*values)

    def _compiled(self, params: Sequence[Tensor]) -> Any:
        from bridge._native.function import NativeFunction  # which runs stages
        from bridge._native.plan import planned

        if self._tries >= _MOST_FUNCTIONS:
            return None
        self._tries += 1
        try:
            with torch.inference_mode(False):
                plan = planned(self._program(), self._target, [x.shape for x in params])
        except BridgeError as error:
            self._why_not = str(error)
            return None
        self._functions.append(function := NativeFunction(plan, self._target))
        return function

    def _program(self) -> Program:
        ports = tuple(
            Port("", torch.float32, (_name(x), 0))
            if isinstance(x, Size)
            else Port("", x.dtype, tuple(map(_name, x.dims)))
            for x in self._inputs
        )
        with scope.program_scope():
            rewriter, params = Rewriter(), list(map(placeholder, ports))
            for x, param in zip(self._inputs, params, strict=True):
                rewriter.replaced[x] = param.shape[0] if isinstance(x, Size) else param
            for node in self._nodes:
                rewriter.replaced[node] = rewriter.copy(node)
            body = Block(params, rewriter.new(self._results))
        return Program(Signature(ports, ("",) * len(self._results)), body)


def _name(dim: Any) -> int | str:
    return dim if isinstance(dim, int) else str(dim.serial)


def _of_size(size: int) -> Tensor:
    return torch.empty(size, 0, dtype=torch.float32, device="cpu")
