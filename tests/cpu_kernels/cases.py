"""Seeded random calls, and their comparison with the reference in float64."""

import ctypes
import itertools
import mmap
import multiprocessing
import random
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

import bridge
from bridge._calls import GruCall, LstmCall
from bridge._runtime import int8

TOLERANCE = 2e-5  # of a result's largest finite magnitude, or of 1 if that is less
SIZES = (1, 2, 3, 5, 8, 15, 16, 17, 24, 31, 33, 48, 63, 64, 65, 70, 129)
FUNCTIONS = (
    *("sigmoid", "tanh", "relu", "softsign", "softplus", "elu(0.7)", "leaky_relu(0.1)"),
    *("thresholded_relu(0.3)", "affine(0.4,0.1)", "hard_sigmoid(0.2,0.5)", "scaled_tanh(1.2,0.6)"),
    "clip(-0.4,0.9)",
)
_STEP_SIZES = {
    "int8": lambda x: x.abs().amax(-1, True) / 127,
    "int8_asymmetric": lambda x: (x.amax(-1, True).clamp(min=0) - x.amin(-1, True).clamp(max=0)) / 255,
}

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and mprotect")


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def threads_of_this_process():
    return len(list(Path("/proc/self/task").iterdir()))


def exit_code_of(function, start_method="spawn"):
    """A fork is quicker, but cannot use autograd or OpenMP once other tests have started their threads."""
    process = multiprocessing.get_context(start_method).Process(target=function, daemon=True)
    process.start()
    process.join(300)
    return process.exitcode


def beside_a_guard_page(tensor, after):
    """A copy of `tensor` that touches an unreadable page, after its end or before its start."""
    page, size = mmap.PAGESIZE, tensor.numel() * tensor.element_size()
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for guard in (start, start + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    offset = page + room - size if after else page
    copy = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
    return copy.view(tensor.shape).copy_(tensor)


def run(call, backend="cpu"):
    name = "lstm" if isinstance(call, LstmCall) else "gru"
    with bridge.use_backend(backend):
        return getattr(torch.ops.bridge, name).default(**call._asdict())


def map_tensors(function, call):
    return pytree.tree_map_only(torch.Tensor, function, call)


def in_float64(call):
    return run(map_tensors(lambda t: t.double() if t.is_floating_point() else t, call), "reference")


def plain_lstm(steps, batch, inputs, hidden, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, w_ih, w_hh, bias = (
        torch.randn(shape, generator=generator)
        for shape in ((steps, batch, inputs), (4 * hidden, inputs), (4 * hidden, hidden), (4 * hidden,))
    )
    return LstmCall(x, [w_ih / inputs**0.5], [w_hh / hidden**0.5], [bias])


def random_call(op, seed, **fixed):
    """A call with a random choice of every feature. `fixed` sets sizes, `weights` or the op's options."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    steps = fixed.pop("steps", choose.choice((1, 1, 2, 3, 7, 12)))
    batch = fixed.pop("batch", choose.choice((1, 1, 2, 3, 4, 5, 6, 7, 9, 13)))
    inputs, hidden = fixed.pop("inputs", choose.choice(SIZES)), fixed.pop("hidden", choose.choice(SIZES))
    weights = fixed.pop("weights", choose.choice(("float", "int8", "mixed")))
    directions = choose.choice((1, 1, 2))

    def sometimes(value, otherwise=None):
        return value if choose.random() < 0.35 else otherwise

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def integers(low, high, *shape, dtype=torch.int8):
        return torch.randint(low, high, shape, generator=generator, dtype=dtype)

    def each(make):
        return [make() for _ in range(directions)]

    def vectors(size):
        return each(lambda: normal(size) / 2)

    def matrix(name, rows, depth, zero_points=False):
        if weights == "float" or (weights == "mixed" and choose.random() < 0.5):
            return {name: each(lambda: normal(rows, depth) / depth**0.5)}
        scales, zeros = choose.choice((1, rows)), choose.choice((1, rows))
        fields = {
            name: each(lambda: integers(-128, 128, rows, depth)),
            f"{name}_scale": each(lambda: (normal(scales).abs() + 0.5) / (100 * depth**0.5)),
        }
        if zero_points:
            fields[f"{name}_zero"] = sometimes(each(lambda: integers(-30, 30, zeros)))
        return fields

    count = (3 if op == "lstm" else 2) * choose.choice((1, directions))
    fields = {
        "x": normal(steps, batch, inputs),
        "lengths": sometimes(integers(-1, steps + 3, batch, dtype=choose.choice((torch.int32, torch.int64)))),
        "mask": sometimes(normal(steps, batch) > -0.5),
        "reverse": directions == 1 and sometimes(True, False),
        "gate_clip": sometimes(0.8, 0.0),
        "repeat_output": choose.random() < 0.5,
        "compute": choose.choice(("float", *_STEP_SIZES)),
        **sometimes({"activations": " ".join(choose.choices(FUNCTIONS, k=count))}, {}),
    }
    if op == "gru":
        fields |= matrix("w_ih", 3 * hidden, inputs) | matrix("w_hh", 3 * hidden, hidden)
        fields |= {"bias_ih": sometimes(None, vectors(3 * hidden)), "bias_hh": sometimes(vectors(3 * hidden))}
        fields |= {"h0": sometimes(normal(directions, batch, hidden)), "reset_after": choose.random() < 0.5}
        return GruCall(**fields | fixed)

    gates, projection = choose.choice(("ifgo", "ifgo", "igo", "fgo")), sometimes(choose.choice(SIZES))
    rows, out = len(gates) * hidden, projection or hidden
    fields |= matrix("w_ih", rows, inputs, True) | matrix("w_hh", rows, out, True)
    if projection:
        fields |= matrix("w_proj", out, hidden)
        fields |= {"proj_bias": sometimes(vectors(out)), "proj_clip": sometimes(0.3, 0.0)}
    fields |= {
        "gates": gates,
        "bias": sometimes(None, vectors(rows)),
        "h0": sometimes(normal(directions, batch, out)),
        "c0": sometimes(normal(directions, batch, hidden)),
        "peephole": sometimes(vectors(rows - hidden)),
        "norm_gain": sometimes(vectors(rows)),
        "norm_eps": choose.choice((1e-8, 1e-2)),
        "cell_clip": sometimes(0.6, 0.0),
    }
    return LstmCall(**fields | fixed)


def expectation(call):
    """The float64 results, and which rows came so near an int8 tie that float32 may round the other way."""
    near_tie = torch.zeros(call.x.shape[1], dtype=torch.bool)

    def watched(rounding, step_size):
        def round_and_watch(x, dims):
            near = ((x / step_size(x) % 1 - 0.5).abs() < 2e-4).any(-1)
            near_tie.logical_or_(near.any(0) if near.ndim == 2 else near)
            return rounding(x, dims)

        return round_and_watch

    roundings = {name: watched(int8.ROUNDINGS[name], step_size) for name, step_size in _STEP_SIZES.items()}
    with mock.patch.dict(int8.ROUNDINGS, roundings):
        return in_float64(call), near_tie


def distance(actual, expected):
    """The largest error, in TOLERANCE's units. A NaN or an infinity out of place is infinitely far."""
    errors = [0.0]
    for got, wanted in zip(actual, expected, strict=True):
        assert got.shape == wanted.shape
        error = (got - wanted).abs().nan_to_num(torch.inf, torch.inf)
        error[(got == wanted) | (got.isnan() & wanted.isnan())] = 0
        errors.append(float(error.max() / wanted.nan_to_num(0, 0, 0).abs().max().clamp(min=1)))
    return max(errors)


def check_random(op, seed, prepare=lambda call: call, **fixed):
    """Draws until float32 can be expected to follow float64, as plain torch shows, then checks the kernel."""
    for attempt in itertools.count():
        call = prepare(random_call(op, 1000 * seed + attempt, **fixed))
        expected, near_tie = expectation(call)

        def error(backend, call=call, expected=expected, rows=~near_tie):
            return distance([r[:, rows] for r in run(call, backend)], [r[:, rows] for r in expected])

        if not near_tie.all() and error("reference") < TOLERANCE / 10:
            assert error("cpu") < TOLERANCE, f"{op}, seed {seed}"
            return
        assert attempt < 50
