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


def integer_lstm(variant, cell_scale=2.0**-11, **state_grid):
    """The 8x8_16 form, for a batch of 2. `state_grid` is what h declares, if not what y does."""
    graph, x_scale, h_scale, hidden_scale = (
        new_model(),
        0.03,
        0.02 if variant.projection else 1 / 128,
        1 / 128,
    )

    def quantized(array, dtype, scale):
        return graph.constant(np.round(array / scale).astype(dtype), scale=scale), scale

    def gates(*shape, seed, count=4, dtype="int8"):
        arrays = [normal(*shape, seed=seed + gate) * 0.4 for gate in range(count)]
        return [quantized(array, dtype, np.abs(array).max() / np.iinfo(dtype).max) for array in arrays]

    def refs(pairs):
        return [None if variant.cifg and not i else ref for i, (ref, _) in enumerate(pairs)]

    w_ih, gains = gates(CELLS, INPUTS, seed=0), gates(CELLS, seed=40, dtype="int16")
    scales = [s / 1024 for _, s in gains] if variant.layer_norm else [s * x_scale for _, s in w_ih]
    (projection, projection_scale), *_ = gates(PROJECTED, CELLS, seed=50, count=1)
    projection_bias, _ = quantized(normal(PROJECTED) * 0.1, "int32", projection_scale * hidden_scale)
    inputs = [
        graph.input("int8", (2, None, INPUTS), scale=x_scale, zero=3),
        *refs(w_ih),
        *refs(gates(CELLS, variant.outputs, seed=10)),
        *(refs(gates(CELLS, seed=20, count=3, dtype="int16")) if variant.peephole else [None] * 3),
        *refs(
            [quantized(normal(CELLS, seed=30 + i) * 0.4, "int32", scale) for i, scale in enumerate(scales)]
        ),
        *([projection, projection_bias] if variant.projection else [None, None]),
        graph.tensor(
            "int8", (2, variant.outputs), variable=True, **state_grid or {"scale": h_scale, "zero": -2}
        ),
        graph.tensor("int16", (2, CELLS), scale=cell_scale, variable=True),
        *(refs(gains) if variant.layer_norm else [None] * 4),
    ]
    scratch = [graph.tensor("int16", (0,), scale=2.0**-12) for _ in range(4)]
    scratch.append(graph.tensor("int8", (0,), scale=hidden_scale, zero=0 if variant.projection else -2))
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, cellClip=10.0)
    y = graph.tensor("int8", scale=h_scale, zero=-2)
    return graph.returns(graph.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, y, scratch)).pack()
