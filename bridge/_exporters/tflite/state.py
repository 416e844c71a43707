"""Kept state: in a fused LSTM's own variable tensors where it can be, and otherwise in resource variables."""

from collections import Counter
from typing import Any

import torch

from bridge._builder import Node, Size, T, Value
from bridge._builder.nodes import Type
from bridge._builder.program import Program, State
from bridge._builder.recurrent import arguments_of
from bridge._builder.tflite_quantization import as_dequantized, as_quantized
from bridge._exporters.tflite.graph import Graph, Operator, Tensor
from bridge._exporters.tflite.recurrent import fused_weights
from bridge._exporters.tflite.writer import Writer
from bridge._runtime import recurrent_ops


def owned_by_lstms(program: Program) -> dict[tuple[Node, int, int], int]:
    """The slots that start at zero, go into one LSTM and come straight out of it, by where they go in.

    Nothing can resize such a variable, so its shape must be fixed.
    """
    body, owned = program.body, {}
    params, following = body.params[len(program.inputs) :], body.results[len(program.outputs) :]
    readers = Counter([*body.results, *(x for node in body.nodes for x in node.inputs)])
    for node in body.nodes:
        if node.op is not recurrent_ops.lstm or fused_weights(a := arguments_of(node)) is None:
            continue
        for i, initial in enumerate((a.h0, a.c0)):
            for d in range(0 if initial is None else len(a.w_hh)):
                source, grid = _peeled(T.select(initial, 0, d), as_dequantized)
                if source not in params or not source.static_numel or source.shape[0] != a.x.shape[1]:
                    continue
                slot, final = params.index(source), node.values[1 + i]  # type: ignore[attr-defined]
                returns = _peeled(following[slot], as_quantized) == (_peeled(T.select(final, 0, d))[0], grid)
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
    if step and (found := step(x)):
        return _peeled(found[0])[0], found[1]
    return x, None


def _only_feeds(lstm: Node, x: Node, nodes: list[Node], readers: Counter[Node]) -> bool:
    while x is not lstm:
        reader = next((node for node in nodes if x in node.inputs), None)
        if readers[x] != 1 or reader is None:
            return False
        x = reader
    return True


def _handle(graph: Graph, slot: State) -> Tensor:
    options = {"container": "", "sharedName": slot.name}
    return graph.add(
        Operator("VAR_HANDLE", [], [Tensor(None, (), (), f"{slot.name}_handle")], options)
    ).outputs[0]


def read_resources(w: Writer, slots: dict[Value, State]) -> list[Tensor]:
    """Binds each param to its resource's contents, and returns the handles."""
    first, handles = Graph(), []
    w.ops("CALL_ONCE", [], [], initSubgraphIndex=first)
    for param, slot in slots.items():
        # One row serves any batch until the first call has run.
        shape = [1 if isinstance(dim, Size) else dim for dim in slot.shape]
        initial = Tensor.holding(slot.initial.tensor.broadcast_to(shape), f"{slot.name}_initial")
        first.add(Operator("ASSIGN_VARIABLE", [_handle(first, slot), initial], []))
        handles.append(_handle(w.graph, slot))
        dims = [None if isinstance(dim, Size) else dim for dim in slot.shape]
        held = w.op("READ_VARIABLE", handles[-1], like=w.declare(Type(param.dtype, dims), slot.name))
        w.written[param] = w.tensor(T.broadcast_to(held, slot.shape))
    return handles
