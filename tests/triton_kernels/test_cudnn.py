"""The safe route for plain calls. torch's CPU layers stand in for cuDNN."""

from functools import partial
from unittest import mock

import pytest
import torch

from bridge._runtime.gpu import cudnn
from tests.triton_kernels.cases import (
    CUDNN_VARIANTS,
    SWAPPING_VARIANTS,
    TOLERANCES,
    VARIANTS,
    Case,
    assert_matches_float64,
)
from tests.triton_kernels.gradients import expected_gradients, gradients, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.mark.parametrize("variant", CUDNN_VARIANTS)
def test_the_arguments_that_cudnn_gets(variant):
    call = Case(11, **CUDNN_VARIANTS[variant]).call()
    assert cudnn.is_plain(call)
    with torch.autocast("cpu"):
        assert_matches_float64(cudnn.run(call), call, TOLERANCES["fp32"])


def test_float32_scales_beside_half_precision():
    call = Case(11, "fp16", int8="row").call()
    call = call._replace(w_ih_scale=[call.w_ih_scale[0].float()], w_hh_scale=[call.w_hh_scale[0].float()])
    assert {weight.dtype for weight in cudnn._weights(call, 0)} == {torch.float16}


def test_cudnn_is_offered_nothing_that_it_lacks():
    lacking = [
        keywords for name, keywords in (VARIANTS | SWAPPING_VARIANTS).items() if name not in CUDNN_VARIANTS
    ]
    lacking += [
        {"options": {"gates": "igo"}},
        {"options": {"cell_clip": 1.0}},
        {"int8": "row", "options": {"compute": "int8"}},
        {"norm": True},
        {"projection": 11, "tensors": ""},
        {"projection": 6, "tensors": "", "options": {"proj_clip": 1.0}},
        {"gru": True, "options": {"activations": "sigmoid relu"}},
    ]
    calls = [Case(11, **keywords).call() for keywords in lacking]
    calls += [Case(11).call()._replace(**{name: torch.ones(1)}) for name in ("x_noise", "h_noise")]
    assert not any(map(cudnn.is_plain, calls))


@pytest.mark.parametrize("gru", [False, True])
def test_packing_lays_out_what_torch_does_and_spares_the_callers_weights(gru):
    call = Case(11, directions=2, gru=gru, projection=0 if gru else 6, tensors="").call()
    with torch.inference_mode():
        call = call._replace(w_ih=[weight.clone() for weight in call.w_ih])
    call.w_hh[0].requires_grad_()
    layer = (
        torch.nn.GRU(5, 11, bidirectional=True)
        if gru
        else torch.nn.LSTM(5, 11, bidirectional=True, proj_size=6)
    )
    weights = cudnn._weights(call, 0) + cudnn._weights(call, 1)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.multiple(torch.cuda, device=mock.MagicMock(), device_of=mock.MagicMock()),
        mock.patch("torch.backends.cudnn.is_acceptable"),
        mock.patch("torch.backends.cudnn.rnn.get_cudnn_mode", str),
        mock.patch("torch._use_cudnn_rnn_flatten_weight"),
        mock.patch("torch._cudnn_rnn_flatten_weight") as flatten,
    ):
        packed = cudnn._packed(weights, call, 2, trains=False)
        layer.flatten_parameters()
    ours, theirs = ([[w.shape for w in c.args[0]], *c.args[1:]] for c in flatten.call_args_list)
    assert ours == theirs
    assert all(map(torch.equal, packed, weights))
    for weight in packed:
        weight.set_(torch.zeros_like(weight))
    assert all(weight.all() for weight in call.w_ih + call.w_hh)
    assert all(weight._version == 0 for weight in call.w_hh)


@pytest.mark.parametrize(
    "limits",
    [{"MAX_SIZE": 3, "MAX_ELEMENTS": 10**6}, {"MAX_SIZE": 99, "MAX_ELEMENTS": 300}],
    ids=["size", "elements"],
)
@pytest.mark.parametrize(
    "variant", ["reverse", "two directions", "projection", "int8 gru in two directions", "no bias or state"]
)
def test_a_call_beyond_cudnns_limits_runs_in_pieces(variant, limits):
    call = Case(11, steps=8, batch=5, **CUDNN_VARIANTS[variant]).call()
    op = "gru" if "gru" in variant else "lstm"
    with (
        mock.patch.multiple(cudnn, **limits),
        mock.patch.object(torch, op, wraps=getattr(torch, op)) as layer,
    ):
        assert_matches_float64(cudnn.run(call), call, TOLERANCES["fp32"])
        found = gradients(partial(cudnn.run, trains=True), call)
    assert relative_error(found, expected_gradients(call)) <= TOLERANCES["fp32"]
    for steps, rows, _ in (piece.args[0].shape for piece in layer.call_args_list):
        assert max(steps, rows) <= limits["MAX_SIZE"]
        assert steps * rows * len(call.w_hh[0]) <= limits["MAX_ELEMENTS"]


def test_no_piece_has_the_65536_steps_that_cudnn_refuses():
    call = Case(1, steps=65536, batch=1, inputs=1, tensors="h0 c0").call()
    expected = torch.lstm(
        call.x, [call.h0, call.c0], [*call.w_ih, *call.w_hh], False, 1, 0.0, False, False, False
    )
    with mock.patch.object(torch, "lstm", wraps=torch.lstm) as layer:
        torch.testing.assert_close(cudnn.run(call), expected)
    assert [len(piece.args[0]) for piece in layer.call_args_list] == [65535, 1]


@pytest.mark.parametrize("has_layout", [False, True], ids=["rocm", "cuda"])
def test_gradients_reach_the_weights_through_their_packed_copies(has_layout):
    def flatten(weights, *_):
        for weight in weights:
            weight.set_(weight.clone())

    call = Case(11, directions=2).call()
    with (
        mock.patch.object(torch.cuda, "device"),
        mock.patch("torch.backends.cudnn.is_acceptable"),
        mock.patch("torch.backends.cudnn.rnn.get_cudnn_mode"),
        mock.patch("torch._use_cudnn_rnn_flatten_weight", return_value=has_layout),
        mock.patch("torch._cudnn_rnn_flatten_weight", side_effect=flatten) as flattened,
    ):
        found = gradients(partial(cudnn.run, trains=True), call)
    assert flattened.called == has_layout
    assert relative_error(found, expected_gradients(call)) <= TOLERANCES["fp32"]
