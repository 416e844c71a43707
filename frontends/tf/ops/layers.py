"""Products, convolutions, pools and normalisations."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from bridge._builder import Constant, F, T, Value
from bridge._builder.formats import tf_semantics
from bridge._builder.formats.tf_semantics import channels_first, channels_last, pairs, ranked
from bridge._builder.graph.constants import as_stored, as_weight, literal, number_in
from bridge._builder.graph.sizes import largest, product, with_rank
from bridge._builder.operations import tensors, windows
from bridge._builder.operations.gradients import stop_gradient
from bridge._builder.operations.indexing import require_all
from bridge._builder.operations.tensors import along, cast, extreme, from_sizes, move_axis, reduce
from bridge._errors import Invalid, Unsupported
from bridge.frontends.registry import Ints, Sizes
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.axes import constants
from bridge.frontends.tf.ops.signals import conjugate
from bridge.frontends.tf.ops.table import op
from bridge.frontends.tf.patterns import BATCH_NORMALIZATION, LAYER_NORMALIZATION, NET_PADDING

Padding = Literal["SAME", "VALID", "EXPLICIT"]
Format = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]


@op.also("SparseMatMul")
def MatMul(a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    a, b = (T.permute(x, [1, 0] if swap else [0, 1]) for x, swap in ((a, transpose_a), (b, transpose_b)))
    return a @ b


@op.also("BatchMatMul")
def BatchMatMulV2(a: Value, b: Value, *, adj_x: bool, adj_y: bool) -> Value:
    a, b = (conjugate(move_axis(x, -1, -2)) if swap else x for x, swap in ((a, adj_x), (b, adj_y)))
    return a @ b


@op
def BatchMatMulV3(a: Value, b: Value, *, Tout: int, adj_x: bool, adj_y: bool) -> Value:
    return BatchMatMulV2(cast(a, protos.dtype(Tout)), cast(b, protos.dtype(Tout)), adj_x=adj_x, adj_y=adj_y)


@op
def Einsum(*operands: Value, equation: str) -> Value:
    if len(set(result := equation.partition("->")[2].replace(".", ""))) < len(result):
        raise Unsupported(f"the result of {equation!r} repeats an axis")
    return tensors.einsum(equation, operands)


@op.also("BiasAddV1")
def BiasAdd(x: Value, bias: Value, *, data_format: Format = "NHWC") -> Value:
    return x + (as_weight(bias) if data_format[-1] == "C" else along(as_weight(bias), 1, x.ndim))


class _Layout(NamedTuple):
    data_format: str
    rank: int

    def to_torch(self, x: Value) -> Value:
        return channels_first(x, self.rank) if self.data_format[-1] == "C" else ranked(x, self.rank)

    def from_torch(self, x: Value) -> Value:
        return channels_last(x) if self.data_format[-1] == "C" else x

    def spatial(self, per_axis: Sequence[Any], neutral: Any = 1) -> list[Any]:
        """`neutral` is what the batch and the channels must have, unless it is None."""
        if len(per_axis) != self.rank or (neutral == 1 and min(per_axis) < 1):
            raise Invalid(f"{list(per_axis)} does not fit {self.rank} axes")
        spatial = list(per_axis)
        others = [spatial.pop(-1 if self.data_format[-1] == "C" else 1), spatial.pop(0)]
        if neutral is not None and others != [neutral] * 2:
            raise Unsupported("a window, stride or padding across the batch or channels is not supported")
        return spatial

    def pads(
        self, padding: str, explicit: Ints, sizes: Sizes, kernel: Sizes, strides: Sizes, dilations: Ints
    ) -> windows.Pads:
        if padding == "EXPLICIT":
            return self.spatial(pairs(explicit), (0, 0))
        return tf_semantics.window_pads(padding == "SAME", sizes, kernel, strides, dilations)


def _filter(w: Value, rank: int) -> Value:
    """[*kernel, inputs, outputs] as [outputs, inputs, *kernel]."""
    return T.permute(as_weight(w), [rank - 1, rank - 2, *range(rank - 2)])


@op.also("Conv3D", "DepthwiseConv2dNative")
def Conv2D(
    x: Value,
    w: Value,
    *,
    strides: Ints,
    padding: Padding,
    data_format: Format,
    dilations: Ints,
    explicit_paddings: Ints = (),
    _node: Node,
) -> Value:
    layout = _Layout(data_format, len(data_format))
    x = layout.to_torch(x)
    if _node.op == "DepthwiseConv2dNative":
        height, width, channels, multiplier = ranked(w, 4).shape
        groups = channels if isinstance(channels, int) else int(x.shape[1])
        w = _filter(T.reshape(as_weight(w), [height, width, 1, channels * multiplier]), 4)
    else:
        w = _filter(w, layout.rank)
        found = x.shape[1] // w.shape[1]
        groups = found if isinstance(found, int) else 1  # if there are more, torch refuses the call
    strides, dilations = layout.spatial(strides), layout.spatial(dilations)
    pads = layout.pads(padding, explicit_paddings, x.shape[2:], w.shape[2:], strides, dilations)
    return layout.from_torch(windows.conv(x, w, None, strides, pads, dilations, groups))


@op.also("Conv3DBackpropInputV2")
def Conv2DBackpropInput(
    shape: Sizes,
    w: Value,
    x: Value,
    *,
    strides: Ints,
    padding: Padding,
    data_format: Format,
    dilations: Ints,
    explicit_paddings: Ints = (),
) -> Value:
    layout = _Layout(data_format, len(data_format))
    x, w = layout.to_torch(x), _filter(w, layout.rank)
    sizes = shape if len(shape) == layout.rank - 2 else layout.spatial(shape, None)
    channels = w.shape[1] if sizes is shape else shape[data_format.index("C")]
    groups = channels // w.shape[1] if isinstance(channels, int) else 1
    window = w.shape[2:], layout.spatial(strides), layout.spatial(dilations)
    pads = layout.pads(padding, explicit_paddings, sizes, *window)
    crops = tf_semantics.transposed_crops(pads, x.shape[2:], sizes, *window)
    y = windows.conv_transpose(x, w, None, window[1], crops, window[2], int(groups))
    return layout.from_torch(T.reshape(y, [y.shape[0], channels, *sizes]))


def _max_pool_of_any_window(x: Value, ksize: Sizes, strides: Sizes, padding: str, layout: _Layout) -> Value:
    """For sizes that are known only at run time."""
    given = from_sizes([*ksize, *strides])
    is_spatial = literal([letter in "HW" for letter in layout.data_format] * 2)
    require_all(T.where(is_spatial, given > 0, T.eq(given, 1)), "a window is empty, or not spatial")
    kernel, steps = ([largest(n, 1) for n in layout.spatial(ns, None)] for ns in (ksize, strides))
    x, window = layout.to_torch(x), (kernel, steps, [1, 1])
    x = windows.pad(x, layout.pads(padding, (), x.shape[2:], *window), value=extreme(x.dtype, highest=False))
    values = windows.windows(x, *window)
    return layout.from_torch(T.gather(values, 4, T.argmax(values, 4, True))[..., 0])


def _pool(kind: Literal["max", "mean"]) -> Callable[..., Value]:
    def run(
        x: Value,
        ksize: Sizes,
        strides: Sizes,
        *,
        padding: Padding,
        data_format: Format,
        explicit_paddings: Ints = (),
    ) -> Value:
        layout = _Layout(data_format, len(data_format))
        if constants([*ksize, *strides]) is None:
            return _max_pool_of_any_window(x, ksize, strides, padding, layout)
        if kind == "max" and data_format == "NHWC" and ksize == strides == [1, 1, 1, ksize[-1]] != [1] * 4:
            x, count = ranked(x, 4), largest(ksize[-1], 1)
            return T.amax(T.reshape(x, [*x.shape[:3], x.shape[3] // count, count]), [4])
        x, kernel, strides = layout.to_torch(x), layout.spatial(ksize), layout.spatial(strides)
        ones = [1] * len(kernel)
        pads = layout.pads(padding, explicit_paddings, x.shape[2:], kernel, strides, ones)
        return layout.from_torch(windows.pool(x, kind, kernel, strides, pads, ones, overhang=False))

    return run


op.add_all(dict.fromkeys(("MaxPool", "MaxPoolV2", "MaxPool3D"), "max"), _pool)
op.add_all(dict.fromkeys(("AvgPool", "AvgPool3D"), "mean"), _pool)


@op
def MaxPoolWithArgmax(
    x: Value, *, ksize: Ints, strides: Ints, Targmax: int, padding: Padding, include_batch_in_index: bool
) -> Sequence[Value]:
    layout, x = _Layout("NHWC", 4), ranked(x, 4)
    counted = x.shape if include_batch_in_index else x.shape[1:]
    positions = layout.to_torch(T.broadcast_to(T.reshape(T.arange(product(counted)), counted), x.shape))
    x, kernel, strides = layout.to_torch(x), layout.spatial(ksize), layout.spatial(strides)
    window = kernel, strides, layout.pads(padding, (), x.shape[2:], kernel, strides, [1, 1]), [1, 1]
    y = windows.pool(x, "max", *window, overhang=False)
    found = cast(windows.first_maxima(x, y, positions, *window), protos.dtype(Targmax))
    return layout.from_torch(y), layout.from_torch(found)


@op
def ExtractImagePatches(x: Value, *, ksizes: Ints, strides: Ints, rates: Ints, padding: Padding) -> Value:
    layout = _Layout("NHWC", 4)
    x, window = layout.to_torch(x), [layout.spatial(numbers) for numbers in (ksizes, strides, rates)]
    patches = windows.windows(windows.pad(x, layout.pads(padding, (), x.shape[2:], *window)), *window)
    batch, channels, rows, columns, count = patches.shape
    return T.reshape(T.permute(patches, [0, 2, 3, 4, 1]), [batch, rows, columns, count * channels])


@op
def LRN(x: Value, *, depth_radius: int, bias: float, alpha: float, beta: float) -> Value:
    return tf_semantics.local_response_norm(ranked(x, 4), depth_radius, bias, alpha, beta)


@op.also("FusedBatchNormV2", "FusedBatchNormV3")
def FusedBatchNorm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    exponential_avg_factor: float,
    data_format: Format,
    is_training: bool,
) -> Sequence[Value]:
    layout = _Layout(data_format, len(data_format))
    wide = cast(layout.to_torch(x), scale.dtype)
    scale, offset, mean, variance = as_weight(scale), as_weight(offset), as_stored(mean), as_stored(variance)
    if not is_training:
        y = F.batch_norm(wide, mean, variance, scale, offset, eps=epsilon)
        return layout.from_torch(cast(y, x.dtype)), mean, variance
    axes = [0, *range(2, layout.rank)]
    count = product(wide.shape[axis] for axis in axes)
    centred = wide - along(batch_mean := reduce(torch.mean, wide, axes, False), 1, wide.ndim)
    spread = reduce(torch.mean, centred * centred, axes, False)
    y = centred * along(T.rsqrt(spread + epsilon) * scale, 1, wide.ndim) + along(offset, 1, wide.ndim)
    if wide.ndim == 4 and wide.shape[0] == wide.shape[3] == 1 and isinstance(wide.shape[2], int):
        # Keras 2's layer norm. Its channels are the rows of the batch, which `shapes=` must see to be apart.
        rows = F.layer_norm(T.reshape(wide, wide.shape[1:3]), wide.shape[2:3], None, None, epsilon)
        y = T.reshape(rows * scale[:, None] + offset[:, None], wide.shape)
    moments, rate = [batch_mean, spread * count / largest(count - 1, 1)], exponential_avg_factor
    if rate != 1:
        moments = [old * (1 - rate) + new * rate for old, new in zip((mean, variance), moments, strict=True)]
    return layout.from_torch(cast(y, x.dtype)), *map(stop_gradient, moments)


@op
def BatchNormWithGlobalNormalization(
    x: Value,
    mean: Value,
    variance: Value,
    offset: Value,
    scale: Value,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Value:
    scale = as_weight(scale) if scale_after_normalization else tensors.full(mean.shape, 1, x.dtype)
    statistics = as_stored(mean), as_stored(variance)
    return channels_last(
        F.batch_norm(channels_first(x), *statistics, scale, as_weight(offset), eps=variance_epsilon)
    )


def _batch_normalization(
    x: Value, mean: Value, variance: Value, epsilon: Value, *rest: Value, scaled: bool
) -> Value:
    scale, offset = rest[0] if scaled else None, rest[-1] if len(rest) > scaled else None
    vectors = [mean, variance, *rest]
    if epsilon.dims == () and (number_in(epsilon) or 0) > 0 and (axis := _channel_axis(x, vectors)):
        ones = literal(torch.ones(mean.static_numel or 0), x.dtype)
        stored = as_stored(mean), as_stored(variance), as_weight(scale), as_weight(offset)
        flat = [
            fill if t is None else T.reshape(t, [-1])
            for t, fill in zip(stored, (ones, ones, ones, ones * 0), strict=True)
        ]
        return move_axis(F.batch_norm(move_axis(x, axis, 1), *flat, eps=number_in(epsilon)), 1, axis)
    gain = T.rsqrt(variance + epsilon) if scale is None else T.rsqrt(variance + epsilon) * scale
    return x * gain + (-mean * gain if offset is None else offset - mean * gain)


def _channel_axis(x: Value, vectors: Sequence[Value]) -> int | None:
    """The one axis of `x` along which they lie, if they are stored tensors of one shape."""
    if x.dims is None or not all(isinstance(v, Constant) and v.dims == vectors[0].dims for v in vectors):
        return None
    shape = with_rank(vectors[0].shape, x.ndim)
    axes = [axis for axis, size in enumerate(shape) if size != 1] or [x.ndim - 1]
    fits = len(axes) == 1 and len(shape) == x.ndim > 1 and x.shape[axes[0]] == shape[axes[0]]
    return axes[0] if fits else None


op.add(BATCH_NORMALIZATION, _batch_normalization)


def _layer_normalization(x: Value, epsilon: Value, gain: Value, offset: Value | None = None) -> Value:
    eps, width = number_in(epsilon) if epsilon.dims == () else None, x.dims and x.shape[-1]
    if (
        eps
        and eps > 0
        and isinstance(width, int)
        and all(v is None or v.dims == (width,) for v in (gain, offset))
    ):
        return F.layer_norm(x, [width], gain, offset, eps)
    centred = x - T.mean(x, [-1], True)
    root = T.sqrt(T.mean(centred * centred, [-1], True) + epsilon)
    y = T.where(T.eq(root, 0), 0, centred / root) * gain
    return y if offset is None else y + offset


op.add(LAYER_NORMALIZATION, _layer_normalization)


def _net_padding(x: Value, pads: Sizes, crops: Sizes) -> Value:
    """Cropping a convolution's result is the same as padding its input less."""
    amounts = pairs([pad - crop for pad, crop in zip(pads, crops, strict=True)])
    return windows.pad(ranked(x, len(amounts) + 2), [*amounts, (0, 0)])


op.add(NET_PADDING, _net_padding)
