"""One small model for each kind of call whose stored form has changed, or may.

`python -m tests.saving.kinds FOLDER` writes them as fixtures, under the same rule as `models.py`.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import bridge
from tests.onnx_models import normal, parse

IMAGE = normal(2, 3, 6, 6)


def integers(*shape, dtype=np.int8):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min + 1, limits.max, shape, dtype)


def scales(count):
    return np.linspace(0.002, 0.005, count, dtype=np.float32)


def full_integer():
    from tests.tflite.models import RELU, SAME, ints, new_model, options

    g = new_model()
    x = g.input("int8", (1, 6, 6, 3), scale=0.03, zero=3)
    filters = g.constant(integers(4, 3, 3, 3), scale=scales(4))
    bias = g.constant(np.int32([900, -40, 7, 3000]), scale=scales(4) * 0.03)
    table = options("Conv2D", padding=SAME, strideH=2, strideW=2, fusedActivationFunction=RELU)
    y = g.op("CONV_2D", [x, filters, bias], table, g.tensor("int8", scale=0.04, zero=-128))
    y = g.op("RESHAPE", [y, ints(1, 36)], out=g.tensor("int8", scale=0.04, zero=-128))
    dense = [y, g.constant(integers(5, 36), scale=0.001), None]
    y = g.op("FULLY_CONNECTED", dense, options("FullyConnected"), g.tensor("int8", scale=0.05))
    return bridge.to_torch(g.returns(y).pack()), integers(1, 6, 6, 3)


def integer_lstm():
    return bridge.to_torch(integer_lstm_file()), normal(1, 4, 3)


def integer_lstm_file():
    """With float ends, and integers for its state."""
    from tests.tflite.models import TANH, new_model, options

    g = new_model()
    x = g.op("QUANTIZE", [g.input(shape=(1, 4, 3))], out=g.tensor("int8", (1, 4, 3), scale=0.03, zero=1))
    gates = [g.constant(np.roll(integers(2, n), i), scale=0.004) for n in (3, 2) for i in range(4)]
    biases = [g.constant(np.int32([500 * i, -900]), scale=0.004 * 0.03) for i in range(4)]
    h = g.tensor("int8", (1, 2), scale=2**-7, zero=-2, variable=True)
    c = g.tensor("int16", (1, 2), scale=2**-12, variable=True)
    inputs = [x, *gates, *[None] * 3, *biases, None, None, h, c, *[None] * 4]
    inner = [*(g.tensor(shape=(0,)) for _ in range(4)), g.tensor("int8", (0,), scale=2**-7, zero=-2)]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, cellClip=7.0)
    y = g.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, g.tensor("int8", scale=2**-7, zero=-2), inner)
    return g.returns(g.op("DEQUANTIZE", [y])).pack()


def while_loop():
    """Its body dequantises a weight."""
    text = """g (float[2, 3] x) => (y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[2, 3] v) => (more, next) {
            mix = DequantizeLinear(w, w_scale)  product = MatMul(v, mix)  size = Abs(product)
            next = Add(size, one)  total = ReduceSum<keepdims = 0>(next)  more = Less(total, limit) }> }"""
    numbers = {"go": True, "one": np.float32(1), "limit": np.float32(60), "w_scale": np.float32(0.02)}
    return bridge.to_torch(parse(text, w=integers(3, 3), **numbers)), normal(2, 3)


def fft():
    text = """g (float[2, 8, 1] x) => (y) {
        half = DFT<onesided = 1, axis = 1>(x)  whole = DFT<axis = 1>(half)
        y = DFT<inverse = 1, axis = 1>(whole) }"""
    onnx.helper.set_model_props(model := parse(text, opset=17), {"sample_rate": "16000"})
    return bridge.to_torch(model), normal(2, 8, 1)


def quantized_gru():
    torch.manual_seed(0)
    return bridge.quantize(nn.GRU(3, 4, bidirectional=True), compute="int8"), normal(5, 2, 3)


def _grids(**zeros):
    steps = {f"{name}_scale": np.float32(0.03 + 0.01 * i) for i, name in enumerate(zeros)}
    return steps | {f"{name}_zero": zero for name, zero in zeros.items()}


def calibrated():
    """As onnxruntime's static quantiser writes by default."""
    text = """g (float[n, 3, 6, 6] x) => (y) {
        xq = QuantizeLinear(x, x_scale, x_zero)  xd = DequantizeLinear(xq, x_scale, x_zero)
        wd = DequantizeLinear<axis = 0>(w, w_scale)  bd = DequantizeLinear<axis = 0>(b, b_scale)
        c = Conv(xd, wd, bd)
        cq = QuantizeLinear(c, c_scale, c_zero)  cd = DequantizeLinear(cq, c_scale, c_zero)
        vd = DequantizeLinear(v, v_scale, v_zero)  m = MatMul(cd, vd)
        yq = QuantizeLinear(m, y_scale, y_zero)  y = DequantizeLinear(yq, y_scale, y_zero) }"""
    stored = {"w": integers(4, 3, 3, 3), "w_scale": scales(4), "b_scale": scales(4) * np.float32(0.03)}
    stored |= {"b": np.int32([900, -40, 7, 3000]), "v": integers(4, 4, dtype=np.uint8)}
    stored |= _grids(x=np.int8(3), c=np.int8(0), y=np.int8(-5))
    return bridge.to_torch(parse(text, v_scale=np.float32(0.004), v_zero=np.uint8(120), **stored)), IMAGE


def integer_operators():
    text = """g (float[n, 3, 6, 6] x) => (y) {
        xq = QuantizeLinear(x, x_scale, x_zero)
        c = QLinearConv(xq, x_scale, x_zero, w, w_scale, w_zero, c_scale, c_zero, b)
        m = QLinearMatMul(c, c_scale, c_zero, v, v_scale, v_zero, y_scale, y_zero)
        y = DequantizeLinear(m, y_scale, y_zero) }"""
    stored = {"w": integers(4, 3, 3, 3), "w_scale": scales(4), "w_zero": np.zeros(4, np.int8)}
    stored |= {"b": np.int32([900, -40, 7, 3000]), "v": integers(4, 4), "v_scale": np.float32(0.004)}
    stored |= _grids(x=np.uint8(130), c=np.uint8(120), y=np.uint8(100))
    return bridge.to_torch(parse(text, v_zero=np.int8(0), **stored)), IMAGE


def trained_with_pairs():
    """Float weights before their pairs, as quantisation-aware training leaves them."""
    text = """g (float[t, 2, 4] x) => (y) {
        wq = QuantizeLinear<axis = 1>(w, w_scale, w_zero)
        wd = DequantizeLinear<axis = 1>(wq, w_scale, w_zero)
        vq = QuantizeLinear(v, v_scale, v_zero)  vd = DequantizeLinear(vq, v_scale, v_zero)
        kq = QuantizeLinear(k, k_scale, k_zero)  kd = DequantizeLinear(kq, k_scale, k_zero)
        a = MatMul(x, wd)  b = MatMul(a, vd)
        bq = QuantizeLinear(b, b_scale, b_zero)  bd = DequantizeLinear(bq, again_scale, again_zero)
        [cell] y = LSTM<hidden_size = 2>(bd, kd, r) }"""
    stored = {"w": normal(4, 4) / 8, "w_scale": scales(4), "w_zero": np.zeros(4, np.int8)}
    stored |= {"v": normal(4, 4, seed=1), "k": normal(1, 8, 4), "r": normal(1, 8, 2)}
    stored |= _grids(b=np.int8(4), v=np.uint8(120), k=np.int8(0))
    stored |= {"again_scale": stored["b_scale"], "again_zero": stored["b_zero"]}
    return bridge.to_torch(parse(text, **stored)), normal(3, 2, 4)


def fake_quant(trainable=False):
    import tensorflow as tf

    def ends(name, low, high):
        pairs = (("min", low), ("max", high))
        return [tf.Variable(np.float32(x), trainable, name=f"{name}_{end}") for end, x in pairs]

    filters, kernel = (
        tf.Variable(normal(3, 3, 6, 1), name="filters"),
        tf.Variable(normal(6, 6), name="kernel"),
    )
    ranges = ends("x", -2.1, 2.9), ends("filters", -2, 2), ends("kernel", -scales(6) * 400, scales(6) * 400)

    def run(x):
        rounded, by_channel = tf.raw_ops.FakeQuantWithMinMaxVars, tf.raw_ops.FakeQuantWithMinMaxVarsPerChannel
        x = rounded(inputs=x, min=ranges[0][0], max=ranges[0][1])
        weight = rounded(inputs=filters, min=ranges[1][0], max=ranges[1][1], narrow_range=True)
        x = tf.nn.depthwise_conv2d(x, weight, [1] * 4, "VALID")
        x = tf.quantization.fake_quant_with_min_max_args(x, -6.0, 7.0)
        return tf.reshape(x, [-1, 6]) @ by_channel(inputs=kernel, min=ranges[2][0], max=ranges[2][1])

    return bridge.to_torch(tf.function(run).get_concrete_function(tf.TensorSpec(IMAGE.shape))), IMAGE


def fake_quant_with_learned_ranges():
    return fake_quant(trainable=True)


def fake_quant_cell():
    """Its steps are spelled out, and are fused on import."""
    import tensorflow as tf

    kernel, bias = tf.Variable(normal(5, 8), name="kernel"), tf.Variable(normal(8), name="bias")

    def run(x):
        weight, h = tf.quantization.fake_quant_with_min_max_args(kernel, -2.0, 2.0), tf.zeros([2, 2])
        c = h
        for step in tf.unstack(x):
            i, g, f, o = tf.split(tf.concat([step, h], 1) @ weight + bias, 4, 1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
        return h

    source = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([4, 2, 3]))
    return bridge.to_torch(source), normal(4, 2, 3)


def own_gradients():
    """Calls that differ from plainer ones in their gradient, or on small inputs."""
    import tensorflow as tf

    gain, reverse = tf.Variable(normal(6), name="gain"), tf.custom_gradient(lambda x: (x + 0, tf.negative))

    def run(x):
        x = tf.nn.max_pool2d(x * gain, 2, 1, "VALID")
        size = tf.sqrt(tf.nn.relu6(x)) + tf.math.rsqrt(tf.maximum(x, 0.5)) + tf.math.xlogy(x, tf.abs(x))
        return tf.nn.elu(x + tf.stop_gradient(tf.round(x) - x)) + tf.math.reciprocal(2 + size**2) + reverse(x)

    source = tf.function(run, autograph=False).get_concrete_function(tf.TensorSpec([2, None, 6, 6]))
    return bridge.to_torch(source), IMAGE


def _fourier_basis():
    angles = 2 * np.pi * np.outer(np.arange(17), np.arange(32)) / 32
    return np.float32(np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(32))[:, None]


def quantized_transform():
    text = "g (float[1, 1, n] x) => (y) { bins = Conv<strides = [8]>(x, basis) y = Conv(bins, mix) }"
    model = parse(text, basis=_fourier_basis(), mix=normal(2, 34, 1))
    return bridge.quantize(bridge.to_torch(model)), normal(1, 1, 64)


def quantized_transform_layers():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv1d(1, 34, 32, 8, bias=False), nn.Conv1d(34, 2, 1))
    layers[0].weight.data = torch.from_numpy(_fourier_basis())
    return bridge.quantize(layers), normal(1, 1, 64)


KINDS = (full_integer, integer_lstm, while_loop, fft, quantized_gru, calibrated, integer_operators)
KINDS += (trained_with_pairs, fake_quant, fake_quant_with_learned_ranges, fake_quant_cell)
KINDS += (quantized_transform, quantized_transform_layers, own_gradients)


def write(folder):
    """Each file holds a module, its `state_dict()`, an input, and what the module made of it."""
    folder.mkdir()
    for kind in KINDS:
        module, x = kind()
        with torch.no_grad():
            y = module(x := torch.from_numpy(x))
        bridge.reset_state(module)
        stored = {"module": module, "weights": module.state_dict(), "x": x, "y": y}
        torch.save(stored, folder / f"{kind.__name__}.pt")
        if kind in (full_integer, fft):
            module.to_folder(folder / kind.__name__, "Model")


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "kinds")
