"""The flags that commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer


def _option(flag: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, help=help, metavar=metavar, show_default=False)


Weights = Annotated[
    Path | None,
    _option(
        "--weights", "The weights of a Keras JSON file, or the checkpoint of a TensorFlow graph.", "FILE"
    ),
]
Inputs = Annotated[
    list[str] | None, _option("--input", "Start the graph at this tensor. Repeatable.", "NAME")
]
Outputs = Annotated[
    list[str] | None, _option("--output", "End the graph at this tensor. Repeatable.", "NAME")
]
Shapes = Annotated[
    list[str] | None,
    _option("--shape", "An input's shape, with ? for a dynamic size. Repeatable.", "NAME=?,49,10"),
]
Signature = Annotated[str | None, _option("--signature", "Which of the model's signatures to use.", "KEY")]
Fuse = Annotated[bool, typer.Option("--fuse/--no-fuse", help="Turn each recurrence into one op.")]
State = Annotated[
    Literal["keep", "reset", "explicit"], typer.Option(help="What becomes of state carried between calls.")
]
Compute = Annotated[
    Literal["float", "int8"],
    typer.Option(help="With int8 weights: dequantise them, or round activations too."),
]
Data = Annotated[Path | None, _option("--data", "Inputs by name, in place of generated ones.", "FILE.npz")]
Atol = Annotated[
    float | None, _option("--atol", "The error to allow, in place of one that suits each output.")
]
Json = Annotated[bool, _option("--json", "Print the result as JSON.")]
Debug = Annotated[bool, _option("--debug", "Show an error's traceback.")]


def parsed_shapes(shapes: list[str] | None) -> dict[str, tuple[int | None, ...]]:
    parsed = {}
    for text in shapes or ():
        name, _, dims = text.rpartition("=")
        sizes = [size.strip() for size in dims.split(",")] if dims else []
        if not name or not all(size == "?" or size.isdecimal() for size in sizes):
            raise typer.BadParameter(f"{text!r} is not like x=?,49,10", param_hint="--shape")
        parsed[name] = tuple(None if size == "?" else int(size) for size in sizes)
    return parsed
