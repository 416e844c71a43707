"""Calls that the kernels do not take get a reason."""

import os
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import bridge
from bridge.triton_kernels import devices
from bridge.triton_kernels.coverage import why_not, why_not_unwind
from tests.triton_kernels.cases import GPUS, Case, allow_tf32, map_tensors, on_device, run

PLAIN = Case(4, tensors="").call()
REFUSED = {
    "float64": map_tensors(torch.Tensor.double, PLAIN),
    "not 1025": Case(1025).call(),
    "round activations": Case(4, int8="row", options={"compute": "int8"}).call(),
    "no relu": Case(4, directions=2, options={"activations": "sigmoid tanh tanh sigmoid tanh relu"}).call(),
    "2048, not 2049": Case(2049, int8="tensor").call(),
    "1024, not 1026": Case(1026, int8="tensor", tensors="zero").call(),
    "1024, not 1027": Case(1027, int8="tensor", norm=True).call(),
    "cannot hold": Case(1028, int8="tensor").call(),  # with TF32 off
    "not 1030": Case(4, projection=1030).call(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_forced_backend_says_why(reason):
    with on_device(GPUS[90]), pytest.raises(bridge.BridgeError, match=reason):
        run(REFUSED[reason])


@pytest.mark.parametrize(
    ("cell", "precision", "largest"),
    [
        ({"projection": 8}, "fp16", 1024),
        ({"projection": 8}, "tf32", 528),
        ({"projection": 8}, "fp32", 512),
        ({"norm": True}, "tf32", 1024),
        ({"norm": True}, "fp32", 528),
        ({"gru": True, "options": {"reset_after": False}}, "fp32", 528),
    ],
    ids=str,
)
def test_the_documented_limits_on_an_h100(cell, precision, largest):
    with on_device(GPUS[90]), allow_tf32(torch.backends.cudnn.rnn, precision == "tf32"):
        assert why_not(Case(largest, precision, **cell).call()) is None
        reason = why_not(Case(largest + 1, precision, **cell).call())
    assert ("not 1025" if largest == 1024 else "cannot hold") in reason


@pytest.mark.parametrize(
    ("capability", "with_tf32", "without"),
    [(80, 864, 512), (86, 512, 328), (89, 512, 512), (90, 1024, 528), (100, 1024, 592), (120, 680, 512)],
)
def test_the_documented_limits_of_the_backward(capability, with_tf32, without):
    for (tf32, largest), cell in product(
        [(True, with_tf32), (False, without)], [{}, {"gru": True}, {"norm": True}]
    ):
        with on_device(GPUS[capability]), allow_tf32(torch.backends.cudnn.rnn, tf32):
            assert why_not_unwind(Case(largest, **cell).call()) is None
            assert why_not_unwind(Case(largest + 1, **cell).call())


@pytest.mark.skipif(bool(os.environ.get("TRITON_INTERPRET")), reason="the interpreter is on")
class TestDevices:
    def test_cpu_tensors_need_the_interpreter(self):
        with pytest.raises(bridge.BridgeError, match="TRITON_INTERPRET=1"):
            run(PLAIN)

    def test_an_old_gpu(self):
        assert "8.0 or later, not T4" in self.why_not(SimpleNamespace(major=7, name="T4"))

    def test_a_driver_that_cannot_start(self):
        with mock.patch.object(devices, "triton") as triton:
            triton.runtime.driver.active.get_current_target.side_effect = RuntimeError("no C compiler")
            assert "no C compiler" in self.why_not(SimpleNamespace(major=9))

    @staticmethod
    def why_not(properties):
        with mock.patch.object(torch.cuda, "get_device_properties", return_value=properties):
            return devices.why_not_on.__wrapped__(torch.device("cuda", 0))
