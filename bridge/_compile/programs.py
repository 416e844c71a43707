"""Reads a functional graph of ATen ops as a program, in which the weights are inputs like any other."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions

from bridge._builder import Block, Dim, T, Value, call
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type, map_nodes
from bridge._builder.graph.sizes import agree
from bridge._builder.operations import control
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.program import Program, placeholder
from bridge._builder.recorder.foreign import typed_by_caller
from bridge._compile.aten import aten, rule_for
from bridge._errors import Unsupported
from bridge._runtime.signature import Port, Signature

_ARITHMETIC: dict[Any, Any] = {sympy.Add: operator.add, sympy.Mul: operator.mul}
_ARITHMETIC |= {functions.Max: torch.sym_max, functions.Min: torch.sym_min}
_ARITHMETIC |= dict.fromkeys((functions.FloorDiv, functions.CleanDiv), operator.floordiv)
_ARITHMETIC |= dict.fromkeys((functions.Mod, functions.PythonMod), operator.mod)
_higher_order: Any = torch.ops.higher_order


def program_of(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    constants: dict[fx.Node, Tensor],
    outputs: dict[fx.Node, Any],
) -> Program:
    """Each output is permuted into the order that it maps to."""
    examples = [node.meta["val"] for node in inputs]
    ports = tuple(
        Port(node.name, x.dtype, tuple(map(_named, x.shape)))
        for node, x in zip(inputs, examples, strict=True)
    )
    with scope.program_scope():
        reader, params = _Reader(), [placeholder(port) for port in ports]
        for example, x in zip(examples, params, strict=True):
            reader.sizes = dict(zip(map(_expression, example.shape), x.shape, strict=True)) | reader.sizes
        given = {node: literal(x) for node, x in constants.items()} | dict(zip(inputs, params, strict=True))
        values = reader.read(module, given)
        results = [T.permute(values[node], order) for node, order in outputs.items()]
        return Program(Signature(ports, tuple(node.name for node in outputs)), Block(params, results))


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def _named(size: Any) -> int | str:
    return int(found) if (found := _expression(size)).is_Integer else str(found)


class _Reader:
    def __init__(self) -> None:
        self.sizes: dict[Any, Dim] = {}  # those of the inputs, by Dynamo's expression

    def read(self, module: fx.GraphModule, values: dict[fx.Node, Any]) -> dict[fx.Node, Any]:
        """Adds to the inputs' `values`. Writes to inputs are left to the caller."""

        def argument(node: fx.Node) -> Any:
            if isinstance(example := node.meta.get("val"), torch.SymInt):
                return self._size(_expression(example))
            if node not in values:
                raise Unsupported(f"it computes with a {type(example).__name__}")
            return values[node]

        for node in module.graph.nodes:
            example = node.meta.get("val")
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                values[node] = literal(found.detach()) if isinstance(found, Tensor) else found
            elif node.op == "call_function" and not isinstance(example, torch.types.py_sym_types):
                if node.target is not aten.copy_.default or node.args[0].op != "placeholder":
                    with scope.labelled(node.name):
                        args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
                        values[node] = self._call(node, *map_nodes((args, kwargs), lambda x: x))
            elif getattr(example, "node", None) and node.meta.get("unbacked_bindings"):
                raise Unsupported("it reads a number from a tensor")
        return values

    def _size(self, size: Any) -> Dim:
        if size.is_Integer:
            return int(size)
        if size in self.sizes:
            return self.sizes[size]
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return reduce(operator.mul, [self._size(size.base)] * int(size.exp))
        if size.func not in _ARITHMETIC:
            raise Unsupported(f"the size {size} does not follow from those of the inputs")
        return reduce(_ARITHMETIC[size.func], map(self._size, size.args))

    def _type(self, example: Any) -> Any:
        if isinstance(example, Tensor):
            return Type(example.dtype, tuple(self._size(_expression(size)) for size in example.shape))
        if isinstance(example, tuple | list) and all(isinstance(x, Tensor) for x in example):
            return list(map(self._type, example))
        if example is not None:
            raise Unsupported(f"a call gives a {type(example).__name__}")

    def _call(self, node: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        op = node.target
        if op is operator.getitem:
            return args[0][args[1]] if node.users else None
        wanted = self._type(node.meta.get("val"))
        if not isinstance(op, torch._ops.OpOverload):
            return _fitted(self._control(op, *args), wanted, range(len(wanted)))
        operands = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in operands)
        if (rule := rule_for(op)) and (op.is_view or not is_complex):
            read = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
            with suppress(Unsupported, TypeError, ValueError, LookupError, ArithmeticError, RuntimeError):
                if (result := rule(wanted, *args, **kwargs)) is not None:
                    return _fitted(result, wanted, read)
        if op is aten.as_strided.default and len(args) == 3 and _fills_its_memory(operands[1]):
            return call(typed_by_caller(_strided), wanted, *args)  # the frames of torch.stft
        if op._schema.is_mutable or "as_strided" in op.__name__:
            raise Unsupported(f"{op} depends on where its input is in memory")
        return call(typed_by_caller(op), wanted, *args, **kwargs)

    def _control(self, op: Any, *args: Any) -> Sequence[Value]:
        def body(module: fx.GraphModule, captures: Sequence[Any]) -> control.Body:
            def run(*params: Value) -> Sequence[Value]:
                inputs = module.graph.find_nodes(op="placeholder")
                values = self.read(module, dict(zip(inputs, (*params, *captures), strict=True)))
                results = pytree.tree_leaves(module.graph.output_node().args)
                if not values.keys() >= set(results):
                    raise Unsupported("a body gives something other than tensors")
                return [values[result] for result in results]

            return run

        if op is _higher_order.cond and isinstance(args[0], Value):
            test, then, otherwise, captures = args
            return control.branch(cast(test, torch.bool), body(then, captures), body(otherwise, captures))
        if op is _higher_order.scan:
            return control.scan(body(args[0], args[3]), args[1], args[2])
        if op is _higher_order.while_loop and all(isinstance(x, Value) for x in args[2]):
            test, step = (body(part, args[3]) for part in args[:2])
            return control.loop(lambda *old: (*test(*(new := step(*old))), *new), test(*args[2])[0], args[2])
        raise Unsupported(f"{op} has no rule")


def _fills_its_memory(x: Tensor) -> bool:
    return x.is_contiguous() and statically_known_true(x.untyped_storage().nbytes() == x.numel() * x.itemsize)


def _strided(x: Tensor, *layout: Any) -> Tensor:
    return x.contiguous().as_strided(*layout)


def _fitted(result: Any, wanted: Any, read: Sequence[int]) -> Any:
    """`result` with the sizes that Dynamo knows. Of several tensors, only those that are `read` count."""
    if isinstance(wanted, list):
        return {i: _fitted(result[i], wanted[i], ()) for i in read}
    if wanted is None:
        return result
    if result is None or result.dtype != wanted.dtype or result.ndim != len(wanted.dims):
        raise Unsupported("a rule does not give torch's type")
    for sizes in zip(result.shape, wanted.dims, strict=True):
        agree(*sizes)
    return T.reshape(result, wanted.dims)
