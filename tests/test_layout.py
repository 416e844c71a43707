"""Each function runs on tensors for the expected values, and on the builder's values for the program."""

import pytest
import torch
import torch.nn.functional as F

from bridge._builder import Value
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.layout import cancel_transposes
from tests.helpers import count_calls
from tests.programs import program_of, weight

GENERATOR = torch.Generator().manual_seed(0)
KERNEL, CHANNELS, PLANE = (
    torch.randn(shape, generator=GENERATOR) for shape in ([4, 4, 1, 1], [4], [5, 1, 4])
)


def stored(x, tensor):
    return weight(tensor) if isinstance(x, Value) else tensor


def conv(x):
    y = torch.conv2d(torch.permute(x, [0, 3, 1, 2]), stored(x, KERNEL), None, [1, 1], [0, 0], [1, 1], 1)
    return torch.permute(y, [0, 2, 3, 1])


BETWEEN = {
    "activation": lambda y, x: torch.relu(y + stored(x, CHANNELS)),
    "broadcast weight": lambda y, x: y * stored(x, PLANE),
    "residual": lambda y, x: torch.where(y > 0, y, x) + conv(x * 2),
    "excitation": lambda y, x: y * torch.sigmoid(conv(torch.mean(y, [1, 2], True))),
    "pad and slice": lambda y, x: F.pad(y, [1, 0, 0, 2, 1, 0], value=1.5)[:, 1::2, :, :4],
    "concatenation": lambda y, x: torch.cat([y, torch.flip(y, [1])], 2),
    "one axis less": lambda y, x: torch.unsqueeze(torch.tanh(torch.select(y, 1, 2)), 1),
    "reduced axis": lambda y, x: torch.unsqueeze(torch.amax(y, [2]), 2),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_transposes_at_the_ends_remain(name):
    def model(x):
        return conv(BETWEEN[name](conv(x), x))

    module = to_module(cancel_transposes(program_of(model, x=[None, 5, None, 4])))
    x = torch.randn(2, 5, 3, 4)
    torch.testing.assert_close(module(x), model(x))
    assert count_calls(module, torch.permute) == 2 + (name == "residual")


def test_a_transpose_is_not_copied_into_each_branch_of_a_fork():
    def model(x):
        y = conv(x)
        return [torch.softmax(y[:, i:], -1) for i in range(3)]

    assert count_calls(to_module(cancel_transposes(program_of(model, x=[2, 5, 3, 4]))), torch.permute) == 2
