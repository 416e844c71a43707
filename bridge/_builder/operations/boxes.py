"""Non-maximum suppression, which keeps the best of each cluster of boxes."""

from collections.abc import Callable

import torch

from bridge._builder.graph.constants import literal
from bridge._builder.graph.nodes import Dim, Value
from bridge._builder.graph.sizes import largest
from bridge._builder.operations import control, windows
from bridge._builder.operations.tensors import cast, full, move_axis
from bridge._builder.recorder.record import F, T


def suppress(
    boxes: Value,
    scores: Value,
    most: Value,
    is_too_close: Callable[[Value], Value],
    lowest: Value | None,
    sigma: Value | None = None,
) -> tuple[Value, Value]:
    """For each row of `scores`, the boxes that it keeps, best first and then -1, and their scores and then 0.

    `boxes` is [..., count, 4], with two opposite corners, and broadcasts against the rows. A box must score
    above `lowest`. It is dropped if `is_too_close` holds for its intersection over union with a better one.
    With a positive `sigma`, each better box also lowers its score.
    """
    # One more box, never a candidate, lets there be no others.
    shape = [*scores.shape[:-1], scores.shape[-1] + 1]
    real = full(scores.shape, True, torch.bool) if lowest is None else scores > lowest
    candidates, scores = (T.reshape(F.pad(x, [0, 1]), shape) for x in (real, scores))
    boxes, positions = F.pad(boxes, [0, 0, 0, 1]), T.arange(shape[-1])
    low, high = (
        [T.broadcast_to(extreme(boxes[..., i], boxes[..., i + 2]), shape) for i in (0, 1)]
        for extreme in (T.minimum, T.maximum)
    )
    area = (high[0] - low[0]) * (high[1] - low[1])

    def pick(step: Value, left: Value, now: Value) -> list[Value]:
        # Lowering a negative score raises it, which does not move the box up the queue.
        keys = T.where(left, now if sigma is None else T.minimum(now, scores), -torch.inf)
        best = T.argmax(cast(left & ~(keys < T.amax(keys, [-1], True)), torch.int32), -1, True)

        def of_best(x: Value) -> Value:
            return T.gather(x, -1, best)

        height, width = (
            T.relu(T.minimum(b, of_best(b)) - T.maximum(a, of_best(a)))
            for a, b in zip(low, high, strict=True)
        )
        shared = height * width
        overlap = shared / T.where(shared > 0.0, area + of_best(area) - shared, 1.0)
        kept = [T.where(of_best(left), x, none)[..., 0] for x, none in ((best, -1), (of_best(now), 0.0))]
        left &= ~is_too_close(overlap) & T.ne(positions, best)
        if sigma is not None:
            now = now * T.exp(T.where(sigma > 0.0, -0.5 / sigma, 0.0) * overlap * overlap)
            left = left if lowest is None else left & (now > lowest)
        again = (T.sum(cast(left, torch.int32), list(range(left.ndim))) > 0) & (step + 1 < most)
        return [again, step + 1, *(T.reshape(x, shape) for x in (left, now)), *kept]

    *_, picks, picked = control.loop(pick, most > 0, [literal(0, most.dtype), candidates, scores])
    return move_axis(picks, 0, -1), move_axis(picked, 0, -1)


def with_length(x: Value, length: Dim, fill: float = 0) -> Value:
    """`x` with its last axis cut or filled to that length."""
    padded = windows.pad(x, [(0, largest(length - x.shape[-1], 0))], value=fill)
    return T.reshape(padded[..., :length], [*x.shape[:-1], length])
