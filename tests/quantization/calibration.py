"""Convolutional models from onnxruntime's static quantiser."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import onnx
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

from tests.onnx_models import normal, parse

NETWORK = """g (float[1, 3, {size}, {size}] x) => (float[1, 10] y) {{
    a = Conv<pads = [0, 0, 1, 1], strides = [2, 2]>(x, w1, b1)  b = Relu(a)
    c = Conv<pads = [1, 1, 1, 1]>(b, w2, b2)  d = Relu(c)
    e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
    f = Conv<pads = [1, 1, 1, 1], group = {width}>(e, w3)
    g = Conv(f, w4, b4)  h = Add(g, e)
    i = GlobalAveragePool(h)  j = Flatten(i)
    y = Gemm<transB = 1>(j, w5, b5) }}"""
FORMS = {
    "QDQ, int8": {},
    "QDQ, uint8, per channel": {"activation_type": QuantType.QUInt8, "per_channel": True},
    "QDQ, uint8 weights": {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    "QOperator, per channel": {
        "quant_format": QuantFormat.QOperator,
        "activation_type": QuantType.QUInt8,
        "per_channel": True,
    },
}


def calibrated(form, size, width):
    shapes = [(width, 3, 3, 3), (width, width, 3, 3), (width, 1, 3, 3), (width, width, 1, 1), (10, width)]
    stored = {f"w{i}": (w := normal(*shape)) / w[0].size ** 0.5 for i, shape in enumerate(shapes, 1)}
    stored |= {f"b{i}": normal(shapes[i - 1][0], seed=i) / 4 for i in (1, 2, 4, 5)}
    batches = ({"x": normal(1, 3, size, size, seed=seed)} for seed in range(4))
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(
            parse(NETWORK.format(size=size, width=width), **stored), source := Path(folder, "float.onnx")
        )
        quantize_static(source, result := Path(folder, "int8.onnx"), reader, **FORMS[form])
        return onnx.load(result)
