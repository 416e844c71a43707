"""TensorFlow's string ops, as the calls of a tokenizer's graph.

A tensor of strings is an int64 tensor of handles. Equal strings have equal handles, so torch's own calls
move them, compare them and look them up.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridge._errors import BridgeError, Unsupported
from bridge._runtime import fingerprints

_STRING_COST = 8  # bytes, beside its own
_CASELESS = re.compile(
    "[\ufb50-\uffff\U0001f000-\U0010ffff]"
)  # of what a later Unicode may add, such as emoji
_RUNE = re.compile(  # UTF-8 as RE2 has it, with surrogates
    rb"(?:[\xc2-\xdf]|\xe0[\xa0-\xbf]|(?:[\xe1-\xef]|\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])"
    rb"[\x80-\xbf])[\x80-\xbf]"
)
_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)


class Pool:
    """A model's own strings, and after them those of one call."""

    def __init__(
        self, words: Sequence[bytes], known: Mapping[bytes, int], allowance: float = math.inf
    ) -> None:
        self._words, self._known, self._allowance = words, known, allowance
        self.added: dict[bytes, int] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _pool.set(self)
        try:
            yield
        finally:
            _pool.reset(token)

    def counted(self, strings: Iterable[bytes]) -> Iterator[bytes]:
        """A few replacements or n-grams can describe more text than any machine holds."""
        for string in strings:
            self._allowance -= len(string) + _STRING_COST
            if self._allowance < 0:
                raise BridgeError("the model's string ops make hundreds of times more text than it was given")
            yield string

    def handles(self, strings: Iterable[bytes]) -> Tensor:
        known, added, first = self._known, self.added, len(self._words)
        found = (
            known[s] if s in known else added.setdefault(s, first + len(added)) for s in self.counted(strings)
        )
        return _integers(found)

    def strings(self, handles: Iterable[int]) -> list[bytes]:
        words, added, first = self._words, list(self.added), len(self._words)
        return [words[i] if i < first else added[i - first] for i in handles]


_pool: ContextVar[Pool] = ContextVar("pool")


def pool() -> Pool:
    if (found := _pool.get(None)) is None:
        raise Unsupported("it works on strings, which a module does only from a text input up to its ids")
    return found


def _integers(numbers: Iterable[int]) -> Tensor:
    return torch.from_numpy(np.fromiter(numbers, np.int64))


def _strings(x: Tensor) -> list[bytes]:
    return pool().strings(x.reshape(-1).tolist())


def _mapped(function: Callable[[bytes], bytes], x: Tensor) -> Tensor:
    return pool().handles(map(function, _strings(x))).reshape(x.shape)


def _measured(function: Callable[[bytes], int], x: Tensor) -> Tensor:
    distinct, places = torch.unique(x, return_inverse=True)
    return _integers(map(function, _strings(distinct)))[places]


def _rows(items: Sequence[Any], splits: Tensor) -> list[Any]:
    bounds = splits.tolist()
    if bounds != sorted(bounds) or bounds[:1] + bounds[-1:] != [0, len(items)]:
        raise BridgeError(f"the model's row splits do not cover its {len(items)} values")
    return [items[start:end] for start, end in itertools.pairwise(bounds)]


def _splits(rows: Iterable[Sequence[Any]]) -> Tensor:
    return _integers(itertools.accumulate(map(len, rows), initial=0))


def _joined(pieces: Iterable[bytes], separator: bytes = b"") -> bytes:
    return separator.join(pool().counted(pieces))


def _lowered(string: bytes) -> bytes:
    text = string.partition(b"\0")[0].decode(errors="replace")  # TensorFlow hands ICU a C string
    if unknown := [c for c in set(text) if unicodedata.category(c) == "Cn" and not _CASELESS.match(c)]:
        raise BridgeError(f"this Python's Unicode does not know the case of {min(unknown)!a}")
    return text.lower().encode()


def lower(x: Tensor, unicode: bool) -> Tensor:
    return _mapped(_lowered if unicode else bytes.lower, x)


def upper(x: Tensor) -> Tensor:
    return _mapped(bytes.upper, x)


def strip(x: Tensor) -> Tensor:
    return _mapped(bytes.strip, x)


def length(x: Tensor, unicode: bool) -> Tensor:
    return _measured(lambda string: sum(byte >> 6 != 2 for byte in string) if unicode else len(string), x)


def number(x: Tensor, dtype: str) -> Tensor:
    def parsed(string: bytes) -> Any:
        with suppress(ValueError, OverflowError):
            if b"_" not in string:  # which Python allows between digits
                if "int" in dtype:
                    return np.dtype(dtype).type(int(string))
                return float.fromhex(string.decode()) if b"x" in string.lower() else float(string)
        raise BridgeError(f"the model cannot read {string[:40]!r} as {dtype}")

    return torch.tensor(list(map(parsed, _strings(x))), dtype=getattr(torch, dtype)).reshape(x.shape)


def join(xs: Sequence[Tensor], separator: bytes) -> Tensor:
    xs = torch.broadcast_tensors(*xs)
    strings = (_joined(parts, separator) for parts in zip(*map(_strings, xs), strict=True))
    return pool().handles(strings).reshape(xs[0].shape)


def bucket(x: Tensor, count: int, key: Sequence[int] | None) -> Tensor:
    hashed = fingerprints.farm if key is None else partial(fingerprints.sip, key=key)
    return _measured(lambda string: hashed(string) % count, x)


@lru_cache(256)
def regex(pattern: bytes, rewrite: bytes = b"") -> tuple[Any, list[bytes | int]]:
    """RE2 is TensorFlow's own engine, and never backtracks. The rewrite comes as texts and groups."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        compiled = re2.compile(pattern, options)
    except re2.error as error:
        raise Unsupported(f"RE2 refuses its pattern {pattern[:200]!r}") from error
    parts: list[bytes | int] = []
    for i, part in enumerate(_ESCAPE.split(rewrite)):
        is_text = i % 2 == 0 or part == b"\\"
        if not (is_text or (part.isdigit() and int(part) <= compiled.groups)):
            raise Unsupported(f"its rewrite {rewrite[:200]!r} names a group that its pattern lacks")
        parts += [part if is_text else int(part)] if part else []
    return compiled, parts


def matches(x: Tensor, pattern: bytes) -> Tensor:
    return _measured(lambda string: regex(pattern)[0].fullmatch(string) is not None, x).bool()


def replace(x: Tensor, pattern: bytes, rewrite: bytes, everywhere: bool) -> Tensor:
    compiled, parts = regex(pattern, rewrite)

    def pieces(string: bytes) -> Iterator[bytes]:
        at, previous = 0, None
        while at <= len(string) and (match := compiled.search(string, at)):
            start, end = match.span()
            if end == previous:  # unlike Python, RE2 skips an empty match that touches the one before
                end = rune.end() if (rune := _RUNE.match(string, at)) else at + 1
                yield string[at:end]
            else:
                yield string[at:start]
                yield from (part if isinstance(part, bytes) else match[part] or b"" for part in parts)
                previous = end
            at = end
            if not everywhere:
                break
        yield string[at:]

    return _mapped(lambda string: _joined(pieces(string)), x)


def _sparse(rows: Sequence[Sequence[bytes]]) -> tuple[Tensor, Tensor, Tensor]:
    """The indices, values and shape."""
    counts = np.fromiter(map(len, rows), np.int64)
    row = np.repeat(np.arange(len(rows)), counts)
    indices = np.stack([row, np.arange(len(row)) - (counts.cumsum() - counts)[row]], 1)
    values = pool().handles(itertools.chain.from_iterable(rows))
    return torch.from_numpy(indices), values, _integers([len(rows), counts.max(initial=0)])


def split(x: Tensor, separator: bytes, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """No separator means any run of ASCII whitespace."""
    rows = [string.split(separator or None, most if most > 0 else -1) for string in _strings(x)]
    # TensorFlow keeps what follows the last split even if that is nothing.
    return _sparse([[*row, b""] if not separator and 0 < most == len(row) else row for row in rows])


def split_at_any(x: Tensor, delimiters: bytes, skip_empty: bool) -> tuple[Tensor, Tensor, Tensor]:
    """No delimiters means into single bytes."""
    table = bytes.maketrans(delimiters, delimiters[:1] * len(delimiters))

    def parts(string: bytes) -> list[bytes]:
        if not delimiters or not string:
            return [bytes([byte]) for byte in string]
        return [part for part in string.translate(table).split(delimiters[:1]) if part or not skip_empty]

    return _sparse(list(map(parts, _strings(x))))


def ngrams(
    x: Tensor,
    splits: Tensor,
    widths: Sequence[int],
    separator: bytes,
    pads: Sequence[bytes],
    pad_width: int,
    keeps_short: bool,
) -> tuple[Tensor, Tensor]:
    """A negative `pad_width` is as wide as each n-gram allows."""

    def windows(row: list[bytes], width: int) -> Iterator[bytes]:
        count = width - 1 if pad_width < 0 else min(pad_width, width - 1)
        left, right = (pool().counted(itertools.repeat(pad, count)) for pad in pads)
        row = [*left, *row, *right]
        return (separator.join(row[i : i + width]) for i in range(len(row) - width + 1))

    def of(row: list[bytes]) -> list[bytes]:
        found = [gram for width in widths for gram in pool().counted(windows(row, width))]
        return found or ([*windows(row, len(row) + 2 * pad_width)] if keeps_short and row else [])

    rows = [of(row) if len(x) else [] for row in _rows(_strings(x), splits)]
    return pool().handles(itertools.chain.from_iterable(rows)), _splits(rows)


def decode(x: Tensor) -> tuple[Tensor, Tensor]:
    """The row splits, and the code points of UTF-8."""
    rows = [string.decode(errors="replace") for string in _strings(x)]
    return _splits(rows), _integers(map(ord, "".join(rows)))


def encode(codes: Tensor, splits: Tensor) -> Tensor:
    is_character = (codes >= 0) & (codes <= 0x10FFFF) & (codes >> 11 != 0xD800 >> 11)
    text = "".join(map(chr, torch.where(is_character, codes, 0xFFFD).tolist()))
    return pool().handles(map(str.encode, _rows(text, splits)))
