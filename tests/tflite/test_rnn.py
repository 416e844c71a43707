"""Plain RNNs and SVDF, in float and hybrid, over several calls."""

import pytest

from tests.tflite.models import (
    RELU,
    TANH,
    check_both_ways,
    check_import,
    int8_weights,
    new_model,
    normal,
    options,
)

KINDS = pytest.mark.parametrize("kind", ["float", "symmetric", "asymmetric"])


def stored(graph, kind, *shape, seed):
    if kind == "float":
        return normal(*shape, seed=seed) / 2
    values, quantization = int8_weights(normal(*shape, seed=seed) / 2)
    return graph.constant(values, **quantization)


def cell(graph, kind, seed=0):
    weights = [stored(graph, kind, 4, size, seed=seed) for size in (5, 4)]
    return [*weights, normal(4, seed=seed), graph.tensor(shape=(2, 4), variable=True)]


def check(graph, kind, *shapes):
    calls = [[normal(*shape, seed=10 * call + i) for i, shape in enumerate(shapes)] for call in range(3)]
    # XNNPACK would round a hybrid export's inputs in its own way.
    (check_both_ways if kind == "float" else check_import)(graph.pack(), *calls, compute="int8")


@KINDS
def test_one_step(kind):
    graph = new_model()
    table = options("RNN", fusedActivationFunction=RELU, asymmetricQuantizeInputs=kind == "asymmetric")
    check(
        graph.returns(graph.op("RNN", [graph.input(shape=(2, 5)), *cell(graph, kind)], table)), kind, (2, 5)
    )


@KINDS
@pytest.mark.parametrize("time_major", [False, True])
def test_sequence(kind, time_major):
    graph, shape = new_model(), (3, 2, 5) if time_major else (2, 3, 5)
    table = options(
        "SequenceRNN",
        fusedActivationFunction=TANH,
        timeMajor=time_major,
        asymmetricQuantizeInputs=kind == "asymmetric",
    )
    inputs = [graph.input(shape=shape), *cell(graph, kind)]
    check(graph.returns(graph.op("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, table)), kind, shape)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("extra", "time_major"), [(None, False), ("weighted", False), ("backward", True)])
def test_bidirectional(extra, time_major, merged):
    graph = new_model()
    shape = (3, 2, 5) if time_major else (2, 3, 5)
    inputs = [graph.input(shape=shape), *cell(graph, "float"), *cell(graph, "float", seed=1)]
    inputs += [graph.input(shape=shape) if extra else None]
    inputs += [normal(4, 5, seed=seed) if extra == "weighted" else None for seed in (2, 3)]
    table = options(
        "BidirectionalSequenceRNN", fusedActivationFunction=TANH, mergeOutputs=merged, timeMajor=time_major
    )
    results = graph.op("BIDIRECTIONAL_SEQUENCE_RNN", inputs, table, ["float32"] * (2 - merged))
    check(graph.returns(*results), "float", *[shape] * (2 if extra else 1))


@KINDS
def test_svdf(kind):
    graph = new_model()
    inputs = [graph.input(shape=(2, 5)), stored(graph, kind, 6, 5, seed=0), stored(graph, kind, 6, 2, seed=1)]
    inputs += [normal(3), graph.tensor(shape=(2, 12), variable=True)]
    table = options(
        "SVDF", rank=2, fusedActivationFunction=RELU, asymmetricQuantizeInputs=kind == "asymmetric"
    )
    check(graph.returns(graph.op("SVDF", inputs, table)), kind, (2, 5))
