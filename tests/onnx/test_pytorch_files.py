"""What PyTorch's exporter writes for ordinary code, held against onnxruntime."""

import io

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import check_model, normal, parse

pytestmark = pytest.mark.filterwarnings("ignore")
SEQUENCES = [[normal(*shape)] for shape in ((2, 7, 4), (3, 12, 4), (1, 1, 4))]


def file_of(module, inputs, axes=(0, 1), opset=17):
    names, file = [f"x{i}" for i in range(len(inputs))], io.BytesIO()
    dynamic = {
        name: {axis: f"{name}_{axis}" for axis in axes if axis < x.ndim}
        for name, x in zip(names, inputs, strict=True)
    }
    options = {"input_names": names, "dynamic_axes": dynamic, "opset_version": opset}
    torch.onnx.export(module, tuple(map(torch.from_numpy, inputs)), file, dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Unbinds(nn.Module):
    def forward(self, x):
        rows, results = x.unbind(1), []
        for i in range(len(rows)):
            results.append(rows[i] * i)
        return torch.stack(results)


class Chunks(nn.Module):
    def forward(self, x):
        results = [x[:, :1]]
        for i in range(1, x.size(1), 4):
            results.append(x[:, i : i + 4].softmax(1))
        return torch.cat(results, 1)


class Splits(nn.Module):
    def forward(self, x):
        means, parts = [], []
        for part in x.split(5, 1):
            means.append(part.mean(1))
            parts.append(part.flip(1))
        return torch.stack(means, 1), torch.cat(parts, -2)


@pytest.mark.parametrize("kind", [Unbinds, Chunks, Splits])
def test_scripted_loops_over_parts_of_a_dynamic_axis(kind):
    check_model(file_of(torch.jit.script(kind()), SEQUENCES[0]), *SEQUENCES)


def test_repeating_each_step_by_its_own_count():
    calls = [[x, np.arange(2, 2 + x.shape[1]) % 4] for (x,) in SEQUENCES]
    check_model(file_of(Calls(lambda x, counts: x.repeat_interleave(counts, 1)), calls[0]), *calls)


def test_a_slice_whose_bounds_have_a_length_known_only_at_run_time():
    model = parse("g (float[5, 4] x, int64[k] a, int64[k] b) => (float[n, m] y) { y = Slice(x, a, b) }")
    check_model(
        model, *([normal(5, 4), np.array(a), np.array(b)] for a, b in (([1], [-1]), ([0, 2], [3, 9])))
    )


@pytest.mark.parametrize("opset", [9, 11, 17])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_resizes_scales_are_not_trained(opset, recompute):
    resizes = Calls(
        lambda x: F.interpolate(x, scale_factor=1.5, mode="linear", recompute_scale_factor=recompute)
    )
    module = bridge.to_torch(file_of(resizes, [normal(2, 3, 4)], (0, 2), opset))
    assert not module.state_dict()


def test_sizes_that_are_computed_in_floats_are_not_trained():
    text = """g (float[1, 1, n] x) => (float[1, 1, m] y) {
        shape = Shape(x)
        floats = Cast<to = 1>(shape)
        scaled = Mul(floats, factors)
        sizes = Cast<to = 7>(scaled)
        y = Resize<mode = "linear">(x, "", "", sizes) }"""
    model = parse(text, factors=np.float32([1, 1, 1.5]))
    assert not check_model(model, [normal(1, 1, 5)], [normal(1, 1, 8)]).state_dict()


def test_the_phase_of_silence_is_zero():
    text = """g (float[1, n, 1] x) => (float[1, k] y) {
        bins = DFT<onesided = 1>(x)
        real = Gather<axis = -1>(bins, zero)
        imag = Gather<axis = -1>(bins, one)
        ratio = Div(imag, real)
        y = Atan(ratio) }"""
    module = bridge.to_torch(parse(text, zero=0, one=1))
    bins = np.fft.rfft(normal(1, 7, 1)[..., 0].astype(np.float64))
    assert_same(outputs_of(module, normal(1, 7, 1)), [np.float32(np.arctan(bins.imag / bins.real))])
    assert_same(outputs_of(module, np.zeros([1, 8, 1], np.float32)), [np.zeros([1, 5], np.float32)])


def test_sign_keeps_nan():
    check_model(parse("g (float[4] x) => (y) { y = Sign(x) }"), [np.float32([-2, 0, np.nan, 3])])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: (x * torch.finfo(torch.float32).min).softmax(-1), np.float32([[[0, 1, 0]]])),
        (lambda x: x / 1e5, np.float32([[[6e4, -3e4]]])),
        (lambda x: F.interpolate(x, size=3001), normal(1, 1, 1999)),
        (lambda x: F.interpolate(x, scale_factor=0.7, mode="linear"), normal(1, 1, 2990)),
        (lambda x: x.transpose(0, 1) @ torch.from_numpy(normal(4, 3)), normal(2, 5, 4)),
    ],
    ids=["mask", "large divisor", "resize to a size", "resize by a scale", "transposed batch"],
)
def test_half_precision_changes_only_the_rounding(function, x):
    model = file_of(Calls(function), [x], axes=(2,) if x.shape[2] > 4 else (0, 1))
    module, expected = bridge.to_torch(model).half(), [np.float16(y) for y in run_onnx(model, x)]
    assert_same(outputs_of(module, np.float16(x)), expected, atol=1e-2)
    assert_same(run_onnx(exported_onnx(module), np.float16(x)), expected, atol=1e-2)
