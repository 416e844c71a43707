"""Gathers and scatters, and the indices and windows that must never reach memory."""

import operator

import pytest
import torch

import bridge
from bridge._builder import F, T, call
from bridge._builder.graph.constants import literal
from bridge._builder.operations import indexing
from bridge._builder.operations.tensors import require
from bridge._runtime.quantization import dequantize
from tests.calls import module_of
from tests.native.checks import check, check_refused, stored, whole
from tests.native.machines import machine_for, seeds

WRAPPING = {
    "rows": lambda x, i: indexing.gather(x, 0, i),
    "columns": lambda x, i: indexing.gather(T.permute(x, [1, 0]), 1, i),
    "elements": lambda x, i: call(operator.getitem, x, [i, literal([1, 0, 2])]),
    "a stored table": lambda x, i: indexing.gather(stored(whole(5, 3)), 0, i),
    "an even table": lambda x, i: indexing.gather(T.broadcast_to(x[:1], x.shape), 0, i),
    "put rows": lambda x, i: T.index_put(x, [i[0]], x[:3] + 9.0),
    "put elements": lambda x, i: T.index_put(x, [i, literal([1, 0, 2])], x[:2] + 9.0),
}
NOT_WRAPPING = {
    "gather": lambda x, i: T.gather(x, 0, i),
    "gather in rows": lambda x, i: T.gather(T.permute(x, [1, 0]), -1, i),
    "scatter": lambda x, i: T.scatter(x, 0, i, x + 9.0),
    **{
        f"scatter {how}": lambda x, i, how=how: T.scatter_reduce(T.permute(x, [1, 0]), 1, i, x + 2.0, how)
        for how in ("sum", "prod", "amax", "amin")
    },
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*WRAPPING, *NOT_WRAPPING])))
def test_a_bad_index_stops_the_function(seed, name):
    x, wraps = torch.arange(15.0).reshape(5, 3), name in WRAPPING

    def indices(number):
        return torch.tensor([[4, number, 4], [0, 2, 1]])

    module = module_of((WRAPPING | NOT_WRAPPING)[name], [x, indices(0)])
    bad = ([x, indices(number)] for number in (5, -6 if wraps else -1, 2**62, -(2**63)))
    check_refused(module, [x, indices(-5 if wraps else 4)], *bad, seed=seed)


def test_a_constant_index_is_checked_too():
    x = whole(5, 3)
    check_refused(module_of(lambda x: call(operator.getitem, x, [literal([0, 5])]), [x]), None, [x])
    # This one is too large to be folded, so it is a constant only to the compiler.
    module = module_of(
        lambda x: call(operator.getitem, x, [T.broadcast_to(literal([0, 5]), [2**17, 2])]), [x]
    )
    check_refused(module, None, [x])


@seeds(3)
def test_rows_of_a_quantised_table(seed):
    def function(picks):
        table, scales = stored(whole(9, 19, dtype=torch.int8, most=127)), map(torch.rand, [(), (9, 1), (19,)])
        return [indexing.gather(call(dequantize, table, stored(scale)), 0, picks) for scale in scales]

    check(function, torch.randint(-9, 9, (2, 5)), seed=seed)


def test_an_assertion_stops_the_function():
    def function(x):
        require(T.sum(x, [0]) > 0.0, "the sum is not positive")
        return x * 2.0

    check_refused(module_of(function, [x := torch.ones(3)]), [x], [-x], [x * torch.nan])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.conv1d(x, stored(whole(2, 2, 3)), None, [1], [0], [-1], 1),
        lambda x: F.conv1d(x, stored(whole(2, 2, 3)), None, [1], [-1], [1], 1),
        lambda x: F.conv1d(x, stored(whole(3, 1, 3)), None, [1], [0], [1], 2),
        lambda x: F.conv1d(x, stored(whole(2, 2, 3)), stored(whole(3)), [1], [0], [1], 1),
        lambda x: F.max_pool1d(x, [3], [1], [0], [-2]),
        lambda x: T.index_put(x, [literal([0])], x[..., :3]),
        lambda x: T.scatter(x, 2, literal([[[0, 1, 2]]]), x[..., :2]),
    ],
)
def test_what_torch_refuses_is_not_computed(function):
    module = module_of(function, [x := whole(1, 2, 8)])
    with machine_for(1), pytest.raises(RuntimeError):
        bridge.compile(module)(x)
