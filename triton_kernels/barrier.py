"""A barrier between the programs of one launch, on a counter that only grows."""

import triton
import triton.language as tl

COUNTER_STRIDE = tl.constexpr(16)  # int64s: each counter has a cache line to itself


@triton.jit
def meet(counter: tl.tensor, arrivals: tl.tensor, patience: tl.tensor, on_time: tl.tensor) -> tl.tensor:
    """Arrives, then returns whether the counter reached `arrivals` within `patience` polls.

    A program that is no longer `on_time` neither waits nor arrives. Arriving early would let the
    others through before their data was there.
    """
    # One thread performs a scalar atomic, and the block barriers extend its ordering to the rest.
    tl.debug_barrier()
    tl.atomic_add(counter, 1, on_time, sem="release", scope="gpu")
    seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
    while (seen < arrivals) & (patience > 0) & on_time:
        seen = tl.atomic_add(counter, 0, sem="acquire", scope="gpu")
        patience -= 1
    tl.debug_barrier()
    return on_time & (seen >= arrivals)
