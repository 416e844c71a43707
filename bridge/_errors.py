"""The errors that bridge raises."""

import importlib
from functools import cache
from types import ModuleType
from typing import Any

_EXTRAS = {
    "tensorflow": "tf",
    "tf_keras": "tf",
    "keras": "tf",
    "ai_edge_litert": "tflite",
    "flatbuffers": "tflite",
    "h5py": "tf",
    "onnxruntime": "verify",
    "tflite_micro": "micro",
}


class BridgeError(Exception):
    """Base of every error about a model or its use."""

    __module__ = "bridge"


class Unsupported(BridgeError):
    """One operation cannot be converted exactly. The caller adds which node it was."""


class Invalid(Unsupported):
    """One operation provably cannot run on its operands, in any runtime."""


@cache
def imported(name: str) -> Any:
    """The module, or why not."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        return f"it cannot be imported ({error})"


def import_with_extras(name: str) -> ModuleType:
    """Imports a module, and says how to install the extra that it needs if that is missing."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get((error.name or "").partition(".")[0])) is None:
            raise
        step = f"in bridge's folder, run: pip install '.[{extra}]'"
        raise BridgeError(f"this needs bridge's {extra} extra; {step}") from error
