"""What `train()` turns on, and that the next call sees a weight however it changed."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from bridge._builder import Constant, Kind, call
from bridge._builder.operations import recurrent
from bridge._builder.programs.emit import to_module
from bridge._runtime import training
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal, parse
from tests.programs import program_of, weight

X = torch.from_numpy(normal(6, 3, 4))


def fused_adam(layer):
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.1, fused=True)
    layer(X)[0].sum().backward()
    optimiser.step()


def through_data(layer):
    for parameter in layer.parameters():
        parameter.data.mul_(2)


def load_state_dict(layer):
    layer.load_state_dict(nn.LSTM(4, 16).state_dict())


@pytest.mark.parametrize(
    ("change", "inference"),
    [(fused_adam, False), (through_data, False), (load_state_dict, False), (through_data, True)],
)
def test_the_next_call_sees_a_changed_weight(change, inference):
    peer = nn.LSTM(4, 16)
    with torch.inference_mode(inference):
        layer = bridge.nn.LSTM(4, 16)
        before = layer(X)[0].detach()
        change(layer)
        after = layer(X)[0].detach()
    peer.load_state_dict(layer.state_dict())
    assert (after - before).abs().max() > 0.01
    torch.testing.assert_close(after, peer(X)[0])


def test_an_onnx_files_dropout_and_batch_norm_follow_train_and_eval():
    text = """g (float[n, 3, 4] x) => (y, z) {
        y = BatchNormalization<momentum = 0.75>(x, scale, bias, mean, var) z = Dropout(x, rate) }"""
    stored = {name: np.abs(normal(3, seed=i)) for i, name in enumerate(["scale", "bias", "mean", "var"])}
    model = parse(text, rate=np.float32(0.5), **stored)
    module = bridge.to_torch(model)
    assert_same(outputs_of(module, X), run_onnx(model, X))
    assert_same(run_onnx(exported_onnx(module.train()), X), run_onnx(model, X))

    y, z = outputs_of(module, X)
    in_training = (
        "g (float[n, 3, 4] x) => (y, m, v) { y, m, v = BatchNormalization<momentum = 0.75, training_mode = 1>"
    )
    assert_same(
        [y, module.mean, module.var],
        run_onnx(parse(in_training + "(x, scale, bias, mean, var) }", **stored), X),
    )
    assert set(np.unique(z / X.numpy())) == {0, 2}


def test_batch_statistics_leave_out_masked_steps():
    def layer(x, mask):
        stored = [
            Constant(torch.full([3], value), name, Kind.STORED)
            for name, value in (("mean", 0.0), ("var", 1.0))
        ]
        return call(
            training.batch_norm,
            x,
            *stored,
            weight(torch.ones(3)),
            weight(torch.zeros(3)),
            mask,
            eps=1e-5,
            momentum=0.0,
        )

    module = to_module(program_of(layer, x=[None, 3, 4], mask=(torch.bool, [None, 1, 4]))).train()
    mask = torch.rand(6, 1, 4) > 0.4
    module(torch.where(mask, X, torch.nan), mask)
    counted = X.permute(0, 2, 1)[mask[:, 0]].double()
    torch.testing.assert_close(
        [module.mean, module.var], [counted.mean(0).float(), counted.var(0, correction=0).float()]
    )


@pytest.mark.parametrize("masks", [1, 4])
def test_dropout_inside_the_cell_equals_scaling_each_rows_weights(masks):
    peer, x_noise, h_noise = nn.LSTM(4, 5, bias=False), torch.rand(1, masks, 3, 4), torch.rand(1, masks, 3, 5)
    weights = [peer.weight_ih_l0], [peer.weight_hh_l0]
    y = torch.ops.bridge.lstm(X, *weights, x_noise=x_noise[:, :, None], h_noise=h_noise)[0]
    for row in range(3):
        scaled = copy.deepcopy(peer)
        for matrix, noise in zip(scaled.parameters(), (x_noise, h_noise), strict=True):
            matrix.data.view(4, 5, -1).mul_(noise[0, :, row, None])
        torch.testing.assert_close(y[:, row], scaled(X[:, row])[0])


@pytest.mark.parametrize("steps", [1, len(X)])
def test_input_dropout_of_two_directions_runs_on_the_kernel(steps):
    peer, noise, h0 = (
        nn.GRU(4, 5, bias=False, bidirectional=True),
        torch.rand(2, 1, steps, 3, 4),
        torch.rand(2, 3, 5),
    )
    weights = list(peer.parameters())
    with bridge.use_backend("cpu"):
        y, h = torch.ops.bridge.gru(X, weights[::2], weights[1::2], h0=h0, x_noise=noise)
    (forward, first), (backward, second) = (peer(X * noise[d, 0], h0) for d in range(2))
    expected = torch.cat([forward[..., :5], backward[..., 5:]], -1)
    torch.testing.assert_close([y, h], [expected, torch.stack([first[0], second[1]])])
    torch.testing.assert_close(*(torch.autograd.grad(z.square().sum(), weights) for z in (y, expected)))


def test_recurrent_dropout_acts_only_in_training_and_is_not_exported():
    peer = nn.GRU(4, 5, bias=False)

    def layer(x):
        w_ih, w_hh = ([weight(matrix.detach())] for matrix in peer.parameters())
        noise = call(training.dropout_mask, x, [1, 3, x.shape[1], 5], 0.5)
        return recurrent.gru(x, w_ih=w_ih, w_hh=w_hh, h_noise=noise)

    module = to_module(program_of(layer, x=[None, None, 4]))
    expected = outputs_of(peer, X)
    assert_same(outputs_of(module, X), expected)
    assert_same(run_onnx(exported_onnx(module.train()), X), expected)
    first, second = module(X)[0], module(X)[0]
    torch.testing.assert_close(first[0], peer(X)[0][0])  # the first step sees a zero state
    assert not torch.allclose(first, second)


def test_autocast_runs_a_converted_model_in_low_precision():
    text = """g (float[t, n, 4] x) => (y) {
        a = MatMul(x, m) all, h = LSTM<hidden_size = 5>(a, w, r) y = MatMul(h, head) }"""
    model = parse(text, m=normal(4, 4) / 2, w=normal(1, 20, 4) / 2, r=normal(1, 20, 5) / 2, head=normal(5, 2))
    module = bridge.to_torch(model)
    with torch.autocast("cpu", torch.bfloat16):
        y = module(X)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and all(
        p.grad.dtype == torch.float32 and p.grad.any() for p in module.parameters()
    )
    assert_same([y.detach().float()], run_onnx(model, X), atol=2e-2)


def test_autocast_scatters_a_product_into_a_float32_tensor():
    text = (
        "g (float[t, n, 4] x) => (y) { a = MatMul(x, m) first = Gather(a, one) y = ScatterND(x, at, first) }"
    )
    model = parse(text, m=normal(4, 4) / 2, one=torch.tensor([1]).numpy(), at=torch.tensor([[0]]).numpy())
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(outputs_of(bridge.to_torch(model), X), run_onnx(model, X), atol=2e-2)
