"""Each call of the vocabulary, on special values too, and chains of movement and arithmetic."""

import math
import random

import pytest
import torch

from bridge._builder import F, T, call, vocabulary
from bridge._builder.graph.constants import literal
from bridge._builder.operations import indexing
from bridge._builder.operations.tensors import cast
from bridge._runtime import precision
from bridge._vectors.lanes import ELEMENTS
from tests.calls import CALLS, X, module_of, windows_of
from tests.native.checks import check, check_module, check_refused, stored, whole
from tests.native.machines import seeds

SPECIAL = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, -2.5, 3, -7])
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
ON_INTEGERS = (torch.bitwise_not, *vocabulary.BITWISE, *vocabulary.SHIFTS)
IN_TORCH = {
    "rounded division": {"fmod"},
    "sort": {"sort"},
    "gather": {"nonzero"},
    "matmul": {"matmul"},  # of integers
    "real transforms": {"fft_rfft", "real", "imag"},
    "complex transforms": {"fft_fft", "fft_ifft", "complex", "real", "imag"},
    "inverse real transform": {"fft_irfft", "complex"},
    "while with a stack": {"While", "clone"},
}


def extremes(dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([low, low + 1, high, high - 1, high // 3, -7, -1, 0, 1, 2, 63]).to(dtype)


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CALLS)))
def test_call(seed, name):
    check(CALLS[name], torch.from_numpy(X), seed=seed, in_torch=IN_TORCH.get(name, ()))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_windows(axes):
    def layers(x):
        results = [layer(x) for layer in windows_of(axes).values()]
        return [y for result in results for y in (result if isinstance(result, list) else [result])]

    check(layers, torch.randn(2, 4, *[6, 5, 4][:axes]), seed=axes - 1)


@seeds(3)
def test_special_floats(seed):
    unary = [op for op in (*vocabulary.FLOAT_UNARY, *vocabulary.UNARY) if op not in ON_INTEGERS]
    left_out = (*ON_INTEGERS, *vocabulary.LOGICAL, torch.fmod, torch.remainder)

    def function(a, b):
        yield from (call(op, b) for op in (*unary, torch.isnan, torch.isinf))
        yield from (call(op, a, b) for op in vocabulary.BINARY if op not in left_out)
        yield from (b**exponent for exponent in (2.0, 3.0, -2.0, 0.5, -0.5, -1.0, 0.0, 1.5))
        yield from (call(op, b, bound) for op in (torch.maximum, torch.minimum) for bound in (0.0, math.nan))
        yield from (T.clamp(b, 1.0, -1.0), 1.0 / T.tanh(b), 1.0 / T.sin(b), cast(b, torch.bool))

    check(lambda a, b: list(function(a, b)), SPECIAL[:, None], SPECIAL, seed=seed)


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(INTEGERS)))
def test_integers_are_exact_over_their_range(seed, dtype):
    ops = torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, *vocabulary.BITWISE
    ops += (*vocabulary.COMPARISONS, *vocabulary.SHIFTS)

    def function(a, b):
        is_unsafe = T.eq(b, 0) | (T.eq(cast(b, torch.int64), -1) & T.eq(a, torch.iinfo(dtype).min))
        for divisor in (T.where(is_unsafe, 5, b), literal([[[3]], [[5]], [[7]]], dtype)):
            yield from (a % divisor, a // divisor, T.div(a, divisor, rounding_mode="trunc"))
        yield T.div(
            b[:3], literal([3, 5, 7], dtype), rounding_mode="trunc"
        )  # the fourth lane holds no divisor
        yield from (call(op, a, b) for op in ops)
        yield from (*(call(op, b) for op in vocabulary.UNARY), *(cast(b, other) for other in ELEMENTS))

    check(
        lambda a, b: list(function(a, b)), extremes(dtype)[:, None], extremes(dtype), seed=seed, tolerance=0
    )


@seeds(3)
def test_casts_of_floats_and_bools(seed):
    x = torch.tensor([0.0, -0.0, 0.5, 0.99, 1, 2.5, 100.7, 127.9, 1e-40])
    inputs = x, x.double(), x > 0.7, torch.tensor([-0.9, -1.5, -128])
    check(
        lambda *xs: [cast(x, dtype) for x in xs[:3] for dtype in ELEMENTS] + [cast(xs[3], torch.int8)],
        *inputs,
        seed=seed,
        tolerance=0,
    )


def test_the_log_of_a_probability_near_one_keeps_its_digits():
    x = torch.tensor([[20.0, 0.0, -1.0], [3.0, 3.0, -math.inf]])
    check(lambda x: [(y := call(precision.log_softmax, x, 1))[0, 0], y], x)


def test_an_integer_divisor_of_zero_is_refused():
    a, b = torch.tensor([6, 7, 8]), torch.tensor([1, -1, 3])
    for function in (T.fmod, lambda a, b: T.div(a, b, rounding_mode="trunc")):
        check_refused(module_of(function, [a, b]), [a, b], [a, torch.tensor([1, 0, 3])])


def test_empty_tensors():
    def function(x, empty):
        none = F.linear(x, stored(whole(5, 4)))[:, :0]
        return T.cat([none, x, empty], 1), F.pad(none, [1, 2], value=2.0), T.reshape(none, [0]), none + empty

    check(function, whole(3, 4), whole(3, 0), seed=1, tolerance=0)


def test_reductions_of_nothing_at_a_dynamic_size():
    def function(x):
        return [call(op, x, [0]) for op in (torch.sum, torch.amax, torch.amin)] + [
            T.prod(x, 0),
            T.sum(x, [1]),
        ]

    check_module(module_of(function, [whole(1, 3)], dynamic=(0,)), [whole(0, 3)], tolerance=0)


def _moved(r, x, earlier):
    """One random step. All stay whole numbers, which `clamp` keeps small."""
    axis, order = r.randrange(x.ndim), r.sample(range(x.ndim), x.ndim)
    size, before = x.shape[axis], [slice(None)] * axis
    other = r.choice([y for y in earlier if y.shape == x.shape])
    part = next(n for n in (*r.sample([2, 3, 4], 3), 1) if size % n == 0)
    picks = literal([r.randrange(-size, size) for _ in range(r.choice([1, 2, 5, 11]))])
    found = cast(T.abs(T.reshape(other, [-1])[:3]), torch.int64) % size
    steps = [
        lambda: T.permute(x, order),
        lambda: T.flip(x, [axis]),
        lambda: x[*before, slice(r.randrange(-(-size // 2)), None, r.choice([1, 1, 2, 3]))],
        lambda: T.reshape(x, [*x.shape[:axis], part, size // part, *x.shape[axis + 1 :]]),
        lambda: T.reshape(x, [*x.shape[: max(axis - 1, 0)], -1, *x.shape[axis + 1 :]]),
        lambda: T.broadcast_to(T.unsqueeze(x, axis), [*x.shape[:axis], 2, *x.shape[axis:]]),
        lambda: T.cat([x, other[*before, :2]], axis),
        lambda: F.pad(x, r.choices([0, 1, 3], k=2 * (x.ndim - axis)), value=r.choice([0.0, 2.0])),
        lambda: call(r.choice([torch.add, torch.maximum, torch.sub]), x, T.flip(other, [axis])),
        lambda: T.where(x > other, x, stored(whole(*x.shape[axis:]))),
        lambda: x - T.amax(x, [axis], True),
        lambda: T.clamp(T.sum(x * other, [axis], True), -9.0, 9.0),
        lambda: T.clamp(F.linear(x, stored(whole(r.choice([1, 6, 17]), x.shape[-1]))), -9.0, 9.0),
        lambda: T.clamp(x @ T.reshape(other, [x.shape[-1], -1])[:, :9], -9.0, 9.0),
        lambda: indexing.gather(x, axis, picks),
        lambda: indexing.gather(x, axis, found),
        lambda: T.index_put(x, [literal([0])], other[-1:]),
    ]
    y = r.choice(steps)() if x.static_numel < 1000 and x.ndim < 5 else T.reshape(x, [-1, x.shape[-1]])[:7, :9]
    return y if y.ndim else x


@seeds(21)
def test_chains(seed):
    """Views, formulas and products meet in every order, and many values are live at once."""
    r = random.Random(seed)

    def function(*values):
        values = list(values)
        for _ in range(40):
            values.append(_moved(r, r.choice(values[-4:] * 3 + values), values))
        return [*values[-4:], *r.sample(values, 6)]

    check(function, whole(4, 6, 5), whole(3, 18), seed=seed, tolerance=0)
