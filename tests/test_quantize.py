import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import Stored, normal, one_node, parse

DYNAMIC = {"x": {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}}


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.up = nn.Conv1d(3, 8, 3, padding=1), nn.ConvTranspose1d(8, 8, 2)
        self.lstm, self.gru = nn.LSTM(8, 6, bidirectional=True), nn.GRU(12, 5)
        self.head = nn.Linear(5, 4)

    def forward(self, x):
        return self.head(self.gru(self.lstm(self.up(self.conv(x)).permute(2, 0, 1))[0])[0])


def with_rounded_weights(model):
    """Per-row symmetric int8, by its definition, in float64."""
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if "weight" in name:
            rows = parameter.detach().double().flatten(1)
            scale = rows.abs().amax(1, keepdim=True) / 127
            parameter.data.copy_(((rows / scale).round() * scale).reshape(parameter.shape))
    return model


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    plain = Speech().eval()
    return {
        "plain": plain,
        "imported": bridge.to_torch(exported_onnx(plain, torch.randn(2, 3, 5), dynamic_shapes=DYNAMIC)),
    }


def export(module):
    traced = isinstance(module, Speech)
    return (
        exported_onnx(module, torch.randn(2, 3, 5), dynamic_shapes=DYNAMIC)
        if traced
        else exported_onnx(module)
    )


@pytest.mark.parametrize("kind", ["plain", "imported"])
def test_float_compute_equals_the_float_model_with_rounded_weights(models, kind):
    before = copy.deepcopy(models[kind].state_dict())
    quantized = bridge.quantize(models[kind])
    x = torch.randn(3, 3, 9)
    expected = outputs_of(with_rounded_weights(models["plain"]), x)
    exported = export(quantized)
    again = bridge.to_torch(exported)
    for actual in (outputs_of(quantized, x), run_onnx(exported, x), outputs_of(again, x)):
        assert_same(actual, expected)
    for module in (quantized, again):
        assert all(parameter.ndim == 1 for parameter in module.parameters())
        assert sum(tensor.dtype == torch.int8 for tensor in module.state_dict().values()) == 9
    for tensor in quantized.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(models[kind].state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["plain", "imported"])
def test_int8_compute_stays_close_and_exports_as_integer_ops(models, kind):
    quantized, x = bridge.quantize(models[kind], compute="int8"), torch.randn(3, 3, 9)
    expected = outputs_of(with_rounded_weights(models["plain"]), x)
    exported = export(quantized)
    assert {"DynamicQuantizeLSTM", "MatMulInteger"} <= {node.op_type for node in exported.graph.node}
    for actual in (outputs_of(quantized, x), run_onnx(exported, x)):
        assert 1e-5 < np.abs(actual[0] - expected[0]).max() < 1e-2


def test_int8_linear_rounds_each_row_as_tflite_does_and_passes_gradients_through():
    layer, x = nn.Linear(16, 5), torch.randn(2, 3, 16, requires_grad=True)
    rounded = with_rounded_weights(layer).double()
    step = x.detach().double().abs().amax(-1, keepdim=True) / 127
    y = bridge.quantize(layer, compute="int8")(x)
    torch.testing.assert_close(y, rounded((x.double() / step).round() * step).float())
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], rounded.weight.sum(0).float().expand_as(x))


def test_an_lstm_of_256_cells_shrinks():
    def saved_size(module):
        torch.save(module.state_dict(), file := io.BytesIO())
        return file.tell()

    weights = [Stored(normal(1, 1024, 256, seed=i)) for i in range(2)]
    imported = bridge.to_torch(
        one_node("LSTM", [normal(2, 1, 256), *weights, Stored(normal(1, 2048))], hidden_size=256)
    )
    for module in (imported, nn.LSTM(256, 256)):
        quantized, example = bridge.quantize(module), torch.randn(2, 1, 256)
        assert saved_size(quantized) < 0.28 * saved_size(module)
        assert (
            bridge.to_onnx(quantized, example).ByteSize() < 0.3 * bridge.to_onnx(module, example).ByteSize()
        )


def test_weights_inside_a_branch_and_rows_of_zeros():
    text = """g (float[n, 3] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (t) { t = MatMul(x, w) },
                   else_branch = b () => (e) { e = Neg(x) }> }"""
    weight = np.float32([[0, 127, 2], [0, -3, 254], [0, 64, -8]])
    quantized = bridge.quantize(bridge.to_torch(parse(text, w=weight)))
    assert quantized.w.dtype == torch.int8
    assert_same(outputs_of(quantized, normal(2, 3), True), [normal(2, 3) @ weight])


def test_a_weight_that_is_not_finite_is_refused():
    layer = nn.Linear(2, 2)
    layer.weight.data[0, 0] = torch.inf
    with pytest.raises(bridge.BridgeError, match="NaN or infinity"):
        bridge.quantize(layer)
