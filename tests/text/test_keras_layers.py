"""Keras's text layers, live and from files, in both generations."""

import importlib
import json
import zipfile

import numpy as np
import pytest

import bridge
from tests.helpers import sweep
from tests.text.models import AWKWARD, CORPUS, check, column, random_texts, tf

WORDS = ["the", "cat", "ÉtÉ", "a\x85b", "the cat", "日本語"]
NUMBERS = [7, -3, 2**40, 12, -(2**62)]


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    return importlib.import_module(request.param)


# For what both write in the same ops.
either = pytest.mark.parametrize("keras", ["keras", pytest.param("tf_keras", marks=sweep)], indirect=True)


def around(keras, layer, shape=(1,), dtype="string"):
    x = keras.Input(shape, dtype=dtype, name="text")
    return keras.Model(x, layer(x))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"output_sequence_length": 4, "ngrams": (1, 2)},
        {"standardize": "lower", "split": "character", "vocabulary": [*"the Éé\xa0"]},
        {"standardize": None, "split": None, "output_sequence_length": 3},
        {
            "standardize": "strip_punctuation",
            "output_mode": "multi_hot",
            "max_tokens": 20,
            "pad_to_max_tokens": True,
        },
        {"output_mode": "count", "ngrams": 3},
        {"output_mode": "tf_idf", "idf_weights": [0.5, 1, 2, 3, 4, 5.5]},
        {"standardize": lambda x: tf.strings.regex_replace(tf.strings.lower(x), "<br />", " ")},
    ],
    ids=lambda options: "-".join(map(str, options)),
)
def test_text_vectorization(keras, options):
    model = around(keras, keras.layers.TextVectorization(**{"vocabulary": WORDS} | options))
    module = bridge.to_torch(model)
    for texts in ([*AWKWARD, *random_texts(30)], ["", " "], ["the"]):
        check(module, model, column(texts), atol=0)
    (port,) = module.current_signature().inputs
    assert port.name == "text_ids" and len(port.dims) == 2
    if "output_mode" in options or "output_sequence_length" in options:
        assert isinstance(port.dims[1], int)


LOOKUPS = [
    {"num_oov_indices": 5, "mask_token": True},
    {"output_mode": "one_hot", "num_oov_indices": 2},
    {"output_mode": "multi_hot", "mask_token": True},
    {"output_mode": "count", "num_oov_indices": 3},
    {"output_mode": "tf_idf", "idf_weights": [0.5, 1, 2, 3, 4]},
]


@pytest.mark.parametrize("options", LOOKUPS, ids=lambda options: options.get("output_mode", "int"))
@pytest.mark.parametrize("kind", ["StringLookup", "IntegerLookup"])
@either
def test_a_lookup(keras, kind, options):
    is_text = kind == "StringLookup"
    options = options | {"mask_token": ("" if is_text else 0) if "mask_token" in options else None}
    layer = getattr(keras.layers, kind)(vocabulary=WORDS[:5] if is_text else NUMBERS, **options)
    width = 1 if options.get("output_mode") == "one_hot" else 2
    model = around(keras, layer, (width,), "string" if is_text else "int64")
    x = (
        np.array([*WORDS, *AWKWARD, "the"][:24], object)
        if is_text
        else np.array([*NUMBERS, *range(-9, 9), 7])
    )
    check(module := bridge.to_torch(model), model, x.reshape(-1, width), atol=0)
    assert len(module.current_signature().inputs) == 1


@either
def test_an_unknown_word_stops_a_lookup_without_buckets(keras):
    model = around(keras, keras.layers.StringLookup(vocabulary=WORDS, num_oov_indices=0))
    check(module := bridge.to_torch(model), model, column(WORDS))
    with pytest.raises(RuntimeError, match="an assertion fails"):
        module(["the", "unknown"])
    assert bridge.verify(model, module).ok


def test_a_salted_hash():
    keras = pytest.importorskip("keras")
    model = around(keras, keras.layers.StringLookup(vocabulary=WORDS, num_oov_indices=9, salt=[3, 4]))
    check(bridge.to_torch(model), model, column(AWKWARD))


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_an_adapted_vocabulary_comes_from_the_file(keras, mode, tmp_path):
    if mode == "tf_idf" and keras.__name__ == "tf_keras":
        pytest.skip("it cannot load its own file")
    (layer := keras.layers.TextVectorization(output_mode=mode)).adapt(CORPUS)
    (model := around(keras, layer)).save(tmp_path / "model.keras")
    assert "a\x85b" in layer.get_vocabulary()  # where Keras 3 would end a line
    check(bridge.to_torch(tmp_path / "model.keras"), model, column(AWKWARD))
    with (
        zipfile.ZipFile(tmp_path / "model.keras") as own,
        zipfile.ZipFile(tmp_path / "windows", "w") as other,
    ):
        for name in own.namelist():
            is_asset, data = name.endswith(".txt"), own.read(name)
            other.writestr(name.replace("/", "\\"), data.replace(b"\n", b"\r\n") if is_asset else data)
    check(bridge.to_torch(tmp_path / "windows"), model, column(AWKWARD))


def test_an_h5_file(keras, tmp_path):
    (model := around(keras, keras.layers.TextVectorization(vocabulary=WORDS))).save(tmp_path / "model.h5")
    check(bridge.to_torch(tmp_path / "model.h5"), model, column(AWKWARD))


def test_a_vocabulary_that_a_file_lost_is_refused(tmp_path):
    keras = pytest.importorskip("keras")
    (layer := keras.layers.TextVectorization()).adapt(CORPUS)
    around(keras, layer).save(tmp_path / "model.h5")
    with pytest.raises(bridge.BridgeError, match=r"HashTableV2 at .*nothing in the model fills it"):
        bridge.to_torch(tmp_path / "model.h5")
    (layer := keras.layers.StringLookup()).adapt(["two\nlines", "one"])
    around(keras, layer).save(tmp_path / "model.keras")
    with pytest.raises(bridge.BridgeError, match="had 3 words, and has 4 lines"):
        bridge.to_torch(tmp_path / "model.keras")


def test_a_file_reads_no_vocabulary_outside_its_folder(tmp_path):
    keras = pytest.importorskip("tf_keras")
    (words := tmp_path / "words.txt").write_text("the\ncat\n")
    (folder := tmp_path / "model").mkdir()
    (model := around(keras, keras.layers.StringLookup(vocabulary=str(words)))).save(
        path := folder / "model.keras"
    )
    assert json.dumps(str(words)).encode() in zipfile.ZipFile(path).read("config.json")
    with pytest.raises(bridge.BridgeError, match=r"words\.txt' is not inside the model's folder"):
        bridge.to_torch(path)
    words.rename(folder / words.name)
    check(bridge.to_torch(path), model, column(WORDS))


@either
def test_a_model_that_declares_no_input_or_a_fixed_batch(keras):
    words = keras.layers.TextVectorization(vocabulary=WORDS)

    class Reader(keras.Model):
        def call(self, x):
            return self.words(x)

    stack, reader, texts = keras.Sequential([words]), Reader(), np.array(AWKWARD, object)
    reader.words, fixed = words, keras.Model(x := keras.Input((), 2, dtype="string", name="x"), words(x))
    for model in (stack, reader, fixed):
        model(tf.constant(CORPUS[:2]))
        check(bridge.to_torch(model, shapes=None if model is stack else {"x": [None]}), words, texts)


def test_text_out_is_refused_with_the_cut():
    keras = pytest.importorskip("keras")
    labels = keras.layers.StringLookup(vocabulary=WORDS, invert=True, name="labels")
    model = around(keras, lambda x: labels(keras.layers.StringLookup(vocabulary=WORDS, name="ids")(x)))
    with pytest.raises(bridge.BridgeError, match=r"output at 'labels': it is text.*outputs="):
        bridge.to_torch(model)
    assert bridge.to_torch(model, outputs=["ids"])(["cat"]).item() == 2
