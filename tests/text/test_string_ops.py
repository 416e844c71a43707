"""Each string op against TensorFlow's kernel, on seeded awkward text."""

import pickle
import unicodedata

import numpy as np
import pytest

import bridge
from tests.text.models import AWKWARD, random_texts, tf

S = tf.strings


def fingerprints(y):
    """Numbers that tell any two strings apart, with their places if they are ragged."""
    if isinstance(y, tf.SparseTensor):
        return y.indices, fingerprints(y.values), y.dense_shape
    if isinstance(y, tf.RaggedTensor):
        return y.row_splits, fingerprints(y.values)
    return S.to_hash_bucket_fast(y, 2**63 - 1) if y.dtype == tf.string else y


def converted(function, shape=(None,)):
    traced = tf.function(lambda x: tf.nest.flatten(fingerprints(function(x))), autograph=False)
    traced = traced.get_concrete_function(tf.TensorSpec(shape, tf.string, "text"))
    return traced, bridge.to_torch(traced)


def replacing(pattern, rewrite, **options):
    return lambda x: S.regex_replace(x, pattern, rewrite, **options)


def raw_ngrams(x, **options):
    words = S.split(x)
    grams, splits = tf.raw_ops.StringNGrams(
        data=words.values, data_splits=words.row_splits, separator="+", left_pad="<", right_pad="", **options
    )
    return tf.RaggedTensor.from_row_splits(grams, splits, validate=False)


CASES = {
    "farmhash": lambda x: x,
    "siphash": lambda x: S.to_hash_bucket_strong(x, 2**62 + 1, [2**63 - 1, -7]),
    "lower": S.lower,
    "lower utf-8": lambda x: S.lower(x, "utf-8"),
    "upper": S.upper,
    "strip": S.strip,
    "length": lambda x: S.length(x) * 1000 + S.length(x, "UTF8_CHAR"),
    "join": lambda x: S.join(["[START]", x, x + b"\xff"], " "),
    "whitespace": S.split,
    "whitespace, twice": lambda x: S.split(x, maxsplit=2),
    "separator": lambda x: S.split(x, "a ", 3),
    "any delimiter": lambda x: tf.compat.v1.string_split(x, " ,é"),
    "any delimiter, with gaps": lambda x: tf.compat.v1.string_split(x, " ,", skip_empty=False),
    "bytes": S.bytes_split,
    "characters": lambda x: S.unicode_split(x, "UTF-8"),
    "code points": lambda x: S.unicode_decode(x, "UTF-8"),
    "ngrams": lambda x: S.ngrams(S.split(x), [1, 3, 2]),
    "padded ngrams": lambda x: raw_ngrams(
        x, ngram_widths=[3, 1], pad_width=-1, preserve_short_sequences=False
    ),
    "short ngrams": lambda x: raw_ngrams(x, ngram_widths=[6], pad_width=1, preserve_short_sequences=True),
    "tags": replacing("<[^>]+>", " "),
    "spaced marks": replacing("[.?!,¿]", r" \0 "),
    "unicode class": replacing(r"(?i)[\p{P}é]|\s+$", r"\\"),
    "groups": replacing(r"(\w+) (a)?(.)", r"\3\2\1", replace_global=False),
    "empty matches": replacing(r"a*|\b", "-"),
    "pattern in a tensor": lambda x: S.regex_replace(x, tf.constant("^.|[[:upper:]]"), tf.constant("é")),
    "full match": lambda x: S.regex_full_match(x, r"\w*|.*é.*"),
    "choice": lambda x: tf.where(tf.equal(x, ""), "nothing", x)[::-1],
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_agrees_with_tensorflow(name):
    function, module = converted(CASES[name])
    module = pickle.loads(pickle.dumps(module))
    noise = [
        np.random.default_rng(n).bytes(n) for n in range(200) if name != "lower utf-8"
    ]  # not all letters
    for texts in ([*AWKWARD, *random_texts(100, broken=True), *noise], ["", ""]):
        got, expected = module(texts), function(tf.constant(texts))
        for a, b in zip(got if isinstance(got, tuple) else [got], expected, strict=True):
            np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True)


def test_every_letter_is_lowered_as_tensorflow_lowers_it_or_refused():
    letters = [chr(i) for i in range(1, 0x21000) if unicodedata.category(chr(i)) not in ("Cs", "Co")]
    known = [c for c in letters if unicodedata.category(c) != "Cn" or ord(c) >= 0x1F000]
    texts = ["".join(known[i : i + 200]) for i in range(0, len(known), 200)]
    function, module = converted(lambda x: S.lower(x, "utf-8"))
    np.testing.assert_array_equal(module(texts), function(tf.constant(texts))[0])
    with pytest.raises(bridge.BridgeError, match=r"does not know the case of '\\u0378'"):
        module(["a\u0378"])


def test_a_pattern_that_backtracks_for_ever_in_python_does_not():
    function, module = converted(replacing("(a+)+$|(a|aa)*c", ""))
    np.testing.assert_array_equal(module(texts := ["a" * 500 + "b"]), function(tf.constant(texts))[0])


def test_text_that_multiplies_is_stopped():
    def grown(x):
        for _ in range(8):
            x = S.regex_replace(x, ".+", r"\0" * 100)
        return x

    with pytest.raises(bridge.BridgeError, match="hundreds of times more text"):
        converted(grown)[1](["some words"])


@pytest.mark.parametrize(
    "function, message",
    [
        (replacing("(?<=a)b", ""), "StaticRegexReplace at .*RE2 refuses its pattern"),
        (replacing("a", r"\1"), "StaticRegexReplace at .*names a group"),
        (lambda x: S.regex_replace(x, x[0], ""), "RegexReplace at .*'pattern' must be a constant"),
        (lambda x: S.upper(x, "utf-8"), "StringUpper at .*encoding='utf-8' is not supported"),
        (lambda x: S.unicode_decode(x, "Shift_JIS"), "UnicodeDecode at .*input_encoding"),
        (lambda x: tf.io.decode_base64(x), "DecodeBase64 at .*not supported on strings.*inputs="),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(function, message):
    with pytest.raises(bridge.BridgeError, match=message):
        converted(function)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.int32, tf.int64, tf.uint32])
def test_the_texts_that_are_numbers(dtype):
    traced, module = converted(lambda x: S.to_number(x, dtype))
    texts = "7| -12\n|+3|1.5|.5e-2|1.|1e60|1e999|-inf|NaN|0x1F|1_0|1 2|1,5||x|4000000000|0.1|٣|1e|--1"
    for text in texts.split("|"):
        try:
            (expected,) = traced(tf.constant([text]))
        except tf.errors.InvalidArgumentError:
            with pytest.raises(bridge.BridgeError, match="cannot read"):
                module([text])
        else:
            np.testing.assert_array_equal(module([text]).numpy(), expected.numpy(), strict=True)
