"""Products of vectors, einsum and attention as products of matrices, and a determinant as one of pivots."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import common_shape, product
from bridge._builder.lowering.table import decomposes
from bridge._builder.lowering.widening import in_float32
from bridge._builder.operations.matrices import eliminate
from bridge._builder.operations.tensors import along, as_value, cast, full, reduce
from bridge._builder.recorder.record import T


@decomposes(torch.matmul)
def _matmul(a: Value, b: Value) -> Value | None:
    if b.ndim == 1:
        return (a @ b[:, None])[..., 0]
    return (a[None] @ b)[..., 0, :] if a.ndim == 1 else None


@decomposes(torch.det)
def _det(x: Value) -> Value:
    return T.prod(eliminate(x, x[..., :0])[1], -1)


@decomposes(functional.scaled_dot_product_attention)
@in_float32
def _attention(
    q: Value, k: Value, v: Value, bias: Value | None, is_causal: bool, scale: float | None
) -> Value:
    factor = T.rsqrt(as_value(q.shape[3], q.dtype)) if scale is None else scale
    scores = (q * factor) @ T.permute(k, [0, 1, 3, 2])
    if is_causal:
        scores = T.where(T.arange(k.shape[2]) <= T.arange(q.shape[2])[:, None], scores, -torch.inf)
    if bias is None:
        return T.softmax(scores, -1) @ v
    attends = T.amax(cast(bias > -torch.inf, torch.int32), [-1], True) > 0
    return T.where(attends, T.softmax(scores + bias, -1), 0.0) @ v


@decomposes(torch.einsum)
def _einsum(equation: str, *operands: Value) -> Value:
    inputs, output = equation.split("->")
    terms = inputs.split(",")
    x, letters = _without_repeats(operands[0], terms[0])
    for i, operand in enumerate(operands[1:], 1):
        x, letters = _contracted(
            x, letters, *_without_repeats(operand, terms[i]), output + "".join(terms[i + 1 :])
        )
    x, letters = _summed(x, letters, output)
    return T.permute(x, list(map(letters.index, output)))


def _without_repeats(x: Value, letters: str) -> tuple[Value, str]:
    """A letter that an operand repeats takes a diagonal."""
    for axis in reversed(range(len(letters))):
        if (first := letters.index(letters[axis])) != axis:
            a, b = (along(T.arange(x.shape[i]), i, x.ndim) for i in (first, axis))
            x = T.sum(T.where(T.eq(a, b), x, full([], 0, x.dtype)), [axis])
            letters = letters[:axis] + letters[axis + 1 :]
    return x, letters


def _summed(x: Value, letters: str, kept: str) -> tuple[Value, str]:
    axes = [axis for axis, letter in enumerate(letters) if letter not in kept]
    return reduce(torch.sum, x, axes, False), "".join(letter for letter in letters if letter in kept)


def _contracted(a: Value, first: str, b: Value, second: str, kept: str) -> tuple[Value, str]:
    (a, first), (b, second) = _summed(a, first, kept + second), _summed(b, second, kept + first)
    size: dict[str, Dim] = dict(zip(first + second, a.shape + b.shape, strict=True))
    shared = [letter for letter in first if letter in second]
    size |= {c: common_shape([a.shape[first.index(c)]], [b.shape[second.index(c)]])[0] for c in shared}
    batch, inner = ([c for c in shared if (c in kept) == wanted] for wanted in (True, False))
    rows, columns = ([c for c in letters if c not in shared] for letters in (first, second))

    def matrices(x: Value, letters: str, groups: Sequence[list[str]]) -> Value:
        x = T.broadcast_to(x, [size[c] for c in letters])
        x = T.permute(x, [letters.index(c) for group in groups for c in group])
        return T.reshape(x, [product(size[c] for c in group) for group in groups])

    y = matrices(a, first, (batch, rows, inner)) @ matrices(b, second, (batch, inner, columns))
    return T.reshape(y, [size[c] for c in batch + rows + columns]), "".join(batch + rows + columns)
