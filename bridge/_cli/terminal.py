"""Results go to standard output. Progress and errors go to standard error."""

import json
import math
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from bridge._errors import BridgeError

_FLAGS = {"inputs": "input", "outputs": "output", "shapes": "shape"}
_FLAGS |= {"signature": "signature", "weights": "weights", "keep_float": "keep-float"}


class Exit(IntEnum):
    """Typer gives 2 to a command line that it cannot parse."""

    OK = 0
    DIFFERENT = 1
    FAILED = 3


class Outcome(NamedTuple):
    text: str
    data: dict[str, Any]
    code: Exit = Exit.OK


def progress(message: str) -> AbstractContextManager[object]:
    """A spinner, on a terminal only."""
    return Console(stderr=True).status(Text(printable(message)))


def finish(outcome: Outcome, as_json: bool) -> NoReturn:
    typer.echo(json.dumps(_finite(outcome.data), indent=2) if as_json else printable(outcome.text))
    raise typer.Exit(outcome.code)


@contextmanager
def reporting(as_json: bool, debug: bool) -> Iterator[None]:
    """Turns any error in the block into a short message and an exit code."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warnings.showwarning if debug else _show_warning
            yield
    except Exception as error:
        if isinstance(error, BridgeError):
            message = with_flags(str(error))
        else:
            message = (
                f"{type(error).__name__}: {str(error)[:400]}\nThis is a bug in bridge; --debug shows where."
            )
        typer.echo(printable(f"{traceback.format_exc() if debug else ''}error: {message}"), err=True)
        if as_json:
            typer.echo(json.dumps({"error": message}, indent=2))
        raise typer.Exit(Exit.FAILED) from error


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    typer.echo(printable(f"warning: {with_flags(str(message))}"), err=True)


def with_flags(message: str) -> str:
    """The API's messages name its keywords."""
    message = message.replace("inputs of your own", "inputs of your own (--data)")
    message = re.sub(r"\b(state|compute|lstm|activations)='(\w+)'", r"--\1 \2", message)
    message = re.sub(r"\b(input|output)s=\[('[^']*'(?:, '[^']*')*)\]", _repeated_flag, message)
    return re.sub(rf"\b({'|'.join(_FLAGS)})=(?![\w'\"\[])", lambda match: f"--{_FLAGS[match[1]]}", message)


def _repeated_flag(match: re.Match[str]) -> str:
    return " ".join(f"--{match[1]} {name}" for name in re.findall("'[^']*'", match[2]))


def printable(text: str) -> str:
    """Names from a file must not reach a terminal as control characters."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def _finite(data: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    return None if isinstance(data, float) and not math.isfinite(data) else data
