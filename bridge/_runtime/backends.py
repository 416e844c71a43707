"""Chooses the implementation that runs a recurrent op.

A kernel package offers, for each op it implements, `lstm(call)` and `why_not_lstm(call)`. The second
returns None if the first can run the call, and otherwise the reason.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType

from torch import Tensor

from bridge._calls import GruCall, LstmCall
from bridge._errors import BridgeError
from bridge._runtime import reference

_NAMES = ("auto", "triton", "cpu", "reference")
_PACKAGES = {"triton": "bridge.triton_kernels", "cpu": "bridge._cpu_kernels"}
_chosen: ContextVar[str | None] = ContextVar("bridge_backend", default=None)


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


def choose(op: str, call: LstmCall | GruCall) -> Callable[..., tuple[Tensor, ...]]:
    wanted = _chosen.get() or _checked(os.environ.get("BRIDGE_BACKEND") or "auto")
    automatic = "cpu" if call.x.is_cpu else "triton" if call.x.is_cuda else "reference"
    name = automatic if wanted == "auto" else wanted
    if name == "reference" or call.x.numel() == 0:
        return getattr(reference, op)
    package = _load(name)
    if isinstance(package, ImportError):
        reason = f"it cannot be imported ({package})"
    elif not hasattr(package, op):
        reason = f"it has no {op.upper()} kernel"
    elif call.x_noise is not None or call.h_noise is not None:
        reason = "it has no dropout inside the cell"
    elif call.compute == "int8_asymmetric":
        reason = "it does not round activations about a zero point"
    elif (reason := getattr(package, f"why_not_{op}")(call)) is None:
        return getattr(package, op)
    if wanted != "auto":
        raise BridgeError(f"the {name} backend cannot run this call of bridge::{op}: {reason}")
    return getattr(reference, op)


def _checked(name: str) -> str:
    if name not in _NAMES:
        raise BridgeError(f"unknown backend {name!r}; the choices are {', '.join(_NAMES)}")
    return name


@cache
def _load(name: str) -> ModuleType | ImportError:
    try:
        return importlib.import_module(_PACKAGES[name])
    except ImportError as error:
        return error
