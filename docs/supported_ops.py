"""Writes supported-ops.md from the frontends' tables.

python docs/supported_ops.py
"""

import importlib
import inspect
import textwrap
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

import onnx

from bridge.frontends.onnx import functions, protos
from bridge.frontends.registry import Floats, Ints, Op, OpTable

INTRODUCTION = """\
# Supported ops

`python docs/supported_ops.py` writes this page from the frontends' tables, and a test fails when it is stale.
`bridge.inspect(model)` lists what one model lacks, and [`register_op`](extending.md) adds an op.

Strings convert only in TensorFlow graphs. "Constant" names operands that must be known at conversion time if
the file gives them as inputs. Where a table lists an option's values, any other value is refused.
"""
_CONSTANTS = (Ints, Floats, int, float, bool)


def notes(function: Op) -> Iterator[str]:
    """The op's docstring, the inputs that it needs as constants, and the values that its options take."""
    if text := inspect.getdoc(function.function):
        yield " ".join(text.split())
    parameters = function.signature.parameters.values()
    constant = [
        f"`{p.name}`"
        for p in parameters
        if p.kind < p.KEYWORD_ONLY and any(p.annotation in (kind, kind | None) for kind in _CONSTANTS)
    ]
    if constant:
        yield f"Constant: {', '.join(constant)}."
    for p in parameters:
        if typing.get_origin(p.annotation) is Literal:
            choices = (str(choice) for choice in typing.get_args(p.annotation) if choice != "")
            yield f"`{p.name}`: {', '.join(choices) or 'empty'}."


def listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(sorted(names, key=str.lower)) + ".", 118)


def section(title: str, table: OpTable, domain: str = "") -> str:
    # A name with dots is a pattern that the frontend has put back together, and is in no file.
    names = [name for where, name in table.names() if where == domain and "." not in name]
    rows = {name: " ".join(notes(table.get(name, domain))) for name in names}
    by_notes: dict[str, list[str]] = {}
    for name in sorted(rows, key=str.lower):
        by_notes.setdefault(rows[name].replace("|", "\\|"), []).append(name)
    parts = [f"## {title}", f"{len(rows)} ops."]
    if whole := by_notes.pop("", None):
        parts[-1] += f" These have no notes:\n\n{listed(whole)}"
    if by_notes:
        lines = (f"| {', '.join(ops)} | {text} |" for text, ops in by_notes.items())
        parts.append("\n".join(["| Op | Limits and notes |", "|---|---|", *lines]))
    return "\n\n".join(parts)


def rest_of_onnx(table: OpTable) -> str:
    expanded, missing = [], []
    for schema in onnx.defs.get_all_schemas():
        name = protos.full_name(onnx.NodeProto(op_type=schema.name, domain=schema.domain))
        if table.get(schema.name, schema.domain) is None:
            defined = functions.defining_schema(schema.name, schema.domain, schema.since_version)
            (expanded if defined else missing).append(name)
    return (
        f"These are expanded from their definitions in onnx {onnx.__version__.rpartition('.')[0]}:"
        f"\n\n{listed(expanded)}\n\nThese are not supported:\n\n{listed(missing)}"
    )


def page() -> str:
    tables = {
        name: importlib.import_module(f"bridge.frontends.{name}.ops").op for name in ("onnx", "tf", "tflite")
    }
    domains = sorted({domain for domain, _ in tables["onnx"].names()} - {"", "bridge"})  # ours is for tracing
    parts = [
        INTRODUCTION.strip(),
        section("ONNX", tables["onnx"]),
        rest_of_onnx(tables["onnx"]),
        *(section(f"ONNX, domain `{domain}`", tables["onnx"], domain) for domain in domains),
        section("TensorFlow", tables["tf"]),
        section("TFLite", tables["tflite"]),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("supported-ops.md").write_text(page())
