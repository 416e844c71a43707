"""The kernels in Triton's interpreter, through the public op, against float64."""

import os
from unittest import mock

import pytest
import torch

from bridge._calls import GruCall
from bridge.triton_kernels import tiling
from tests.triton_kernels.cases import (
    GPUS,
    SWAPPING_VARIANTS,
    TOLERANCES,
    VARIANTS,
    Case,
    allow_tf32,
    assert_matches_float64,
    in_float64,
    keeping_int8_above,
    map_tensors,
    on_device,
    run,
)
from tests.triton_kernels.workers import interpreted

ONE_PROGRAM, SLICED = 11, 67  # hidden sizes, in float32
both_kernels = pytest.mark.parametrize("hidden", [ONE_PROGRAM, SLICED])


def check(call, precision="fp32"):
    assert_matches_float64(run(call, precision), call, TOLERANCES[precision])


# The other options touch only code that both kernels share.
_IN_SLICES = ["no bias or state", "reverse", "coupled input", "repeat output", "zero points per row", "gru"]


@pytest.mark.parametrize(
    ("variant", "hidden"),
    [*((name, ONE_PROGRAM) for name in VARIANTS), *((name, SLICED) for name in _IN_SLICES)],
)
@interpreted
def test_each_option(variant, hidden):
    call = Case(hidden, **VARIANTS[variant]).call()
    assert (tiling.tiling_for(call).slices > 1) == (hidden == SLICED)
    check(call)


@pytest.mark.parametrize("variant", SWAPPING_VARIANTS)
@interpreted
def test_each_option_that_swaps_within_a_step(variant):
    check(Case(ONE_PROGRAM, **SWAPPING_VARIANTS[variant]).call())


@pytest.mark.parametrize(
    "case",
    [
        Case(1, batch=1, steps=1, inputs=1),
        Case(16, steps=40),
        Case(64, "tf32", batch=19, inputs=70).with_everything(int8=""),
        Case(128, "fp16", batch=5, inputs=136).with_everything(),
        Case(100, "bf16", inputs=33).with_everything(),
        Case(7, "fp16", batch=70, steps=2),
        Case(65, batch=35, steps=2, inputs=40),
        Case(72, "tf32").with_everything(),
        Case(129, "fp16", steps=2).with_everything(int8=""),
        Case(1024, "fp16", batch=1, steps=1),
        Case(515, steps=1),
        Case(5, projection=19).with_everything(),
        Case(60, "fp16", projection=33, norm=True).with_everything(),
        Case(1, norm=True),
        Case(130, "bf16", gru=True).with_everything(),
    ],
    ids=str,
)
@interpreted
def test_sizes_and_precisions(case):
    check(case.call(), case.precision)


STAYING_INT8 = [Case(129, "bf16", steps=2, int8="tensor", gru=True, tensors="bias h0 lengths")]
if os.environ.get("BRIDGE_INTERPRET_LARGEST"):
    STAYING_INT8 += [Case(2048, "fp16", batch=1, steps=2, int8="row"), Case(1025, "tf32", int8="row")]


@pytest.mark.parametrize("case", STAYING_INT8, ids=str)
@interpreted
def test_weights_that_stay_int8(case):
    call = case.call()
    with keeping_int8_above(128), allow_tf32(torch.backends.cudnn.rnn, True):
        assert tiling.tiling_for(call).keeps_int8
        check(call, case.precision)


@interpreted
def test_the_integer_product_takes_any_h():
    """Each row has a scale of its own, so it is compared relative to its size."""
    call = Case(130, "tf32", batch=6, steps=1, int8="row", tensors="h0").call()
    sizes = torch.tensor([1e-20, 1e-5, 0, 1, 300, 1])[:, None]
    call.h0.mul_(sizes)[0, 5, 77] = torch.nan
    call.w_hh[0][-1], call.h0[0, 3] = -128, -1  # the largest sum
    call = call._replace(x=call.x * 0, w_hh_scale=[call.w_hh_scale[0] / 300])
    with keeping_int8_above(128), allow_tf32(torch.backends.cudnn.rnn, True):
        assert tiling.tiling_for(call).keeps_int8
        y = run(call, "tf32")[0][0]
    expected = in_float64(call)[0][0]
    assert y[5].isnan().all()
    assert ((y - expected).abs().amax(1) <= expected.abs().amax(1) * TOLERANCES["tf32"])[:5].all()


@interpreted
def test_agrees_with_torch_lstm():
    torch.manual_seed(0)
    layer, x = torch.nn.LSTM(6, 9, bidirectional=True).requires_grad_(False), torch.randn(4, 2, 6)
    w_ih, w_hh, b_ih, b_hh = map(list, zip(*layer.all_weights, strict=True))
    call = Case(9).call()._replace(x=x, w_ih=w_ih, w_hh=w_hh, h0=None, c0=None)
    results = run(call._replace(bias=[a + b for a, b in zip(b_ih, b_hh, strict=True)]))
    y, (h, c) = layer.double()(x.double())
    torch.testing.assert_close([r.double() for r in results], [y, h, c], rtol=0, atol=1e-5)


@interpreted
def test_agrees_with_torch_gru():
    torch.manual_seed(0)
    layer, x = torch.nn.GRU(6, 9, bidirectional=True).requires_grad_(False), torch.randn(4, 2, 6)
    results = run(GruCall(x, *map(list, zip(*layer.all_weights, strict=True))))
    torch.testing.assert_close([r.double() for r in results], layer.double()(x.double()), rtol=0, atol=1e-5)


@interpreted
def test_a_row_per_program():
    call = Case(ONE_PROGRAM).with_everything().call()
    with on_device(GPUS[90]):
        assert tiling.tiling_for(call).tile == 1
        check(call)


@interpreted
def test_more_tiles_than_a_grid_holds():
    with mock.patch.object(tiling, "_MAX_GRID_AXIS", 2):
        check(Case(3, batch=20).with_everything().call())


@pytest.mark.parametrize("name", ["w_ih", "w_hh"])
@interpreted
def test_one_weight_alone_in_int8(name):
    quantized = Case(ONE_PROGRAM, int8="row").call()
    check(Case(ONE_PROGRAM).call()._replace(**{n: getattr(quantized, n) for n in (name, f"{name}_scale")}))


def _strided(tensor):
    return torch.stack([tensor.transpose(0, -1)] * 2, -1)[..., 1].transpose(0, -1)


def _misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def _broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


@pytest.mark.parametrize("layout", [_strided, _misaligned, _broadcast])
@interpreted
def test_any_layout(layout):
    check(map_tensors(layout, Case(ONE_PROGRAM).with_everything().call()))


@both_kernels
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@interpreted
def test_any_lengths(hidden, dtype):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    lengths = torch.tensor([low, -1, 0, 1, 3, high // 2 + 1, high], dtype=dtype)
    check(Case(hidden, batch=7, steps=2, options={"reverse": True}).call()._replace(lengths=lengths))


@both_kernels
@interpreted
def test_nan_stays_in_its_row_and_out_of_skipped_steps(hidden):
    options = {"gate_clip": 2.0, "cell_clip": 2.0, "activations": "hard_sigmoid(0.2,0.5) tanh tanh"}
    call = Case(hidden, "tf32", options=options).call()._replace(lengths=torch.tensor([3, 1, 3]))
    call.x.view(torch.int32)[1, :2, 0] = 0x7FFFFFFF  # a GPU's own NaN, which rounding could overflow
    assert in_float64(call)[1].isnan().any(-1).tolist() == [[True, False, False]]
    check(call, "tf32")


@interpreted
def test_saturated_gates():
    call = Case(ONE_PROGRAM).call()
    check(call._replace(x=call.x * 1e20))


@interpreted
def test_small_signals_keep_their_relative_accuracy():
    call = Case(ONE_PROGRAM, tensors="").call()
    call = call._replace(x=call.x * 1e-6)
    assert_matches_float64(run(call), call, 1e-6 * TOLERANCES["fp32"])


@interpreted
def test_tf32_follows_the_switch_for_rnns_alone():
    call = Case(ONE_PROGRAM).call()
    with allow_tf32(torch.backends.cuda.matmul, True):
        check(call)
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_float64(run(call, "tf32"), call, TOLERANCES["fp32"])


@both_kernels
@interpreted
def test_inputs_are_left_alone_and_a_changed_weight_is_seen(hidden):
    call = Case(hidden, steps=2).call()
    before = map_tensors(torch.clone, call)
    run(call)
    torch.testing.assert_close(call[:6], before[:6], rtol=0, atol=0)
    call.w_hh[0].data.neg_()
    check(call)
