"""Kept state: in a fused LSTM's own variable tensors where it can be, and otherwise in resource variables."""

from collections import Counter
from typing import Any

import torch

from bridge._builder import Node, Size, T, Value, call
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import product
from bridge._builder.operations.quantization import grid_of
from bridge._builder.operations.recurrent import arguments_of
from bridge._builder.operations.tensors import cast, require
from bridge._builder.programs.program import Program, State
from bridge._exporters.tflite.graph import Graph, Operator, Tensor
from bridge._exporters.tflite.micro.rules import fuses
from bridge._exporters.tflite.recurrent import fused_weights
from bridge._exporters.tflite.writer import SIZE, Writer
from bridge._runtime import recurrent_ops
from bridge._runtime.quantization import dequantize, quantize


def owned_by_lstms(program: Program, is_micro: bool) -> dict[tuple[Node, int, int], int]:
    """The slots that start at zero, go into one LSTM and come straight out of it, by where they go in.

    LiteRT zeroes such a variable whenever an input is resized, so every input's size must be fixed. So must
    every variable's, because LiteRT stops resetting variables at the first of dynamic size.
    """
    body, owned = program.body, {}
    if any(x.static_numel is None for x in program.inputs):
        return {}
    if any(node.op is recurrent_ops.lstm and isinstance(node.args[0].shape[1], Size) for node in body.nodes):
        return {}
    params, following = body.params[len(program.inputs) :], body.results[len(program.outputs) :]
    readers = Counter([*body.results, *(x for node in body.nodes for x in node.inputs)])
    for node in body.nodes:
        if node.op is not recurrent_ops.lstm or fused_weights(a := arguments_of(node)) is None:
            continue
        if is_micro and not fuses(a):
            continue
        for i, initial in enumerate((a.h0, a.c0)):
            for d in range(0 if initial is None else len(a.w_hh)):
                source, grid = _peeled(T.select(initial, 0, d), dequantize)
                if source not in params or not source.static_numel or source.shape[0] != a.x.shape[1]:
                    continue
                slot, final = params.index(source), node.values[1 + i]  # type: ignore[attr-defined]
                returns = _peeled(following[slot], quantize) == (_peeled(T.select(final, 0, d))[0], grid)
                zero = (program.state[slot].initial.tensor == (grid.zero if grid else 0)).all()
                if returns and zero and _only_feeds(node, source, body.nodes, readers):
                    owned[node, d, i] = slot
    return owned


def _peeled(x: Value, step: Any = None) -> tuple[Value, Any]:
    """`x` without reshapes around a quantise or dequantise `step`, and that step's grid."""
    while x.op in (torch.reshape, torch.unsqueeze) or (
        x.op is torch.select and x.args[0].shape[x.args[1]] == 1
    ):
        x = x.args[0]
    if step and x.op is step and (grid := grid_of(x)):
        return _peeled(x.args[0])[0], grid
    return x, None


def _only_feeds(lstm: Node, x: Node, nodes: list[Node], readers: Counter[Node]) -> bool:
    while x is not lstm:
        reader = next((node for node in nodes if x in node.inputs), None)
        if readers[x] != 1 or reader is None:
            return False
        x = reader
    return True


def _resource(w: Writer, first: Graph, name: str, initial: Value) -> Tensor:
    """The main graph's handle of a variable that `first` sets to `initial`."""
    options, handles = {"container": "", "sharedName": name}, []
    for graph in first, w.graph:
        handles += graph.add(
            Operator("VAR_HANDLE", [], [Tensor(None, (), (), f"{name}_handle")], options)
        ).outputs
    first.add(Operator("ASSIGN_VARIABLE", [handles[0], w.tensor(initial)], []))
    return handles[1]


def read_resources(w: Writer, slots: dict[Value, State]) -> list[Tensor]:
    """Binds each param to its resource's contents, and returns the handles."""
    first, handles = Graph(), []
    w.ops("CALL_ONCE", [], [], initSubgraphIndex=first)
    if sizes := dict.fromkeys(dim for slot in slots.values() for dim in slot.shape if isinstance(dim, Size)):
        # Otherwise the state of a batch of one would be broadcast into a larger batch.
        handle, now = _resource(w, first, "bridge/state_size", w.scalar(0)), w.scalar(product(sizes))
        before = w.op("READ_VARIABLE", handle, like=SIZE)
        require(T.eq(before, 0) | T.eq(before, now), "a new batch size needs a new interpreter")
        w.ops("ASSIGN_VARIABLE", [handle, T.where(T.eq(before, 0), now, before)], [])
    for param, slot in slots.items():
        # One row serves any batch until the first call has run.
        shape = [1 if isinstance(dim, Size) else dim for dim in slot.shape]
        initial = as_held(slot, literal(slot.initial.tensor.broadcast_to(shape).contiguous()))
        handles.append(_resource(w, first, slot.name, initial))
        if _is_fixed(slot):
            w.written[param] = w.tensor(
                w.op("READ_VARIABLE", handles[-1], like=w.declare(param.type, slot.name))
            )
            continue
        # READ_VARIABLE keeps the shape that its result declares, unless that has no axes.
        held = w.op("READ_VARIABLE", handles[-1], like=w.declare(Type(initial.dtype, ()), slot.name))
        rows = w.op("BROADCAST_TO", held, w.ints(slot.shape), like=Type(initial.dtype, slot.shape))
        w.written[param] = w.tensor(_converted(rows, param.dtype))
    return handles


def as_held(slot: State, x: Value) -> Value:
    """XNNPACK overruns a variable that grows, and leaves alone one that holds int32."""
    return x if _is_fixed(slot) or x.dtype == torch.int64 else _converted(x, torch.int32)


def _is_fixed(slot: State) -> bool:
    return not any(isinstance(dim, Size) for dim in slot.shape)


def _converted(x: Value, dtype: torch.dtype) -> Value:
    return call(torch.Tensor.view, x, dtype) if torch.float32 in (x.dtype, dtype) else cast(x, dtype)
