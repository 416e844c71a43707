"""Move models into PyTorch and out again, with every LSTM on one fast op."""

import importlib as _importlib
import os as _os
import sys as _sys
import typing as _typing

if _typing.TYPE_CHECKING:
    from bridge import nn, onnx_backend
    from bridge._api import (
        accelerate,
        compile,
        inspect,
        quantize,
        to_onnx,
        to_tensorflow,
        to_tflite,
        to_torch,
        tokenizer,
    )
    from bridge._errors import BridgeError
    from bridge._keras_weights import update_keras
    from bridge._register import register_op
    from bridge._runtime.backends import use_backend
    from bridge._runtime.state import reset_state
    from bridge._verify import verify

__all__ = [
    "BridgeError",
    "accelerate",
    "compile",
    "inspect",
    "nn",
    "onnx_backend",
    "quantize",
    "register_op",
    "reset_state",
    "to_onnx",
    "to_tensorflow",
    "to_tflite",
    "to_torch",
    "tokenizer",
    "update_keras",
    "use_backend",
    "verify",
]

# Each name is imported when it is first used. The rest are in bridge._api.
_HOMES = {
    "BridgeError": "_errors",
    "register_op": "_register",
    "reset_state": "_runtime.state",
    "update_keras": "_keras_weights",
    "use_backend": "_runtime.backends",
    "verify": "_verify",
}
_MODULES = ("nn", "onnx_backend")


def __getattr__(name: str) -> _typing.Any:
    if name not in __all__:
        raise AttributeError(f"module 'bridge' has no attribute {name!r}")
    if name in _MODULES:
        return _importlib.import_module(f"bridge.{name}")
    return getattr(_importlib.import_module(f"bridge.{_HOMES.get(name, '_api')}"), name)


def __dir__() -> list[str]:
    return __all__


def _is_command() -> bool:
    program = _os.path.splitext(_os.path.basename(_sys.argv[0]))[0] if _sys.argv else ""
    return program == "bridge" or (
        program == "-m" and "bridge" in _sys.orig_argv[: -len(_sys.argv) + 1 or None]
    )


# Saved programs need the ops registered. `bridge --help` must not wait for torch.
if not _is_command():
    _importlib.import_module("bridge._runtime")
