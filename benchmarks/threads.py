"""What a second thread gains under `bridge.compile`: alone, beside a busy process, and as streams."""

import argparse
import copy
import fnmatch
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import nn

import bridge


def convolutions() -> nn.Module:
    return nn.Sequential(*(part for _ in range(4) for part in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())))


def perceptron(width: int) -> nn.Module:
    return nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(width, width), nn.GELU())))


# Recurrent inputs are [steps, batch, features].
CASES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "LSTM 128, one step": (partial(nn.LSTM, 128, 128), (1, 1, 128)),
    "Linear 256, 4 rows": (partial(perceptron, 256), (4, 256)),
    "Linear 256, 32 rows": (partial(perceptron, 256), (32, 256)),
    "Linear 256, 256 rows": (partial(perceptron, 256), (256, 256)),
    "Linear 2048, 1 row": (partial(perceptron, 2048), (1, 2048)),
    "Conv 32, 12 x 12": (convolutions, (1, 32, 12, 12)),
    "Conv 32, 56 x 56": (convolutions, (1, 32, 56, 56)),
    "Norm and softmax": (lambda: nn.Sequential(nn.LayerNorm(1024), nn.Softmax(-1)), (2048, 1024)),
    "LSTM 128, batch 1": (partial(nn.LSTM, 128, 128), (500, 1, 128)),
    "LSTM 256, batch 1": (partial(nn.LSTM, 256, 256), (200, 1, 256)),
    "LSTM 512, batch 1": (partial(nn.LSTM, 512, 512), (100, 1, 512)),
    "LSTM 64, batch 8": (partial(nn.LSTM, 64, 64), (300, 8, 64)),
    "LSTM 128, batch 4": (partial(nn.LSTM, 128, 128), (200, 4, 128)),
    "LSTM 128, batch 32": (partial(nn.LSTM, 128, 128), (50, 32, 128)),
    "LSTM 64, two directions": (partial(nn.LSTM, 64, 64, bidirectional=True), (1000, 1, 64)),
    "GRU 256, two directions": (partial(nn.GRU, 256, 256, bidirectional=True), (200, 1, 256)),
}


def mean_seconds(run: Callable[[], Any], seconds: float) -> float:
    """The mean, since a stall is what is being looked for."""
    calls, start = 0, time.perf_counter()
    while (took := time.perf_counter() - start) < seconds:
        run()
        calls += 1
    return took / calls


def gain(run: Callable[[], Any], seconds: float, turns: int) -> tuple[float, float]:
    """The time on one thread, and the median gain over turns on one and on two."""
    pairs = []
    for _ in range(turns):
        pair = []
        for threads in (1, 2):
            torch.set_num_threads(threads)
            pair.append(mean_seconds(run, seconds / turns / 2))
        pairs.append(pair)
    return min(one for one, _ in pairs), median(one / two for one, two in pairs)


def as_streams(fast: nn.Module, x: torch.Tensor, seconds: float) -> float:
    """The calls of two Python threads, against one alone that has no helper."""
    streams, gains = [partial(copy.deepcopy(fast), x) for _ in range(2)], []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5):
            torch.set_num_threads(1)
            alone = mean_seconds(streams[0], seconds / 10)
            torch.set_num_threads(2)
            gains.append(sum(alone / each for each in pool.map(mean_seconds, streams, [seconds / 10] * 2)))
    return median(gains)


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seconds", type=float, default=1.5, help="for each cell")
    options = parser.parse_args()
    print("| Model | µs on one | Two threads | Beside a busy process | Two streams |\n|---|--:|--:|--:|--:|")
    for name, (make, shape) in CASES.items():
        if not any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
            continue
        module, x = make().eval().requires_grad_(False), torch.randn(shape)
        run = partial(fast := bridge.compile(module), x)
        torch.set_num_threads(2)
        results = run()
        torch.set_num_threads(1)  # torch's own helpers would spin for a while
        torch.testing.assert_close(results, module(x), atol=1e-4, rtol=1e-4)
        alone, quiet = gain(run, options.seconds, 15)
        with busy_process():
            _, crowded = gain(run, options.seconds, 3)
        streams = as_streams(fast, x, options.seconds)
        print(f"| {name} | {alone * 1e6:,.0f} | {quiet:.2f} | {crowded:.2f} | {streams:.2f} |", flush=True)


if __name__ == "__main__":
    main()
