"""Accuracy of full-integer files, beside TFLiteConverter's, on scikit-learn's handwritten digits.

The data is E. Alpaydin and C. Kaynak's, from the UCI repository. Each model is trained here. Errors are those
of the logits against the float Keras model, on held-out images, with each file running in LiteRT.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras as keras
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from sklearn.datasets import load_digits

import bridge

TRAINED, CALIBRATED = 1000, 256
layers = keras.layers
MODELS: dict[str, Callable[..., list[Any]]] = {
    "LSTM": lambda **options: [layers.LSTM(48, **options)],
    "GRU": lambda **options: [layers.GRU(48, **options)],
    "Convolutional": lambda: [
        layers.Reshape((8, 8, 1)),
        layers.Conv2D(16, 3, padding="same"),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.MaxPool2D(),
        layers.SeparableConv2D(32, 3, padding="same", activation="relu"),
        layers.Flatten(),
    ],
}


def digits(seed: int) -> tuple[np.ndarray, np.ndarray]:
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    return (images.reshape(-1, 8, 8) / 16).astype(np.float32)[order], labels[order]


def built(name: str, batch_size: int | None = None, **options: Any) -> Any:
    return keras.Sequential([keras.Input((8, 8), batch_size), *MODELS[name](**options), layers.Dense(10)])


def logits(content: bytes, images: np.ndarray) -> np.ndarray:
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    (given,), (result,), rows = interpreter.get_input_details(), interpreter.get_output_details(), []
    for image in images:
        interpreter.reset_all_variables()  # TFLiteConverter's LSTM keeps its state
        interpreter.set_tensor(given["index"], image[None])
        interpreter.invoke()
        rows.append(interpreter.get_tensor(result["index"])[0])
    return np.array(rows)


def convert_with_tensorflow(folder: Path, name: str, unroll: bool) -> None:
    model = built(name, 1, **({"unroll": True} if unroll else {}))
    model.load_weights(folder / "model.h5")
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in np.load(folder / "data.npy"))
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    (folder / "peer.tflite").write_bytes(converter.convert())


def peer(folder: Path, name: str, unroll: bool) -> bytes | str:
    """In a process of its own, which some models end."""
    command = [sys.executable, "-m", "benchmarks.calibration", "--peer", str(folder), name, "unroll" * unroll]
    code = subprocess.run(command, capture_output=True, check=False).returncode
    return (folder / "peer.tflite").read_bytes() if code == 0 else "crashes" if code < 0 else "fails"


def main(seed: int, folder: Path) -> None:
    images, labels = digits(seed)
    data, tested, truth = images[:CALIBRATED], images[TRAINED:], labels[TRAINED:]
    np.save(folder / "data.npy", data)
    print("| Model | File | Accuracy, % | RMS error | Size, kB |\n|---|---|--:|--:|--:|")
    for name in MODELS:
        keras.utils.set_random_seed(seed)
        model = built(name)
        model.compile(
            keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        )
        model.fit(images[:TRAINED], labels[:TRAINED], epochs=20, verbose=0)
        model.save(folder / "model.h5")
        expected, module = model(tested).numpy(), bridge.to_torch(model)
        print(f"| {name} | float | {np.mean(expected.argmax(1) == truth):.2%} | | |".replace("%", ""))
        files: dict[str, bytes | str] = {"TFLiteConverter": peer(folder, name, unroll=False)}
        if name != "Convolutional":
            files["TFLiteConverter, unrolled"] = peer(folder, name, unroll=True)
        for activations, title in (("int8", "bridge"), ("int16", 'bridge, `activations="int16"`')):
            small = bridge.quantize(module, calibration=np.split(data, 8), activations=activations)
            files[title] = bridge.to_tflite(small, data[:1], dynamic_shapes={})
        for title, content in files.items():
            if isinstance(content, str):
                print(f"| | {title} | {content} | | |")
                continue
            got = logits(content, tested)
            accuracy, error = 100 * np.mean(got.argmax(1) == truth), np.sqrt(np.mean((got - expected) ** 2))
            print(f"| | {title} | {accuracy:.2f} | {error:.3f} | {len(content) / 1000:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peer", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        convert_with_tensorflow(Path(arguments.peer[0]), arguments.peer[1], bool(arguments.peer[2]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(arguments.seed, Path(temporary))
