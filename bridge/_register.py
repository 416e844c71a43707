"""Lets a user add an op to a frontend's table."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from bridge._errors import BridgeError, import_with_extras

_Function = TypeVar("_Function", bound=Callable[..., Any])
FORMATS = ("onnx", "tf", "tflite")


def register_op(
    format: Literal["onnx", "tf", "tflite"], name: str, *, domain: str = ""
) -> Callable[[_Function], _Function]:
    """A decorator that makes a function the conversion of a source op, in place of any that bridge has.

    The function gets the node's inputs by position and its attributes by keyword, and makes torch calls.
    """
    if format not in FORMATS:
        raise BridgeError(f"format must be one of {', '.join(map(repr, FORMATS))}, not {format!r}")
    if domain and format != "onnx":
        raise BridgeError("only ONNX ops have a domain")
    table = import_with_extras(f"bridge.frontends.{format}.ops").op

    def register(function: _Function) -> _Function:
        table.add(name, function, "" if domain == "ai.onnx" else domain)
        return function

    return register
