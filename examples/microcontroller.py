"""Trains a Keras LSTM on handwritten digits, calibrates it, and writes it for TFLite Micro.

Usage: python examples/microcontroller.py [FOLDER]. The digits come with scikit-learn.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits
from tflite_micro.python.tflite_micro.runtime import Interpreter

import bridge


def main(folder: Path, epochs: int = 15) -> None:
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels.reshape(-1, 8, 8) / 16).astype(np.float32)  # the LSTM reads one row at a time
    seen, unseen, truth = images[::2], images[1::2], labels[1::2]

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((8, 8), name="rows"), keras.layers.LSTM(32), keras.layers.Dense(10)]
    )
    model.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(seen, labels[::2], epochs=epochs, verbose=0)

    small = bridge.quantize(bridge.to_torch(model), calibration=np.array_split(seen, 8), io="int8")
    print(small.calibration_report)
    content = bridge.to_tflite(small, path=folder / "digits.cc")  # and digits.h

    # What the firmware does: round the input to its grid, run, and take the largest output.
    scale, zero = small.calibration_report.input_grids["rows"]
    interpreter, answers = Interpreter.from_bytes(content, arena_size=8192), []
    for image in unseen:
        interpreter.set_input(np.clip(np.round(image[None] / scale) + zero, -128, 127).astype(np.int8), 0)
        interpreter.invoke()
        answers.append(interpreter.get_output(0).argmax())

    before, after = (np.mean(x == truth) for x in (np.argmax(model(unseen), 1), np.array(answers)))
    print(f"Accuracy: {before:.1%} in Keras, {after:.1%} in TFLite Micro from {len(content):,} bytes")
    assert after > before - 0.01


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
