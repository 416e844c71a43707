"""`bridge.nn`'s layers and `accelerate` against `torch.nn`'s."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
OPTIONS = st.fixed_dictionaries(
    {"num_layers": st.integers(1, 3), "proj_size": st.sampled_from([0, 3])}
    | dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@settings(max_examples=30)
@given(options=OPTIONS, form=st.sampled_from(["batched", "unbatched", "packed"]), with_state=st.booleans())
def test_same_initialisation_results_and_gradients(name, options, form, with_state):
    layers, sizes = [], [options["proj_size"] or 6, 6] if name == "LSTM" else [6]
    options = {key: value for key, value in options.items() if name == "LSTM" or key != "proj_size"}
    for kind in (getattr(nn, name), getattr(bridge.nn, name)):
        torch.manual_seed(1)
        layers.append(kind(4, 6, **options))
    assert list(layers[1].state_dict()) == list(layers[0].state_dict())
    torch.testing.assert_close(layers[1].state_dict(), layers[0].state_dict(), atol=0, rtol=0)

    x, batch = torch.randn(5, 3, 4), [] if form == "unbatched" else [3]
    if form == "packed":
        x = pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
    else:
        x = x[:, 0] if form == "unbatched" else x.transpose(0, 1) if options["batch_first"] else x
    count = options["num_layers"] * (1 + options["bidirectional"])
    state = tuple(torch.randn(count, *batch, size) for size in sizes)
    state = None if not with_state else state if name == "LSTM" else state[0]
    results = []
    for layer in layers:
        y, last = layer(x, state)
        h, c = last if name == "LSTM" else (last, last)
        loss = (y[0] if form == "packed" else y).square().sum() + h.sum() + c.square().sum()
        results.append((y, h, c, torch.autograd.grad(loss, list(layer.parameters()))))
    torch.testing.assert_close(results[1], results[0], atol=1e-4, rtol=1e-4)


def test_dropout_acts_between_layers_and_only_in_training():
    x = torch.randn(5, 3, 4)
    ours = bridge.accelerate(copy.deepcopy(theirs := nn.LSTM(4, 6, num_layers=2, dropout=1.0)))
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


def test_accelerate_keeps_parameters_hooks_and_subclasses():
    class Custom(nn.LSTM):
        pass

    model = nn.ModuleDict({"inner": nn.Sequential(nn.LSTM(4, 6)), "custom": Custom(4, 6)})
    parameters, calls = list(model.parameters()), []
    model.inner[0].register_forward_hook(lambda *_: calls.append(1))
    assert bridge.accelerate(model) is model
    assert (type(model.inner[0]), type(model.custom)) == (bridge.nn.LSTM, Custom)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    model.inner(torch.randn(5, 3, 4))
    assert calls == [1]


def test_accelerate_takes_a_gru_which_then_takes_a_mask():
    theirs, x = nn.GRU(4, 6, num_layers=2), torch.randn(5, 1, 4)
    ours, mask = bridge.accelerate(copy.deepcopy(theirs)), torch.tensor([True, False, True, True, False])
    assert type(ours) is bridge.nn.GRU
    y, h = ours(x, mask=mask[:, None])
    torch.testing.assert_close((y[mask], h), theirs(x[mask]))
    with pytest.raises(ValueError, match="proj_size"):
        bridge.nn.GRU(4, 6, proj_size=3)


def test_a_state_of_the_wrong_size_is_refused():
    layer, x = bridge.nn.LSTM(4, 6), torch.randn(5, 3, 4)
    for shape, message in (((2, 3, 6), "1 layers"), ((1, 2, 6), "h0 must be")):
        with pytest.raises(bridge.BridgeError, match=message):
            layer(x, (torch.zeros(shape), torch.zeros(shape)))


def by_hand(layer, x, mask):
    """Every keyword at once, from its definition, in float64."""
    p = {name.removesuffix("_l0"): tensor.double() for name, tensor in layer.named_parameters()}
    h, c, outputs = x.new_zeros(len(x), 3).double(), x.new_zeros(len(x), 6).double(), []
    gains, biases, peepholes = (
        p["norm_gain"].chunk(3),
        (p["bias_ih"] + p["bias_hh"]).chunk(3),
        p["peephole"].chunk(2),
    )

    def gate(k, z):
        return (nn.functional.layer_norm(z, [6], eps=1e-8) * gains[k] + biases[k]).clamp(-1.5, 1.5)

    for row, runs in zip(x.double().unbind(1), mask[..., None].unbind(1), strict=True):
        i, g, o = (row @ p["weight_ih"].T + h @ p["weight_hh"].T).chunk(3, 1)
        i = gate(0, i + peepholes[0] * c).sigmoid()
        new_c = ((1 - i) * c + i * nn.functional.leaky_relu(gate(1, g), 0.1)).clamp(-0.4, 0.4)
        new_h = (gate(2, o + peepholes[1] * new_c).sigmoid() * new_c.tanh() @ p["weight_hr"].T).clamp(
            -0.05, 0.05
        )
        h, c = torch.where(runs, new_h, h), torch.where(runs, new_c, c)
        outputs.append(h * runs)
    return torch.stack(outputs, 1).float(), (h[None].float(), c[None].float())


def test_the_keywords_that_torch_lacks():
    flags = dict.fromkeys(["batch_first", "peephole", "coupled_gates", "layer_norm"], True)
    clips = {"gate_clip": 1.5, "cell_clip": 0.4, "proj_clip": 0.05}
    layer = bridge.nn.LSTM(
        4, 6, proj_size=3, activations=["sigmoid", "leaky_relu(0.1)", "tanh"], **flags, **clips
    )
    x, mask = torch.randn(2, 7, 4), torch.rand(2, 7) > 0.3
    torch.testing.assert_close(layer(x, mask=mask), by_hand(layer, x, mask))
    assert layer.all_weights == [list(layer.parameters())]


class Classifier(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.lstm, self.head = kind(4, 6, num_layers=2, bidirectional=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "config"),
    [(nn.LSTM, "default"), (nn.LSTM, "per_channel"), (nn.LSTM, "float16"), (nn.GRU, "per_channel")],
)
def test_a_model_from_quantize_dynamic_keeps_its_weights_and_exports(kind, config):
    plain, x = Classifier(kind).eval(), torch.randn(5, 2, 4)
    configs = dict.fromkeys([kind, nn.Linear], getattr(torch.ao.quantization, f"{config}_dynamic_qconfig"))
    packed = torch.ao.quantization.quantize_dynamic(plain, configs)
    weights = {f"lstm.{name}": w for name, w in packed.lstm.get_weight().items()} | {
        "head.weight": packed.head.weight()
    }
    plain.load_state_dict({name: w.dequantize() for name, w in weights.items()}, strict=False)
    ours = bridge.accelerate(packed)
    assert (ours.lstm.weight_hh_l1_reverse.dtype == torch.int8) == ("float16" not in config)
    assert_same(outputs_of(ours, x), outputs_of(plain, x))
    assert_same(run_onnx(exported_onnx(ours, x), x), outputs_of(plain, x))
