"""Each call of the vocabulary as TFLite, against torch, with fixed and with dynamic sizes."""

from functools import partial

import numpy as np
import pytest
import torch

import bridge
from bridge._builder import FFT, F, T, call, vocabulary
from bridge._builder.graph.constants import from_source, literal
from bridge._builder.operations import control, indexing
from bridge._builder.operations.tensors import cast, einsum, full, require
from bridge._runtime import integer
from tests.calls import CALLS, IMAGE, X, module_of, weight, windows_of
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import parse
from tests.tflite.models import LiteRT, check_export, normal, op_counts


def check(function, *inputs, dynamic=(0,), atol=1e-5):
    """The dynamic file is also run with its first input grown along each dynamic axis."""
    for axes in dict.fromkeys([(), dynamic]):
        grown = inputs[0]
        for axis in axes:
            grown = np.concatenate([grown, grown.take([0], axis)], axis)
        module, calls = module_of(function, inputs, axes), [inputs, inputs, (grown, *inputs[1:]), inputs]
        content = bridge.to_tflite(module, inputs)
        check_export(content, calls, [outputs_of(module, *x) for x in calls], atol)
    return op_counts(content)


WIDE = np.array([-30, -2.5, -1, -0.5, -1e-4, 0, 1e-6, 0.3, 1, 1.5, 4, 30], np.float32)
DOMAINS = dict.fromkeys(
    (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal), np.abs(WIDE) + 1e-3
)
DOMAINS |= dict.fromkeys((torch.asin, torch.acos, torch.atanh), WIDE / 31) | {torch.acosh: np.abs(WIDE) + 1}


def names(op):
    return getattr(op, "__name__", None)


@pytest.mark.parametrize("op", [*vocabulary.FLOAT_UNARY, *vocabulary.UNARY[:-1], torch.clone], ids=names)
def test_unary(op):
    check(lambda x: call(op, x), DOMAINS.get(op, WIDE))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.int32, np.int8, np.uint8])
@pytest.mark.parametrize("op", [op for op in vocabulary.BINARY if op not in vocabulary.LOGICAL], ids=names)
def test_binary(op, dtype):
    on_integers = op in (*vocabulary.BITWISE, *vocabulary.SHIFTS)
    a, b = np.array([[-7], [-1], [0], [6], [9]]).astype(dtype), np.array([1, 2, 3]).astype(dtype)
    if dtype != np.float32 and op in (torch.div, torch.atan2):
        check(lambda a, b: [T.div(a, b, rounding_mode=mode) for mode in ("floor", "trunc")], a, -b)
    elif dtype == np.float32 and on_integers:
        check(lambda a, b: call(op if op in vocabulary.BITWISE else torch.logical_xor, a > 0, b > 2), a, b)
    else:
        check(lambda a, b: call(op, a, b), a, b)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_bitwise_ops_keep_every_bit(dtype):
    limits = np.iinfo(dtype)
    a = np.random.default_rng(0).integers(limits.min, limits.max, 20, dtype)
    a[:4] = limits.min, limits.max, -1, 0
    check(lambda a, b: [call(op, a, b) for op in vocabulary.BITWISE], a[:, None], a, atol=0)


def in_both_formats(function, *inputs):
    module = module_of(function, inputs, dynamic=(0,))
    return run_onnx(exported_onnx(module), *inputs), LiteRT(bridge.to_tflite(module))(*inputs)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.int8])
def test_integers_keep_every_digit_and_wrap_round(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.random.default_rng(0).integers(low, high, (2, 5), dtype) | 1
    a, b = (
        np.array([3, -2, 7, -1, 0, 2, low, low, high], dtype),
        np.array([39, 63, 1, high, 70, high // 2 + 1, 3, -7, low], dtype),
    )

    def function(x, a, b):
        products = [T.prod(x, 0), T.prod(x, 1, True), einsum("ij,kj->i", [x, x])]
        return *products, x**5, a[:6] ** b[:6], T.fmod(a, b)

    expected = [x.prod(0, dtype), x.prod(1, dtype, keepdims=True), np.einsum("ij,kj->i", x, x)]
    expected += [x**5, a[:6] ** b[:6], np.fmod(a, b)]
    for results in in_both_formats(function, x, a, b):
        assert_same(results, expected)


def test_an_integer_to_the_power_of_zero_or_less():
    for (y,) in in_both_formats(T.pow, np.array([3, -1, -1, 1, 0, 5]), np.array([-1, -3, -2, -9, 0, 0])):
        assert y.tolist() == [0, -1, 1, 1, 1, 1]


def test_rounding_leaves_integers_alone():
    x = np.array([2**60 + 1, -3])
    for results in in_both_formats(lambda x: [T.floor(x), T.ceil(x), T.round(x)], x):
        assert_same(results, [x] * 3)


def test_the_likeliest_class_needs_no_rule_for_nan():
    source = parse("g (float[3, 3] x) => (int64[3, 1] y) { p = Softmax(x) y = ArgMax<axis = 1>(p) }")
    x = np.float32([[1, np.nan, 2], [0, 3, 1], [0, 1, np.inf]])
    content = bridge.to_tflite(module := bridge.to_torch(source))
    assert_same(outputs_of(module, x), expected := run_onnx(source, x))
    check_export(content, [[x]], [expected])
    assert set(op_counts(content)) == {"SOFTMAX", "ARG_MAX", "RESHAPE"}


def test_a_sum_of_floats_that_became_integers():
    for (y,) in in_both_formats(lambda x: T.sum(cast(x, torch.int64), [0]), np.float32([2**60, 1, 1])):
        assert y == 2**60 + 2


def test_sizes_need_not_suit_a_body_that_does_not_run():
    def function(x):
        joins = (partial(lambda axis: [T.cat([x, x[1:]], axis)], axis) for axis in (0, 1))
        halves = control.loop(lambda y: [literal(False), y + x[::2]], T.sum(x, [0, 1]) > 99.0, [x])
        return *control.branch(x.shape[0], *joins), *halves

    calls = [[normal(3, 2)], [normal(5, 4)]]
    content = bridge.to_tflite(module_of(function, calls[0], dynamic=(0, 1)), calls[0])
    check_export(content, calls, [[np.concatenate([x, x[1:]]), x] for (x,) in calls])


def test_grid_sample():
    def sampled(x, grid):
        return F.grid_sample(x, grid, mode="bilinear", padding_mode="reflection", align_corners=False)

    check(sampled, IMAGE, normal(2, 3, 5, 2), dynamic=(2,))


@pytest.mark.parametrize("name", CALLS)
def test_call(name):
    check(CALLS[name], X)


@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax], ids=names)
def test_softmax_of_nothing(op):
    def function(x):
        picked = indexing.gather(x, 2, T.nonzero(x[0, 0] > 9.0)[:, 0])
        return [call(op, empty, -1) for empty in (picked, x[..., 4:], x[0, 0, 4:])]

    check(function, X, dynamic=(2,))
    check(lambda x: call(op, x, -1), X[0, :, :0], dynamic=())
    for x in X, X[0]:
        content = bridge.to_tflite(module_of(lambda x: call(op, x, -1), [x], dynamic=(x.ndim - 1,)))
        expected = op(torch.from_numpy(x).double(), -1).float().numpy()
        check_export(content, [[x[..., :0]], [x]], [[x[..., :0]], [expected]])


def test_attention_over_any_length_keeps_the_builtin_softmax():
    counts = check(lambda x: T.softmax(x @ T.permute(x, [0, 2, 1]), -1), X, dynamic=(1,))
    assert counts["SOFTMAX"] == 1


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int16])
def test_the_extremes_of_nothing_are_the_limits_of_its_dtype(dtype):
    module = module_of(
        lambda x: [call(op, cast(x, dtype), [0]) for op in (torch.amax, torch.amin)], [WIDE], (0,)
    )
    limits = [False, True] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    for results in (LiteRT(bridge.to_tflite(module))(WIDE[:0]), run_onnx(exported_onnx(module), WIDE[:0])):
        assert [y.item() for y in results] == limits


def test_special_numbers():
    check(lambda x: [T.isnan(x), T.isinf(x)], np.float32([np.nan, 1, np.inf, -np.inf, 0]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16])
def test_plain_narrow_integers(dtype):
    def function(x):
        moved = T.permute(x[:, 1:], [2, 0, 1])
        scaled = [
            (cast(T.reshape(moved, [-1, n]), torch.float32) - 3.0) * scale
            for n, scale in ((2, 0.5), (4, 0.25))
        ]
        return *scaled, moved, T.flip(x, [1])[0], full(x.shape, 3, x.dtype)

    check(function, np.abs(X * 30).astype(dtype))


def test_many_axes():
    def function(x):
        y = x[..., :1] / x[:, :1]
        moved = F.linear(T.permute(x[None], [6, 1, 3, 0, 2, 5, 4]), weight(3, 3))
        return (
            y,
            y > 0.0,
            T.where(y > 0.0, y, x),
            x[:, 1:, :, ::2],
            x[:, :, 1],
            F.pad(x, [1, 0, 0, 2]),
            moved,
            x @ x,
        )

    check(function, normal(2, 2, 3, 3, 2, 2))


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("name", windows_of(1))
def test_windows(name, axes):
    check(windows_of(axes)[name], normal(2, 4, *[6, 5, 4][:axes]), dynamic=(0, 2))


def test_convolutions_have_no_transposes_between_them():
    def normalised(x):
        return F.batch_norm(x, weight(4), T.abs(weight(4)), weight(4), weight(4), eps=1e-3)

    def function(x):
        first = T.relu(normalised(F.conv2d(x, weight(4, 4, 3, 3), None, [1, 1], [1, 1], [1, 1], 1)))
        second = F.conv2d(normalised(first), weight(4, 1, 3, 3), weight(4), [1, 1], [1, 1], [1, 1], 4)
        pooled = F.max_pool2d(T.cat([first + second, first], 1), [2, 2], [2, 2], [0, 0], [1, 1])
        return T.mean(F.conv2d(pooled, weight(3, 8, 1, 1), None, [1, 1], [0, 0], [1, 1], 1), [2, 3])

    counts = check(function, IMAGE)
    assert (counts["TRANSPOSE"], counts["RELU"], counts["PAD"], counts["MUL"]) == (1, 0, 0, 1)


def test_integer_products_are_exact():
    def function(x):
        values, scale, zero = call(integer.dynamic_quantize, x)
        matrix = from_source(torch.full((700, 3), 127, dtype=torch.int8), "matrix")
        filters = from_source(torch.arange(-6, 6, dtype=torch.int8).reshape(2, 2, 3), "filters")
        offset = literal(-3, torch.int8)
        sums = call(integer.integer_conv, values, filters, zero, offset, [2], [1], [1], 1)
        return scale, call(integer.integer_matmul, values, matrix, zero, offset), sums

    check(function, np.abs(normal(2, 2, 700)).clip(0, 0.3) * 3 + normal(2, 2, 700, seed=1) / 99)


@pytest.mark.parametrize("xnnpack", [False, True])
def test_failed_assertion_stops_the_runtime(xnnpack):
    def function(x):
        require(T.amin(x, [0]) > 0, "it must be positive")
        return x // 2

    x = np.array([4, 7])
    run = LiteRT(bridge.to_tflite(module_of(function, [x])), xnnpack)
    assert run(x)[0].tolist() == [2, 3]
    for unfit in (-x, x << 40):  # TFLite divides int32 only
        with pytest.raises(RuntimeError, match="GATHER"):
            run(unfit)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cast(x, torch.float64), "do not compute in torch.float64"),
        (lambda x: T.real(FFT.rfft(x, x.shape[0], 0)), "fft_rfft at .* must be fixed"),
        (lambda x: F.interpolate(x[None], [5, 5], mode="area"), "interpolate at .* 'area'"),
    ],
)
def test_refusal_leaves_the_file_alone(function, message, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(b"old")
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.to_tflite(module_of(function, [X], dynamic=(0,)), path=path)
    assert path.read_bytes() == b"old"
