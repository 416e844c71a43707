"""Ops that find and count values."""

from typing import Literal

import torch

from bridge._builder import T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.graph.sizes import largest
from bridge._builder.operations.indexing import gather, unwrapped
from bridge._builder.operations.sorting import unique
from bridge._builder.operations.tensors import cast, full
from bridge.frontends.onnx.ops.table import op, op_in
from bridge.frontends.registry import Floats, Ints


@op
def Unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    """With an `axis`, the other axes must have fixed sizes."""
    x = T.reshape(x, [-1]) if axis is None else x
    return unique(x, axis or 0, by_value=bool(sorted), nans_are_equal=True)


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
