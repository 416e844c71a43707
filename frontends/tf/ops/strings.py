"""The string ops of a tokenizer. Their strings are handles: see `bridge._runtime.strings`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from bridge._builder import Value
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.nodes import Type
from bridge._builder.operations.tensors import cast
from bridge._builder.recorder.record import add_node
from bridge._errors import Invalid
from bridge._runtime import strings
from bridge.frontends.registry import Ints
from bridge.frontends.tf import protos
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.table import op

_VECTOR = Type(torch.int64, [None])
_SPARSE = [Type(torch.int64, [None, 2]), _VECTOR, Type(torch.int64, [2])]
_Replaced = Literal[0xFFFD]


def _recorded(function: Callable[..., Any], typed: Any, *args: Any) -> Any:
    """These calls are outside the vocabulary, because no pass or writer meets a tokenizer."""
    strings.pool()
    return add_node(function, args, {}, typed)


def _word(handle: int) -> bytes:
    return strings.pool().strings([handle])[0]


def _bytes(node: Node, *names: str) -> tuple[bytes, ...]:
    """Attributes as the file has them, which need not be UTF-8."""
    return tuple(node.attrs[name].s if name in node.attrs else b"" for name in names)


@op
def StringLower(x: Value, *, encoding: Literal["", "utf-8"]) -> Value:
    return _recorded(strings.lower, x.type, x, bool(encoding))


@op
def StringUpper(x: Value, *, encoding: Literal[""]) -> Value:
    """Each Unicode gives capitals to letters that had none, so Python's would differ unnoticed."""
    return _recorded(strings.upper, x.type, x)


@op
def StringStrip(x: Value) -> Value:
    return _recorded(strings.strip, x.type, x)


@op
def StringLength(x: Value, *, unit: Literal["BYTE", "UTF8_CHAR"]) -> Value:
    return cast(_recorded(strings.length, x.type, x, unit != "BYTE"), torch.int32)


@op
def StringToNumber(x: Value, *, out_type: int) -> Value:
    dtype = protos.dtype(out_type)
    return _recorded(strings.number, Type(dtype, x.dims), x, str(dtype).removeprefix("torch."))


@op
def StringJoin(*xs: Value, _node: Node) -> Value:
    return _recorded(strings.join, sum(xs[1:], xs[0]).type, xs, *_bytes(_node, "separator"))


@op.also("StringToHashBucketStrong")
def StringToHashBucketFast(x: Value, *, num_buckets: int, key: Ints | None = None) -> Value:
    if num_buckets < 1 or (key is not None and len(key) != 2):
        raise Invalid("it needs a bucket, and a key of two numbers")
    return _recorded(strings.bucket, x.type, x, num_buckets, key and tuple(key))


def _replaced(x: Value, pattern: bytes, rewrite: bytes, everywhere: bool) -> Value:
    strings.regex(pattern, rewrite)
    return _recorded(strings.replace, x.type, x, pattern, rewrite, everywhere)


@op
def RegexReplace(x: Value, pattern: int, rewrite: int, *, replace_global: bool) -> Value:
    return _replaced(x, _word(pattern), _word(rewrite), replace_global)


@op
def StaticRegexReplace(x: Value, *, _node: Node) -> Value:
    pattern, rewrite = _bytes(_node, "pattern", "rewrite")
    return _replaced(x, pattern, rewrite, _node.attr("replace_global"))


@op
def StaticRegexFullMatch(x: Value, *, _node: Node) -> Value:
    strings.regex(*(pattern := _bytes(_node, "pattern")))
    return _recorded(strings.matches, Type(torch.bool, x.dims), x, *pattern)


@op
def StringSplitV2(x: Value, separator: int, *, maxsplit: int) -> Sequence[Value]:
    return _recorded(strings.split, _SPARSE, ranked(x, 1), _word(separator), maxsplit)


@op
def StringSplit(x: Value, delimiters: int, *, skip_empty: bool) -> Sequence[Value]:
    return _recorded(strings.split_at_any, _SPARSE, ranked(x, 1), _word(delimiters), skip_empty)


@op
def StringNGrams(x: Value, splits: Value, *, _node: Node) -> Sequence[Value]:
    widths, pad_width, keeps_short = map(
        _node.attr, ("ngram_widths", "pad_width", "preserve_short_sequences")
    )
    if min(widths, default=1) < 1 or (pad_width < 0 and keeps_short and not widths):
        raise Invalid(f"its widths are {widths}")
    separator, *pads = _bytes(_node, "separator", "left_pad", "right_pad")
    options = (tuple(widths), separator, tuple(pads), pad_width, keeps_short)
    grams, new = _recorded(strings.ngrams, [_VECTOR, _VECTOR], ranked(x, 1), ranked(splits, 1), *options)
    return grams, cast(new, splits.dtype)


@op
def UnicodeDecode(
    x: Value,
    *,
    input_encoding: Literal["UTF-8", "utf-8", "UTF8", "utf8"],
    errors: Literal["replace"],
    replacement_char: _Replaced,
    Tsplits: int,
) -> Sequence[Value]:
    splits, codes = _recorded(strings.decode, [_VECTOR, _VECTOR], x)
    return cast(splits, protos.dtype(Tsplits)), cast(codes, torch.int32)


@op
def UnicodeEncode(
    codes: Value,
    splits: Value,
    *,
    output_encoding: Literal["UTF-8"],
    errors: Literal["replace"],
    replacement_char: _Replaced,
) -> Value:
    return _recorded(strings.encode, _VECTOR, ranked(codes, 1), ranked(splits, 1))
