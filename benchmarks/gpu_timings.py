"""Times whole layers beside cuDNN, eager and graphed. gpu_suite.py runs this."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import bridge
from bridge.triton_kernels import devices, launch
from bridge.triton_kernels.barrier import meet
from bridge.triton_kernels.coverage import why_not, why_not_unwind
from bridge.triton_kernels.tiling import backward_tiling_for, tiling_for
from tests.gpu.grid import DEVICE, allowed_error, cudnn, layers, other_cells, torch_layer, training_layers
from tests.triton_kernels.cases import TOLERANCES, Case, error, in_float64
from tests.triton_kernels.gradients import expected_gradients, relative_error, through_the_kernels

ON_GPU = DEVICE == "cuda"
ROUNDS, CALLS, BARRIERS = (7, 5, 10_000) if ON_GPU else (1, 1, 2)
IN_THE_FILE_ONLY = ("tiling", "microseconds", "kernels")

Row = dict[str, Any]
Contenders = dict[str, Callable[[], object]]


def main(path: Path) -> int:
    wrong = 0
    with path.open("w") as file:
        for row in measurements():
            print(json.dumps(row), file=file, flush=True)
            print(describe(row))
            wrong += "wrong" in row
    return min(wrong, 1)


def measurements() -> Iterator[Row]:
    yield {
        "device": torch.cuda.get_device_name() if ON_GPU else "interpreter: the times mean nothing",
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cudnn": torch.backends.cudnn.version(),
    }
    processors = devices.limits(torch.empty(0, device=DEVICE).device).processors
    for programs in sorted({min(count, processors) for count in (16, 64, 128)}):
        yield {"barrier_programs": programs, "us_per_step": time_barrier(programs)}
    for case in layers("fp16") + layers("fp16", int8="row") + other_cells():
        yield label(case) | time_layer(case)
    for case in training_layers():
        yield label(case, " with backward") | time_training(case)


def label(case: Case, suffix: str = "") -> Row:
    cell = "gru" if case.gru else "projected lstm" if case.projection else "lstm"
    return {
        "cell": f"{'layer-norm ' if case.norm else ''}{cell}{suffix}",
        "weights": "int8" if case.int8 else case.precision,
        "hidden": case.hidden,
        "batch": case.batch,
        "steps": case.steps,
    }


def describe(row: Row) -> str:
    shown = [name for name in row if name not in IN_THE_FILE_ONLY]
    return "  ".join(f"{n}={row[n]:.3g}" if isinstance(row[n], float) else f"{n}={row[n]}" for n in shown)


@triton.jit
def barrier_loop(counter: tl.tensor, patience: tl.tensor, STEPS: tl.constexpr) -> None:
    on_time = tl.full((), True, tl.int1)
    for step in range(STEPS):
        on_time = meet(counter, (step + 1) * tl.num_programs(0), patience, on_time)


def time_barrier(programs: int) -> float:
    """The floor under a sliced kernel's step."""
    counter = torch.zeros(1, dtype=torch.int64, device=DEVICE)

    def run() -> None:
        barrier_loop[(programs,)](
            counter.zero_(),
            launch.PATIENCE,
            BARRIERS,
            num_warps=8,
            num_stages=1,
            launch_cooperative_grid=True,
        )

    microseconds = interleave({"barrier": run})["barrier"]
    assert counter.item() == programs * BARRIERS, "a barrier timed out"
    return microseconds / BARRIERS


def time_layer(case: Case) -> Row:
    call = case.call(DEVICE)
    if reason := why_not(call):
        return {"not_timed": reason}
    op = torch.ops.bridge.gru if case.gru else torch.ops.bridge.lstm
    arguments = {name: value for name, value in call._asdict().items() if value is not None}

    def ours() -> Any:
        return op(**arguments)

    expected = in_float64(call)
    distance = error(ours(), expected)
    if not distance <= allowed_error(call, case.precision, expected):
        return {"wrong": distance}

    eager: Contenders = {"bridge": ours, "cudnn": cudnn(call, case.precision)}
    if missing := -case.batch % 8:  # cuDNN's fastest algorithm wants a multiple of 8
        padded = {
            name: F.pad(getattr(call, name), (0, 0, 0, missing))
            for name in ("x", "h0", "c0")
            if name in arguments
        }
        eager["cudnn_padded"] = cudnn(call._replace(**padded), case.precision)
    return {"error": distance, "tiling": repr(tiling_for(call))} | compare(eager, case.steps)


@torch.enable_grad()
def time_training(case: Case) -> Row:
    """The forward, and the gradients of x and of every weight. cuDNN runs without any layer norm."""
    call = case.call(DEVICE)
    if reason := why_not_unwind(call):
        return {"not_timed": reason}
    distance = relative_error(through_the_kernels(call, case.precision), expected_gradients(call))
    if not distance <= TOLERANCES[case.precision]:
        return {"wrong": distance}

    layer, dy = torch_layer(call), torch.randn_like(call.x) / case.steps
    op, state = (torch.ops.bridge.gru, call.h0) if case.gru else (torch.ops.bridge.lstm, (call.h0, call.c0))
    arguments = {name: value for name, value in call._asdict().items() if value is not None}
    x = call.x.requires_grad_()
    weights = [value[0].requires_grad_() for value in call if isinstance(value, list)]

    def ours() -> Any:
        return torch.autograd.grad(op(**arguments)[0], [x, *weights], dy)

    def theirs() -> Any:
        return torch.autograd.grad(layer(x, state)[0], [x, *layer.parameters()], dy)

    row = {"error": distance, "tiling": repr(backward_tiling_for(call))}
    return row | compare({"bridge": ours, "cudnn": theirs}, case.steps)


def compare(eager: Contenders, steps: int) -> Row:
    times = {"eager": interleave(eager)}
    row: Row = {"microseconds": times}
    if ON_GPU:
        row["kernels"] = {name: kernel_names(run) for name, run in eager.items()}
        try:
            times["graphed"] = interleave({name: graphed(run) for name, run in eager.items()})
        except RuntimeError as failure:
            row["not_graphed"] = str(failure)
    for mode, by_name in times.items():
        row[f"{mode}_speedup"] = min(t for name, t in by_name.items() if name != "bridge") / by_name["bridge"]
    return row | {"bridge_us_per_step": times["eager"]["bridge"] / steps}


def interleave(contenders: Contenders) -> dict[str, float]:
    """Each one's median microseconds per call, after a round of warming up."""
    synchronize = torch.cuda.synchronize if ON_GPU else torch.cpu.synchronize
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, run in contenders.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                run()
            synchronize()
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def graphed(run: Callable[[], object]) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def kernel_names(run: Callable[[], object]) -> list[str]:
    """They tell which algorithm cuDNN chose."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return sorted({event.name for event in profile.events() if event.device_type.name == "CUDA"})


if __name__ == "__main__":
    with bridge.use_backend("triton"), torch.no_grad():
        sys.exit(main(Path(sys.argv[1])))
