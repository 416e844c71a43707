"""Sends a call to the Triton kernels if they are trusted with it, and otherwise the safe way."""

import warnings
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from bridge._calls import Gradients, GruCall, LstmCall
from bridge._errors import BridgeError, imported
from bridge._runtime import backward_reference, reference
from bridge._runtime.backward import unwound
from bridge._runtime.gpu import Declined, Failed, cudnn

_Call = LstmCall | GruCall
_Results = tuple[Tensor, ...]

_warned: set[str] = set()


def forward(op: str, call: _Call, tape: Tensor | None, forced: bool) -> tuple[_Results, str]:
    """The results, and which of "triton", "cudnn" and "reference" gave them."""
    try:
        return _guarded().forward(op, call, tape, forced), "triton"
    except Declined as cause:
        _give_way(op, cause, forced)
    if results := _on_cudnn(call, trains=False):
        return results, "cudnn"
    return getattr(reference, op)(call, tape), "reference"


def under_autograd(op: str, call: _Call) -> _Results | None:
    """Results that torch's own layer has put in the autograd graph, if `auto` gives it this call."""
    if cudnn.is_plain(call):
        try:
            _guarded().admit(op, call, taped=True, forced=False)
        except Declined as cause:
            _give_way(op, cause, forced=False)
            return _on_cudnn(call, trains=True)
    return None


def unwind(
    op: str, call: _Call, grads: Sequence[Tensor], tape: Tensor, wanted: Sequence[str], forced: bool
) -> Gradients:
    """Tapes are all alike, so torch can unwind what a kernel cannot."""
    try:
        return _guarded().unwind(op, call, grads, tape, wanted, forced)
    except Declined as cause:
        _give_way(op, cause, forced and isinstance(cause, Failed))
    return unwound(getattr(backward_reference, f"unwind_{op}"), call, grads, tape, wanted)


def _give_way(op: str, cause: Declined, forced: bool) -> None:
    if forced:
        raise BridgeError(f"the triton backend cannot run this call of bridge::{op}: {cause}") from cause
    if isinstance(cause, Failed):
        _warn_once(f"a Triton kernel of bridge::{op} failed, so cuDNN or the reference runs instead: {cause}")


def _on_cudnn(call: _Call, trains: bool) -> _Results | None:
    try:
        return cudnn.run(call, trains) if cudnn.is_plain(call) else None
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _warn_once(f"cuDNN refused a recurrent call, so the reference runs instead: {error}")
        return None


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"{message}. `bridge doctor` gives what a bug report needs", RuntimeWarning, 2)


def _guarded() -> ModuleType:
    """cuDNN must stay in reach where Triton does not install."""
    if isinstance(module := imported("bridge._runtime.gpu.guarded"), str):
        raise Declined(module)
    return module
