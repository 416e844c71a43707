"""TFLite for the calls that work along axes, Fourier transforms among them."""

from collections.abc import Callable
from typing import Any

import torch

from bridge._builder import Dim, Size, T, Value
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import largest, product
from bridge._builder.lowering import widened
from bridge._builder.lowering.reductions import in_reverse_order
from bridge._builder.lowering.spectral import with_length
from bridge._builder.operations.tensors import cast, move_axis
from bridge._exporters.tflite.writer import RULES, Writer, writes


def _reduction(type: str) -> Callable[..., Value]:
    def rule(w: Writer, x: Value, dim: Any, keepdim: bool) -> Value:
        axes = sorted(axis % x.ndim for axis in ([dim] if isinstance(dim, int) else dim))
        return w.op(type, x, w.ints(axes), keepDims=keepdim)

    return widened(rule)


_REDUCTIONS = {torch.sum: "SUM", torch.mean: "MEAN", torch.prod: "REDUCE_PROD"}
_REDUCTIONS |= {torch.amax: "REDUCE_MAX", torch.amin: "REDUCE_MIN"}
RULES |= {op: _reduction(type) for op, type in _REDUCTIONS.items()}
RULES[torch.cumsum] = lambda w, x, dim: w.op("CUMSUM", x, w.scalar(dim % x.ndim))


@writes(torch.argmax, torch.argmin)
@widened
def _arg_extreme(w: Writer, x: Value, dim: int, keepdim: bool) -> Value:
    highest, dim = w.node.op is torch.argmax, dim % x.ndim
    if x.dtype == torch.int64:
        return T.argmax(T.eq(x, (T.amax if highest else T.amin)(x, [dim], True)), dim, keepdim)
    like = Type(torch.int64, [*x.shape[:dim], *x.shape[dim + 1 :]])
    y = w.op("ARG_MAX" if highest else "ARG_MIN", x, w.scalar(dim), like=like, outputType=4)
    return T.unsqueeze(y, dim) if keepdim else y


@writes(torch.softmax, torch.log_softmax)
def _softmax(w: Writer, x: Value, dim: int) -> Value:
    """The kernels end the process on rows of nothing, so those become no rows."""
    if x.shape[dim] == 0:
        return x
    x = rows = move_axis(x, dim, -1)
    if isinstance(x.shape[-1], Size):
        rows = T.reshape(x, [-1, largest(x.shape[-1], 1)])
    options: dict[str, Any] = {"beta": 1.0} if w.node.op is torch.softmax else {}
    y = w.op(w.node.op_name.upper(), rows, like=rows, **options)
    return move_axis(T.reshape(y, x.shape), -1, dim)


@writes(torch.sort)
@widened
def _sort(w: Writer, x: Value, dim: int, descending: bool, stable: bool) -> tuple[Value, Value]:
    def ordered(keys: Value) -> Value:
        return keys if descending else in_reverse_order(keys)

    keys = ordered(move_axis(x, dim, -1))
    results = [w.declare(Type(dtype, keys.dims)) for dtype in (keys.dtype, torch.int32)]
    values, order = (
        w.value(t, keys.dims) for t in w.ops("TOPK_V2", [keys, w.scalar(keys.shape[-1])], results)
    )
    return move_axis(ordered(values), -1, dim), move_axis(cast(order, torch.int64), -1, dim)


RULES[torch.complex] = lambda w, real, imag: (real, imag)
RULES[torch.real] = lambda w, z: w.tensor(z)[0]
RULES[torch.imag] = lambda w, z: w.tensor(z)[1]


@writes(torch.fft.rfft)
def _rfft(w: Writer, x: Value, n: Dim, dim: int) -> list[Value] | None:
    if not isinstance(n, int) or n < 2 or n.bit_count() != 1:
        return None
    x = with_length(move_axis(x, dim, -1), x.ndim - 1, n)
    rows, bins = product(x.shape[:-1]), n // 2 + 1
    like = Type(torch.complex64, [rows, 1, bins])
    spectrum = w.op("RFFT2D", T.reshape(x, [rows, 1, n]), w.ints([1, n]), like=like)
    parts = (w.op(part, spectrum, like=Type(x.dtype, spectrum.dims)) for part in ("REAL", "IMAG"))
    return [move_axis(T.reshape(part, [*x.shape[:-1], bins]), -1, dim) for part in parts]
