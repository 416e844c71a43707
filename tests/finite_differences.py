"""Holds a module's gradients against central differences in float64."""

import copy

import numpy as np
import torch

import bridge
from bridge._runtime.control_flow import While

_STEP, _JITTER = 1e-6, 1e-3


def assert_gradients(module, inputs, fixed=(), singular=False):
    """Along one seeded direction through every parameter and every float input not at a `fixed` position.

    The point is moved a little first, off any tie or kink. At the inputs themselves and at zeros, finite
    outputs must have finite gradients, unless the op is `singular` there.
    """
    module, generator = copy.deepcopy(module).double(), torch.Generator().manual_seed(0)
    inputs = [torch.from_numpy(np.array(x)) for x in inputs]
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    free = [x.requires_grad_() for i, x in enumerate(inputs) if x.is_floating_point() and i not in fixed]
    leaves = [*free, *(weight.requires_grad_() for weight in module.parameters())]

    def draws(tensors):
        return [torch.rand(x.shape, dtype=x.dtype, generator=generator) for x in tensors]

    def outputs():
        bridge.reset_state(module)
        results = module(*inputs)
        return [y for y in (results if isinstance(results, tuple) else [results]) if y.is_floating_point()]

    def total(results, weights):
        return sum((y * weight).sum() for y, weight in zip(results, weights, strict=True))

    def gradients(loss):
        if not getattr(loss, "requires_grad", False):
            return list(map(torch.zeros_like, leaves))
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    def move(tensors, direction, distance):
        for x, step in zip(tensors, direction, strict=True):
            x.data += step * distance

    def assert_finite():
        results = outputs()
        if not singular and all(y.isfinite().all() for y in results):
            assert all(slope.isfinite().all() for slope in gradients(total(results, draws(results))))

    if not leaves:
        return
    assert_finite()
    move(leaves, draws(leaves), _JITTER)
    results, direction = outputs(), [step - 0.5 for step in draws(leaves)]
    if all(y.isfinite().all() for y in results):
        weights, ends = draws(results), []
        slope = total(gradients(total(results, weights)), direction)
        for distance in (_STEP, -2 * _STEP):
            move(leaves, direction, distance)
            with torch.no_grad():
                ends.append([y.clone() for y in outputs()])
        change = total([after - before for after, before in zip(*ends, strict=True)], weights)
        np.testing.assert_allclose(float(slope), float(change) / (2 * _STEP), rtol=1e-5, atol=1e-6)
    if not any(isinstance(part, While) for part in module.modules()):  # it might never end
        for x in free:
            x.data.zero_()
        assert_finite()
