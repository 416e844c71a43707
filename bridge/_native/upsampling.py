"""The rule for a transposed convolution whose filter is a whole number of strides long.

Each phase of the stride is a plain convolution with its own taps. The decomposition, which takes every other
form, multiplies zeros between the samples instead.
"""

import math
from typing import Any

from bridge._builder.graph.nodes import Value
from bridge._builder.vocabulary import CONVS, TRANSPOSED_CONVS
from bridge._native import tensors
from bridge._native.scheduling.movement import Padded
from bridge._native.scheduling.rules import NO_EMITTER, RULES, Call, native, unless_float32
from bridge._native.scheduling.schedule import Schedule
from bridge._native.scheduling.windows import Ints
from bridge._native.tensors import Span, Tensor
from bridge._runtime.quantization import dequantize


def _unless_whole_taps(
    x: Value, w: Value, _: Any, stride: Ints, padding: Ints, extra: Ints, groups: int, dilation: Ints
) -> str | None:
    is_sound = (
        w.static_numel and min(*stride, groups) > 0 <= min(*padding, *extra) and not w.shape[0] % groups
    )
    if not is_sound or w.op is dequantize or set(dilation) != {1} or set(stride) == {1}:
        return NO_EMITTER
    is_whole = all(
        k % step == 0 and more < step for k, step, more in zip(w.shape[2:], stride, extra, strict=True)
    )
    return unless_float32(x) if is_whole else NO_EMITTER


@native(*TRANSPOSED_CONVS, unless=_unless_whole_taps)
def _transposed_conv(
    s: Schedule, node: Call, x: Tensor, w: Any, bias: Tensor | None, stride: Ints, padding: Ints, *others: Any
) -> Tensor:
    (extra, groups, ones), (inputs, outputs, *kernel), axes = others, w.shape, len(stride)
    taps, phases = [k // step for k, step in zip(kernel, stride, strict=True)], math.prod(stride)
    split = [size for pair in zip(taps, stride, strict=True) for size in pair]
    w = s.reshaped(s.held(w), [groups, inputs // groups, outputs, *split])
    w = tensors.sliced(w, {3 + 2 * i: range(count)[::-1] for i, count in enumerate(taps)})
    w = tensors.permuted(w, [0, *range(4, len(w.shape), 2), 2, 1, *range(3, len(w.shape), 2)])
    w = s.reshaped(w, [channels := groups * phases * outputs, inputs // groups, *taps])
    if bias is not None:
        bias = s.broadcast(s.reshaped(bias, [groups, 1, outputs]), [groups, phases, outputs])
        bias = s.reshaped(bias, [channels])
    widths = [(n - 1, n - 1 + (more > less)) for n, more, less in zip(taps, extra, padding, strict=True)]
    padded = Padded(x, [(0, 0), (0, 0), *widths])
    batch, counts = x.shape[0], [size - n + 1 for size, n in zip(padded.shape[2:], taps, strict=True)]
    conv = Call(CONVS[axes - 1], node.dtype, (batch, channels, *counts))
    y = RULES[conv.op](s, conv, padded, w, bias, ones, [0] * axes, ones, groups)
    y = s.reshaped(y, [batch, groups, *stride, outputs, *counts])
    y = tensors.permuted(y, [0, 1, 2 + axes, *(axis for i in range(axes) for axis in (3 + axes + i, 2 + i))])
    y = s.copy(y, [0, *range(3, len(y.shape)), 1, 2])
    y = s.reshaped(y, [batch, groups * outputs, *(n * step for n, step in zip(counts, stride, strict=True))])
    return tensors.sliced(y, {axis: Span(start, node.shape[axis]) for axis, start in enumerate(padding, 2)})
