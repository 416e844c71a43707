"""Type rules for the steps between real numbers and the integers that stand for them."""

from bridge._builder.graph.nodes import Type, Value
from bridge._builder.vocabulary.rules import broadcast_dims, float_dtype, types
from bridge._errors import Invalid
from bridge._runtime import quantization


def _on_grid(x: Value, scale: Value, zero: Value | None) -> Type:
    return Type(float_dtype(scale), broadcast_dims(x, scale, *([] if zero is None else [zero])))


@types(quantization.dequantize)
def _dequantize(q: Value, scale: Value, zero: Value | None = None) -> Type:
    return _on_grid(q, scale, zero)


@types(quantization.fake_quantize)
def _fake_quantize(x: Value, scale: Value, zero: Value | None, levels: str, *, ties: str = "even") -> Type:
    if levels not in quantization.LEVELS:
        raise Invalid(f"it cannot quantise to {levels}")
    return _on_grid(x, scale, zero)


@types(quantization.quantize)
def _quantize(x: Value, scale: Value, zero: Value | None, levels: str, *, ties: str = "even") -> Type:
    dims = _fake_quantize(x, scale, zero, levels).dims
    return Type(quantization.LEVELS[levels].dtype, dims)


@types(quantization.requantize)
def _requantize(
    sums: Value, multiplier: Value, zero: Value | None, levels: str, *, units: tuple[float, float]
) -> Type:
    return _quantize(sums, multiplier, zero, levels)


@types(quantization.fake_quantize_range)
def _fake_quantize_range(
    x: Value,
    high: Value,
    low: Value,
    inverse: Value,
    scale: Value,
    *,
    ties: str = "up",
    form: str = "product",
) -> Type:
    return Type(float_dtype(x, high, low, inverse, scale), broadcast_dims(x, high, low, inverse, scale))
