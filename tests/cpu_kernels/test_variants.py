"""Every variant against float64."""

import random
from unittest import mock

import pytest
import torch

from bridge._calls import GruCall, LstmCall
from bridge._runtime import int8
from bridge._runtime.integer import dynamic_quantize
from tests.cpu_kernels.cases import (
    TOLERANCE,
    check_random,
    distance,
    in_float64,
    map_tensors,
    plain_lstm,
    random_call,
    run,
)

OPS = pytest.mark.parametrize("op", ["lstm", "gru"])
ARITHMETICS = pytest.mark.parametrize(
    "arithmetic",
    [{"weights": "float"}, {"weights": "int8", "compute": "float"}, {"weights": "int8", "compute": "int8"}],
    ids=["float", "widened", "integer"],
)


@OPS
@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_variants(op, first_seed):
    for seed in range(first_seed, first_seed + 100):
        check_random(op, seed)


@OPS
@ARITHMETICS
@pytest.mark.parametrize(
    "sizes",
    [
        {"steps": 330, "batch": 2, "inputs": 2, "hidden": 3},  # several chunks of steps
        {"steps": 9, "batch": 101, "inputs": 9, "hidden": 20},  # several groups of rows
        {"steps": 2, "batch": 7, "inputs": 515, "hidden": 259},  # weights read as stored
        {"steps": 5, "batch": 33, "inputs": 300, "hidden": 130},  # deep panels
    ],
    ids=["long", "many_rows", "wide", "wide_and_many_rows"],
)
def test_large_sizes(op, arithmetic, sizes):
    for seed in range(2):
        check_random(op, seed, **arithmetic, **sizes)


@OPS
def test_any_strides_and_alignment(op):
    choose = random.Random(0)

    def rearrange(tensor):
        kind = choose.choice(("offset", "sliced", "transposed", "expanded"))
        if kind == "offset":
            return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)
        if kind == "sliced":
            return torch.stack([tensor, tensor], -1)[..., 1]
        if kind == "transposed":
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)
        return tensor[:1].clone().expand(tensor.shape)

    for seed in range(60):
        check_random(op, seed, lambda call: map_tensors(rearrange, call))


@OPS
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_values_spread_as_in_the_reference(op, value):
    choose = random.Random(0)

    def spoil(call):
        names = ("x", "h0", "c0", "w_ih", "w_hh", "bias", "bias_ih", "peephole")
        fields = [getattr(call, name, None) for name in names]
        tensors = [field[0] if isinstance(field, list) else field for field in fields if field is not None]
        values = choose.choice([tensor for tensor in tensors if tensor.is_floating_point()]).view(-1)
        values[choose.randrange(len(values))] = value
        return call

    for seed in range(60):
        check_random(op, seed, spoil)


@OPS
def test_skipped_steps_may_hold_nan(op):
    lengths, mask = torch.tensor([6, 0, 3, 5]), torch.arange(24).view(6, 4) % 5 != 1

    def spoil(call):
        call.x[~mask | (torch.arange(6)[:, None] >= lengths)] = torch.nan
        assert all(result.isfinite().all() for result in run(call))
        return call

    for seed in range(20):
        check_random(op, seed, spoil, steps=6, batch=4, lengths=lengths, mask=mask)


@OPS
def test_extreme_lengths(op):
    check_random(op, 0, steps=4, batch=4, lengths=torch.tensor([-(2**63), 2**63 - 1, 2**32, 2**32 + 1]))


@pytest.mark.parametrize("steps", [1, 40])
@pytest.mark.parametrize("zero_point", [-128, 0, 127])
def test_integer_sums_are_exact_at_the_extremes(steps, zero_point):
    weight = torch.tensor([-128, 127, -128, 127], dtype=torch.int8)[:, None].repeat(1, 1000)
    x = torch.tensor([127.0, -127.0])[:, None].repeat(steps, 1, 1000)
    call = LstmCall(
        x, [weight], [torch.zeros(4, 1)], w_ih_scale=[torch.tensor([2.0**-25])],
        w_ih_zero=[torch.tensor([zero_point], dtype=torch.int8)], compute="int8",
    )  # fmt: skip
    as_floats = LstmCall(
        x.double(), [(weight.double() - zero_point) * 2.0**-25], [torch.zeros(4, 1).double()]
    )
    assert distance(run(call), run(as_floats, "reference")) < 1e-6


def test_int8_ties_round_away_from_zero():
    # With these activations the first output of a row is its candidate: the rounded second input.
    seconds = torch.tensor([0.5, -0.5, 1.5, 2.5, -2.5, 126.5, 0.49])
    x = torch.stack([torch.full_like(seconds, 127), seconds], -1)[None]
    call = LstmCall(
        x, [torch.tensor([[0, 1]] * 4, dtype=torch.int8)], [torch.zeros(4, 1)], w_ih_scale=[torch.ones(1)],
        activations="affine(0,1) affine(1,0) affine(1,0)", compute="int8",
    )  # fmt: skip
    assert run(call)[0].flatten().tolist() == [1, -1, 2, 3, -3, 127, 0]


@pytest.mark.parametrize("compute", ["int8", "int8_asymmetric"])
def test_rounding_survives_a_vanishing_row(compute):
    call = plain_lstm(3, 2, 5, 4)
    call.x.mul_(1e-40)  # 127 over this overflows
    call = call._replace(
        w_ih=[torch.ones(16, 5, dtype=torch.int8)], w_ih_scale=[torch.ones(1)], compute=compute
    )
    assert distance(run(call), run(call._replace(x=call.x * 0), "reference")) < TOLERANCE


def _torch_weights(module, name):
    return [getattr(module, f"{name}_l0{suffix}").detach().float() for suffix in ("", "_reverse")]


@pytest.mark.parametrize("projection", [0, 11])
def test_lstm_agrees_with_torch(projection):
    torch.manual_seed(0)
    module = torch.nn.LSTM(19, 37, bidirectional=True, proj_size=projection).double()
    x, h0, c0 = torch.randn(25, 3, 19), torch.randn(2, 3, projection or 37), torch.randn(2, 3, 37)
    bias = list(map(torch.add, _torch_weights(module, "bias_ih"), _torch_weights(module, "bias_hh")))
    call = LstmCall(x, _torch_weights(module, "weight_ih"), _torch_weights(module, "weight_hh"), bias, h0, c0)
    if projection:
        call = call._replace(w_proj=_torch_weights(module, "weight_hr"))
    with torch.no_grad():
        y, (h, c) = module(x.double(), (h0.double(), c0.double()))
    assert distance(run(call), (y, h, c)) < 1e-6


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_gru_agrees_with_torch_on_packed_rows(backend):
    torch.manual_seed(0)
    module = torch.nn.GRU(19, 37, bidirectional=True).double()
    x, h0, lengths = torch.randn(25, 3, 19), torch.randn(2, 3, 37), torch.tensor([25, 9, 1])
    weights = (_torch_weights(module, name) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
    with torch.no_grad():
        packed, h = module(torch.nn.utils.rnn.pack_padded_sequence(x.double(), lengths), h0.double())
    expected = torch.nn.utils.rnn.pad_packed_sequence(packed)[0], h
    assert distance(run(GruCall(x, *weights, h0, lengths), backend), expected) < 1e-6


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_gru_reset_before_follows_the_onnx_equations(backend):
    torch.manual_seed(0)
    x, w, r, b_w, b_r = (
        torch.randn(9, 2, 5),
        torch.randn(3, 7, 5),
        torch.randn(3, 7, 7) / 3,
        *torch.randn(2, 3, 7),
    )
    call = GruCall(
        x, [w.flatten(0, 1)], [r.flatten(0, 1)], [b_w.flatten()], [b_r.flatten()], reset_after=False
    )
    w, r, bias, h, outputs = w.double(), r.double(), b_w.double() + b_r, torch.zeros(2, 7).double(), []
    for row in x.double():
        reset, update = (torch.sigmoid(row @ w[n].T + h @ r[n].T + bias[n]) for n in (0, 1))
        h = (1 - update) * torch.tanh(row @ w[2].T + (reset * h) @ r[2].T + bias[2]) + update * h
        outputs.append(h)
    assert distance(run(call, backend), (torch.stack(outputs), h[None])) < 2e-6


@pytest.mark.parametrize("batch", [1, 5, 53, 150])
def test_rounding_whole_tensors(batch):
    """One value that rounds the other way moves every row, so cases near a tie are left out."""
    near_tie, checked = [], 0

    def watched(x, dims):
        scale = dynamic_quantize(x)[1]
        near_tie.append((((torch.cat([x.flatten(), x.min()[None]]) / scale) % 1 - 0.5).abs() < 1e-4).any())
        return int8.round_whole(x, dims)

    for seed in range(60):
        call = random_call("lstm", seed, batch=batch, steps=3, inputs=3, hidden=5, compute="uint8")
        near_tie.clear()
        with mock.patch.dict(int8.ROUNDINGS, uint8=watched):
            expected = in_float64(call)
        if near_tie and not any(near_tie) and not call.w_proj and not call.norm_gain:
            assert distance(run(call, "cpu"), expected) < TOLERANCE, seed
            checked += 1
    assert checked >= 5
