"""A whole model as a block with named inputs, outputs and state, and the way passes rewrite one."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge._builder.graph import limits, scope
from bridge._builder.graph.nodes import Block, Constant, Dim, Node, Results, Type, Value, map_nodes
from bridge._builder.operations import control
from bridge._builder.recorder.record import call
from bridge._runtime.control_flow import If, Scan, While
from bridge._runtime.metadata import Metadata
from bridge._runtime.signature import Port, Signature

_CONTROL: dict[Any, Callable[..., Any]] = {If: control.branch, Scan: control.scan, While: control.loop}


@dataclass(frozen=True)
class State:
    """A tensor that the source carries from one call to the next."""

    name: str
    initial: Constant  # broadcasts to the state's shape
    shape: tuple[Dim, ...]  # a dynamic size is one of an input's

    def start(self) -> Tensor:
        """The initial value in full, with 1 for each dynamic size."""
        shape = [size if isinstance(size, int) else 1 for size in self.shape]
        limits.check_size(shape, allocated=True)
        return self.initial.tensor.broadcast_to(shape).clone(memory_format=torch.contiguous_format)


class CellDropout(NamedTuple):
    """A recurrent layer's dropout, which waits for the layer to be fused."""

    layer: str
    kernel: str  # the name of its recurrent weights
    input_rate: float
    state_rate: float
    per_gate: bool  # or else one mask serves every gate
    per_step: bool  # or else one mask of the input serves every step
    calls: int = 1


@dataclass(frozen=True)
class Program:
    """The body's params are the inputs and then the state. Its results are the outputs and then the
    next state."""

    signature: Signature
    body: Block
    state: tuple[State, ...] = ()
    keeps_state: bool = True  # or else the caller passes it in and gets it back
    metadata: Metadata = field(default_factory=Metadata)
    # From a frontend to `_passes/training.py`. The second pairs a layer's name with why it cannot train.
    cell_dropouts: tuple[CellDropout, ...] = ()
    untrainable: tuple[tuple[str, str], ...] = ()

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.body.params[: len(self.signature.inputs)]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.body.results[: len(self.signature.outputs)]


def placeholder(port: Port) -> Value:
    """Inputs never share a size: files give one name to sizes that differ."""
    dims = None if port.dims is None else [dim if isinstance(dim, Dim) else None for dim in port.dims]
    with scope.labelled(port.name):
        return Value(Type(port.dtype, dims))


# rule(rewriter, old node) returns what replaces the node, or None to copy it.
Rule = Callable[["Rewriter", Node], Any]


def _copy_all(rewriter: "Rewriter", node: Node) -> None:
    return None


class Rewriter:
    """Records blocks again in the current scope, so that types and folding follow every change."""

    def __init__(self, rule: Rule = _copy_all) -> None:
        self.rule = rule
        self.replaced: dict[Node, Any] = {}

    def new(self, argument: Any) -> Any:
        """What an old node, or a structure of them, has become."""
        return map_nodes(argument, self._new_node)

    def _new_node(self, node: Node) -> Any:
        if node in self.replaced or node.scope is None:
            return self.replaced.get(node, node)
        return self._visit(node)  # a size that was dead code until a rule asked for it

    def inline(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        """The results of `block` on `arguments`. What it captures must already have been replaced."""
        self.replaced.update(zip(block.params, arguments, strict=True))
        for node in block.nodes:
            self.replaced[node] = self._visit(node)
        return self.new(block.results)

    def _visit(self, node: Node) -> Any:
        with scope.labelled(node.label):
            result = self.rule(self, node)
            return self.copy(node) if result is None else result

    def copy(self, node: Node) -> Any:
        def body(block: Block) -> control.Body:
            return lambda *arguments: self.inline(block, arguments)

        args: list[Any] = [body(arg) if isinstance(arg, Block) else self.new(arg) for arg in node.args]
        if node.op is operator.getitem and isinstance(node.args[0], Results):
            return args[0][args[1]]
        if node.op in _CONTROL:
            return _CONTROL[node.op](*args)
        return call(node.op, *args, **self.new(node.kwargs))

    def program(self, program: Program) -> Program:
        with scope.program_scope():
            params = [placeholder(port) for port in program.signature.inputs]
            self.replaced.update(zip(program.inputs, params, strict=True))
            state = tuple(replace(slot, shape=self.new(slot.shape)) for slot in program.state)
            params += [Value(Type(slot.initial.dtype, slot.shape)) for slot in state]
            return replace(program, body=Block(params, self.inline(program.body, params)), state=state)


def rewrite(program: Program, rule: Rule = _copy_all) -> Program:
    """A new program in which `rule` has been offered every node, in order and in nested blocks too."""
    return Rewriter(rule).program(program)
