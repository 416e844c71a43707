"""Reads the user's own inputs."""

from pathlib import Path

import numpy as np

from bridge._errors import BridgeError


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
