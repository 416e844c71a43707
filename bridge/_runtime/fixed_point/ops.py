"""Each integer op twice: on real numbers, and as LiteRT's reference kernel computes it.

An exact form takes the result's grid and `Operand`s. Its result is less the zero point, and not yet clamped.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge._runtime.fixed_point import arithmetic as fixed
from bridge._runtime.fixed_point import layers, tables
from bridge._runtime.fixed_point.arithmetic import halved, product, rescaled
from bridge._runtime.fixed_point.generic import cast, constant, lookup, scan, wide
from bridge._runtime.fixed_point.kernel import Kernel, Operand, bounds
from bridge._runtime.quantization import Grid

Ints = Sequence[Any]  # a size may be a symbol


class Forms(NamedTuple):
    floats: Callable[..., Any]
    exact: Callable[..., Any]


def _on_one_scale(a: Operand, b: Operand, bits: int) -> tuple[Any, Any, float]:
    step = 2 * max(a.scale, b.scale)
    return (
        rescaled(a.centred << bits, a.scale / step),
        rescaled(b.centred << bits, b.scale / step),
        step / 2**bits,
    )


def _sum(op: Any, y: Grid, a: Operand, b: Operand, pot_scale_int16: bool = True) -> Any:
    are_bytes = y.dtype.itemsize == a.q.dtype.itemsize == b.q.dtype.itemsize == 1
    if are_bytes and (form := _linear_form(op, y, *(Grid(x.q.dtype, *x[1:]) for x in (a, b)))):
        first, second, offset, shift = form
        total = cast(a.q, torch.int32) * first + cast(b.q, torch.int32) * second
        return ((total + offset) >> shift) - y.zero
    shifts = [math.log2(y.scale / x.scale) for x in (a, b)]
    are_powers = all(abs(p - round(p)) < 1e-3 for p in (math.log2(y.scale), *shifts))
    if y.dtype == torch.int16 and pot_scale_int16 and are_powers and round(min(shifts)) == 0:
        return op(*(halved(x.centred, round(shift)) for x, shift in zip((a, b), shifts, strict=True)))
    return _rescaled_sum(op, y, a, b)


def _rescaled_sum(op: Any, y: Grid, a: Operand, b: Operand) -> Any:
    left, right, step = _on_one_scale(a, b, 15 if y.dtype == torch.int16 else 20)
    return rescaled(op(left, right), step / y.scale)


@lru_cache(maxsize=1024)
def _linear_form(op: Any, y: Grid, a: Grid, b: Grid) -> tuple[int, ...] | None:
    """Two factors, an offset and a shift that give the kernel's sum of every pair of bytes in fewer steps."""
    p, q, limits = tables.every(a.dtype)[:, None], tables.every(b.dtype), torch.iinfo(y.dtype)
    levels = _rescaled_sum(op, y, Operand(p, *a[1:]), Operand(q, *b[1:])) + y.zero
    shift, low, high = 31 - int(levels.abs().max() + 2).bit_length(), limits.min, limits.max
    if max(a.scale, b.scale) > y.scale * 2**10:
        return None
    # A saturated result is bounded on one side only, and by int32 on the other.
    least = torch.where(levels > low, levels.clamp(max=high) << shift, -(2**31))
    beyond = torch.where(levels < high, (levels.clamp(min=low) + 1) << shift, 2**31)
    first, second = round(a.scale / y.scale * 2**shift), round(op(0, 1).item() * b.scale / y.scale * 2**shift)
    for i, j in itertools.product((0, 1, -1, 2, -2), repeat=2):
        sums = p * (first + i) + q * (second + j)
        if (offset := int((least - sums).max())) < (beyond - sums).min() and abs(offset) < 2**31:
            return first + i, second + j, offset, shift
    return None


def _squared_difference(y: Grid, a: Operand, b: Operand) -> Any:
    left, right, step = _on_one_scale(a, b, 7)
    return rescaled((left - right) * (left - right), step * step / y.scale)


def _mul(y: Grid, a: Operand, b: Operand) -> Any:
    return rescaled(a.centred * b.centred, a.scale * b.scale / y.scale)


def _div(y: Grid, a: Operand, b: Operand) -> Any:
    top, (inverse, length) = (
        a.centred * torch.sign(b.centred),
        fixed.reciprocal(torch.clamp(abs(b.centred), 1)),
    )
    spare = 31 - fixed.bit_length(torch.where(top < 0, -1 - top, top))
    multiplier, exponent = map(int, fixed.split(a.scale / (b.scale * y.scale)))
    return fixed.multiplied(product(top << spare, inverse), multiplier, (exponent + 1) - length - spare)


def _prelu(y: Grid, x: Operand, slope: Operand) -> Any:
    return torch.where(x.centred < 0, _mul(y, x, slope), rescaled(x.centred, x.scale / y.scale))


def _compared(op: Any, _: None, *operands: Operand) -> Any:
    is_raw = operands[0].q.dtype == torch.int16 and op not in (torch.eq, torch.ne)
    return op(*(x.q if is_raw else rescaled(x.centred << 8, x.scale) for x in operands))


def _reduced(op: Any, x: Any, *, axes: Ints, keep_dims: bool = False) -> Any:
    if op is not torch.prod:
        return op(x, axes, keep_dims) if axes else x
    for axis in reversed(axes):
        x = torch.prod(x, axis, keep_dims)
    return x


def _total(y: Grid, x: Operand, **options: Any) -> Any:
    return rescaled(_reduced(torch.sum, x.centred, **options), x.scale / y.scale)


def _mean(y: Grid, x: Operand, **options: Any) -> Any:
    multiplier, exponent = map(int, fixed.split(x.scale / y.scale))
    count = torch.clamp(constant(x.q, 0) + math.prod(x.q.shape[axis] for axis in options["axes"]), 1)
    shift = torch.clamp(fixed.bit_length(count) - 1, 0, 31 + exponent)
    totals = _reduced(torch.sum, x.centred, **options)
    return fixed.multiplied(totals, (multiplier << shift) // count, exponent - shift)


def _prod(y: Grid, x: Operand, *, axes: Ints, keep_dims: bool = False) -> Any:
    """It rounds after each factor."""
    shape, count = x.q.shape, math.prod(int(x.q.shape[axis]) for axis in axes)
    others = [axis for axis in range(len(shape)) if axis not in axes]
    factors = torch.reshape(torch.permute(x.centred, [*axes, *others]), [count, *(shape[i] for i in others)])
    rescale = partial(fixed.coarsely_rescaled, real=x.scale / y.scale ** (1 / count))
    last = scan(factors[1:], lambda a, b: [wide(cast(rescale(a * b), torch.int32))], factors[0])[0]
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return torch.reshape(rescale(last), kept if keep_dims else last.shape)


@lru_cache(maxsize=64)
def _exponentials(scale: float) -> tuple[Tensor, Tensor]:
    """By the steps below the row's largest: the distance in Q5, and its exponential in Q0."""
    multiplier, exponent = map(int, fixed.split(min(scale * 2**26, 2**31 - 1)))
    steps, shift = torch.arange(256, device="cpu"), max(exponent, 0)
    distances, counts = product(-steps << shift, multiplier), steps <= 31 * 2**26 >> shift
    return torch.where(counts, distances, -(2**31)), fixed.exp(distances * counts, 5) * counts


@lru_cache(maxsize=1)
def _softmax_tables() -> tuple[Tensor, Tensor]:
    """The exponential from -10 to 0, and the reciprocal from 1 to 2."""
    rows = (torch.exp, 10, 2**15 - 1), (lambda x: 1 / (1 + x), 1, -(2**15))
    exp, inverse = (
        tables.interpolated(function, Grid(torch.int16, span / 65535, zero), 2 / 65535, torch.float64).int()
        for function, span, zero in rows
    )
    return exp, inverse


def _below_the_largest(x: Operand) -> Any:
    return torch.amax(wide(x.q), [-1], True) - wide(x.q)


def _softmax(y: Grid, x: Operand, beta: float = 0.0) -> Any:
    steps = _below_the_largest(x)
    if x.q.dtype == torch.int16:
        exp, inverse = _softmax_tables()
        at = rescaled(-steps, x.scale * beta / (10 / 65535)) + 65535
        terms = wide(lookup(exp, torch.clamp(at, 0, 65535)))
        length = fixed.bit_length(total := torch.sum(terms, [-1], True))
        at = (((total << (31 - length)) + 2**13) >> 14) - 2**16
        return torch.clamp(halved(terms * wide(lookup(inverse, torch.clamp(at, 0, 65535))), length - 1), 0)
    terms = lookup(_exponentials(x.scale * beta)[1], steps)
    inverse, length = fixed.reciprocal(torch.sum(halved(terms, 12), [-1], True))
    levels = halved(product(terms, inverse), length + (11 - 8 * y.dtype.itemsize))
    return levels + (torch.iinfo(y.dtype).min - y.zero)


def _log_softmax(y: Grid, x: Operand) -> Any:
    distances, terms = (lookup(table, _below_the_largest(x)) for table in _exponentials(x.scale))
    return halved(distances - fixed.log(torch.sum(halved(terms, 12), [-1], True)), 22)


def _l2_normalised(y: Grid, x: Operand) -> Any:
    multiplier, exponent = fixed.inverse_root(torch.sum(x.centred * x.centred, [-1], True))
    if y.dtype == torch.uint8:
        return fixed.multiplied(x.centred << 7, multiplier, exponent) + (128 - y.zero)
    return fixed.multiplied(x.centred, multiplier, exponent + 7) - y.zero


_COMPARISONS = {"EQUAL": torch.eq, "NOT_EQUAL": torch.ne, "LESS": torch.lt, "LESS_EQUAL": torch.le}
_COMPARISONS |= {"GREATER": torch.gt, "GREATER_EQUAL": torch.ge}
BINARY = {
    "ADD": Forms(lambda a, b, **_: a + b, partial(_sum, torch.add)),
    "SUB": Forms(lambda a, b, **_: a - b, partial(_sum, torch.sub)),
    "MUL": Forms(torch.mul, _mul),
    "DIV": Forms(torch.div, _div),
    "SQUARED_DIFFERENCE": Forms(lambda a, b: (a - b) * (a - b), _squared_difference),
    "PRELU": Forms(lambda x, slope: torch.where(x < 0, x * slope, x), _prelu),
    **{name: Forms(op, partial(_compared, op)) for name, op in _COMPARISONS.items()},
}
REDUCTIONS = {
    "SUM": Forms(partial(_reduced, torch.sum), _total),
    "MEAN": Forms(partial(_reduced, torch.mean), _mean),
    "REDUCE_PROD": Forms(partial(_reduced, torch.prod), _prod),
}
FORMS = {
    **BINARY,
    **REDUCTIONS,
    "SOFTMAX": Forms(lambda x, beta=0.0: torch.softmax(x * beta, -1), _softmax),
    "LOG_SOFTMAX": Forms(lambda x: torch.log_softmax(x, -1), _log_softmax),
    "L2_NORMALIZATION": Forms(
        lambda x: x * torch.rsqrt(torch.clamp(torch.sum(x * x, [-1], True), 1e-12)), _l2_normalised
    ),
    "FULLY_CONNECTED": Forms(layers.linear, layers.fully_connected),
    "BATCH_MATMUL": Forms(layers.matmul, layers.exact_layer(layers.matmul)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), Forms(layers.conv, layers.exact_layer(layers.conv))),
    "TRANSPOSE_CONV": Forms(layers.transposed_conv, layers.exact_layer(layers.transposed_conv)),
    "AVERAGE_POOL_2D": Forms(layers.average_pool, layers.exact_average_pool),
    "RESIZE_BILINEAR": Forms(layers.resize, layers.exact_resize),
    "SVDF": Forms(partial(layers.svdf, None), layers.svdf),
    "SVDF state": Forms(partial(layers.svdf_state, None), layers.svdf_state),
}
IMAGES = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "AVERAGE_POOL_2D", "RESIZE_BILINEAR"}
ELEMENTWISE = {*BINARY, *tables.FLOATS}


def _options(kernel: Kernel, sizes: Ints) -> dict[str, Any]:
    return {**kernel.options, **({"sizes": sizes} if sizes else {})}


def in_floats(kernel: Kernel, operands: Sequence[Any], sizes: Ints) -> Any:
    """Before it is rounded."""
    function = tables.FLOATS.get(kernel.name) or FORMS[kernel.name].floats
    y = function(*operands, **_options(kernel, sizes))
    low, high = kernel.clamp
    return y if low is None else torch.relu(y) if high is None else torch.clamp(y, low, high)


def unclamped(kernel: Kernel, operands: Sequence[Operand], sizes: Ints) -> Any:
    """The result, less its zero point and not yet clamped."""
    if kernel.name not in tables.FLOATS:
        return FORMS[kernel.name].exact(kernel.output, *operands, **_options(kernel, sizes))
    return lookup(
        tables.table_of(kernel.name, kernel.inputs[0], kernel.output, **kernel.options), operands[0].q
    )


def exactly(kernel: Kernel, operands: Sequence[Operand], sizes: Ints) -> Any:
    """The result's integers."""
    y, grid = unclamped(kernel, operands, sizes), kernel.output
    return y if grid is None else cast(torch.clamp(y + grid.zero, *bounds(grid, *kernel.clamp)), grid.dtype)
