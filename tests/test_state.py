import pytest
import torch

import bridge
from tests.helpers import assert_same, exported_onnx, onnxruntime_session
from tests.programs import running_sum

X = torch.tensor([[1.0, 2.0], [3.0, 4.0]])


def test_kept_state_carries_over_detached_until_a_reset():
    module, x = running_sum([None, 2]), X.clone().requires_grad_()
    with torch.inference_mode():
        module(X).zero_()
    module(x)
    y = module(x)
    torch.testing.assert_close((y, torch.autograd.grad(y.sum(), x)[0]), (3 * X, torch.ones(2, 2)))
    assert not module.state_dict()
    with pytest.raises(bridge.BridgeError, match=r"'total' has shape \[2, 2\].*reset_state"):
        module(X[:1])
    bridge.reset_state(torch.nn.Sequential(module))
    torch.testing.assert_close(module(X[:1]), X[:1])
    torch.testing.assert_close(module.double()(X[:1].double()), 2 * X[:1].double())


def test_reset_mode_starts_afresh():
    module = running_sum([None, 2], "reset")
    torch.testing.assert_close([module(X), module(X[:1])], [X, X[:1]])


def test_explicit_state_is_an_optional_input_and_carries_gradients():
    module, x = running_sum([None, 2], "explicit"), X.clone().requires_grad_()
    y, _ = module(x, total=module(x)[1])
    torch.testing.assert_close((y, torch.autograd.grad(y.sum(), x)[0]), (2 * X, torch.full((2, 2), 2.0)))


@pytest.mark.parametrize("mode", ["keep", "explicit"])
def test_in_onnx_state_is_explicit_with_a_default_for_any_batch(mode):
    session = onnxruntime_session(exported_onnx(running_sum([None, 2], mode)))
    first, state = session.run(["y", "total_next"], {"x": X.numpy()})
    assert_same([first, *session.run(["y"], {"x": X.numpy(), "total": state})], [X, 2 * X])
