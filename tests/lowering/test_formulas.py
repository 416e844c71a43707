"""The formulas for a result's sizes, against the shapes that torch computes."""

import operator
import random

import pytest
import torch

from bridge._builder import F, T, call
from bridge._builder.graph import scope
from bridge._builder.programs.emit import to_module
from bridge._builder.vocabulary.formulas import estimate, result_sizes
from tests.programs import program_of


def indices_like(x):
    return T.full(x.shape, 0)


# Each takes two tensors of three dynamic sizes.
CALLS = {
    "slices": lambda x, y: x[2:, -3:4, 1:-1:2],
    "slices by sizes": lambda x, y: x[y.shape[0] - 2 :, : y.shape[1] - 2, y.shape[0] : -y.shape[2] : 3],
    "backward slices": lambda x, y: x[::-2, y.shape[0] :: -1, : y.shape[1] - 3 : -1],
    "broadcast": lambda x, y: T.where(x > 0.0, y[:, :1], y[..., :1] + x[:1]),
    "indices": lambda x, y: call(operator.getitem, x, [slice(None), indices_like(x[0]), indices_like(y[0])]),
    "reshape": lambda x, y: T.reshape(x, [y.shape[0], -1]),
    "reshape by a size that may be -1": lambda x, y: T.reshape(x, [y.shape[0] - 2, x.shape[1]]),
    "crop": lambda x, y: F.pad(x, [-1, y.shape[0] - 2]),
    "matmul": lambda x, y: x[..., :1] @ y[:, :1],
    "convolution": lambda x, y: F.conv1d(x, y, None, [2], [1], [2], 1),
    "chain": lambda x, y: T.cat([F.conv1d(x[1:], y, None, [1], [0], [1], 1)] * 2, 2)[..., 1::3],
}


@pytest.mark.parametrize("name", CALLS)
def test_formulas_give_the_real_shape(name):
    program = program_of(CALLS[name], x=[None] * 3, y=[None] * 3)
    module, draw, runs = to_module(program), random.Random(0), 0
    for _ in range(200):
        shapes = [[draw.choice((0, 1, 1, 2, 2, 3, 7)) for _ in range(3)] for _ in range(2)]
        try:
            shape = module(*map(torch.zeros, shapes)).shape
        except (RuntimeError, IndexError):
            continue
        if "conv" in module.code and not shapes[0][1]:
            continue  # with no input channels, torch drops the output's too
        known = dict(
            zip((dim for x in program.inputs for dim in x.shape), [*shapes[0], *shapes[1]], strict=True)
        )
        with scope.reopened(program.body.scope):
            assert [estimate(dim, known, of_data=99) for dim in program.outputs[0].shape] == list(shape), (
                shapes
            )
        runs += 1
    assert runs > 5


def test_only_the_call_can_tell_how_many_elements_are_not_zero():
    program = program_of(T.nonzero, x=[None, 4])
    assert result_sizes(program.outputs[0]) == [None, 2]
