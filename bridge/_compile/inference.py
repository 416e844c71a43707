"""Runs a Dynamo graph through the compiler of `bridge.compile`, on the weights as they are at each call."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, fx, nn
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch.utils import _pytree as pytree

from bridge._compile.aten import aten, decompositions
from bridge._compile.programs import program_of
from bridge._errors import BridgeError
from bridge._native.function import NativeFunction
from bridge._native.plan import planned
from bridge._processor import target
from bridge._runtime.fixed_point import fixed_point

_NARROW = (torch.float16, torch.bfloat16)  # the compiler would leave each call to torch
_WRITE = aten.copy_.default  # the only one left in a functional graph
_MOST_FUNCTIONS = 32


def why_not_native(graph: fx.GraphModule) -> str | None:
    """Of a graph as Dynamo gives it, in which each node has an example."""
    for node in graph.graph.nodes:
        for x in pytree.tree_leaves(node.meta.get("example_value")):
            if isinstance(x, Tensor) and (reason := _why_not(x, node.op == "placeholder")):
                return reason
    return None


def natively(graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Raises `BridgeError` for what the compiler cannot follow."""
    traced: list[Any] = []

    def keep(module: fx.GraphModule, _: Any) -> Any:
        traced.extend([module, torch._guards.TracingContext.get().fw_metadata])
        return make_boxed_func(lambda *args: function(*args))

    options: Any = {"fw_compiler": keep, "keep_inference_input_mutations": True}
    wrapped = aot_module_simplified(graph, example_inputs, decompositions=decompositions(), **options)
    module, facts = traced
    changed = {i for i, x in enumerate(facts.input_info) if x.mutates_data or x.mutates_metadata}
    is_whole = _ports(module) == _ports(graph) and facts.grad_enabled_mutation is None
    weights = set(facts.static_input_indices) - changed if is_whole and _has_integer_ops(module) else ()
    function = _caller(module, {i: example_inputs[i] for i in weights})
    # AOTAutograd's wrappers take longer than a small model, and most graphs give them nothing to do.
    detaches = torch.is_grad_enabled() and any(x.requires_grad for x in facts.input_info)
    return function if is_whole and not (changed or detaches) else wrapped


def _has_integer_ops(module: fx.GraphModule) -> bool:
    """Their multipliers and tables are worked out from the weights, which must therefore be compiled in."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return any(x.target is fixed_point or x.kwargs.get("integers") for graph in graphs for x in graph.nodes)


def _why_not(x: Tensor, is_input: bool) -> str | None:
    if x.grad_fn is not None and (not is_input or torch.is_grad_enabled()):
        return "it needs gradients"
    if not x.is_cpu or x.dtype in _NARROW:
        return f"it has {x.dtype} on {x.device}"
    is_plain = isinstance(x, torch._subclasses.FakeTensor) and x.layout == torch.strided and not x.is_nested
    return (
        None
        if is_plain and not (is_input and (x.is_neg() or x.is_conj()))
        else "a tensor is not plain memory"
    )


def _ports(module: fx.GraphModule) -> tuple[int, int]:
    results: Any = module.graph.output_node().args[0]
    return len(module.graph.find_nodes(op="placeholder")), len(results)


def _caller(module: fx.GraphModule, constants: dict[int, Tensor]) -> Callable[..., Any]:
    """Writes the Python round the native function, whose results are new and contiguous.

    It gives their axes the order in memory that torch would, takes the views that share memory with an input
    or another result, and writes to inputs.
    """
    old, graph = module.graph, fx.Graph()
    params, ends = old.find_nodes(op="placeholder"), old.find_nodes(op="call_function", target=_WRITE)
    copies = {node: graph.node_copy(node) for node in params}
    sharers = Counter(map(_base, (*params, *old.output_node().all_input_nodes)))
    native = _Native(module, constants)
    results = graph.call_function(native.run, tuple(copies.values()))

    def copied(node: fx.Node) -> fx.Node:
        if node in copies:
            return copies[node]
        if (
            node.target is _WRITE
            or not _is_tensor(node)
            or (node != _base(node) and sharers[_base(node)] > 1)
        ):
            copies[node] = graph.node_copy(node, copied)
            return copies[node]
        y = graph.call_function(operator.getitem, (results, len(native.outputs)))
        order = native.outputs[node] = _order_in_memory(node.meta["val"])
        back = [order.index(axis) for axis in range(len(order))]
        copies[node] = y if back == sorted(back) else graph.call_function(torch.permute, (y, back))
        return copies[node]

    for node in (*ends, old.output_node()):
        copied(node)
    native.compile_for([tuple(map(_hint, params[i].meta["val"].shape)) for i in native.places])
    return fx.GraphModule(nn.Module(), graph).forward


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _base(node: Any) -> fx.Node:
    """The node whose memory it shares."""
    source = node.args[0] if node.target is operator.getitem else node
    return _base(source.args[0]) if getattr(source.target, "is_view", False) else node


def _hint(size: Any) -> int:
    """Its value in the call that is being compiled, without a guard."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def _order_in_memory(x: Tensor) -> list[int]:
    """Outermost first. An axis of one element, or of one repeated, stays in its place."""
    strides = {
        axis: step for axis in range(x.ndim) if _hint(x.shape[axis]) > 1 and (step := _hint(x.stride(axis)))
    }
    moving = iter(sorted(strides, key=strides.__getitem__, reverse=True))
    return [next(moving) if axis in strides else axis for axis in range(x.ndim)]


def _bytes(x: Tensor) -> memoryview:
    return x.contiguous().numpy(force=True).data


class _Native:
    """A graph's native functions. There are several only where dynamic sizes fall into several cases."""

    def __init__(self, module: fx.GraphModule, constants: dict[int, Tensor]) -> None:
        self.module, self.params = module, module.graph.find_nodes(op="placeholder")
        read = [i for i, node in enumerate(self.params) if node.users and _is_tensor(node)]
        self.places = [i for i in read if i not in constants]  # of the arguments that the functions take
        self._hold({i: constants[i] for i in read if i in constants})
        self.outputs: dict[fx.Node, list[int]] = {}  # and the order of each one's axes

    def _hold(self, constants: dict[int, Tensor]) -> None:
        self.constants = {self.params[i]: x.detach().clone() for i, x in constants.items()}
        self.functions: list[NativeFunction] = []
        self.contents = {i: bytearray(_bytes(x)) for i, x in constants.items()}

    def compile_for(self, shapes: Sequence[Sequence[int]]) -> NativeFunction:
        inputs, cpu, kept = [self.params[i] for i in self.places], target.host(), self.functions
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
            program = program_of(self.module, inputs, self.constants, self.outputs)
            is_fixed = all(x.static_numel is not None for x in program.inputs)
            function = NativeFunction(planned(program, cpu, () if is_fixed else shapes), cpu)
        kept[:] = [function, *kept[: _MOST_FUNCTIONS - 1]]  # which another thread's `_hold` may have dropped
        return function

    def run(self, *args: Any) -> Sequence[Tensor]:
        if self.contents and any(held != _bytes(args[i]) for i, held in self.contents.items()):
            self._hold({i: args[i] for i in self.contents})
            return self._in_torch(args)  # so weights that change at every call are never compiled again
        tensors = [args[i].contiguous() for i in self.places]
        for function in self.functions:
            if (results := function(tensors)) is not None:
                return [y.contiguous() for y in results] if function.plan.python_results else results
        if not any(function.takes(tensors) for function in self.functions):
            with suppress(BridgeError):
                if self.compile_for([x.shape for x in tensors]).takes(tensors):
                    return self.run(*args)
        return self._in_torch(args)  # an index or an assertion has failed, and torch raises its own error

    def _in_torch(self, args: Sequence[Any]) -> Sequence[Tensor]:
        interpreter = fx.Interpreter(self.module, garbage_collect_values=False)
        interpreter.extra_traceback = False
        with torch.no_grad():
            interpreter.run(*args)
        return [
            cast(Tensor, interpreter.env[node]).permute(order).contiguous()
            for node, order in self.outputs.items()
        ]
