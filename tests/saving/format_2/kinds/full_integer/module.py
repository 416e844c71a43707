"""A model converted by bridge. Its tensors are in tensors.pt, beside this file."""

from pathlib import Path

import torch

import bridge
import bridge._runtime.quantization


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tensors = torch.load(Path(__file__).with_name('tensors.pt'))
        self.register_buffer('_constant', tensors['_constant'], persistent=False)
        self.register_buffer('_constant_1', tensors['_constant_1'], persistent=False)
        self.register_buffer('t1', tensors['t1'])
        self.register_buffer('t1_scale', tensors['t1_scale'])
        self.register_buffer('t2', tensors['t2'])
        self.register_buffer('_constant_2', tensors['_constant_2'], persistent=False)
        self.register_buffer('_constant_3', tensors['_constant_3'], persistent=False)
        self.register_buffer('t6', tensors['t6'])
        self.register_buffer('t6_scale', tensors['t6_scale'])
        self.register_buffer('_constant_4', tensors['_constant_4'], persistent=False)
        self.eval()

    def forward(self, t0):
        dequantize = bridge._runtime.quantization.dequantize(t0, self._constant, self._constant_1)
        dequantize_1 = bridge._runtime.quantization.dequantize(self.t1, self.t1_scale)
        permute = torch.permute(dequantize, (0, 3, 1, 2))
        pad = torch.nn.functional.pad(permute, (0, 1, 0, 1), 'constant', 0.0)
        conv2d = torch.conv2d(pad, dequantize_1, self.t2, (2, 2), (0, 0), (1, 1), 1)
        permute_1 = torch.permute(conv2d, (0, 2, 3, 1))
        relu = torch.relu(permute_1)
        fake_quantize = bridge._runtime.quantization.fake_quantize(relu, self._constant_2, self._constant_3, 'int8', ties='any')
        reshape = torch.reshape(fake_quantize, (1, 36))
        fake_quantize_1 = bridge._runtime.quantization.fake_quantize(reshape, self._constant_2, self._constant_3, 'int8', ties='any')
        dequantize_2 = bridge._runtime.quantization.dequantize(self.t6, self.t6_scale)
        linear = torch.nn.functional.linear(fake_quantize_1, dequantize_2)
        quantize = bridge._runtime.quantization.quantize(linear, self._constant_4, None, 'int8', ties='any')
        return quantize
