"""The order in which frontends, passes and exporters run."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bridge._builder.graph.nodes import Foreign
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.layout import cancel_transposes
from bridge._builder.programs.lift import to_program
from bridge._builder.programs.program import Program
from bridge._errors import BridgeError, Unsupported, import_with_extras
from bridge._exporters.examples import (
    Call,
    as_call,
    batch_of_one,
    call_for,
    example_shapes,
    exported_ports,
    flattened,
    specialised,
)
from bridge._passes import former
from bridge._passes.batch import IsTime, free_batch
from bridge._passes.hooks import is_hooked, settled
from bridge._passes.inference import for_inference
from bridge._passes.modules import with_bridge_layers
from bridge._passes.real_pairs import with_real_pairs
from bridge._passes.recognition import Finding, fuse_recurrences, recent_forms
from bridge._passes.stacks import without_unread_stacks
from bridge._passes.state import with_state_mode
from bridge._passes.training import with_training
from bridge._runtime.module import ConvertedModule, metadata_of
from bridge.frontends import formats
from bridge.frontends.request import Request

if TYPE_CHECKING:
    import onnx


def to_torch(model: Any, request: Request, fuse: bool, state: str) -> ConvertedModule:
    with recent_forms(True) as recent:
        source, program, _ = _converted(model, request, fuse, state)
    module = to_module(program, marks=True)
    if recent.is_used or former.may_differ(source, program):
        # If this fails, so did the first release, and nothing was stored from it.
        with recent_forms(False), suppress(BridgeError, IsTime):
            former.keep_former_of(module, source, lambda read: _after_passes(read, request, fuse, state)[0])
    return module


def convert(model: Any, request: Request, fuse: bool, state: str) -> Program:
    return convert_with_findings(model, request, fuse, state)[0]


def convert_with_findings(
    model: Any, request: Request, fuse: bool, state: str
) -> tuple[Program, list[Finding]]:
    return _converted(model, request, fuse, state)[1:]


def _converted(
    model: Any, request: Request, fuse: bool, state: str
) -> tuple[Program, Program, list[Finding]]:
    """The program as it was read, and what the passes make of it."""
    source = formats.read(model, request)
    try:
        return source, *_after_passes(source, request, fuse, state)
    except IsTime:  # a time-major source
        return _converted(model, replace(request, batch_axis=request.batch_axis + 1), fuse, state)


def _after_passes(
    program: Program, request: Request, fuse: bool, state: str
) -> tuple[Program, list[Finding]]:
    program, findings = fuse_recurrences(program) if fuse else (program, [])
    program = cancel_transposes(without_unread_stacks(with_training(program)))
    return with_state_mode(_with_requested_batch(program, request), state), findings


def _with_requested_batch(program: Program, request: Request) -> Program:
    axes, size = {}, None
    for port in program.signature.inputs:
        for axis, (read, wanted) in enumerate(
            zip(port.dims or (), request.shapes.get(port.name, ()), strict=False)
        ):
            if isinstance(read, int) and read != wanted:
                axes[port.name], size = axis, wanted
    return free_batch(program, axes, size) if axes else program


def export_onnx(
    module: nn.Module, example_inputs: Any, dynamic_shapes: Any, opset: int | None
) -> "onnx.ModelProto":
    from bridge._exporters.onnx import finished, from_program
    from bridge._exporters.onnx.writer import UnknownCall

    try:
        model = from_program(_lifted(module, example_inputs, dynamic_shapes), opset)
    except (_NeedsTracing, UnknownCall) as reason:
        model = _traced(module, example_inputs, dynamic_shapes, opset, str(reason), expand=True)
    return finished(model, metadata_of(module))


def export_tflite(
    module: nn.Module,
    example_inputs: Any,
    dynamic_shapes: Any,
    lstm: str,
    runtime: str | None,
    path: Path | None,
) -> bytes:
    writer = import_with_extras("bridge._exporters.tflite")
    if is_micro := runtime == "micro" or (runtime is None and writer.is_source(path)):
        if dynamic_shapes:
            raise BridgeError("TFLite Micro has no dynamic sizes, so it takes no dynamic_shapes")
        if isinstance(module, ConvertedModule):
            ports, dynamic_shapes = module.current_signature().inputs, {}
            example_inputs = batch_of_one(ports) if example_inputs is None else example_inputs
    program = program_of(module, example_inputs, dynamic_shapes)
    example = example_inputs if isinstance(module, ConvertedModule) else flattened(example_inputs)
    shapes = None if example is None else example_shapes(program.signature.inputs, example)
    content = writer.from_program(replace(program, metadata=metadata_of(module)), shapes, lstm, is_micro)
    if path is not None:
        writer.save(content, path)
    return content


def export_tensorflow(module: nn.Module, example_inputs: Any, dynamic_shapes: Any, path: Path | None) -> Any:
    writer = import_with_extras("bridge._exporters.tensorflow")
    program = program_of(module, example_inputs, dynamic_shapes, trains=True)
    model = writer.Model(replace(program, metadata=metadata_of(module)))
    if path is not None:
        writer.save(model, path)
    return model


def program_of(
    module: nn.Module,
    example_inputs: Any,
    dynamic_shapes: Any,
    keeps_foreign: bool = False,
    trains: bool = False,
) -> Program:
    """Any module at inference, in calls of the vocabulary on real numbers.

    With `keeps_foreign`, a converted module is not traced for the sake of its other calls. With `trains`, the
    parameters stay apart as variables, and the calls that shape a gradient stay too.
    """
    try:
        program = _lifted(module, example_inputs, dynamic_shapes, trains)
        if keeps_foreign or not any(isinstance(node.op, Foreign) for node in program.body.walk()):
            return program
        reason = "its graph holds calls that bridge did not write"
    except _NeedsTracing as error:
        reason = str(error)
    # ONNX is the way from torch's several thousand ops to the few in the vocabulary. Opset 20 has Gelu.
    model = _traced(module, example_inputs, dynamic_shapes, 20, reason, expand=False, trains=trains)
    ports = module.current_signature().inputs if isinstance(module, ConvertedModule) else ()
    state = "explicit" if any(port.optional for port in ports) else "keep"
    return with_real_pairs(for_inference(convert(model, Request(), fuse=True, state=state), trains))


class _NeedsTracing(Exception):
    """Why a module cannot be written from its own graph."""


def _lifted(module: nn.Module, example_inputs: Any, dynamic_shapes: Any, trains: bool = False) -> Program:
    if not isinstance(module, nn.Module):
        raise BridgeError(f"an exporter takes a torch.nn.Module, not a {type(module).__name__}")
    if not isinstance(module, ConvertedModule):
        raise _NeedsTracing("it did not come from to_torch")
    if is_hooked(module) and is_hooked(module := settled(module)):
        raise _NeedsTracing("it has hooks")
    try:
        program = to_program(module, trains)
    except Unsupported as error:
        raise _NeedsTracing(error) from error
    return with_real_pairs(specialised(for_inference(program, trains), example_inputs, dynamic_shapes))


def _traced(
    module: nn.Module,
    example_inputs: Any,
    dynamic_shapes: Any,
    opset: int | None,
    reason: str,
    expand: bool,
    trains: bool = False,
) -> "onnx.ModelProto":
    from bridge._exporters.tracing import from_module

    def new_copy() -> nn.Module:
        return with_bridge_layers(module).eval()

    if not isinstance(module, ConvertedModule):
        if example_inputs is None:
            raise BridgeError(f"example_inputs is needed to trace the module, because {reason}")
        call = Call(*as_call(example_inputs), dynamic_shapes)
        return from_module(new_copy, call, opset, expand, trains=trains)
    signature = module.current_signature()
    ports = exported_ports(signature.inputs, example_inputs, dynamic_shapes)
    call = call_for(ports, example_inputs, next(module.buffers(), torch.empty(0)).device)
    try:
        return from_module(new_copy, call, opset, expand, signature._replace(inputs=ports), trains)
    except BridgeError as error:
        advice = "; example_inputs may help" if example_inputs is None else ""
        raise BridgeError(f"the module must be traced, because {reason}, and {error}{advice}") from error
