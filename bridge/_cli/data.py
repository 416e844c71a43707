"""Reads the user's own inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bridge._errors import BridgeError
from bridge._runtime.signature import Port

_ROWS = 32  # of a batch, where the model leaves that open


def read_inputs(path: Path | None) -> dict[str, np.ndarray] | list[np.ndarray] | None:
    """By name, or in order if `numpy.savez` was given no names."""
    if path is None:
        return None
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except Exception as error:  # NumPy and zipfile raise all kinds for a damaged file
        cause = getattr(error, "strerror", None) or "it is not a file of numbers from numpy.savez"
        raise BridgeError(f"cannot read {str(path)!r}: {cause}") from error
    return list(arrays.values()) if list(arrays) == [f"arr_{i}" for i in range(len(arrays))] else arrays


def read_batches(path: Any, ports: Sequence[Port], streams: bool) -> tuple[list[Any], list[np.ndarray]]:
    """Batches to calibrate on, and the first of them at its smallest. A stream's rows follow each other."""
    given: Any = read_inputs(path)
    names = [port.name for port in ports]
    if isinstance(given, dict):
        given = (
            [given[name] for name in names if name in given]
            if len(ports) > 1 or names[0] in given
            else [*given.values()]
        )
    if len(given) != len(ports):
        raise BridgeError(f"{str(path)!r} must have one array for each of the inputs {names}")
    is_free = not streams and all(
        _has_free_rows(port, x) for port, x in zip(ports, given, strict=True) if x.ndim
    )
    pieces = [_pieces(port, x, _ROWS if is_free else 1) for port, x in zip(ports, given, strict=True)]
    if len(counts := {len(part) for part, x in zip(pieces, given, strict=True) if x.ndim}) > 1:
        found = ", ".join(f"{len(part)} of {name!r}" for name, part in zip(names, pieces, strict=True))
        raise BridgeError(f"{str(path)!r} must have as many batches of each input, and has {found}")
    batches = [[part[i % len(part)] for part in pieces] for i in range(max(counts, default=1))]
    return batches, [x[:1] if is_free and x.ndim else x for batch in batches[:1] for x in batch]


def _has_free_rows(port: Port, x: np.ndarray) -> bool:
    return port.dims is None or (x.ndim == len(port.dims) and not isinstance(port.dims[0], int))


def _pieces(port: Port, x: np.ndarray, rows: int) -> list[np.ndarray]:
    """An array with one axis more than its input holds a batch at each index. A number serves every batch."""
    if not x.ndim:
        return [x]
    if port.dims is not None and x.ndim == len(port.dims) + 1:
        return [x[i, ...] for i in range(len(x))]
    fixed = port.dims[0] if port.dims and isinstance(port.dims[0], int) else 0
    end = len(x) - len(x) % fixed if 0 < fixed < len(x) else len(x)
    return [x[start : start + (fixed or rows)] for start in range(0, end, fixed or rows)]
