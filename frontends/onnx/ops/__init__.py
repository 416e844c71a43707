"""ONNX's ops. Each is named as ONNX names it, and covers every version from opset 7."""

from bridge.frontends.onnx.ops import control, elementwise, layers, movement, recurrent, reductions  # noqa: F401
from bridge.frontends.onnx.ops.table import op

__all__ = ["op"]
