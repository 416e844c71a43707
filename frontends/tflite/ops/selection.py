"""Ops that choose some of their input: distinct values, the best boxes, and random classes."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import T, Value
from bridge._builder.formats import tf_semantics as tf
from bridge._builder.graph.sizes import largest
from bridge._builder.operations import sorting
from bridge._builder.operations.boxes import suppress, with_length
from bridge._builder.operations.tensors import as_value, cast
from bridge.frontends.registry import SizeArg
from bridge.frontends.tflite.ops.table import op
from bridge.frontends.tflite.storage import dtype_of


@op
def UNIQUE(x: Value, *, idx_out_type: int = 0, _outputs: Sequence[Any]) -> Sequence[Value]:
    y, _, numbers, _ = sorting.unique(tf.ranked(x, 1), 0, by_value=False, nans_are_equal=False)
    return y, cast(numbers, dtype_of(_outputs[1]))


@op
def NON_MAX_SUPPRESSION_V5(
    boxes: Value, scores: Value, most: SizeArg, threshold: Value, lowest: Value, sigma: Value | None = None
) -> Sequence[Value]:
    """Boxes of exactly equal score may come in another order."""
    tf.require_natural(most, "the number of boxes to keep is negative")
    limit, length = as_value(most, torch.int64), largest(most, 0)
    picks, picked = suppress(boxes, scores, limit, lambda overlap: overlap >= threshold, lowest, sigma)
    count = T.sum(cast(picks >= 0, torch.int32), [0])
    indices = with_length(cast(T.relu(picks), torch.int32), length)
    return (indices, count) if sigma is None else (indices, with_length(picked, length), count)


op.add("NON_MAX_SUPPRESSION_V4", NON_MAX_SUPPRESSION_V5)


@op
def MULTINOMIAL(
    logits: Value, count: SizeArg, *, seed: int = 0, seed2: int = 0, _outputs: Sequence[Any]
) -> Value:
    """The numbers come from torch's generator, whatever the seeds."""
    return tf.multinomial(logits, count, dtype_of(_outputs[0]))
