"""Each call of the vocabulary as TFLite, against torch, with fixed and with dynamic sizes."""

import math
import operator

import numpy as np
import pytest
import torch
from torch.nn import functional

import bridge
from bridge._builder import FFT, Block, F, T, call, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.constants import from_source, literal
from bridge._builder.lowering import DECOMPOSITIONS
from bridge._builder.operations import control, indexing
from bridge._builder.operations.tensors import cast, einsum, full, require
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, placeholder
from bridge._exporters.tflite.legalise import REWRITTEN
from bridge._exporters.tflite.writer import RULES
from bridge._runtime import int8, integer
from bridge._runtime.signature import Port, Signature
from tests.helpers import outputs_of
from tests.tflite.models import LiteRT, check_export, normal, op_counts


def module_of(function, inputs, dynamic=()):
    """`function` records calls. The axes in `dynamic` are so in the first input."""
    ports = [
        Port(
            f"x{i}",
            torch.as_tensor(x).dtype,
            tuple(None if not i and axis in dynamic else n for axis, n in enumerate(x.shape)),
        )
        for i, x in enumerate(inputs)
    ]
    with scope.program_scope():
        params = list(map(placeholder, ports))
        results = function(*params)
        results = results if isinstance(results, tuple | list) else [results]
        signature = Signature(tuple(ports), tuple(f"y{i}" for i in range(len(results))))
        return to_module(Program(signature, Block(params, results)))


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


def weight(*shape):
    return from_source(torch.from_numpy(normal(*shape, seed=9) / 2), "weight")


X, IMAGE = normal(2, 3, 4), normal(2, 4, 7, 6)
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
    elif op in (torch.bitwise_and, torch.bitwise_or) or (op, dtype) == (torch.pow, np.int64):
        with pytest.raises(bridge.BridgeError, match=f"cannot write {op.__name__} at"):
            check(lambda a, b: call(op, a, b), a, b)
    else:
        check(lambda a, b: call(op, a, b), a, b)


def picks(x):
    return literal(np.arange(math.prod(x)).reshape(x) * 5 % 3)


def growing_loop(x):
    def body(total):
        return T.sum(total, [0, 1, 2]) < 200.0, T.abs(total) * 2.0, total[:, 0]

    return control.loop(body, literal(True), [x])


def nested_control(x):
    def step(total, row):
        positive = T.sum(row, [0, 1]) > 0.0
        (total,) = control.branch(positive, lambda: [total + row * weight(4)], lambda: [total - x[0]])
        return total, total, total

    return control.scan(step, [full(x.shape[1:], 1.0, x.dtype)], [x])


CALLS = {
    "activations": lambda x: [
        F.elu(x, 1.0),
        F.elu(x, 0.4),
        F.leaky_relu(x, 0.1),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
    ],
    "clamp": lambda x: [
        T.clamp(x * 4.0, *bounds) for bounds in ((0.0, 6.0), (-1.0, 1.0), (None, 0.5), (-0.2, 0.3))
    ],
    "predicates": lambda x: [
        ~(x > 0.0),
        (x > 0.0) & (x < 1.0) | (x < -1.0),
    ],
    "integers": lambda x: [
        f(cast(x * 9.0, torch.int64)) for f in (T.abs, T.sign, T.relu, T.floor, T.bitwise_not, T.neg)
    ],
    "rounded division": lambda x: [T.div(x, weight(4), rounding_mode=mode) for mode in ("floor", "trunc")],
    "bare rounding to bytes": lambda x: cast(
        T.clamp(T.round(T.round(x * 9.0) / 2.0 * 1.0000001), 0.0, 255.0), torch.uint8
    ),
    "reductions": lambda x: [
        call(op, x, [0, 2], keep) for op in vocabulary.REDUCTIONS for keep in (False, True)
    ],
    "integer reductions": lambda x: [
        call(op, cast(x * 9.0, t), [1]) for op in (torch.sum, torch.amax) for t in (torch.int64, torch.int8)
    ],
    "arg extremes": lambda x: [
        T.argmax(x, 1, True),
        T.argmin(x, 0),
        T.argmin(cast(x * 2.0, torch.int64), -1),
        T.prod(x, 1),
    ],
    "softmax": lambda x: [call(op, x, axis) for op in (torch.softmax, torch.log_softmax) for axis in (0, -1)],
    "cumulative": lambda x: [
        T.cumsum(x, -2),
        T.cumprod(x, 0),
        T.cumprod(x, 2),
        T.cumsum(cast(x * 9.0, torch.int64), 0),
    ],
    "sort": lambda x: [
        y
        for down in (False, True)
        for v in (T.round(x), cast(x, torch.int64))
        for y in T.sort(v, dim=1, descending=down, stable=True)
    ],
    "slices": lambda x: [
        x[1:],
        x[:-1, ::2],
        x[-1],
        x[:, -2],
        x[0, :, 1:3],
        x[::-1],
        x[x.shape[0] - 1],
        x[: x.shape[0] // 2],
        x[5:],
    ],
    "shapes": lambda x: [
        T.reshape(x, [-1, x.shape[0]]),
        x[:, None],
        T.permute(x, [2, 0, 1]),
        T.tile(x, [2, x.shape[0], 1]),
    ],
    "joins": lambda x: [
        f([v, v], axis)
        for f in (T.cat, T.stack)
        for axis in (0, -1)
        for v in (x, x > 0.0, cast(x, torch.int8), cast(x, torch.int64))
    ],
    "fills": lambda x: [
        T.broadcast_to(x[:, :1], x.shape),
        full(x.shape, 2.0, x.dtype),
        T.arange(x.shape[0]),
        T.full([2], x.shape[0]),
    ],
    "pads": lambda x: [F.pad(x, [2, 1], mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "crops": lambda x: [
        F.pad(x, [-1, 2, 1, -1, 0, 1], value=3.0),
        F.pad(x, [0, 2 - x.shape[0]]),
        F.pad(x > 0.0, [1, 1], value=1.0),
    ],
    "indexing": lambda x: [
        indexing.gather(x, 1, cast(x, torch.int64)),
        call(operator.getitem, x, [slice(None), picks([2, 1]) - 2, picks([3])]),
    ],
    "gather": lambda x: [T.gather(x, 1, picks([2, 5, 3])), T.nonzero(x > 0.0)],
    "scatter": lambda x: [
        T.scatter(x, 2, picks([2, 2, 3]), x * 2.0),
        T.index_put(x, [literal([1, 0]), literal([-1, 1])], weight(4)),
    ],
    "scatter_reduce": lambda x: [
        T.scatter_reduce(x, 1, picks([2, 2, 3]), x * 2.0, how) for how in ("sum", "prod", "amax", "amin")
    ],
    "linear": lambda x: [
        F.linear(x, weight(5, 4), weight(5)),
        F.linear(x[0, 0], weight(5, 4)),
        F.linear(x, x[0]),
    ],
    "matmul": lambda x: [
        x @ T.permute(x, [0, 2, 1]),
        x @ x[0, 0],
        x[0, :, 0] @ x,
        cast(x * 9.0, torch.int32) @ cast(x[0, 0] * 9.0, torch.int32),
    ],
    "einsum": lambda x: [
        einsum("bij,bkj->bki", [x, x]),
        einsum("bij,kj,ki->b", [x, weight(5, 4), weight(5, 3)]),
        einsum("bii->ib", [x[..., :3]]),
    ],
    "rounded rows": lambda x: [call(op, x, [-1]) for op in (int8.round_rows, int8.round_rows_asymmetric)],
    "norms": lambda x: [
        F.layer_norm(x, [3, 4], weight(3, 4), None, 1e-5),
        F.group_norm(x, 3, weight(3), weight(3), 1e-5),
    ],
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x[:, None]] * 3, None, is_causal=True, scale=None
    ),
    "real transforms": lambda x: [
        part(FFT.rfft(x, n, axis)) for part in (T.real, T.imag) for n, axis in ((8, -1), (5, 1), (2, 2))
    ],
    "complex transforms": lambda x: [
        T.abs(f(T.complex(x, x * x), n, 1)) for f in (FFT.fft, FFT.ifft) for n in (3, 4)
    ],
    "inverse real transform": lambda x: [FFT.irfft(T.complex(x, x * x), n, -1) for n in (4, 6, 7, 10)],
    "outputs that need copies": lambda x: [x, x, literal([1.0, 2.0]), x * 2.0, x * 2.0],
    "while with a stack": growing_loop,
    "control flow inside control flow": nested_control,
    "scan of one step": lambda x: control.scan(lambda total, row: [total + row, row], [x], [x[None] * 2.0]),
}


@pytest.mark.parametrize("name", CALLS)
def test_call(name):
    check(CALLS[name], X)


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


def windows_of(axes):
    """Every kind of layer, for this many spatial axes."""
    conv, transposed, max_pool, average_pool = (
        ops[axes - 1]
        for ops in (
            vocabulary.CONVS,
            vocabulary.TRANSPOSED_CONVS,
            vocabulary.MAX_POOLS,
            vocabulary.AVERAGE_POOLS,
        )
    )
    zero, one, two, three = ([n] * axes for n in range(4))
    linear = ("linear", "bilinear", "trilinear")[axes - 1]
    return {
        "conv": lambda x: call(conv, x, weight(5, 4, *three), weight(5), two, one, one, 1),
        "dilated conv": lambda x: call(conv, x, weight(6, 2, *two), None, one, two, two, 2),
        "depthwise conv": lambda x: call(conv, x, weight(8, 1, *three), weight(8), one, one, one, 4),
        "transposed conv": lambda x: call(
            transposed, x, weight(4, 3, *three), weight(3), two, one, one, 1, one
        ),
        "sparse transposed conv": lambda x: call(
            transposed, x, weight(4, 3, *two), None, three, zero, zero, 1, one
        ),
        "grouped transposed conv": lambda x: call(
            transposed, x, weight(4, 3, *two), weight(6), two, zero, one, 2, two
        ),
        "max pool": lambda x: [
            call(max_pool, x, three, stride, one, d) for stride, d in ((one, one), (two, one), (one, two))
        ],
        "average pool": lambda x: [
            call(average_pool, x, three, stride, one, count_include_pad=counts)
            for stride in (one, two)
            for counts in (False, True)
        ],
        "resize": lambda x: [
            F.interpolate(x, [9, 4, 5][:axes], mode=mode, align_corners=corners)
            for mode, corners in (("nearest", None), (linear, False), (linear, True))
        ],
    }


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
        (lambda x: T.det(x[..., :3]), "det at .* no TFLite form"),
        (lambda x: cast(x, torch.float64), "do not compute in torch.float64"),
        (lambda x: T.real(FFT.rfft(x, x.shape[0], 0)), "fft_rfft at .* must be fixed"),
        (lambda x: F.interpolate(x[None], [5, 5], mode="bicubic"), "interpolate at .* 'bicubic'"),
    ],
)
def test_refusal_leaves_the_file_alone(function, message, tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(b"old")
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.to_tflite(module_of(function, [X], dynamic=(0,)), path=path)
    assert path.read_bytes() == b"old"


def test_only_these_calls_have_no_rule():
    refused = {torch.det, functional.grid_sample}
    from bridge._compile.cells import opaque  # which no module holds

    assert (
        set(vocabulary.RULES) - {opaque, *RULES, *REWRITTEN, *DECOMPOSITIONS, *vocabulary.TRAINING} == refused
    )
