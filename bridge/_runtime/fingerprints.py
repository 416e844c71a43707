"""The hashes with which TensorFlow puts strings in buckets: FarmHash's Fingerprint64, and SipHash-2-4."""

import struct
from collections.abc import Sequence

K0, K1, K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MASK = (1 << 64) - 1
_SIP_START = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")


def _right(x: int, bits: int) -> int:
    """A rotation."""
    x &= _MASK
    return (x >> bits | x << 64 - bits) & _MASK


def _folded(x: int) -> int:
    x &= _MASK
    return x ^ x >> 47


def _mixed(u: int, v: int, factor: int) -> int:
    return _folded((v ^ _folded((u ^ v) * factor)) * factor) * factor & _MASK


def _words(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}Q", data)


def farm(data: bytes) -> int:
    n, factor = len(data), K2 + 2 * len(data)
    if n < 4:
        return (
            _folded((data[0] + (data[n // 2] << 8)) * K2 ^ (n + 4 * data[-1]) * K0) * K2 & _MASK if n else K2
        )
    if n < 8:
        first, last = struct.unpack("<2I", data[:4] + data[-4:])
        return _mixed(n + 8 * first, last, factor)
    if n <= 16:
        a, b = _words(data[:8] + data[-8:])
        return _mixed(_right(b, 37) * factor + a + K2, (_right(a + K2, 25) + b) * factor, factor)
    if n > 64:
        return _farm_long(data)
    a, b, d, c = _words(data[:16] + data[-16:])
    a, c = a * (K1 if n <= 32 else K2), c * factor
    y = _right(a + b, 43) + _right(c, 30) + d * K2
    z = _mixed(y, a + _right(b + K2, 18) + c, factor)
    if n <= 32:
        return z
    e, f, g, h = _words(data[16:32] + data[-32:-16])
    e, g, h = e * factor, (y + g) * factor, (z + h) * factor
    return _mixed(_right(e + f, 43) + _right(g, 30) + h, e + _right(f + a, 18) + g, factor)


def _farm_long(data: bytes) -> int:
    def absorbed(words: Sequence[int], a: int, b: int) -> tuple[int, int]:
        first, total = a + words[0], a + sum(words[:3])
        return (total + words[3]) & _MASK, (
            _right(b + first + words[3], 21) + _right(total, 44) + first
        ) & _MASK

    y = 81 * K1 + 113
    x, z, v, w = 81 * K2 + _words(data[:8])[0], _folded(y * K2 + 113) * K2, (0, 0), (0, 0)
    whole = (len(data) - 1) // 64 * 64
    for start in range(0, whole + 1, 64):
        words, factor, weight = _words(data[start : start + 64] if start < whole else data[-64:]), K1, 1
        if start == whole:
            factor, weight = K1 + 2 * (z & 0xFF), 9
            first = w[0] + (len(data) - 1) % 64
            v, w = (v[0] + first, v[1]), (v[0] + 2 * first, w[1])
        x = _right(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _right(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _right(z + w[0], 33) * factor
        v, w = absorbed(words[:4], v[1] * factor, x + w[0]), absorbed(words[4:], z + w[1], y + words[2])
        x, z = z, x
    return _mixed(_mixed(v[0], w[0], factor) + _folded(y) * K0 + z, _mixed(v[1], w[1], factor) + x, factor)


def sip(data: bytes, key: Sequence[int]) -> int:
    def rounds(count: int, a: int, b: int, c: int, d: int) -> tuple[int, int, int, int]:
        for _ in range(count):
            a, c = (a + b) & _MASK, (c + d) & _MASK
            a, b, d = _right(a, 32), _right(b, 51) ^ a, _right(d, 48) ^ c
            a, c = (a + d) & _MASK, (c + b) & _MASK
            b, c, d = _right(b, 47) ^ c, _right(c, 32), _right(d, 43) ^ a
        return a, b, c, d

    a, b, c, d = (start ^ key[i % 2] & _MASK for i, start in enumerate(_SIP_START))
    for word in _words(data + bytes(7 - len(data) % 8) + bytes([len(data) % 256])):
        a, b, c, d = rounds(2, a, b, c, d ^ word)
        a ^= word
    a, b, c, d = rounds(4, a, b, c ^ 0xFF, d)
    return a ^ b ^ c ^ d
