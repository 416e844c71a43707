"""The error bounds that docs/cpu-kernels.md states."""

import pytest
import torch
import torch.nn.functional as F

from bridge._calls import ACTIVATION_ARITY, LstmCall
from tests.cpu_kernels.cases import FUNCTIONS, run

RELATIVE_ERROR = 3e-7
FLOOR = 2e-38  # results below the smallest normal float may be zero


def activate(name, values):
    """With open gates and no weights, the final cell state is the candidate function of its bias."""
    rows = 4 * len(values)
    call = LstmCall(
        torch.zeros(1, 1, 1),
        [torch.zeros(rows, 1)],
        [torch.zeros(rows, 1)],
        [torch.cat([torch.zeros(2 * len(values)), values, torch.zeros(len(values))])],
        w_proj=[torch.zeros(1, len(values))],  # keeps w_hh narrow
        activations=f"affine(0,1) {name} tanh",
    )
    return run(call)[2].flatten()


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("sigmoid", torch.sigmoid),
        ("tanh", torch.tanh),
        ("elu(1)", F.elu),
        ("softplus", lambda x: F.softplus(x, threshold=700)),
    ],
)
def test_error_bound(name, exact):
    every_scale = torch.arange(0, 0x7F800000, 20011, dtype=torch.int32).view(torch.float32)
    values = torch.cat(
        [every_scale, -every_scale, torch.linspace(-3, 3, 100_001), torch.linspace(-90, 90, 50_001)]
    )
    expected = exact(values.double())
    assert ((activate(name, values) - expected).abs() <= RELATIVE_ERROR * expected.abs() + FLOOR).all()


@pytest.mark.parametrize(("name", "limits"), [("sigmoid", [0, 0, 0.5, 1, 1]), ("tanh", [-1, -1, 0, 1, 1])])
def test_saturation_is_exact(name, limits):
    assert activate(name, torch.tensor([-torch.inf, -200, 0, 20, torch.inf])).tolist() == limits


def test_random_variants_draw_on_every_function():
    assert {function.split("(")[0] for function in FUNCTIONS} == set(ACTIVATION_ARITY)
