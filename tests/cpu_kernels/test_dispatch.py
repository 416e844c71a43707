"""Plain CPU calls bypass torch's autograd layer. Nothing that needs the dispatcher may be bypassed."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cpu_kernels.cases import TOLERANCE, distance, in_float64, plain_lstm, run

LSTM = torch.ops.bridge.lstm.default


def test_a_dispatch_mode_sees_one_op():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs)

    call = plain_lstm(3, 2, 4, 5)
    with Recorder():
        run(call)
    assert seen == [LSTM]


@pytest.mark.parametrize("name", ["x", "w_ih", "w_hh", "bias"])
def test_any_one_tensor_can_ask_for_a_gradient(name):
    call = plain_lstm(3, 2, 4, 5)
    tensor = (call.x if name == "x" else getattr(call, name)[0]).requires_grad_()
    gradients = [torch.autograd.grad(results[0].sum(), tensor) for results in (run(call), in_float64(call))]
    assert distance(*gradients) < TOLERANCE
    with torch.no_grad():
        assert not run(call)[0].requires_grad


@pytest.mark.parametrize("requires_grad", [False, True])
def test_opcheck(requires_grad):
    x, *weights = plain_lstm(3, 2, 4, 5)[:4]
    outcomes = torch.library.opcheck(LSTM, (x.requires_grad_(requires_grad), *weights), {"reverse": True})
    assert set(outcomes.values()) == {"SUCCESS"}
