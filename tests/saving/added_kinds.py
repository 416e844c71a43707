"""Models whose calls were added within format 2, so that no earlier format has them.

`python -m tests.saving.added_kinds FOLDER` writes those that have no fixture yet.
"""

import sys
from pathlib import Path

import numpy as np
import torch

import bridge
from tests.onnx_models import normal, parse
from tests.saving.kinds import full_integer, integer_lstm, own_gradients
from tests.saving.models import save_program
from tests.saving.respelled import X, rounded_weight


def calibrated_layers():
    text = """g (float[5, 1, 3] x) => (y) {
        all = LSTM<hidden_size = 2>(x, w, r)  steps = Reshape(all, rows)
        "", last = GRU<hidden_size = 2, linear_before_reset = 1>(steps, gw, gr)
        z = MatMul(last, head)  y = Softmax(z) }"""
    stored = {
        "w": normal(1, 8, 3),
        "r": normal(1, 8, 2),
        "gw": normal(1, 6, 2),
        "gr": normal(1, 6, 2, seed=1),
    }
    module = bridge.to_torch(parse(text, head=normal(2, 4), rows=[5, 1, 2], **stored))
    return bridge.quantize(module, calibration=[normal(5, 1, 3, seed=i) for i in range(4)]), normal(5, 1, 3)


def text():
    import keras

    keras.utils.set_random_seed(0)
    words = keras.layers.TextVectorization(
        vocabulary=["good", "film"], output_sequence_length=4, name="words"
    )
    layers = [words, keras.layers.Embedding(4, 3, name="rows"), keras.layers.LSTM(2, name="cell")]
    model = keras.Sequential([keras.Input([1], dtype="string", name="review"), *layers], name="model")
    return bridge.to_torch(model), ["A good film!", "Über."]


def _traced(function, *specs):
    import tensorflow as tf

    run = tf.function(lambda *x: function(tf, *x), autograph=False)
    return bridge.to_torch(run.get_concrete_function(*(tf.TensorSpec(*spec) for spec in specs)))


def string_ops():
    import tensorflow as tf

    gain = tf.Variable(0.5, name="gain")

    def run(tf, x):
        S = tf.strings
        x = S.join([S.upper(x), S.strip(S.lower(S.regex_replace(x, "o+", "0"), "utf-8"))], " ")
        x = tf.where(S.regex_full_match(x, ".*ber.*"), x + "!", x)
        grams, letters = S.ngrams(S.split(x), 2).flat_values, S.unicode_split(x, "UTF-8").flat_values
        pieces = tf.concat([grams, letters, tf.compat.v1.string_split(x, " .").values], 0)
        codes = tf.reduce_sum(S.unicode_decode(x, "UTF-8").flat_values) + tf.reduce_sum(S.length(x))
        ids = S.to_hash_bucket_fast(pieces, 97) + S.to_hash_bucket_strong(pieces, 89, [1, 2])
        return tf.cast(ids, tf.float32) * gain + tf.cast(codes, tf.float32)

    return _traced(run, ([None], "string")), ["A good film!", " Über."]


def lookup_table():
    import tensorflow as tf

    entries = tf.lookup.KeyValueTensorInitializer(np.int64([7, -2, 40]), np.float32([1.5, 2.5, 3.5]))
    table = tf.lookup.StaticHashTable(entries, -1.0)
    return _traced(lambda _, x: table.lookup(x), ([None], "int64")), np.int64([40, 3, 7, -2])


def ctc_decoders():
    def run(tf, logits):
        lengths = tf.constant([5, 3])
        (greedy,), _ = tf.nn.ctc_greedy_decoder(logits, lengths)
        (best,), scores = tf.nn.ctc_beam_search_decoder(logits, lengths, beam_width=2)
        return tf.sparse.to_dense(greedy), tf.sparse.to_dense(best), scores

    return _traced(run, ([5, 2, 3],)), normal(5, 2, 3)


def dynamic_sizes():
    """Calls that stand in for torch's, for the sake of empty inputs or of more digits."""
    text = """g (float[n, 2, t] x) => (y) {
        pooled = MaxPool<kernel_shape = [2]>(x)  smooth = Gelu(pooled)  logs = LogSoftmax(smooth)
        high = ReduceMax(logs, last)  low = ReduceMin(logs, last)  span = Sub(high, low)
        y = DFT<onesided = 1>(span) }"""
    return bridge.to_torch(parse(text, 20, last=[2])), normal(3, 2, 6)


def own_layers():
    torch.manual_seed(0)
    return bridge.nn.GRU(3, 4, num_layers=2, bidirectional=True), normal(5, 2, 3)


def with_former_graph():
    return rounded_weight(), X


def compiled():
    model = parse("g (float[n, 3] x) => (y) { z = MatMul(x, w)  y = Tanh(z) }", w=normal(3, 2))
    return bridge.compile(bridge.to_torch(model)), normal(4, 3)


KINDS = (full_integer, integer_lstm, calibrated_layers, text, string_ops, lookup_table, ctc_decoders)
KINDS += (dynamic_sizes, own_layers, with_former_graph, compiled)
EXPORTED = (full_integer, integer_lstm, own_gradients)


def write(folder):
    for kind in dict.fromkeys((*KINDS, *EXPORTED)):
        module, x = kind()
        x, path = x if isinstance(x, list) else torch.from_numpy(x), folder / f"{kind.__name__}.pt"
        with torch.no_grad():
            y = module(x)
        bridge.reset_state(module)
        if kind in KINDS and not path.exists():
            torch.save({"module": module, "weights": module.state_dict(), "x": x, "y": y}, path)
        if kind in EXPORTED and not path.with_suffix(".pt2").exists():
            save_program(torch.export.export(module, (x,)), path.with_suffix(".pt2"))


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "added_kinds")
