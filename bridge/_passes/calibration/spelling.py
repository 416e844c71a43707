"""Spells a float program in the calls that have integer forms, with as few results to round as it can.

Before: `batch_norm(conv(x, w)) / 2`, or `gru(x)`. After: `conv(x, w * gain, shift)`, or a `Scan`.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Constant, Kind, Node, T, Value, call, vocabulary
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.graph.nodes import Results, map_nodes
from bridge._builder.graph.sizes import with_rank
from bridge._builder.lowering import decomposed
from bridge._builder.lowering.recurrent_loops import as_loops
from bridge._builder.operations import recurrent, windows
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.tensors import along, full, move_axis
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._calls import LstmCall
from bridge._passes.calibration.forms import LAYERS, Kept, is_float
from bridge._runtime import int8, precision, quantization, recurrent_ops, small_inputs

_DECOMPOSED: tuple[Any, ...] = (functional.layer_norm, functional.group_norm, functional.batch_norm)
_DECOMPOSED += (torch.matmul, torch.einsum, functional.scaled_dot_product_attention, int8.linear)
_DECOMPOSED += (functional.silu, precision.gelu, small_inputs.pool, torch.clone)


def spelled(program: Program, kept: Kept, fuses: bool) -> Program:
    while True:
        speller = _Speller(program, kept, fuses)
        program = rewrite(program, speller.rule)
        if not speller.changed:
            return program


class _Speller:
    def __init__(self, program: Program, kept: Kept, fuses: bool) -> None:
        self._kept, self._fuses, self.changed = kept, fuses, False
        reads = (x for node in program.body.walk() if node.op is not Tensor.size for x in node.inputs)
        self._readers = Counter([*program.body.results, *reads])

    def rule(self, rewriter: Rewriter, node: Node) -> Any:
        if node in self._kept or isinstance(node.args[0], Results):
            return None
        if node.op in recurrent.CALLS:
            result = _recurrent(node.op, rewriter.new(node.args), rewriter.new(node.kwargs), self._fuses)
        elif node.op in _SPELLINGS and any(map(is_float, [node, *node.inputs])):
            result = _SPELLINGS[node.op](*rewriter.new(node.args), **node.kwargs)
        else:
            return None
        if self._follows_layer(node.args[0]) and (affine := _affine(node)):
            result = _first(_into_layer(rewriter.new(node.args[0]), *affine), result)
        self.changed |= result is not None
        return result

    def _follows_layer(self, x: Any) -> bool:
        if self._readers[x] != 1 or x.op is None or x in self._kept:
            return False
        return self._follows_layer(x.args[0]) if x.op is torch.permute else x.op in LAYERS


def _first(*results: Any) -> Any:
    return next((result for result in results if result is not None), None)


def _affine(node: Node) -> tuple[Value, Value] | None:
    """The gain and the shift that `node` applies to its first operand, if they are constants."""
    x, *rest = node.args
    if not all(isinstance(part, Constant) for part in rest) or getattr(node, "dims", None) != x.dims:
        return None
    if node.op is functional.batch_norm:
        mean, var, weight, bias = rest
        gain = weight / T.sqrt(var + node.kwargs["eps"])
        return along(gain, 1, x.ndim), along(bias - mean * gain, 1, x.ndim)
    if node.op is torch.mul:
        return rest[0], literal(0.0)
    return (literal(1.0), rest[0]) if node.op is torch.add else None


def _into_layer(y: Value, *affine: Any) -> Value | None:
    """`y * gain + shift` as one layer, if they vary only along its channels."""
    if y.dims is None:
        return None
    parts = [T.reshape(part, with_rank(part.shape, y.ndim)) for part in affine]
    if y.op is torch.permute:
        inverse = [y.args[1].index(axis) for axis in range(y.ndim)]
        inner = _into_layer(y.args[0], *(T.permute(part, inverse) for part in parts))
        return None if inner is None else T.permute(inner, y.args[1])
    axis = -1 if y.op is functional.linear else 1
    if y.op not in LAYERS or any(part.static_numel != part.shape[axis] for part in parts):
        return None
    x, weight, bias, *rest = y.args
    transposed = y.op in vocabulary.TRANSPOSED_CONVS
    is_stored = isinstance(weight, Constant) and isinstance(bias, Constant | None)
    if not is_stored or (transposed and rest[3] > 1):
        return None
    gain, shift = (part.tensor.reshape(-1).expand(y.shape[axis]) for part in parts)
    filters = weight.tensor * gain.reshape(-1, *[1] * (weight.ndim - 1 - transposed))
    offset = shift + (0 if bias is None else bias.tensor * gain)
    name = f"{weight.name}_bias" if bias is None else bias.name
    return call(
        y.op, x, Constant(filters, weight.name, weight.kind), Constant(offset, name, weight.kind), *rest
    )


def _recurrent(op: Any, args: Any, kwargs: Any, fuses: bool) -> Any:
    """One forward LSTM for each direction that the integer op can express, and otherwise a loop."""
    a = given = recurrent.CALLS[op](*args, **kwargs)
    for field in (field for field in recurrent.MATRICES if getattr(a, f"{field}_scale", None)):
        floats = [_floats(recurrent.float_weight(a, field, d)) for d in range(len(a.w_hh))]
        unused = {name: None for name in (f"{field}_scale", f"{field}_zero") if name in a._fields}
        a = a._replace(**{field: floats}, **unused, compute="float")
    if op is recurrent_ops.gru or not fuses or not _is_fusable(a):
        return as_loops(a)
    if a is given and len(a.w_hh) == 1 and not a.reverse and a.gates != "igo":
        return None
    ys, hs, cs = zip(*(_one_direction(a, d) for d in range(len(a.w_hh))), strict=True)
    return T.cat(ys, -1), T.cat(hs), T.cat(cs)


def _lists(a: LstmCall) -> dict[str, Any]:
    return {field: value for field, value in a._asdict().items() if isinstance(value, tuple | list)}


def _is_fusable(a: Any) -> bool:
    plain = all([f.name for f in functions] == ["sigmoid", "tanh", "tanh"] for functions in a.functions)
    stored = all(isinstance(x, Constant) for tensors in _lists(a).values() for x in tensors)
    if a.peephole and a.w_proj:  # LiteRT's kernel misreads these together
        return False
    return (
        plain and stored and a.lengths is None and a.mask is None and a.gate_clip <= 0 and a.norm_eps <= 1e-8
    )


def _one_direction(a: Any, d: int) -> tuple[Value, Value, Value]:
    flipped = [0] if a.reverse or d else []
    changes = {field: [tensors[d]] for field, tensors in _lists(a).items()}
    if a.gates == "igo":  # the op keeps the forget gate, and sigmoid(-z) = 1 - sigmoid(z)
        for field in changes.keys() & {"w_ih", "w_hh", "bias", "peephole"}:
            first, *rest = chunk(changes[field][0], 0, 2 if field == "peephole" else 3)
            changes[field] = [T.cat([-first, *rest])]
    for field in ("h0", "c0"):
        changes[field] = None if (state := getattr(a, field)) is None else state[d][None]  # type: ignore[assignment]
    a = a._replace(**changes, x=T.flip(a.x, flipped), reverse=False, gates=a.gates.replace("igo", "fgo"))
    y, h, c = recurrent.record(recurrent_ops.lstm, a._replace(activations="sigmoid tanh tanh"))
    return T.flip(y, flipped), h, c


def _floats(x: Value) -> Value:
    """A quantised weight as the floats that it stands for."""
    if x.op not in vocabulary.QUANTIZATION or not all(isinstance(part, Constant) for part in x.inputs):
        return x
    tensor = x.op(*map_nodes(x.args, lambda part: part.tensor), **x.kwargs)
    return Constant(tensor, x.args[0].name, Kind.WEIGHT)


def _unrounded(op: Any, x: Value, *grid: Any, **options: Any) -> Value | None:
    """Training with rounded activations has taught the model to count on their limits."""
    if isinstance(x, Constant):
        y = _floats(call(op, x, *grid, **options))
        return y if isinstance(y, Constant) else None
    if op is quantization.dequantize or any(getattr(p, "static_numel", 1) != 1 for p in grid):
        return None
    ends = _floats(call(op, Constant(torch.tensor([-1e30, 1e30]), "ends", Kind.WEIGHT), *grid, **options))
    return T.clamp(x, *ends.tensor.flatten().tolist()) if isinstance(ends, Constant) else None


def _div(a: Value, b: Value, rounding_mode: str | None) -> Value | None:
    if rounding_mode:
        return None
    if isinstance(b, Constant):
        return a * T.reciprocal(b)
    if b.op is torch.sqrt:
        return a * T.rsqrt(b.args[0])
    if a.op is torch.exp and b.op is torch.sum and b.args[0] is a and len(b.args[1]) == 1 and b.args[2]:
        x = a.args[0]
        centred = x.op is torch.sub and x.args[1] is T.amax(x.args[0], *b.args[1:])
        return T.softmax(x.args[0] if centred else x, b.args[1][0])
    return None


def _cast(x: Value, like: Any) -> Value | None:
    if getattr(like, "dtype", like) != torch.float32:
        return T.ne(x, 0.0) if like is torch.bool else None
    if x.dtype in (torch.int8, torch.uint8):
        return call(quantization.dequantize, x, literal(1.0)) if not isinstance(x, Constant) else None
    return T.where(x, literal(1.0), 0.0) if x.dtype == torch.bool else x if x.dtype == torch.float32 else None


def _masked(x: Value, mask: Value) -> Value | None:
    """A product with ones and zeros only picks, and so needs no rounding."""
    is_mask = mask.op is torch.where and list(map(number_in, mask.args[1:])) == [1, 0]
    return T.where(mask.args[0], x, 0.0) if is_mask and not any(part.ndim for part in mask.args[1:]) else None


def _along_last(op: Any, x: Value, dim: int) -> Value | None:
    return None if dim in (-1, x.ndim - 1) else move_axis(op(move_axis(x, dim, -1), -1), -1, dim)


def _average_pool(x: Value, kernel: Any, stride: Any, padding: Any, count_include_pad: bool) -> Value | None:
    if any(padding):
        same = windows.same_pads(x.shape[2:], kernel, stride, [1] * len(kernel)) == [(p, p) for p in padding]
        op, fits = vocabulary.AVERAGE_POOLS[x.ndim - 3], same or count_include_pad
        return None if fits else decomposed(op, x, kernel, stride, padding, count_include_pad=False)
    # Unlike a pool, a mean has a range of its own.
    return T.mean(x, list(range(2, x.ndim)), True) if tuple(kernel) == x.shape[2:] else None


def _transposed_conv(x: Value, *args: Any) -> Value | None:
    *_, padding, extra, groups, dilation = args
    fits = groups == 1 and set(dilation) == {1} and all(map(int.__le__, extra, padding))
    return None if fits else decomposed(vocabulary.TRANSPOSED_CONVS[x.ndim - 3], x, *args)


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    **{op: partial(decomposed, op) for op in _DECOMPOSED},
    **{op: partial(_unrounded, op) for op in (quantization.fake_quantize, quantization.fake_quantize_range)},
    quantization.dequantize: partial(_unrounded, quantization.dequantize),
    **dict.fromkeys(int8.ROUNDINGS.values(), lambda x, dims: x),
    **dict.fromkeys(vocabulary.CASTS, _cast),
    **dict.fromkeys(vocabulary.AVERAGE_POOLS, _average_pool),
    **dict.fromkeys(vocabulary.TRANSPOSED_CONVS, _transposed_conv),
    torch.add: lambda a, b: None,  # it may go into a layer, as a product may
    torch.mul: lambda a, b: _first(_masked(a, b), _masked(b, a)),
    **{op: partial(_along_last, op) for op in (torch.softmax, torch.log_softmax)},
    precision.log_softmax: T.log_softmax,
    torch.sub: lambda a, b: a + -b if isinstance(b, Constant) else None,
    torch.div: _div,
    torch.neg: lambda x: x * -1.0,
    torch.pow: lambda x, exponent: x * x if number_in(exponent) == 2 else None,
    torch.reciprocal: lambda x: T.rsqrt(x.args[0]) if x.op is torch.sqrt else None,
    **dict.fromkeys((torch.isnan, torch.isinf), lambda x: full(x.shape, False, torch.bool)),
}
