"""Branches, loops and state, whose values share memory from one step to the next."""

import random

import pytest
import torch

from bridge._builder import Block, Constant, F, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal
from bridge._builder.operations import control, indexing
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, State, placeholder
from bridge._passes.state import with_state_mode
from bridge._runtime.signature import Port, Signature
from tests.calls import module_of
from tests.native.checks import check, check_module, check_refused, stored, whole
from tests.native.machines import LAYOUTS, seeds


def bounded(x):
    return x - T.floor(x / 8.0) * 8.0 - 4.0


def _updates(r, values, count, depth):
    """`count` square matrices, which may be any of `values` as they are, or moved, or made from them."""
    values, side = list(values), values[0].shape[0]

    def inner(count):
        seed = r.random()  # a body is recorded more than once
        return lambda *more: _updates(random.Random(seed), [*values, *more, *more], count, depth - 1)

    def scanned(a, b):
        steps, body = r.choice([1, 2, 3]), inner(3)
        *carried, stack = control.scan(body, [a, b], [T.stack([a, b, a][:steps])])
        return [*carried, stack[r.randrange(steps)]]

    def repeated(a, b):
        body = inner(2)
        start = cast(T.abs(a[0, 0]), torch.int64)
        return control.loop(lambda n, *rest: [n < 2, n + 1, *body(*rest)], start < 3, [start, a, b])[1:]

    steps = [
        lambda a, b: [T.permute(a, [1, 0]), T.flip(b, [r.randrange(2)])],
        lambda a, b: [bounded(a + b), T.broadcast_to(a[:1], a.shape)],
        lambda a, b: [bounded(a @ b + a)],
        lambda a, b: [bounded(F.linear(a, stored(torch.eye(side).roll(1, 0))) + b)],
        lambda a, b: [F.pad(a[1:], [0, 0, 0, 1]), T.cat([a[:, 1:], b[:, :1]], 1)],
        lambda a, b: [indexing.gather(a, 0, cast(b[0], torch.int64) % side)],
        lambda a, b: [bounded(T.cumsum(a, 0) - T.amax(b, [1], True))],
        lambda a, b: [T.sort(a, dim=0, descending=False, stable=True)[0]],  # in torch
        lambda a, b: [cast(cast(a, torch.float16) * 2.0, torch.float32) * 0.5],  # and held by Python
        lambda a, b: [literal(torch.full(a.shape, 2.0))],
    ]
    if depth:
        steps += [scanned, repeated, lambda a, b: control.branch(a[0, 0] > b[-1, 0], inner(2), inner(2))] * 3
    for _ in range(r.randint(depth, 2 + depth)):
        values += r.choice(steps)(*r.choices(values[-5:], k=2))
    return [values[-1], *r.choices(values[-6:], k=count - 1)][:: r.choice([1, -1])]


@seeds(21)
def test_nested_control_flow(seed):
    side = random.Random(seed).choice([2, 5, 17])
    calls = [[whole(side, side) for _ in range(2)] for _ in range(3)]
    module = module_of(lambda *xs: _updates(random.Random(seed), xs, 5, 2), calls[0])
    plan = check_module(module, *calls, seed=seed, in_torch=None, tolerance=0)
    assert not {"If", "Scan", "While"} & {name for name, _ in plan.torch_calls}


@seeds(3)
def test_carried_values_may_swap_and_alias(seed):
    def body(a, b, c, d, last, row):
        return b, a, a, T.permute(d, [1, 0]) + row, c[-1] + last, c, last

    def function(x, rows):
        return control.scan(body, [x[0], x[1], x[0], x[2], rows[0]], [rows])

    check(function, whole(3, 17, 17), whole(5, 17), seed=seed, tolerance=0)


@pytest.mark.parametrize("seed", [0, 1])
def test_overlapping_tiles_add_to_a_carried_value_once(seed):
    def function(total, rows, w):
        return control.scan(lambda total, row: [total + row @ w], [total], [rows])

    check(function, whole(37, 137), whole(2, 37, 5), whole(5, 137), seed=seed, tolerance=0)


def test_what_a_loop_reads_first_outlives_what_it_makes_later():
    def function(x, rows):
        outside = T.cumsum(x, 0)

        def step(total, row):
            return [T.cumsum(T.cumsum(T.cumsum(row + outside, 0), 0), 0) + total]

        return control.scan(step, [x], [rows])

    check(function, whole(16), whole(3, 16), seed=LAYOUTS.index("packed"), tolerance=0)


def _stateful(update, mode, side):
    port = Port("x", torch.float32, (side, side))
    with scope.program_scope():
        x = placeholder(port)
        state = [Value(x.type) for _ in range(3)]
        slots = tuple(State(f"s{i}", Constant(whole(side, side)), x.shape) for i in range(3))
        body = Block([x, *state], [*state, *update(x, *state)])
        return to_module(with_state_mode(Program(Signature((port,), ("a", "b", "c")), body, slots), mode))


@seeds(7)
@pytest.mark.parametrize("mode", ["keep", "explicit"])
def test_state(mode, seed):
    def update(x, a, b, c):
        return _updates(random.Random(seed), [x, a, b, c], 3, 1) if seed else [b, T.flip(a, [0]), x @ c]

    calls = [[whole(5, 5) for _ in range(1 if mode == "keep" else 4)] for _ in range(4)]
    check_module(_stateful(update, mode, 5), *calls, seed=seed, in_torch=None, tolerance=0)


def test_a_check_inside_a_loop_or_a_branch_counts_only_where_it_runs():
    def function(x, picks):
        def step(total, i):
            return control.branch(i[0] > 9, lambda: [total], lambda: [total + indexing.gather(x, 0, i)])

        return control.scan(step, [x[:1]], [picks])

    x, good, bad = whole(4, 3), torch.tensor([[1], [50], [3]]), torch.tensor([[1], [2], [4]])
    check_refused(module_of(function, [x, good]), [x, good], [x, bad], seed=1)
