"""The last step of a norm."""

from bridge._builder.graph.nodes import Value
from bridge._builder.recorder.record import T


def root(total: Value, p: int = 2) -> Value:
    """The `p`th root of a sum of powers. At zero its gradient is zero, where the chain rule gives NaN."""
    if p == 1:
        return total
    is_zero = T.eq(total, 0.0)
    safe = T.where(is_zero, 1.0, total)
    return T.where(is_zero, 0.0, T.sqrt(safe) if p == 2 else safe ** (1 / p))
