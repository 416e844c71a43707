"""The reverse time loop's kernel against autograd through the reference in float64."""

import ctypes
import itertools

import pytest
import torch

from bridge._cpu_kernels import execution, gemm, reverse_launch
from bridge._cpu_kernels.plan import Plan
from tests.cpu_kernels import cases
from tests.cpu_kernels.cases import (
    FUNCTIONS,
    TOLERANCE,
    beside_a_guard_page,
    distance,
    exit_code_of,
    map_tensors,
    needs_posix,
    plain_lstm,
    random_call,
    run,
)
from tests.cpu_kernels.gradients import check_random_gradients, expected_gradients, gradients

OPS = pytest.mark.parametrize("op", ["lstm", "gru"])


@OPS
def test_random_variants(op):
    for seed in range(120):
        check_random_gradients(op, seed)


@OPS
@pytest.mark.parametrize(
    "sizes",
    [
        {"steps": 150, "batch": 2, "inputs": 2, "hidden": 3},
        {"steps": 5, "batch": 101, "inputs": 9, "hidden": 20},
        {"steps": 2, "batch": 7, "inputs": 515, "hidden": 259},
    ],
    ids=["long", "many_rows", "wide"],
)
def test_large_sizes(op, sizes):
    for seed in range(2):
        check_random_gradients(op, seed, compute="float", **sizes)


@pytest.mark.parametrize("function", [*FUNCTIONS, "clip(0,1)", "thresholded_relu(0)", "hard_sigmoid(1,1)"])
def test_each_activation_at_zero_and_elsewhere(function):
    """Zero is a corner of several, and a layer without a bias starts there."""
    call = plain_lstm(4, 3, 5, 6)._replace(bias=None, c0=torch.rand(1, 3, 6), activations=f"{function} " * 3)
    call.x[0, 0] = 0
    expected = expected_gradients(call)
    for backend in ("cpu", "reference"):
        assert distance(gradients(lambda call, b=backend: run(call, b), call), expected) < TOLERANCE


@OPS
def test_any_strides(op):
    def spread(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1]

    for seed in range(15):
        call = random_call(op, seed)
        spread_out = gradients(run, map_tensors(spread, call), spread)
        assert distance(spread_out, gradients(run, call)) < TOLERANCE


@OPS
def test_results_do_not_depend_on_the_thread_count(op, share_between):
    calls = [random_call(op, seed, steps=12, hidden=160 + seed) for seed in range(10)]
    alone = [gradients(run, call) for call in calls]
    share_between(3)
    torch.testing.assert_close(
        [gradients(run, call) for call in calls], alone, rtol=0, atol=0, equal_nan=True
    )


@OPS
def test_what_the_scratch_held_does_not_matter(op, monkeypatch):
    """Also holds each call to the bytes that it asks for."""
    scratch, margin = execution._Scratch(2 << 20), 4096
    memory = (ctypes.c_ubyte * scratch.size).from_address(scratch.address)

    def execute_in_dirt(*arguments):
        ctypes.memset(memory, 0xFF, scratch.size)
        execution._idle_scratch.append(scratch)
        execution.execute(*arguments)
        end = Plan.from_address(scratch.address).arena.used
        assert bytes(memory[end : end + margin]) == b"\xff" * margin

    monkeypatch.setattr(execution, "_idle_scratch", [])
    monkeypatch.setattr(reverse_launch, "execute", execute_in_dirt)
    for seed in range(200, 230):
        check_random_gradients(op, seed)


def unwind_beside_guard_pages():
    new_empty, new_zeros, gemm._LEAST_WORK = torch.Tensor.new_empty, torch.Tensor.new_zeros, 1
    for op, seed in itertools.product(["lstm", "gru"], range(100)):

        def guarded(tensor, after=seed % 4):
            return beside_a_guard_page(tensor, after) if tensor.numel() else tensor

        # The tape and every buffer of the backward come from these two.
        torch.Tensor.new_empty = lambda *sizes, **options: guarded(new_empty(*sizes, **options))
        torch.Tensor.new_zeros = lambda *sizes, **options: guarded(new_zeros(*sizes, **options))
        gradients(run, map_tensors(guarded, random_call(op, seed)), guarded)


@needs_posix
def test_nothing_is_touched_outside_a_tensor():
    assert exit_code_of(unwind_beside_guard_pages) == 0


def matrices(rows, depth, columns, layout):
    """Whole numbers, so that every order of sums is exact."""
    left, right = (torch.randint(-9, 10, shape).float() for shape in ((rows, depth), (depth, columns)))
    if layout == "transposed":
        return left.T.contiguous().T, right
    if layout == "slices":
        return torch.cat([left, left]).T.contiguous().T[:rows], right.repeat(1, 3)[:, :columns]
    return (
        (left, right)
        if layout == "contiguous"
        else (torch.stack([left] * 2, -1)[..., 0], right.T.contiguous().T)
    )


PRODUCTS = [(1, 1, 1), (64, 256, 64), (65, 257, 65), (7, 600, 1030), (300, 1, 17), (200, 33, 1)]


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "slices", "strided"])
@pytest.mark.parametrize("threads", [1, 3])
def test_whole_products(layout, threads, monkeypatch):
    monkeypatch.setattr(gemm, "_LEAST_WORK", 1)
    monkeypatch.setattr(gemm, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(gemm, "matmul", cases.threads(threads)(gemm.matmul))
    for sizes in PRODUCTS:
        left, right = matrices(*sizes, layout)
        gemm.matmul(left * torch.nan, right * torch.nan)  # dirties the scratch
        assert torch.equal(gemm.matmul(left, right).double(), left.double() @ right.double())
