"""Gradients of random calls, and their comparison with autograd through the reference in float64."""

import itertools

import torch
from torch.utils import _pytree as pytree

from bridge._calls import LstmCall
from bridge._runtime import reference
from tests.cpu_kernels.cases import TOLERANCE, distance, expectation, map_tensors, random_call, run


def widened(call):
    return map_tensors(lambda t: t.double() if t.is_floating_point() else t, call)


def floats_of(call):
    return [t for t in pytree.tree_leaves(call) if isinstance(t, torch.Tensor) and t.is_floating_point()]


def through_the_reference(call):
    return (reference.lstm if isinstance(call, LstmCall) else reference.gru)(call)


def gradients(forward, call, prepare=lambda grad: grad):
    """Of every float tensor of the call. Each result is weighted by values that any dtype holds exactly."""
    call = map_tensors(lambda t: t.detach().requires_grad_(t.is_floating_point()), call)
    results, generator = forward(call), torch.Generator().manual_seed(0)
    weights = [prepare((torch.randint(-8, 9, r.shape, generator=generator) / 8).to(r)) for r in results]
    return torch.autograd.grad(results, floats_of(call), weights, materialize_grads=True)


def expected_gradients(call):
    return gradients(through_the_reference, widened(call))


def check_random_gradients(op, seed, prepare=lambda call: call, **fixed):
    """Draws until float32 can be expected to follow float64, as autograd shows, then checks the kernel."""
    for attempt in itertools.count():
        call = prepare(random_call(op, 1000 * seed + attempt, **fixed))
        if call.compute == "float" or not expectation(call)[1].any():
            expected = expected_gradients(call)
            if distance(gradients(through_the_reference, call), expected) < TOLERANCE / 10:
                assert distance(gradients(run, call), expected) < TOLERANCE, f"{op}, seed {seed}"
                return
        assert attempt < 50
