"""A model converted by bridge. Its tensors are in tensors.pt, beside this file."""

from pathlib import Path

import torch

import bridge
import bridge._runtime.control_flow
import bridge._runtime.training


class Body_scan_block_body(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()

    def forward(self, x, x_1, mix):
        linear = torch.nn.functional.linear(x, mix)
        add = torch.add(linear, x_1)
        return (add,)


class Body_if_block_then(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()

    def forward(self, x):
        tanh = torch.tanh(x)
        return (tanh,)


class Body_if_block_otherwise(torch.nn.Module):
    def __init__(self, tensors):
        super().__init__()

    def forward(self, x):
        neg = torch.neg(x)
        return (neg,)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tensors = torch.load(Path(__file__).with_name('tensors.pt'))
        self.encoder_weight_ih = torch.nn.Parameter(tensors['encoder_weight_ih'])
        self.encoder_weight_ih_reverse = torch.nn.Parameter(tensors['encoder_weight_ih_reverse'])
        self.encoder_weight_hh = torch.nn.Parameter(tensors['encoder_weight_hh'])
        self.encoder_weight_hh_reverse = torch.nn.Parameter(tensors['encoder_weight_hh_reverse'])
        self.decoder_weight_ih = torch.nn.Parameter(tensors['decoder_weight_ih'])
        self.decoder_weight_hh = torch.nn.Parameter(tensors['decoder_weight_hh'])
        self.scale = torch.nn.Parameter(tensors['scale'])
        self.shift = torch.nn.Parameter(tensors['shift'])
        self.mix = torch.nn.Parameter(tensors['mix'])
        self.head = torch.nn.Parameter(tensors['head'])
        self.register_buffer('mean', tensors['mean'])
        self.register_buffer('var', tensors['var'])
        self.scan_block = bridge._runtime.control_flow.Scan(Body_scan_block_body(tensors))
        self.if_block = bridge._runtime.control_flow.If(Body_if_block_then(tensors), Body_if_block_otherwise(tensors))
        self.eval()

    def forward(self, x):
        dropout = bridge._runtime.training.dropout(x, 0.25, training=self.training)
        lstm = torch.ops.bridge.lstm(dropout, (self.encoder_weight_ih, self.encoder_weight_ih_reverse), (self.encoder_weight_hh, self.encoder_weight_hh_reverse))
        getitem = lstm[0]
        gru = torch.ops.bridge.gru(getitem, (self.decoder_weight_ih,), (self.decoder_weight_hh,), reset_after=False)
        getitem_1 = gru[1]
        select = torch.select(getitem_1, 0, 0)
        batch_norm = bridge._runtime.training.batch_norm(select, self.mean, self.var, self.scale, self.shift, eps=1e-05, momentum=0.9, training=self.training)
        getitem_2 = getitem[:, :, 2:]
        scan_block = self.scan_block((batch_norm,), (getitem_2,), (), (self.mix,))
        getitem_3 = scan_block[0]
        sum_1 = torch.sum(getitem_3, (0, 1))
        gt = torch.gt(sum_1, 0.25)
        if_block = self.if_block(gt, (getitem_3,))
        getitem_4 = if_block[0]
        linear = torch.nn.functional.linear(getitem_4, self.head)
        return linear
