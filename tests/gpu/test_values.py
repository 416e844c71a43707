"""The kernels on a GPU against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from bridge._runtime import backends
from bridge._runtime.gpu import cudnn
from bridge.triton_kernels import devices
from bridge.triton_kernels.coverage import why_not
from tests.gpu.grid import DEVICE, MODE, allowed_error, layers, other_cells
from tests.triton_kernels.cases import (
    CUDNN_VARIANTS,
    SWAPPING_VARIANTS,
    TOLERANCES,
    VARIANTS,
    Case,
    allow_tf32,
    assert_matches_float64,
    error,
    in_float64,
    map_tensors,
    run,
)
from tests.triton_kernels.gradients import expected_gradients, gradients, relative_error

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a GPU")

PLAIN = layers("fp16") + layers("fp16", int8="row") + other_cells()
if MODE == "full":
    PLAIN += [case for p in ("bf16", "tf32", "fp32") for case in layers(p) if case.steps == 128]

# Between them, every size of tile and slice, chunks of the batch, and one step per launch.
AWKWARD = [
    Case(1, "fp16", batch=1),
    Case(23, "fp32", batch=700),
    Case(63, "tf32", batch=100),
    Case(127, "bf16", batch=200),
    Case(65, "fp32", batch=9),
    Case(255, "tf32", batch=300),
    Case(300, "fp16", batch=50),
    Case(511, "fp32", batch=17),
    Case(650, "bf16", batch=70),
    Case(1000, "fp32", batch=3),
    Case(1023, "tf32", batch=9),
    Case(1024, "fp16", batch=33),
    Case(300, "bf16", batch=50, gru=True),
    Case(500, "fp32", batch=9, projection=333, norm=True),
]
AWKWARD = [case.with_everything(int8) for case in AWKWARD for int8 in ("", "row")]
EVERY_VARIANT = VARIANTS | SWAPPING_VARIANTS
OPTIONS = [(variant, hidden) for variant in EVERY_VARIANT for hidden in (40, 200)]
STAYING_INT8 = [
    Case(2048, "fp16", batch=8, int8="row"),
    Case(2048, "tf32", batch=1, int8="tensor", gru=True),
    Case(1031, "bf16", batch=9, int8="row", directions=2, tensors="bias h0 peephole lengths mask"),
]
if MODE == "quick":
    AWKWARD, OPTIONS, STAYING_INT8 = AWKWARD[::4] + AWKWARD[3::4], OPTIONS[::5], STAYING_INT8[:1]
elif MODE == "rehearsal":
    AWKWARD, OPTIONS, STAYING_INT8 = AWKWARD[:1], OPTIONS[:1], []


def check(case):
    call = case.call(DEVICE)
    assert_matches_float64(run(call, case.precision), call, TOLERANCES[case.precision])


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: f"{case}-t{case.steps}")
def test_plain_layers(case):
    call = case.call(DEVICE)
    expected = in_float64(call)
    with allow_tf32(torch.backends.cudnn.rnn, case.precision == "tf32"):
        backend = "auto" if why_not(call) else "triton"
    results = run(call, case.precision, backend)
    assert error(results, expected) <= allowed_error(call, case.precision, expected)


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_awkward_sizes_with_every_option(case):
    check(replace(case, steps=20, inputs=37))


@pytest.mark.parametrize(("variant", "hidden"), OPTIONS)
def test_each_option(variant, hidden):
    check(Case(hidden, batch=11, steps=20, **EVERY_VARIANT[variant]))


@pytest.mark.parametrize("case", STAYING_INT8, ids=str)
def test_weights_that_stay_int8(case):
    if devices.limits(torch.device(DEVICE, 0)).shared_bytes < 128 * 1024:
        pytest.skip("needs 128 KiB of shared memory")
    check(replace(case, steps=20))


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("variant", CUDNN_VARIANTS)
def test_the_cudnn_route(variant):
    call = Case(40, batch=11, steps=20, **CUDNN_VARIANTS[variant]).call(DEVICE)
    address = call.w_hh[0].data_ptr()
    with allow_tf32(torch.backends.cudnn.rnn, False), torch.autocast(DEVICE):
        assert_matches_float64(cudnn.run(call), call, TOLERANCES["fp32"])
    assert call.w_hh[0].data_ptr() == address


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_what_auto_picks_whatever_the_table_says():
    assert backends.forward("lstm", Case(256, tensors="peephole").call(DEVICE))[1] == "triton"
    assert backends.forward("lstm", Case(1025).call(DEVICE))[1] == "cudnn"


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(("steps", "batch"), [(70_000, 2), (2, 70_000)])
def test_cudnn_takes_more_steps_and_rows_than_one_of_its_calls(steps, batch):
    call = Case(8, steps=steps, batch=batch, directions=2).call(DEVICE)
    with allow_tf32(torch.backends.cudnn.rnn, False):
        assert (
            error(
                [result.cpu() for result in cudnn.run(call)], in_float64(map_tensors(torch.Tensor.cpu, call))
            )
            <= TOLERANCES["fp32"]
        )


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("gru", [False, True])
def test_training_on_cudnn(gru):
    call = Case(40, batch=11, steps=20, directions=2, gru=gru).call(DEVICE)
    with allow_tf32(torch.backends.cudnn.rnn, False):
        found = gradients(partial(cudnn.run, trains=True), call)
    assert relative_error(found, expected_gradients(call)) <= TOLERANCES["fp32"]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    call = Case(64, "fp16", batch=8, steps=1030, inputs=8, tensors="bias").call(DEVICE)
    y, h, c = run(call._replace(x=call.x.repeat(1, 4096, 1)))
    assert y.numel() > 2**31
    assert error([y[:, -8:], h[:, -8:], c[:, -8:]], in_float64(call)) <= TOLERANCES["fp16"]
