"""Products, convolutions, pools, normalisations and resizing."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from bridge._builder import Constant, Dim, F, T, Value, call
from bridge._builder.graph.constants import as_stored, as_weight
from bridge._builder.graph.sizes import axis_of, product
from bridge._builder.operations import resize, tensors, windows
from bridge._builder.operations.norms import root
from bridge._builder.operations.resize import float32
from bridge._builder.operations.tensors import along, cast, is_weight, reduce, to_sizes
from bridge._errors import Invalid, Unsupported
from bridge._runtime import training
from bridge.frontends.onnx import protos
from bridge.frontends.onnx.ops.table import geometric, in_float32, op, widened
from bridge.frontends.registry import Floats, Ints, Sizes

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def delegated(
    name: str, inputs: Sequence[Value | None], attributes: dict[str, Any], opset: int = 13
) -> Value:
    """The first result of the ONNX op that a fused or quantised op contains."""
    function: Any = op.get(name)
    if causes := function.check(attributes):
        raise Unsupported("; ".join(causes))
    return function(inputs, attributes, opset=opset)[0]


@op
def Det(x: Value) -> Value:
    return cast(T.det(widened(x)), x.dtype)


@op
def MatMul(a: Value, b: Value) -> Value:
    return a @ b


@op
def Gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    _opset: int = 13,
) -> Value:
    """Integer operands need whole `alpha` and `beta`."""
    if not a.dtype.is_floating_point and (alpha % 1 or beta % 1):
        raise Unsupported("integer operands need whole alpha and beta")
    if _opset < 29 and a.dims is not None:  # from 29, it takes any rank
        a = a[None] if a.ndim == 1 else a  # as onnxruntime takes a vector
        if a.ndim != 2:
            raise Invalid(f"it multiplies matrices, and is given {a}")
    if transA and (rank := 2 if _opset < 29 else a.ndim) > 1:
        a = T.permute(a, [*range(rank - 2), rank - 1, rank - 2])
    b = T.permute(b, [1, 0]) if transB else b
    y = a @ b * alpha
    if c is None or beta == 0:
        return y
    is_bias = is_weight(b) and c.static_numel == b.shape[1] and c.shape[-1:] == b.shape[1:]
    return y + as_weight(T.reshape(c, [-1]) if is_bias else c) * beta


@op
def Einsum(*operands: Value, equation: str) -> Value:
    return tensors.einsum(equation, operands)


def geometry(
    x: Value,
    kernel: Sequence[Dim],
    strides: Ints | None,
    dilations: Ints | None,
    pads: Ints | None,
    auto_pad: str,
) -> tuple[Ints, windows.Pads, Ints]:
    axes = len(kernel)
    strides, dilations = strides or [1] * axes, dilations or [1] * axes
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * axes
    if (x.ndim - 2, len(strides), len(dilations), len(pads)) != (axes, axes, axes, 2 * axes) or min(
        *strides, *dilations
    ) < 1:
        raise Invalid(f"its strides, dilations and pads do not fit a window of {axes} axes on {x}")
    if auto_pad.startswith("SAME"):
        return (
            strides,
            windows.same_pads(x.shape[2:], kernel, strides, dilations, auto_pad == "SAME_LOWER"),
            dilations,
        )
    return strides, list(zip(pads[:axes], pads[axes:], strict=True)), dilations


@op
def Conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """For 1 to 3 spatial axes."""
    return windows.conv(x, w, b, *geometry(x, w.shape[2:], strides, dilations, pads, auto_pad), group)


@op
def ConvTranspose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    """For 1 to 3 spatial axes."""
    strides, given, dilations = geometry(x, w.shape[2:], strides, dilations, pads, auto_pad)
    crops = []
    for i, (size, k, (before, after)) in enumerate(zip(x.shape[2:], w.shape[2:], given, strict=True)):
        extra = output_padding[i] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            overhang = dilations[i] * (k - 1) + 1 + extra - strides[i]
            total = size * strides[i] + overhang - output_shape[i - len(given)] if output_shape else overhang
            cropped = T.sym_max(total, 0)  # a result that is too short grows at its end
            before = cropped // 2 if auto_pad == "SAME_UPPER" else cropped - cropped // 2
            after = (total if output_shape else cropped) - before
        crops.append((before, after - extra))
    return windows.conv_transpose(x, w, b, strides, crops, dilations, group)


@op
def MaxPool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    _outputs: int = 1,
) -> tuple[Value, ...]:
    strides, padding, dilations = geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    if _outputs == 1 and not ceil_mode:
        return (windows.pool(x, "max", kernel_shape, strides, padding, dilations, overhang=True),)
    padding = (windows.ceil_pads if ceil_mode else windows.overhung_pads)(
        x.shape[2:], kernel_shape, strides, padding, dilations
    )
    y = windows.plain_pool(x, "max", kernel_shape, strides, padding, dilations, overhang=False)
    if _outputs == 1:
        return (y,)
    order = [0, 1, *(reversed if storage_order else list)(range(2, x.ndim))]
    positions = T.permute(T.reshape(T.arange(product(x.shape)), [x.shape[axis] for axis in order]), order)
    return y, windows.first_maxima(x, y, positions, kernel_shape, strides, padding, dilations)


@op
@in_float32
def AveragePool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    _opset: int = 13,
) -> Value:
    """Not with `dilations`, `count_include_pad` and a `ceil_mode` that adds a window, all at once."""
    strides, given, dilations = geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    # From opset 19, onnxruntime does not count what a window overhangs.
    if not ceil_mode and (_opset < 19 or not count_include_pad or set(given) == {(0, 0)}):
        kind = "padded mean" if count_include_pad and _opset < 19 else "mean"
        return windows.pool(x, kind, kernel_shape, strides, given, dilations, overhang=True)
    extended = windows.ceil_pads if ceil_mode else windows.overhung_pads
    padding = extended(x.shape[2:], kernel_shape, strides, given, dilations)
    # Without dilations the specification points to PyTorch, which like onnxruntime does not count it.
    if ceil_mode and count_include_pad and padding != given and max(dilations) > 1:
        raise Unsupported("runtimes disagree on whether what a dilated window overhangs counts as padding")
    return windows.average_pool(
        x, kernel_shape, strides, padding, dilations, given if count_include_pad else None
    )


@op
@in_float32
def LpPool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Value:
    strides, padding, dilations = geometry(x, kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode:
        padding = windows.ceil_pads(x.shape[2:], kernel_shape, strides, padding, dilations)
    mean = windows.pool(
        T.abs(x) ** p, "padded mean", kernel_shape, strides, padding, dilations, overhang=not ceil_mode
    )
    return root(mean * product(kernel_shape), p)


def _global_pool(reduction: object) -> Callable[[Value], Value]:
    return lambda x: reduce(reduction, x, range(2, x.ndim), True)


op.add_all({"GlobalAveragePool": torch.mean, "GlobalMaxPool": torch.amax}, _global_pool)


@op
@in_float32
def GlobalLpPool(x: Value, *, p: int = 2) -> Value:
    return root(_global_pool(torch.sum)(T.abs(x) ** p), p)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = reduce(torch.mean, x, axes, True)
    return mean, reduce(torch.mean, (x - mean) * (x - mean), axes, True)


def _stashed(x: Value, stash_type: int) -> Value:
    wide = protos.dtype(stash_type)
    return cast(x, wide) if wide.itemsize > x.dtype.itemsize else x


@op
def BatchNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    _outputs: int,
) -> tuple[Value, ...]:
    """Training outputs from opset 14."""
    rows = T.reshape(x, [x.shape[0], product(x.shape[1:])]) if not spatial or x.ndim == 1 else x
    stored = as_stored(mean), as_stored(var), as_weight(scale), as_weight(bias)
    mean_in, var_in, scale, bias = (cast(T.reshape(t, [-1]), x.dtype) for t in stored)
    if not training_mode:
        if _outputs > 1:
            raise Unsupported("its training outputs are supported from opset 14")
        operands = rows, mean_in, var_in, scale, bias
        if all(isinstance(t, Constant) and t.dtype == x.dtype for t in (mean, var)):  # they can be updated
            return (T.reshape(call(training.batch_norm, *operands, eps=epsilon, momentum=momentum), x.shape),)
        return (T.reshape(F.batch_norm(*operands, eps=epsilon), x.shape),)
    batch_mean, batch_var = _moments(widened(x), [0, *range(2, x.ndim)])
    y = cast((widened(x) - batch_mean) * T.rsqrt(batch_var + epsilon), x.dtype) * along(
        scale, 1, x.ndim
    ) + along(bias, 1, x.ndim)
    pairs = (mean, batch_mean), (var, batch_var)
    return y, *(old * momentum + cast(T.reshape(new, [-1]), old.dtype) * (1 - momentum) for old, new in pairs)


@op
def InstanceNormalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return F.group_norm(x, int(scale.shape[0]), as_weight(scale), as_weight(bias), epsilon)


@op
def GroupNormalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    _opset: int,
) -> Value:
    scale, bias = as_weight(scale), as_weight(bias)
    if _opset < 21:  # one scale for each group
        scale, bias = (
            T.reshape(T.tile(t[:, None], [1, x.shape[1] // num_groups]), [-1]) for t in (scale, bias)
        )
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@op
def LayerNormalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    axis, wide = axis_of(axis, x.ndim), _stashed(x, stash_type)
    mean, var = _moments(wide, range(axis, x.ndim))
    inverse_deviation, scale, bias = T.rsqrt(var + epsilon), as_weight(scale), as_weight(bias)
    if scale.static_numel and x.shape[axis:] == scale.shape and (bias is None or bias.shape == scale.shape):
        y = F.layer_norm(x, scale.shape, scale, bias, epsilon)
    else:
        y = cast((wide - mean) * inverse_deviation, x.dtype) * scale
        y = y if bias is None else y + bias
    return y, cast(mean, protos.dtype(stash_type)), cast(inverse_deviation, protos.dtype(stash_type))


@op
def RMSNormalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide = _stashed(x, stash_type)
    power = reduce(torch.mean, wide * wide, range(axis_of(axis, x.ndim), x.ndim), True)
    return cast(wide * T.rsqrt(power + epsilon), scale.dtype) * as_weight(scale)


@op
@in_float32
def MeanVarianceNormalization(x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    mean, var = _moments(x, axes)
    return (x - mean) / (root(var) + epsilon)


@op
@in_float32
def LpNormalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    total = T.sum(T.abs(x) if p == 1 else x * x, [axis], True)
    total = T.where(T.eq(total, 0.0), 1.0, total)
    return x / (total if p == 1 else T.sqrt(total))


@op
@in_float32
def LRN(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    squares = T.reshape(x * x, [x.shape[0], 1, x.shape[1], product(x.shape[2:])])
    pads = [((size - 1) // 2, size // 2), (0, 0)]
    mean = windows.average_pool(squares, [size, 1], [1, 1], pads, [1, 1], pads)
    return x / (T.reshape(mean, x.shape) * alpha + bias) ** beta


def _scaled(size: Dim, scale: Value) -> Dim:
    if isinstance(scale, Constant) and (number := float(scale.tensor)).is_integer():
        return size * int(number)
    return T.sym_max(*to_sizes(cast(float32(size) * float32(scale), torch.int64)), 0)


@op
def Resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: resize.Alignment = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: resize.Mode = "nearest",
    nearest_mode: resize.Rounding = "round_prefer_floor",
    _opset: int,
) -> Value:
    """`antialias` needs fixed sizes or scales."""
    if _opset < 11:
        return Upsample(x, roi, mode=mode)
    roi, scales = geometric(roi), geometric(scales)
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    if (len(sizes) if sizes else None if scales is None else scales.static_numel) != len(axes):
        raise Invalid("it needs either a scale or a size for each axis")
    if scales is not None and not sizes:
        wanted = [
            resize.Axis(axis, _scaled(x.shape[axis], scales[i]), scales[i]) for i, axis in enumerate(axes)
        ]
    else:
        wanted = list(map(resize.Axis, axes, sizes or ()))
    if sizes and keep_aspect_ratio_policy != "stretch":
        ratios = T.stack([float32(a.size) / float32(x.shape[a.axis]) for a in wanted])
        scale = (T.amin if keep_aspect_ratio_policy == "not_larger" else T.amax)(ratios, [0])
        rounded = (to_sizes(cast(float32(x.shape[axis]) * scale + 0.5, torch.int64))[0] for axis in axes)
        wanted = [
            resize.Axis(axis, T.sym_max(size, 0), scale) for axis, size in zip(axes, rounded, strict=True)
        ]
    if coordinate_transformation_mode == "tf_crop_and_resize":
        if roi is None:
            raise Invalid("tf_crop_and_resize needs a region")
        wanted = [a._replace(region=(roi[i], roi[i + len(axes)])) for i, a in enumerate(wanted)]
    options = nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value
    return resize.resize(x, wanted, resize.Filter(mode, coordinate_transformation_mode, *options))


@op
def Upsample(
    x: Value,
    scales: Floats | Value | None,
    *,
    mode: Literal["nearest", "linear", "bilinear", "cubic"] = "nearest",
) -> Value:
    factors = tensors.as_value(torch.tensor(scales) if isinstance(scales, list) else scales, torch.float32)  # type: ignore[arg-type]
    factors = geometric(factors)
    for axis in range(x.ndim):
        scale = factors[axis]
        if mode == "nearest" and not isinstance(scale, Constant):
            tensors.require(
                scale >= 1.0, "a nearest resize of opset 10 or older with run-time scales cannot shrink"
            )
        shrinks = isinstance(scale, Constant) and scale.tensor.item() < 1  # onnxruntime rounds up then
        how = resize.Filter(
            "linear" if mode == "bilinear" else mode, "asymmetric", "ceil" if shrinks else "floor"
        )
        x = resize.resize(x, [resize.Axis(axis, _scaled(x.shape[axis], scale), scale)], how)
    return x
