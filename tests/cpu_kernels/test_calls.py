"""What a caller can rely on, beyond the numbers."""

import ctypes
import mmap
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bridge
from tests.cpu_kernels.cases import TOLERANCE, distance, in_float64, map_tensors, plain_lstm, random_call, run

needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and mprotect")


@pytest.mark.parametrize("op", ["lstm", "gru"])
def test_results_are_fresh_and_inputs_unchanged(op):
    for seed in range(20):
        call, untouched = random_call(op, seed), random_call(op, seed)
        results = run(call)
        assert all(result.is_contiguous() and result._base is None for result in results)
        for result in results:
            result.fill_(torch.nan)
        torch.testing.assert_close(
            call[: call._fields.index("reverse")], untouched[: call._fields.index("reverse")]
        )


@pytest.mark.parametrize("steps", [1, 50])
def test_changed_weights_are_seen_at_the_next_call(steps):
    call = plain_lstm(steps, 2, 32, 32)._replace(h0=torch.ones(1, 2, 32))
    for weight in (*call.w_ih, *call.w_hh, *call.bias):
        before = run(call)
        weight.numpy()[:] *= -1  # leaves the tensor's version as it was
        assert distance(run(call), in_float64(call)) < TOLERANCE < distance(before, in_float64(call))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    call = map_tensors(lambda tensor: tensor.to(dtype), plain_lstm(30, 2, 9, 21))
    results = run(call)
    assert {result.dtype for result in results} == {dtype}
    assert distance(results, in_float64(call)) < torch.finfo(dtype).eps / 2 + TOLERANCE


def test_torch_defaults_do_not_affect_results():
    call = plain_lstm(3, 2, 4, 5)
    expected = in_float64(call)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            results = run(call)
    finally:
        torch.set_default_dtype(torch.float32)
    assert distance(results, expected) < TOLERANCE


def test_float64_is_refused_with_a_reason():
    call = map_tensors(torch.Tensor.double, plain_lstm(2, 1, 3, 4))
    with pytest.raises(bridge.BridgeError, match="the call is float64"):
        run(call)
    assert distance(run(call, "auto"), in_float64(call)) == 0


def test_concurrent_calls():
    calls = [plain_lstm(40, 1 + seed, 96, 160, seed) for seed in range(4)]
    expected = [in_float64(call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, calls * 10))
    assert max(map(distance, results, expected * 10)) < TOLERANCE


def _succeeds_in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    process.join(60)
    return process.exitcode == 0


@needs_posix
def test_forked_data_loader_workers():
    call = plain_lstm(40, 4, 96, 160)
    run(call)
    loader = torch.utils.data.DataLoader(
        range(4), num_workers=2, collate_fn=lambda _: run(call), multiprocessing_context="fork", timeout=60
    )
    expected = in_float64(call)
    assert [distance(results, expected) < TOLERANCE for results in loader] == [True] * 4


def _beside_a_guard_page(tensor, after):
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


@needs_posix
@pytest.mark.parametrize("op", ["lstm", "gru"])
def test_nothing_is_read_outside_a_tensor(op):
    def run_all():
        torch.set_num_threads(1)  # OpenMP does not survive a fork
        for seed in range(200):
            run(
                map_tensors(
                    lambda tensor, after=seed % 4: _beside_a_guard_page(tensor, after), random_call(op, seed)
                )
            )

    run(random_call(op, 0))  # compiles before the fork
    assert _succeeds_in_a_fork(run_all)
