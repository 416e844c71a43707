"""`quantize` leaves designed transforms in float, and rounds all that is learned."""

import numpy as np
import pytest
import torch
from torch import nn

import bridge
from bridge._passes.fixed_transforms import is_fixed_transform
from tests.helpers import assert_same, outputs_of
from tests.onnx_models import normal, parse


def fourier(size, window):
    angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
    return np.concatenate([np.cos(angles), -np.sin(angles)]) * window


def mel(bands, bins):
    edges = np.geomspace(4, bins + 3, bands + 2) - 4
    return np.stack([np.interp(np.arange(bins), edges[i : i + 3], [0, 1, 0]) for i in range(bands)])


TAPS = np.arange(63) - 31
DESIGNED = {
    **{f"STFT of {size}": fourier(size, np.hanning(size + 1)[:-1])[:, None] for size in (16, 32, 400)},
    "STFT without a window": fourier(64, 1)[:, None, None],
    "STFT with a short window": fourier(512, np.pad(np.hamming(400), 56))[:, None, :, None],
    "inverse STFT as a matrix": np.linalg.pinv(fourier(64, 1)) * np.hanning(64)[:, None],
    "DCT": np.cos(np.pi / 40 * np.outer(np.arange(13), np.arange(40) + 0.5)),
    "low pass": (np.sinc(TAPS / 2) * np.kaiser(63, 8))[None, None],
    "sinc bank": np.stack([np.sinc(TAPS / 9) * np.cos(TAPS * f) * np.hamming(63) for f in range(3)])[:, None],
    "mel": mel(40, 257),
    "narrow mel": mel(64, 129).T,
}


@pytest.mark.parametrize("name", DESIGNED)
def test_designed(name):
    assert is_fixed_transform(torch.tensor(DESIGNED[name], dtype=torch.float32))


@pytest.mark.parametrize(
    "shape", [(1, 12), (12, 1), (16, 1, 16), (3, 1, 31), (40, 300), (24, 24, 3, 3), (5, 5)]
)
def test_learned(shape):
    for seed in range(8):
        weight = torch.from_numpy(normal(*shape, seed=seed))
        forms = (
            weight,
            weight.abs(),
            weight**3,
            weight * (weight.abs() > 1),
            torch.ones(shape),
            torch.zeros(shape),
        )
        assert not any(map(is_fixed_transform, forms))


@pytest.mark.parametrize("compute", ["float", "int8"])
def test_a_quiet_tone_beside_a_loud_one_survives(compute):
    basis, steps = np.float32(DESIGNED["STFT of 400"]), np.arange(800, dtype=np.float32)
    x = (np.sin(steps * 0.3) + 1e-4 * np.sin(steps * 2))[None, None]
    text = "g (float[1, 1, n] x) => (bins, y) { bins = Conv<strides = [160]>(x, w) y = Conv(bins, mix) }"
    converted = bridge.to_torch(parse(text, w=basis, mix=normal(2, 402, 1)))
    plain = nn.Sequential(nn.Conv1d(1, 402, 400, 160, bias=False), nn.Conv1d(402, 2, 1))
    plain[0].weight.data = torch.from_numpy(basis)
    wanted = [plain[0](torch.from_numpy(x)).detach()]
    converted, plain = (bridge.quantize(module, compute=compute) for module in (converted, plain))
    assert_same(outputs_of(converted, x)[:1], wanted, atol=0, rtol=0)
    assert_same(outputs_of(plain[0], torch.from_numpy(x)), wanted, atol=0, rtol=0)
    assert converted.mix.dtype == plain[1].weight_int8.dtype == torch.int8
