"""What torch's exporter would silently take from the example is written for every size, or reported."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import bridge
from tests.helpers import assert_same, run_onnx


class Applying(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function):
    sizes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}]
    return bridge.to_onnx(Applying(function), torch.randn(2, 4, 16), dynamic_shapes=sizes)


def test_calls_that_torch_writes_wrongly():
    def function(x):
        pools = F.adaptive_avg_pool1d(x, 5), F.adaptive_max_pool2d(x, (None, 4)), F.adaptive_avg_pool2d(x, 2)
        return *pools, F.logsigmoid(x * 50), x.chunk(2, 2)[1]

    model = exported(function)
    for x in (torch.randn(3, 4, 24), torch.randn(1, 4, 3)):
        assert_same(run_onnx(model, x), function(x), atol=1e-5)


def test_an_op_that_holds_only_at_the_examples_size_is_refused():
    with pytest.raises(bridge.BridgeError, match="only for sizes where"):
        exported(lambda x: F.interpolate(x, size=4, mode="area"))


def test_a_branch_on_a_dynamic_size_warns():
    with pytest.warns(UserWarning, match=r"test_traced_assumptions.py:\d+ tests a dynamic size.* > 14"):
        exported(lambda x: x * 2 if x.shape[2] > 14 else x)


def test_a_changing_buffer_is_refused():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            return x + self.total.add_(x)

    with pytest.raises(bridge.BridgeError, match="changes its buffer 'total'"):
        bridge.to_onnx(Counting(), torch.ones(3))


def test_an_opset_that_is_too_old():
    with pytest.raises(bridge.BridgeError, match="opset must be from 13"):
        bridge.to_onnx(torch.nn.ReLU(), torch.ones(3), opset=5)
