"""Random calls with every option of the LSTM and the GRU, against the reference in float64."""

import itertools

import pytest
import torch

import bridge
from bridge._builder import Constant, Kind
from bridge._builder.operations import recurrent
from bridge._runtime import recurrent_ops
from tests.calls import module_of
from tests.cpu_kernels import cases
from tests.native.checks import natively
from tests.native.machines import machine_for, seeds

INPUTS = ("x", "h0", "c0", "lengths", "mask")


def _module_of(op, call):
    given = {name: x for name in INPUTS if (x := getattr(call, name, None)) is not None}

    def function(*params):
        arguments = cases.map_tensors(lambda weight: Constant(weight, "weight", Kind.STORED), call)
        return recurrent.record(op, arguments._replace(**dict(zip(given, params, strict=True))))

    return module_of(function, list(given.values())), list(given.values())


def _check(name, seed, prepare=lambda call: call, **fixed):
    """Draws until float32 can be expected to follow float64, as plain torch shows."""
    for attempt in itertools.count(1000 * seed):
        call = prepare(cases.random_call(name, attempt, **fixed))
        expected, near_tie = cases.expectation(call)

        def error(results, expected=expected, rows=~near_tie):
            return cases.distance([y[:, rows] for y in results], [y[:, rows] for y in expected])

        if not near_tie.all() and error(cases.run(call, "reference")) < cases.TOLERANCE / 10:
            module, inputs = _module_of(getattr(recurrent_ops, name), call)
            with machine_for(seed) as calls, torch.no_grad():
                assert error(natively(bridge.compile(module), inputs, calls)[0]) < cases.TOLERANCE
            return


@seeds(14)
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_random_options(name, seed):
    _check(name, seed)


@seeds(3)
def test_a_stream_on_int8_weights(seed):
    _check("lstm", seed, batch=1, steps=2, inputs=65, hidden=48, weights="int8", compute="float")


@seeds(3)
def test_a_nan_stays_in_its_own_row(seed):
    def spoiled(call):
        call.x[1, 0, 0] = torch.nan
        return call

    _check("lstm", seed, spoiled, batch=3, steps=3, hidden=17, activations="sigmoid tanh tanh")
