"""Chooses the implementation that runs a recurrent op."""

import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType

from torch import Tensor

from bridge._calls import GruCall, LstmCall
from bridge._errors import BridgeError
from bridge._runtime import backward, backward_reference, reference
from bridge._runtime.gpu import cudnn, routes

_Call = LstmCall | GruCall

_NAMES = ("auto", "triton", "cpu", "reference")
# What ran a forward. Its backward may be on another thread, and so cannot ask whether "triton" was forced.
ROUTES = ("reference", "cpu", "triton", "forced triton", "cudnn")
_chosen: ContextVar[str | None] = ContextVar("bridge_backend", default=None)
_taken: ContextVar[set[str] | None] = ContextVar("bridge_routes", default=None)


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
    results, route = _forward(op, call, tape, _wanted())
    if (taken := _taken.get()) is not None:
        taken.add(route)
    return results, route


def under_autograd(op: str, call: _Call) -> tuple[Tensor, ...] | None:
    """The results of a CUDA call that trains on cuDNN, which then keeps a tape of its own."""
    return routes.under_autograd(op, call) if _wanted() == "auto" and call.x.numel() else None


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
    package = _cpu_kernels() if route == "cpu" else backward_reference
    steps = backward.unwound(getattr(package, f"unwind_{op}"), call, grads, tape, wanted)
    return backward.gradients_from(call, tape, steps, wanted, getattr(package, "matmul", Tensor.mm))


def _forward(op: str, call: _Call, tape: Tensor | None, wanted: str) -> tuple[tuple[Tensor, ...], str]:
    forced = wanted != "auto"
    name = wanted if forced else "cpu" if call.x.is_cpu else "triton" if call.x.is_cuda else "reference"
    if name != "reference" and call.x.numel():
        if backward.has_dropout(call):
            reason = "it has no dropout inside the cell"
        elif name == "triton":
            results, route = routes.forward(op, call, tape, forced)
            return results, "forced triton" if forced else route
        elif isinstance(package := _cpu_kernels(), ImportError):
            reason = f"it cannot be imported ({package})"
        elif (reason := getattr(package, f"why_not_{op}")(call)) is None:
            return getattr(package, op)(call, tape), name
        if forced:
            raise BridgeError(f"the {name} backend cannot run this call of bridge::{op}: {reason}")
    return getattr(reference, op)(call, tape), "reference"


def _wanted() -> str:
    return _chosen.get() or _checked(os.environ.get("BRIDGE_BACKEND") or "auto")


def _checked(name: str) -> str:
    if name not in _NAMES:
        raise BridgeError(f"unknown backend {name!r}; the choices are {', '.join(_NAMES)}")
    return name


@cache
def _cpu_kernels() -> ModuleType | ImportError:
    try:
        return importlib.import_module("bridge._cpu_kernels")
    except ImportError as error:
        return error
