"""FakeQuant and QuantizeAndDequantize: TensorFlow's values, at ties too, and its gradients."""

import itertools

import numpy as np
import pytest
import torch

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.quantization.test_calibrated import float_layers
from tests.saving import kinds
from tests.tf.models import normal, tf, traced
from tests.tflite.models import LiteRT

X = np.concatenate([np.arange(-7, 7, 0.25, dtype=np.float32).repeat(3).reshape(-1, 3), normal(20, 3) * 3])
RANGES = [(-6, 6), (-2, 2), (-1.1, 0.9), (0, 6), (0.3, 1.7), (-3, -1), (0, 0)]
LOWS, HIGHS = np.float32([-6, 0, -0.4]), np.float32([6, 0, 3])
ops = tf.raw_ops


def check(functions, *inputs):
    """Each function takes all the inputs. They are converted as one graph, which is quicker."""
    source = traced(lambda *xs: [function(*xs) for function in functions], *inputs)
    module, given = bridge.to_torch(source), list(map(tf.constant, inputs))
    tensors, weights = [torch.tensor(x, requires_grad=True) for x in inputs], normal(*X.shape, seed=1)
    results = module(*tensors)
    for function, result in zip(functions, results, strict=True):
        with tf.GradientTape() as tape:
            tape.watch(given)
            y = function(*given)
        assert_same([result.detach()], [y], atol=0, rtol=0)
        ours = torch.autograd.grad(result, tensors, torch.from_numpy(weights), True, materialize_grads=True)
        assert_same(ours, tape.gradient(y, given, tf.constant(weights), unconnected_gradients="zero"))
    wanted = [y.detach() for y in results]
    assert_same(run_onnx(exported_onnx(module), *inputs), wanted, atol=0, rtol=1e-6)
    assert_same(LiteRT(bridge.to_tflite(module))(*inputs), wanted, atol=0, rtol=1e-6)


def each(op, /, **choices):
    """`op`, with each combination of the options."""
    combinations = (
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    )
    return [lambda *xs, options=options: op(*xs, **options) for options in combinations]


BITS = {"num_bits": (4, 8), "narrow_range": (False, True)}


def test_fixed_ranges():
    def by_args(x, ends, **options):
        return ops.FakeQuantWithMinMaxArgs(inputs=x, min=ends[0], max=ends[1], **options)

    def by_constants(x, ends, **options):
        return ops.FakeQuantWithMinMaxVars(inputs=x, min=float(ends[0]), max=float(ends[1]), **options)

    check(each(by_args, ends=RANGES[:-1], **BITS) + each(by_constants, ends=RANGES, **BITS), X)


def test_ranges_that_get_gradients():
    def whole(x, low, high, i, **options):
        return ops.FakeQuantWithMinMaxVars(inputs=x, min=low[i], max=high[i], **options)

    def by_channel(x, low, high, **options):
        return ops.FakeQuantWithMinMaxVarsPerChannel(inputs=x, min=low, max=high, **options)

    check(each(whole, i=range(3), **BITS) + each(by_channel, **BITS), X, LOWS, HIGHS)


def test_quantize_and_dequantize():
    def run(x, low, high, op, axis, **options):
        ends = (low, high) if axis == 1 else (low[2], high[2])
        return op(input=x, input_min=ends[0], input_max=ends[1], axis=axis, **options)

    v2, v3, v4 = ops.QuantizeAndDequantizeV2, ops.QuantizeAndDequantizeV3, ops.QuantizeAndDequantizeV4
    either, modes = (False, True), ("HALF_UP", "HALF_TO_EVEN")
    functions = each(run, op=(v2, v4), axis=[-1], range_given=either, round_mode=modes, num_bits=[4])
    functions += each(run, op=[v3], axis=(-1, 1), range_given=either, signed_input=either, num_bits=[8])
    functions += each(run, op=(v2, v4), axis=[1], narrow_range=[True])
    check(functions, X, LOWS - 1, HIGHS + 1)


def test_weights_and_their_ranges_train():
    kernel, low, high = (
        tf.Variable(x, name=n) for n, x in (("w", normal(3, 3)), ("low", -1.0), ("high", 0.6))
    )

    def function(x):
        return tf.reduce_sum((x @ tf.quantization.fake_quant_with_min_max_vars(kernel, low, high)) ** 2)

    module = bridge.to_torch(traced(function, X))
    module(X).backward()
    with tf.GradientTape() as tape:
        y = function(X)
    ours = [module.w_.grad.T, module.low.grad, module.high.grad]
    assert_same(ours, tape.gradient(y, [kernel, low, high]), rtol=1e-4)


def test_a_trained_convolution_becomes_an_integer_one():
    filters = tf.Variable(normal(3, 3, 3, 4) / 4)

    def function(x):
        rounded = tf.quantization.fake_quant_with_min_max_args
        y = tf.nn.conv2d(rounded(x, -3, 3), rounded(filters, -1, 1, narrow_range=True), 1, "SAME")
        return rounded(tf.nn.relu(y), 0, 5.1)

    source = traced(function, x := normal(1, 6, 6, 3))
    content = bridge.to_tflite(module := bridge.to_torch(source))
    assert not float_layers(content)
    assert_same([*LiteRT(content)(x), *run_onnx(exported_onnx(module), x)], [function(x)] * 2, atol=0.0201)


@pytest.mark.parametrize("kind", [kinds.fake_quant_with_learned_ranges, kinds.trained_with_pairs])
def test_quantize_stores_a_trained_weight_as_integers(kind):
    module, x = kind()
    small = bridge.quantize(module)
    assert all(
        tensor.element_size() == 1 for tensor in small.state_dict().values() if tensor.squeeze().ndim > 1
    )
    assert_same(
        outputs_of(small, x), outputs_of(module, x), atol=0.1 * np.abs(outputs_of(module, x)[0]).max()
    )
