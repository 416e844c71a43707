"""Helpers take part in long calls, and change no result."""

import copy
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

import bridge
from bridge._builder import F, T
from bridge._builder.graph.constants import literal
from bridge._builder.operations import control, indexing
from bridge._native import strands
from bridge._native.function import NativeFunction
from tests.calls import module_of
from tests.cpu_kernels.cases import on_linux, threads, threads_of_this_process
from tests.native import test_recurrent, test_tiles
from tests.native.checks import check, check_refused, check_together, stored, whole
from tests.native.machines import seeds


@pytest.fixture
def shared(monkeypatch):
    """Native calls have three threads. torch has one, since more are slow on a busy machine."""
    monkeypatch.setattr(NativeFunction, "__call__", threads(3)(NativeFunction.__call__))
    with threads(1):
        yield


@pytest.fixture(scope="module")
def product():
    """A compiled product of a few milliseconds, its input, and its exact result."""
    x, w = whole(1001, 256), whole(500, 256)
    return (
        bridge.compile(module_of(lambda x: F.linear(x, stored(w)), [x]), [x]),
        x,
        (x.double() @ w.double().T).float(),
    )


def in_a_child(function):
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            function()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@seeds(2)
def test_pieces_cover_every_kind_of_kernel(seed, shared):
    r = random.Random(seed)
    m, k, n = (r.randrange(90, 200) for _ in range(3))
    image, tall = whole(2, 5, m // 3, n // 3), whole(r.randrange(700, 900), 400)
    cases = [
        test_tiles.case(r, F.linear, whole(3, m, k), whole(n, k), whole(n)),
        test_tiles.case(r, F.linear, tall, whole(300 + n, 400)),
        test_tiles.case(r, T.matmul, whole(3, m, k), whole(3, k, n)),
        test_tiles.case(
            r, lambda x, w: F.conv2d(x, w, None, [1, 1], [1, 1], [1, 1], 1), image, whole(40, 5, 3, 3)
        ),
        (lambda x: [x * x, T.sum(x, [0]), T.amax(x, [1]), T.permute(x, [1, 0]) + 1.0], tall),
    ]
    check_together(cases, seed=seed % 2, tolerance=0)


@pytest.mark.parametrize("seed", [0, 1, 3, 4])
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_directions_and_rows_side_by_side(name, seed, shared, monkeypatch):
    """In several stretches, with any options."""
    monkeypatch.setattr(strands, "_LEAST_LAYER_WORK", 0)
    monkeypatch.setattr(strands, "CYCLES_BETWEEN_POLLS", 100_000)
    monkeypatch.setattr(strands, "_side_by_side", spy := Mock(wraps=strands._side_by_side))
    functions = "sigmoid tanh tanh" if name == "lstm" else "sigmoid tanh"
    test_recurrent._check(
        name, seed, batch=8 + seed, steps=20, hidden=48, compute="float", activations=functions
    )
    spy.assert_called_once()


def test_a_check_that_fails_in_a_strand_fails_the_call(shared):
    def two_scans(x, picks):
        def step(total, row, pick):
            return [total + indexing.gather(row, 0, pick)]

        start = literal(torch.zeros(3))
        return [control.scan(step, [start], [x, rows])[0] for rows in (picks[:, 0], picks[:, 1])]

    x, picks = whole(500, 5), torch.randint(5, (500, 2, 3))
    bad = [picks.index_put(tuple(torch.tensor([[400], [i], [1]])), torch.tensor(5)) for i in (0, 1)]
    check_refused(module_of(two_scans, [x, picks]), [x, picks], *([x, each] for each in bad))


def test_strands_with_loops_of_their_own(shared):
    def two_scans(x, picks):
        def step(total, row, pick):
            return [T.index_put(total, [pick], T.cumsum(row, 0)) + total]

        return [control.scan(step, [literal(torch.zeros(5))], [x * n, picks])[0] for n in (2.0, 3.0)]

    check(two_scans, whole(6, 3), torch.stack([torch.randperm(5)[:3] for _ in range(6)]), tolerance=0)


@on_linux
@threads(3)
def test_the_count_of_threads_is_honoured_at_each_call_and_after_a_fork(product):
    fast, x, expected = product
    assert fast(x).equal(expected)

    def count():
        for most in (1, 2, 4):
            torch.set_num_threads(most)
            before = threads_of_this_process()
            y = fast(x)
            assert threads_of_this_process() - before == most // 2
            assert (y.numpy() == expected.numpy()).all()

    in_a_child(count)


@on_linux
@threads(3)
def test_a_fork_in_the_middle_of_another_threads_call(product):
    (fast, x, expected), is_over = product, threading.Event()

    def keep_calling():
        while not is_over.is_set():
            fast(x)

    def call():
        assert (fast(x).numpy() == expected.numpy()).all()
        assert threads_of_this_process() == 3

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_calling)
        try:
            for _ in range(5):
                time.sleep(0.003)
                in_a_child(call)
        finally:
            is_over.set()


@threads(3)
def test_streams_contend_for_the_helpers(product):
    fast, x, expected = product

    def stream(scale):
        own, given, wanted = copy.deepcopy(fast), x * scale, expected.numpy() * scale
        return all((own(given).numpy() == wanted).all() for _ in range(20))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(stream, [1, 2]))


@on_linux
@threads(2)
def test_an_interrupt_stops_loops_that_run_side_by_side():
    def two_scans(x):
        steps, w = T.broadcast_to(x[:1, :1], [2**31 - 1, 1]), stored(torch.eye(64))
        return [control.scan(lambda h, row: [F.linear(h, w) + row], [x * n], [steps])[0] for n in (2.0, 3.0)]

    fast = bridge.compile(module_of(two_scans, [x := torch.zeros(1, 64)]), [x])
    timer = threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            fast(x)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, handler)
