"""What users do with a converted text model."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

import bridge
from tests.cli.test_commands import run
from tests.helpers import run_onnx, sweep
from tests.saving import added_kinds
from tests.text.models import AWKWARD, CORPUS, check, column, tf

keras = pytest.importorskip("keras")
WORDS = sorted({word for text in CORPUS for word in text.split(" ")})


def classifier(keras):
    layers = keras.layers
    words = layers.TextVectorization(vocabulary=WORDS, name="words")
    embedding = layers.Embedding(
        words.vocabulary_size(), 4, mask_zero=True, embeddings_initializer="glorot_normal"
    )
    stack = [words, embedding, layers.LSTM(3), layers.Dropout(0.5), layers.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((1,), dtype="string", name="review"), *stack])


@pytest.fixture(scope="module")
def model():
    return classifier(keras)


@pytest.fixture(scope="module")
def module(model):
    return bridge.to_torch(model)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    model.export(path := tmp_path_factory.mktemp("text") / "saved", verbose=False)
    return path


def test_it_takes_strings_in_any_ordinary_form(model, module):
    check(module, model, column(AWKWARD))
    expected, encoded = module(column(CORPUS)), [text.encode() for text in CORPUS]
    for form in (CORPUS, tuple(CORPUS), np.array(CORPUS), np.array(encoded), encoded, np.array(CORPUS, "T")):
        assert torch.equal(module(form), expected)
    assert torch.equal(module(review=CORPUS), expected)
    assert torch.equal(module(review_ids=bridge.tokenizer(module)(review=CORPUS)), expected)


@pytest.mark.parametrize(
    "x, message",
    [
        ([["a", "b"]], r"'review' must be string\[\?, 1\], not string\[1, 2\]"),
        (["a", None], "holds a NoneType"),
        (["\ud800"], "is not Unicode text"),
    ],
)
def test_a_wrong_input_is_named(module, x, message):
    with pytest.raises(bridge.BridgeError, match=message):
        module(x)


def test_it_is_fused_and_has_keras_gradients(model, module):
    assert "bridge.lstm" in module.code and "bridge" not in "".join(module.state_dict())
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(model(tf.constant(column(CORPUS))))
    expected = tf.convert_to_tensor(tape.gradient(total, model.layers[1].embeddings))
    (embedding,) = (x for name, x in module.named_parameters() if "embedding" in name)
    np.testing.assert_allclose(torch.autograd.grad(module(CORPUS).sum(), embedding)[0], expected, atol=1e-6)
    assert not torch.equal(copy.deepcopy(module).train()(CORPUS * 4), module(CORPUS * 4))


def test_copies_keep_the_tokenizer(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    expected = module(AWKWARD)
    for replica in (torch.load(file, weights_only=False), copy.deepcopy(module), bridge.compile(module)):
        torch.testing.assert_close(replica(AWKWARD), expected)
    torch.testing.assert_close(copy.deepcopy(module).double()(AWKWARD).float(), expected)
    torch.testing.assert_close(bridge.quantize(module)(AWKWARD), expected, atol=0.02, rtol=0)
    alone = pickle.loads(pickle.dumps(bridge.tokenizer(module)))
    torch.testing.assert_close(
        torch.compile(module, backend="eager", fullgraph=True)(alone(AWKWARD)), expected
    )
    torch.testing.assert_close(torch.compile(module, backend="eager")(AWKWARD), expected)


def test_exporters_take_it_from_the_ids(model, module):
    ids, exported = bridge.tokenizer(module)(AWKWARD).numpy(), bridge.to_onnx(module)
    np.testing.assert_array_equal(ids, model.layers[0](column(AWKWARD)))
    np.testing.assert_allclose(run_onnx(exported, ids)[0], module(AWKWARD).detach(), atol=1e-5)
    assert exported.graph.input[0].name == "review_ids" and "bridge.tokenizer" in exported.doc_string
    for example in (CORPUS, column(CORPUS), {"review_ids": CORPUS}):
        with pytest.raises(bridge.BridgeError, match=r"holds text.*bridge\.tokenizer\(module\)"):
            bridge.to_tflite(module, example)


def test_verify_reads_text_and_finds_a_wrong_vocabulary(model, module):
    assert bridge.verify(model, module).ok
    wrong = copy.deepcopy(module)
    words = keras.layers.TextVectorization(vocabulary=WORDS[::-1])
    other = bridge.to_torch(keras.Sequential([keras.Input((1,), dtype="string", name="review"), words]))
    wrong._source_metadata["tokenizer"] = bridge.tokenizer(other)
    assert not bridge.verify(model, wrong, CORPUS).ok


@sweep
def test_trained_weights_go_back_into_keras():
    module = bridge.to_torch(model := classifier(keras))
    module(CORPUS).sum().backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    bridge.update_keras(model, module)
    check(module, model, column(AWKWARD))


def test_text_beside_numbers_and_read_twice():
    size, text = keras.Input((2,), name="size"), keras.Input((), dtype="string", name="text")
    readers = [
        {"vocabulary": WORDS},
        {"vocabulary": [*"the"], "split": "character", "output_sequence_length": 5},
    ]
    parts = [keras.layers.Embedding(30, 2)(keras.layers.TextVectorization(**x)(text)) for x in readers]
    model = keras.Model([size, text], keras.ops.concatenate([size, *(keras.ops.sum(x, 1) for x in parts)], 1))
    sizes, texts = np.ones((len(CORPUS), 2), np.float32), np.array(CORPUS, object)
    check(module := bridge.to_torch(model), lambda *xs: model(list(xs)), sizes, texts)
    assert [port.name for port in module.current_signature().inputs] == ["size", "text_ids", "text_ids_1"]
    assert torch.equal(module(*bridge.tokenizer(module)(sizes, texts)), module(text=CORPUS, size=sizes))
    assert bridge.verify(model, module).ok


@sweep
def test_a_saved_model_of_keras_2(tmp_path):
    (model := classifier(pytest.importorskip("tf_keras"))).save(tmp_path / "saved")
    check(module := bridge.to_torch(tmp_path / "saved"), model, column(AWKWARD))
    assert "bridge.lstm" in module.code


def test_inspect_shows_the_text_and_the_ids(saved):
    shown = run("inspect", saved)
    assert "review: string[?, 1]" in shown and "review_ids: int64[?, ?]" in shown and ": fused" in shown


@pytest.mark.parametrize(
    "name", ["a.tflite", *(pytest.param(x, marks=sweep) for x in ("a.onnx", "a.pt2", "a"))]
)
def test_convert_checks_on_text_and_says_how_to_get_ids(saved, name, tmp_path):
    np.savez(data := tmp_path / "data.npz", review=np.array(CORPUS))
    shown = run("convert", saved, tmp_path / name, *(["--data", data] if name == "a.tflite" else []))
    assert "Compared with TensorFlow" in shown and "bridge.tokenizer(module)" in shown


def test_calibration_takes_lists_of_strings():
    module, texts = added_kinds.text()
    small = bridge.quantize(module, calibration=[texts, ["film"]])
    torch.testing.assert_close(
        small(texts), module(texts), atol=0.05 * module(texts).abs().max().item(), rtol=0
    )
