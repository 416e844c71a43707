"""Chooses the implementation that runs a recurrent op."""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bridge._calls import GruCall, LstmCall, flattened
from bridge._errors import BridgeError, imported
from bridge._runtime import backward, backward_reference, reference
from bridge._runtime.gpu import cudnn, routes

_Call = LstmCall | GruCall

_NAMES = ("auto", "triton", "cpu", "reference")
# What ran a forward. Its backward may be on another thread, and so cannot ask whether "triton" was forced.
ROUTES = ("reference", "cpu", "triton", "forced triton", "cudnn")
_chosen: ContextVar[str | None] = ContextVar("bridge_backend", default=None)
_taken: ContextVar[set[str] | None] = ContextVar("bridge_routes", default=None)

_CPU_KERNELS = "bridge._cpu_kernels"
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards  # compares dtypes, devices, sizes and strides
_launches: dict[Hashable, tuple[tuple[Any, Any], ...]] = {}  # each with its guard, by the rest of the call
_MOST_LAUNCHES, _MOST_ALIKE = 1024, 16
# `os.environ.get` takes a microsecond to find nothing.
_setting = partial(os.environ._data.get, os.environ.encodekey("BRIDGE_BACKEND"))  # type: ignore[attr-defined]


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run recurrent ops on "auto", "triton", "cpu" or "reference" in this block and thread.

    It overrides the BRIDGE_BACKEND environment variable.
    """
    token = _chosen.set(_checked(name))
    try:
        yield
    finally:
        _chosen.reset(token)


@contextmanager
def routes_taken() -> Iterator[set[str]]:
    """Collects those of the forwards in this block and thread."""
    taken: set[str] = set()
    token = _taken.set(taken)
    try:
        yield taken
    finally:
        _taken.reset(token)


def forward(op: str, call: _Call, tape: Tensor | None = None) -> tuple[tuple[Tensor, ...], str]:
    """The results, and their route. Every route but cuDNN fills the tape."""
    route = _backend_for(op, call, wanted := _wanted())
    if route == "triton":
        results, route = routes.forward(op, call, tape, forced := wanted != "auto")
        route = "forced triton" if forced else route
    else:
        results = getattr(imported(_CPU_KERNELS) if route == "cpu" else reference, op)(call, tape)
    if (taken := _taken.get()) is not None:
        taken.add(route)
    return results, route


def dispatched(
    op: str, make_call: Any, arguments: tuple[Any, ...], options: dict[str, Any], tape: Tensor | None = None
) -> tuple[tuple[Tensor, ...], str]:
    """`forward` of what the dispatcher passes. A CPU call like an earlier one is not checked again."""
    tensors, outline = flattened(arguments)
    choices = _chosen.get(), _setting(), _taken.get() is None, tape is None
    key = op, choices, tensors[0].shape, outline, *options.items()
    for accepts, launch in (alike := _launches.get(key, ())):
        if accepts(*tensors):
            return launch(tensors, tape), "cpu"
    # The guard refuses one tensor in two places, such as the same zeros for h and c.
    distinct = tensors if len(set(map(id, tensors))) == len(tensors) else [x.detach() for x in tensors]
    for accepts, launch in () if distinct is tensors else alike:
        if accepts(*distinct):
            return launch(tensors, tape), "cpu"
    (call := make_call(*arguments, **options)).check()
    if _backend_for(op, call, _wanted()) != "cpu" or _taken.get() is not None:
        return forward(op, call, tape)
    if len(_launches) >= _MOST_LAUNCHES:
        _launches.clear()
    accepts = _TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    launch = imported(_CPU_KERNELS).Launch(call, tape is not None)
    _launches[key] = (accepts, launch), *alike[:_MOST_ALIKE]
    return launch(tensors, tape), "cpu"


def under_autograd(op: str, call: _Call) -> tuple[Tensor, ...] | None:
    """The results of a CUDA call that trains on cuDNN, which then keeps a tape of its own."""
    is_free = _wanted() == "auto" and not getattr(call, "integers", "")
    return routes.under_autograd(op, call) if is_free and call.x.numel() else None


def gradients(
    op: str, call: _Call, grads: Sequence[Tensor], tape: Tensor, route: str, wanted: Sequence[str]
) -> list[Tensor]:
    """A gradient for each tensor of the `wanted` fields, from those of the results that took `route`."""
    backward.check(call, grads, tape)
    if route == "cudnn":
        return cudnn.gradients(call, grads, wanted)
    if backward.needs_more_than_the_tape(call, wanted):
        return backward.through_the_reference(op, call, grads, wanted)
    tape = tape.contiguous()
    if route.endswith("triton"):
        steps = routes.unwind(op, call, grads, tape, wanted, forced=route != "triton")
        return backward.gradients_from(call, tape, steps, wanted)
    package = imported(_CPU_KERNELS) if route == "cpu" else backward_reference
    steps = backward.unwound(getattr(package, f"unwind_{op}"), call, grads, tape, wanted)
    return backward.gradients_from(call, tape, steps, wanted, getattr(package, "matmul", Tensor.mm))


def _backend_for(op: str, call: _Call, wanted: str) -> str:
    forced = wanted != "auto"
    name = wanted if forced else "cpu" if call.x.is_cpu else "triton" if call.x.is_cuda else "reference"
    if name == "reference" or not call.x.numel() or getattr(call, "integers", False):
        return "reference"
    reason = "it has no dropout inside the cell" if backward.has_dropout(call) else None
    if name == "cpu" and not reason:
        reason = package if isinstance(package := imported(_CPU_KERNELS), str) else package.why_not(call)
    if reason and forced:
        raise BridgeError(f"the {name} backend cannot run this call of bridge::{op}: {reason}")
    return "reference" if reason else name


def _wanted() -> str:
    return _chosen.get() or _checked(os.environ.get("BRIDGE_BACKEND") or "auto")


def _checked(name: str) -> str:
    if name not in _NAMES:
        raise BridgeError(f"unknown backend {name!r}; the choices are {', '.join(_NAMES)}")
    return name
