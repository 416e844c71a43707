"""The quantisation calls: their ties, their gradients and their decompositions."""

import numpy as np
import pytest
import torch

import bridge
from bridge._builder import T, call
from bridge._builder.graph.constants import literal
from bridge._runtime import int8, integer, quantization
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.lowering.test_decompositions import check
from tests.onnx_models import normal, parse, run_reference
from tests.tflite.models import LiteRT, op_counts

TIES = np.float32([-600, -5, -3, -1, 0.99999994, 1, 3, 5, 9, 600])  # over 2


@pytest.mark.parametrize(
    "steps",
    [
        "y = QuantizeLinear(x, two, zero)",
        "half = Div(x, two)  whole = Round(half)  held = Clip(whole, low, high)  y = Cast<to = 3>(held)",
    ],
)
def test_even_ties_stay_even_in_tflite(steps):
    numbers = {"two": np.float32(2), "low": np.float32(-128), "high": np.float32(127), "zero": np.int8(3)}
    model = parse(f"g (float[n] x) => (y) {{ {steps} }}", **numbers)
    content = bridge.to_tflite(bridge.to_torch(model), [TIES])
    assert op_counts(content)["QUANTIZE"] == ("Quantize" in steps)
    for xnnpack in (False, True):
        assert_same(LiteRT(content, xnnpack)(TIES), run_onnx(model, TIES))


PAIRS = {
    "one grid": "q = QuantizeLinear<axis = 1>({0}, s, z)  {1} = DequantizeLinear<axis = 1>(q, s, z)",
    "two copies": "q = QuantizeLinear<axis = 1>({0}, s, z)  {1} = DequantizeLinear<axis = 1>(q, s2, z2)",
    "moves between": """q = QuantizeLinear({0}, s, z)  t = Transpose(q)  f = Flatten(t)  u = Transpose(f)
        {1} = DequantizeLinear(u, s, z)""",
}


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-7), np.uint8(130)], ids=repr)
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("rounded", ["weight", "input"])
def test_a_pair_trains_as_torchs_own_fake_quantisation_does(rounded, pair, zero):
    scale = np.float32(0.005) if pair == "moves between" else np.float32([0.004, 0.008, 0.02])
    zeros, weight, x = np.full(scale.shape, zero), normal(3, 3), normal(5, 3)
    steps = PAIRS[pair].format("w" if rounded == "weight" else "x", "r")
    steps += "  y = MatMul(x, r)" if rounded == "weight" else "  y = MatMul(r, w)"
    model = parse(
        f"g (float[n, 3] x) => (y) {{ {steps} }}", 19, w=weight, s=scale, s2=scale, z=zeros, z2=zeros
    )
    module = bridge.to_torch(model)
    ours, theirs, w = (torch.tensor(array, requires_grad=True) for array in (x, x, weight))

    grid = torch.tensor(scale).expand(3), torch.full([3], int(zero), dtype=torch.int32)
    limits = np.iinfo(zero.dtype)
    fake = torch.fake_quantize_per_channel_affine(
        w if rounded == "weight" else theirs, *grid, 1, limits.min, limits.max
    )
    (theirs @ fake if rounded == "weight" else fake @ w).square().sum().backward()
    module(ours).square().sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)
    (trained,) = module.parameters()
    stored_transposed = not torch.equal(trained, w)
    torch.testing.assert_close(trained.grad.T if stored_transposed else trained.grad, w.grad)
    assert (
        0 < (w if rounded == "weight" else theirs).grad.count_nonzero() < (9 if rounded == "weight" else 15)
    )

    wanted = run_reference(model, x)
    exports = run_onnx(exported_onnx(module), x), LiteRT(bridge.to_tflite(module))(x)
    assert_same([*outputs_of(module, x), *exports[0], *exports[1]], wanted * 3)


def test_a_float8_weight_trains_straight_through():
    text = """g (float[n, 3] x) => (y) {
        q = QuantizeLinear<output_dtype = 17>(w, s)  r = DequantizeLinear(q, s)  y = MatMul(x, r) }"""
    model, x = parse(text, 21, w=normal(3, 2), s=np.float32(0.1)), normal(4, 3)
    (module := bridge.to_torch(model))(x).sum().backward()
    assert_same([*outputs_of(module, x), *run_onnx(exported_onnx(module), x)], run_reference(model, x) * 2)
    assert_same([module.w_.grad], [x.sum(0)[:, None].repeat(2, 1)])


def test_a_pair_compiles_whole_with_its_gradient():
    text = "g (float[n] x) => (y) { q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }"
    module = bridge.to_torch(parse(text, s=np.float32(2), z=np.int8(1)))
    x = torch.tensor([*TIES, torch.inf], requires_grad=True)
    y = torch.compile(module, backend="aot_eager", fullgraph=True)(x)
    assert y.tolist() == [-258, -4, -4, 0, 0, 0, 4, 4, 8, 252, 252]
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, *[1] * 8, 0, 0]


def every_step(x):
    scale, zero, ends = (
        literal([0.5, 0.25]),
        literal([3, 0], torch.int8),
        list(map(literal, (2.0, -1.5, 2.0, 0.5))),
    )
    return [
        *(
            call(quantization.fake_quantize, x, scale, zero, levels, ties=ties)
            for levels in ("int8", "int4", "uint16")
            for ties in ("even", "up")
        ),
        *(
            call(quantization.fake_quantize_range, x, *ends, form=form)
            for form in ("product", "shifted product", "shifted quotient")
        ),
    ]


def test_the_steps_decompose():
    x = np.float32([-np.inf, -70, -1.25, -0.375, -0.25, 0, 0.125, 0.25, 0.3, 0.75, 70, np.inf])
    check(every_step, np.stack([x, x], 1), atol=0, rtol=0)


def test_integer_products_decompose():
    def products(x):
        weight, scale = literal(np.int8([[100, -128, 3], [7, 127, -1]])), literal([0.1, 0.02])
        values, _, zero = call(integer.dynamic_quantize, x)
        sums = call(integer.integer_matmul, values, T.permute(weight, [1, 0]), zero, literal(2, torch.int8))
        window = [1], [1], [1], 1
        return (
            call(int8.linear, x, weight, scale),
            call(int8.round_whole, x, []),
            call(quantization.requantize, sums, scale * 0.1, None, "int8", units=(1.0, 1.0)),
            call(
                integer.integer_conv, values[:, None], weight[:, None], zero, literal(1, torch.int8), *window
            ),
        )

    check(products, normal(4, 3))
