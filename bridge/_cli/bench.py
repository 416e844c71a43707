"""`bridge bench`."""

import statistics
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import torch

import bridge
from bridge._cli.data import read_inputs
from bridge._cli.terminal import Outcome
from bridge._errors import BridgeError
from bridge._runtime.backends import routes_taken
from bridge._verify.batches import require_own_shapes
from bridge._verify.given import first_trial
from bridge._verify.pairing import paired
from bridge._verify.runner import Arrays, Runner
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
        runners = {"bridge": pair.converted, pair.source.runtime: pair.source.at_its_fastest()}
        times = {name: _milliseconds(runner, trial.calls[0]) for name, runner in runners.items()}
        with routes_taken() as taken:
            pair.converted.run(trial.calls[:1])
    backends = sorted(route.removeprefix("forced ") for route in taken)
    lines = [f"One call at {trial}, from NumPy arrays to NumPy arrays:"]
    lines += [f"  {name:12}{time:10.3f} ms" for name, time in times.items()]
    lines.append(f"Recurrent ops ran on: {', '.join(backends)}" if backends else "No recurrent op ran.")
    shapes = [x.shape for x in trial.calls[0]]
    return Outcome("\n".join(lines), {"shapes": shapes, "milliseconds": times, "backends": backends})


def _milliseconds(runner: Runner, inputs: Arrays) -> float:
    """The median of several rounds, after calls that compile kernels and fill caches."""
    runner.run([inputs] * 2)
    timer = timeit.Timer(partial(runner, inputs))
    calls = timer.autorange()[0]
    return 1e3 * statistics.median(timer.repeat(_ROUNDS, calls)) / calls
