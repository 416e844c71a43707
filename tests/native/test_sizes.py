"""One function at many sizes, and which function a compiled module chooses for each call."""

import copy
import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import bridge
from bridge._builder import Block, Constant, F, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Type
from bridge._builder.operations import control, indexing
from bridge._builder.operations.tensors import as_value, cast, to_sizes
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, State, placeholder
from bridge._native import calls as native_calls
from bridge._native import families
from bridge._runtime.signature import Port, Signature
from tests.calls import CALLS, X, module_of, windows_of
from tests.native.checks import assert_matches, check_sizes, listed, stored, whole
from tests.native.machines import ROUNDS, seeds
from tests.onnx_models import normal, parse

EDGES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 48, 65)
LENGTH = [(2, "steps", 4)]


def dynamic(function, *shape):
    """Of one input, in which each name is a dynamic size."""
    free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    return module_of(function, [torch.zeros([1 if isinstance(n, str) else n for n in shape])], free)


def at_lengths(function, example, *others, **options):
    calls = [[whole(2, steps, 4)] for steps in (example, *others)]
    return check_sizes(dynamic(function, *LENGTH[0]), LENGTH, *calls, **options)


def functions_of(fast):
    return [version.function for version in fast._functions.kept.values()]


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CALLS))[:: 1 if ROUNDS > 1 else -6])
def test_call(seed, name):
    try:
        module = dynamic(CALLS[name], "a", "b", 4)
    except bridge.BridgeError:
        pytest.skip("it is written for fixed sizes")
    sizes = [(1, 1), (1, 3), (2, 4), (5, 3), (2, 17), (16, 2)]
    calls = [[X], *([normal(a, b, 4)] for a, b in sizes)]
    check_sizes(module, [("a", "b", 4)], *calls, seed=seed, in_torch=None)


@pytest.mark.parametrize("axes", [1, 2][:ROUNDS])
def test_windows(axes):
    def layers(x):
        results = [layer(x) for layer in windows_of(axes).values()]
        return [y for result in results for y in (result if isinstance(result, list) else [result])]

    dims = ("batch", 4, *[5] * (axes - 1), "steps")
    calls = [[torch.randn(1 + steps % 3, *dims[1:-1], steps)] for steps in (12, *EDGES)]
    taken = check_sizes(dynamic(layers, *dims), [dims], *calls, seed=axes)
    assert all(taken[EDGES.index(7) :])


@seeds(2)
def test_attention_at_every_edge(seed, monkeypatch):
    monkeypatch.setattr("bridge._native.attention._LEAST_ROWS", 4)

    def attention(x):
        scores = x @ T.permute(x, [0, 2, 1]) / 8.0 + x[..., :1] + T.unsqueeze(x[..., 1], 1)
        return T.softmax(scores, -1) @ F.linear(x, stored(whole(19, 4)))

    assert all(at_lengths(attention, 6, *EDGES, seed=seed))


def test_the_arena_of_long_attention_is_linear():
    fast = bridge.compile(
        module := dynamic(lambda x: T.softmax(x @ T.permute(x, [0, 2, 1]), -1) @ -x, *LENGTH[0])
    )
    for steps in (3, 4, 300):
        run(fast, module, torch.randn(2, steps, 4))
    small, large = (functions_of(fast)[1].sizes_of((2, steps, 4)).arena for steps in (10_000, 100_000))
    assert large < 11 * small


@seeds(2)
def test_movement_and_reductions_at_every_edge(seed):
    def moves(x):
        steps, across = x.shape[1], T.permute(x, [0, 2, 1])
        yield from (x[:, -3:], x[:, :5], x[:, ::3], T.flip(across, [2]), x[:, -1], T.cat([across, across], 2))
        yield T.reshape(F.pad(x, [0, 0, 0, -steps % 4], value=2.0), [2, -1, 16])
        yield F.pad(across, [steps % 2, steps // 2])
        yield from (T.argmax(across, 2, False), T.amin(x, [1]), T.cumsum(x, 1), T.sum(across, [0, 2]))
        yield indexing.gather(across, 2, T.arange(steps + 2) * 7 % as_value(steps, torch.int64))
        yield T.index_put(T.permute(x, [1, 0, 2]), [literal([-1])], x[:, 0] + 1.0)
        yield cast(across, torch.int8) + cast(T.arange(steps), torch.int8)

    assert all(at_lengths(lambda x: list(moves(x)), 6, *EDGES, seed=seed, tolerance=0))


def test_a_long_sum_keeps_its_digits():
    module, x = dynamic(lambda x: T.sum(x, [0]), "n", 4), torch.full((300_000, 4), 0.1)
    assert all(check_sizes(module, [("n", 4)], [x[:9]], [x[:4096]], [x[:4097]], [x], tolerance=1e-4))


def test_loops_and_calls_in_torch_follow_the_sizes():
    def function(x):
        def step(total, row):
            return [total * 0.5 + T.sort(row * x[0], 0)[0]] * 2

        def double(total):
            return T.sum(total, [0, 1]) < 999.0, total * 2.0

        grown = control.loop(double, literal(True), [T.abs(x[1]) + 1.0])
        return *control.scan(step, [x[1]], [x]), *grown, T.sort(F.pad(x, [0, 0, x.shape[1], 0]), 1)[0]

    assert all(at_lengths(function, 3, 1, 40, 2, 17, seed=1, in_torch={"sort"}))


def test_a_size_may_go_through_floats():
    def function(x):
        (kept,) = to_sizes(cast(T.ceil(T.sqrt(as_value(x.shape[1], torch.float32))), torch.int64))
        return x[:, :kept] + 1.0

    assert all(at_lengths(function, 6, *EDGES, seed=2))


@pytest.mark.parametrize(
    ("function", "takes"),
    [
        (lambda x: x[:, 4], lambda n: n > 4),
        (lambda x: x[:, 2:] + 1.0, lambda n: n > 2),
        (lambda x: T.reshape(x, [2, 3, -1]), lambda n: n % 3 == 0),
        (lambda x: x + stored(whole(6, 4)), lambda n: n == 6),
        (lambda x: x + stored(whole(8, 4))[: x.shape[1]], lambda n: 0 < n <= 8),
        (lambda x: T.cat([x, stored(whole(2, 6, 1))], 2), lambda n: n == 6),
        (lambda x: control.scan(lambda a, row: [a + row], [stored(whole(6, 4))], [x]), lambda n: n == 6),
        (lambda x: control.scan(lambda a, _: [stored(whole(6, 4)) + a[0]], [x[0]], [x]), lambda n: n == 6),
        (lambda x: T.permute(x, [0, 2, 1]) @ stored(whole(6, 3)), lambda n: n == 6),
        (
            lambda x: control.branch(x.shape[1] % 2, lambda: [x[:, 0]], lambda: [-x]),
            lambda n: n and n % 2 == 0,
        ),
    ],
)
def test_what_the_function_assumes_is_checked(function, takes):
    assert at_lengths(function, 6, *range(13), seed=1) == [bool(n and takes(n)) for n in range(13)]


RECURRENT = """g (float[steps, batch, 4] x, float[1, batch, 6] h) => (y, last) {
    all, last = GRU<hidden_size = 6>(x, w, r, "", "", h) y = MatMul(all, out) }"""


def recurrent():
    return bridge.to_torch(parse(RECURRENT, w=normal(1, 18, 4), r=normal(1, 18, 6), out=normal(6, 3))).eval()


def run(fast, module, *inputs):
    with torch.no_grad():
        assert_matches(listed(fast(*inputs)), listed(module(*inputs)))


def test_a_hundred_sizes_compile_three_times_and_the_arena_is_linear():
    fast, r = bridge.compile(module := recurrent()), random.Random(0)
    for steps, batch in [(5, 1), (1, 1), (0, 1), *((r.randint(1, 40), r.randint(1, 9)) for _ in range(100))]:
        x = torch.randn(batch, steps, 4).transpose(0, 1)
        run(fast, module, x if steps % 2 else x.contiguous(), torch.randn(1, batch, 6))
    *_, general = functions = functions_of(fast)
    assert [x.is_dynamic for x in functions] == [False, True, True]
    assert "float32[?, ?, 4], float32[1, ?, 6]" in str(fast) and "1 x the whole call" in str(fast)
    small, large = (general.sizes_of((n, 2, 4), (1, 2, 6)).arena for n in (1000, 100_000))
    assert 90 < large / small <= 100 and small < 2 * 1000 * 2 * (18 + 6) * 4
    with pytest.raises((RuntimeError, ValueError, bridge.BridgeError)):
        fast(torch.randn(3, 2, 4), torch.randn(1, 3, 6))


def test_sizes_that_keep_coming_back_get_their_own_function(monkeypatch):
    monkeypatch.setattr(native_calls, "PATIENCE", 10)
    monkeypatch.setattr(families, "RARE_CALLS", 3)
    fast = bridge.compile(module := dynamic(lambda x: x[:, 2:] * 2.0, *LENGTH[0]))
    counts = []
    for steps, calls in ((9, 30), (8, 8), (8, 8), (2, 3), (2, 1)):
        for _ in range(calls):
            run(fast, module, whole(2, steps, 4))
        counts.append(len(functions_of(fast)))
    assert counts == [1, 2, 3, 3, 4]
    dynamic_one = functions_of(fast)[1]
    run(fast, module, whole(2, 7, 4))
    dynamic_one.idle[0].fit = None  # it would fail at new sizes
    run(fast, module, whole(2, 9, 4))


@pytest.mark.parametrize(("heavy", "dynamic_ones"), [(2**25, [False, True, *[False] * 4]), (0, [True])])
def test_few_sizes_get_their_own_function_and_none_if_weights_are_many(monkeypatch, heavy, dynamic_ones):
    monkeypatch.setattr(native_calls, "PATIENCE", 2)
    monkeypatch.setattr(families, "_MANY_WEIGHT_BYTES", heavy)
    fast = bridge.compile(module := dynamic(lambda x: x * stored(whole(4)), *LENGTH[0]))
    for steps in [*range(1, 9)] * 7:
        run(fast, module, whole(2, steps, 4))
    assert [x.is_dynamic for x in functions_of(fast)] == dynamic_ones
    assert set(fast._shortcuts) <= set(functions_of(fast))


def test_threads_and_streams_share_a_dynamic_function():
    fast, module = bridge.compile(recurrent()), recurrent()
    calls = [(torch.randn(steps, 2, 4), torch.randn(1, 2, 6)) for steps in range(1, 80)]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda stream, x: run(stream, module, *x), itertools.cycle([fast, copy.copy(fast)]), calls
            )
        )
    assert len(functions_of(fast)) == 2


@pytest.mark.parametrize("state", ["keep", "explicit"])
def test_state_goes_on_through_chunks_of_any_length(state):
    with scope.program_scope():
        x = placeholder(port := Port("x", torch.float32, (None, None)))
        old = Value(Type(x.dtype, shape := (x.shape[0], 3)))
        body = Block([x, old], [y := T.cat([old, x], 1), y[:, -3:]])
        slots = (State("last", Constant(torch.zeros(())), shape),)
    module = to_module(Program(Signature((port,), ("y",)), body, slots, keeps_state=state == "keep"))
    fast = bridge.compile(module)
    for batch in (1, 3, 2):
        bridge.reset_state(nn.ModuleList([module, fast]))
        for steps in (4, 4, 1, 9, 4, 2):
            run(fast, module, whole(batch, steps), *[whole(batch, 3)] * (state == "explicit"))
    assert len(functions_of(fast)) == 3 and "in torch" not in str(fast)
    if state == "keep":
        with pytest.raises(bridge.BridgeError, match="reset_state"):
            fast(whole(5, 2))


class Tagger(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.lstm, self.head, self.finish = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 3), finish

    def forward(self, x):
        return self.finish(self.head(self.lstm(x)[0]))


def test_an_ordinary_module_takes_any_size_on_the_path_that_was_traced():
    model = Tagger(lambda y: (y if y.shape[1] > 1 else -y) if y.shape[1] < 20 else y.mean(1)).eval()
    fast = bridge.compile(model)
    for batch, steps in ((1, 5), (2, 7), (1, 19), (5, 1), (3, 2), (2, 20), (1, 33)):
        run(fast, model, torch.randn(batch, steps, 4))
    assert [x.is_dynamic for x in functions_of(fast)] == [False, True, True]
    assert "1 x the whole call" in str(fast)


def test_a_module_that_fixes_a_size_says_so():
    fast = bridge.compile(model := nn.Sequential(Rows()))
    for rows in (2, 3):
        run(fast, model, torch.randn(rows, 4))
    assert len(re.findall(r"for these sizes alone: .test_sizes.py:\d+ fixes a dynamic size", str(fast))) == 1


class Rows(nn.Module):
    def forward(self, x):
        return sum(x[i] * i for i in range(len(x)))
