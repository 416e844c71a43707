"""The measured times of the kernels and of cuDNN, by GPU, kind of layer and shape."""

import csv
import math
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from bridge._errors import BridgeError

_PACKAGED = str(Path(__file__).with_suffix(".csv"))


class Timing(NamedTuple):
    gpu: str
    kind: str
    hidden: int
    batch: int
    steps: int
    triton_us: float
    cudnn_us: float


def location() -> str:
    return os.environ.get("BRIDGE_GPU_TABLE") or _PACKAGED


@lru_cache(maxsize=4096)
def nearest(path: str, gpu: str, kind: str, hidden: int, batch: int, steps: int) -> Timing | None:
    """The measurement whose sizes are closest in ratio, or None if this kind was not measured here."""

    def distance(timing: Timing) -> float:
        ratios = timing.hidden / hidden, timing.batch / batch, timing.steps / steps
        return math.hypot(*map(math.log, ratios))

    return min((t for t in read(path) if (t.gpu, t.kind) == (gpu, kind)), key=distance, default=None)


@cache
def read(path: str) -> list[Timing]:
    try:
        header, *rows = filter(None, csv.reader(Path(path).read_text().splitlines()))
        if tuple(header) != Timing._fields:
            raise ValueError(f"its first line must be {','.join(Timing._fields)}")
        return [_parse(row) for row in rows]
    except (OSError, ValueError, csv.Error) as error:
        raise BridgeError(f"cannot read the GPU dispatch table {path}: {error}") from error


def _parse(row: list[str]) -> Timing:
    gpu, kind, hidden, batch, steps, triton_us, cudnn_us = row
    timing = Timing(gpu, kind, int(hidden), int(batch), int(steps), float(triton_us), float(cudnn_us))
    if not all(number > 0 for number in timing[2:]):
        raise ValueError(f"sizes and times must be positive in {','.join(row)}")
    return timing


def update(path: str, timings: Sequence[Timing]) -> None:
    """Replaces what the table holds for the GPUs and kinds in `timings`."""
    measured = {timing[:2] for timing in timings}
    kept = [timing for timing in read(path) if timing[:2] not in measured] if Path(path).exists() else []
    with open(path, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Timing._fields, *sorted([*kept, *timings])])
    read.cache_clear()
    nearest.cache_clear()
