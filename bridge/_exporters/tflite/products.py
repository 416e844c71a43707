"""TFLite for linear layers, matrix products and einsum."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bridge._builder import Constant, Dim, F, T, Value, call
from bridge._builder.graph.constants import as_stored
from bridge._builder.graph.nodes import Type
from bridge._builder.graph.sizes import product
from bridge._builder.operations.indexing import slice_axis
from bridge._builder.operations.special_calls import plain_attention
from bridge._builder.operations.tensors import along, cast, dequantize, full, move_axis, reduce
from bridge._exporters.tflite import weights
from bridge._exporters.tflite.elementwise import common_shape
from bridge._exporters.tflite.writer import RULES, Writer, spelled, writes
from bridge._runtime import int8, integer

ROUNDINGS = (int8.round_rows, int8.round_rows_asymmetric)
_MOST_AXES = 5
_EXACT_TERMS = 2**24 // 255**2


@writes(functional.linear)
def _linear(w: Writer, x: Value, weight: Value, bias: Value | None) -> Value:
    options: dict[str, Any] = {"keepNumDims": 2 != x.ndim <= _MOST_AXES}
    operands: list[Any] = [x, weight, bias if bias is None or bias.dims == weight.shape[:1] else None]
    if _rounds_rows(x) and (integers := weights.hybrid(weight, channel_axis=0)):
        options["asymmetricQuantizeInputs"] = x.op is int8.round_rows_asymmetric
        operands[:2] = x.args[0], integers
    if x.ndim <= _MOST_AXES:
        y = w.op("FULLY_CONNECTED", *operands, **options)
    else:
        rows = T.reshape(operands[0], [product(x.shape[:-1]), x.shape[-1]])
        y = w.op(
            "FULLY_CONNECTED",
            rows,
            *operands[1:],
            like=Type(x.dtype, [rows.shape[0], weight.shape[0]]),
            **options,
        )
        y = T.reshape(y, [*x.shape[:-1], weight.shape[0]])
    return y if bias is operands[2] else y + bias


def _rounds_rows(x: Value) -> bool:
    return x.op in ROUNDINGS and [axis % x.ndim for axis in x.args[1]] == [x.ndim - 1]


@writes(int8.linear)
@spelled
def _int8_linear(x: Value, weight: Value, scale: Value, bias: Value | None) -> Value:
    return F.linear(call(int8.round_rows, x, [-1]), dequantize(weight, scale[:, None]), bias)


@writes(torch.matmul)
def _matmul(w: Writer, a: Value, b: Value) -> Value:
    if a.ndim == 1 or b.ndim == 1:
        return (a @ b[:, None])[..., 0] if b.ndim == 1 else (a[None] @ b)[..., 0, :]
    if not a.dtype.is_floating_point:
        return T.sum(a[..., None] * b[..., None, :, :], [-2])
    if max(a.ndim, b.ndim) > _MOST_AXES:
        batch = common_shape(a.shape[:-2], b.shape[:-2])
        a, b = (
            T.reshape(T.broadcast_to(x, [*batch, *x.shape[-2:]]), [product(batch), *x.shape[-2:]])
            for x in (a, b)
        )
        return T.reshape(a @ b, [*batch, a.shape[1], b.shape[2]])
    flipped = move_axis(b, -1, -2)
    adjoint = b.op is torch.permute and flipped is b.args[0]
    return w.op("BATCH_MATMUL", a, flipped if adjoint else b, like=Type(a.dtype, w.node.dims), adjY=adjoint)


def centred(integers: Value, zero: Value) -> Value:
    return cast(as_stored(integers), torch.float32) - cast(zero, torch.float32)


def sums_exactly(weight: Value, zero: Value, axis: int) -> bool:
    """Whether float32 holds every sum along `axis` of the weight times centred 8-bit integers."""
    if not (isinstance(weight, Constant) and isinstance(zero, Constant)):
        return int(weight.shape[axis]) <= _EXACT_TERMS
    return bool(((weight.tensor.long() - zero.tensor.long()).abs().sum(axis) * 255 <= 2**24).all())


@writes(integer.integer_matmul)
@spelled
def _integer_matmul(a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
    """TFLite's integer products round their results, so this is done in floats, in parts that are exact."""
    axis = max(b.ndim - 2, 0)
    size, exact = int(b.shape[axis]), sums_exactly(b, b_zero, axis)
    a, b = centred(a, a_zero), centred(b, b_zero)
    step = max(size, 1) if exact else _EXACT_TERMS
    parts = [a[..., i : i + step] @ slice_axis(b, axis, i, i + step) for i in range(0, max(size, 1), step)]
    return functools.reduce(T.add, (cast(part, torch.int32) for part in parts))


@writes(integer.dynamic_quantize)
@spelled
def _dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    axes = range(x.ndim)
    low, high = T.minimum(reduce(torch.amin, x, axes, False), 0.0), T.relu(reduce(torch.amax, x, axes, False))
    scale = T.where(high > low, (high - low) / 255.0, 1.0)
    zero = T.round(T.clamp(-low / scale, 0.0, 255.0))
    return cast(T.clamp(T.round(x / scale) + zero, 0.0, 255.0), torch.uint8), scale, cast(zero, torch.uint8)


RULES[functional.scaled_dot_product_attention] = spelled(plain_attention)


@writes(torch.einsum)
@spelled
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
