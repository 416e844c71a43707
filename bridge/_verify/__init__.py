"""Holds a converted model against its source, which runs in its own runtime."""

import os
from pathlib import Path
from typing import Any

from bridge._verify.comparison import compare
from bridge._verify.report import Report
from bridge.frontends.request import Request

__all__ = ["Report", "verify"]


def verify(
    source: Any,
    converted: Any,
    inputs: Any = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    signature: str | None = None,
    atol: float | None = None,
) -> Report:
    """Run `source` in its own runtime and `converted`, a module, ONNX or TFLite, on the same inputs.

    `inputs` is an array, a sequence of them or a mapping from names. Without it, seeded inputs are tried at
    two sizes of each dynamic dimension. `atol` replaces the tolerance that suits each output. Both models
    start from their initial state and are left as they were. What cannot be compared raises `BridgeError`.
    """
    request = Request(signature=signature, weights=None if weights is None else Path(weights))
    return compare(source, converted, inputs, request, atol)
