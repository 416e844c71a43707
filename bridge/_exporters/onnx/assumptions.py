"""What a traced program takes for granted, and an exported file would forget."""

import inspect
import operator
import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from onnx import GraphProto
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, sympy

from bridge._builder import Block, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Type
from bridge._builder.operations.tensors import as_value, cast, require
from bridge._errors import BridgeError
from bridge._exporters.onnx.writer import Writer

_LIBRARIES = ("torch", "bridge", "contextlib")
_SYMBOLIC_NUMBERS = re.compile(r"torch(\.fx\.experimental\..*)?")  # between a test and its evaluation
_TRACED_PYTHON = "torch._dynamo.variables.tensor"  # evaluates the tests in the body of a cond or a scan


class Conditions:
    """What a trace of `module`, which is a copy, has assumed about dynamic sizes.

    torch's own guards will not do. They lack a test whose answer torch had assumed earlier, such as that a
    batch is not 1, and most of them only choose strides, which a file does not have.
    """

    def __init__(self, module: nn.Module) -> None:
        self._found: dict[Any, str] = {}
        self._axes: dict[Any, tuple[int, int]] = {}  # each symbol's input and axis
        self._guards: Sequence[Any] = []
        module.register_forward_pre_hook(self._watch, prepend=True)

    def _watch(self, module: nn.Module, inputs: Any) -> None:
        sizes: Any = detect_fake_mode().shape_env  # type: ignore[union-attr]
        self._guards = sizes.guards
        sizes.evaluate_sym_node = partial(self._evaluate, sizes.evaluate_sym_node)

    def _evaluate(self, evaluate: Callable[..., Any], node: Any, *args: Any, **kwargs: Any) -> Any:
        asked, known = node.expr, len(self._guards)
        answer = evaluate(node, *args, **kwargs)
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())][1:]
        asker = next(name for name in map(_module_of, frames) if not _SYMBOLIC_NUMBERS.fullmatch(name))
        if asker in (_TRACED_PYTHON, __name__) or asker.partition(".")[0] not in _LIBRARIES:
            is_test = isinstance(node.hint, bool)
            found = [(asked if answer else sympy.Not(asked)) if is_test else sympy.Eq(asked, answer)]
        else:
            found = [guard.expr for guard in self._guards[known:] if _counts(guard.expr)]
        for holds in found:
            self._found.setdefault(holds, _place((frame, frame.f_lineno) for frame in frames))
        return answer

    def explain(self, error: BaseException) -> str | None:
        """Why tracing failed, if the cause is one of the module's own tests."""
        if isinstance(error, GuardOnDataDependentSymNode):
            return (
                f"{_place(reversed(list(traceback.walk_tb(error.__traceback__))))} takes a decision from "
                "a tensor's values, which tracing cannot see; write it with torch.where or torch.cond"
            )
        for holds, place in self._found.items() if "specialized it" in str(error) else ():
            if isinstance(holds, sympy.Eq) and len(holds.free_symbols) == 1:
                return (
                    f"{place} fixes a dynamic size at the example's. Write x.shape[0] for len(x), torch.cond "
                    "for a branch, and nn.LSTM, nn.GRU or whole-tensor ops for a loop over steps; "
                    "or take that size out of dynamic_shapes"
                )
        return None

    def finish(self, program: ExportedProgram) -> None:
        """Call it between tracing and lowering."""
        self._conditions, self._traced_guards = dict(self._found), len(self._guards)
        values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        given = [values.get(name) for name in program.graph_signature.user_inputs if isinstance(name, str)]
        for i, x in enumerate(x for x in given if isinstance(x, Tensor | torch.SymInt)):
            for axis, size in enumerate(x.shape) if isinstance(x, Tensor) else [(-1, x)]:
                if isinstance(size, torch.SymInt):
                    self._axes.setdefault(size.node._expr, (i, axis))
        if place := self._conditions.pop(sympy.true, None):  # sympy answers for itself that no size is 0
            self._conditions |= {sympy.Gt(size, 0, evaluate=False): place for size in self._axes}

    def check_lowering(self) -> None:
        """torch never checks the guards that it adds after tracing."""
        for guard in self._guards[self._traced_guards :]:
            if re.search(r"Eq\(|Mod\(", str(guard.expr)):
                raise BridgeError(
                    f"torch would write one of its ops only for sizes where {guard.expr}; "
                    "make that size fixed"
                )

    def write(self, w: Writer, graph: GraphProto) -> None:
        """Makes the file fail at the sizes for which the module would have taken another path."""
        for holds, place in self._conditions.items():
            # For a size that comes from values, torch has only the module's own word.
            if not holds.free_symbols or not holds.free_symbols <= self._axes.keys():
                continue
            with scope.nested_scope(), scope.labelled(f"sizes for which {place} was exported"):
                params, sizes, text = {}, {}, str(holds)
                for symbol in sorted(holds.free_symbols, key=str):
                    info, axis = graph.input[self._axes[symbol][0]], self._axes[symbol][1]
                    dims = [dim.dim_value or None for dim in info.type.tensor_type.shape.dim]
                    params[x := Value(Type(torch.int64, dims))] = info.name
                    sizes[symbol] = T.reshape(x, []) if axis < 0 else as_value(x.shape[axis], torch.int64)
                    spelled = info.name if axis < 0 else f"{info.name}.shape[{axis}]"
                    text = spelled.join(re.split(rf"\b{symbol}\b", text))
                require(_computed(holds, sizes, place), f"{place} was exported only for {text}")
                block = Block(list(params), [])
            w.block(block, list(params.values()))


def _squeeze(input: Tensor, dim: Any = None) -> Tensor | None:
    """A test of a size too. torch would write it for a size of 1, and type it for any other."""
    axes = [dim] if isinstance(dim, int) else dim or ()
    if not input.ndim or all(isinstance(input.shape[axis], int) for axis in axes):
        return None
    for axis in sorted((axis % input.ndim for axis in axes), reverse=True):
        input = input.select(axis, 0) if input.shape[axis] == 1 else input
    return input


SPELLINGS: dict[Any, Callable[..., Any]] = {torch.squeeze: _squeeze, Tensor.squeeze: _squeeze}


def _counts(guard: Any) -> bool:
    """Whether an op has fixed a number, such as that of a split's parts. Equal sizes may also broadcast."""
    return isinstance(guard, sympy.Eq) and any(side.is_number for side in guard.args)


def _module_of(frame: FrameType) -> str:
    """Code that was made at run time, as torch's guards are, counts as its caller's."""
    is_generated = "__name__" not in frame.f_globals and frame.f_code.co_name != "forward"
    return _module_of(frame.f_back) if is_generated and frame.f_back else frame.f_globals.get("__name__", "")


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these lines that is the user's. Its folder stays out of the file."""
    for frame, line in frames:
        if _module_of(frame).partition(".")[0] not in _LIBRARIES:
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "the module"


def _real(x: Value) -> Value:
    return cast(x, torch.float64)


_BINARY: dict[str, Callable[[Value, Value], Value]] = (
    {"Add": T.add, "Mul": T.mul, "Max": T.maximum, "Min": T.minimum, "And": T.logical_and, "Or": T.logical_or}
    | {"Equality": T.eq, "LessThan": T.le, "StrictLessThan": T.lt}
    | {"Unequality": T.ne, "GreaterThan": T.ge, "StrictGreaterThan": T.gt}
    | dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), T.pow)
    | dict.fromkeys(("Mod", "PythonMod"), operator.mod)
    | dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv)
    | dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda a, b: _real(a) / _real(b))
)
_UNARY: dict[str, Callable[[Value], Value]] = {
    "Not": T.logical_not,
    "Abs": T.abs,
    "ToFloat": _real,
    "TruncToInt": lambda x: cast(x, torch.int64),
    "FloorToInt": lambda x: cast(T.floor(_real(x)), torch.int64),
    "CeilToInt": lambda x: cast(T.ceil(_real(x)), torch.int64),
    "RoundToInt": lambda x: cast(T.round(_real(x)), torch.int64),
}
_QUOTIENTS: dict[str, Callable[[Value, Value], Value]] = {
    "TruncToInt": partial(T.div, rounding_mode="trunc"),
    "FloorToInt": operator.floordiv,
    "CeilToInt": lambda a, b: -(-a // b),
}


def _computed(expression: Any, sizes: Mapping[Any, Value], place: str) -> Value:
    if expression in sizes:
        return sizes[expression]
    if expression.is_Integer:
        return as_value(int(expression), torch.int64)
    if expression.is_Number:
        return as_value(float(expression), torch.float64)
    kind = type(expression).__name__
    if kind in _QUOTIENTS and type(expression.args[0]).__name__ == "IntTrueDiv":  # TFLite has no float64
        return _QUOTIENTS[kind](*(_computed(x, sizes, place) for x in expression.args[0].args))
    operands = [_computed(x, sizes, place) for x in expression.args]
    if kind in _UNARY:
        return _UNARY[kind](*operands)
    if kind not in _BINARY:
        raise BridgeError(f"{place} tests a dynamic size through {kind}, which the file cannot check")
    is_real = any(x.dtype.is_floating_point for x in operands)
    return reduce(_BINARY[kind], map(_real, operands) if is_real else operands)
