"""A model converted by bridge. Its tensors are in tensors.pt, beside this file."""

from pathlib import Path

import torch

import bridge


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tensors = torch.load(Path(__file__).with_name('tensors.pt'))
        self.register_buffer('_constant', tensors['_constant'], persistent=False)
        self.register_buffer('t1', tensors['t1'])
        self.register_buffer('t1_scale', tensors['t1_scale'])
        self.register_buffer('t2', tensors['t2'])
        self.register_buffer('t6', tensors['t6'])
        self.register_buffer('t6_scale', tensors['t6_scale'])
        self.eval()

    def forward(self, t0):
        type_as = t0.type_as(self._constant)
        sub = torch.sub(type_as, 3.0)
        mul = torch.mul(sub, 0.029999999329447746)
        type_as_1 = self.t1.type_as(self._constant)
        mul_1 = torch.mul(type_as_1, self.t1_scale)
        permute = torch.permute(mul, (0, 3, 1, 2))
        pad = torch.nn.functional.pad(permute, (0, 1, 0, 1), 'constant', 0.0)
        conv2d = torch.conv2d(pad, mul_1, self.t2, (2, 2), (0, 0), (1, 1), 1)
        permute_1 = torch.permute(conv2d, (0, 2, 3, 1))
        relu = torch.relu(permute_1)
        div = torch.div(relu, 0.03999999910593033)
        round_1 = torch.round(div)
        add = torch.add(round_1, -128.0)
        clamp = torch.clamp(add, -128.0, 127.0)
        to = clamp.to(torch.int8)
        type_as_2 = to.type_as(self._constant)
        sub_1 = torch.sub(type_as_2, -128.0)
        mul_2 = torch.mul(sub_1, 0.03999999910593033)
        reshape = torch.reshape(mul_2, (1, 36))
        div_1 = torch.div(reshape, 0.03999999910593033)
        round_2 = torch.round(div_1)
        add_1 = torch.add(round_2, -128.0)
        clamp_1 = torch.clamp(add_1, -128.0, 127.0)
        to_1 = clamp_1.to(torch.int8)
        type_as_3 = to_1.type_as(self._constant)
        sub_2 = torch.sub(type_as_3, -128.0)
        mul_3 = torch.mul(sub_2, 0.03999999910593033)
        type_as_4 = self.t6.type_as(self._constant)
        mul_4 = torch.mul(type_as_4, self.t6_scale)
        linear = torch.nn.functional.linear(mul_3, mul_4)
        div_2 = torch.div(linear, 0.05000000074505806)
        round_3 = torch.round(div_2)
        add_2 = torch.add(round_3, 0.0)
        clamp_2 = torch.clamp(add_2, -128.0, 127.0)
        to_2 = clamp_2.to(torch.int8)
        return to_2
