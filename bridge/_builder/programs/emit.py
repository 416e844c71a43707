"""Writes a program out as a `torch.fx.GraphModule`."""

import builtins
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Block, Constant, Foreign, Kind, Node, Results, Size, Value, map_nodes
from bridge._builder.programs import ties
from bridge._builder.programs.names import Namer
from bridge._builder.programs.program import Program
from bridge._builder.recorder.record import signature_of
from bridge._runtime import module as runtime
from bridge._runtime import small_inputs, training
from bridge._runtime.control_flow import If, Scan, While
from bridge._runtime.former import MARK
from bridge._runtime.precision import widen
from bridge._runtime.signature import Port, Signature
from bridge._runtime.state import State

_MAY_ALIAS = (
    *vocabulary.VIEWS,
    *vocabulary.CASTS,
    *vocabulary.REROUTING,
    training.dropout,
    torch.einsum,
    torch.real,
    torch.imag,
)
_TAKES_NUMBER = (torch.add, torch.sub, torch.mul, torch.div, torch.pow, *vocabulary.COMPARISONS)
_SCATTERED: dict[Any, int] = {torch.scatter: 3, torch.scatter_reduce: 3, torch.index_put: 2}  # the new values
_LOCALS = (
    *dir(builtins),
    "self",
    "torch",
    "bridge",
    "inf",
    "nan",
    "device",
    "operator",
    "NoneType",
    "pytree",
)
_ATTRIBUTES = (*dir(fx.GraphModule), *vars(nn.Module()), *dir(runtime.ConvertedModule), "meta")


def to_module(program: Program, marks: bool = False) -> runtime.ConvertedModule:
    """It needs `marks` on its keys if the first release could have stored a `state_dict` for it."""
    return _module(program, _writer_for(program, marks))


def to_former_module(program: Program) -> runtime.ConvertedModule:
    """With the keys that the first release gave it."""
    return _module(program, _Writer(ties.formerly_unfolded(program.body.captures)))


def constants_by_key(program: Program) -> dict[str, Constant]:
    """What each entry in the `state_dict` of `to_module(program, marks=True)` is made from."""
    _module(program, writer := _writer_for(program, marks=True))
    return writer.stored


def _writer_for(program: Program, marks: bool) -> "_Writer":
    computed = ties.unfolded(program.body.captures)
    return _Writer(computed, ties.respelled(program.body, computed) if marks else ())


def _module(program: Program, writer: "_Writer") -> runtime.ConvertedModule:
    inputs, outputs = list(program.signature.inputs), list(program.signature.outputs)
    for port, value in zip(inputs, program.inputs, strict=True):
        writer.written[value] = writer.placeholder(port.name)
    given = [None if program.keeps_state else writer.placeholder(slot.name, None) for slot in program.state]

    holders = []
    for slot, value, passed in zip(program.state, program.body.params[len(inputs) :], given, strict=True):
        holders.append(writer.attach(State(slot.name, slot.start(), program.keeps_state), slot.name, "state"))
        shape = writer.argument(slot.shape)
        arguments = (shape,) if program.keeps_state else (shape, passed)
        writer.written[value] = writer.graph.call_module(holders[-1], arguments)
    writer.argument(program.body.nodes)
    results = list(writer.argument(program.body.results))
    count = len(outputs)
    results[:count] = map(writer.unshared, program.outputs)
    if program.keeps_state:
        for holder, result in zip(holders, results[count:], strict=True):
            writer.graph.call_method("store", (writer.graph.get_attr(holder), result))
        del results[count:]
    else:
        for slot in program.state:
            dims = tuple(dim if isinstance(dim, int) else None for dim in slot.shape)
            inputs.append(Port(slot.name, slot.initial.dtype, dims, optional=True))
            outputs.append(f"{slot.name}_next")
    writer.graph.output(results[0] if len(results) == 1 else tuple(results))
    signature = Signature(tuple(inputs), tuple(outputs))
    return runtime.ConvertedModule.create(writer.root, writer.graph, signature, program.metadata)


class _Writer:
    """Writes one graph. Only the outermost holds tensors: a body gets those it uses as arguments."""

    def __init__(self, unfolded: Collection[Constant] = (), marked: Collection[Constant] = ()) -> None:
        self.root, self.graph = nn.Module(), fx.Graph()
        self.written: dict[Node, Any] = {}
        self.stored: dict[str, Constant] = {}
        self._locals, self._attributes = Namer(_LOCALS), Namer(_ATTRIBUTES)
        self._device: fx.Node | None = None
        self._training: fx.Node | None = None
        self._unfolded, self._marked = unfolded, marked

    def placeholder(self, name: str, *default: Any) -> fx.Node:
        name = self._locals.identifier(name, "input")
        return self.graph.create_node("placeholder", name, default, name=name)

    def attach(self, module: nn.Module, name: str, fallback: str) -> str:
        name = self._attributes.identifier(name, fallback)
        self.root.add_module(name, module)
        return name

    def argument(self, argument: Any) -> Any:
        return map_nodes(argument, self._node)

    def unshared(self, x: Value) -> fx.Node:
        """`x` as an output that the caller may change in place without changing the module."""
        base: Any = x
        while base.op in _MAY_ALIAS and not isinstance(base.args[0], Results):
            if base.op is torch.broadcast_to:
                break
            base = base.args[0] if base.op is not torch.einsum else base.args[1]
        from_body = base.op is operator.getitem and base.args[0].op in (If, Scan, While)
        shared = isinstance(base, Constant) or base.op is torch.broadcast_to or from_body
        return self.graph.call_function(torch.clone, (self._node(x),)) if shared else self._node(x)

    def _node(self, node: Node) -> fx.Node:
        if node not in self.written:
            write = self._constant if isinstance(node, Constant) else self._call
            self.written[node] = write(node)  # type: ignore[arg-type]
        return self.written[node]

    def _constant(self, x: Constant) -> fx.Node:
        if x in self._unfolded and x.view:
            return self.graph.call_function(x.view[0], self.argument(x.view[1]))
        if x in self._unfolded and x.origin:
            return self._call(x.origin)
        tensor = x.tensor.clone(memory_format=torch.contiguous_format) if _needs_copy(x.tensor) else x.tensor
        if x.kind == Kind.LITERAL:
            name = self._attributes.unique("_constant")
        else:
            name = self._attributes.identifier(x.name, "weight") + MARK * (x in self._marked)
            self.stored[name] = x
        if x.kind >= Kind.FROZEN:
            self.root.register_parameter(name, nn.Parameter(tensor, requires_grad=x.kind == Kind.WEIGHT))
        else:
            self.root.register_buffer(name, tensor, persistent=x.kind == Kind.STORED)
        return self.graph.create_node("get_attr", name, name=self._locals.identifier(name, "constant"))

    def _call(self, node: Node) -> fx.Node:
        if node.op in (If, Scan, While):
            return self._control(node)
        op = node.op.function if isinstance(node.op, Foreign) else node.op
        op = small_inputs.STAND_INS[op] if _may_be_empty(node) else op
        args, kwargs = self.argument(_shortened(node))
        args = self._for_any_precision(node, args)
        if node.op in vocabulary.FACTORIES:
            kwargs = {**kwargs, "device": self.device()}
        if node.op is torch.nn.functional.batch_norm and node.args[0].ndim == 3:
            args = (self.graph.call_method("contiguous", args[:1]), *args[1:])  # see training.batch_norm
        if node.op in vocabulary.TRAINING:
            kwargs = {**kwargs, "training": self.training()}
        short = op.__name__.split(".")[0]
        name = self._locals.identifier(short, "value")
        if getattr(Tensor, short, None) is op:
            written = self.graph.create_node("call_method", short, args, kwargs, name)
        else:
            written = self.graph.create_node("call_function", op, args, kwargs, name)
        written.meta["source"] = node.label
        if isinstance(node, Value) and node.dtype.is_floating_point and any(map(_is_complex, node.inputs)):
            return self.graph.call_method("type_as", (written, self._like(node.dtype)))
        return written

    def _for_any_precision(self, node: Node, args: Any) -> Any:
        """Autocast mixes dtypes, which a scatter refuses, and torch has few complex ops in half precision."""
        if node.op in _SCATTERED and node.args[0].dtype.is_floating_point:
            at = _SCATTERED[node.op]
            return (*args[:at], self.graph.call_method("type_as", (args[at], args[0])), *args[at + 1 :])
        if node.op is torch.complex or (node.op in vocabulary.FFTS and not _is_complex(node.args[0])):
            count = len(args) if node.op is torch.complex else 1
            return (*(self.graph.call_function(widen, (x,)) for x in args[:count]), *args[count:])
        return args

    def _like(self, dtype: torch.dtype) -> fx.Node:
        """An empty tensor that follows the module's `.to()`."""
        name = self._attributes.unique("_constant")
        self.root.register_buffer(name, torch.empty(0, dtype=dtype), persistent=False)
        return self.graph.get_attr(name)

    def training(self) -> fx.Node:
        if self._training is None:
            self._training = self.graph.create_node(
                "get_attr", "training", name=self._locals.unique("training")
            )
        return self._training

    def device(self) -> fx.Node:
        if self._device is None:
            self.root.register_buffer("_device", torch.empty(0, dtype=torch.bool), persistent=False)
            self._device = self.graph.call_function(getattr, (self.graph.get_attr("_device"), "device"))
        return self._device

    def _control(self, node: Any) -> fx.Node:
        blocks = [arg for arg in node.args if isinstance(arg, Block)]
        wanted = dict.fromkeys(capture for block in blocks for capture in block.captures)
        # A body keeps its own literals, which is what lets it write them as plain numbers.
        captures = [c for c in wanted if not (isinstance(c, Constant) and c.kind == Kind.LITERAL)]
        bodies = [to_function([*block.params, *captures], block.nodes, block.results) for block in blocks]
        args = [self.argument(arg) for arg in node.args if not isinstance(arg, Block)]
        if node.op is not If:
            carried = len(node.args[1 if node.op is Scan else 2])
            args.append(tuple(self._empty(stack) for stack in node.values[carried:]))
        name = self.attach(node.op(*bodies), "", node.op.__name__.lower() + "_block")
        return self.graph.call_module(name, (*args, self.argument(captures)))

    def _empty(self, stack: Value) -> tuple[Any, ...]:
        """The dtype and shape of a loop's stack after no steps."""
        dims = [0 if getattr(dim, "args", [None])[0] is stack else dim for dim in (stack.dims or ())[1:]]
        return self._like(stack.dtype), self.argument((0, *dims))


def to_function(inputs: Sequence[Node], nodes: Sequence[Node], results: Sequence[Node]) -> fx.GraphModule:
    """A graph that runs `nodes` and returns a tuple. It holds the constants that are not among `inputs`."""
    writer = _Writer()
    for node in inputs:
        writer.written[node] = writer.placeholder(getattr(node, "name", "") or "x")
    writer.argument(nodes)
    writer.graph.output(writer.argument(results))
    return runtime.StoredGraph.create(writer.root, writer.graph)


def _shortened(node: Node) -> tuple[Any, dict[str, Any]]:
    """The call's arguments as a person would write them: no defaults, and numbers as numbers."""
    args, kwargs = list(node.args), node.kwargs
    if isinstance(node.op, Foreign) or node.op not in vocabulary.RULES or node.op is operator.getitem:
        return args, kwargs
    parameters = signature_of(node.op).parameters
    defaults = [parameter.default for parameter in parameters.values()]
    while len(args) <= len(defaults) and args[-1] is defaults[len(args) - 1]:
        args.pop()
    kwargs = {k: v for k, v in kwargs.items() if k not in parameters or v != parameters[k].default}
    if (
        node.op in _TAKES_NUMBER
        and isinstance(b := args[1], Constant)
        and b.kind == Kind.LITERAL
        and not b.dims
    ):
        exact = b.dtype in (torch.float32, torch.float64) or (
            b.dtype == torch.int64 and node.op is not torch.pow
        )
        args[1] = b.tensor.item() if exact else b
    return args, kwargs


def _may_be_empty(node: Node) -> bool:
    """Whether the call might get an empty input that torch refuses."""
    if node.op not in small_inputs.STAND_INS:
        return False
    x, axes = node.args[:2]
    return (
        not x.static_numel
        if node.op in vocabulary.FFTS
        else any(isinstance(x.shape[i], Size) or x.shape[i] == 0 for i in axes)
    )


def _is_complex(node: Node) -> bool:
    return isinstance(node, Value) and node.dtype.is_complex


def _needs_copy(tensor: Tensor) -> bool:
    """A slice would keep its whole source alive, and safetensors refuses tensors that share memory."""
    return not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes
