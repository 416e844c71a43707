"""Times the kernels beside cuDNN, and writes the dispatch table. `gpu_suite.py --tune` runs this."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from benchmarks.gpu_timings import interleave
from bridge import triton_kernels
from bridge._runtime.gpu import cudnn
from bridge.triton_kernels import devices, dispatch_table
from bridge.triton_kernels.coverage import why_not
from bridge.triton_kernels.dispatch import kind_of
from bridge.triton_kernels.dispatch_table import Timing
from tests.gpu.grid import DEVICE, MODE
from tests.triton_kernels.cases import TOLERANCES, Case, allow_tf32, error, in_float64

PRECISIONS, HIDDEN, BATCH, STEPS = {
    "full": (
        ["fp16", "tf32", "fp32"],
        [32, 64, 128, 256, 512, 768, 1024, 2048],
        [1, 8, 32, 128],
        [1, 16, 256],
    ),
    "quick": (["fp16"], [64, 256, 1024], [1, 64], [1, 256]),
    "rehearsal": (["fp32"], [8], [2], [2]),
}[MODE]


def main(path: str) -> int:
    dispatch_table.update(path, [])  # a table that cannot be written should fail now, not in an hour
    wrong = 0
    for cases in kinds():
        timings = []
        for case in cases:
            try:
                with allow_tf32(torch.backends.cudnn.rnn, case.precision == "tf32"):
                    timings += measure(case)
            except ArithmeticError as failure:
                print(failure)
                wrong += 1
        dispatch_table.update(path, timings)
    print(f"Wrote {path}")
    return min(wrong, 1)


def kinds() -> Iterator[list[Case]]:
    """The shapes of one kind of layer at a time, so that an interrupted run keeps the kinds it finished."""
    for precision, int8 in product(PRECISIONS, ("", "row")):
        shapes = product(HIDDEN, BATCH, STEPS)
        plain = [Case(hidden, precision, *sizes, inputs=hidden, int8=int8) for hidden, *sizes in shapes]
        yield plain
        yield [replace(case, gru=True) for case in plain]
        yield [replace(case, projection=case.hidden // 2, tensors="h0 c0") for case in plain]


def measure(case: Case) -> list[Timing]:
    """Nothing, if the kernels do not take this case and there is no choice to make."""
    call = case.call(DEVICE)
    if why_not(call):
        return []
    kernels = triton_kernels.gru if case.gru else triton_kernels.lstm
    expected = in_float64(call)
    ours, theirs = error(kernels(call), expected), error(cudnn.run(call), expected)
    if not ours <= max(TOLERANCES[case.precision], 2 * theirs):
        raise ArithmeticError(f"{case} is wrong by {ours}, and cuDNN by {theirs}")
    times = interleave({"triton": lambda: kernels(call), "cudnn": lambda: cudnn.run(call)})
    shape = case.hidden, case.batch, case.steps
    timing = Timing(
        devices.name(call.x.device), kind_of(call), *shape, *(round(t, 1) for t in times.values())
    )
    print(*timing, sep=", ")
    return [timing]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if len(sys.argv) > 1 else dispatch_table.location()))
