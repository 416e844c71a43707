"""What a caller can rely on, beyond the numbers."""

import ctypes
import itertools
import tracemalloc
from functools import partial

import pytest
import torch

import bridge
from bridge._cpu_kernels import execution, launch
from bridge._cpu_kernels.plan import Plan
from tests.cpu_kernels.cases import (
    TOLERANCE,
    beside_a_guard_page,
    check_random,
    distance,
    exit_code_of,
    in_float64,
    map_tensors,
    needs_posix,
    plain_lstm,
    random_call,
    run,
)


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


def test_a_call_that_differs_only_slightly_from_the_last_is_planned_and_checked_afresh():
    call = plain_lstm(3, 2, 5, 5)._replace(h0=torch.randn(1, 2, 5))
    (w_ih,), (w_hh,) = call.w_ih, call.w_hh
    for changes in (
        {},
        {"x": call.x.transpose(0, 1).contiguous().transpose(0, 1)},
        {"w_hh": [w_hh.T.contiguous().T]},
        {"w_ih": [w_hh], "w_hh": [w_ih]},
        {"h0": None, "c0": call.h0},
        {"cell_clip": 0.1},
        {"reverse": True},
    ):
        changed = call._replace(**changes)
        assert max(distance(run(changed), in_float64(changed)) for _ in range(2)) < TOLERANCE
    for changes in ({"h0": call.h0[..., :4]}, {"bias": [call.bias[0].double()]}):
        with pytest.raises(bridge.BridgeError, match="must be"):
            run(call._replace(**changes), "auto")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    call = map_tensors(lambda tensor: tensor.to(dtype), plain_lstm(30, 2, 9, 21))
    results = run(call)
    assert {result.dtype for result in results} == {dtype}
    assert distance(results, in_float64(call)) < torch.finfo(dtype).eps / 2 + TOLERANCE


def test_the_environment_can_change_the_backend_between_equal_calls(monkeypatch):
    arguments = plain_lstm(1, 1, 2, 2)[:4]
    torch.ops.bridge.lstm(*arguments)
    monkeypatch.setenv("BRIDGE_BACKEND", "none")
    with pytest.raises(bridge.BridgeError, match="unknown backend"):
        torch.ops.bridge.lstm(*arguments)


def test_a_repeated_call_is_planned_once(monkeypatch):
    call, zeros = plain_lstm(2, 1, 3, 4), torch.zeros(1, 1, 4)
    calls = [call, call._replace(h0=zeros, c0=zeros)]
    expected = list(map(run, calls))
    monkeypatch.setattr(launch, "_Draft", None)
    torch.testing.assert_close(list(map(run, calls)), expected, rtol=0, atol=0)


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


@pytest.mark.parametrize("op", ["lstm", "gru"])
@pytest.mark.parametrize("filling", [0xFF, 0x7F])  # NaN, and nearly the largest float
def test_what_the_scratch_held_does_not_matter(op, filling, monkeypatch):
    """Also holds each call to the bytes that it asks for."""
    scratch, margin = execution._Scratch(8 << 20), 4096
    memory = (ctypes.c_ubyte * scratch.size).from_address(scratch.address)
    execute = execution.execute

    def execute_in_dirt(*arguments):
        ctypes.memset(memory, filling, 2 << 20)
        execution._idle_scratch.append(scratch)
        execute(*arguments)
        end = Plan.from_address(scratch.address).arena.used
        assert end + margin <= 2 << 20 and bytes(memory[end : end + margin]) == bytes([filling]) * margin

    monkeypatch.setattr(execution, "_idle_scratch", [])
    monkeypatch.setattr(launch, "execute", execute_in_dirt)
    for seed in range(100):
        check_random(op, seed)


def test_memory_beyond_the_results_does_not_grow_with_length(monkeypatch):
    def peak_bytes(steps):  # tracemalloc sees NumPy's allocations, and not torch's
        call = plain_lstm(steps, 4, 64, 64)
        monkeypatch.setattr(execution, "_idle_scratch", [])
        tracemalloc.start()
        run(call)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    run(plain_lstm(1, 1, 1, 1))
    assert 1 << 20 < peak_bytes(10_000) < 1.05 * peak_bytes(1_000)


def run_beside_guard_pages():
    for op, seed in itertools.product(["lstm", "gru"], range(200)):
        run(map_tensors(partial(beside_a_guard_page, after=seed % 4), random_call(op, seed)))


@needs_posix
def test_nothing_is_read_outside_a_tensor():
    assert exit_code_of(run_beside_guard_pages) == 0
