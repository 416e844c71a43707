"""One LSTM or GRU node for each layer, or a Scan for a variant that those cannot express."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch

from bridge._builder import Constant, Kind, T, Value
from bridge._builder.graph.constants import renamed
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.quantization import dequantize
from bridge._builder.operations.recurrent import arguments_of, reorder_gates
from bridge._builder.operations.tensors import cast, full
from bridge._calls import ACTIVATION_ARITY, Activation
from bridge._exporters.onnx.integers import unsigned
from bridge._exporters.onnx.writer import Writer, writes
from bridge._runtime import recurrent_ops


def _fits(a: Any) -> bool:
    functions = [function for direction in a.functions for function in direction]
    skips_differently = a.mask is not None or (a.repeat_output and a.lengths is not None)
    if a.compute == "int8_asymmetric":
        return False
    # onnxruntime has no float64 LSTM or GRU.
    return not skips_differently and a.x.dtype != torch.float64 and all(f.name != "clip" for f in functions)


def _mirrors(function: Activation) -> bool:
    """Whether f(-x) = 1 - f(x), so that a coupled gate is the other with its weights negated."""
    return function.name == "sigmoid" or (function.name == "hard_sigmoid" and function.beta == 0.5)


@writes(recurrent_ops.lstm)
def _lstm(w: Writer, *_: Any, **__: Any) -> Any:
    a = arguments_of(w.node)
    mirrored = all(_mirrors(functions[0]) for functions in a.functions)
    if not _fits(a) or a.w_proj or a.norm_gain or a.cell_clip > 0 or (a.gates == "fgo" and not mirrored):
        return None

    def stacked(tensors: Sequence[Value] | None, negate: bool = True, gates: str = "iofg") -> Any:
        source = "".join(gate for gate in a.gates if gate in gates)
        return T.stack([_all_gates(rows, source, gates, negate) for rows in tensors]) if tensors else None

    def parts(field: str) -> list[Any]:
        weights, scales, zeros = (getattr(a, field + suffix) for suffix in ("", "_scale", "_zero"))
        scales, zeros = _per_row(scales, weights), _per_row(zeros, weights)
        # An int8 row is negated through its scale.
        return [stacked(weights, negate=not scales), stacked(scales), stacked(zeros, negate=False)]

    bias = stacked(a.bias)
    bias = None if bias is None else T.cat([bias, full(bias.shape, 0.0, bias.dtype)], 1)
    rest = [bias, _lengths(a), a.h0, a.c0, stacked(a.peephole, gates="iof")]
    options = _attributes(a, "sigmoid tanh tanh", input_forget=int(a.gates == "igo") or None)
    matrices = parts("w_ih"), parts("w_hh")
    rounds = a.compute != "float" and a.w_ih_scale and a.w_hh_scale and a.x.dtype == torch.float32
    packed: list[Any] = [_as_integers(*matrix) if rounds else None for matrix in matrices]
    if all(packed):
        (w_ih, *for_ih), (w_hh, *for_hh) = packed
        inputs = a.x, w_ih, w_hh, *rest, *for_ih, *for_hh
        results = w.op("DynamicQuantizeLSTM", *inputs, domain="com.microsoft", outputs=3, **options)
    else:
        results = w.op("LSTM", a.x, *starmap(_as_floats, matrices), *rest, outputs=3, **options)
    return _results(w, a, results, [a.h0, a.c0])


@writes(recurrent_ops.gru)
def _gru(w: Writer, *_: Any, **__: Any) -> Any:
    a = arguments_of(w.node)
    if not _fits(a):
        return None

    def stacked(tensors: Sequence[Value] | None) -> Any:
        return T.stack([reorder_gates(rows, "rzn", "zrn") for rows in tensors]) if tensors else None

    matrices = [
        _as_floats(stacked(m), stacked(_per_row(s, m)))
        for m, s in ((a.w_ih, a.w_ih_scale), (a.w_hh, a.w_hh_scale))
    ]
    zeros = full([len(a.w_hh), 3 * a.hidden_size], 0.0, a.x.dtype)
    biases = a.bias_ih, a.bias_hh
    bias = T.cat([stacked(b) if b else zeros for b in biases], 1) if any(biases) else None
    options = _attributes(a, "sigmoid tanh", linear_before_reset=int(a.reset_after))
    return _results(w, a, w.op("GRU", a.x, *matrices, bias, _lengths(a), a.h0, outputs=2, **options), [a.h0])


def _all_gates(rows: Value, source: str, target: str, negate: bool) -> Value:
    blocks = dict(zip(source, chunk(rows, 0, len(source)), strict=True))
    coupled = -blocks[source[0]] if negate else blocks[source[0]]
    return T.cat([blocks.get(gate, coupled) for gate in target])


def _per_row(tensors: Sequence[Value] | None, weights: Sequence[Value]) -> list[Value] | None:
    return [T.broadcast_to(_unnamed(x), weights[0].shape[:1]) for x in tensors] if tensors else None


def _unnamed(x: Value) -> Value:
    """Folding copies a literal, and never a weight."""
    return renamed(x, getattr(x, "name", ""), Kind.LITERAL) if x.shape == (1,) else x


def _as_floats(values: Value, scale: Value | None, zero: Value | None = None) -> Value:
    zero = None if zero is None else zero[..., None]
    return values if scale is None else dequantize(values, scale[..., None], zero)


def _as_integers(values: Value, scale: Value, zero: Value | None) -> tuple[Value, Value, Value] | None:
    """A matrix as onnxruntime's DynamicQuantizeLSTM takes it, if it does. As int8 it could saturate."""
    values = T.permute(values, [0, 2, 1])
    if zero is None:
        zero = Constant(torch.zeros(tuple(map(int, scale.shape)), dtype=torch.int8), "zero_point")
    if not (isinstance(values, Constant) and isinstance(zero, Constant)):
        return None
    # Rows may have their own scales, and not their own zero points.
    return (unsigned(values), scale, unsigned(zero)) if (zero.tensor == zero.tensor[:, :1]).all() else None


def _lengths(a: Any) -> Value | None:
    return None if a.lengths is None else cast(T.minimum(T.maximum(a.lengths, 0), a.x.shape[0]), torch.int32)


def _attributes(a: Any, default_activations: str, **attributes: Any) -> dict[str, Any]:
    attributes["direction"] = "bidirectional" if len(a.w_hh) == 2 else "reverse" if a.reverse else "forward"
    attributes |= {"hidden_size": int(a.hidden_size), "clip": max(0.0, a.gate_clip) or None}
    functions = [function for direction in a.functions for function in direction]
    if list(map(str, functions)) != default_activations.split() * len(a.w_hh):
        attributes["activations"] = [f.name.title().replace("_", "") for f in functions]
        attributes["activation_alpha"] = [f.alpha for f in functions if ACTIVATION_ARITY[f.name] > 0] or None
        attributes["activation_beta"] = [f.beta for f in functions if ACTIVATION_ARITY[f.name] > 1] or None
    return attributes


def _results(w: Writer, a: Any, results: Sequence[str], initial: Sequence[Value | None]) -> list[str]:
    y, *finals = results
    if len(a.w_hh) == 1:
        y = w.op("Squeeze", y, w.ints([1]))
    else:
        y = w.op("Reshape", w.op("Transpose", y, perm=[0, 2, 1, 3]), w.ints([0, 0, 2 * a.hidden_size]))
    for i, state in enumerate(initial):
        if a.lengths is not None and state is not None:  # onnxruntime zeroes the state of an empty row
            finals[i] = w.op("Where", (a.lengths > 0)[:, None], finals[i], state)
    return [y, *finals]
