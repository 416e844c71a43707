"""Chooses the implementation that runs a recurrent op.

A kernel package offers the first two of these, and any of the rest. Likewise for `gru`.

- `lstm(call)`.
- `why_not_lstm(call)`: None if it can run the call, and otherwise the reason.
- `instead_of_lstm(call)`: a better implementation for `auto` to use, or None.
- `unwind_lstm(call, tape, gradients)`, the reverse time loop, with `why_not_unwind_lstm(call)`. Then
  `lstm(call, tape)` must fill a tape for every call that it runs. `_calls.Gradients` has the contract.
- `matmul(left, right)`, which replaces `torch.mm` after `unwind_lstm`.
"""

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from bridge._calls import GruCall, LstmCall
from bridge._errors import BridgeError
from bridge._runtime import backward_reference, reference

_Forward = Callable[..., tuple[Tensor, ...]]
Matmul = Callable[[Tensor, Tensor], Tensor]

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


def choose(op: str, call: LstmCall | GruCall) -> _Forward:
    return _choose(op, call, needs_tape=False)[0]


def choose_for_training(op: str, call: LstmCall | GruCall) -> tuple[_Forward, str | None]:
    """The forward, and the backend to name to `backward_of`. That is None if the forward takes no tape."""
    return _choose(op, call, needs_tape=True)


def backward_of(backend: str, op: str, call: LstmCall | GruCall) -> tuple[Callable[..., None], Matmul]:
    """The reverse time loop and the GEMM. Tapes are all alike, so torch can unwind what a kernel cannot."""
    if backend != "reference":
        package = _load(backend)
        if getattr(package, f"why_not_unwind_{op}")(call) is None:
            return getattr(package, f"unwind_{op}"), getattr(package, "matmul", torch.mm)
    return getattr(backward_reference, f"unwind_{op}"), torch.mm


def _choose(op: str, call: LstmCall | GruCall, needs_tape: bool) -> tuple[_Forward, str | None]:
    wanted = _chosen.get() or _checked(os.environ.get("BRIDGE_BACKEND") or "auto")
    automatic = "cpu" if call.x.is_cpu else "triton" if call.x.is_cuda else "reference"
    name = automatic if wanted == "auto" else wanted
    if name == "reference" or call.x.numel() == 0:
        return getattr(reference, op), "reference"
    package = _load(name)
    if isinstance(package, ImportError):
        reason = f"it cannot be imported ({package})"
    elif call.x_noise is not None or call.h_noise is not None:
        reason = "it has no dropout inside the cell"
    else:
        reason = getattr(package, f"why_not_{op}")(call)
        if needs_tape and reason is None and hasattr(package, f"unwind_{op}"):
            return getattr(package, op), name
        offer = getattr(package, f"instead_of_{op}", None) if wanted == "auto" else None
        if offer and (other := offer(call)):
            return other, None
        if reason is None:
            return getattr(package, op), None
    if wanted != "auto":
        raise BridgeError(f"the {name} backend cannot run this call of bridge::{op}: {reason}")
    return getattr(reference, op), "reference"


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
