"""A torch activation that TFLite has as a builtin stays one op on its way through ONNX."""

import torch
from torch import nn

import bridge
from tests.helpers import outputs_of
from tests.tflite.models import check_export, normal, op_counts

BUILTINS = {
    "GELU": [nn.GELU(), nn.GELU("tanh")],
    "HARD_SWISH": [nn.Hardswish()],
    "LEAKY_RELU": [nn.LeakyReLU(0.2)],
    "ELU": [nn.ELU()],
    "PRELU": [nn.PReLU(8)],
    "RELU": [nn.ReLU()],
    "RELU6": [nn.ReLU6()],
    "RELU_N1_TO_1": [nn.Hardtanh()],
    "LOGISTIC": [nn.Sigmoid()],
    "TANH": [nn.Tanh()],
    "SOFTMAX": [nn.Softmax(-1)],
    "LOG_SOFTMAX": [nn.LogSoftmax(-1)],
}


class SideBySide(nn.ModuleList):
    def forward(self, x):
        return tuple(activation(x) for activation in self)


def test_each_is_its_builtin():
    module = SideBySide(layer for layers in BUILTINS.values() for layer in layers).eval()
    x = torch.from_numpy(normal(3, 8) * 4)
    content = bridge.to_tflite(module, x)
    assert op_counts(content) == {name: len(layers) for name, layers in BUILTINS.items()}
    check_export(content, [[x]], [outputs_of(module, x)])
