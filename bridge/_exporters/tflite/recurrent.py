"""One fused op for each direction of an LSTM, or a WHILE for what that op cannot express."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.formats.tflite_schema import schema
from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.graph.nodes import Type
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.recurrent import arguments_of, float_weight
from bridge._exporters.tflite import weights
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime import recurrent_ops

_FUNCTIONS = ["sigmoid", "tanh", "tanh"]  # TFLite Micro accepts the op's other activations, and computes tanh
_NORM_EPS = 1e-8


def fused_weights(a: Any) -> list[list[Any]] | None:
    """For each direction, the op's inputs 1 to 17 and its four gains. None if the op does not fit."""
    plain = all([function.name for function in functions] == _FUNCTIONS for functions in a.functions)
    skips = a.lengths is not None or a.mask is not None
    if not plain or skips or a.gate_clip > 0 or (a.norm_gain and a.norm_eps != _NORM_EPS):
        return None
    if a.compute == "uint8":  # the hybrid op rounds row by row
        return None
    directions = [_weights(a, d) for d in range(len(a.w_hh))]
    if not _is_hybrid(a):
        return directions
    for inputs in directions:
        for i in (*range(11), 15):  # the matrices and the peepholes
            if inputs[i] is not None and (integers := weights.hybrid(inputs[i], channel_axis=None)) is None:
                return None
            inputs[i] = None if inputs[i] is None else integers
    return directions


def _is_hybrid(a: Any) -> bool:
    return a.compute != "float" and bool(a.w_ih_scale or a.w_hh_scale or a.w_proj_scale)


def _weights(a: Any, d: int) -> list[Any]:
    def gates(rows: Value | None, wanted: str = "ifgo", odd: bool = True) -> list[Value | None]:
        if rows is None:
            return [None] * len(wanted)
        names = [gate for gate in a.gates if gate in wanted]
        blocks = dict(zip(names, chunk(rows, 0, len(names)), strict=True))
        if a.gates == "igo":  # TFLite keeps the forget gate, and sigmoid(-z) = 1 - sigmoid(z)
            blocks["f"] = -blocks.pop("i") if odd else blocks.pop("i")
        return [blocks.get(gate) for gate in wanted]

    def optional(tensors: Sequence[Value] | None) -> Value | None:
        return tensors[d] if tensors else None

    bias = a.bias[d] if a.bias else literal(torch.zeros(int(a.w_hh[d].shape[0])))
    return [
        *gates(float_weight(a, "w_ih", d)),
        *gates(float_weight(a, "w_hh", d)),
        *gates(optional(a.peephole), "ifo"),
        *gates(bias),
        float_weight(a, "w_proj", d) if a.w_proj else None,
        optional(a.proj_bias),
        *gates(optional(a.norm_gain), odd=False),
    ]


@writes(recurrent_ops.lstm)
def _lstm(w: Writer, *_: Any, **__: Any) -> Sequence[Value] | None:
    node, a = w.node, arguments_of(w.node)
    if not w.model.fuses_lstm or (directions := fused_weights(a)) is None:
        return None
    (steps, batch, _), sizes = a.x.shape, (a.w_hh[0].shape[1], a.hidden_size)
    results = []
    for d, inputs in enumerate(directions):
        flipped = [0] if a.reverse or d else []
        h, c = (
            _variable(
                w, None if state is None else state[d], [batch, size], w.model.own_state.get((node, d, i))
            )
            for i, (state, size) in enumerate(zip((a.h0, a.c0), sizes, strict=True))
        )
        # TFLite Micro would read a hybrid op's int8 weights as floats, but refuses the op's shorter form.
        gains = [] if _is_hybrid(a) and not a.norm_gain else inputs[17:]
        y = w.op(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            *(T.flip(a.x, flipped), *inputs[:17], h, c, *gains),
            like=Type(a.x.dtype, [steps, batch, sizes[0]]),
            fusedActivationFunction=schema.ActivationFunctionType.TANH,
            cellClip=max(a.cell_clip, 0.0),
            projClip=max(a.proj_clip, 0.0),
            timeMajor=True,
            asymmetricQuantizeInputs=a.compute == "int8_asymmetric",
        )
        # Nothing orders a read of the variable after the op, unless it also takes the op's output.
        last_c = w.op("SELECT_V2", literal(True), c, y[-1][:, :1], like=c)
        results.append((T.flip(y, flipped), y[-1], last_c))
    ys, hs, cs = zip(*results, strict=True)
    return T.cat(ys, -1), T.stack(hs), T.stack(cs)


def _variable(w: Writer, initial: Value | None, shape: Sequence[Dim], kept_as: str | None) -> Value:
    """The op updates its state in place, so state that is not kept is written before every call."""
    tensor = w.declare(Type(torch.float32, shape), kept_as or "")
    tensor.variable = True
    if kept_as is not None:
        return w.value(tensor)
    if initial is None or is_zero(initial):
        return w.op("FILL", w.ints(shape), literal(0.0), like=tensor)
    return w.op("BROADCAST_TO", initial, w.ints(shape), like=tensor)
