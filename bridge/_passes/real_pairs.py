"""Spells complex arithmetic on real and imaginary parts, for formats that have no complex tensors.

Afterwards a complex value exists only as `complex(re, im)` going into an FFT, or as an FFT's result going
into `real` and `imag`.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from bridge._builder import Node, T, Value, call, vocabulary
from bridge._builder.graph.constants import is_zero
from bridge._builder.graph.nodes import map_nodes
from bridge._builder.operations.tensors import cast, full
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._errors import BridgeError

Pair = tuple[Value, Value]

# These treat the two parts alike.
_LINEAR = (
    *(*vocabulary.VIEWS, torch.clone, torch.cat, torch.stack, torch.tile, torch.flip, torch.gather),
    *(torch.add, torch.sub, torch.neg, torch.sum, torch.mean, torch.cumsum, torch.where),
    *(torch.scatter, torch.index_put, torch.nn.functional.pad),
)


def with_real_pairs(program: Program) -> Program:
    if any(map(_is_complex, (*program.body.params, *program.body.results))):
        raise BridgeError(
            "complex inputs, outputs and state cannot be exported; cut the graph at real tensors"
        )
    return rewrite(program, _lower) if any(map(_is_complex, program.body.walk())) else program


def _is_complex(x: Any) -> bool:
    return isinstance(x, Value) and x.dtype.is_complex


def _parts(x: Value) -> Pair:
    return (T.real(x), T.imag(x)) if x.dtype.is_complex else (x, full(x.shape, 0.0, x.dtype))


def _joined(real: Value, imag: Value) -> Value:
    shape = (real + imag).shape
    return T.complex(T.broadcast_to(real, shape), T.broadcast_to(imag, shape))


def _lower(rewriter: Rewriter, node: Node) -> Any:
    op = node.op
    if (
        op in (torch.real, torch.imag)
        or isinstance(op, type)
        or not any(map(_is_complex, (node, *node.inputs)))
    ):
        return None
    if op is operator.getitem and not isinstance(node.args[0], Value):
        raise BridgeError(f"the complex result of {node.label!r} cannot be exported")
    args = rewriter.new(node.args)
    if op is torch.complex:
        return _joined(*args)
    if op is Tensor.size:
        return None
    if op in vocabulary.FFTS:
        return call(op, args[0] if op is torch.fft.rfft else _joined(*_parts(args[0])), *args[1:])
    if op is torch.nn.functional.pad and args[3]:
        return _joined(call(op, T.real(args[0]), *args[1:]), call(op, T.imag(args[0]), *args[1:3]))
    if op in _LINEAR:
        halves = (map_nodes(args, lambda x, i=i: _parts(x)[i] if _is_complex(x) else x) for i in (0, 1))  # type: ignore[misc]
        return _joined(*(call(op, *half, **node.kwargs) for half in halves))
    if op in vocabulary.CASTS and isinstance(node, Value):
        return _joined(*(cast(part, node.dtype.to_real()) for part in _parts(args[0])))
    if op not in _RULES:
        raise BridgeError(
            f"{getattr(op, '__name__', op)} at {node.label!r} cannot be exported on complex values"
        )
    result = _RULES[op](*map(_parts, args))
    return _joined(*result) if isinstance(result, tuple) else result


def _product(times: Any) -> Any:
    def rule(a: Pair, b: Pair) -> Pair:
        if is_zero(b[1]):
            return times(a[0], b[0]), times(a[1], b[0])
        if is_zero(a[1]):
            return times(a[0], b[0]), times(a[0], b[1])
        return times(a[0], b[0]) - times(a[1], b[1]), times(a[0], b[1]) + times(a[1], b[0])

    return rule


def _divide(a: Pair, b: Pair) -> Pair:
    norm = b[0] * b[0] + b[1] * b[1]
    return (a[0] * b[0] + a[1] * b[1]) / norm, (a[1] * b[0] - a[0] * b[1]) / norm


def _magnitude(z: Pair) -> Value:
    return T.sqrt(z[0] * z[0] + z[1] * z[1])


_RULES = {
    torch.mul: _product(T.mul),
    torch.matmul: _product(T.matmul),
    torch.div: _divide,
    torch.abs: _magnitude,
    torch.exp: lambda z: (T.exp(z[0]) * T.cos(z[1]), T.exp(z[0]) * T.sin(z[1])),
    torch.log: lambda z: (T.log(_magnitude(z)), T.atan2(z[1], z[0])),
    torch.eq: lambda a, b: T.eq(a[0], b[0]) & T.eq(a[1], b[1]),
}
