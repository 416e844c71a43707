"""Each option of the recurrent ops as a TensorFlow loop, and back again.

A few run by default, and all of them with BRIDGE_ALL_CASES=1.
"""

import numpy as np
import pytest
import torch

import bridge
from bridge._builder import Constant, Kind
from bridge._builder.operations import recurrent
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import rewrite
from bridge._runtime import recurrent_ops
from tests.calls import program_for
from tests.helpers import ALL_CASES, assert_same, count_calls, outputs_of
from tests.onnx_models import normal
from tests.tf_writer.helpers import check_gradients, graph_of, run

INPUTS, CELLS = 4, 3


def weights(*shape, count=1):
    tensors = (torch.from_numpy(normal(*shape, seed=sum(shape) + d) / 2) for d in range(count))
    return [Constant(tensor, "weight", Kind.WEIGHT) for tensor in tensors]


def lstm(x, gates="ifgo", out=CELLS, count=1, **options):
    rows = len(gates) * CELLS
    shapes = {"w_ih": (rows, INPUTS), "w_hh": (rows, out), "bias": (rows,)}
    stored = {field: weights(*shape, count=count) for field, shape in shapes.items()}
    return recurrent.lstm(x, "layer", gates=gates, **stored, **options)


def gru(x, count=1, **options):
    shapes = {"w_ih": (9, INPUTS), "w_hh": (9, CELLS), "bias_ih": (9,)}
    stored = {field: weights(*shape, count=count) for field, shape in shapes.items()}
    return recurrent.gru(x, "layer", **stored, **options)


def mask(x):
    return x[..., 0] > -0.5


def lengths(x):
    return torch.sum(cast(mask(x), torch.int64), [0])


LAYERS = {
    "lstm": lstm,
    "both directions": lambda x: lstm(x, count=2),
    "reversed, with lengths": lambda x: lstm(x, reverse=True, lengths=lengths(x)),
    "masked": lambda x: lstm(x, mask=mask(x), repeat_output=True),
    "peepholes and clips": lambda x: lstm(x, peephole=weights(9), gate_clip=1.0, cell_clip=0.4),
    "projected": lambda x: lstm(x, out=2, w_proj=weights(2, CELLS), proj_bias=weights(2), proj_clip=0.5),
    "coupled": lambda x: lstm(x, gates="fgo"),
    "layer norm": lambda x: lstm(x, norm_gain=[weights(12, count=2)[1]], norm_eps=1e-2),
    "hard sigmoid": lambda x: lstm(x, activations="hard_sigmoid(0.2,0.5) softsign relu"),
    "other activations": lambda x: lstm(x, activations="sigmoid scaled_tanh(1.5,0.5) leaky_relu(0.25)"),
    "elu": lambda x: lstm(x, activations="sigmoid elu(0.5) softplus"),
    "threshold": lambda x: lstm(x, activations="sigmoid thresholded_relu(0.25) clip(-0.25,0.5)"),
    "gru": lambda x: gru(x, bias_hh=[weights(9, count=2)[1]], mask=mask(x)),
    "gru that resets first": lambda x: gru(x, reset_after=False, count=2, gate_clip=1.0),
}


def layer_of(name):
    """Time and batch are dynamic."""
    return to_module(rewrite(program_for(LAYERS[name], [normal(5, 2, INPUTS)], dynamic=(0, 1))))


@pytest.mark.parametrize("name", LAYERS if ALL_CASES else ["lstm"])
def test_values_and_gradients(name):
    module = layer_of(name)
    check_gradients(bridge.to_tensorflow(module), module, normal(5, 2, INPUTS))


@pytest.mark.parametrize("name", LAYERS if ALL_CASES else ["layer norm", "elu", "threshold", "gru"])
def test_a_round_trip_is_fused_and_has_the_same_weights(name):
    model = bridge.to_tensorflow(module := layer_of(name))
    back = bridge.to_torch(vars(model)["__call__"])
    for x in (normal(3, 4, INPUTS), normal(0, 2, INPUTS)):
        assert_same(run(model, x), expected := outputs_of(module, x))
        assert_same(outputs_of(back, x), expected)
    assert count_calls(back, recurrent_ops.gru if "gru" in name else recurrent_ops.lstm) == 1
    ours, theirs = (sorted(x.flatten().tolist() for x in m.parameters()) for m in (module, back))
    assert ours == theirs


def test_the_input_product_is_outside_the_one_loop():
    graph = graph_of(bridge.to_tensorflow(layer_of("lstm"))).as_graph_def()
    outer = [node.op for node in graph.node]
    inner = [node.op for function in graph.library.function for node in function.node_def]
    assert (outer.count("StatelessWhile"), outer.count("MatMul"), inner.count("MatMul")) == (1, 1, 1)


@pytest.mark.parametrize("compute", ["float", "int8"])
def test_int8_weights_stay_int8(compute):
    module, x = bridge.quantize(layer_of("lstm"), compute=compute), normal(5, 2, INPUTS)
    model = bridge.to_tensorflow(module)
    matrices = [weight for weight in model.variables if weight.shape.rank == 2]
    assert [weight.numpy().dtype for weight in matrices] == [np.int8] * 2
    assert_same(run(model, x), outputs_of(module, x))
