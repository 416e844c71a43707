"""When `auto` hands a call to cuDNN, and what it then passes. torch's CPU layers stand in for cuDNN."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

import bridge
from bridge import triton_kernels
from bridge._runtime import backends, reference
from bridge.triton_kernels import cudnn, devices, dispatch_table
from bridge.triton_kernels.dispatch_table import Timing
from tests.triton_kernels.cases import (
    CUDNN_VARIANTS,
    GPUS,
    SWAPPING_VARIANTS,
    TOLERANCES,
    VARIANTS,
    Case,
    allow_tf32,
    assert_matches_float64,
    map_tensors,
    on_device,
)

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
        packed = cudnn._packed(weights, call)
        layer.flatten_parameters()
    ours, theirs = ([[w.shape for w in c.args[0]], *c.args[1:]] for c in flatten.call_args_list)
    assert ours == theirs
    assert all(map(torch.equal, packed, weights))
    for weight in packed:
        weight.set_(torch.zeros_like(weight))
    assert all(weight.all() for weight in call.w_ih + call.w_hh)
    assert all(weight._version == 0 for weight in call.w_hh)


@pytest.fixture
def table(tmp_path, monkeypatch):
    path = str(tmp_path / "table.csv")
    monkeypatch.setenv("BRIDGE_GPU_TABLE", path)
    dispatch_table.update(path, [])
    return path


@contextmanager
def as_if_on_a_gpu(name):
    with (
        on_device(GPUS[90]),
        mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False),
        mock.patch.object(devices, "name", return_value=name),
        mock.patch("torch.backends.cudnn.is_acceptable"),
        allow_tf32(torch.backends.cudnn.rnn, False),
    ):
        yield


def choice(case, backend="auto", gpu="this", convert=torch.clone):
    call = map_tensors(convert, case.call())
    names = {cudnn.run: "cudnn", triton_kernels.lstm: "triton", reference.lstm: "reference"}
    with as_if_on_a_gpu(gpu), bridge.use_backend(backend):
        return names[backends.choose("lstm", call)]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case(256, "fp16"), "triton"),
        (Case(256, "fp16", batch=256), "triton"),
        (Case(256, "fp16", batch=257), "cudnn"),  # a second launch
        (Case(529), "cudnn"),  # a launch per step
        (Case(529, tensors="peephole"), "triton"),
        (Case(1025, "fp16"), "cudnn"),
        (Case(1025, "fp16", int8="row"), "triton"),
        (Case(1025, "fp16", tensors="peephole"), "reference"),
    ],
    ids=str,
)
def test_the_rule_without_measurements(case, expected, table):
    assert choice(case) == expected


def test_float64_goes_to_cudnn(table):
    assert choice(Case(8), convert=torch.Tensor.double) == "cudnn"


def test_the_nearest_measurement_decides(table):
    timings = [
        Timing("this", "lstm fp16", 32, 1, 1, triton_us=2, cudnn_us=1),
        Timing("this", "lstm fp16", 32, 1, 100, triton_us=1, cudnn_us=2),
        Timing("this", "lstm fp16", 32, 8, 100, triton_us=2, cudnn_us=1),
        Timing("this", "lstm fp16", 256, 300, 1, triton_us=1, cudnn_us=2),
    ]
    dispatch_table.update(table, timings)
    short, long = Case(40, "fp16", batch=1, steps=9), Case(40, "fp16", batch=2, steps=11)
    assert choice(short) == "cudnn"
    assert choice(long) == "triton"
    assert choice(replace(long, directions=2)) == "cudnn"
    assert choice(Case(256, "fp16", batch=257)) == "triton"

    assert choice(short, backend="triton") == "triton"
    assert choice(short, gpu="another") == "triton"
    for other in ({"precision": "fp32"}, {"int8": "row"}, {"tensors": "lengths"}):
        assert choice(replace(short, **other)) == "triton"


def test_a_forced_backend_never_gets_cudnn(table):
    assert choice(Case(529), backend="triton") == "triton"
    assert choice(Case(529), backend="reference") == "reference"
    with pytest.raises(bridge.BridgeError, match="not 1025"):
        choice(Case(1025), backend="triton")


def test_tuning_again_keeps_other_gpus_and_kinds(table):
    kept = [Timing("a, b", "gru fp16", 8, 1, 1, 1.5, 2), Timing("c", "lstm fp16", 8, 1, 1, 1.5, 2)]
    old, new = (Timing("a, b", "lstm fp16", hidden, 1, 1, 1, 2) for hidden in (8, 16))
    dispatch_table.update(table, [*kept, old])
    dispatch_table.update(table, [new])
    assert dispatch_table.read(table) == sorted([*kept, new])


@pytest.mark.parametrize("rows", [None, "gpu,hidden", "{header}\na,b,0,1,1,1,1", "{header}\na,b,1"])
def test_a_bad_table_is_named(rows, tmp_path, monkeypatch):
    path = tmp_path / "bad.csv"
    if rows is not None:
        path.write_text(rows.format(header=",".join(Timing._fields)))
    monkeypatch.setenv("BRIDGE_GPU_TABLE", str(path))
    with pytest.raises(bridge.BridgeError, match=r"bad\.csv"):
        choice(Case(8))


def test_the_packaged_table_holds_no_rehearsal(monkeypatch):
    monkeypatch.delenv("BRIDGE_GPU_TABLE", raising=False)
    assert "interpreter" not in {timing.gpu for timing in dispatch_table.read(dispatch_table.location())}
