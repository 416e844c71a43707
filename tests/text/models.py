"""Awkward text, and small models that read it."""

import random

import numpy as np
import pytest

from tests.helpers import assert_same

tf = pytest.importorskip("tensorflow")


CORPUS = [
    "the cat sat on the mat.",
    "The dog, the CAT!",
    "ÉTÉ été straße İstanbul",
    "a\x85b 日本語 it's a dog",
]
AWKWARD = [
    *CORPUS,
    *("", " ", " \t\n\v\f\r ", "the\xa0cat\u2003sat\u3000on\x1cmat", "ΟΔΟΣ Σ ǅ ẞ K", "[UNK]", "cat\0 \0"),
    *(
        "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
        "“the” cat… ¿dog?",
        "<br />the<b>cat",
        "\ufeffthe \ufffe\ufdd0 😀",
    ),
    *("the " * 30, "never seen words here", "a a ", " a  a"),
]
_PIECES = [*"aaa    ,.<>AZéÉΣς\t\n\xa0日😀_1", "the", "cat"]
_BROKEN = [
    b"\xff",
    b"\xc3",
    b"\xe2\x82",
    b"\x80",
    b"\xed\xa0\x80",
    b"\xf4\x90\x80\x80",
    b"\xc0\xaf",
    b"\xf0\x9f",
]


def random_texts(count, broken=False):
    """Of every length up to `count` pieces. The `broken` ones are not all UTF-8."""
    draw, pieces = random.Random(count), [piece.encode() for piece in _PIECES]
    return [b"".join(draw.choices(pieces + _BROKEN * broken * (n % 2), k=n)) for n in range(count)]


def column(texts):
    return np.array(texts, dtype=object)[:, None]


def check(module, model, *inputs, atol=1e-5):
    expected = [np.asarray(y) for y in tf.nest.flatten(model(*map(tf.constant, inputs)))]
    assert_same([y.detach().numpy() for y in tf.nest.flatten(module(*inputs))], expected, atol)
