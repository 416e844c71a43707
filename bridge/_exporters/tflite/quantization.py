"""QUANTIZE and DEQUANTIZE of activations. `integer.py` then fuses the ops between them."""

from typing import Any

from bridge._builder import Constant, Value
from bridge._builder.lowering import decomposed
from bridge._builder.lowering.quantization import grid_of_range, rounded
from bridge._builder.operations.quantization import Grid, grid_of
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime.quantization import dequantize, fake_quantize_range, quantize


def _quantized(w: Writer, x: Value, grid: Grid, *exact: Value) -> Value:
    """Unless an integer op replaces it, QUANTIZE will read `exact`: `x` on the grid by the source's rule."""
    return w.op("QUANTIZE", x, *exact, like=w.declare(x.type).like(grid))


@writes(quantize)
def _quantize(w: Writer, x: Value, *_: Any, ties: str) -> Value | None:
    if (grid := grid_of(w.node)) is None or isinstance(x, Constant):
        return None
    exact = [] if ties == "any" else [rounded(x / grid.scale, ties) * grid.scale]
    return _quantized(w, x, grid, *exact)


@writes(dequantize)
def _dequantize(w: Writer, q: Value, *_: Any) -> Value | None:
    if (grid := grid_of(w.node)) is None or isinstance(q, Constant):
        return None
    integers = w.tensor(q)
    if integers.scales and integers.grid != grid:  # the same integers, with another meaning
        integers = w.tensor(w.op("CAST", integers, like=q))
    # The ops that take plain integers ignore a scale.
    integers.scales, integers.zero = (grid.scale,), grid.zero
    return w.op("DEQUANTIZE", integers)


@writes(fake_quantize_range)
def _fake_quantize_range(w: Writer, x: Value, *parts: Value, **options: Any) -> Value | None:
    if (grid := grid_of_range(w.node)) is None:
        return None
    return w.op("DEQUANTIZE", _quantized(w, x, grid, decomposed(w.node.op, x, *parts, **options)))
