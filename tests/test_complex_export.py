import math

import pytest
import torch

import bridge
from bridge._builder.programs.emit import to_module
from tests.helpers import assert_same, exported_onnx, run_onnx
from tests.programs import program_of


def masked(x, n):
    spectrum = torch.fft.rfft(x, n, -1)
    phase = torch.exp(torch.complex(x[:, :1] * 0, torch.atan2(torch.imag(spectrum), torch.abs(spectrum))))
    return torch.fft.irfft(spectrum * phase / torch.complex(x[:, 1:2], x[:, 2:3]), n, -1)


def round_trip(x, n):
    spectrum = torch.fft.fft(torch.complex(x, x * x), n, 0)
    return torch.imag(torch.fft.ifft(torch.cat([spectrum, -spectrum], 1)[:, 1:], n - 1, 1))


@pytest.mark.parametrize("opset", [18, 20])
@pytest.mark.parametrize("n", [8, 9, 16])
@pytest.mark.parametrize("function", [masked, round_trip])
def test_ffts_and_complex_arithmetic_export_as_real_ops(function, n, opset):
    module = to_module(program_of(lambda x: function(x, n), x=[None, None]))
    x = torch.randn(3, 10)
    expected = [function(x.double(), n).float()]
    assert_same([module(x)], expected, atol=1e-4)
    assert_same(run_onnx(exported_onnx(module, opset=opset), x), expected, atol=1e-4)


def test_atan2_on_the_axes_and_at_infinity():
    edges = torch.tensor([0.0, -0.0, 1.5, -2.0, math.inf, -math.inf, math.nan])
    y, x = torch.cartesian_prod(edges, edges).T.contiguous()
    module = to_module(program_of(torch.atan2, y=[None], x=[None]))
    assert_same(run_onnx(exported_onnx(module), y, x), [torch.atan2(y, x)])


def test_a_complex_output_is_refused():
    with pytest.raises(bridge.BridgeError, match="complex inputs, outputs and state"):
        bridge.to_onnx(to_module(program_of(lambda x: torch.fft.rfft(x, 4, 0), x=[4])))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ffts_run_in_a_half_precision_module(dtype):
    def magnitudes(x):
        return torch.abs(torch.fft.rfft(x, 9, -1) * torch.complex(x[:, :1], x[:, 1:2]))

    module, x = to_module(program_of(magnitudes, x=[None, None])), torch.randn(3, 10).to(dtype)
    expected = magnitudes(x.double())
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(module(x), expected.float())
    torch.testing.assert_close(module.to(dtype)(x), expected.to(dtype))
