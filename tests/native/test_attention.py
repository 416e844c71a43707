"""Attention in blocks, at sizes far below those for which it is meant."""

from unittest.mock import Mock

import pytest
import torch

from bridge._builder import F, T
from bridge._native import attention
from tests.calls import module_of
from tests.native.checks import check, check_sizes


@pytest.fixture
def looped(monkeypatch):
    for name, value in {
        "LEAST_SCORES": 1,
        "LEAST_HEAD_SCORES": 1,
        "BLOCK_SCORES": 100,
        "LEAST_ROWS": 2,
    }.items():
        monkeypatch.setattr(attention, f"_{name}", value)
    monkeypatch.setattr(attention, "_looped", spy := Mock(wraps=attention._looped))
    return spy


def masked(q, k, v, mask):
    weights = T.softmax(q @ T.permute(k, [0, 1, 3, 2]) * 0.3 + mask, -1)
    return T.where(T.isnan(weights), 0.0, weights) @ v


@pytest.mark.parametrize(
    ("rows", "key_heads", "mask"),
    [(12, 3, (2, 1, 12, 20)), (13, 3, (20,)), (8, 1, (3, 8, 1)), (4, 3, (2, 3, 4, 20))],
)
def test_blocks_of_heads_and_rows(rows, key_heads, mask, looped):
    q, k, v = torch.randn(2, 3, rows, 5), torch.randn(2, key_heads, 20, 5), torch.randn(1, key_heads, 20, 7)
    check(masked, q, k, v, torch.randn(mask).where(torch.rand(mask) < 0.7, -torch.inf))
    looped.assert_called_once()


def test_a_dynamic_batch(looped):
    def causal(x):
        return F.scaled_dot_product_attention(x, x * 2.0, x + 1.0, None, is_causal=True, scale=None)

    calls = [[torch.randn(batch, 2, 12, 4)] for batch in (3, 1, 5)]
    assert all(check_sizes(module_of(causal, calls[0], (0,)), [("batch", 2, 12, 4)], *calls))
    looped.assert_called_once()


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k: T.softmax(q @ k, -2) @ k,
        lambda q, k: T.softmax(q @ q, -1) @ k,
        lambda q, k: (T.softmax(q @ k, -1) + k) @ k,
        lambda q, k: [(weights := T.softmax(q @ k, -1)) @ k, weights],
    ],
)
def test_rows_that_meet_or_are_read_again_stay_whole(function, looped):
    check(function, torch.randn(2, 12, 12), torch.randn(2, 12, 12))
    looped.assert_not_called()
