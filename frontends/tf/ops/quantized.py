"""The ops that round floats to a grid during quantisation-aware training."""

from collections.abc import Callable
from typing import Any, Literal

import torch

from bridge._builder import Constant, Kind, T, Value, call
from bridge._builder.graph.constants import as_stored, literal
from bridge._builder.graph.sizes import axis_of
from bridge._builder.operations.quantization import fake_quantize_nudged, fake_quantize_range, fixed
from bridge._builder.operations.tensors import along, cast, reduce
from bridge._errors import Invalid
from bridge._runtime import gradients
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.table import op

RoundMode = Literal["HALF_TO_EVEN", "HALF_UP"]


def _bits(count: int, least: int, most: int) -> int:
    if not least <= count <= most:
        raise Invalid(f"num_bits must be from {least} to {most}, not {count}")
    return count


def _end(x: Value, translator: Any) -> Value:
    """An end of a range trains only if it is a trainable variable."""
    trains = isinstance(x, Constant) and x.kind == Kind.WEIGHT and not translator.constants.frozen
    return x if trains else as_stored(x)


@op
def FakeQuantWithMinMaxArgs(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    ends = literal(min, x.dtype), literal(max, x.dtype)
    return fake_quantize_nudged(x, *ends, _bits(num_bits, 2, 16), narrow_range, "shifted product")


def _with_variable_ends(form: str) -> Callable[..., Value]:
    def run(
        x: Value, low: Value, high: Value, *, num_bits: int, narrow_range: bool, _translator: Any
    ) -> Value:
        ends = _end(low, _translator), _end(high, _translator)
        return fake_quantize_nudged(x, *ends, _bits(num_bits, 2, 16), narrow_range, form)

    return run


op.add("FakeQuantWithMinMaxVars", _with_variable_ends("shifted quotient"))
op.add("FakeQuantWithMinMaxVarsPerChannel", _with_variable_ends("shifted product"))


@op.also("QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def QuantizeAndDequantizeV2(
    x: Value,
    low: Value,
    high: Value,
    num_bits: int,
    *,
    signed_input: bool,
    range_given: bool,
    narrow_range: bool,
    axis: int,
    round_mode: RoundMode = "HALF_TO_EVEN",
    _node: Node,
) -> Value:
    # The end that needs the larger step sets it, and the other end moves out.
    source, x = x, T.detach(x)
    count = 2.0 ** (_bits(num_bits, 1, 62 - signed_input) - signed_input)
    first, last = (narrow_range - count) * signed_input, count - 1
    low, high = (fixed(as_stored(end)) for end in (low, high))
    low, high = (T.reshape(end, []) if axis == -1 else along(end, axis, x.ndim) for end in (low, high))
    # Only V4 stops the gradient outside the range, and it does so even if the range is not `range_given`.
    slope = cast((low <= x) & (x <= high), x.dtype) if _node.op.endswith("V4") else literal(1.0, x.dtype)
    if not range_given:
        others = [other for other in range(x.ndim) if axis == -1 or other != axis_of(axis, x.ndim)]
        low, high = (reduce(extreme, x, others, True) for extreme in (torch.amin, torch.amax))
    largest = torch.finfo(x.dtype).max
    from_low, from_high = (T.where(e * n > 0, n / e, largest) for e, n in ((low, first), (high, last)))
    by_low = from_low < from_high
    scale = T.where(by_low, low / first, high / last)
    ends = T.where(by_low, scale * last, high), T.where(by_low, low, scale * first)
    ends = ends if range_given else (literal(torch.inf, x.dtype), literal(-torch.inf, x.dtype))
    ties = "up" if round_mode == "HALF_UP" else "even"
    y = fake_quantize_range(x, *ends, T.minimum(from_low, from_high), scale, ties=ties)
    return call(gradients.with_slope, y, source, slope)
