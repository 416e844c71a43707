"""`bridge.nn.LSTM` and `accelerate` against `torch.nn.LSTM`."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import bridge

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
OPTIONS = st.fixed_dictionaries(
    {"num_layers": st.integers(1, 3), "proj_size": st.sampled_from([0, 3])}
    | dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())
)


@settings(max_examples=40)
@given(options=OPTIONS, form=st.sampled_from(["batched", "unbatched", "packed"]), with_state=st.booleans())
def test_same_initialisation_results_and_gradients(options, form, with_state):
    layers = []
    for kind in (nn.LSTM, bridge.nn.LSTM):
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
    state = (
        tuple(torch.randn(count, *batch, size) for size in (options["proj_size"] or 6, 6))
        if with_state
        else None
    )
    results = []
    for layer in layers:
        y, (h, c) = layer(x, state)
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


def test_a_state_of_the_wrong_size_is_refused():
    layer, x = bridge.nn.LSTM(4, 6), torch.randn(5, 3, 4)
    for shape, message in (((2, 3, 6), "1 layers"), ((1, 2, 6), "h0 must be")):
        with pytest.raises(bridge.BridgeError, match=message):
            layer(x, (torch.zeros(shape), torch.zeros(shape)))
