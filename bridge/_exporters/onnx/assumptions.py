"""What a traced program takes for granted, and an exported file would forget."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram

from bridge._errors import BridgeError

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


def guards_of(program: ExportedProgram) -> Sequence[Any]:
    """The conditions on dynamic sizes so far. Lowering the program adds to this list."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    return mode.shape_env.guards if mode and mode.shape_env else []


def warn_of_branches(guards: Sequence[Any]) -> None:
    """Not an error, because such a condition is as often an assertion."""
    for guard in guards:
        file, line = (getattr(guard.sloc.framework_loc, name, "") for name in ("filename", "lineno"))
        if file and not any(map(Path(file).is_relative_to, _LIBRARIES)):
            message = f"{file}:{line} tests a dynamic size; the file is right only where {guard.expr}"
            warnings.warn(message, stacklevel=2)


def check_lowering(guards: Sequence[Any]) -> None:
    """`guards` are those that torch added after tracing, and never checks."""
    for guard in guards:
        if re.search(r"Eq\(|Mod\(", str(guard.expr)):
            raise BridgeError(
                f"torch would write one of its ops only for sizes where {guard.expr}; make that size fixed"
            )


def check_stateless(program: ExportedProgram) -> None:
    if changed := list(program.graph_signature.buffers_to_mutate.values()):
        raise BridgeError(
            f"the module changes its buffer {changed[0]!r}, which the file would not keep; "
            "make it an input and an output"
        )
