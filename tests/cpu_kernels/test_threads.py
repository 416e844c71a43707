"""Helper threads, concurrent callers and forks."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.cpu_kernels.cases import (
    TOLERANCE,
    distance,
    exit_code_of,
    in_float64,
    needs_posix,
    on_linux,
    plain_lstm,
    random_call,
    run,
    threads_of_this_process,
)


def large_call(seed=0):
    return plain_lstm(30, 1 + seed, 40, 400, seed)


@pytest.mark.parametrize("op", ["lstm", "gru"])
@pytest.mark.parametrize("threads", [2, 5])
def test_results_do_not_depend_on_the_thread_count(op, threads, share_between):
    calls = [random_call(op, seed, steps=25, hidden=160 + 2 * seed) for seed in range(20)]
    alone = [run(call) for call in calls]
    share_between(threads)
    torch.testing.assert_close([run(call) for call in calls], alone, rtol=0, atol=0, equal_nan=True)


def test_concurrent_calls():
    calls = [large_call(seed) for seed in range(4)]
    expected = [in_float64(call) for call in calls]
    torch.set_num_threads(2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, calls * 10))
    assert max(map(distance, results, expected * 10)) < TOLERANCE


def calls_where_no_thread_can_start():
    expected = run(call := large_call())[0].numpy()  # on one thread, since OpenMP does not survive a fork
    torch.set_num_threads(2)
    threading.stack_size(2**60)
    before = threads_of_this_process()
    assert all((run(call)[0].numpy() == expected).all() for _ in range(3))
    assert threads_of_this_process() == before


@on_linux
def test_a_call_finishes_when_no_thread_can_start(no_garbage):
    assert exit_code_of(calls_where_no_thread_can_start, "fork") == 0


@pytest.fixture
def no_garbage():
    """A fork that collected an earlier test's runtime would wait for threads that it does not have."""
    gc.collect()


@on_linux
def test_a_fork_starts_its_own_helpers_as_torch_allows(no_garbage):
    torch.set_num_threads(2)
    call = large_call()
    expected = run(call)[0].numpy()

    def child():
        for threads in (1, 3):
            torch.set_num_threads(threads)
            before = threads_of_this_process()
            assert (run(call)[0].numpy() == expected).all()
            assert threads_of_this_process() - before == threads - 1

    assert exit_code_of(child, "fork") == 0


@needs_posix
def test_forked_data_loader_workers(no_garbage):
    torch.set_num_threads(2)
    call = large_call()
    run(call)
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=lambda _: run(call), multiprocessing_context="fork", timeout=60
    )
    expected = in_float64(call)
    assert [distance(results, expected) < TOLERANCE for results in loader] == [True] * 4
