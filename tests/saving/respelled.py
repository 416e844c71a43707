"""Models of which a conversion now stores other tensors than the first release did.

`python -m tests.saving.respelled FILE`, with that release, stores those that no `respelled*.safetensors`
beside it has. For each of `FORMS` that is the `state_dict` after random changes, and the outputs.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import bridge
from tests.onnx_models import normal, parse

X = normal(3, 2, 4)
FORMS = {
    "float": lambda module: module,
    "int8 weights": bridge.quantize,
    "int8 products": partial(bridge.quantize, compute="int8"),
}


def _scanned(step, **stored):
    text = f"""g (float[3, 2, 4] x) => (y) {{
        last_h, last_c, y = Scan<num_scan_inputs = 1, body = b (h, c, row) => (next_h, next_c, out) {{
            both = Concat<axis = 1>(row, h)  product = MatMul(both, kernel)  z = Add(product, bias)
            zi, zf, zg, zo = Split<axis = 1, num_outputs = 4>(z)
            i = Sigmoid(zi)  f = Sigmoid(zf)  o = Sigmoid(zo)  kept = Mul(f, c)  added = Mul(i, g)
            new_c = Add(kept, added)  squashed = Tanh(new_c)  new_h = Mul(o, squashed)
            {step[1]}  out = Identity(next_h) }}>(h0, c0, x) }}""".replace(
        "i = Sigmoid", f"{step[0]} i = Sigmoid"
    )
    zeros = dict.fromkeys(("h0", "c0"), np.zeros((2, 2), np.float32))
    model = parse(text, 18, kernel=normal(6, 8), bias=normal(8), zero=np.float32(0), **zeros, **stored)
    return bridge.to_torch(model)


def blended_loop():
    """As tf2onnx spells skipped steps."""
    blends = """first = Gather<axis = 1>(row, column)  runs = Greater(first, zero)  rests = Not(runs)
        new = Cast<to = 1>(runs)  old = Cast<to = 1>(rests)
        h1 = Mul(new, new_h)  h2 = Mul(old, h)  next_h = Add(h1, h2)
        c1 = Mul(new, new_c)  c2 = Mul(old, c)  next_c = Add(c1, c2)"""
    return _scanned(("g = Tanh(zg)", blends), column=[0])


def thresholded_cell():
    activation = "above = Less(bound, zg)  g = Where(above, zg, zero)"
    return _scanned((activation, "next_h = Identity(new_h)  next_c = Identity(new_c)"), bound=np.float32(0.1))


def pair_with_two_zero_points():
    text = """g (float[3, 2, 4] x) => (y) {
        q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s2, z2)  y = MatMul(x, d) }"""
    grid = dict.fromkeys(("s", "s2"), np.float32([0.01, 0.02, 0.03]))
    return bridge.to_torch(parse(text, w=normal(4, 3), **grid, z=np.int8([3, 0, 9]), z2=np.int8([3, 0, 9])))


def _onnx(nodes, **stored):
    return bridge.to_torch(parse(f"g (float[3, 2, 4] x) => (y) {{ {nodes} }}", 21, **stored))


def _pair(zero):
    nodes = "q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(x, d)"
    return _onnx(nodes, w=normal(4, 3), s=np.float32(0.02), z=zero)


def pair_with_a_zero_point():
    return _pair(np.uint8(130))


def pair_of_16_bits():
    return _pair(np.int16(-9))


def weight_of_16_bits():
    weight = np.arange(12, dtype=np.uint16).reshape(4, 3)
    return _onnx("d = DequantizeLinear(w, s)  y = MatMul(x, d)", w=weight, s=np.float32(0.1))


def fixed_transform():
    """`quantize` now leaves its basis in float."""
    angles = 2 * np.pi * np.outer(np.arange(24), np.arange(13)) / 24
    basis = np.float32(np.cos(angles) * np.hanning(24)[:, None])
    return _onnx("row = Reshape(x, flat)  y = MatMul(row, basis)", flat=[1, 24], basis=basis)


def batch_statistics():
    """Its transposes are now cancelled, which turns the offset."""

    def run(tf, x, gain, offset):
        return tf.compat.v1.nn.fused_batch_norm(x[None], gain, offset, is_training=True)[0]

    return _traced(run, (4,), (4,))


def _traced(function, *shapes):
    import tensorflow as tf

    weights = [tf.Variable(normal(*shape, seed=i), name=f"w{i}") for i, shape in enumerate(shapes)]
    run = tf.function(lambda x: function(tf, x, *weights), autograph=False)
    return bridge.to_torch(run.get_concrete_function(tf.TensorSpec(X.shape)))


def _rounded(tf, x):
    return tf.quantization.fake_quant_with_min_max_args(x, -1.0, 1.0, num_bits=4)


def rounded_weight():
    return _traced(lambda tf, x, w, b: x @ _rounded(tf, w) + b, (4, 4), (4,))


def rounded_and_scaled_weight():
    return _traced(lambda tf, x, w, gain: x @ (_rounded(tf, w) * gain + 0.5), (4, 3), (3,))


def rounded_and_tied_weight():
    def run(tf, x, w):
        w = _rounded(tf, w)
        return tf.tanh(x @ w) @ tf.transpose(w)

    return _traced(run, (4, 3))


def rounded_weight_after_a_stopped_gradient():
    return _traced(lambda tf, x, w: (x + tf.stop_gradient(x**2)) @ _rounded(tf, w), (4, 3))


def learned_ranges():
    import tensorflow as tf

    ends = [tf.Variable(end, name=f"end{i}") for i, end in enumerate((-1.0, 1.2, -2.0, 1.5))]
    rounded = tf.quantization.fake_quant_with_min_max_vars
    return _traced(lambda tf, x, w: rounded(x, *ends[:2]) @ rounded(w, *ends[2:]), (4, 3))


def cell_with_a_stopped_state():
    def run(tf, x, kernel):
        def step(state, row):
            i, f, g, o = tf.split(tf.concat([row, tf.stop_gradient(state[0])], 1) @ kernel, 4, 1)
            c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
            return tf.sigmoid(o) * tf.tanh(c), c

        return tf.scan(step, x, (x[0, :, :2], x[0, :, 2:]))[0]

    return _traced(run, (6, 8))


def block_cells():
    """An LSTM in two directions, and a GRU on their sum."""

    def run(tf, x, w, b, back_w, back_b, *gru):
        def lstm(rows, w, b, name):
            h = c = tf.zeros([2, 2])
            for t, row in enumerate(rows):
                peepholes = dict.fromkeys(("wci", "wcf", "wco"), tf.zeros([2]))
                y = tf.raw_ops.LSTMBlockCell(
                    x=row, cs_prev=c, h_prev=h, w=w, b=b, **peepholes, name=f"{name}/{t}"
                )
                h, c = y.h, y.cs
                yield h

        rows, h = tf.unstack(x), tf.zeros([2, 2])
        forward, backward = list(lstm(rows, w, b, "forward")), list(lstm(rows[::-1], back_w, back_b, "back"))
        for a, b in zip(forward, backward[::-1], strict=True):
            weights = dict(zip(("w_ru", "w_c", "b_ru", "b_c"), gru, strict=True))
            h = tf.raw_ops.GRUBlockCell(x=a + b, h_prev=h, **weights).h
        return h

    return _traced(run, *[(6, 8), (8,)] * 2, (4, 4), (4, 2), (4,), (2,))


MODELS = (blended_loop, thresholded_cell, block_cells, cell_with_a_stopped_state, pair_with_two_zero_points)
MODELS += (pair_with_a_zero_point, pair_of_16_bits, weight_of_16_bits, batch_statistics)
MODELS += (fixed_transform, rounded_weight_after_a_stopped_gradient)
MODELS += (rounded_weight, rounded_and_scaled_weight, rounded_and_tied_weight, learned_ranges)


def released(folder):
    """By "model/form/", the file that has it."""
    files = (safetensors.safe_open(path, "pt") for path in folder.glob("respelled*.safetensors"))
    return {name: file for file in files for name in file.metadata()}


def write(path):
    torch.manual_seed(0)
    tensors, orders, done = {}, {}, released(path.parent)
    for model in (model for model in MODELS if f"{model.__name__}/float/" not in done):
        trained = model()
        for weight in trained.parameters() if model is not fixed_transform else ():
            weight.data += torch.randn_like(weight) / 4
        for form, change in FORMS.items():
            module, folder = change(trained), f"{model.__name__}/{form}/"
            stored = module.state_dict() | {"outputs": module(X).detach()}
            tensors |= {folder + key: x.clone().contiguous() for key, x in stored.items()}
            orders[folder] = " ".join(name for name, _ in module.named_parameters())
    safetensors.torch.save_file(tensors, path, orders)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
