"""What the generators of both formats share: tensors with named dynamic sizes, and seeded choices."""

import itertools
import random
from typing import Any, NamedTuple

import numpy as np

_MOST_RANK, _MOST_TRIES = 5, 50


class Tensor(NamedTuple):
    """Floats. A dynamic size is a string, and equal strings are equal sizes."""

    ref: Any
    dims: tuple

    @property
    def rank(self):
        return len(self.dims)

    def but(self, axis, *dims):
        return (*self.dims[:axis], *dims, *self.dims[axis + 1 :])


class UnsuitedError(Exception):
    """A step cannot take this tensor."""


def need(condition):
    if not condition:
        raise UnsuitedError


class Drawing(random.Random):
    """A subclass has `declare(dims)`, and a method `step_<name>(x)` for each way to extend the graph.

    Those named in `KEEP_SHAPE` may also go in the body of a loop or a branch.
    """

    KEEP_SHAPE = ()

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers, self._names = np.random.default_rng(seed), itertools.count()
        self.tensors, self.steps = [], []
        self.input_dims = [tuple(self.choices(["a", "b", "c", 1, 2, 3, 4], k=self.randint(1, 4)))]
        self.input_dims.append(tuple(self.choice([size, size, size, 1]) for size in self.input_dims[0]))

    def draw(self):
        """The outputs of a graph of a few steps."""
        self.tensors += [Tensor(self.declare(dims), dims) for dims in self.input_dims]
        kinds = sorted(name.removeprefix("step_") for name in dir(self) if name.startswith("step_"))
        for _ in range(self.randint(2, 6)):
            self.tensors.append(self.extended(self.choice([*self.tensors, *self.tensors[-1:] * 4]), kinds))
        return self.tensors[len(self.input_dims) :]

    def extended(self, x, kinds):
        for kind in self.choices(kinds, k=_MOST_TRIES):
            try:
                ref, dims = getattr(self, f"step_{kind}")(x)
            except UnsuitedError:
                continue
            self.steps.append(kind)
            return Tensor(ref, tuple(dims))
        raise AssertionError(f"no step takes {x.dims}")

    def inputs(self):
        sizes = {name: self.choice([0, 1, 1, 2, 3, 5]) for name in "abc"}
        return [self.floats(*(sizes.get(size, size) for size in dims)) for dims in self.input_dims]

    def floats(self, *shape):
        return self.numbers.standard_normal(shape).astype(np.float32)

    def fresh(self):
        return f"n{next(self._names)}"

    def flag(self):
        return self.randint(0, 1)

    def axis(self, x, static=False):
        axes = [i for i, size in enumerate(x.dims) if not static or (isinstance(size, int) and size > 0)]
        need(axes)
        return self.choice(axes)

    def new_axis(self, x):
        need(x.rank < _MOST_RANK)
        return self.randint(0, x.rank)

    def partner(self, x, exactly=False):
        """A tensor of the shape of `x`, or one that broadcasts to it."""

        def fits(y):
            pairs = zip(reversed(y.dims), reversed(x.dims), strict=False)
            return y.dims == x.dims or (
                not exactly and y.rank <= x.rank and all(a in (1, b) for a, b in pairs)
            )

        return self.choice([x, *filter(fits, self.tensors)])

    def derived(self, function, *sizes):
        """A size that follows from others, which is known only if they are."""
        return function(*sizes) if all(isinstance(size, int) for size in sizes) else self.fresh()
