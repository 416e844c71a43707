"""Opens a source and a converted model in their runtimes, with their inputs and outputs lined up."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from bridge._builder.lowering.fixed_point import with_float_kernels
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.lift import to_program
from bridge._builder.programs.program import Program
from bridge._conversion import convert
from bridge._errors import BridgeError, import_with_extras
from bridge._runtime.module import ConvertedModule
from bridge._verify.adapters import Carrying, in_order, order_of, state_count
from bridge._verify.runner import CannotCheck, Names, Refused, Runner, refusals
from bridge._verify.texts import source_ports
from bridge._verify.torch_runner import Torch
from bridge.frontends import formats
from bridge.frontends.request import Request


class Pair(NamedTuple):
    source: Runner
    converted: Runner
    program: Program  # the source's, which tells what inputs it takes
    is_part: bool  # whether the converted model's names chose a part of the source
    file: Any  # the converted model as it was given
    is_exact: bool = False  # whether both must give the integers of LiteRT's reference kernels

    def in_torch(self) -> Torch:
        """The converted model as an eager module that takes the source's inputs."""
        if isinstance(runner := self.converted, Torch):
            if runner.eager is not runner.module and runner.module._forward_pre_hooks:
                raise Refused("its eager copy does not have the compiled module's hooks")
            return runner if runner.eager is runner.module else Torch(runner.eager)
        if self.converted.names is None:
            raise Refused("it needs an adapter")
        with refusals():
            runner = Torch(to_module(formats.read(self.file, Request())))
        runner.tokenizer = self.converted.tokenizer
        return runner


@contextmanager
def paired(source: Any, converted: Any, request: Request) -> Iterator[Pair]:
    with ExitStack() as stack:
        candidate = stack.enter_context(open_converted(converted, request.signature))
        is_exact = candidate.is_exact or (isinstance(candidate, Torch) and not candidate.narrowed)
        if isinstance(source, ConvertedModule):  # to check an export
            module = stack.enter_context(Torch(source))
            if count := state_count(candidate, len((program := to_program(source)).inputs)):
                candidate = Carrying(candidate, count, module.initial_state)
            candidate.tokenizer = candidate.tokenizer or module.tokenizer
            yield Pair(module, candidate, with_float_kernels(program), False, converted)
            return
        given = formats.normalised(source)
        with formats.blamed(given):
            runtime = _runtime(format := formats.format_of(given))
            source = runtime.opened(given, request) if format == "tf" else given
        with formats.blamed(None if source is given else given):
            request = request if source is given else replace(request, weights=None)  # it holds them now
            program, matched = _read(source, request, candidate)
        if program.state and (count := state_count(candidate, len(program.inputs))):
            explicit = to_module(convert(source, matched, fuse=True, state="explicit"))
            candidate = Carrying(candidate, count, Torch(explicit).initial_state)
        compute = "int8" if candidate.rounds else matched.compute
        reference = stack.enter_context(open_source(source, replace(matched, compute=compute), program))
        reference.runtime = (format == "tf" and runtime.stand_in(given)) or reference.runtime
        if not isinstance(candidate, Torch):
            candidate = in_order(candidate, [_names(program), *reference.namings])
        candidate.tokenizer = candidate.tokenizer or program.metadata.tokenizer
        if not (is_exact := is_exact and reference.is_exact):
            program = with_float_kernels(program)  # in which its roundings and its softmax show
        yield Pair(reference, candidate, program, matched != request, converted, is_exact)


def open_converted(model: Any, signature: str | None = None) -> Runner:
    if isinstance(model, Runner):
        return model
    if isinstance(model, nn.Module):
        return Torch(model)
    with formats.blamed(model := formats.normalised(model)):
        if (format := formats.format_of(model)) == "tf":
            raise BridgeError("the converted model must be a torch module, ONNX or TFLite")
        runtime = _runtime(format)
        try:
            with refusals():
                return runtime.as_converted(model, signature)
        except Refused as error:
            raise BridgeError(f"its runtime cannot load it: {error}") from error


def open_source(model: Any, request: Request, program: Program) -> Runner:
    runtime = _runtime(formats.format_of(model))
    try:
        with refusals():
            signature = program.signature._replace(inputs=tuple(source_ports(program)))
            return runtime.as_source(model, request, signature)
    except Refused as error:
        raise CannotCheck(f"the source's own runtime cannot load it: {error}") from error


def _runtime(format: str) -> ModuleType:
    try:
        return import_with_extras(f"bridge._verify.{format}_runner")
    except BridgeError as error:
        raise CannotCheck(str(error)) from error


def _read(model: Any, request: Request, converted: Runner) -> tuple[Program, Request]:
    """The converted model's names may choose a part of the source. If they do not, order decides."""
    whole: Program | BridgeError
    try:
        whole = formats.read(model, request)
    except BridgeError as error:
        whole = error
    if isinstance(whole, Program) and not isinstance(converted, Torch):
        sides = zip(zip(*converted.namings, strict=True), _names(whole), strict=False)
        if all(order_of(offered, [wanted]) is not None for offered, wanted in sides):
            return whole, request
    if converted.names is not None and request.inputs is None and request.outputs is None:
        inputs, outputs = converted.names
        declared = whole.signature if isinstance(whole, Program) else None
        part = replace(
            request,
            inputs=None if declared and _same([port.name for port in declared.inputs], inputs) else inputs,
            outputs=None if declared and _same(declared.outputs, outputs) else outputs,
        )
        if part != request:
            with suppress(BridgeError):
                return formats.read(model, part), part
    if isinstance(whole, BridgeError):
        raise whole
    return whole, request


def _names(program: Program) -> Names:
    return [port.name for port in program.signature.inputs], program.signature.outputs


def _same(a: Sequence[str], b: Sequence[str]) -> bool:
    return [name.removesuffix(":0") for name in a] == [name.removesuffix(":0") for name in b]
