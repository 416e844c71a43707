"""Exported LSTMs and GRUs, against torch's own layers or the reference op: called twice, and resized."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import nn

import bridge
from bridge._builder import T
from bridge._builder.graph.constants import literal
from bridge._builder.operations import control, recurrent
from bridge._builder.operations.tensors import cast
from tests.helpers import assert_same, outputs_of
from tests.onnx_models import parse
from tests.tflite.models import LiteRT, check_export, check_import, normal, op_counts, unpacked
from tests.tflite.test_export_calls import module_of, weight

FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
FORMS = pytest.mark.parametrize("form", ["fused", "loop"])
BATCH, TIME = torch.export.Dim("batch"), torch.export.Dim("time")
SIZES = [(1, 4), (1, 4), (3, 4), (3, 4), (70, 9), (2, 1)]  # batch and time


class Flat(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, h=None, c=None):
        y, state = self.layer(x, None if h is None else (h, c))
        return y, *(state if isinstance(state, tuple) else [state])


def variables_in(content):
    return sum(tensor.isVariable for graph in unpacked(content).subgraphs for tensor in graph.tensors)


def check_module(module, calls, dynamic_shapes, form):
    tensors = [[torch.from_numpy(x) for x in inputs] for inputs in calls]
    content = bridge.to_tflite(module, tensors[0], dynamic_shapes=dynamic_shapes, lstm=form)
    check_export(content, calls, [outputs_of(module, *inputs) for inputs in tensors])
    return content


@FORMS
def test_bidirectional_exported_at_batch_one(form):
    module = Flat(nn.LSTM(5, 6, num_layers=2, bidirectional=True, batch_first=True))
    content = check_module(module, [[normal(*size, 5)] for size in SIZES], [{0: BATCH, 1: TIME}], form)
    counts = op_counts(content)
    assert (counts[FUSED], counts["WHILE"], variables_in(content)) == (
        (4, 0, 8) if form == "fused" else (0, 4, 0)
    )
    (port,) = LiteRT(content).interpreter.get_input_details()
    assert (port["name"], port["shape"].tolist(), port["shape_signature"].tolist()) == (
        "x",
        [1, 4, 5],
        [-1, -1, 5],
    )


@FORMS
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_state_as_inputs_and_outputs(form):
    module = Flat(nn.LSTM(5, 6, num_layers=2, proj_size=3))
    calls = [[normal(t, b, 5), normal(2, b, 3), normal(2, b, 6)] for b, t in [(2, 4), *SIZES]]
    content = check_module(module, calls, [{0: TIME, 1: BATCH}, {1: BATCH}, {1: BATCH}], form)
    assert op_counts(content)[FUSED] == (2 if form == "fused" else 0)
    check_import(content, *calls)


def test_gru_is_a_loop():
    module = Flat(nn.GRU(5, 6, bidirectional=True, batch_first=True))
    content = check_module(module, [[normal(*size, 5)] for size in SIZES[2:]], [{0: BATCH, 1: TIME}], "fused")
    assert (op_counts(content)["WHILE"], variables_in(content)) == (2, 0)


def lstm(x, rows=24, outputs=6, **arguments):
    weights = {"w_ih": [weight(rows, 5)], "w_hh": [weight(rows, outputs)], "bias": [weight(rows)]}
    return recurrent.lstm(x, **weights | arguments)


def learned_state(x):
    return lstm(x, **{key: T.broadcast_to(weight(1, 1, 6), [1, x.shape[1], 6]) for key in ("h0", "c0")})


def chained(x):
    _, h, c = lstm(x)
    return lstm(x, h0=T.tanh(h), c0=c * 2.0)


def after_a_loop(x):
    """A runtime sizes everything behind a WHILE only as it goes."""
    _, doubled = control.scan(lambda total, row: [total + row, row * 2.0], [x[0]], [x])
    return chained(doubled)


def inside_a_loop(x):
    def step(c, gain):
        y, _, c = lstm(x * gain, c0=c)
        return c, y

    return control.scan(step, [lstm(x)[2]], [literal([1.0, -2.0, 0.5])])


def masked(x):
    return lstm(x, mask=x[..., 0] > -0.5, repeat_output=True)


# With how many fused ops each takes.
VARIANTS = {
    "no bias": (lambda x: lstm(x, bias=None), 1),
    "reverse": (lambda x: lstm(x, reverse=True, cell_clip=0.4), 1),
    "coupled forget gate": (
        lambda x: lstm(x, 18, gates="igo", peephole=[weight(12)], norm_gain=[weight(18)]),
        1,
    ),
    "learned state": (learned_state, 1),
    "chained": (chained, 2),
    "after a loop": (after_a_loop, 2),
    "inside a loop": (inside_a_loop, 2),
    "hard sigmoid": (lambda x: lstm(x, activations="hard_sigmoid(0.2,0.5) tanh tanh"), 0),
    "two activations": (lambda x: lstm(x, activations="sigmoid tanh relu"), 0),
    "gate clip": (lambda x: lstm(x, gate_clip=0.5), 0),
    "other epsilon": (lambda x: lstm(x, norm_gain=[weight(24)], norm_eps=0.1), 0),
    "lengths": (lambda x: lstm(x, lengths=cast(T.abs(x[0, :, 0]) * 3.0, torch.int64), reverse=True), 0),
    "mask": (masked, 0),
}


@pytest.mark.parametrize("dynamic", [(), (0,), (0, 1)], ids=["fixed", "time", "both"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variant(name, dynamic):
    function, count = VARIANTS[name]
    calls = [
        [normal(t if dynamic else 4, b if 1 in dynamic else 2, 5, seed=i)] for i, (b, t) in enumerate(SIZES)
    ]
    module = module_of(function, calls[0], dynamic)
    with bridge.use_backend("reference"):
        expected = [outputs_of(module, *inputs) for inputs in calls]
    check_export(content := bridge.to_tflite(module, calls[0]), calls, expected)
    assert op_counts(content)[FUSED] == count


@pytest.mark.parametrize("compute", ["float", "int8"])
def test_quantized_module(compute):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(32, 48, batch_first=True), nn.Linear(48, 20)

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    module, x = bridge.quantize(Tagger(), compute=compute), normal(2, 3, 32)
    content, expected = bridge.to_tflite(module, x), outputs_of(module, torch.from_numpy(x))
    counts, model = op_counts(content), unpacked(content)
    stored = [t for graph in model.subgraphs for t in graph.tensors if t.type == schema.TensorType.INT8]
    assert sum(np.prod(tensor.shape) for tensor in stored) == 4 * 48 * (32 + 48) + 48 * 20
    if compute == "float":
        assert (counts[FUSED], counts["DEQUANTIZE"]) == (1, 9)
        check_export(content, [[x], [x]], [expected] * 2)
    else:  # the fused op has no scale for each row, and XNNPACK rounds activations in its own way
        assert (counts["WHILE"], counts["DEQUANTIZE"]) == (1, 0)
        assert_same(LiteRT(content)(x), expected)
        assert_same(LiteRT(content, xnnpack=True)(x), expected, atol=2 / 127)


def in_a_branch(x):
    return control.branch(x[0, 0, 0] > 0, lambda: lstm(x), lambda: lstm(x * 2.0))


@FORMS
@pytest.mark.parametrize("function", [lstm, learned_state, after_a_loop, in_a_branch])
def test_int8_weights_survive_further_calls_and_sizes(function, form):
    calls = [[normal(t, b, 5, seed=i)] for i, (b, t) in enumerate(SIZES)]
    module = bridge.quantize(module_of(function, calls[0], (0, 1)))
    with bridge.use_backend("reference"):
        expected = [outputs_of(module, *inputs) for inputs in calls]
    check_export(content := bridge.to_tflite(module, lstm=form), calls, expected)
    assert op_counts(content)["DEQUANTIZE"] and bool(op_counts(content)[FUSED]) == (form == "fused")


def test_kept_state_beside_an_lstm_of_dynamic_batch_size():
    """One LSTM runs across the bands of each frame, and the other carries each band through time."""
    source = parse(
        """g (float[t, 2, 5] x, float[1, 2, 5] h, float[1, 2, 5] c) => (y, h_next, c_next) {
        bands = Transpose<perm = [1, 0, 2]>(x)
        across = LSTM<hidden_size = 5>(bands, w, r)
        rows = Squeeze(across, axis)
        frames = Transpose<perm = [1, 0, 2]>(rows)
        y, h_next, c_next = LSTM<hidden_size = 5>(frames, w, r, , , h, c) }""",
        w=normal(1, 20, 5),
        r=normal(1, 20, 5, seed=1),
        axis=np.int64([1]),
        **dict.fromkeys("hc", np.zeros((1, 2, 5), np.float32)),
    )
    content = bridge.to_tflite(bridge.to_torch(source))
    assert op_counts(content)["READ_VARIABLE"] == 2 and op_counts(content)[FUSED] == 2
    assert bridge.verify(source, content).ok


def test_quantized_convolutions():
    layers = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8)
    module, x = bridge.quantize(nn.Sequential(*layers), compute="int8"), normal(2, 3, 8, 8)
    content = bridge.to_tflite(module, x)
    assert op_counts(content) == {"TRANSPOSE": 2, "PAD": 1, "CONV_2D": 1, "DEPTHWISE_CONV_2D": 1}
    # These kernels round activations about a zero point, and the module symmetrically.
    check_export(content, [[x]], [outputs_of(module, torch.from_numpy(x))], atol=2 / 127)
