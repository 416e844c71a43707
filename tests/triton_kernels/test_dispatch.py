"""When `auto` prefers cuDNN without a race: by coverage, by the table, and by design."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import bridge
from bridge import triton_kernels
from bridge._runtime import backends, reference
from bridge._runtime.gpu import cudnn, trials, verdicts
from bridge.triton_kernels import devices, dispatch_table
from bridge.triton_kernels.dispatch_table import Timing
from tests.triton_kernels.cases import (
    GPUS,
    Case,
    allow_tf32,
    map_tensors,
    on_device,
)
from tests.triton_kernels.pretend import as_cuda


@pytest.fixture
def table(tmp_path, monkeypatch):
    path = str(tmp_path / "table.csv")
    monkeypatch.setenv("BRIDGE_GPU_TABLE", path)
    dispatch_table.update(path, [])
    return path


def choice(case, backend="auto", gpu="this", convert=torch.clone, deterministic=False):
    """Where a call goes once it has passed its trial, if the kernels win every race."""
    call = map_tensors(convert, case.call())
    with (
        on_device(GPUS[90]),
        as_cuda(),
        mock.patch.object(devices, "name", return_value=gpu),
        mock.patch.object(verdicts, "settle", lambda device, question, trial: trial()),
        mock.patch.multiple(trials, forward_fault=lambda *_: "", winner=lambda *_: "triton"),
        mock.patch.object(triton_kernels, "lstm"),
        mock.patch.object(cudnn, "run"),
        mock.patch.object(reference, "lstm"),
        mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=deterministic),
        allow_tf32(torch.backends.cudnn.rnn, False),
        bridge.use_backend(backend),
    ):
        return backends.forward("lstm", call)[1].removeprefix("forced ")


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
def test_the_rule_without_timing(case, expected, table):
    assert choice(case, deterministic=True) == expected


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
    assert choice(short, deterministic=True) == "triton"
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
