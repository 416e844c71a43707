"""Layers after a size that depends on values run natively too."""

import operator

import pytest
import torch

import bridge
from bridge._builder import F, T, call
from bridge._builder.operations.tensors import cast
from bridge._native import stages
from tests.calls import module_of
from tests.native.checks import stored, whole

FILTERS, WEIGHTS = whole(6, 4, 3), whole(20, 4)


def stretched(x, length):
    """Its result is as long as `length` says."""
    steps = call(torch.Tensor.item, length)
    frames = x[..., :1] * cast(T.arange(steps), x.dtype)
    return T.reshape(F.conv1d(frames, stored(FILTERS), None, [1], [0], [1], 1), [-1, steps - 2])


def chosen(x, length):
    rows = T.permute(x[0], [1, 0])
    picks = T.nonzero(T.arange(rows.shape[0]) < length)[:, 0]
    return F.linear(call(operator.getitem, rows, [picks]), stored(WEIGHTS)) * 2.0


@pytest.mark.parametrize("model", [stretched, chosen])
def test_one_function_serves_every_length(model, monkeypatch):
    module = module_of(model, [x := whole(1, 4, 50), torch.tensor(5)])
    monkeypatch.setattr(stages, "to_function", lambda *_: None)  # so that torch cannot run the stage
    monkeypatch.setattr(stages, "_MOST_FUNCTIONS", 1)
    fast = bridge.compile(module)
    for length in map(torch.tensor, (5, 3, 40, 17)):
        assert fast(x, length).equal(module(x, length))
    assert "when a call has found their sizes" in str(fast)


def test_lengths_that_the_function_does_not_take():
    x = whole(1, 4, 50)
    empty, short = (module_of(model, [x, torch.tensor(5)]) for model in (chosen, stretched))
    fast = bridge.compile(empty)
    assert [fast(x, torch.tensor(n)).shape for n in (4, 0)] == [(4, 20), (0, 20)]
    fast = bridge.compile(short)
    for length in map(torch.tensor, (2, -1)):
        with pytest.raises(RuntimeError) as eager:
            short(x, length)
        with pytest.raises(RuntimeError) as compiled:
            fast(x, length)
        assert str(compiled.value) == str(eager.value)
    assert fast(x, torch.tensor(9)).equal(short(x, torch.tensor(9)))
