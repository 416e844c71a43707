"""Holds a compiled module against the eager one, and sees that the native function gave its results."""

from contextlib import suppress

import pytest
import torch

import bridge
from bridge._builder.graph.constants import from_source
from bridge._native import versions
from tests.calls import module_of
from tests.native.machines import machine_for

TOLERANCE = 1e-5  # of an element, and of its tensor's largest finite magnitude


def whole(*shape, dtype=torch.float32, most=3):
    """Numbers whose sums and products are exact in any order."""
    return torch.randint(-most, most + 1, shape).to(dtype)


def stored(tensor):
    return from_source(tensor, "weight")


def listed(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def assert_matches(actual, expected, tolerance=TOLERANCE):
    """Floats to the tolerance, with NaN and infinities in the same places. Integers exactly."""
    assert len(actual) == len(expected)
    for i, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"result {i}"
        relative = absolute = 0.0
        if want.is_floating_point() or want.is_complex():
            relative = tolerance and max(tolerance, 2 * torch.finfo(want.dtype).eps * (want.itemsize == 2))
            got, want = (y.to(torch.complex128 if y.is_complex() else torch.float64) for y in (got, want))
            absolute = relative * max(want[want.isfinite()].abs().tolist(), default=0.0)
        torch.testing.assert_close(
            got,
            want,
            rtol=relative,
            atol=absolute,
            equal_nan=True,
            msg=lambda text, i=i: f"result {i}: {text}",
        )


def natively(fast, inputs, calls, in_torch=()):
    """The results of one call. `in_torch` names all that may run there, unless it is None."""
    given = [x.clone() for x in inputs]
    results = listed(fast(*given))
    assert calls, fast
    call = calls.pop()
    assert not call.failed, "a check failed, and torch gave the results"
    assert in_torch is None or {name for name, _ in call.plan.torch_calls} == set(in_torch), fast
    assert_matches(given, inputs, 0)
    return results, call.plan


def check_module(module, *calls, seed=0, in_torch=(), tolerance=TOLERANCE):
    """Each call is a list of inputs. State carries on from one to the next. Returns the last plan."""
    with machine_for(seed) as made, torch.no_grad():
        fast = bridge.compile(module)
        for inputs in ([torch.as_tensor(x) for x in call] for call in calls):
            results, plan = natively(fast, inputs, made, in_torch)
            assert_matches(results, listed(module(*inputs)), tolerance)
    return plan


def check_sizes(module, dims, example, *others, seed=0, in_torch=(), tolerance=TOLERANCE):
    """One function with these `dims`, compiled at the example. Returns which of the others it took.

    Where the module fails, it may give only what a function for those sizes alone gives.
    """

    def compiled(inputs, dims=None):
        return versions.compiled(module, versions.signature_of(inputs, {}), (inputs, {}), dims).function

    def outcome(function, *inputs):
        with suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError):
            return function(*inputs)

    calls, taken = [[torch.as_tensor(x).contiguous() for x in call] for call in (example, *others)], []
    with machine_for(seed), torch.no_grad():
        if outcome(module, *calls[0]) is None:
            pytest.skip("the module refuses the example")
        function = compiled(calls[0], dims)
        left = function.plan.torch_calls
        assert in_torch is None or {name for name, _ in left} == set(in_torch), left
        for inputs in calls:
            taken.append(function.takes(inputs))
            if taken[-1] and (expected := outcome(module, *inputs)) is not None:
                assert_matches(function(inputs), listed(expected), tolerance)
            elif (actual := outcome(function, inputs)) is not None:
                assert_matches(actual, compiled(inputs)(inputs), tolerance)
    assert taken[0]
    return taken[1:]


def check(function, *inputs, **options):
    """`function` records calls."""
    return check_module(module_of(function, inputs), inputs, **options)


def check_together(cases, **options):
    """Each case is a function and its inputs. One program compiles sooner than several."""

    def function(*params):
        pending = iter(params)
        return [y for case, *inputs in cases for y in case(*(next(pending) for _ in inputs))]

    return check(function, *(x for _, *inputs in cases for x in inputs), **options)


def check_refused(module, good, *bad, seed=0):
    """The native function stops at each of the `bad` inputs, and the caller gets the eager module's error."""
    with machine_for(seed) as made, torch.no_grad():
        fast = bridge.compile(module)
        for inputs in bad:
            with pytest.raises((RuntimeError, IndexError)) as eager:
                module(*inputs)
            with pytest.raises(eager.type) as compiled:
                fast(*inputs)
            assert str(compiled.value) == str(eager.value) and made.pop().failed
        if good is not None:
            assert_matches(natively(fast, good, made)[0], listed(module(*good)))
