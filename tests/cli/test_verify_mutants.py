"""A seeded sample of the mutation test. `benchmarks/verify_mutants.py` runs it on a folder of models."""

import numpy as np
import pytest

import bridge
from tests.cli.mutants import KINDS, Mutant, mutants_of, mutated, survivor, sweep
from tests.onnx_models import normal, parse

CONFIDENT = """g (float[n, 2, 6, 6] x) => (y) {
    a = Conv<pads = [0, 0, 1, 1]>(x, first, shift) b = BatchNormalization(a, gain, shift, shift, gain)
    c = Relu(b) d = Conv<pads = [1, 1, 1, 1]>(c, second) e = Add(d, c) f = GlobalAveragePool(e)
    g = Flatten(f) z = Gemm(g, head, biases) y = Softmax(z) }"""
RECURRENT = """g (float[t, n, 3] x, int32[n] lengths, float[1, n, 4] start) => (y) {
    a = LSTM<hidden_size = 4>(x, w, r, b, lengths) steps = Squeeze(a, axis)
    all, h = GRU<hidden_size = 4>(steps, u, v, , , start)
    both = Concat<axis = 2>(h, start) z = MatMul(both, head) y = Sigmoid(z) }"""


def confident():
    weights = {"first": normal(4, 2, 2, 2), "second": normal(4, 4, 3, 3) / 6, "head": normal(4, 4)}
    vectors = {"shift": normal(4), "gain": 0.1 + normal(4) ** 2 / 10, "biases": np.float32([30, 0, 1, 2])}
    return parse(CONFIDENT, **weights, **vectors), [normal(2, 2, 6, 6)]


def recurrent():
    cells = {
        "w": normal(1, 16, 3),
        "r": normal(1, 16, 4),
        "u": normal(1, 12, 4),
        "v": normal(1, 12, 4, seed=1),
    }
    model = parse(RECURRENT, b=normal(1, 32), head=normal(8, 2), axis=np.int64([1]), **cells)
    return model, [normal(5, 2, 3), np.int32([5, 2]), normal(1, 2, 4)]


def test_every_kind_of_mutant_is_caught():
    verdicts = []
    for source, example in (confident(), recurrent()):
        alarm, found = sweep(source, bridge.to_torch(source), example, most=2)
        assert alarm is None
        verdicts += found
    assert {verdict.mutant.kind for verdict in verdicts} == set(KINDS)
    assert [verdict for verdict in verdicts if verdict.outcome != "caught"] == []


def test_the_sweep_agrees_with_verify_itself():
    source, example = recurrent()
    module = bridge.to_torch(source)
    for mutant in mutants_of(module, example, most=1)[::3]:
        with mutated(module, mutant):
            assert not bridge.verify(source, module).ok
    assert bridge.verify(source, module).ok


@pytest.mark.parametrize(("last", "equivalent"), [("LpNormalization", True), ("Tanh", False)])
def test_a_mutant_is_equivalent_only_if_float64_shows_no_change(last, equivalent):
    module = bridge.to_torch(
        parse(f"g (float[2, 3] x) => (y) {{ z = MatMul(x, w) y = {last}(z) }}", w=normal(3, 4))
    )
    verdict = survivor(module, Mutant("weight 5 percent too large", "", "linear"), [normal(2, 3)])
    assert verdict.outcome == ("equivalent" if equivalent else "missed")
