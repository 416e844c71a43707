"""The colours and contrast of images, whose channels come last."""

import torch

from bridge._builder import T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.tensors import cast, reduce
from bridge.frontends.tf.ops.table import op


@op
def AdjustContrastv2(x: Value, factor: Value) -> Value:
    mean = reduce(torch.mean, x, [-3, -2], True)
    return (x - mean) * cast(factor, x.dtype) + mean


def _quotient(a: Value, b: Value) -> Value:
    return T.where(b > 0.0, a / T.where(b > 0.0, b, 1.0), 0.0)


def _parts(x: Value) -> tuple[Value, Value, Value]:
    """The hue as a fraction of a turn, the range of the channels, and the largest."""
    red, green, blue = chunk(x, -1, 3)
    value = T.amax(x, [-1], True)
    spread = value - T.amin(x, [-1], True)
    sixths = T.where(T.eq(green, value), blue - red + spread * 2.0, red - green + spread * 4.0)
    hue = _quotient(T.where(T.eq(red, value), green - blue, sixths), spread * 6.0)
    return T.where(hue < 0.0, hue + 1.0, hue), spread, value


def _channels(hue: Value, spread: Value, value: Value) -> Value:
    distance = T.abs(hue * 6.0 - literal([3.0, 2.0, 4.0], hue.dtype))
    shares = distance * literal([1.0, -1.0, -1.0], hue.dtype) + literal([-1.0, 2.0, 2.0], hue.dtype)
    return value - spread * (1.0 - T.clamp(shares, 0.0, 1.0))


@op
def RGBToHSV(x: Value) -> Value:
    hue, spread, value = _parts(x)
    return T.cat([hue, _quotient(spread, value), value], -1)


@op
def HSVToRGB(x: Value) -> Value:
    hue, saturation, value = chunk(stop_gradient(x), -1, 3)
    return _channels(hue, saturation * value, value)


@op
def AdjustHue(x: Value, turn: Value) -> Value:
    hue, spread, value = _parts(x)
    hue += cast(turn, x.dtype)
    return _channels(hue - T.floor(hue), spread, value)


@op
def AdjustSaturation(x: Value, factor: Value) -> Value:
    hue, spread, value = _parts(x)
    return _channels(hue, T.clamp(_quotient(spread, value) * cast(factor, x.dtype), 0.0, 1.0) * value, value)
