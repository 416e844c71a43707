"""Recurrent models written in PyTorch are exported at one size, and run at others."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx, sweep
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
    both = (pytest.param(x, marks=() if x in usual else sweep) for x in (exported_onnx, bridge.to_tflite))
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


@exporters(exported_onnx)
def test_lengths_may_pass_through_python(export):
    def forward(x, lengths, gru):
        spellings = lengths.tolist(), lengths.data.cpu().numpy()
        return [gru(pack_padded_sequence(x, given, True, False))[1] for given in spellings]

    model, example = Model(forward, gru=nn.GRU(3, 2)), (torch.randn(2, 5, 3), torch.tensor([3, 5]))
    check(export, model, example, (torch.randn(3, 9, 3), torch.tensor([2, 7, 4])))
    others = torch.randn(2, 5, 3), torch.tensor([4, 1])
    assert_same(run_onnx(exported_onnx(model, example), *others), outputs_of(model, *others))


@pytest.mark.parametrize(
    "read", [lambda n: max(n.tolist()), lambda n: n.numpy().max(), lambda n: int(n[0] > 1)]
)
def test_other_reading_of_values_is_refused_by_line(read, capfd):
    model, sizes = Model(lambda x, lengths: x[:, : 1 if read(lengths) else 2]), [{0: BATCH}] * 2
    with pytest.raises(bridge.BridgeError, match=r"test_torch_models.py:\d+.* tracing cannot see"):
        bridge.to_onnx(model, (torch.randn(2, 5), torch.tensor([4, 3])), dynamic_shapes=sizes)
    assert not capfd.readouterr().err


@exporters(exported_onnx)
def test_a_pool_may_span_a_dynamic_axis(export):
    def forward(x):
        steps = x.shape[1]
        whole = functional.max_pool1d(x.mT, steps), functional.avg_pool1d(x.mT, kernel_size=[steps])
        return *whole, functional.avg_pool2d(x[:, None], (steps, 2), (steps, 1), (0, 1))

    check(export, Model(forward), (torch.randn(2, 5, 3),), [torch.randn(3, 8, 3)], [torch.randn(1, 1, 3)])


@exporters(exported_onnx)
def test_complex_spectra_may_be_worked_on(export):
    def forward(x):
        z = torch.complex(x[..., :3], x[..., 3:])
        y = z.abs() * torch.exp(0.5j * z.angle())
        y[..., 0] = 0
        y[..., 1] = z[..., 2].conj()
        results = (
            *(y, (1 + 2j) - z, z.sgn(), z**2, z.sqrt(), z.log(), z.mean(1), z.unsqueeze(1).chunk(2, -1)[1]),
            *(functional.pad(z, (1, 2), value=1.0), torch.where(z.real > 0, z, x[..., :3])),
            torch.einsum("bti,btj->bij", z, z.conj()),
        )
        return [torch.view_as_real(y) for y in results]

    on_the_cut = torch.tensor([[[-1.0, -2.0, 3.0, 0.0, 0.0, 0.0]]])
    check(export, Model(forward), (torch.randn(2, 5, 6),), [torch.randn(3, 8, 6)], [on_the_cut])


@exporters(exported_onnx)
def test_ops_that_torch_writes_wrongly_are_right(export):
    def forward(x):
        a, b = x.unbind(-1)
        heads, sees = x[:, None].tanh(), a[:, None, :, None] > 0
        return (
            *(torch.atan2(a, b), a.clone().atan2_(b), a // b, a % b, 3 % b, torch.logaddexp(a, b)),
            *(a.sign(), a.signbit(), a.logcumsumexp(1), a.argsort(dim=1, stable=True)),
            torch.hamming_window(8) * torch.hamming_window(8, periodic=False) * b[0, 0],
            *(a.scatter_reduce(1, (a > 0).long(), b, "mean", include_self=own) for own in (True, False)),
            functional.avg_pool2d(heads, 2, divisor_override=3),
            functional.batch_norm(x.mT, torch.zeros(2), torch.ones(2), training=True),
            functional.adaptive_max_pool1d(x.repeat(1, 1, 4).cumsum(2), 3),
            functional.scaled_dot_product_attention(heads, heads, heads, sees),
            functional.scaled_dot_product_attention(heads, heads, heads, sees.float().log()),
            functional.scaled_dot_product_attention(*[x.tanh()] * 3, is_causal=True),
        )

    edges = torch.tensor([[[0.0, -1.0], [1.0, 0.1], [-150.0, 7.0], [100.0, 100.0], [1.0, 200.0]]])
    check(export, Model(forward), (torch.randn(2, 4, 2),), [edges], [edges.flip(1).roll(-2, 1)])


def test_an_op_that_torch_cannot_write_is_refused_by_line():
    with pytest.raises(bridge.BridgeError, match=r"aten.cummax.*, which test_torch_models.py:\d+ needs"):
        bridge.to_onnx(Model(lambda x: x.cummax(0)[0]), torch.randn(3))
