"""Times contenders side by side."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any


def best_seconds(
    runs: Mapping[str, Callable[[], Any]], seconds: float, before_turn: Callable[[str], Any] = str
) -> dict[str, float]:
    """The least time of one call, which other work on the machine disturbs least.

    Contenders take turns, each of at least two calls and 5 ms.
    """
    best = dict.fromkeys(runs, math.inf)
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < 3 or time.perf_counter() < deadline:
        for name, run in runs.items():
            before_turn(name)
            calls, turn_ends = 0, time.perf_counter() + 0.005
            while (start := time.perf_counter()) < turn_ends or calls < 2:
                run()
                best[name] = min(best[name], time.perf_counter() - start)
                calls += 1
        rounds += 1
    return best
