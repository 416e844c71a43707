"""Builds TFLite's LSTM ops in every variant."""

from dataclasses import dataclass

import numpy as np

from tests.tflite.models import TANH, int8_weights, new_model, normal, options

INPUTS, CELLS, PROJECTED = 5, 6, 4


@dataclass(frozen=True)
class Variant:
    cifg: bool = False
    peephole: bool = False
    projection: bool = False
    layer_norm: bool = False
    weights: str = "float"  # "int8", "uint8", or "dequantised": the float twin of those two

    @property
    def outputs(self):
        return PROJECTED if self.projection else CELLS

    def _stored(self, graph, weights):
        if self.weights == "float":
            return graph.constant(weights)
        values, quantization = int8_weights(weights)
        if self.weights == "dequantised":
            return graph.constant(values * quantization["scale"])
        return graph.constant(values, dtype=self.weights, **quantization)

    def gates(self, graph, *shape, seed, count=4, stored=True):
        arrays = [normal(*shape, seed=seed + gate) * 0.6 for gate in range(count)]
        tensors = [self._stored(graph, array) if stored else graph.constant(array) for array in arrays]
        return [None, *tensors[1:]] if self.cifg else tensors

    def tensors(self, graph, seed=0, inputs=INPUTS):
        """Inputs 1 to 17."""
        projection = self._stored(graph, normal(PROJECTED, CELLS, seed=seed) * 0.6)
        return [
            *self.gates(graph, CELLS, inputs, seed=seed),
            *self.gates(graph, CELLS, self.outputs, seed=seed + 10),
            *(self.gates(graph, CELLS, seed=seed + 20, count=3) if self.peephole else [None] * 3),
            *self.gates(graph, CELLS, seed=seed + 30, stored=False),
            *([projection, normal(PROJECTED) * 0.1] if self.projection else [None, None]),
        ]

    def states(self, graph, batch, name=""):
        sizes = {"h": self.outputs, "c": CELLS}
        return [graph.tensor(shape=(batch, n), variable=True, name=key + name) for key, n in sizes.items()]

    def gains(self, graph):
        return self.gates(graph, CELLS, seed=40, stored=False) if self.layer_norm else [None] * 4


def sequence_lstm(variant, batch=2, count=24, **fields):
    """With dynamic time. `count` is how many inputs the op has."""
    graph, fields = new_model(), {"fusedActivationFunction": TANH} | fields
    x = graph.input(
        shape=(None, batch, INPUTS) if fields.get("timeMajor") else (batch, None, INPUTS), name="x"
    )
    inputs = [x, *variant.tensors(graph), *variant.states(graph, batch), *variant.gains(graph)]
    table = options("UnidirectionalSequenceLSTM", **fields)
    results = ["float32"] if count > 18 else ["float32", *inputs[18:20], "float32"]
    return graph.returns(graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs[:count], table, results)[-1]).pack()


def step_lstm(variant, batch=2, count=24, **fields):
    graph = new_model()
    inputs = [graph.input(shape=(batch, INPUTS)), *variant.tensors(graph), *variant.states(graph, batch)]
    table = options("LSTM", fusedActivationFunction=TANH, **fields)
    results = ["float32"] if count > 18 else ["float32", *inputs[18:20], "float32"]
    return graph.returns(
        graph.op("LSTM", [*inputs, *variant.gains(graph)][:count], table, results)[-1]
    ).pack()


def bidirectional_lstm(forward, backward, batch=2, extra=None, **fields):
    """`extra` is None, "weighted" for a second input with weights, or "backward" for one without."""
    graph = new_model()
    shape = (3, batch, INPUTS) if fields.get("timeMajor", True) else (batch, 3, INPUTS)
    inputs = [graph.input(shape=shape), *forward.tensors(graph), *backward.tensors(graph, seed=100)]
    inputs += [*forward.states(graph, batch), *backward.states(graph, batch, "_reverse")]
    inputs.append(graph.input(shape=shape) if extra else None)
    for seed, variant in ((200, forward), (300, backward)):
        inputs += variant.gates(graph, CELLS, INPUTS, seed=seed) if extra == "weighted" else [None] * 4
    table = options("BidirectionalSequenceLSTM", fusedActivationFunction=TANH, **fields)
    results = ["float32"] * (1 if fields.get("mergeOutputs") else 2)
    return graph.returns(*graph.op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, results)).pack()


def integer_lstm(variant, cell_scale=2.0**-11, seed=0, form="8x8_16", fields=None, **state_grid):
    """For a batch of 2. `state_grid` is what h declares, if not what y does."""
    graph, jitter = new_model(), np.random.default_rng(seed).uniform(0.8, 1.2, 16) if seed else np.ones(16)
    x_scale, hidden_scale, *inner_scales = np.float32(
        jitter[:14] * [0.03, 1 / 128, *[2.0**-12] * 12]
    ).tolist()
    h_scale, dtype, zero = 0.02 if variant.projection else hidden_scale, "int8", -2
    if form == "16x8":
        x_scale, h_scale, dtype, zero = x_scale / 256, h_scale / 256, "int16", 0

    def quantized(array, dtype, scale):
        return graph.constant(np.round(array / scale).astype(dtype), scale=scale), scale

    def gates(*shape, first, count=4, dtype="int8"):
        arrays = [normal(*shape, seed=100 * seed + first + gate) * 0.4 for gate in range(count)]
        return [quantized(array, dtype, np.abs(array).max() / np.iinfo(dtype).max) for array in arrays]

    def refs(pairs):
        return [None if variant.cifg and not i else ref for i, (ref, _) in enumerate(pairs)]

    w_ih, gains = gates(CELLS, INPUTS, first=0), gates(CELLS, first=40, dtype="int16")
    scales = [s / 1024 for _, s in gains] if variant.layer_norm else [s * x_scale for _, s in w_ih]
    (projection, projection_scale), *_ = gates(PROJECTED, CELLS, first=50, count=1)
    projection_scale *= 2**-15 if form == "8x8_8" else hidden_scale
    projection_bias, _ = quantized(normal(PROJECTED) * 0.1, "int32", projection_scale)
    fields, bias_dtype = {"cellClip": 10.0} | (fields or {}), "int64" if form == "16x8" else "int32"
    shape = (
        (2, INPUTS)
        if form == "8x8_8"
        else (None, 2, INPUTS)
        if fields.get("timeMajor")
        else (2, None, INPUTS)
    )
    inputs = [
        graph.input(dtype, shape, scale=x_scale, zero=3 * bool(zero)),
        *refs(w_ih),
        *refs(gates(CELLS, variant.outputs, first=10)),
        *(refs(gates(CELLS, first=20, count=3, dtype="int16")) if variant.peephole else [None] * 3),
        *refs([quantized(normal(CELLS, seed=30 + i) * 0.4, bias_dtype, s) for i, s in enumerate(scales)]),
        *([projection, projection_bias] if variant.projection else [None, None]),
        graph.tensor(
            dtype, (2, variant.outputs), variable=True, **state_grid or {"scale": h_scale, "zero": zero}
        ),
        graph.tensor("int16", (2, CELLS), scale=cell_scale, variable=True),
        *(refs(gains) if variant.layer_norm else [None] * 4),
    ]
    y, fields["fusedActivationFunction"] = graph.tensor(dtype, scale=h_scale, zero=zero), TANH
    if form == "8x8_8":
        grids = [{"scale": s * (100 if i % 3 else 1), "zero": i % 3 * 4} for i, s in enumerate(inner_scales)]
        scratch = [graph.tensor("int8", (0,), **grid) for grid in grids]
        return graph.returns(graph.op("LSTM", inputs, options("LSTM", **fields), y, scratch)).pack()
    scratch = [graph.tensor("int16", (0,), scale=scale) for scale in inner_scales[:4]]
    scratch.append(
        graph.tensor("int8", (0,), scale=hidden_scale, zero=seed % 2 * 3 if variant.projection else -2)
    )
    table = options("UnidirectionalSequenceLSTM", **fields)
    return graph.returns(graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, y, scratch)).pack()
