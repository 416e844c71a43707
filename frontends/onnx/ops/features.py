"""Ops that find and count values."""

from typing import Literal

import torch

from bridge._builder import T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.graph.sizes import largest, product
from bridge._builder.operations.indexing import gather, unwrapped
from bridge._builder.operations.tensors import as_value, cast, full, move_axis
from bridge.frontends.onnx.ops.table import op, op_in
from bridge.frontends.registry import Floats, Ints


def _sorting(keys: Value) -> Value:
    return T.sort(keys, dim=0, descending=False, stable=True)[1]


def _inverse(order: Value) -> Value:
    return T.scatter(order, 0, order, T.arange(order.shape[0]))


@op
def Unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    """With an `axis`, the other axes must have fixed sizes."""
    items = T.reshape(x, [-1]) if axis is None else move_axis(x, axis, 0)
    count = items.shape[0]
    rows, order = T.reshape(items, [count, product(items.shape[1:])]), T.arange(count)
    for column in reversed(range(rows.shape[1])):
        order = gather(order, 0, _sorting(gather(rows[:, column], 0, order)))
    this, previous = (gather(rows, 0, gather(order, 0, T.relu(T.arange(count) - back))) for back in (0, 1))
    differs = T.ne(this, previous) & (T.eq(this, this) | T.eq(previous, previous))  # NaNs are one value
    is_first = (T.sum(cast(differs, torch.int64), [1]) > 0) | T.eq(T.arange(count), 0)
    starts = T.nonzero(is_first)[:, 0]
    counts = T.cat([starts, as_value(count, torch.int64)[None]])[1:] - starts
    firsts = gather(order, 0, starts)
    groups = gather(T.cumsum(cast(is_first, torch.int64), 0) - 1, 0, _inverse(order))
    if not sorted:
        seen = _sorting(firsts)
        firsts, counts, groups = (
            gather(firsts, 0, seen),
            gather(counts, 0, seen),
            gather(_inverse(seen), 0, groups),
        )
    return gather(items, 0, firsts) if axis is None else gather(x, axis, firsts), firsts, groups, counts


@op
def TfIdfVectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: Literal["TF", "IDF", "TFIDF"],
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints,
    weights: Floats = (),
) -> Value:
    """For integers."""
    tokens, found = cast(x, torch.int64), []
    for n, (start, stop) in enumerate(
        zip(ngram_counts, [*ngram_counts[1:], len(pool_int64s)], strict=True), 1
    ):
        grams = T.reshape(literal(list(pool_int64s[start:stop]), torch.int64), [(stop - start) // n, n])
        total = full([*x.shape[:-1], grams.shape[0]], 0, torch.int64)
        for gap in (
            range(1, 2 + (max_skip_count if n > 1 else 0)) if min_gram_length <= n <= max_gram_length else ()
        ):
            at = T.arange(largest(x.shape[-1] - gap * (n - 1), 0))[:, None, None] + T.arange(n) * gap
            equal = T.sum(cast(T.eq(gather(tokens, -1, at), grams), torch.int64), [-1])
            total = total + T.sum(cast(T.eq(equal, n), torch.int64), [-2])
        found.append(total)
    counts = cast(T.cat(found, -1), torch.float32)
    counts = T.minimum(counts, 1.0) if mode == "IDF" else counts
    counts = counts * literal(list(weights), torch.float32) if weights and mode != "TF" else counts
    zeros = full([*x.shape[:-1], max(ngram_indexes) + 1], 0.0, torch.float32)
    return T.scatter_reduce(
        zeros, -1, T.broadcast_to(literal(list(ngram_indexes)), counts.shape), counts, "sum"
    )


@op_in("ai.onnx.ml")
def ArrayFeatureExtractor(x: Value, indices: Value) -> Value:
    return gather(x[None] if x.ndim == 1 else x, -1, T.reshape(unwrapped(indices), [-1]))


@op_in("ai.onnx.ml")
def Binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return cast((x if x.dtype.is_floating_point else cast(x, torch.float64)) > threshold, x.dtype)
