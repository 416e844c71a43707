"""A convolution as a product of two views, and the layout of its input."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from bridge._native import tensors
from bridge._native.emitters.tiling import tiling_of
from bridge._native.emitters.transposes import TURN_CYCLES
from bridge._native.extents import Int, usual
from bridge._native.scheduling.movement import Padded, filled_in
from bridge._native.scheduling.schedule import Schedule
from bridge._native.tensors import PRODUCT, Formula, SummedAxis, Tensor, View

Ints = Sequence[Any]
_COPY_CYCLES, _TRANSPOSE_CYCLES = 0.2, 1.5  # for each element


class Windows(NamedTuple):
    """Its results are [batch, groups, outputs in a group, *counts]."""

    x: Padded
    weight_shape: Ints
    stride: Ints
    dilation: Ints
    groups: int = 1

    @property
    def counts(self) -> list[Int]:
        axes = zip(self.x.shape[2:], self.weight_shape[2:], self.stride, self.dilation, strict=True)
        return [(size - spacing * (kernel - 1) - 1) // step + 1 for size, kernel, step, spacing in axes]

    @property
    def rows(self) -> int:
        """At the usual sizes."""
        return usual(self.x.shape[0] * math.prod(self.counts))

    @property
    def channels_last(self) -> list[int]:
        return [0, *range(2, len(self.weight_shape)), 1]

    @property
    def is_pointwise(self) -> bool:
        return set(self.weight_shape[2:]) | set(self.stride) <= {1} and self.x.shape == self.x.inner.shape

    def product(self, source: View, weights: View, dtype: torch.dtype = torch.float32) -> Formula:
        batch, each, counts = source.shape[0], weights.shape[0] // self.groups, self.counts
        places = zip(counts, range(2, len(source.shape)), self.stride, strict=True)
        a = [(batch, 0, 1), (self.groups, 1, weights.shape[1]), (each, 0, 0), *places]
        b = [(batch, 0, 0), (self.groups, 0, each), (each, 0, 1), *((count, 0, 0) for count in counts)]
        steps = map(operator.mul, source.strides[1:], [1, *self.dilation])
        summed = list(map(SummedAxis, weights.shape[1:], steps, weights.strides[1:]))
        return product_of(tensors.restrided(source, a), tensors.restrided(weights, b), summed, dtype)

    def float_product(self, s: Schedule, weights: View) -> Formula:
        """The lanes follow the outputs or the sum if channels are last, and otherwise the last axis."""
        last = len(self.weight_shape) - 1
        orders = [self.channels_last, *([[0, *range(2, last), 1, last]] if last > 1 else [])]
        if not weights.is_stored and usual(weights.shape[0]) >= self.groups * s.target.lanes:
            # Weights that are not packed may be turned at each call, so that the lanes follow the outputs.
            product = partial(self.product, tensors.new(self.x.shape, weights.dtype, self.channels_last))
            outputs_last, orders = [*range(1, last + 1), 0], [self.channels_last]
            weights = laid_out(s, Padded.by_nothing(weights), [outputs_last], product, TURN_CYCLES)
        return self.product(
            laid_out(s, self.x, orders, lambda source: self.product(source, weights)), weights
        )

    def by_output(self, values: Tensor | np.ndarray) -> Tensor:
        values = tensors.constant(values) if isinstance(values, np.ndarray) else values
        whole = tensors.broadcast(values, self.weight_shape[:1])
        return tensors.reshaped(whole, [self.groups, whole.shape[0] // self.groups, *[1] * len(self.stride)])


def product_of(a: View, b: View, summed: Sequence[SummedAxis], dtype: torch.dtype) -> Formula:
    """A constant becomes the second operand, which is the one that is packed."""
    if a.is_stored and not b.is_stored:
        a, b, summed = b, a, [SummedAxis(size, second, first) for size, first, second in summed]
    return Formula(PRODUCT, [a, b], dtype, tuple(summed))


def laid_out(
    s: Schedule,
    x: Padded,
    orders: Sequence[Ints],
    product: Callable[[View], Formula],
    turn_cycles: float = _TRANSPOSE_CYCLES,
) -> View:
    """`x` in the layout that makes writing it and then the product cheapest."""
    natural = s.order_of(x.inner)

    def innermost(order: Ints) -> list[int]:
        return [axis for axis in order if x.inner.shape[axis] != 1][-1:]

    choices = {}
    if isinstance(x.inner, View) and x.shape == x.inner.shape:
        choices[x.inner] = 0.0
    for order in (natural, *orders):
        each = _COPY_CYCLES if innermost(order) == innermost(natural) else turn_cycles
        choices[tensors.new(x.shape, x.inner.dtype, order)] = 20 + each * usual(math.prod(x.shape))
    y = min(choices, key=lambda y: choices[y] + tiling_of(s.target, product(y)).cycles)
    return y if y is x.inner else filled_in(s, x, y)
