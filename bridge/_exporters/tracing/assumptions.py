"""What a traced program takes for granted, and an exported file would forget."""

import inspect
import operator
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from onnx import GraphProto
from torch import Tensor, fx
from torch._guards import TracingContext
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, sympy
from torch.overrides import TorchFunctionMode

from bridge._builder import Block, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Type
from bridge._builder.operations.tensors import as_value, cast, require
from bridge._errors import BridgeError
from bridge._exporters.onnx.writer import Writer

_LIBRARIES = ("torch", "bridge", "contextlib", "numpy")
_SYMBOLIC_NUMBERS = re.compile(r"torch(\.fx\.experimental\..*)?")  # between a test and its evaluation
_LIBRARY_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[2])
_TRIED_SIZES = range(64, 192)
_TRACED_PYTHON = "torch._dynamo.variables.tensor"  # evaluates the tests in the body of a cond or a scan


class Conditions(TorchFunctionMode):
    """What a trace has assumed about dynamic sizes.

    torch's own guards will not do. They lack a test whose answer torch had assumed earlier, such as that a
    batch is not 1, and most of them only choose strides, which a file does not have.
    """

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[Any, str] = {}  # the user's line for each
        self._axes: dict[Any, tuple[int, int]] = {}  # each symbol's input and axis
        self._guards: Sequence[Any] = []
        self._nested = ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        evaluate = ShapeEnv.evaluate_sym_node

        def watched(sizes: ShapeEnv, node: Any, *args: Any, **kwargs: Any) -> Any:
            asked = node.expr
            self._note_test(asked, answer := evaluate(sizes, node, *args, **kwargs))
            return answer

        with self, patch.object(ShapeEnv, "evaluate_sym_node", watched):
            yield

    def _note_test(self, asked: Any, answer: Any) -> None:
        stack = list(traceback.walk_stack(inspect.currentframe().f_back))[1:]  # type: ignore[union-attr]
        asker = next(frame for frame, _ in stack if not _SYMBOLIC_NUMBERS.fullmatch(_module_of(frame)))
        if asker.f_code is _squeeze.__code__ or _is_users(asker):
            is_test = isinstance(asked, sympy.logic.boolalg.Boolean) and not asked.is_Symbol
            holds = (asked if answer else sympy.Not(asked)) if is_test else sympy.Eq(asked, answer)
            self._found.setdefault(holds, _place(stack))
        elif _module_of(asker) == _TRACED_PYTHON and asked.free_symbols:  # whose sizes are not the module's
            file, line = (traced := TracingContext.extract_stack()[-1]).filename, traced.lineno
            if not any(map(Path(file).is_relative_to, _LIBRARY_FOLDERS)):
                self._nested = f"{Path(file).name}:{line}"

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """An op may fix a number too: that of a split's parts, or a size that it cannot keep dynamic."""
        if torch.compiler.is_dynamo_compiling():  # the body of a cond, with which it traces this too
            return function(*args, **(kwargs or {}))
        if (mode := TracingContext.try_get()) and not self._guards:
            self._guards = mode.fake_mode.shape_env.guards  # type: ignore[union-attr]
        known = len(self._guards)
        results = function(*args, **(kwargs or {}))
        splits = re.search("split|chunk|unbind", getattr(function, "__name__", ""))
        for guard in self._guards[known:]:
            if isinstance(guard.expr, sympy.Eq) and (splits or _fixes_a_size(guard.expr)):
                self._found.setdefault(guard.expr, _place(traceback.walk_stack(inspect.currentframe())))
        return results

    def explain(self, error: BaseException) -> str:
        """Why tracing failed, and at which of the user's lines."""
        where = _place(reversed(list(traceback.walk_tb(error.__traceback__))))
        if isinstance(error, GuardOnDataDependentSymNode):
            return (
                f"{where} takes a decision from a tensor's values, which tracing cannot see; "
                "write it with torch.where or torch.cond"
            )
        for holds, place in self._found.items() if "specialized it" in str(error) else ():
            if isinstance(holds, sympy.Eq) and len(holds.free_symbols) == 1:
                return (
                    f"{place} fixes a dynamic size at the example's. Write x.shape[0] for len(x), torch.cond "
                    "for a branch, and nn.LSTM, nn.GRU or whole-tensor ops for a loop over steps; "
                    "or take that size out of dynamic_shapes"
                )
        # The ONNX exporter's own message is boilerplate, in colour.
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else None
        for frame, _ in traceback.walk_tb(cause.__traceback__ if cause else None):
            if isinstance(node := frame.f_locals.get("node"), fx.Node) and callable(node.target):
                return f"torch's exporter cannot write {node.target}, which {_place_of(node)} needs"
        return f"torch cannot export {where}: {cause or error}"

    def finish(self, program: ExportedProgram) -> None:
        """Call it between tracing and lowering."""
        if self._nested:
            raise BridgeError(f"{self._nested} tests a dynamic size inside a cond or a loop; use torch.cond")
        self._traced_guards = len(self._guards)
        values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
        given = [values.get(name) for name in program.graph_signature.user_inputs if isinstance(name, str)]
        for i, x in enumerate(x for x in given if isinstance(x, Tensor | torch.SymInt)):
            for axis, size in enumerate(x.shape) if isinstance(x, Tensor) else [(-1, x)]:
                if isinstance(size, torch.SymInt):
                    self._axes.setdefault(size.node._expr, (i, axis))
        if place := self._found.pop(sympy.true, None):  # sympy answers for itself that no size is 0
            self._found |= {sympy.Gt(size, 0, evaluate=False): place for size in self._axes}

    def check_lowering(self) -> None:
        """torch never checks the guards that it adds after tracing."""
        for guard in self._guards[self._traced_guards :]:
            if _fixes_a_size(guard.expr) or _needs_a_multiple(guard.expr):
                raise BridgeError(
                    f"torch would write one of its ops only for sizes where {guard.expr}; "
                    "make that size fixed"
                )

    def write(self, w: Writer, graph: GraphProto) -> None:
        """Makes the file fail at the sizes for which the module would have taken another path."""
        for holds, place in self._found.items():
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
    axes = [dim] if isinstance(dim, int) else range(input.ndim) if dim is None else dim
    if not input.ndim or all(isinstance(input.shape[axis], int) and input.shape[axis] == 1 for axis in axes):
        return None
    for axis in sorted((axis % input.ndim for axis in axes), reverse=True):
        input = input.select(axis, 0) if input.shape[axis] == 1 else input
    return input


SPELLINGS: dict[Any, Callable[..., Any]] = {torch.squeeze: _squeeze, Tensor.squeeze: _squeeze}


def _fixes_a_size(guard: Any) -> bool:
    """A size of 0 or 1 only changes strides, and sizes that are equal may as well broadcast."""
    return isinstance(guard, sympy.Eq) and any(side.is_number and side > 1 for side in guard.args)


def _needs_a_multiple(guard: Any) -> bool:
    """sympy cannot prove that a size which was padded to a multiple is one, so sizes are tried."""
    if not any(type(side).__name__.endswith("Mod") for side in guard.args):
        return False
    sizes = list(enumerate(sorted(guard.free_symbols, key=str)))
    return not isinstance(guard, sympy.Eq) or not all(
        guard.subs({size: n * (i + 1) + i for i, size in sizes}) for n in _TRIED_SIZES
    )


def _module_of(frame: FrameType) -> str:
    """Code that was made at run time, as torch's guards are, counts as its caller's."""
    is_generated = "__name__" not in frame.f_globals and frame.f_code.co_name != "forward"
    return _module_of(frame.f_back) if is_generated and frame.f_back else frame.f_globals.get("__name__", "")


def _is_users(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] not in _LIBRARIES


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of these lines that is the user's. Its folder stays out of the file."""
    for frame, line in frames:
        if _is_users(frame):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "the module"


def _place_of(node: fx.Node) -> str:
    for file, line in reversed(re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")):
        if not any(map(Path(file).is_relative_to, _LIBRARY_FOLDERS)):
            return f"{Path(file).name}:{line}"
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
