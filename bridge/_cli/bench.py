"""`bridge bench`."""

import statistics
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import bridge
from bridge._cli.data import read_inputs
from bridge._cli.terminal import Outcome
from bridge._errors import BridgeError
from bridge._runtime.backends import routes_taken
from bridge._runtime.tokenizer import is_text
from bridge._verify.batches import require_own_shapes
from bridge._verify.given import first_trial
from bridge._verify.pairing import paired
from bridge._verify.runner import Arrays
from bridge.frontends.request import Request

_ROUNDS = 5


def run(model: Path, chosen: dict[str, Any], data: Path | None, device: str) -> Outcome:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise BridgeError(f"torch cannot use the device {device!r}: {str(error).splitlines()[0]}") from error
    module, request = bridge.to_torch(model, **chosen).to(device), Request(**chosen)
    with paired(model, module, request) as pair:
        require_own_shapes(pair, request)
        trial = first_trial(pair.source, pair.program, read_inputs(data))
        inputs, source = trial.calls[0], pair.source.at_its_fastest()
        source.run([inputs])
        with routes_taken() as taken:
            pair.converted.run([inputs])
        runs: dict[str, Any] = {"bridge": partial(_on_arrays, module, device), pair.source.runtime: source}
        if torch.device(device).type == "cpu":
            runs["bridge.compile"] = partial(_on_arrays, bridge.compile(module), device)
        with torch.inference_mode():
            times = {name: _milliseconds(run, inputs) for name, run in runs.items()}
    backends = sorted(route.removeprefix("forced ") for route in taken)
    theirs = times[pair.source.runtime]
    lines = [f"One call at {trial}, from NumPy arrays to NumPy arrays:"]
    width = max(map(len, times)) + 2
    lines += [f"  {name:{width}}{time:10.3f} ms{theirs / time:8.2f}x" for name, time in times.items()]
    lines.append(f"Recurrent ops ran on: {', '.join(backends)}" if backends else "No recurrent op ran.")
    shapes = [x.shape for x in trial.calls[0]]
    return Outcome("\n".join(lines), {"shapes": shapes, "milliseconds": times, "backends": backends})


def _on_arrays(module: nn.Module, device: str, inputs: Arrays) -> Arrays:
    results = module(*(x if is_text(x) else torch.as_tensor(x, device=device) for x in inputs))
    return [y.numpy(force=True) for y in (results if isinstance(results, tuple) else (results,))]


def _milliseconds(run: Callable[[Arrays], Arrays], inputs: Arrays) -> float:
    """The median of several rounds, after calls that compile kernels and fill caches."""
    timer = timeit.Timer(partial(run, inputs))
    timer.timeit(2)
    calls = timer.autorange()[0]
    return 1e3 * statistics.median(timer.repeat(_ROUNDS, calls)) / calls
