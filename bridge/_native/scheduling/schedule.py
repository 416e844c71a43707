"""Decides when a formula is computed, into which layout, and in which kernel."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TypeGuard

import torch

from bridge._builder.vocabulary import COMPARISONS
from bridge._native import tensors
from bridge._native.emitters.elements import views_read
from bridge._native.emitters.maps import map_kernel, ramp_kernel, reduction_kernel
from bridge._native.emitters.products import product_kernel
from bridge._native.emitters.tiling import tiling_of
from bridge._native.emitters.transposes import transposing_kernel
from bridge._native.extents import Extent, Int, magnitude, usual
from bridge._native.scheduling.main_function import MainFunction
from bridge._native.tensors import (
    PRODUCT,
    TAKE,
    Formula,
    Tensor,
    View,
    numel,
    products_in,
    substituted,
)
from bridge._processor.target import Target
from bridge._runtime.quantization import dequantize

_LONGEST_FORMULA = 48  # calls; moving a formula copies it, and a long one runs out of registers
_LONGEST_FLOAT_SUM = 4096  # terms; torch's own sums lose less than a running float32 total would

Write = tuple[View, Tensor]


class Schedule:
    def __init__(self, target: Target) -> None:
        self.target, self.main = target, MainFunction()

    def apply(self, op: Any, *operands: Any, dtype: torch.dtype | None = None) -> Tensor:
        """An op on each element. A number takes the dtype of the last tensor among the operands."""
        given = [x for x in operands if isinstance(x, View | Formula)]
        shape = given[0].shape if len(given) == 1 else tensors.common_shape(*(x.shape for x in given))
        whole = [
            self.broadcast(x, shape)
            if isinstance(x, View | Formula)
            else self.filled(x, given[-1].dtype, shape)
            for x in operands
        ]
        y = Formula(op, whole, dtype or (torch.bool if op in COMPARISONS else given[-1].dtype))
        return self.held(y) if len(y.below) > _LONGEST_FORMULA else y

    def filled(self, number: Any, dtype: torch.dtype, shape: Sequence[Int] = ()) -> View:
        if not isinstance(number, Extent):
            return tensors.filled(number, dtype, shape)
        self.main.store(number, y := tensors.new((), dtype))
        return tensors.broadcast(y, shape)

    def ramp(self, size: Int, axis: int = 0, rank: int = 1, dtype: torch.dtype = torch.int64) -> View:
        """Each position along an axis, to broadcast against a tensor of that rank."""
        if isinstance(size, Extent):
            self.main.call(ramp_kernel(self.target, y := tensors.new([size], dtype)))
        else:
            y = tensors.constant(torch.arange(size, dtype=dtype, device="cpu").numpy())
        return tensors.reshaped(y, [size, *[1] * (rank - 1 - axis % rank)])

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if x.dtype == dtype else self.apply(torch.Tensor.to, x, dtype=dtype)

    def broadcast(self, x: Tensor, shape: Sequence[Int]) -> Tensor:
        sizes = zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
        return tensors.broadcast(self.shared(x) if any(old == 1 != new for old, new in sizes) else x, shape)

    def reshaped(self, x: Tensor, shape: Sequence[Int]) -> Tensor:
        if (y := tensors.reshaped(x, shape)) is not None:
            return y
        if is_evenly_dequantised(x):
            return Formula(dequantize, [self.reshaped(part, shape) for part in x.operands], x.dtype)
        if tensors.is_constant(x):
            return tensors.reshaped(tensors.constant(x.array().reshape(-1)), shape)
        return tensors.reshaped(self.copy(x, range(len(x.shape))), shape)

    def shared(self, x: Tensor) -> Tensor:
        """`x`, to be read more than once. Dequantising again is cheap, and products want the integers."""
        if tensors.is_call(x, dequantize):
            return Formula(dequantize, list(map(self.held, x.operands)), x.dtype)
        return self.held(x)

    def held(self, x: Tensor) -> View:
        return x if isinstance(x, View) else self.copy(x)

    def copy(self, x: Tensor, order: Sequence[int] | None = None) -> View:
        self.write([(y := tensors.new(x.shape, x.dtype, order or self.order_of(x)), x)])
        return y

    def copies(self, values: Sequence[Tensor]) -> list[View]:
        """What they share is computed once."""
        made = {x: tensors.new(x.shape, x.dtype, self.order_of(x)) for x in dict.fromkeys(values)}
        self.assign([(y, x) for x, y in made.items()])
        return [made[x] for x in values]

    def order_of(self, x: Tensor) -> list[int]:
        """The layout in which `x` is cheapest to write: its axes, outermost first."""
        axes = list(range(len(x.shape)))
        if numel(x) and (products := products_in(x)):
            lanes = tiling_of(self.target, products[-1]).columns.members
            guide, axes = products[-1].views[0], [axis for axis in axes if axis not in lanes]
        else:
            lanes, guide = (), max(tensors.views_in(x), key=_weight_as_a_guide)
        strides = guide.strides
        by_stride = iter(
            sorted((axis for axis in axes if strides[axis]), key=lambda i: -magnitude(strides[i]))
        )
        return [*(next(by_stride) if strides[axis] else axis for axis in axes), *lanes]

    def write(self, writes: Sequence[Write]) -> None:
        """Of one shape, and in one kernel where that pays. A value may read a written view only in place."""
        results, values = (list(column) for column in zip(*writes, strict=True))
        if not numel(results[0]):
            return
        products = products_in(*values)
        fused = products.pop() if products and len(writes) == 1 else None
        values = substituted(values, {product: self.copy(product) for product in products})
        if fused is not None:
            (fused,) = products_in(*values)
            if self._fuses(fused, results[0], values[0]):
                return self.main.call(product_kernel(self.target, results[0], values[0], fused))
            values = substituted(values, {fused: self.copy(fused)})
        turning = transposing_kernel(self.target, results[0], values[0]) if len(writes) == 1 else None
        return self.main.call(turning or map_kernel(self.target, list(zip(results, values, strict=True))))

    def _fuses(self, product: Formula, result: View, x: Tensor) -> bool:
        """Tiles overlap, so none may read what another has written. And a layout can spoil the tiling."""
        if any(view.buffer is result.buffer for view in tensors.views_in(x)):
            return False
        if x is product and result.strides == tensors.new(x.shape, x.dtype, self.order_of(x)).strides:
            return True
        together = tiling_of(self.target, product, [result, *views_read(x)])
        return together.cycles <= tiling_of(self.target, product).cycles * 1.1 + 2 * usual(numel(x)) + 50

    def assign(self, writes: Sequence[Write]) -> None:
        """As if every value were read before any is written, as a loop's next step and new state need."""
        writes = [(y, x) for y, x in writes if x != y]
        written = {y.buffer for y, _ in writes}

        def reads_any(x: Tensor) -> bool:
            return any(view.buffer in written for view in tensors.views_in(x))

        values = [x for _, x in writes]
        early = [p for x in values for p in tensors.parts(x) if p.op in (PRODUCT, TAKE) and reads_any(p)]
        values = substituted(values, {part: self.copy(part) for part in dict.fromkeys(early)})
        groups: dict[Any, list[Write]] = {}
        for (y, _), x in zip(writes, values, strict=True):
            groups.setdefault(y.shape, []).append((y, x))
        for group in groups.values():
            own, values = [y for y, _ in group], [x for _, x in group]
            if any(view.buffer in written and view not in own for view in tensors.views_in(*values)):
                group[:] = zip(own, self.copies(values), strict=True)
        for group in groups.values():
            self.write(group)

    def reduced(self, op: Any, x: Tensor, axes: Sequence[int]) -> Tensor:
        """With `torch.add`, `mul`, `maximum` or `minimum`. The axes stay, with a size of 1."""
        if not (axes := [axis % len(x.shape) for axis in axes if x.shape[axis] != 1]):
            return x
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        if not numel(x):
            return tensors.filled(_identity(op, x.dtype), x.dtype, shape)
        x = self.held(x) if products_in(x) else x
        y = tensors.new(shape, x.dtype, self.order_of(x))

        def reduce(y: View, x: Tensor) -> None:
            result = tensors.broadcast(y, x.shape)
            self.main.call(reduction_kernel(self.target, result, x, op, _identity(op, x.dtype)))

        def in_float64() -> None:
            reduce(wide := tensors.new(shape, torch.float64, self.order_of(x)), self.cast(x, torch.float64))
            self.write([(y, self.cast(wide, x.dtype))])

        terms = (
            math.prod(x.shape[axis] for axis in axes) if (op, x.dtype) == (torch.add, torch.float32) else 0
        )
        self.main.code.if_positive(terms - _LONGEST_FLOAT_SUM, in_float64)
        self.main.code.if_positive(_LONGEST_FLOAT_SUM + 1 - terms, lambda: reduce(y, x))
        return y

    def require(self, condition: Tensor) -> None:
        """Of every element."""
        everywhere = self.reduced(torch.minimum, condition, range(len(condition.shape)))
        self.main.require(self.main.scalar(self.held(everywhere)))


def is_evenly_dequantised(x: Tensor) -> TypeGuard[Formula]:
    """Whether one scale and zero point serve every element, so that moving `x` can move its integers."""
    if not tensors.is_call(x, dequantize):
        return False
    q, scale, zero = x.operands
    return zero.dtype == q.dtype and None not in (tensors.number_in(scale), tensors.number_in(zero))


def _weight_as_a_guide(view: View) -> tuple[int, bool]:
    distinct = math.prod(usual(size) for size, stride in zip(view.shape, view.strides, strict=True) if stride)
    return distinct, view.buffer.data is None


def _identity(op: Any, dtype: torch.dtype) -> Any:
    if op in (torch.add, torch.mul):
        return int(op is torch.mul)
    if dtype.is_floating_point:
        return -math.inf if op is torch.maximum else math.inf
    lowest, highest = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return lowest if op is torch.maximum else highest
