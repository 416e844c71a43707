"""Holds a model's fused and unfused conversions against its own runtime, and counts what was fused."""

import torch

import bridge
from bridge._runtime.control_flow import Scan, While
from tests.helpers import assert_same, count_calls, outputs_of

LSTM, GRU = torch.ops.bridge.lstm.default, torch.ops.bridge.gru.default
SIZES = [(1, 3), (4, 7)]  # batch and length


def loops_in(module):
    return sum(isinstance(part, Scan | While) for part in module.modules())


def census(module):
    return {"lstm": count_calls(module, LSTM), "gru": count_calls(module, GRU), "loops": loops_in(module)}


def calls_of(module, op):
    return [node for node in module.graph.nodes if node.target is op]


def check(model, run, calls, *, lstm=0, gru=0, loops=0, **options):
    """`run(*inputs)` gives the source's outputs for each of `calls`, in turn. Returns the fused module."""
    fused, unfused = (bridge.to_torch(model, fuse=fuse, **options) for fuse in (True, False))
    for inputs in calls:
        expected = run(*inputs)
        for module in (unfused, fused):
            assert_same(outputs_of(module, *inputs), expected, atol=1e-4, rtol=0)
    assert census(unfused)["lstm"] == census(unfused)["gru"] == 0
    assert census(fused) == {"lstm": lstm, "gru": gru, "loops": loops}, bridge.inspect(model, **options)
    return fused


def reasons(model, **options):
    """Why each recurrence was left unfused."""
    return [found.detail for found in bridge.inspect(model, **options).recurrences if not found.fused]
