"""Models whose calls were added within format 2, so that no earlier format has them.

`python -m tests.saving.added_kinds FOLDER` writes them as fixtures, under the same rule as `models.py`.
"""

import sys
from pathlib import Path

import torch

import bridge
from tests.onnx_models import normal, parse
from tests.saving.kinds import full_integer, integer_lstm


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


KINDS = (full_integer, integer_lstm, calibrated_layers, text)


def write(folder):
    folder.mkdir()
    for kind in KINDS:
        module, x = kind()
        with torch.no_grad():
            y = module(x)
        bridge.reset_state(module)
        x = x if kind is text else torch.from_numpy(x)
        torch.save(
            {"module": module, "weights": module.state_dict(), "x": x, "y": y}, folder / f"{kind.__name__}.pt"
        )


if __name__ == "__main__":
    write(Path(sys.argv[1]) / "added_kinds")
