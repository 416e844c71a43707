"""Recurrent models written in PyTorch are exported at one size, and run at others."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.tflite.models import LiteRT

BATCH, TIME = Dim("batch"), Dim("time")


class Model(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, x, lengths=None):
        return self.function(x, *([] if lengths is None else [lengths]), **self.parts)


class OwnLSTM(nn.LSTM):
    def forward(self, x):
        y, (h, c) = super().forward(x)
        return y, h + c


class OwnGRU(nn.GRU): ...


def check(model, example, *calls):
    """The ops of the ONNX file. Axes 0 and 1 are dynamic."""
    sizes = [{0: BATCH, 1: TIME}, {0: BATCH}][: len(example)]
    written = exported_onnx(model.eval(), example, dynamic_shapes=sizes)
    runtime = LiteRT(bridge.to_tflite(model, example, dynamic_shapes=sizes))
    for inputs in calls:
        with bridge.use_backend("reference"):
            expected = outputs_of(model, *inputs)
        assert_same([*run_onnx(written, *inputs), *runtime(*inputs)], expected * 2, atol=1e-4)
    assert [d.dim_param for d in written.graph.input[0].type.tensor_type.shape.dim[:2]] == ["batch", "time"]
    return [node.op_type for node in written.graph.node]


def test_layers_of_each_kind_and_a_head_take_named_sizes():
    def forward(x, plain, own, rnn, head):
        y, last = own(plain(x)[0])
        y, h = rnn(y)
        return head(y), last, h

    model = Model(
        forward,
        plain=nn.LSTM(3, 4, batch_first=True),
        own=OwnLSTM(4, 4, batch_first=True, bias=False),
        rnn=nn.RNN(4, 2, nonlinearity="relu", batch_first=True, bidirectional=True),
        head=nn.Linear(4, 2),
    )
    ops = check(model, (torch.randn(2, 5, 3),), [torch.randn(3, 8, 3)], [torch.randn(1, 1, 3)])
    assert (ops.count("LSTM"), ops.count("RNN")) == (2, 1)


def test_packed_sequences_become_lengths():
    def forward(x, lengths, lstm, gru, head):
        packed, (h, _) = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        y, given = pad_packed_sequence(gru(packed)[0], batch_first=True, padding_value=-1.0)
        return head(y), h, given

    model = Model(forward, lstm=nn.LSTM(3, 2, bidirectional=True), gru=OwnGRU(4, 4), head=nn.Linear(4, 2))
    calls = (torch.randn(3, 9, 3), torch.tensor([2, 7, 4])), (torch.randn(1, 1, 3), torch.tensor([1]))
    ops = check(model, (torch.randn(2, 5, 3), torch.tensor([3, 5])), *calls)
    assert (ops.count("LSTM"), ops.count("GRU"), ops.count("NonZero")) == (1, 1, 0)


def test_a_packed_sequences_data_holds_only_its_steps():
    def forward(x, lengths, rnn):
        packed = pack_padded_sequence(x, lengths, batch_first=True)
        packed, h = rnn(packed._replace(data=packed.data - packed.data.sum(0)))
        return pad_packed_sequence(packed, total_length=8)[0], h

    calls = [(torch.randn(3, 6, 3), torch.tensor([6, 2, 1]))]
    check(Model(forward, rnn=nn.RNN(3, 2)), (torch.randn(2, 5, 3), torch.tensor([4, 3])), *calls)


def test_a_masked_spectrum_goes_back_to_a_signal():
    window = torch.hann_window(12) + 0.1

    def forward(x, head):
        options = {"n_fft": 16, "hop_length": 6, "win_length": 12, "window": window}
        bins = torch.stft(x, **options, return_complex=True)
        bins = bins * head(bins.abs().mT).sigmoid().mT
        return torch.istft(bins, **options, length=x.shape[1]), bins.istft(**options, normalized=True)

    check(
        Model(forward, head=nn.Linear(9, 9)), (torch.randn(2, 48),), [torch.randn(3, 62)], [torch.randn(1, 9)]
    )


def test_batch_sizes_are_refused_by_name():
    model = Model(lambda x, lengths: pack_padded_sequence(x, lengths).batch_sizes.sum())
    with pytest.raises(bridge.BridgeError, match="batch_sizes cannot be exported"):
        bridge.to_onnx(model, (torch.randn(5, 2, 3), torch.tensor([4, 3])))
