"""Ops that choose among boxes."""

from collections.abc import Sequence

import torch

from bridge._builder import Dim, T, Value
from bridge._builder.formats.tf_semantics import ranked, require_natural
from bridge._builder.graph.sizes import largest, smallest
from bridge._builder.operations import windows
from bridge._builder.operations.boxes import suppress, with_length
from bridge._builder.operations.indexing import require_all, top_k
from bridge._builder.operations.tensors import as_value, cast, move_axis, to_sizes
from bridge.frontends.registry import SizeArg
from bridge.frontends.tf.ops.table import op


def _suppress(
    boxes: Value, scores: Value, most: Dim, threshold: Value, lowest: Value, sigma: Value | None = None
) -> tuple[Value, Value]:
    require_natural(most, "the number of boxes to keep is negative")
    require_all((threshold >= 0.0) & (threshold <= 1.0), "the threshold of overlap is not from 0 to 1")
    threshold, lowest = cast(threshold, scores.dtype), cast(lowest, scores.dtype)
    if sigma is not None:  # soft suppression drops nothing for its overlap
        threshold = T.where(sigma > 0.0, torch.inf, threshold)
    limit = as_value(most, torch.int64)
    return suppress(boxes, scores, limit, lambda overlap: overlap > threshold, lowest, sigma)


@op.also(*(f"NonMaxSuppression{version}" for version in ("", "V2", "V3", "V4")))
def NonMaxSuppressionV5(
    boxes: Value,
    scores: Value,
    most: SizeArg,
    iou_threshold: Value | float,
    lowest: Value | float = -torch.inf,
    sigma: Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> Sequence[Value]:
    """A loop over the boxes that it keeps, which `torch.compile` leaves to Python."""
    threshold, least = (as_value(limit, scores.dtype) for limit in (iou_threshold, lowest))
    picks, picked = _suppress(ranked(boxes, 2), ranked(scores, 1), most, threshold, least, sigma)
    count = T.sum(cast(picks >= 0, torch.int32), [0])
    length = largest(most if pad_to_max_output_size else to_sizes(count)[0], 0)
    picks = with_length(cast(T.relu(picks), torch.int32), length)
    return (picks, count) if sigma is None else (picks, with_length(picked, length), count)  # V5 has a sigma


@op
def CombinedNonMaxSuppression(
    boxes: Value,
    scores: Value,
    most: SizeArg,
    total: SizeArg,
    threshold: Value,
    lowest: Value,
    *,
    pad_per_class: bool,
    clip_boxes: bool,
) -> Sequence[Value]:
    """Boxes of exactly equal score may come in another order."""
    boxes, scores = move_axis(ranked(boxes, 4), 2, 1), move_axis(ranked(scores, 3), 2, 1)
    (batch, classes, count), kinds = scores.shape, boxes.shape[1]
    total = largest(smallest(total, most * classes) if pad_per_class else total, 0)
    picks, picked = _suppress(boxes, scores, most, threshold, lowest)
    steps = picks.shape[2]
    picks, picked = (
        with_length(T.reshape(x, [batch, classes * steps]), largest(classes * steps, total), fill)
        for x, fill in ((picks, -1), (T.where(picks >= 0, picked, -torch.inf), -torch.inf))
    )
    picked, order = top_k(picked, total, 1, largest=True)
    picks, labels = T.gather(picks, 1, order), order // largest(steps, 1)
    # An empty place takes a last box of zeros.
    table = windows.pad(T.reshape(boxes, [batch, kinds * count, 4]), [(0, 1), (0, 0)])
    at = T.where(picks >= 0, T.minimum(labels, kinds - 1) * count + picks, kinds * count)
    found = T.gather(table, 1, T.broadcast_to(at[..., None], [batch, total, 4]))
    return (
        T.clamp(found, 0.0, 1.0) if clip_boxes else found,
        *(T.where(picks >= 0, x, 0.0) for x in (picked, cast(labels, scores.dtype))),
        T.sum(cast(picks >= 0, torch.int32), [1]),
    )
