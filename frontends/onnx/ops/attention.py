"""ONNX's and onnxruntime's attention ops, on `scaled_dot_product_attention`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from bridge._builder import Dim, F, T, Value
from bridge._builder.formats.onnx_types import ONNX_DTYPES
from bridge._builder.graph.constants import as_weight, literal
from bridge._builder.graph.sizes import largest, with_rank
from bridge._builder.operations import windows
from bridge._builder.operations.indexing import chunk, split
from bridge._builder.operations.tensors import as_value, cast, require
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx.ops.quantized import MatMulIntegerToFloat
from bridge.frontends.onnx.ops.table import op, op_in
from bridge.frontends.registry import Ints

microsoft = op_in("com.microsoft")


def _heads(x: Value, count: int) -> Value:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or count < 1:
        raise Invalid(f"{x} cannot be split into {count} heads")
    return T.permute(T.reshape(x, [*x.shape[:2], count, x.shape[2] // count]), [0, 2, 1, 3])


def _merged(y: Value) -> Value:
    return T.reshape(T.permute(y, [0, 2, 1, 3]), [y.shape[0], y.shape[2], y.shape[1] * y.shape[3]])


def _repeated(x: Value, heads: Dim) -> Value:
    batch, groups, *rest = x.shape
    if groups == heads:
        return x
    return T.reshape(
        T.broadcast_to(x[:, :, None], [batch, groups, heads // groups, *rest]), [batch, heads, *rest]
    )


def _after(past: Value | None, x: Value) -> Value:
    return x if past is None else T.cat([past, x], 2)


def _bias(allowed: Value, dtype: torch.dtype, otherwise: float = -torch.inf) -> Value:
    return T.where(allowed, literal(0.0, dtype), otherwise)


def _attend(
    q: Value, k: Value, v: Value, biases: list[Value], causal: Dim | Value | None, scale: float | None
) -> Value:
    """With `causal`, query i sees the keys up to i + causal."""
    if causal is not None and (biases or causal != 0):
        biases = [*biases, _bias(T.arange(k.shape[2]) <= T.arange(q.shape[2])[:, None] + causal, q.dtype)]
    bias = sum(biases[1:], biases[0]) if biases else None
    if bias is not None:
        bias = T.reshape(bias, with_rank(bias.shape, 4))
    k, v = (_repeated(x, q.shape[1]) for x in (k, v))
    return F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=bias is None and causal is not None, scale=scale
    )


@op
def Attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    _outputs: int,
    _expand: Callable[[], Sequence[Value]],
) -> Sequence[Value]:
    precise = softmax_precision in (0, ONNX_DTYPES[query.dtype], 1 if query.dtype != torch.float64 else 0)
    if softcap or _outputs > 3 or not precise or value.dtype != query.dtype:
        return _expand()  # torch's call never shows the scores
    q = _heads(query, q_num_heads)
    k, v = _after(past_key, _heads(key, kv_num_heads)), _after(past_value, _heads(value, kv_num_heads))
    keys, biases = T.arange(k.shape[2]), []
    offset: Dim | Value = 0 if past_key is None else past_key.shape[2]
    if mask is not None:
        bias = _bias(mask, q.dtype) if mask.dtype == torch.bool else cast(mask, q.dtype)
        biases.append(windows.pad(bias, [(0, largest(k.shape[2] - bias.shape[-1], 0))], value=-torch.inf))
    if lengths is not None:
        offset = lengths[:, None, None, None] - q.shape[2]
        biases.append(_bias(keys < lengths[:, None, None, None], q.dtype))
    ahead = keys - (T.arange(q.shape[2])[:, None] + offset)
    for distance, most in ((-ahead, left_window_size), (ahead, right_window_size)):
        biases += [_bias(distance <= most, q.dtype)] if most >= 0 else []
    y = _attend(q, k, v, biases, offset if is_causal else None, scale)
    return y if query.ndim == 4 else _merged(y), k, v


def _allowed(mask: Value, batch: Dim, keys: Dim) -> Value:
    """onnxruntime's forms of a padding mask: ends, ends and then starts, or ones and zeros."""
    if mask.ndim == 1:
        bounds, at = T.reshape(cast(mask, torch.int64), [-1, batch, 1, 1, 1]), T.arange(keys)
        require(
            T.le(as_value(bounds.shape[0], torch.int64), 2), "a mask of packed sequences is not supported"
        )
        return (at < bounds[0]) & (at >= T.sum(bounds[1:], [0]))
    if mask.ndim > 3:
        raise Unsupported("a mask of rank 4 is not supported")
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _self_attention(
    qkv: Value, sizes: Ints, mask: Value | None, past: Value | None, bias: Value | None, **options: Any
) -> tuple[Value, ...]:
    """`MultiHeadAttention`, with its three inputs in one tensor and its two caches in another."""
    q, k, v = split(qkv, 2, sizes) if sizes else chunk(qkv, 2, 3)
    past_key, past_value = (None, None) if past is None else (past[0], past[1])
    y, k, v = MultiHeadAttention(q, k, v, None, mask, bias, past_key, past_value, **options)
    return (y, T.stack([k, v])) if k.shape[3] == v.shape[3] else (y,)


def _projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    """Masks of rank 1 to 3."""
    qkv = x @ weights if bias is None else x @ weights + as_weight(bias)
    options = {"num_heads": num_heads, "scale": scale, "unidirectional": unidirectional}
    return _self_attention(
        qkv, qkv_hidden_sizes, mask, past, attention_bias, mask_filter_value=mask_filter_value, **options
    )


op.add("Attention", _projected_attention, "com.microsoft")


@microsoft
def QAttention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    """Masks of rank 1 to 3."""
    qkv = MatMulIntegerToFloat(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    options = {"num_heads": num_heads, "scale": scale, "unidirectional": unidirectional}
    return _self_attention(qkv, (), mask, past, None, mask_filter_value=mask_filter_value, **options)


@microsoft
def MultiHeadAttention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value, Value]:
    """Separate queries, keys and values of rank 3, and no shared cache. Masks of rank 1 to 3."""
    parts = [query, key, value]
    if any(x.ndim != 3 for x in parts):
        raise Unsupported("its queries, keys and values must have rank 3")
    if bias is not None:
        parts = list(map(T.add, parts, split(as_weight(bias), 0, [x.shape[2] for x in parts])))
    q, k, v = (_heads(x, num_heads) for x in parts)
    k, v = _after(past_key, k), _after(past_value, v)
    causal = (0 if past_key is None else past_key.shape[2]) if unidirectional else None
    biases = [] if attention_bias is None else [attention_bias]
    if mask is not None:
        biases.append(_bias(_allowed(mask, q.shape[0], k.shape[2]), q.dtype, mask_filter_value))
    return _merged(_attend(q, k, v, biases, causal, scale or None)), k, v
