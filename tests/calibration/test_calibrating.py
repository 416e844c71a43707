"""What `quantize` does with its batches and its options, and what the result lets one do."""

import copy
import io
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from bridge._builder import F, T
from bridge._builder.graph import scope
from bridge._builder.operations.tensors import cast
from bridge._passes.calibration.ranges import Histogram, spanning
from tests.calibration import models
from tests.calibration.models import (
    MODELS,
    SEQUENCE,
    batches,
    calibrated,
    dense,
    module_of,
    normal,
    worst_snr,
)
from tests.helpers import assert_same, outputs_of
from tests.programs import weight
from tests.tflite.models import LiteRT, op_counts


def error_on(grid, x, function=torch.clone):
    levels = ((x / grid.scale).round() + grid.zero).clamp(-128, 127)
    return (function((levels - grid.zero) * grid.scale) - function(x)).double().square().mean().item()


DRAWS = {
    "laplace": lambda random: random.laplace(size=200_000),
    "one-sided": lambda random: random.exponential(1e-4, 200_000) * (random.random(200_000) < 0.5),
    "skewed": lambda random: -random.lognormal(5, 0.6, 200_000) + 100,
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_range_loses_about_as_little_as_any_that_a_search_finds(name):
    x, seen = torch.tensor(DRAWS[name](np.random.default_rng(0)), dtype=torch.float32), Histogram()
    for part in x.sort().values.chunk(7):  # each batch passes the range of those before it
        seen.add(part)
    (low, high), shares = seen.extremes(), np.linspace(0.6, 1, 6)
    tried = [error_on(spanning(low * a, high * b, torch.int8), x) for a in shares for b in shares]
    assert error_on(seen.grid(torch.int8), x) < min(1.1 * min(tried), tried[-1])


def test_few_values_get_a_range_that_suits_later_ones_and_a_bound_is_kept():
    later, ours, extremes = normal(100_000), 0, 0
    for seed in range(8):
        (seen := Histogram()).add(normal(500, seed=seed))
        ours += error_on(seen.grid(torch.int8), later)
        extremes += error_on(spanning(*seen.extremes(), torch.int8), later)
    assert ours < extremes / 2
    (seen := Histogram()).add(later.clamp(0, 1))
    assert seen.grid(torch.int8) == spanning(0, 1, torch.int8)


@pytest.mark.filterwarnings("ignore:in integers")  # the report counts the glitch
def test_a_glitch_is_clipped_and_a_large_feature_is_not():
    module, data, x = module_of(lambda x: dense(x, 8), SEQUENCE), batches(SEQUENCE, 8, 32), normal(9, 5, 4)
    data[5][3, 2, 1] = 1e4
    assert worst_snr(bridge.quantize(module, calibration=data), module, x) > 33
    (seen := Histogram()).add(normal(1000, 200) * torch.tensor([100.0] + [1.0] * 199))
    assert seen.grid(torch.int8).scale > 1.5


def test_a_sigmoids_operand_gets_the_range_in_which_it_matters():
    module, data = module_of(lambda x: T.sigmoid(x), SEQUENCE), [x * 100 for x in batches(SEQUENCE)]
    small, x = bridge.quantize(module, calibration=data), normal(9, 5, 4)
    assert (small(x) - module(x)).abs().max() < 0.015  # the extremes would give steps of 3


def test_the_mean_error_of_a_layers_weights_goes_into_its_bias():
    rows = torch.cat([torch.ones(1, 1), torch.rand(1, 4999, generator=torch.manual_seed(0)) / 300], 1)
    module = module_of(lambda x: F.linear(x, weight(rows)), [None, 5000])  # all but the first round to 0
    data = [x.abs() for x in batches([None, 5000], 2)]
    assert worst_snr(bridge.quantize(module, calibration=data), module, data[0]) > 30


def test_a_channel_of_almost_no_weight_keeps_its_bias():
    rows, bias = normal(2, 4) * torch.tensor([[1.0], [1e-9]]), torch.tensor([0.0, 3.0])
    module, data = module_of(lambda x: F.linear(x, weight(rows), weight(bias)), SEQUENCE), batches(SEQUENCE)
    assert (bridge.quantize(module, calibration=data)(data[0])[..., 1] - 3).abs().max() < 0.05


@pytest.mark.parametrize("keeps_state", [True, False])
def test_state_is_carried_from_batch_to_batch(keeps_state):
    def counting(x, h0, c0):
        shape = {"w_ih": [weight(torch.zeros(24, 4))], "w_hh": [weight(torch.zeros(24, 6))]}
        _, h, c = models.recurrent.lstm(x, h0=h0, c0=c0, bias=[weight(torch.full((24,), 5.0))], **shape)
        return c, h, c

    module, frames = models.streaming(counting, None, keeps_state), [normal(2, 4)] * 20
    small = bridge.quantize(module, calibration=frames + [normal(1, 4)] * keeps_state)
    results = []
    for model in (module, small):
        state = []
        for x in frames:
            y, *state = outputs_of(model, x, *state)
        results.append(y)
    assert models.snr(*results) > 35  # the cell reaches 18, and 1 in a first call


def test_a_branch_that_no_batch_took_raises_an_error():
    module, x = module_of(*MODELS["branch"]), normal(16, 5, 4)
    with pytest.warns(UserWarning, match="no calibration batch reached 'model/other/add'"):
        small = bridge.quantize(module, calibration=[x])
    assert worst_snr(small, module, x) > 30
    with pytest.raises(RuntimeError, match="no calibration batch reached"):
        small(x / 9)


def test_batches_are_read_once_and_are_not_held():
    module, alive, most = module_of(lambda x: dense(x, 3), SEQUENCE), [], []

    def watch(holder, args):
        alive.append(weakref.ref(args[0]))

    def reusing(count):
        x = np.empty((2, 5, 4))
        for i in range(count):
            x[:] = normal(2, 5, 4, seed=i) * (1 + 4 * (i == count - 1))
            most.append(len({id(x()) for x in alive if x() is not None and x().shape == (2, 5, 4)}))
            yield x

    with nn.modules.module.register_module_forward_pre_hook(watch):
        small = bridge.quantize(module, calibration=reusing(90))
    assert 0 < most[70] == most[-1] < 70
    assert worst_snr(small, module, normal(2, 5, 4, seed=89) * 5) > 35


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (normal(2, 5, 4).log(), "batch 70 holds NaN"),
        (np.full((2, 5, 4), np.inf), "batch 70 holds NaN or infinity"),
        (normal(2, 5, 3), r"batch 70: input 'x' must be float32\[\?, 5, 4\], not float32\[2, 5, 3\]"),
        (normal(0, 5, 4), "batch 70 is empty"),
        ((normal(2, 5, 4), torch.arange(2)), "batch 70: got 2 inputs"),
        ({"y": normal(2, 5, 4)}, "batch 70: the model has no input 'y'"),
        (None, "batch 70: input 'x' is missing"),
    ],
)
def test_an_error_names_the_bad_batch(bad, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.quantize(module_of(T.tanh, SEQUENCE), calibration=[{"x": normal(2, 5, 4)}] * 70 + [bad])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": iter(())}, "empty: it has no batch 0"),
        ({"calibration": {"x": normal(2, 5, 4)}}, "an iterable of batches, not a dict"),
        ({"io": "int8"}, "need calibration="),
        ({"calibration": batches(SEQUENCE), "activations": "int4"}, "activations must be one of"),
        (
            {"calibration": batches(SEQUENCE), "keep_float": "dens"},
            "'dens', and the layers are 'model/dense/add'",
        ),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(bridge.BridgeError, match=message):
        bridge.quantize(module_of(lambda x: dense(x, 3), SEQUENCE), **options)


def test_a_calibrated_module_is_not_quantised_again():
    small, data = calibrated("lstm")[1], batches(SEQUENCE)
    with pytest.raises(bridge.BridgeError, match="computes in integers already"):
        bridge.quantize(small, calibration=data)


def test_int8_weights_are_calibrated_like_floats():
    module = module_of(*MODELS["gru"])
    small = bridge.quantize(bridge.quantize(module, compute="int8"), calibration=(data := batches(SEQUENCE)))
    assert worst_snr(small, module, data[0]) > 35


def with_sine(x):
    with scope.labelled("model/wave/Sin"):
        y = T.sin(dense(x, 4, "first"))
    return dense(T.erf(y), 3)


@pytest.mark.filterwarnings("ignore:.*computed in float")
def test_what_has_no_integer_form_is_refused_unless_it_is_kept():
    module, data = module_of(with_sine, SEQUENCE), batches(SEQUENCE)
    with pytest.raises(
        bridge.BridgeError, match=r"no int8 form: sin at 'model/wave/Sin', erf at .*keep_float="
    ):
        bridge.quantize(module, calibration=data)
    small = bridge.quantize(module, calibration=data, keep_float=["wave", "Erf"])
    assert worst_snr(small, module, data[0]) > 30
    counts = op_counts(bridge.to_tflite(small))
    assert (counts["SIN"], counts["QUANTIZE"], counts["DEQUANTIZE"]) == (1, 2, 2)


def test_the_report_finds_the_layer_to_keep_in_float():
    rows = normal(4, 4) / 2
    rows[:, 0] = 300  # beside which the others round to nearly nothing

    def network(x):
        with scope.labelled("touchy"):
            y = F.linear(F.pad(T.tanh(dense(x, 3, "first")), [1, 0]), weight(rows))
        return T.tanh(y)

    module, data = module_of(network, SEQUENCE), batches(SEQUENCE)
    with pytest.warns(UserWarning, match="comes from 'touchy'"):
        small = bridge.quantize(module, calibration=data)
    report = small.calibration_report
    assert [layer.snr for layer in report.layers] == sorted(layer.snr for layer in report.layers)
    assert [layer.name for layer in report.layers if layer.alone < 30] == ["touchy"]
    assert report.outputs["y0"] == pytest.approx(worst_snr(small, module, torch.cat(data)), abs=0.01)
    assert str(report).index("touchy") < str(report).index("first")
    assert worst_snr(bridge.quantize(module, calibration=data, keep_float=["touchy"]), module, data[0]) > 35


@pytest.mark.parametrize("name", ["convolutional", "lstm", "gru"])
def test_it_trains_with_its_rounding_and_exports_again(name):
    module, small, x = calibrated(name)
    before, target = (
        copy.deepcopy(module.state_dict()),
        module(x).detach().flip(-1) / 2 + module(x).detach() / 2,
    )
    optimiser, losses = torch.optim.Adam(small.train().parameters(), 0.02), []
    for _ in range(6):
        optimiser.zero_grad()
        losses.append(nn.functional.mse_loss(small(x), target))
        losses[-1].backward()
        optimiser.step()
    assert all(p.grad.any() for p in small.parameters() if p.requires_grad)
    assert losses[-1] < 0.6 * losses[0]
    assert_same(
        LiteRT(bridge.to_tflite(small.eval()), reference=True)(x.numpy()),
        outputs_of(small, x),
        atol=0,
        rtol=0,
    )
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["started lstm", "gru", "attention"])
def test_a_pickle_and_a_state_dict_hold_the_calibration(name):
    module, small, x = calibrated(name)
    torch.save((small, small.state_dict()), file := io.BytesIO())
    loaded, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    other = bridge.quantize(module, calibration=[x.abs() * 9])
    assert not np.array_equal(outputs_of(other, x)[0], outputs_of(small, x)[0])
    other.load_state_dict(state)
    for restored in (loaded, other, copy.deepcopy(other)):
        assert_same(outputs_of(restored, x), outputs_of(small, x), atol=0, rtol=0)
        assert restored.calibration_report == small.calibration_report
    assert_same(
        LiteRT(bridge.to_tflite(other), reference=True)(x.numpy()), outputs_of(small, x), atol=0, rtol=0
    )


def test_a_state_dict_of_other_options_is_refused():
    with pytest.raises(bridge.BridgeError, match="calibrated with other options"):
        calibrated("joined", io="int8")[1].load_state_dict(calibrated("joined")[1].state_dict())


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 6), nn.Sequential(nn.Linear(6, 3), nn.Dropout())

    def forward(self, x, state):
        y, state = self.rnn(x, state)
        return self.head(y), state


def test_a_module_of_ones_own_keeps_its_batch_size_open_and_its_names():
    torch.manual_seed(0)
    module, data = (
        Tagger(),
        [(x, (x[:1, :, :1].repeat(1, 1, 6) / 2,) * 2) for x in batches([None, 3, 4], rows=5)],
    )
    small = bridge.quantize(module, calibration=data, keep_float=["head"])
    assert {layer.name.split("/")[0] for layer in small.calibration_report.layers} >= {"rnn", "head.0"}
    x, state = data[0][0][:, :2], data[0][1][0][:, :2]
    assert module.training
    with pytest.raises(bridge.BridgeError, match="batch 0 must hold the module's inputs alone"):
        bridge.quantize(nn.Linear(4, 3), calibration=[(x, torch.arange(5))])
    assert (
        models.snr(
            outputs_of(small, x, state, state)[0], module.eval()(x, (state, state))[0].detach().numpy()
        )
        > 35
    )


def test_padding_is_found_before_the_input_is_rounded():
    def network(x):
        return T.where(T.ne(x, 0.0), x + 3.0, 0.0)

    module, x = module_of(network, SEQUENCE), normal(16, 5, 4)
    x[0, 0, :2] = torch.tensor([0.0, 1e-4])
    small = bridge.quantize(module, calibration=[x])
    assert small(x)[0, 0, :2].tolist() == [0, pytest.approx(3, abs=0.05)]
    assert np.array_equal(LiteRT(bridge.to_tflite(small), reference=True)(x.numpy())[0], small(x).detach())


def test_the_layer_that_normalises_unlike_features_is_named_and_keeping_it_is_enough():
    sizes = torch.tensor([1.0, 1e4, 0.1, 30])

    def network(x):
        x = x * cast(T.amax(T.ne(x, -1.0), [2], True), x.dtype)  # as Keras's Masking does
        with scope.labelled("norm"):
            x = x / weight(sizes)
        return dense(x, 3) + 2.0

    module, data = module_of(network, SEQUENCE), [x * sizes for x in batches(SEQUENCE)]
    with pytest.warns(UserWarning, match=r"comes from 'norm' \(\d dB\)\. Try activations='int16', or keep"):
        bridge.quantize(module, calibration=data)
    assert worst_snr(bridge.quantize(module, calibration=data, keep_float=["norm"]), module, data[0]) > 35


def test_the_report_names_a_float_layer_that_cannot_bear_a_rounded_input():
    def network(x):
        with scope.labelled("power"):
            x = x * x + 1e-9
        with scope.labelled("decibels"):
            return T.log(x)

    with pytest.warns(UserWarning, match="only -inf dB. Most noise comes from 'decibels'"):
        bridge.quantize(module_of(network, SEQUENCE), calibration=batches(SEQUENCE), keep_float=["log"])


def test_the_unused_side_of_a_prelu_is_no_noise():
    def network(x):
        with scope.labelled("prelu"):
            return T.where(x < 0.0, x * weight(torch.full((4,), -0.5)), x)

    small = bridge.quantize(module_of(network, SEQUENCE), calibration=batches(SEQUENCE))
    assert {layer.name: layer.snr for layer in small.calibration_report.layers}["prelu"] > 35
