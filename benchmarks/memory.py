"""Measures the memory of one `bridge::lstm` call at two lengths, on Linux.

python benchmarks/memory.py
"""

import ctypes
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bridge

HIDDEN, BATCH = 256, 8


def peak_megabytes(run: Callable[[], Any]) -> float:
    """How far a call raises the process's resident memory, whichever library allocates it."""

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    except (AttributeError, OSError, TypeError):
        return math.nan
    before = resident("VmRSS")
    run()
    return (resident("VmHWM") - before) / 1024


@torch.no_grad()
def main() -> None:
    layers = bridge.nn.LSTM(HIDDEN, HIDDEN), torch.nn.LSTM(HIDDEN, HIDDEN)
    print("| Steps | Output, MB | bridge, MB | nn.LSTM, MB |\n|--:|--:|--:|--:|")
    for layer in layers:
        layer(torch.randn(2, BATCH, HIDDEN))  # loads the kernel
    for steps in (1_000, 10_000):
        x = torch.randn(steps, BATCH, HIDDEN)
        peaks = " | ".join(f"{peak_megabytes(partial(layer, x)):.1f}" for layer in layers)
        print(f"| {steps:,} | {x.nbytes / 2**20:.1f} | {peaks} |")


if __name__ == "__main__":
    main()
