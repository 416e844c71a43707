"""Small float models, built without tracing, and what the tests ask of their calibrated forms."""

import numpy as np
import torch

import bridge
from bridge._builder import Block, Constant, F, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Type
from bridge._builder.operations import control, recurrent
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, State, placeholder
from bridge._runtime.signature import Port, Signature
from tests.helpers import outputs_of
from tests.programs import program_of, weight
from tests.tflite.models import unpacked


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32))


def w(*shape, seed=0, name="w"):
    return weight(normal(*shape, seed=seed) / np.prod(shape[1:] or [4]) ** 0.5, name)


def dense(x, size, name="dense"):
    with scope.labelled(f"model/{name}/add"):
        return F.linear(x, w(size, x.shape[-1], seed=len(name), name=name), w(size, name=f"{name}_bias"))


def conv(x, size, *window, groups=1, stride=1, padding=1):
    rank, filters = len(window), w(size, x.shape[1] // groups, *window)
    op = F.conv2d if rank == 2 else F.conv1d
    return op(x, filters, w(size), [stride] * rank, [padding] * rank, [1] * rank, groups)


def lstm(x, directions=1, gates="ifgo", out=6, **more):
    rows, each = 6 * len(gates), range(directions)
    shapes = {"w_ih": (rows, x.shape[2]), "w_hh": (rows, out), "bias": (rows,)}
    weights = {name: [w(*shape, seed=d) for d in each] for name, shape in shapes.items()}
    with scope.labelled("model/lstm"):
        return recurrent.lstm(x, "lstm", gates=gates, **weights, **more)


def gru(x, directions=1, **more):
    shapes = {"w_ih": (18, x.shape[2]), "w_hh": (18, 6), "bias_ih": (18,), "bias_hh": (18,)}
    weights = {name: [w(*shape, seed=d) for d in range(directions)] for name, shape in shapes.items()}
    with scope.labelled("model/gru"):
        return recurrent.gru(x, "gru", **weights, **more)


def by_time(x):
    return T.permute(x, [1, 0, 2])


def image_network(x):
    positive, mean = Constant(normal(4).abs() + 0.5), Constant(normal(4))
    y = T.relu(F.batch_norm(conv(x, 4, 3, 3), mean, positive, positive, w(4, seed=1), eps=1e-3))
    y = F.max_pool2d(y, [2, 2], [2, 2], [0, 0], [1, 1])
    y = T.clamp(conv(conv(y, 4, 3, 3, groups=4), 4, 1, 1, padding=0) + y, 0.0, 6.0)
    y = F.avg_pool2d(y, [3, 3], [1, 1], [0, 0], count_include_pad=True)
    return T.softmax(dense(y[:, :, 0, 0], 3), -1)


def attention(x):
    y = F.layer_norm(x, [4], w(4), w(4, seed=1), 1e-5)
    mask = Constant(torch.full((5, 5), -1e9).triu(1), "mask")
    return T.softmax(dense(y, 4, "q") @ T.permute(dense(y, 4, "key"), [0, 2, 1]) / 2.0 + mask, -1) @ y


def branching(x):
    def then():
        return [T.tanh(dense(x, 3))]

    return control.branch(T.amax(x, [0, 1, 2]) > 2.0, then, lambda: [dense(x, 3, "other")])


def counting(x):
    def step(count, y):
        return count < 2, count + 1, T.tanh(dense(y, 4) + x)

    return control.loop(
        step, Constant(torch.tensor(True)), [Constant(torch.tensor(0, dtype=torch.int32)), x]
    )[1]


SEQUENCE, IMAGE = [None, 5, 4], [None, 2, 6, 6]
MODELS = {
    "convolutional": (image_network, IMAGE),
    "lstm": (lambda x: dense(lstm(by_time(x))[0][-1], 3), SEQUENCE),
    "gru": (lambda x: dense(gru(by_time(x))[0][-1], 3), SEQUENCE),
    "last state": (lambda x: dense(lstm(by_time(x))[1][0], 3), SEQUENCE),
    "two lstms": (lambda x: lstm(lstm(by_time(x), 2)[0]), SEQUENCE),
    "coupled lstm": (lambda x: lstm(by_time(x), gates="igo", peephole=[w(12)], cell_clip=1.0), SEQUENCE),
    "normed lstm": (lambda x: lstm(by_time(x), out=3, w_proj=[w(3, 6)], norm_gain=[w(24, seed=1)]), SEQUENCE),
    "started lstm": (lambda x: lstm(by_time(x), h0=T.tanh(c := dense(x[:, 0], 6)[None]), c0=c), SEQUENCE),
    "relu lstm": (lambda x: lstm(by_time(x), activations="hard_sigmoid(0.2,0.5) relu relu")[0], SEQUENCE),
    "masked gru": (
        lambda x: gru(by_time(x), 2, mask=T.ne(T.relu(by_time(x)[..., 0] + 1.0), 0.0) | True),
        SEQUENCE,
    ),
    "older gru": (lambda x: gru(by_time(x), reset_after=False)[1], SEQUENCE),
    "audio": (
        lambda x: F.silu(conv(F.pad(F.leaky_relu(conv(x, 6, 3), 0.1), [2, 0]), 2, 3, stride=2)),
        SEQUENCE,
    ),
    "upsampling": (
        lambda x: F.conv_transpose2d(x, w(2, 3, 3, 3), None, [2, 2], [1, 1], [1, 1], 1, [1, 1]),
        IMAGE,
    ),
    "joined": (lambda x: T.cat([T.sigmoid(x), dense(x, 2), -x], -1)[:, 1:] - 3.0, SEQUENCE),
    "attention": (attention, SEQUENCE),
    "branch": (branching, SEQUENCE),
    "loop": (counting, SEQUENCE),
}


def module_of(function, dims):
    return to_module(program_of(function, x=dims))


def batches(dims, count=2, rows=16, seed=0):
    return [normal(rows, *dims[1:], seed=seed + i) for i in range(count)]


def calibrated(name, **options):
    """The float module, the calibrated one, and an input that calibration has seen."""
    module, data = module_of(*MODELS[name]), batches(MODELS[name][1])
    data += [data[0] / 2] * (name == "branch")
    return module, bridge.quantize(module, calibration=data, **options), data[0]


def streaming(cell, batch=1, keeps_state=True):
    """It takes one frame at each call."""
    port = Port("x", torch.float32, (batch, 4))
    with scope.program_scope():
        x = placeholder(port)
        states = {
            name: Value(Type(x.dtype, (x.shape[0], 6))) for name in ("h0", "c0")[: 1 + (cell is not gru)]
        }
        y, *following = cell(x[None], **{name: state[None] for name, state in states.items()})
        slots = tuple(State(name, Constant(torch.zeros(())), state.shape) for name, state in states.items())
        body = Block([x, *states.values()], [dense(y[0], 3), *(state[0] for state in following)])
        return to_module(Program(Signature((port,), ("y",)), body, slots, keeps_state))


def snr(got, expected):
    return 10 * np.log10(np.square(expected).sum() / max(np.square(np.subtract(got, expected)).sum(), 1e-30))


def worst_snr(small, module, *inputs):
    return min(map(snr, outputs_of(small, *inputs), outputs_of(module, *inputs)))


def float_tensors(content):
    """How many tensors of a TFLite file hold floats."""
    tensors = (tensor for graph in unpacked(content).subgraphs for tensor in graph.tensors)
    return sum(tensor.type == 0 and 0 not in np.ravel(tensor.shape) for tensor in tensors)
