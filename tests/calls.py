"""Small programs that between them make every call of the vocabulary, for each back end to run."""

import math
import operator

import numpy as np
import torch

from bridge._builder import FFT, Block, F, T, call, vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.constants import from_source, literal
from bridge._builder.operations import control, indexing
from bridge._builder.operations.tensors import cast, einsum, full
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, placeholder
from bridge._runtime import int8
from bridge._runtime.signature import Port, Signature
from tests.onnx_models import normal


def program_for(function, inputs, dynamic=()):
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
        return Program(signature, Block(params, results))


def module_of(function, inputs, dynamic=()):
    return to_module(program_for(function, inputs, dynamic))


def weight(*shape):
    return from_source(torch.from_numpy(normal(*shape, seed=9) / 2), "weight")


X, IMAGE = normal(2, 3, 4), normal(2, 4, 7, 6)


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
    "softmax": lambda x: [call(op, x, axis) for op in vocabulary.SOFTMAXES for axis in (0, -1)],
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
    "scatter of vectors": lambda x: [
        T.scatter(x[0, 0], 0, literal([3, 1]), x[:, 0, 0]),
        T.scatter_reduce(x[:, 0, 0], 0, literal([1, 1]), x[0, 1], "sum"),
        T.index_put(x, [literal([[-1], [0]])], x[0, :, :1]),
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
        F.batch_norm(x, weight(3), T.abs(weight(3)), weight(3), weight(3), eps=1e-3),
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
    cubic = [("bicubic", False), ("bicubic", True)] if axes == 2 else []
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
            for mode, corners in (("nearest", None), (linear, False), (linear, True), *cubic)
        ],
    }
