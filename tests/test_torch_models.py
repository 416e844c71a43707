"""Recurrent models written in PyTorch are exported at one size, and run at others."""

import os
from collections import Counter
from functools import partial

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


def check(export, model, example, *calls):
    """Counts an ONNX file's ops. Axes 0 and 1 are dynamic."""
    written = export(model.eval(), example, dynamic_shapes=[{0: BATCH, 1: TIME}, {0: BATCH}][: len(example)])
    run = partial(run_onnx, written) if export is exported_onnx else LiteRT(written)
    for inputs in calls:
        assert_same(run(*inputs), outputs_of(model, *inputs), atol=1e-4)
    if export is not exported_onnx:
        return None
    assert [d.dim_param for d in written.graph.input[0].type.tensor_type.shape.dim[:2]] == ["batch", "time"]
    return Counter(node.op_type for node in written.graph.node)


def exporters(*usual):
    """Each export takes seconds, so the others wait for BRIDGE_ALL_CASES."""
    rest = pytest.mark.skipif(not os.environ.get("BRIDGE_ALL_CASES"), reason="set BRIDGE_ALL_CASES")
    both = (pytest.param(x, marks=() if x in usual else rest) for x in (exported_onnx, bridge.to_tflite))
    return pytest.mark.parametrize("export", list(both))


@exporters(exported_onnx)
def test_layers_of_each_kind_and_a_head_take_named_sizes(export):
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
    ops = check(export, model, (torch.randn(2, 5, 3),), [torch.randn(3, 8, 3)], [torch.randn(1, 1, 3)])
    assert export is bridge.to_tflite or (ops["LSTM"], ops["RNN"]) == (2, 1)


@exporters(exported_onnx)
def test_packed_sequences_become_lengths(export):
    def forward(x, lengths, lstm, gru, head):
        packed, (h, _) = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        y, given = pad_packed_sequence(gru(packed)[0], batch_first=True, padding_value=-1.0)
        return head(y), h, given

    model = Model(forward, lstm=nn.LSTM(3, 2, bidirectional=True), gru=OwnGRU(4, 4), head=nn.Linear(4, 2))
    calls = (torch.randn(3, 9, 3), torch.tensor([2, 7, 4])), (torch.randn(1, 1, 3), torch.tensor([1]))
    ops = check(export, model, (torch.randn(2, 5, 3), torch.tensor([3, 5])), *calls)
    assert export is bridge.to_tflite or (ops["LSTM"], ops["GRU"], ops["NonZero"]) == (1, 1, 0)


@exporters()
def test_a_packed_sequences_data_holds_only_its_steps(export):
    def forward(x, lengths, rnn):
        packed = pack_padded_sequence(x, lengths, batch_first=True)
        packed, h = rnn(packed._replace(data=packed.data - packed.data.sum(0)))
        return pad_packed_sequence(packed, total_length=8)[0], h

    calls = [(torch.randn(3, 6, 3), torch.tensor([6, 2, 1]))]
    check(export, Model(forward, rnn=nn.RNN(3, 2)), (torch.randn(2, 5, 3), torch.tensor([4, 3])), *calls)


@exporters(bridge.to_tflite)
def test_a_masked_spectrum_goes_back_to_a_signal(export):
    window = torch.hann_window(12) + 0.1

    def forward(x, head):
        options = {"n_fft": 16, "hop_length": 6, "win_length": 12, "window": window}
        bins = torch.stft(x, **options, return_complex=True)
        bins = bins * head(bins.abs().mT).sigmoid().mT
        return torch.istft(bins, **options, length=x.shape[1]), bins.istft(**options, normalized=True)

    check(
        export,
        Model(forward, head=nn.Linear(9, 9)),
        (torch.randn(2, 48),),
        [torch.randn(3, 62)],
        [torch.randn(1, 9)],
    )


def test_batch_sizes_are_refused_by_name():
    model = Model(lambda x, lengths: pack_padded_sequence(x, lengths).batch_sizes.sum())
    with pytest.raises(bridge.BridgeError, match="batch_sizes cannot be exported"):
        bridge.to_onnx(model, (torch.randn(5, 2, 3), torch.tensor([4, 3])))
