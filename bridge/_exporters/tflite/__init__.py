"""Writes TFLite flatbuffers, with builtin ops only."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from bridge._builder import Value
from bridge._builder.formats.tflite_metadata import refitted
from bridge._builder.graph import scope
from bridge._builder.programs.program import Program
from bridge._errors import BridgeError, Unsupported
from bridge._exporters.tflite import (  # noqa: F401  (rules)
    control,
    idioms,
    movement,
    products,
    quantization,
    reductions,
    state,
    tidy,
)
from bridge._exporters.tflite.flatbuffer import pack
from bridge._exporters.tflite.graph import Graph
from bridge._exporters.tflite.integer import with_integer_ops
from bridge._exporters.tflite.legalise import legalised
from bridge._exporters.tflite.micro import kernels, narrowing, source
from bridge._exporters.tflite.micro.rules import MICRO_RULES
from bridge._exporters.tflite.micro.scales import one_scale_per_dequantize
from bridge._exporters.tflite.writer import RULES, Model, Writer
from bridge._files import staged


def from_program(
    program: Program, example_shapes: Sequence[Sequence[int]] | None, lstm: str, is_micro: bool = False
) -> bytes:
    """`lstm` is "fused" or "loop". Without an example, dynamic sizes are stored as 1."""
    program = legalised(program)
    explicit = () if program.keeps_state else program.state
    input_names = [*(port.name for port in program.signature.inputs), *(slot.name for slot in explicit)]
    output_names = [*program.signature.outputs, *(f"{slot.name}_next" for slot in explicit)]
    w = Writer(
        Model(lstm == "fused", is_micro, RULES | MICRO_RULES if is_micro else RULES), program.body.scope
    )
    with scope.reopened(w.scope):
        for x, shape in zip(program.inputs, example_shapes or (), strict=False):
            w.model.assume(x, shape)
        for x, name in zip(program.body.params, input_names, strict=False):
            _add_input(w, x, name)
        _write_body(w, program, len(output_names))
    _finish(w.graph)
    one_scale_per_dequantize(w.graph)
    if is_micro:
        for graph in w.graph.with_subgraphs():
            narrowing.narrow(graph)
        kernels.check(w.graph)
    for tensor, name in zip(w.graph.outputs, output_names, strict=True):
        tensor.name = name
    entries = program.metadata.entries
    if explicit:
        entries = refitted(entries, 0, range(len(input_names)), range(len(output_names)))
    content = pack(w.graph, replace(program.metadata, entries=entries))
    real_sizes = bool(example_shapes) or all(-1 not in x.signature for x in w.graph.inputs)
    only_in_micro = any(o.intermediates and o.inputs[0].dtype == torch.int16 for o in w.graph.operators)
    _check(content, real_sizes and not only_in_micro)  # LiteRT has no LSTM of int16
    return content


def is_source(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".cc", ".cpp")


def save(content: bytes, path: Path) -> None:
    with staged(path) as draft:
        if is_source(path):
            source.write(content, draft)
        else:
            draft.write_bytes(content)


def _check(content: bytes, real_sizes: bool) -> None:
    """Each op checks its operands when they are allocated, which a stand-in size of 1 may fail."""
    try:
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES  # a delegate would copy the weights
        interpreter = Interpreter(model_content=content, experimental_op_resolver_type=plain)
        if real_sizes:
            interpreter.allocate_tensors()
    except (RuntimeError, ValueError) as error:
        raise BridgeError(
            f"the module would give a TFLite file that LiteRT refuses: {str(error)!r}"
        ) from error


def _add_input(w: Writer, x: Value, name: str) -> None:
    try:
        w.written[x] = w.declare(x.type, name)
    except Unsupported as error:
        advice = "; give its shape with shapes=" if x.dims is None else ""
        raise BridgeError(f"cannot write the input {name!r} as TFLite: {error}{advice}") from error
    w.graph.inputs.append(w.written[x])


def _write_body(w: Writer, program: Program, output_count: int) -> None:
    body, slots = program.body, dict(enumerate(program.state if program.keeps_state else ()))
    params, following = body.params[len(program.inputs) :], body.results[output_count:]
    owned = state.owned_by_lstms(program, w.model.is_micro) if slots and w.model.fuses_lstm else {}
    for place, i in owned.items():
        w.model.own_state[place] = slots.pop(i).name
        w.written[params[i]] = w.declare(params[i].type)  # only ops that end up unread take it
    handles = state.read_resources(w, {params[i]: slot for i, slot in slots.items()}) if slots else []
    results = w.block(
        body,
        [*body.results[:output_count], *(state.as_held(slot, following[i]) for i, slot in slots.items())],
    )
    w.graph.outputs = results[:output_count]
    for handle, value in zip(handles, results[output_count:], strict=True):
        w.ops("ASSIGN_VARIABLE", [handle, value], [])


def _finish(graph: Graph, loop_body: bool = False) -> None:
    tidy.join_reshapes(graph)
    tidy.remove_unread(graph)
    tidy.fuse_activations(graph)
    with_integer_ops(graph)
    tidy.separate_outputs(graph, loop_body)
    tidy.remove_unread(graph)
    tidy.share_grids(graph)
    tidy.pin_dequantised_weights(graph)
    for operator in graph.operators:
        for role, inner in operator.options.items():
            if isinstance(inner, Graph):
                _finish(inner, loop_body=role == "bodySubgraphIndex")
