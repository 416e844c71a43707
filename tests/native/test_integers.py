"""Quantisation, and products with 8-bit weights in each of their forms."""

import random

import pytest
import torch
from torch.nn import functional

import bridge
from bridge._builder import F, T, call, vocabulary
from bridge._builder.graph.constants import literal
from bridge._builder.operations.fixed_point import high_half
from bridge._builder.operations.tensors import cast
from bridge._runtime import int8
from bridge._runtime.integer import dynamic_quantize, integer_conv, integer_matmul
from bridge._runtime.quantization import dequantize, fake_quantize, quantize, requantize
from tests.calls import module_of
from tests.native.checks import check, check_together, natively, stored, whole
from tests.native.machines import running_on, seeds
from tests.native.test_tiles import EDGES, SMALL, followed, in_any_layout, window

BYTES = torch.int8, torch.uint8


def any_bytes(dtype, *shape):
    """The ends of the range are common, because those saturate a careless product."""
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min - 60, limits.max + 60, shape).clamp(limits.min, limits.max).to(dtype)


def _layer(r):
    """Its op, the shapes of its input and its weight, and its window."""
    if r.random() < 0.4:
        depth, outputs = r.choices(EDGES, k=2)
        return functional.linear, [*r.choices(SMALL, k=r.randrange(3)), depth], [outputs, depth], ()
    sizes, kernel, *options = window(r, axes := r.choice([1, 2, 2, 3]))
    groups, inputs, outputs = r.choice([(1, *r.choices(EDGES[:12], k=2))] * 3 + [(r.choice(SMALL), 1, 1)])
    shapes = [r.choice([1, 2]), groups * inputs, *sizes], [groups * outputs, inputs, *kernel]
    return vocabulary.CONVS[axes - 1], *shapes, (*options, groups)


def between_steps(r):
    """As TFLite and QDQ files spell it. Scales are powers of two and weights small, so floats are exact."""
    (op, shape, weight_shape, options), (given, kept, made) = _layer(r), r.choices(BYTES, k=3)
    by_output = r.choice([[], [weight_shape[0], *[1] * (len(weight_shape) - 1)]])
    weight_zero = (
        any_bytes(kept, *by_output).clamp(20, 100) if r.random() < 0.5 or kept == torch.uint8 else None
    )
    weight = (whole(*weight_shape, most=9) + (0 if weight_zero is None else weight_zero)).to(kept)
    x, move = in_any_layout(r, any_bytes(given, *shape))

    def function(q):
        grid = (
            literal(2.0 ** -torch.randint(4, by_output)),
            None if weight_zero is None else stored(weight_zero),
        )
        x = call(dequantize, move(q), literal(0.5), literal(any_bytes(given)))
        x = F.pad(x, [1, 2]) if options and r.random() < 0.3 else x
        y = call(op, x, call(dequantize, stored(weight), *grid), stored(whole(weight_shape[0])), *options)
        step = literal(16.0), literal(any_bytes(made)), str(made).removeprefix("torch.")
        return [
            r.choice([lambda: followed(r, y), lambda: call(r.choice([quantize, fake_quantize]), y, *step)])()
        ]

    return function, x


def in_integers(r):
    """As ONNX's QLinear and Integer ops spell it."""
    (_, shape, weight_shape, options), (given, kept) = _layer(r), r.choices(BYTES, k=2)
    zeros = any_bytes(kept, *r.choice([[], weight_shape[:1]])) * r.randrange(2)
    weight, scale = any_bytes(kept, *weight_shape), r.choice([0.001, 1 / 6])
    x, move = in_any_layout(r, any_bytes(given, *shape))

    def function(q, zero):
        if options:
            sums = call(
                integer_conv, move(q), stored(weight), literal(any_bytes(given)), stored(zeros), *options
            )
        else:
            zero = r.choice([zero, literal(any_bytes(given)), move(q)[..., :1]])
            sums = call(integer_matmul, move(q), stored(weight.T), zero, stored(zeros))
        grid = literal(scale), literal(3, torch.int8), "int8"
        return sums, call(requantize, sums + 7, *grid, units=(1.0, 1.0))

    return function, x, any_bytes(given)


@seeds(21)
def test_full_integer_layers(seed):
    r = random.Random(seed)
    check_together([kind(r) for kind in [between_steps] * 3 + [in_integers] * 2], seed=seed, tolerance=0)


@seeds(7)
def test_the_largest_sums_do_not_saturate(seed):
    x = torch.tensor([[255], [0]], dtype=torch.uint8).repeat(1, 2999)
    weight, zeros = torch.tensor([-128, 127], dtype=torch.int8).repeat(2999, 9), [0, 255]

    def function(x):
        grids = [(literal(zero, torch.uint8), literal(0, torch.int8)) for zero in zeros]
        return [call(integer_matmul, x, stored(weight), *grid) for grid in grids]

    check(function, x, seed=seed)


@seeds(3)
def test_steps_round_their_ties_as_eager_mode_does(seed):
    halves = torch.arange(-600, 600) / 2
    x = torch.cat([halves * 0.1, halves * 0.7, torch.tensor([torch.inf, -torch.inf, 1e30, -1e10])])

    def function(x, scale, zero):
        for levels, offset in (("int8", -3), ("uint8", 131), ("int16", 0), ("int4", 1), ("uint4", 8)):
            dtype = {"int4": torch.int8, "uint4": torch.uint8}.get(levels) or getattr(torch, levels)
            yield call(quantize, x, literal(0.1), literal(offset, dtype), levels)
            yield call(fake_quantize, x, scale, cast(zero, dtype), levels)
            yield call(quantize, x, literal([[0.7]]), None, levels, ties="up")
        yield call(quantize, x[0], literal([0.1, 0.1]), literal([[1], [1]], torch.int8), "int8")
        yield from call(dynamic_quantize, x[:-4])

    check(lambda *xs: list(function(*xs)), x, torch.tensor(0.7), torch.tensor(5), seed=seed, tolerance=0)


def test_exact_sums_keep_their_ties_on_the_way_to_the_next_step():
    x, zero = torch.arange(256).to(torch.uint8)[:, None], torch.zeros((), dtype=torch.int8)

    def function(x):
        weight = stored(torch.arange(-60, 60, dtype=torch.int8)[None])
        sums = call(integer_matmul, x, weight, literal(0, torch.uint8), literal(zero))
        return call(quantize, cast(sums, torch.float32), literal(82.0), None, "int16")

    check(function, x)


def test_a_zero_point_need_not_be_whole():
    def function(q, x):
        grid = literal(0.5), literal(1.5)
        weight = call(dequantize, stored(whole(96, 96, dtype=torch.int8)), *grid)
        return F.pad(call(dequantize, q, *grid), [1, 1]), F.linear(x, weight)

    check(function, whole(5, dtype=torch.int8), whole(1, 96), tolerance=0)


def test_a_run_time_scale_survives_a_reshape():
    def function(q, scale):
        return T.reshape(T.permute(call(dequantize, q, scale * 2.0), [1, 0]), [-1])

    check(function, whole(3, 5, dtype=torch.int8), whole(3, 5), tolerance=0)


@seeds(7)
def test_rows_rounded_to_int8(seed):
    r = random.Random(seed)
    depth, outputs = r.choices(EDGES[3:], k=2)
    x = torch.randn(7, depth) * torch.tensor([1, 1e-20, 1e20, 0, 1, 1, 1])[:, None]
    x[4, 1], x[5, 2] = torch.nan, torch.inf
    weight, scale = any_bytes(torch.int8, outputs, depth), torch.rand(outputs) + 0.1

    def function(x):
        y = call(int8.linear, x, stored(weight), stored(scale), None)
        return [y[row] for row in range(7)]  # each to its own tolerance

    check(function, x, seed=seed)


@pytest.mark.parametrize("cpu", ["host", "avxvnni", "neon+dotprod", "avx2"])
@pytest.mark.parametrize("shape", [(131,), (2, 131), (4, 131)])
def test_float_rows_on_int8_weights_keep_float_accuracy(cpu, shape):
    """One or two rows go as digits where there is a dot product of bytes, unless a row is unusual."""
    weight, scale = any_bytes(torch.int8, 67, 131), torch.rand(67, 1) + 0.1
    weight[:30, 0] = 0  # so that these results are far smaller than a large first element
    module = module_of(
        lambda x: F.linear(x, call(dequantize, stored(weight), stored(scale))), [torch.ones(shape)]
    )
    rows = [torch.randn(shape) * size for size in (1, 1e-20, 1e20, 1e-30, 1e30, 0)] + [torch.ones(shape)]
    for first in (1e3, 1e9, torch.inf, torch.nan):
        rows.append(torch.randn(shape))
        rows[-1].view(-1)[0] = first
    with running_on(cpu, "guard after") as calls, torch.no_grad():
        fast, exact = bridge.compile(module), (weight * scale.double()).T
        for x in rows:
            (got,), want = natively(fast, [x], calls)[0], x.double() @ exact
            is_near = (got - want).abs() <= 1e-6 * (x.double().abs() @ exact.abs())
            assert torch.where(want.isfinite(), is_near, (got == want) | (got.isnan() & want.isnan())).all()


@seeds(7)
def test_fixed_point_steps(seed):
    count = random.Random(seed).choice([1, 3, 16, 37])
    a, b = torch.randint(-(2**31), 2**31, (2, 2, count), dtype=torch.int32)
    shifts = torch.randint(-3, 70, (2, count), dtype=torch.int32)

    def function(a, b, shifts):
        wide, more = cast(a, torch.int64), cast(shifts, torch.int64)
        return call(high_half, a, b), a >> shifts, a << shifts, wide >> more, wide << more, a >> 5

    check(function, a, b, shifts, seed=seed, tolerance=0)
