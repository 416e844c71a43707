"""The tape and the reverse time loop in Triton's interpreter, against float64."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import bridge
from bridge._runtime import reference
from bridge.triton_kernels import launch, mailboxes
from bridge.triton_kernels.coverage import why_not_unwind
from bridge.triton_kernels.devices import Limits
from tests.triton_kernels.cases import TOLERANCES, Case, allow_tf32, on_device, run
from tests.triton_kernels.forked_grid import ForkedGrid
from tests.triton_kernels.gradients import expected_gradients, gradients, relative_error, through_the_kernels
from tests.triton_kernels.workers import interpreted

HARD = "hard_sigmoid(0.9,0.4)"
RESETS_FIRST = {"reset_after": False}
ONE_PROGRAM = {
    "plain": Case(11),
    "bare and reversed": Case(1, batch=1, tensors="", options={"reverse": True}),
    "everything": Case(11, steps=4).with_everything(),
    "skipped steps give zeros": Case(11, batch=9, tensors="h0 c0 mask lengths"),
    "coupled forget": Case(11, tensors="bias c0 peephole", options={"gates": "igo"}),
    "coupled input": Case(11, tensors="c0 peephole", options={"gates": "fgo"}),
    "functions by direction": Case(
        11, steps=2, directions=2, options={"activations": f"{HARD} sigmoid tanh sigmoid tanh {HARD}"}
    ),
    "projection": Case(11, projection=6, options={"proj_clip": 0.2}).with_everything(),
    "wide projection": Case(5, projection=19),
    "tf32": Case(64, "tf32"),
    "fp16": Case(20, "fp16"),
    "bf16": Case(20, "bf16"),
    "layer norm with everything": Case(11, norm=True, projection=6).with_everything(),
    "bare coupled layer norm": Case(5, norm=True, tensors="", options={"gates": "fgo", "norm_eps": 0.1}),
    "fp16 layer norm": Case(16, "fp16", steps=2, norm=True, tensors="bias h0 c0 mask"),
    "gru with everything": Case(11, gru=True).with_everything(),
    "gru that resets first, with everything": Case(11, gru=True, options=RESETS_FIRST).with_everything(
        "tensor"
    ),
    "bare and reversed gru": Case(1, batch=1, gru=True, tensors="", options={"reverse": True}),
    "gru whose skipped steps give zeros": Case(11, "bf16", batch=9, gru=True, tensors="h0 mask lengths"),
    "gru with functions by direction": Case(
        11, steps=2, directions=2, gru=True, options={"activations": f"{HARD} sigmoid tanh {HARD}"}
    ),
}


def check(case):
    call = case.call()
    assert (
        relative_error(through_the_kernels(call, case.precision), expected_gradients(call))
        <= TOLERANCES[case.precision]
    )


@pytest.mark.parametrize("name", ONE_PROGRAM)
@interpreted
def test_one_program(name):
    check(ONE_PROGRAM[name])


@contextmanager
def unwinding_alone(processors, kernel=None):
    """The reference writes the tape, which spares a forked forward."""
    with (
        on_device(Limits(processors, shared_bytes=227 * 1024)),
        mock.patch.multiple("bridge.triton_kernels", lstm=reference.lstm, gru=reference.gru),
        mock.patch.object(launch, "reverse_loop", kernel or ForkedGrid(launch.reverse_loop)) as loop,
        mock.patch.object(launch, "PATIENCE", 3 if kernel else 3000),
    ):
        yield loop


@pytest.mark.parametrize(
    ("case", "processors", "grids"),
    [
        (Case(67).with_everything(), 10, [(5, 1, 2)]),
        (Case(70, "fp16", batch=35, steps=2), 5, [(5, 1, 1)]),
        (Case(66, steps=2, projection=21, options={"proj_clip": 0.2}), 5, [(5, 1, 1)]),
        (Case(67, steps=2, gru=True), 5, [(5, 1, 1)]),
        (Case(67, steps=2, gru=True, tensors="bias h0 mask", options=RESETS_FIRST), 5, [(5, 1, 1)]),
        (Case(65, steps=2, norm=True, tensors="bias h0 c0 peephole mask"), 5, [(5, 1, 1)]),
    ],
    ids=["two directions", "more tiles than fit", "projection", "gru", "gru that resets first", "layer norm"],
)
@interpreted
def test_slices_add_up_their_shares(case, processors, grids):
    with unwinding_alone(processors) as loop:
        check(case)
    assert loop.grids == grids


@interpreted
def test_a_missing_barrier_is_caught():
    call = Case(65, steps=2).call()
    with unwinding_alone(5), mock.patch.object(mailboxes, "meet", lambda *arguments: arguments[-1]):
        found = through_the_kernels(call, "fp32")
    assert not relative_error(found, expected_gradients(call)) < 0.01


@interpreted
def test_a_barrier_times_out_with_an_error():
    with (
        unwinding_alone(5, launch.reverse_loop),
        pytest.raises(bridge.BridgeError, match="timed out"),
    ):
        through_the_kernels(Case(65, steps=1).call(), "fp32")


@pytest.mark.parametrize(
    "case", [Case(67, steps=2, gru=gru, tensors="bias h0 mask") for gru in (False, True)], ids=str
)
@interpreted
def test_torch_unwinds_the_tape_where_the_kernel_cannot(case):
    call = case.call()
    with allow_tf32(torch.backends.cudnn.rnn, False):
        assert why_not_unwind(call)
        assert relative_error(gradients(run, call), expected_gradients(call)) <= TOLERANCES["fp32"]


@pytest.mark.parametrize("cell", [{}, {"gru": True}, {"norm": True}], ids=str)
@interpreted
def test_nan_in_skipped_steps_reaches_no_gradient(cell):
    call = Case(11, tensors="bias peephole", **cell).call()._replace(lengths=torch.tensor([3, 1, 0]))
    expected = expected_gradients(call)
    call.x[1:, 1:] = torch.nan
    assert relative_error(through_the_kernels(call, "fp32"), expected) <= TOLERANCES["fp32"]
