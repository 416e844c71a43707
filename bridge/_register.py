"""Lets a user add an op to a frontend's table."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, TypeVar

from bridge._errors import BridgeError, Unsupported, import_with_extras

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
        table.add(name, _reporting(function), "" if domain == "ai.onnx" else domain)
        if format == "tflite":  # its frontend keeps custom ops apart from builtin ones
            table.add(f"CUSTOM {name}", _reporting(function))
        return function

    return register


def _reporting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Whatever goes wrong in a user's op is listed under its node, like any other problem."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        from bridge._builder import Value

        try:
            results = function(*args, **kwargs)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"the registered function raised {error!r}") from error
        if not all(
            isinstance(x, Value) for x in (results if isinstance(results, tuple | list) else [results])
        ):
            raise Unsupported(
                f"the registered function must return tensors made from its inputs, not {results!r}"
            )
        return results

    return run
