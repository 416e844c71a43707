"""Every call of the vocabulary in TensorFlow, against torch's values and gradients.

The larger tables run a seeded sample by default, and in full with BRIDGE_ALL_CASES=1.
"""

import random

import numpy as np
import pytest
import tensorflow as tf
import torch

import bridge
from bridge._builder import F, T, call, vocabulary
from bridge._builder.graph.constants import literal
from bridge._runtime import gradients, int8, quantization
from tests.calls import CALLS, X, module_of, weight, windows_of
from tests.helpers import ALL_CASES, assert_same, outputs_of
from tests.lowering.test_decompositions import FLOATS, ON_INTEGERS, SPECIAL, UNARY, integers
from tests.onnx_models import normal
from tests.tf_writer.helpers import check_gradients, run


def sample(cases, count):
    return list(cases) if ALL_CASES else random.Random(0).sample(list(cases), count)


def check_values(function, *inputs, **tolerances):
    module = module_of(function, inputs)
    assert_same(run(bridge.to_tensorflow(module), *inputs), outputs_of(module, *inputs), **tolerances)


def check(function, x, dynamic=(0,), gradient=True):
    module = module_of(function, [x], dynamic)
    model = bridge.to_tensorflow(module)
    grown = np.pad(x, [(0, int(axis in dynamic)) for axis in range(x.ndim)], "wrap")
    assert_same(run(model, grown), outputs_of(module, grown), 2e-5)
    if gradient and any(
        y.requires_grad for y in torch.utils._pytree.tree_leaves(module(torch.tensor(x).requires_grad_()))
    ):
        check_gradients(model, module, x, atol=1e-4)


@pytest.mark.parametrize("name", sample(CALLS, 4))
def test_call(name):
    check(CALLS[name], X, gradient=not name.startswith(("scatter", "norms")))  # torch has none for those


@pytest.mark.parametrize(
    ("name", "axes"), sample([(name, n) for name in windows_of(1) for n in (1, 2, 3)], 3)
)
def test_windows(name, axes):
    check(windows_of(axes)[name], normal(2, 4, *[6, 5, 4][:axes]), dynamic=(0, 2))


def test_special_floats():
    check_values(lambda x: [call(op, x) for op in UNARY if op not in ON_INTEGERS], np.float32(FLOATS[:-1]))
    ops = [op for op in vocabulary.BINARY if op not in (*ON_INTEGERS, *vocabulary.LOGICAL)]
    numbers = np.float32([*SPECIAL, 0.1, 1, 1.5, 6, 1000, -0.1, -1, -1.5, -6])
    check_values(lambda a, b: [call(op, a, b) for op in ops], numbers[:, None], numbers)


def test_nan_is_the_highest_in_an_order():
    def function(x):
        orders = [y for down in (False, True) for y in T.sort(x, dim=1, descending=down, stable=True)]
        return *orders, T.argmax(x, 1), T.argmin(x, 1), T.amax(x, [1]), T.amin(x, [1])

    check_values(function, np.float32([[1, np.inf, np.nan, -np.inf, 1, np.nan], [0, 2, 2, -1, -1, 0]]))


@pytest.mark.parametrize("dtype", [np.int64, np.int8, np.uint8])
def test_integers(dtype):
    def function(a, b):
        divisor = T.where(T.eq(b, 0), 5, b)
        whole = [T.div(a, divisor, rounding_mode=mode) for mode in ("floor", "trunc")]
        ops = (*vocabulary.SHIFTS, *vocabulary.COMPARISONS, *vocabulary.BITWISE, torch.add, torch.mul)
        return a % divisor, *whole, *(call(op, a, b) for op in ops), *(call(op, a) for op in vocabulary.UNARY)

    check_values(function, integers(dtype)[:, None], integers(dtype), atol=0, rtol=0)


def test_a_quotient_by_a_constant_is_exact():
    check_values(lambda x: T.floor(x / 41.0), np.arange(0, 41 * 64, 41, dtype=np.float32), atol=0, rtol=0)


def test_a_row_is_added_to_a_transposed_product():
    check_values(lambda a, b, c: T.permute(a, [1, 0]) @ b + c, normal(5, 3), normal(5, 4), normal(1, 4))


def test_gradients_at_kinks():
    def function(x):
        zero = literal(0.0)
        bounded = [
            call(op, x, zero) for op in (torch.maximum, torch.minimum, torch.clamp_min, torch.clamp_max)
        ]
        curved = [
            F.elu(x, 0.5),
            call(gradients.elu, x, 0.5),
            F.leaky_relu(x, 0.1),
            F.hardswish(x),
            F.relu6(x),
        ]
        plain = [T.relu(x), T.abs(x), T.clamp(x, 0.0, 3.0), T.amax(T.abs(x), [0]), T.fmod(x, 2.0)]
        return *bounded, *curved, *plain, x * T.detach(x), call(gradients.with_slope, T.round(x), x, x * 2.0)

    check(function, np.float32([-6, -3, -1, 0, 0.5, 3, 6]), dynamic=())


def test_gradients_pass_through_rounding():
    def function(x):
        scale, (low, high) = (
            T.abs(weight(4)) * 0.01 + 0.005,
            (T.sum(weight(4), [0]) * 0.0 + end for end in (-1, 1)),
        )
        return (
            call(quantization.fake_quantize, x, scale, literal(3, torch.int8), "int8"),
            call(quantization.fake_quantize_range, x, high, low, literal(64.0), literal(1 / 64)),
            *(call(op, x, [-1]) for op in int8.ROUNDINGS.values()),
        )

    module = module_of(function, [X])
    check_gradients(bridge.to_tensorflow(module), module, X, atol=1e-3)


def test_a_refused_gradient_raises():
    model = bridge.to_tensorflow(module_of(lambda x: call(gradients.refuse, x * 2.0, [x], "not here"), [X]))
    assert_same(run(model, X), [X * 2])
    with pytest.raises(LookupError, match="not here"), tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        tape.gradient(model(x), x)
