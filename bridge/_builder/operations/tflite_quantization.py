"""The arguments of a `quantize` or `dequantize`, for readers that do not yet use `grid_of`."""

from bridge._builder.graph.nodes import Value
from bridge._builder.operations.quantization import Grid, grid_of
from bridge._runtime.quantization import dequantize, quantize


def as_quantized(q: Value) -> tuple[Value, Grid] | None:
    return (q.args[0], grid) if q.op is quantize and (grid := grid_of(q)) else None


def as_dequantized(x: Value) -> tuple[Value, Grid] | None:
    return (x.args[0], grid) if x.op is dequantize and (grid := grid_of(x)) else None
