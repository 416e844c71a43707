"""Reads a converted module back into a program, with the weights and dtypes that it has now."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from bridge._builder import vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Block, Constant, Kind, Type, Value
from bridge._builder.operations import control
from bridge._builder.operations.variables import variable
from bridge._builder.programs.program import Program, State, placeholder
from bridge._builder.programs.ties import Variable
from bridge._builder.recorder.record import call, rerouted
from bridge._errors import Unsupported
from bridge._runtime import control_flow, small_inputs, state
from bridge._runtime.module import ConvertedModule, metadata_of
from bridge._runtime.precision import widen
from bridge._runtime.signature import Signature


def to_program(module: ConvertedModule, trains: bool = False) -> Program:
    """The program shares the module's CPU tensors. If it `trains`, each float weight is a `variable`."""
    signature = module.current_signature()
    ports = tuple(port for port in signature.inputs if not port.optional)
    explicit = len(signature.inputs) - len(ports)
    with scope.program_scope():
        reader = _Reader(trains)
        inputs = [placeholder(port) for port in ports]
        results = reader.run(module, [*inputs, *[None] * explicit])
        results = [results] if isinstance(results, Value) else list(results)
        if len(results) != len(signature.outputs):
            raise Unsupported("the graph's outputs have been changed since it was converted")
        results += [reader.stored[holder] for holder in reader.state if not explicit]
        body = Block([*inputs, *(value for _, value in reader.state.values())], results)
    outputs = signature.outputs[: len(signature.outputs) - explicit]
    slots = tuple(slot for slot, _ in reader.state.values())
    return Program(
        Signature(ports, outputs), body, slots, keeps_state=not explicit, metadata=metadata_of(module)
    )


class _Reader:
    def __init__(self, trains: bool) -> None:
        self._trains = trains
        self.state: dict[nn.Module, tuple[State, Value]] = {}
        self.stored: dict[nn.Module, Value] = {}
        self._weights: dict[Tensor, Constant] = {}

    def run(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        placeholders = module.graph.find_nodes(op="placeholder")
        if len(placeholders) != len(arguments):
            raise Unsupported("the graph's inputs have been changed since it was converted")
        values = dict(zip(placeholders, arguments, strict=True))
        for node in module.graph.nodes:
            args: Any
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op != "placeholder":
                with scope.labelled(node.meta.get("source") or node.name):
                    values[node] = self._node(module, node, args, dict(kwargs))

    def _node(self, module: nn.Module, node: fx.Node, args: Any, kwargs: dict[str, Any]) -> Any:
        target: Any = small_inputs.ORIGINALS.get(node.target, node.target)
        if node.op == "get_attr":
            return self._attribute(module, target)
        if node.op == "call_module":
            return self._submodule(module.get_submodule(target), *args)
        if node.op == "call_method" and isinstance(args[0], state.State):
            self.stored[args[0]] = args[1]
            return None
        if target in ("contiguous", widen) or (target == "type_as" and args[0].dtype == args[1].dtype):
            return args[0]
        if target in vocabulary.REROUTING and any(getattr(x, "kind", 0) >= Kind.FROZEN for x in args):
            return rerouted(target, *args)
        if target is getattr and args[1] == "device":
            return torch.device("cpu")
        if target is operator.getitem and not isinstance(args[0], Value):
            return args[0][args[1]]
        if target in vocabulary.FACTORIES or target in vocabulary.TRAINING:
            kwargs = {key: value for key, value in kwargs.items() if key not in ("device", "training")}
        if (target in vocabulary.BINARY or target is torch.where) and len(args) >= 2:
            return _promoted(target, args, kwargs)
        return call(getattr(Tensor, target) if node.op == "call_method" else target, *args, **kwargs)

    def _attribute(self, module: nn.Module, name: str) -> Any:
        found = operator.attrgetter(name)(module)
        if not isinstance(found, Tensor):
            return found
        if name in module._non_persistent_buffers_set:
            return literal(found.detach().cpu())
        if found not in self._weights:
            trainable = Kind.WEIGHT if found.requires_grad else Kind.FROZEN
            kind = trainable if isinstance(found, nn.Parameter) else Kind.STORED
            self._weights[found] = Variable(found.detach().cpu(), name, kind)
        if self._trains and found.is_floating_point():
            return call(variable, self._weights[found], self._weights[found].name, found.requires_grad)
        return self._weights[found]

    def _submodule(self, module: nn.Module, *args: Any) -> Any:
        def body(graph: fx.GraphModule) -> control.Body:
            return lambda *params: self.run(graph, [*params, *args[-1]])

        if isinstance(module, control_flow.If):
            return control.branch(args[0], body(module.then), body(module.otherwise))
        if isinstance(module, control_flow.Scan):
            return control.scan(body(module.body), args[0], args[1])
        if isinstance(module, control_flow.While):
            return control.loop(body(module.body), args[0], args[1])
        if isinstance(module, state.State):
            slot = State(module.name, Constant(module.initial.cpu()), tuple(args[0]))
            self.state[module] = slot, Value(Type(slot.initial.dtype, slot.shape))
            return self.state[module][1]
        raise Unsupported(f"the graph has been given a {type(module).__name__} since it was converted")


def _promoted(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What torch makes of operands that `.half()` or `.double()` has left in different precisions."""
    *front, a, b = args
    if not (isinstance(a, Value) and a.dtype.is_floating_point):
        return call(op, *args, **kwargs)
    if isinstance(b, Value) and b.dtype != a.dtype and b.dtype.is_floating_point:
        dtype = torch.result_type(*(torch.empty(() if x.dims == () else 1, dtype=x.dtype) for x in (a, b)))
        a, b = (x if x.dtype == dtype else call(Tensor.to, x, dtype) for x in (a, b))
    elif isinstance(b, float) and a.dtype.itemsize == 2 and _is_beyond(b, a.dtype):
        y = call(op, *front, call(Tensor.to, a, torch.float32), b, **kwargs)  # torch keeps a number wide
        return y if y.dtype == torch.bool else call(Tensor.to, y, a.dtype)
    return call(op, *front, a, b, **kwargs)


def _is_beyond(number: float, dtype: torch.dtype) -> bool:
    limits = torch.finfo(dtype)
    return 0 < abs(number) < math.inf and not limits.smallest_normal <= abs(number) <= limits.max
