"""The bucket of an integer, which TensorFlow finds by hashing its decimal digits. FarmHash, in int64."""

from functools import reduce

import torch

from bridge._builder import T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations.indexing import gather
from bridge._builder.operations.tensors import cast
from bridge._errors import Unsupported
from bridge._runtime import fingerprints
from bridge.frontends.tf.ops.table import op
from bridge.frontends.tf.patterns import INTEGER_BUCKET

_K0, _K1, _K2 = (k - (1 << 64) for k in (fingerprints.K0, fingerprints.K1, fingerprints.K2))
_POWERS = [10**i for i in range(19)]


def _shifted(x: Value, bits: int) -> Value:
    """To the right, as an unsigned number."""
    return T.bitwise_and(x // (1 << bits), (1 << 64 - bits) - 1)


def _right(x: Value, bits: int) -> Value:
    return _shifted(x, bits) + x * (1 << 64 - bits)


def _folded(x: Value) -> Value:
    return T.bitwise_xor(x, _shifted(x, 47))


def _mixed(u: Value, v: Value, factor: Value) -> Value:
    return _folded(T.bitwise_xor(v, _folded(T.bitwise_xor(u, v) * factor)) * factor) * factor


def _bucket(x: Value, *, num_buckets: int) -> Value:
    if not 0 < num_buckets <= 1 << 62:
        raise Unsupported(f"it has {num_buckets} buckets")
    x, powers = cast(x, torch.int64)[..., None], literal(_POWERS)
    is_negative = x < 0
    lowered = T.where(is_negative, x, -x)  # the least integer has no opposite
    n = T.sum(cast(lowered <= -powers[1:], torch.int64), [-1], True) + cast(is_negative, torch.int64) + 1

    def read(start: Value | int, count: int) -> Value:
        """Some bytes of the text as a little-endian number, or nonsense past its ends."""
        places = literal(list(range(count))) + start
        kept = T.div(lowered, gather(powers, 0, T.clamp(n - 1 - places, 0, 18)), rounding_mode="trunc")
        codes = T.where(is_negative & T.eq(places, 0), ord("-"), ord("0") + -(kept + 10) % 10)
        # onnxruntime would round one sum of them all to a double.
        return reduce(T.add, (codes[..., i : i + 1] * 256**i for i in range(count)))

    factor, first, last = n * 2 + _K2, read(0, 8), read(n - 8, 8)
    ends = (read(0, 1) + read(n // 2, 1) * 256) * _K2, (n + read(n - 1, 1) * 4) * _K0
    hashed = _folded(T.bitwise_xor(*ends)) * _K2
    hashed = T.where(n < 4, hashed, _mixed(n + read(0, 4) * 8, read(n - 4, 4), factor))
    a = first + _K2
    hashed = T.where(
        n < 8, hashed, _mixed(_right(last, 37) * factor + a, (_right(a, 25) + last) * factor, factor)
    )
    a, b, c = first * _K1, read(8, 8), last * factor
    y = _right(a + b, 43) + _right(c, 30) + read(n - 16, 8) * _K2
    hashed = T.where(n <= 16, hashed, _mixed(y, a + _right(b + _K2, 18) + c, factor))[..., 0]
    return (_shifted(hashed, 1) % num_buckets * 2 + T.bitwise_and(hashed, 1)) % num_buckets


op.add(INTEGER_BUCKET, _bucket)
