"""A weight that the source shares is one parameter, and a state_dict that holds copies of it still loads.

released_copies.safetensors was written by the first release, and is never regenerated. For each model it has
the `state_dict` after random changes to every tensor, and the outputs, and the same after `quantize`.
"""

import copy
import math
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import bridge
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal
from tests.recognition.checks import census
from tests.recognition.onnx_cells import CELLS, Graph, lstm, run_steps

X = normal(4, 2, CELLS)
RELEASED = Path(__file__).with_name("released_copies.safetensors")


def layer(g, x, name="cell", form="scan", cell=lstm):
    start = g.Gather(x, np.int64(0))
    return run_steps(g, form, partial(cell, g, name=name, inputs=CELLS), [start, start], [x], len(X))


def cell_of(g, z, c):
    i, f, candidate, o = z
    c = g.Sigmoid(f + 1.0) * c + g.Sigmoid(i) * g.Tanh(candidate)
    return (h := g.Sigmoid(o) * g.Tanh(c)), c, h


def half_unrolled(g, x):
    return layer(g, x, form="unrolled")[1]


def read_outside(g, x):
    return layer(g, x)[2] @ g.weight("cell/kernel", CELLS, 4 * CELLS) + g.weight("cell/bias", 4 * CELLS)


def two_layers(g, x):
    def cell(g, x, h, c, name, inputs):
        kernel = g.Concat(g.weight(name, inputs, 4 * CELLS), g.weight("recurrent", CELLS, 4 * CELLS), axis=0)
        z = g.Concat(x, h, axis=1) @ kernel + g.weight("bias", 4 * CELLS)
        return cell_of(g, g.Split(z, axis=-1, num_outputs=4, outputs=4), c)

    return layer(g, layer(g, x, "first", cell=cell)[2], "second", cell=cell)[2]


def two_gates(g, x):
    def cell(g, x, h, c, name, inputs):
        into = [x @ g.weight(gate, inputs, CELLS) for gate in "iigo"]
        return cell_of(
            g, [z + h @ g.weight(f"r{gate}", CELLS, CELLS) for z, gate in zip(into, "ifgo", strict=True)], c
        )

    return layer(g, x, cell=cell)[2]


def directions_and_a_second_node(g, x):
    w, r = g.weight("w", 1, 4 * CELLS, CELLS), g.weight("r", 2, 4 * CELLS, CELLS)
    both = g.LSTM(x, g.Concat(w, w, axis=0), r, direction="bidirectional", hidden_size=CELLS)
    return both + g.LSTM(x, w, g.Gather(r, np.array([1])), hidden_size=CELLS)


def overlapping_slices(g, x):
    w = g.weight("w", CELLS, 6)
    return x @ w[:4] + x @ w[2:]


def two_products(g, x):
    a, b = g.weight("a", CELLS), g.weight("b", CELLS)
    return x * (a * b) + (b - a)


SHARING = [half_unrolled, read_outside, two_layers, two_gates, directions_and_a_second_node]
SHARING += [overlapping_slices, two_products]
each_model = pytest.mark.parametrize("function", SHARING, ids=lambda function: function.__name__)


def model_of(function):
    graph = Graph()
    return graph.model(function(graph, graph.input("x", len(X), "B", CELLS)))


def released(function, part):
    prefix = f"{function.__name__}/{part}/"
    tensors = safetensors.torch.load_file(RELEASED)
    tensors = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
    return tensors, [tensors.pop("outputs/0").numpy()]


@each_model
def test_the_module_has_each_of_the_sources_weights_once(function):
    module = bridge.to_torch(model := model_of(function))
    assert_same(outputs_of(module, X), run_onnx(model, X))
    assert_same(run_onnx(exported_onnx(module), X), run_onnx(model, X))
    assert bool(census(module)["lstm"]) == (function not in (overlapping_slices, two_products))
    module(X).sum().backward()
    count = sum(math.prod(x.dims) for x in model.graph.initializer if x.data_type == x.FLOAT and x.dims)
    assert sum(x.numel() for x in module.parameters() if x.grad is not None) == count
    assert sum(x.numel() for x in module.state_dict().values()) == bridge.inspect(model).weight_count


def test_disjoint_slices_of_a_weight_are_stored_ready_for_use():
    def halves(g, x):
        w = g.weight("w", CELLS, 6)
        return x @ w[:3] + x @ w[3:]

    assert [x.shape for x in bridge.to_torch(model_of(halves)).parameters()] == [(3, CELLS)] * 2


@each_model
@pytest.mark.filterwarnings("ignore:this state_dict holds weights as the first release")
def test_the_first_releases_state_dict_loads_whole(function):
    module = bridge.to_torch(model_of(function))
    for part, new in ("int8", bridge.quantize(module)), ("float", pickle.loads(pickle.dumps(module))):
        weights, expected = released(function, part)
        torch.nn.Sequential(new).load_state_dict({f"0.{key}": x for key, x in weights.items()})
        torch.testing.assert_close(dict(new.state_dict()), weights, rtol=0, atol=0)
        assert_same(outputs_of(copy.deepcopy(new), X), expected)


def test_only_a_state_dict_with_copies_unties_the_module():
    module = bridge.to_torch(model_of(read_outside))
    module.load_state_dict(own := module.state_dict())
    assert list(module.state_dict()) == list(own)
    with pytest.warns(UserWarning, match="make its optimiser after loading"):
        module.load_state_dict(released(read_outside, "float")[0])
