"""The swap of h between programs that really run at the same time."""

from unittest import mock

import pytest
import torch

import bridge
from bridge.triton_kernels import launch, mailboxes, tiling
from bridge.triton_kernels.devices import Limits
from tests.triton_kernels.cases import (
    SWAPPING_VARIANTS,
    TOLERANCES,
    Case,
    assert_matches_float64,
    keeping_int8_above,
    on_device,
    run,
)
from tests.triton_kernels.forked_grid import ForkedGrid
from tests.triton_kernels.workers import interpreted


def gpu(processors):
    return on_device(Limits(processors, shared_bytes=227 * 1024))


def check_in_processes(case, processors):
    call, kernel = case.call(), ForkedGrid(launch.time_loop)
    with gpu(processors), mock.patch.multiple(launch, time_loop=kernel, PATIENCE=3000):
        assert_matches_float64(run(call, case.precision), call, TOLERANCES[case.precision])
    return kernel.grids


@pytest.mark.parametrize(
    ("case", "processors", "grids"),
    [
        (Case(65, steps=4), 9, [(9, 1, 1)]),
        (Case(67).with_everything(), 10, [(5, 1, 2)]),
        (Case(70, "tf32", batch=67, steps=2, tensors=""), 10, [(5, 2, 1)]),
        (Case(130, "bf16", steps=2).with_everything(int8=""), 9, [(9, 1, 1)] * 2),
    ],
    ids=["one tile", "two directions", "more tiles than fit", "a direction at a time"],
)
@interpreted
def test_slices_wait_for_each_other(case, processors, grids):
    assert check_in_processes(case, processors) == grids


@pytest.mark.parametrize(
    "case",
    [
        Case(65, steps=2, **SWAPPING_VARIANTS["gru that resets first"]),
        Case(40, steps=2, projection=67, norm=True, int8="row", tensors="bias h0 c0 peephole mask"),
        Case(70, "fp16", steps=2, projection=21, norm=True),
    ],
    ids=str,
)
@interpreted
def test_other_cells(case):
    assert check_in_processes(case, processors=5)[0] == (5, 1, 1)


@interpreted
def test_weights_that_stay_int8():
    case = Case(130, "fp16", steps=2, int8="row", tensors="bias h0 c0 peephole mask")
    with keeping_int8_above(128):
        with gpu(9):
            assert tiling.tiling_for(case.call()).keeps_int8
        assert check_in_processes(case, processors=9) == [(9, 1, 1)]


@pytest.mark.parametrize("fault", ["missing", "one arrival short", "a step behind", "one mailbox"])
@interpreted
def test_a_broken_barrier_is_caught(fault):
    meet, swap, slices = mailboxes.meet, mailboxes.swap, 5
    barriers = {
        "missing": lambda counter, arrivals, patience, on_time: on_time,
        "one arrival short": lambda counter, arrivals, *rest: meet(counter, arrivals - 1, *rest),
        "a step behind": lambda counter, arrivals, *rest: meet(counter, arrivals - slices, *rest),
    }

    def swap_in_one_mailbox(part, wanted, post, turn, shape):
        pair, _, *rest = post
        return swap(part, wanted, (pair, 0, *rest), turn, shape)

    if fault in barriers:
        broken = mock.patch.object(mailboxes, "meet", barriers[fault])
    else:
        broken = mock.patch.object(mailboxes, "swap", swap_in_one_mailbox)
    with broken, pytest.raises(AssertionError, match="not close"):
        check_in_processes(Case(65, steps=2), slices)


# Without `ForkedGrid` the programs run one after another, so the first waits for the rest in vain.
@interpreted
def test_a_barrier_times_out_with_an_error():
    with (
        gpu(5),
        mock.patch.object(launch, "PATIENCE", 3),
        pytest.raises(bridge.BridgeError, match="timed out"),
    ):
        run(Case(65, steps=1).call())


@interpreted
def test_results_after_a_timeout_are_nan():
    with gpu(5), mock.patch.object(launch, "PATIENCE", 3), mock.patch.object(torch, "_assert_async"):
        y, h, c = run(Case(65).call())
    assert y[0, :, :64].isnan().all()  # the last slice finds that all have arrived once
    assert y[1:].isnan().all()
    assert h.isnan().all()
    assert c.isnan().all()
