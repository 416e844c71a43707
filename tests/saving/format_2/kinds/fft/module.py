"""A model converted by bridge. Its tensors are in tensors.pt, beside this file."""

from pathlib import Path

import torch

import bridge
import bridge._runtime.precision


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tensors = torch.load(Path(__file__).with_name('tensors.pt'))
        self.register_buffer('_constant', tensors['_constant'], persistent=False)
        self.register_buffer('_constant_1', tensors['_constant_1'], persistent=False)
        self.register_buffer('_constant_2', tensors['_constant_2'], persistent=False)
        self.register_buffer('_constant_3', tensors['_constant_3'], persistent=False)
        self.register_buffer('_constant_4', tensors['_constant_4'], persistent=False)
        self.register_buffer('_constant_5', tensors['_constant_5'], persistent=False)
        self.eval()

    def forward(self, x):
        select = torch.select(x, 2, 0)
        widen = bridge._runtime.precision.widen(select)
        fft_rfft = torch.fft.rfft(widen, 8, 1)
        real = torch.real(fft_rfft)
        type_as = real.type_as(self._constant)
        imag = torch.imag(fft_rfft)
        type_as_1 = imag.type_as(self._constant_1)
        widen_1 = bridge._runtime.precision.widen(type_as)
        widen_2 = bridge._runtime.precision.widen(type_as_1)
        complex_1 = torch.complex(widen_1, widen_2)
        fft_fft = torch.fft.fft(complex_1, 5, 1)
        real_1 = torch.real(fft_fft)
        type_as_2 = real_1.type_as(self._constant_2)
        imag_1 = torch.imag(fft_fft)
        type_as_3 = imag_1.type_as(self._constant_3)
        widen_3 = bridge._runtime.precision.widen(type_as_2)
        widen_4 = bridge._runtime.precision.widen(type_as_3)
        complex_2 = torch.complex(widen_3, widen_4)
        fft_ifft = torch.fft.ifft(complex_2, 5, 1)
        real_2 = torch.real(fft_ifft)
        type_as_4 = real_2.type_as(self._constant_4)
        imag_2 = torch.imag(fft_ifft)
        type_as_5 = imag_2.type_as(self._constant_5)
        stack = torch.stack((type_as_4, type_as_5), -1)
        return stack
