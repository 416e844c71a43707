"""The fused ops that onnxruntime's optimiser leaves in files."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch

from bridge._builder import F, T, Value
from bridge._builder.graph.constants import as_weight
from bridge._builder.operations.indexing import gather, unwrapped
from bridge._builder.operations.tensors import cast, full, move_axis
from bridge._errors import Invalid
from bridge.frontends.onnx.ops import elementwise, layers
from bridge.frontends.onnx.ops.layers import delegated
from bridge.frontends.onnx.ops.quantized import DequantizeLinear
from bridge.frontends.onnx.ops.table import op, op_in
from bridge.frontends.registry import Floats

microsoft = op_in("com.microsoft")

Activation = Literal[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + as_weight(bias)


@microsoft
def FusedMatMul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch: int, matrix: int) -> Value:
        x = move_axis(x, 0, -2) if batch else x
        return move_axis(x, -1, -2) if matrix and x.ndim > 1 else x

    return arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB) * alpha


@microsoft
def FusedGemm(
    a: Value, b: Value, c: Value | None = None, *, activation: Activation = "", **attributes: Any
) -> Value:
    numbers = {
        key.removeprefix("activation_"): x for key, x in attributes.items() if key.startswith("activation_")
    }
    y = delegated(
        "Gemm", [a, b, c], {key: x for key, x in attributes.items() if not key.startswith("activation_")}
    )
    return delegated(activation or "Identity", [y], numbers)


@microsoft
def FusedConv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: Activation = "",
    activation_params: Floats = (),
    **window: Any,
) -> Value:
    y = delegated("Conv", [x, w, b], window)
    keys = ("min", "max") if activation == "Clip" else () if activation == "HardSwish" else ("alpha", "beta")
    numbers = dict(zip(keys, activation_params, strict=False))
    return delegated(activation or "Identity", [y if z is None else y + z], numbers)


@microsoft
def Gelu(x: Value) -> Value:
    return F.gelu(x)


@microsoft
def BiasGelu(x: Value, bias: Value) -> Value:
    return F.gelu(_plus(x, bias))


@microsoft
def FastGelu(x: Value, bias: Value | None = None) -> Value:
    return F.gelu(_plus(x, bias), approximate="tanh")


@microsoft
def QuickGelu(x: Value, *, alpha: float = 1.702) -> Value:
    return elementwise.Swish(x, alpha=alpha)


@microsoft
def SkipLayerNormalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _plus(x, bias) + skip
    return *layers.LayerNormalization(total, gamma, beta, epsilon=epsilon), total


@op  # onnxruntime puts it in ONNX's own domain
def SimplifiedLayerNormalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Only the first output."""
    return layers.RMSNormalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)


@microsoft
def SkipSimplifiedLayerNormalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    """Not the two outputs that training uses."""
    total = _plus(x, bias) + skip
    return layers.RMSNormalization(total, gamma, epsilon=epsilon), None, None, total


@microsoft
def EmbedLayerNormalization(
    ids: Value,
    segment_ids: Value | None = None,
    words: Value | None = None,
    positions: Value | None = None,
    segments: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, Value, Value]:
    tables = [None if x is None else partial(gather, x, 0) for x in (words, positions, segments)]
    return _embedded((ids, position_ids, segment_ids), tables, gamma, beta, mask, epsilon)


@microsoft
def QEmbedLayerNormalization(ids: Value, *inputs: Value, epsilon: float = 1e-12) -> tuple[Value, ...]:
    if len(inputs) != 17:
        raise Invalid(f"it needs 18 inputs, and has {len(inputs) + 1}")

    def floats(i: int, rows: Value | None = None) -> Value:
        """Five tensors follow the segment ids, and their scales and zero points follow the mask."""
        values = inputs[1 + i] if rows is None else gather(inputs[1 + i], 0, rows)
        return DequantizeLinear(values, inputs[7 + i], inputs[12 + i])

    tables = [None if inputs[1 + i] is None else partial(floats, i) for i in range(3)]
    return _embedded((ids, None, inputs[0]), tables, floats(3), floats(4), inputs[6], epsilon)[:2]


def _embedded(
    indices: tuple[Value, Value | None, Value | None],
    tables: Sequence[Callable[[Value], Value] | None],
    gamma: Value | None,
    beta: Value | None,
    mask: Value | None,
    epsilon: float,
) -> tuple[Value, Value, Value]:
    """`indices` and `tables` are for words, positions and segments."""
    (ids, position_ids, segment_ids), (words, positions, segments) = indices, tables
    for given in indices:
        if given is not None:
            unwrapped(given)
    if words is None or positions is None or gamma is None:
        raise Invalid("it needs word and position embeddings, and gamma")
    total = words(ids) + positions(T.arange(ids.shape[1]) if position_ids is None else position_ids)
    total = total if segments is None or segment_ids is None else total + segments(segment_ids)
    lengths = (
        full(ids.shape[:1], 0, torch.int32) if mask is None else T.sum(cast(T.eq(mask, 1), torch.int32), [1])
    )
    return layers.LayerNormalization(total, gamma, beta, epsilon=epsilon)[0], lengths, total
