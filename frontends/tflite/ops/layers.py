"""Products, convolutions, pools and resizing. TFLite's images are channels last."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from bridge._builder import FFT, Constant, F, T, Value, call
from bridge._builder.formats import tf_semantics as tf
from bridge._builder.graph.constants import as_weight
from bridge._builder.graph.sizes import largest, product
from bridge._builder.operations import indexing, windows
from bridge._builder.operations.norms import root
from bridge._builder.operations.quantization import dequantize, quantized_parts
from bridge._builder.operations.tensors import move_axis
from bridge._errors import Invalid
from bridge._runtime import int8
from bridge.frontends.registry import Ints, Sizes
from bridge.frontends.tflite.ops.table import op

Padding = Literal[0, 1]
SAME = 0
FILTER_ORDERS = {"CONV_2D": [0, 3, 1, 2], "DEPTHWISE_CONV_2D": [3, 0, 1, 2], "TRANSPOSE_CONV": [3, 0, 1, 2]}


def linear(x: Value, weight: Value, bias: Value | None, rounds: bool, asymmetric: bool) -> Value:
    """With `rounds`, each row is rounded to 8 bits as a hybrid kernel does it."""
    if rounds and not asymmetric and (parts := quantized_parts(weight)) and parts[1].shape[1:] in ((), (1,)):
        return call(int8.linear, x, parts[0], T.reshape(parts[1], [-1]), as_weight(bias))
    return F.linear(_rounded(x, [-1], asymmetric) if rounds else x, as_weight(weight), as_weight(bias))


def _rounded(x: Value, axes: Sequence[int], asymmetric: bool) -> Value:
    return call(int8.round_rows_asymmetric if asymmetric else int8.round_rows, x, axes)


def as_rows(x: Value, weight: Value) -> Value:
    whole_rows = x.shape[-1:] == weight.shape[-1:]
    return T.reshape(x, [product(x.shape[:-1]) if whole_rows else -1, weight.shape[-1]])


@op
def FULLY_CONNECTED(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    keep_num_dims: bool = False,
    asymmetric_quantize_inputs: bool = False,
    quantized_bias_type: int = 0,
    _rounds: bool,
) -> Value:
    x = x if keep_num_dims else as_rows(x, weight)
    bias = None if bias is None else T.reshape(bias, [-1])
    return linear(x, weight, bias, _rounds, asymmetric_quantize_inputs)


@op
def BATCH_MATMUL(
    a: Value,
    b: Value,
    *,
    adj_x: bool = False,
    adj_y: bool = False,
    asymmetric_quantize_inputs: bool = False,
    _rounds: bool,
) -> Value:
    a, b = (move_axis(x, -1, -2) if flipped else x for x, flipped in ((a, adj_x), (b, adj_y)))
    return (_rounded(a, [-1], asymmetric_quantize_inputs) if _rounds else a) @ b


@op
def EMBEDDING_LOOKUP(indices: Value, table: Value) -> Value:
    indices = indexing.unwrapped(indices)
    if (parts := quantized_parts(table)) is None or isinstance(indices, Constant):
        return indexing.gather(table, 0, indices)
    values, scale = parts
    by_row = scale.ndim and scale.shape[0] != 1
    return dequantize(
        indexing.gather(values, 0, indices), indexing.gather(scale, 0, indices) if by_row else scale
    )


def _pads(sizes: Sizes, kernel: Sizes, strides: Ints, dilations: Ints, padding: int) -> windows.Pads:
    if not len(sizes) == len(kernel) == len(strides) or min(*strides, *dilations, *kernel) < 1:
        raise Invalid(f"a window of {list(kernel)} with strides {list(strides)} does not fit {list(sizes)}")
    return tf.window_pads(padding == SAME, sizes, kernel, strides, dilations)


def _convolution(order: Ints, depthwise: bool = False) -> Callable[..., Value]:
    """`order` takes the filter's axes to torch's."""

    def run(
        x: Value,
        weight: Value,
        bias: Value | None = None,
        *,
        strides: Ints,
        dilations: Ints,
        padding: Padding = 0,
        depth_multiplier: int = 0,
        quantized_bias_type: int = 0,
        _rounds: bool,
    ) -> Value:
        weight = T.permute(as_weight(weight), order)
        groups = int(x.shape[-1]) if depthwise else int(x.shape[-1]) // int(weight.shape[1])
        pads = _pads(x.shape[1:-1], weight.shape[2:], strides, dilations, padding)
        x = tf.channels_first(x, weight.ndim)
        if _rounds and (parts := quantized_parts(weight)):
            per_channel = len(parts[1].tensor.unique()) > 1
            x = _rounded(x, list(range(1, x.ndim)), asymmetric=per_channel or depthwise or groups > 1)
        return tf.channels_last(windows.conv(x, weight, bias, strides, pads, dilations, groups))

    return run


op.add("CONV_2D", _convolution(FILTER_ORDERS["CONV_2D"]))
op.add("DEPTHWISE_CONV_2D", _convolution(FILTER_ORDERS["DEPTHWISE_CONV_2D"], depthwise=True))
op.add("CONV_3D", _convolution([4, 3, 0, 1, 2]))


def _transposed_convolution(order: Ints) -> Callable[..., Value]:
    def run(
        shape: Sizes,
        weight: Value,
        x: Value,
        bias: Value | None = None,
        *,
        strides: Ints,
        dilations: Ints = (1, 1),
        padding: Padding = 0,
        quantized_bias_type: int = 0,
        _rounds: bool,
    ) -> Value:
        weight = T.permute(as_weight(weight), order)
        kernel, wanted = weight.shape[2:], shape[1:-1]
        pads = _pads(wanted, kernel, strides, dilations, padding)
        crops = tf.transposed_crops(pads, x.shape[1:-1], wanted, kernel, strides, dilations)
        x = tf.channels_first(x, weight.ndim)
        x = _rounded(x, list(range(1, x.ndim)), asymmetric=True) if _rounds else x
        # Cropping last leaves the bias in the convolution, where an integer op needs it.
        late = [(largest(before, 0), largest(after, 0)) for before, after in crops]
        early = [(a - c, b - d) for (a, b), (c, d) in zip(crops, late, strict=True)]
        y = windows.conv_transpose(x, weight, bias, strides, early, dilations, 1)
        return tf.channels_last(windows.pad(y, [(-before, -after) for before, after in late]))

    return run


op.add("TRANSPOSE_CONV", _transposed_convolution(FILTER_ORDERS["TRANSPOSE_CONV"]))
op.add("CONV_3D_TRANSPOSE", _transposed_convolution([4, 3, 0, 1, 2]))


def _pool(function: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, *, filter_height: int, filter_width: int, strides: Ints, padding: Padding = 0) -> Value:
        kernel = [filter_height, filter_width]
        pads = _pads(x.shape[1:-1], kernel, strides, [1, 1], padding)
        return tf.channels_last(function(tf.channels_first(x), kernel, strides, pads, [1, 1], False))

    return run


def _l2_pool(x: Value, *window: Any) -> Value:
    return root(windows.pool(x * x, "mean", *window))


op.add("MAX_POOL_2D", _pool(lambda x, *window: windows.pool(x, "max", *window)))
op.add("AVERAGE_POOL_2D", _pool(lambda x, *window: windows.pool(x, "mean", *window)))
op.add("L2_POOL_2D", _pool(_l2_pool))


def _resize(function: Callable[..., Value]) -> Callable[..., Value]:
    def run(x: Value, size: Sizes, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
        return function(x, size, align_corners, half_pixel_centers)

    return run


op.add_all({"RESIZE_BILINEAR": tf.resize_bilinear, "RESIZE_NEAREST_NEIGHBOR": tf.resize_nearest}, _resize)


@op
def RFFT2D(x: Value, lengths: Ints) -> Value:
    height, width = lengths
    if height == 1:
        return FFT.rfft(x[..., :1, :], width, -1)
    return FFT.fft(FFT.rfft(x, width, -1), height, -2)
