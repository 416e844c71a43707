"""Runs through a subgraph's operators in order, as the interpreter does, and hands each to its op."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from bridge._builder import Constant, Dim, Size, Value
from bridge._builder.graph import limits, scope
from bridge._builder.graph.constants import from_source, literal
from bridge._builder.graph.nodes import Type
from bridge._builder.operations import control
from bridge._builder.operations.quantization import Grid
from bridge._builder.programs.program import State
from bridge._errors import Invalid, Unsupported
from bridge.frontends.request import Problems
from bridge.frontends.tflite import flex, integer, storage
from bridge.frontends.tflite.flatbuffer import File, Graph, Operator, ints
from bridge.frontends.tflite.operands import Operands
from bridge.frontends.tflite.ops import op
from bridge.frontends.tflite.ops.activations import FUSED_ACTIVATIONS
from bridge.frontends.tflite.variables import Handle, may_assign, reachable, state_tensors

# What a damaged file's shapes and options make an op's own arithmetic raise.
_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class Abandoned(Exception):
    """A subgraph could not be converted, and its problems have been noted."""


class Translator:
    def __init__(self, file: File, main: int, problems: Problems, compute: str) -> None:
        self.file, self.main, self.problems, self.compute = file, main, problems, compute
        self.resources: dict[Handle, Value] = {}  # what each holds at this point of the call
        self.state: dict[Handle | int, tuple[State, Value]] = {}  # by resource or variable tensor
        self.running: list[int] = []
        self._constants: dict[tuple[int, int], Constant] = {}

    def check(self, operator: Operator) -> bool:
        """Notes what is wrong with an operator and those inside it, whatever its inputs."""
        graphs = [graph for index in operator.subgraphs.values() for graph in reachable(self.file, index)]
        found = [
            (o, cause) for o in (operator, *(o for g in graphs for o in g.operators)) for cause in _causes(o)
        ]
        for culprit, cause in found:
            self.problems.add(culprit.type.removeprefix("CUSTOM "), cause, culprit.name)
        return not found

    def constant(self, graph: int, index: int) -> Constant | None:
        tensor = self.file.graphs[graph].tensors[index]
        if (graph, index) not in self._constants:
            if getattr(tensor, "externalBuffer", 0):
                raise Unsupported("its weights are in another file")
            data = self.file.buffers[tensor.buffer] if self.file.buffers else None
            empty = 0 in ints(tensor.shape) and not tensor.isVariable
            if data is None or not (data.size or empty or tensor.sparsity):
                return None
            name = self.file.graphs[graph].names[index].partition(";")[0]  # fused ops join their names
            self._constants[graph, index] = from_source(storage.contents(tensor, data), name or "weight")
        return self._constants[graph, index]

    def initialise(self, subgraph: "Subgraph") -> None:
        """Runs a subgraph that gives resources their first values. Those that never change are weights."""
        before = dict(self.resources)
        subgraph()
        for handle, value in self.resources.items():
            if before.get(handle) is not value and may_assign(self.file, self.main, handle):
                if not isinstance(value, Constant):
                    value = _expanded(value)
                self.resources[handle] = self.new_state(handle, handle.shared_name, value.tensor, value.shape)

    def new_state(self, key: Handle | int, name: str, initial: torch.Tensor, shape: Sequence[Dim]) -> Value:
        if len(self.running) > 1 or key in self.state:
            raise Unsupported("state that starts inside control flow is not supported")
        slot = State(name or "state", literal(initial), tuple(shape))
        self.state[key] = slot, Value(Type(initial.dtype, shape))
        return self.state[key][1]


def _expanded(x: Value) -> Constant:
    if x.op is not torch.broadcast_to or not isinstance(x.args[0], Constant) or x.static_numel is None:
        raise Unsupported("a variable's first value must be a constant")
    return Constant(x.args[0].tensor.expand(*map(int, x.shape)))


def _causes(operator: Operator) -> list[str]:
    if flex.is_one(operator):
        return flex.causes(operator)
    if (function := op.get(operator.type)) is None:
        return [
            "custom ops are not supported"
            if operator.type.startswith("CUSTOM")
            else "the op is not supported"
        ]
    options = dict(operator.options)
    activation = (
        "NONE" if "activation" in function.signature.parameters else options.pop("activation", "NONE")
    )
    if activation not in FUSED_ACTIVATIONS:
        return [f"the fused activation {activation} is not supported"]
    return function.check(options)


@dataclass(frozen=True)
class Subgraph:
    """A function from a subgraph's inputs to its outputs."""

    translator: Translator
    index: int

    @property
    def graph(self) -> Graph:
        return self.translator.file.graphs[self.index]

    def __call__(self, *arguments: Any) -> list[Any]:
        if len(arguments) != len(self.graph.inputs):
            raise Invalid(
                f"its subgraph takes {len(self.graph.inputs)} inputs, and is given {len(arguments)}"
            )
        frame = Frame(self.translator, self.index, dict(zip(self.graph.inputs, arguments, strict=True)))
        return frame.run(self.graph.operators, self.graph.outputs)


@dataclass(frozen=True)
class Variable:
    """An input that its op overwrites."""

    frame: "Frame"
    index: int
    grid: Grid | None  # on which the op reads and writes it

    @property
    def value(self) -> Value:
        x = self.frame.values[self.index]
        return x if self.grid is None else self.grid.dequantize(x)

    def read(self, batch: Dim, size: Dim) -> Value:
        """Until something writes it, it is state that starts at zero."""
        frame, tensor = self.frame, self.frame.graph.tensors[self.index]
        if self.index not in frame.values:
            dtype, grid = storage.dtype_of(tensor), storage.grid_of(tensor)
            initial = torch.tensor(grid.zero if grid and dtype == torch.int8 else 0, dtype=dtype)
            if isinstance(batch, Size) and not from_inputs(batch):
                batch = ints(tensor.shape)[0]
            name = frame.graph.names[self.index]
            frame.values[self.index] = frame.translator.new_state(self.index, name, initial, [batch, size])
        return self.value

    def write(self, x: Value) -> None:
        self.frame.values[self.index] = x if self.grid is None else self.grid.quantize(x)


def from_inputs(size: Size) -> bool:
    if size.op is torch.Tensor.size:
        return size.args[0].op is None
    return all(isinstance(part, int) or (isinstance(part, Size) and from_inputs(part)) for part in size.args)


class Frame:
    """One run of a subgraph. A tensor that could not be converted is None."""

    def __init__(self, translator: Translator, index: int, values: dict[int, Any]) -> None:
        self.translator, self.index, self.values = translator, index, values
        self.graph = translator.file.graphs[index]
        self._given, self._forks = set(values), 0

    def run(self, operators: Sequence[Operator], outputs: Sequence[int]) -> list[Any]:
        translator = self.translator
        if self.index in translator.running:
            raise Unsupported("a subgraph that calls itself is not supported")
        limits.check_depth(len(translator.running))
        translator.running.append(self.index)
        try:
            return self._operators(operators, outputs)
        finally:
            translator.running.pop()

    def _operators(self, operators: Sequence[Operator], outputs: Sequence[int]) -> list[Any]:
        done = []
        for i, operator in enumerate(operators):
            if (size := self._undecided_size(operator)) is not None:
                return list(control.for_both(size, partial(self._in_branch, operators[i:], outputs)))
            done.append(self._guarded(operator))
        if not all(done):
            raise Abandoned
        return [self._value(index) for index in outputs]

    def _undecided_size(self, operator: Operator) -> Dim | None:
        """The size that a SQUEEZE without axes may or may not drop. State cannot go into a branch."""
        if (
            operator.type != "SQUEEZE"
            or operator.options.get("squeeze_dims")
            or self._forks >= control.MOST_FORKS
        ):
            return None
        translator, x = self.translator, self.values.get(operator.inputs[0])
        has_state = translator.resources or any(tensor.isVariable for tensor in self.graph.tensors)
        forks = isinstance(x, Value) and len(translator.running) == 1 and not has_state
        return control.undecided(x) if forks else None

    def _in_branch(self, operators: Sequence[Operator], outputs: Sequence[int]) -> list[Any]:
        branch = copy.copy(self)
        branch.values, branch._forks = dict(self.values), self._forks + 1
        return branch._operators(operators, outputs)

    def _guarded(self, operator: Operator) -> bool:
        results: Sequence[Any] | None = None
        blocked = any(self.values.get(index, True) is None for index in operator.inputs)
        try:
            if self.translator.check(operator) and not blocked:
                with scope.labelled(operator.name):
                    results = self._operator(operator)
        except Unsupported as error:
            self._note(operator, error)
        except _MALFORMED as error:
            self._note(operator, Invalid(f"its operands do not fit it ({error})"))
        except Abandoned:
            pass
        if results == []:
            return True
        for index, result in zip(operator.outputs, results or [None] * len(operator.outputs), strict=True):
            if index not in self._given or self.graph.tensors[index].isVariable:
                self.values[index] = result
        return results is not None

    def _note(self, operator: Operator, error: Unsupported) -> None:
        if isinstance(error, Invalid) and self._forks:  # it rules this rank out
            raise Invalid(f"{operator.type} at {operator.name!r}: {error}") from error
        self.translator.problems.add(operator.type.removeprefix("CUSTOM "), str(error), operator.name)

    def _value(self, index: int) -> Any:
        if index in self.values:
            return self.values[index]
        if (constant := self.translator.constant(self.index, index)) is None:
            raise Invalid(f"nothing makes the tensor {self.graph.names[index]!r}, and it is not an input")
        return constant

    def _first_value(self, index: int, stored: Constant) -> list[Value]:
        """LiteRT dequantises a constant only once, so a variable made that way is state from then on."""
        if stored.dtype != torch.float16:
            raise Unsupported("a variable's first value must be float16")
        if not stored.tensor.any():
            return []  # as if nothing had written it
        return [
            self.translator.new_state(index, self.graph.names[index], stored.tensor.float(), stored.shape)
        ]

    def _operator(self, operator: Operator) -> list[Any]:
        if flex.is_one(operator):
            return flex.results(operator, list(map(self._value, operator.inputs)), self.graph)
        function: Any = op.get(operator.type)
        tensors = [None if i < 0 else self.graph.tensors[i] for i in operator.inputs]
        outputs = [self.graph.tensors[i] for i in operator.outputs]
        parameters, options = function.signature.parameters, dict(operator.options)
        unwritten = set(state_tensors(self.graph, operator)) - self.values.keys() - set(operator.outputs)
        if unwritten and "_variable" not in parameters:
            raise Unsupported("it reads a variable tensor before the op that owns it has run")
        values = [None if i < 0 or i in unwritten else self._value(i) for i in operator.inputs]
        if operator.type == "DEQUANTIZE" and outputs[0].isVariable and isinstance(values[0], Constant):
            return self._first_value(operator.outputs[0], values[0])
        operands = Operands(operator.type, values, tensors, outputs)

        def variable(position: int) -> Variable:
            """A negative position counts back through the outputs."""
            index = (operator.outputs if position < 0 else operator.inputs)[position]
            if index < 0 or self.translator.constant(self.index, index) is not None:
                raise Invalid(f"its state, input {position}, is missing or constant")
            return Variable(self, index, storage.grid_of(self.graph.tensors[index]))

        activation = "NONE" if "activation" in parameters else options.pop("activation", "NONE")
        is_joining = operator.type == "CONCATENATION" and operands.output
        results = function(
            integer.rescaled_for_joining(operands) if is_joining else operands.values,
            options | {name: Subgraph(self.translator, index) for name, index in operator.subgraphs.items()},
            translator=self.translator,
            variable=variable,
            operands=operands,
            rounds=operands.hybrid and self.translator.compute == "int8",
            outputs=outputs,
            intermediates=[self.graph.tensors[i] for i in operator.intermediates],
            name=operator.name.partition(";")[0],
        )
        if len(results) != len(outputs):
            raise Invalid(f"it makes {len(results)} outputs, and the file declares {len(outputs)}")
        if (
            outputs
            and (y := integer.exact(operator.type, operands, options, activation, results[0])) is not None
        ):
            results, activation = [y], "NONE"
        return list(map(operands.stored, map(FUSED_ACTIVATIONS[activation], results), outputs))
