"""Random calls with every option of the LSTM and the GRU, against the reference in float64."""

import itertools

import pytest
import torch

import bridge
from bridge._builder import Block, Constant, Kind
from bridge._builder.graph import scope
from bridge._builder.operations import recurrent
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, placeholder
from bridge._runtime import recurrent_ops
from bridge._runtime.signature import Port, Signature
from tests.cpu_kernels import cases
from tests.native.checks import check_sizes, natively
from tests.native.machines import machine_for, seeds

ROWS, STEPS = {1: "batch"}, {0: "steps", 1: "batch"}
FREE = {"x": STEPS, "h0": ROWS, "c0": ROWS, "lengths": {0: "batch"}, "mask": STEPS}  # dynamic axes


def _module_of(op, call):
    given = {name: x for name in FREE if (x := getattr(call, name, None)) is not None}

    def function(*params):
        arguments = cases.map_tensors(lambda weight: Constant(weight, "weight", Kind.STORED), call)
        return recurrent.record(op, arguments._replace(**dict(zip(given, params, strict=True))))

    dims = [tuple(FREE[name].get(axis, n) for axis, n in enumerate(x.shape)) for name, x in given.items()]
    with scope.program_scope():
        ports = [Port(name, x.dtype, d) for (name, x), d in zip(given.items(), dims, strict=True)]
        results = function(*(params := list(map(placeholder, ports))))
        signature = Signature(tuple(ports), tuple(f"y{i}" for i in range(len(results))))
        return to_module(Program(signature, Block(params, results))), list(given.values()), dims


def _check(name, seed, prepare=lambda call: call, **fixed):
    """Draws until float32 can be expected to follow float64, as plain torch shows."""
    for attempt in itertools.count(1000 * seed):
        call = prepare(cases.random_call(name, attempt, **fixed))
        expected, near_tie = cases.expectation(call)

        def error(results, expected=expected, rows=~near_tie):
            return cases.distance([y[:, rows] for y in results], [y[:, rows] for y in expected])

        if not near_tie.all() and error(cases.run(call, "reference")) < cases.TOLERANCE / 10:
            module, inputs, _ = _module_of(getattr(recurrent_ops, name), call)
            with machine_for(seed) as calls, torch.no_grad():
                assert error(natively(bridge.compile(module), inputs, calls)[0]) < cases.TOLERANCE
            return


@seeds(14)
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_random_options(name, seed):
    _check(name, seed)


@seeds(2)
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_random_options_at_dynamic_sizes(name, seed):
    call = cases.random_call(name, seed, steps=5, batch=14, weights="float", compute="float")
    module, inputs, dims = _module_of(getattr(recurrent_ops, name), call)

    def first(steps, batch):
        cuts = ([slice({"steps": steps, "batch": batch}.get(n)) for n in shape] for shape in dims)
        parts = (x[tuple(cut)] for x, cut in zip(inputs, cuts, strict=True))
        return [x.clamp(max=steps) if x.ndim == 1 else x for x in parts]

    others = [first(1 + batch % 5, batch) for batch in range(1, 14)]
    assert all(check_sizes(module, dims, inputs, *others, seed=seed, tolerance=cases.TOLERANCE))


@seeds(3)
def test_a_stream_on_int8_weights(seed):
    _check("lstm", seed, batch=1, steps=2, inputs=65, hidden=48, weights="int8", compute="float")


@seeds(3)
def test_a_nan_stays_in_its_own_row(seed):
    def spoiled(call):
        call.x[1, 0, 0] = torch.nan
        return call

    _check("lstm", seed, spoiled, batch=3, steps=3, hidden=17, activations="sigmoid tanh tanh")
