"""`torch.compile(backend="bridge")` on unchanged models, against the same models in eager mode."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.profiler import profile


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, num_layers=2, bidirectional=True, batch_first=True, proj_size=3)
        self.gru = nn.GRU(6, 5, bias=False)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return self.gru(y)[0], h, c


class UnrolledCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.cell, self.head = nn.BatchNorm1d(5), nn.LSTMCell(4, 6), nn.Linear(30, 2)

    def forward(self, x):
        x, state, outputs = self.norm(x).relu_(), None, []
        for t in range(x.shape[1]):
            state = self.cell(x[:, t], state)
            outputs.append(state[0])
        return self.head(torch.stack(outputs, 1).view(len(x), -1)).softmax(-1), state[1].max(1).values


class Peephole(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.u, self.b, self.p = (
            nn.Parameter(torch.randn(s) * 0.3) for s in ([4, 24], [6, 24], [24], [3, 6])
        )

    def candidate(self, g, h):
        return g.tanh()

    def forward(self, x):
        h = c = x.new_zeros(x.shape[0], 6)
        outputs = []
        for row in x.unbind(1):
            o, g, f, i = (row @ self.w + torch.mm(h, self.u) + self.b).chunk(4, dim=1)
            c = (
                torch.sigmoid(f + self.p[0] * c + 1) * c
                + self.candidate(g, h) * (i + c * self.p[1]).sigmoid()
            )
            h = torch.tanh(c) * torch.sigmoid(o + self.p[2] * c)
            outputs.append(h)
        return torch.stack(outputs), c


class NotAnLstm(Peephole):
    def candidate(self, g, h):
        return g.tanh() + h.cumsum(1)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def results_and_gradients(model, run, x):
    results = run(x)
    return results, torch.autograd.grad(sum(y.square().sum() for y in results), [x, *model.parameters()])


def check(model, calls, batches=(3,), **options):
    compiled = torch.compile(model, backend="bridge", fullgraph=True, **options)
    for batch in batches:
        x = torch.randn(batch, 5, 4, requires_grad=True)
        expected = results_and_gradients(model, model, x)
        torch.testing.assert_close(results_and_gradients(model, compiled, x), expected, atol=1e-4, rtol=1e-4)
    with profile() as trace:
        compiled(x)
    assert (
        sum(
            event.name.startswith(("bridge::lstm", "bridge::gru")) and not _is_nested(event)
            for event in trace.events()
        )
        == calls
    )


def _is_nested(event):
    return event.cpu_parent is not None and event.cpu_parent.name.startswith("bridge::")


@pytest.fixture
def without_inductor(monkeypatch):
    """Inductor takes most of a minute for each of these, and is not what they test."""
    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: aot_eager(graph, inputs)
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("model", "calls"), [(Layers, 3), (UnrolledCell, 1), (Peephole, 1), (NotAnLstm, 0)])
@pytest.mark.sampled
def test_recurrences_move_onto_the_ops_forward_and_backward(without_inductor, model, calls, dynamic):
    check(model(), calls, batches=(3, 7) if dynamic else (3,), dynamic=dynamic)


def test_inductor_compiles_the_rest():
    check(UnrolledCell(), calls=1)


def test_only_choosing_the_backend_changes_dynamos_settings():
    script = """import torch._dynamo.config as config, torch, bridge
before = config.allow_rnn
torch.compile(torch.nn.LSTM(1, 1), backend="bridge")
print(before, config.allow_rnn)"""
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
        == "False True\n"
    )
