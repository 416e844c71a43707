"""Records the calls of `_runtime/quantization.py`, and reads their arguments.

An integer op is its float op between such calls, so every pass and writer can handle it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridge._builder import vocabulary
from bridge._builder.graph.constants import as_stored, literal
from bridge._builder.graph.nodes import Constant, Kind, Results, Value, map_nodes, nodes_in
from bridge._builder.graph.sizes import with_rank
from bridge._builder.recorder.record import T, call
from bridge._runtime import gradients, quantization
from bridge._runtime.fixed_point import fixed_point
from bridge._runtime.fixed_point.kernel import parsed

QUANTIZED_DTYPES = (torch.int8, torch.uint8, torch.int16)
_ROUNDED = (quantization.dequantize, quantization.fake_quantize, quantization.fake_quantize_range)


class Grid(quantization.Grid):
    @property
    def operands(self) -> tuple[Value, Value | None]:
        return literal(self.scale, torch.float32), literal(self.zero, self.dtype) if self.zero else None

    def quantize(self, x: Value, ties: str = "any") -> Value:
        return call(quantization.quantize, x, *self.operands, levels_of(self.dtype), ties=ties)

    def dequantize(self, q: Value) -> Value:
        return dequantize(q, *self.operands)


def levels_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def grid_of(node: Value) -> Grid | None:
    """Of a `quantize`, `dequantize` or `fake_quantize` of float32, if runtimes can take it."""
    if node.op not in (quantization.quantize, quantization.dequantize, quantization.fake_quantize):
        return None
    x, scale, zero, *levels = node.args
    floats, dtype = (x, quantization.LEVELS[levels[0]].dtype) if levels else (node, x.dtype)
    if floats.dtype != torch.float32 or dtype not in QUANTIZED_DTYPES or x.dims != node.dims:
        return None
    if not all(isinstance(p, Constant) and p.static_numel == 1 for p in (scale, zero) if p is not None):
        return None
    step, offset = scale.tensor.item(), 0 if zero is None else zero.tensor.item()
    limits = torch.iinfo(dtype)
    fits = offset == 0 if limits.bits == 16 else offset % 1 == 0 and limits.min <= offset <= limits.max
    fills = levels in ([], [levels_of(dtype)])
    return Grid(dtype, step, int(offset)) if fits and fills and 0 < step < torch.inf else None


def picked(q: Value, pick: Callable[[Value], Value]) -> Value:
    """`pick` only chooses among its floats. Between the steps of `q`'s own grid, writers keep it integer."""
    grid = grid_of(q) if q.op is quantization.quantize else None
    if q.op is quantization.requantize and isinstance(zero := q.args[2], Constant | None):
        grid = Grid(q.dtype, q.kwargs["units"][1], 0 if zero is None else int(zero.tensor))
    grid = grid or Grid(q.dtype, 1.0, 0)
    return grid.quantize(pick(grid.dequantize(q)), "even")


def dequantize(q: Value, scale: Value, zero: Value | None = None) -> Value:
    """If a `quantize` made `q`, gradients pass straight through both."""
    source, moves = q, list[Value]()
    while source.op in vocabulary.VIEWS and isinstance(source.args[0], Value):
        source, moves = source.args[0], [source, *moves]
    grid = as_stored(scale), zero
    if source.op is not quantization.quantize or (moves and (scale.dims or source.args[1].dims)):
        return call(quantization.dequantize, as_stored(q), *grid)
    x, *first, levels = source.args
    # A weight is rounded on the grid that its layer reads, even if the file stores that grid twice.
    same = all(a is b or (isinstance(x, Constant) and _equal(a, b)) for a, b in zip(first, grid, strict=True))
    made = x.args[0] if x.op is torch.permute else x
    if made.op is fixed_point and parsed(made.args[3]).output == grid_of(source):
        y = x
    else:
        y = call(quantization.fake_quantize, x, *(grid if same else first), levels, **source.kwargs)
    for move in moves:
        y = call(move.op, y, *move.args[1:])
    if same:
        return y
    slope = T.detach(scale) / call(torch.Tensor.to, first[0], scale.dtype)
    return call(gradients.with_slope, call(quantization.dequantize, q, *grid), y, slope)


def _equal(a: Value | None, b: Value | None) -> bool:
    known = isinstance(a, Constant) and isinstance(b, Constant) and a.type == b.type
    return known and a.tensor.tolist() == b.tensor.tolist()  # type: ignore[union-attr]


def fake_quantize_nudged(x: Value, low: Value, high: Value, bits: int, narrow: bool, form: str) -> Value:
    """TensorFlow's and TFLite's FakeQuant, whose range moves until zero is one of its levels."""
    start, end = fixed(low), fixed(high)
    first, last, empty = float(narrow), 2.0**bits - 1, T.eq(start, 0.0) & T.eq(end, 0.0)
    step = (end - start) / (last - first)
    zero = T.where(empty, first, T.floor(T.clamp(first - start / step, first, last) + 0.5))
    ends = [(level - zero) * step for level in (last, first)]
    ends = [_following(nudged, given) for nudged, given in zip(ends, (high, low), strict=True)]
    inverse = T.where(empty, 1.0, (last - first) / (end - start))
    return fake_quantize_range(x, *ends, inverse, T.where(empty, 1.0, step), form=form)


def fake_quantize_range(x: Value, *grid: Value, **options: Any) -> Value:
    """A weight is all that `state_dict()` holds of this call, unless its range trains."""
    if isinstance(x, Constant):
        grid = tuple(literal(p.tensor) if isinstance(p, Constant) else p for p in grid)
    return call(quantization.fake_quantize_range, x, *grid, **options)


def fixed(x: Value) -> Value:
    """`x` without a gradient. What is computed from it is folded, unless it trains."""
    return x if isinstance(x, Constant) and x.kind < Kind.FROZEN else T.detach(x)


def _following(y: Value, x: Value) -> Value:
    return y if fixed(x) is x else call(gradients.with_slope, y, x, literal(1.0, y.dtype))


def quantized_parts(x: Value) -> tuple[Constant, Constant] | None:
    """The int8 values and the scale, if `x` is a symmetric `dequantize` of constants."""
    return x.args[:2] if x.op is quantization.dequantize and follows_its_layer(x) else None


def is_quantized_weight(x: Value) -> bool:
    return x.op in _ROUNDED and isinstance(x.args[0], Constant) and x.args[0].dims == x.dims


def follows_its_layer(x: Value) -> bool:
    """Whether `x` is a quantised weight of a kind that is stored the way its layer reads it."""
    if not is_quantized_weight(x):
        return False
    if x.op is quantization.fake_quantize_range:
        return True
    values, scale, zero, *levels = x.args
    dtype = quantization.LEVELS[levels[0]].dtype if levels else values.dtype
    return dtype == torch.int8 and zero is None and isinstance(scale, Constant)


def rearranged(x: Value, values: Callable[[Value], Value], grid: Callable[[Value], Value]) -> Value:
    """A quantised weight, with one function applied to its values and the other to each part of its grid."""
    rest = (grid(part) if isinstance(part, Value) else part for part in x.args[1:])
    return call(x.op, values(x.args[0]), *rest, **x.kwargs)


def permuted(weight: Value, dims: Sequence[int]) -> Value:
    """A quantised weight, made from permuted parts."""

    def moved(part: Value) -> Value:
        return T.permute(T.reshape(part, with_rank(part.shape, weight.ndim)), dims)

    keeps_scalars = weight.op is quantization.fake_quantize_range
    return rearranged(weight, moved, lambda part: part if keeps_scalars and not part.ndim else moved(part))


def rounded_last(x: Value) -> Value:
    """If `x` only rearranges one weight that is rounded on one grid, the same with the rounding last."""
    first, *others = _sources(x)
    if others or first.op is quantization.dequantize or not follows_its_layer(first):
        return x
    if any(part.static_numel != 1 or part.ndim > x.ndim for part in first.inputs[1:]):
        return x

    def unrounded(y: Value) -> Value:
        return y.args[0] if y is first else call(y.op, map_nodes(y.args[0], unrounded), *y.args[1:])

    return rearranged(first, lambda _: unrounded(x), lambda part: part)


def _sources(x: Any) -> set[Any]:
    moved = x.op in (*vocabulary.VIEWS, torch.cat) and not isinstance(x.args[0], Results)
    return set().union(*map(_sources, nodes_in(x.args[0]))) if moved else {x}
