"""Each decomposition against torch, run by a back end that knows only `CORE`."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

import bridge
from bridge._builder import F, T, call, vocabulary
from bridge._builder.graph.nodes import Type
from bridge._builder.lowering import DECOMPOSITIONS, lowered
from bridge._builder.operations import recurrent
from bridge._builder.programs.emit import to_module
from bridge._passes.real_pairs import with_real_pairs
from tests.calls import CALLS, X, module_of, program_for, weight, windows_of
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.lowering import interpreter
from tests.onnx_models import normal
from tests.tflite.models import LiteRT

SPECIAL = [np.inf, -np.inf, np.nan, 0.0, -0.0]
SIZES = [1e-30, 1e-6, 0.3, 0.999, 1, 1.5, 2.5, 7, 30, 89.2, 3000, 1e25]
FLOATS = [*SPECIAL, *SIZES, *np.negative(SIZES)]
UNARY = (*vocabulary.FLOAT_UNARY, *vocabulary.UNARY, torch.isnan, torch.isinf, torch.clone)
ON_INTEGERS = (torch.bitwise_not, *vocabulary.BITWISE, *vocabulary.SHIFTS)


def with_special(x, number):
    x = x.copy()
    x.flat[[1, x.size // 2]] = number
    return x


def same_where_finite(actual, expected):
    assert all(np.isfinite(y).all() for y in actual) == all(np.isfinite(y).all() for y in expected)
    for got, want in zip(actual, expected, strict=True):
        finite = np.isfinite(got) & np.isfinite(want)
        assert_same([got[finite]], [want[finite]])


# How far a NaN spreads in these depends on the order of the arithmetic, in torch's own kernels too.
_SPREADING = (
    "activations, einsum, attention, resize, real transforms, complex transforms, inverse real transform"
)
ON_SPECIAL = dict.fromkeys(_SPREADING.split(", "), same_where_finite)
ON_SPECIAL |= {"indexing": None, "while with a stack": None}  # they take indices and bounds from the input


def check(function, first, *rest, dynamic=(0,), on_special=None, **tolerances):
    """With fixed sizes, then with dynamic ones, which also grow, and then with an infinity or a NaN."""
    for axes in ((), dynamic):
        program = program_for(function, [first, *rest], axes)
        module, core = to_module(program), lowered(with_real_pairs(program))
        grown = np.pad(first, [(0, int(axis in axes)) for axis in range(first.ndim)], "wrap")
        calls = [(x, partial(assert_same, **tolerances)) for x in (first, grown)]
        calls += [(with_special(first, number), on_special) for number in SPECIAL if axes and on_special]
        for x, compare in calls:
            compare([y.numpy() for y in interpreter.run(core, x, *rest)], outputs_of(module, x, *rest))


def integers(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, -64, -7, -2, 0, 1, 3, 7, 8, 31, 62, 63, 64]).astype(dtype)


def names(op):
    return getattr(op, "__name__", None)


@pytest.mark.parametrize("op", [op for op in UNARY if op not in ON_INTEGERS], ids=names)
def test_unary_on_floats(op):
    """Small results must have their own digits, so there is no absolute tolerance to speak of."""
    check(lambda x: call(op, x), np.float32(FLOATS), atol=1e-36, rtol=2e-6)
    check(lambda x: call(op, x), np.float64(FLOATS), atol=1e-300, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.int64, np.int8, np.uint8])
def test_unary_on_integers(dtype):
    check(lambda x: [call(op, x) for op in (*vocabulary.UNARY, torch.isnan, torch.isinf)], integers(dtype))


def test_binary_on_floats():
    def function(a, b):
        ops = [op for op in vocabulary.BINARY if op not in (*ON_INTEGERS, *vocabulary.LOGICAL)]
        return [call(op, a, b) for op in ops] + [T.div(a, b, rounding_mode=m) for m in ("floor", "trunc")]

    numbers = np.float32([*SPECIAL, 0.1, 1, 1.5, 6, 1000, -0.1, -1, -1.5, -6])
    check(function, numbers[:, None], numbers)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.int8, np.uint8])
def test_binary_on_integers(dtype):
    def function(a, b):
        divisor = T.where(T.eq(b, 0), 5, b)
        whole = [T.div(a, divisor, rounding_mode=mode) for mode in ("floor", "trunc")]
        return a % divisor, *whole, *(call(op, a, b) for op in (*vocabulary.SHIFTS, *vocabulary.COMPARISONS))

    check(function, integers(dtype)[:, None], integers(dtype))


def test_logic():
    def function(a, b):
        return (
            ~a,
            T.bitwise_not(a),
            *(call(op, a, b) for op in (*vocabulary.LOGICAL, *vocabulary.COMPARISONS)),
        )

    check(function, np.array([[False], [True]]), np.array([False, True]))


@pytest.mark.parametrize("name", CALLS)
def test_call(name):
    check(CALLS[name], X, on_special=ON_SPECIAL.get(name, assert_same))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("name", windows_of(1))
def test_windows(name, axes):
    x = normal(2, 4, *[6, 5, 4][:axes])
    check(windows_of(axes)[name], x, dynamic=(0, 2), on_special=ON_SPECIAL.get(name, assert_same))


def recurrent_layers(x):
    lstm = recurrent.lstm(x, w_ih=[weight(8, 4)] * 2, w_hh=[weight(8, 2)] * 2, bias=[weight(8)] * 2)
    return *lstm, *recurrent.gru(x, w_ih=[weight(6, 4)], w_hh=[weight(6, 2)], reverse=True)


def test_recurrent_layers():
    check(recurrent_layers, X, dynamic=(0, 1), on_special=assert_same)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sizes"), [("nearest", [5, 1]), ("bilinear", [3, 4, 2]), ("bicubic", [4, 5])]
)
def test_grid_sample(mode, sizes, padding):
    def sampled(x, grid):
        return [
            F.grid_sample(x, grid, mode=mode, padding_mode=padding, align_corners=a) for a in (False, True)
        ]

    check(sampled, normal(2, 3, *sizes), normal(2, *[3] * len(sizes), len(sizes)) * 2, dynamic=(1, 2))


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_det(size):
    x = normal(3, size, size)
    x[1, :, :1] = 0  # singular
    check(T.det, x)


def test_the_interpreter_knows_exactly_the_core():
    assert set(interpreter.CALLS) == vocabulary.CORE


def test_every_other_call_has_a_decomposition():
    removed_by_passes = {*vocabulary.TRAINING, torch.complex, torch.real, torch.imag}
    rest = set(vocabulary.RULES) - {*vocabulary.CORE, *DECOMPOSITIONS, *removed_by_passes}
    private = {"opaque", "channels_last", "fixed_point_last"}  # only the pass that records each meets it
    assert {op.__name__ for op in rest} <= private


def test_a_back_end_keeps_what_it_accepts():
    program = program_for(lambda x: F.mish(x) + T.softmax(x, 0), [X])
    kept = (functional.softplus, torch.softmax)
    ops = {node.op for node in lowered(program, lambda node: node.op in kept).body.walk()}
    assert ops == {*kept, torch.tanh, torch.mul, torch.add}


def test_a_call_with_no_decomposition_is_refused_unless_accepted(monkeypatch):
    monkeypatch.delitem(DECOMPOSITIONS, torch.det)
    program = program_for(T.det, [X[..., :3]], dynamic=(1, 2))
    assert lowered(program, lambda node: node.op is torch.det).outputs[0].op is torch.det
    with pytest.raises(bridge.BridgeError, match=r"cannot lower det at .* no decomposition"):
        lowered(program)


def test_a_type_rule_and_a_decomposition_reach_every_back_end(monkeypatch):
    def typed(x, power, kernel):
        return Type(x.dtype, [*x.shape[:2], x.shape[2] // kernel])

    def decomposition(x, power, kernel):
        return (F.avg_pool1d(x**power, [kernel], [kernel], [0], count_include_pad=True) * kernel) ** (
            1 / power
        )

    monkeypatch.setitem(vocabulary.RULES, functional.lp_pool1d, typed)
    monkeypatch.setitem(DECOMPOSITIONS, functional.lp_pool1d, decomposition)
    module = module_of(lambda x: F.lp_pool1d(x, 2.0, 2), [X], dynamic=(0, 2))
    expected = [np.hypot(X[..., ::2], X[..., 1::2])]
    assert_same(run_onnx(exported_onnx(module), X), expected)
    assert_same(LiteRT(bridge.to_tflite(module, [X]))(X), expected)
    check(lambda x: F.lp_pool1d(x, 2.0, 2), X)
