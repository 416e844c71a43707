"""Whatever the pass makes of a cell with one wire or op changed at random, the numbers must be right."""

import random

import pytest

import bridge
from tests.helpers import assert_same, outputs_of, run_onnx
from tests.recognition.onnx_cells import CELLS, INPUTS, Graph, cell_model, feeds

MUTANTS = 40
WIDTHS = [CELLS] * 3
SWAPS = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Sigmoid": "Tanh", "Tanh": "Relu"}


class MutatingGraph:
    """Passes calls on to a graph. The tensors that it sees share a shape, so any can replace another."""

    def __init__(self, graph, seed):
        self.graph, self.random, self.seen = graph, random.Random(seed), []
        self.countdown = self.random.randrange(48)

    def __call__(self, op_type, *inputs, mask=()):
        inputs, self.countdown = list(inputs), self.countdown - 1
        self.seen += [x for x in inputs[: 1 if op_type == "MatMul" else 2] if not isinstance(x, float)]
        if self.countdown == -1 and op_type in SWAPS and self.random.random() < 0.3:
            op_type = SWAPS[op_type]
        elif self.countdown == -1:
            inputs[0 if op_type == "MatMul" else self.random.randrange(len(inputs))] = self.random.choice(
                self.seen
            )
        self.seen.append(getattr(self.graph, op_type)(*mask, *inputs))
        return self.seen[-1]


def lstm_under_a_gru(g: Graph, op, x, mask, h, c, s):
    def affine(name, x, h):
        return op(
            "Add", *(op("MatMul", y, g.weight(f"{name}{i}", CELLS, CELLS)) for i, y in enumerate((x, h)))
        )

    x = x @ g.weight("widen", INPUTS, CELLS)
    i, f, o = (op("Sigmoid", affine(name, x, h)) for name in "ifo")
    new_c = op("Add", op("Mul", f, c), op("Mul", i, op("Tanh", affine("g", x, h))))
    new_h = op("Mul", o, op("Tanh", new_c))
    r, z = (op("Sigmoid", affine(name, new_h, s)) for name in "rz")
    n = op("Tanh", affine("n", new_h, op("Mul", r, s)))
    new_s = op("Add", op("Mul", z, s), op("Mul", op("Sub", 1.0, z), n))
    pairs = [(new_h, h), (new_c, c), (new_s, s), (op("Add", new_s, new_h), 0.0)]
    return [op("Where", new, old, mask=mask) if mask else op("Identity", new) for new, old in pairs]


@pytest.mark.parametrize("form", ["scan", "unrolled"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.sampled
def test_mutants(form, masked):
    fused = 0
    for seed in range(MUTANTS):

        def cell(g, x, *rest, seed=seed):
            return lstm_under_a_gru(g, MutatingGraph(g, seed), x, rest[:-3], *rest[-3:])

        model, inputs = cell_model(form, cell, WIDTHS, 3, masked), feeds(3, 3, WIDTHS, masked)
        module = bridge.to_torch(model)
        assert_same(outputs_of(module, *inputs), run_onnx(model, *inputs), atol=1e-4)  # some grow to 1e3
        fused += "bridge.lstm" in module.code
    assert 0 < fused < MUTANTS
