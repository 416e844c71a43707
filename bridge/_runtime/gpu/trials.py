"""What the Triton kernels must show on a device before they are trusted, and the race against cuDNN."""

import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bridge import triton_kernels as kernels
from bridge._calls import GruCall, LstmCall
from bridge._runtime import probes
from bridge._runtime.backward import LSTM_VECTORS, differentiable_fields, gradients_from, unwound
from bridge._runtime.gpu import cudnn
from bridge.triton_kernels import devices, timeouts
from bridge.triton_kernels.tiling import Tiling, backward_tiling_for, tiling_for

_Call = LstmCall | GruCall

_MOST_RACED = 256, 1024  # steps and rows, beyond which both routes' times grow in proportion
_ROUNDS = 5


def configuration(call: _Call, taped: bool) -> Hashable:
    """All that the forward's kernels are compiled for. Steps and batch count only through the tiling."""
    return tiling_for(call), *map(_outline, call), taped


def backward_configuration(call: _Call, wanted: Sequence[str]) -> Hashable:
    return backward_tiling_for(call), *map(_outline, call), tuple(n for n in LSTM_VECTORS if n in wanted)


def race_size(call: _Call) -> tuple[int, ...]:
    """Calls within a factor of two of each other share a race."""
    return tuple(min(size, most).bit_length() for size, most in zip(call.x.shape, _MOST_RACED, strict=False))


def forward_fault(op: str, call: _Call, taped: bool) -> str:
    def check() -> None:
        probes.check_forward(op, _watched(getattr(kernels, op)), _filling(call, tiling_for), taped, tf32=True)

    return probes.fault_of(_apart, check)


def backward_fault(op: str, call: _Call, wanted: Sequence[str]) -> str:
    def check() -> None:
        unwind = _watched(getattr(kernels, f"unwind_{op}"))
        probes.check_backward(op, unwind, _filling(call, backward_tiling_for), wanted, tf32=True)

    return probes.fault_of(_apart, check)


def winner(op: str, call: _Call, trains: bool) -> str:
    """Which of "triton" and "cudnn" is faster at about this size, with the backward if the call `trains`."""

    def race() -> str:
        probe = probes.seeded_like(call, *map(min, call.x.shape, _MOST_RACED))
        routes: dict[str, Callable[[], object]] = {
            "triton": partial(getattr(kernels, op), probe),
            "cudnn": partial(cudnn.run, probe),
        }
        if trains:
            arguments = probe, probes.seeded_grads(probe), differentiable_fields(probe)
            routes = {
                "triton": partial(_train, op, *arguments),
                "cudnn": partial(cudnn.gradients, *arguments),
            }
        # The first round compiles and allocates.
        rounds = [{name: _seconds(run, probe.x) for name, run in routes.items()} for _ in range(1 + _ROUNDS)]
        return min(routes, key=lambda name: min(times[name] for times in rounds[1:]))

    return _apart(_watched(race))


def _train(op: str, probe: _Call, grads: Sequence[Tensor], wanted: Sequence[str]) -> None:
    getattr(kernels, op)(probe, tape := probes.new_tape(probe))
    unwind = getattr(kernels, f"unwind_{op}")
    gradients_from(probe, tape, unwound(unwind, probe, grads, tape, wanted), wanted)


def _seconds(run: Callable[[], object], x: Tensor) -> float:
    wait = partial(torch.get_device_module(x.device).synchronize, x.device)
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def _filling(call: _Call, tiling_of: Callable[[Any], Tiling | None]) -> _Call:
    """A probe with the call's tiling and whole tiles: if it can, one more than the device runs at once."""
    tiling = tiling_of(call)
    assert tiling is not None
    room = max(1, devices.limits(call.x.device).processors // tiling.slices)
    for tiles in (*range(room + 1, 0, -1), -(-call.x.shape[1] // tiling.tile)):
        if tiling_of(call._replace(x=call.x[:1, :1].expand(1, tiles * tiling.tile, -1))) == tiling:
            break
    return probes.seeded_like(call, probes.STEPS, tiles * tiling.tile)


def _watched(launch: Callable[..., Any]) -> Callable[..., Any]:
    def watched(*arguments: Any) -> Any:
        with timeouts.collected() as flags:
            results = launch(*arguments)
        if any(flags):
            raise probes.Mismatch("it timed out at its barrier")
        return results

    return watched


def _apart(function: Callable[[], Any]) -> Any:
    """A new thread has none of the caller's modes: inference, autocast, checkpointing, default device."""

    def alone() -> Any:
        # Autograd's thread for the device may be the one that is waiting here.
        with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
            return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(alone).result()


def _outline(field: Any) -> Hashable:
    if isinstance(field, list | tuple):
        return tuple((tensor.dtype, tensor.shape) for tensor in field)
    return field.dtype if isinstance(field, Tensor) else field
