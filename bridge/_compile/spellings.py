"""The torch calls that cells are written with, in the builder's vocabulary.

Each function takes the call's own arguments. One that does not fit raises, and the call stays as it is.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import F, Size, T, Value
from bridge._builder.operations import indexing, tensors


def _dims(*dims: Any) -> Sequence[Any]:
    return dims[0] if len(dims) == 1 and isinstance(dims[0], tuple | list) else dims


def transposed(x: Value, dim0: int, dim1: int) -> Value:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return T.permute(x, order)


def _split(x: Value, size: Any, dim: int = 0) -> list[Value]:
    return indexing.split(x, dim, [size] * (x.shape[dim] // size) if isinstance(size, int) else size)


def _getitem(x: Any, key: Any) -> Any:
    if not isinstance(x, Value):
        return x[key]
    parts = key if isinstance(key, tuple) else [key]
    if not all(part in (None, ...) or type(part) in (int, slice, Size) for part in parts):
        raise TypeError("only basic indexing is followed")
    return x[key]


def _attribute(x: Value, name: str) -> Any:
    return {"T": lambda: T.permute(x, list(reversed(range(x.ndim)))), "mT": lambda: transposed(x, -1, -2)}[
        name
    ]()


def _lstm_cell(x: Value, state: Any, w_ih: Value, w_hh: Value, b_ih: Any = None, b_hh: Any = None) -> Any:
    i, f, g, o = indexing.chunk(F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh), 1, 4)
    c = T.sigmoid(f) * state[1] + T.sigmoid(i) * T.tanh(g)
    return T.sigmoid(o) * T.tanh(c), c


def _gru_cell(x: Value, h: Value, w_ih: Value, w_hh: Value, b_ih: Any = None, b_hh: Any = None) -> Value:
    from_x, from_h = (
        indexing.chunk(F.linear(x, w_ih, b_ih), 1, 3),
        indexing.chunk(F.linear(h, w_hh, b_hh), 1, 3),
    )
    reset, update = (T.sigmoid(from_x[i] + from_h[i]) for i in (0, 1))
    return (1.0 - update) * T.tanh(from_x[2] + reset * from_h[2]) + update * h


def _matmul(a: Value, b: Value) -> Value:
    return F.linear(a, T.permute(b, [1, 0])) if b.ndim == 2 and a.ndim >= 2 else a @ b


def _activation(record: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda x, inplace=False: record(x)  # calls that do work in place never get here


# By the name of the function in torch, torch.nn.functional or operator, or of the tensor's method.
_BY_NAME: dict[str, Callable[..., Any]] = {
    **{name: _activation(getattr(T, name)) for name in ("sigmoid", "tanh", "relu", "neg")},
    **{name: (lambda a, b, name=name: getattr(T, name)(a, b)) for name in ("add", "sub", "mul")},
    **dict.fromkeys(("truediv", "div"), lambda a, b: T.div(a, b)),
    **dict.fromkeys(("matmul", "mm"), _matmul),
    **dict.fromkeys(("clamp", "clip"), lambda x, min=None, max=None: T.clamp(x, float(min), float(max))),
    **dict.fromkeys(("reshape", "view"), lambda x, *shape: T.reshape(x, _dims(*shape))),
    **dict.fromkeys(("cat", "concat"), lambda parts, dim=0: T.cat(parts, dim)),
    "addmm": lambda bias, a, b: _matmul(a, b) + bias,
    "linear": lambda x, weight, bias=None: F.linear(x, weight, bias),
    "hardsigmoid": _activation(lambda x: T.clamp(x / 6.0 + 0.5, 0.0, 1.0)),
    "where": lambda condition, a, b: T.where(condition, a, b),
    "stack": lambda parts, dim=0: T.stack(parts, dim),
    "chunk": lambda x, chunks, dim=0: indexing.chunk(x, dim, chunks),
    "split": _split,
    "unbind": lambda x, dim=0: [T.select(x, dim, i) for i in range(x.shape[dim])],
    "select": lambda x, dim, index: T.select(x, dim, index),
    "getitem": _getitem,
    "unsqueeze": lambda x, dim: T.unsqueeze(x, dim),
    "squeeze": lambda x, dim: tensors.squeeze(x, [dim] if x.shape[dim] == 1 else []),
    "permute": lambda x, *dims: T.permute(x, [axis % x.ndim for axis in _dims(*dims)]),
    "transpose": transposed,
    "t": lambda x: transposed(x, 0, -1),
    "flip": lambda x, *dims: T.flip(x, _dims(*dims)),
    "contiguous": lambda x: x,
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
}

SPELLINGS: dict[Any, Callable[..., Any]] = {getattr: _attribute, **_BY_NAME}
for _namespace in (torch, functional, operator):
    SPELLINGS |= {vars(_namespace)[name]: rule for name, rule in _BY_NAME.items() if name in vars(_namespace)}
del SPELLINGS[operator.concat]
