"""Sets the size and LiteRT time of an exported Keras 3 LSTM beside those of TFLiteConverter's output."""

import contextlib
import io
import statistics
import time
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import bridge
from bridge.frontends.tflite import op_counts

# Steps, inputs, cells and layers. The batch is 1 and fixed, which TFLiteConverter needs.
MODELS = [(50, 16, 32, 1), (100, 64, 128, 1), (100, 64, 128, 2), (1000, 64, 128, 1), (100, 256, 512, 1)]
ROUNDS, SECONDS_PER_ROUND = 7, 0.1


def keras_model(steps: int, inputs: int, cells: int, layers: int) -> keras.Model:
    stack = [keras.layers.LSTM(cells, return_sequences=True) for _ in range(layers)]
    return keras.Sequential([keras.Input((steps, inputs), batch_size=1), *stack])


def converted(model: keras.Model, int8_weights: bool) -> bytes:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if int8_weights else []
    with contextlib.redirect_stdout(io.StringIO()):
        return converter.convert()


def files(model: keras.Model) -> dict[str, bytes]:
    module = bridge.to_torch(model)
    return {
        "TFLiteConverter": converted(model, int8_weights=False),
        "bridge, fused": bridge.to_tflite(module),
        "bridge, loop": bridge.to_tflite(module, lstm="loop"),
        "TFLiteConverter, int8 weights": converted(model, int8_weights=True),
        'bridge, `compute="float"`': bridge.to_tflite(bridge.quantize(module)),
        'bridge, `compute="int8"`': bridge.to_tflite(bridge.quantize(module, compute="int8")),
    }


def runner(content: bytes, x: np.ndarray) -> Callable[[], np.ndarray]:
    interpreter = Interpreter(model_content=content, num_threads=1)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()

    def run() -> np.ndarray:
        interpreter.set_tensor(source["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(result["index"])

    return run


def milliseconds(run: Callable[[], np.ndarray]) -> float:
    """Of CPU time, which other processes disturb less."""
    times, end = [], time.thread_time() + SECONDS_PER_ROUND
    while (start := time.thread_time()) < end:
        run()
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    print("| Steps, inputs, cells, layers | File | Ops | Size (kB) | Time (ms) | Largest error |")
    print("|---|---|--:|--:|--:|--:|")
    for sizes in MODELS:
        keras.utils.set_random_seed(0)
        model = keras_model(*sizes)
        x = np.random.default_rng(0).standard_normal((1, *sizes[:2]), np.float32)
        expected, contents = model.predict(x, verbose=0), files(model)
        runners = {name: runner(content, x) for name, content in contents.items()}
        # The files take turns, so that a busy spell on the machine slows them all alike.
        rounds = [{name: milliseconds(run) for name, run in runners.items()} for _ in range(ROUNDS)]
        label = ", ".join(map(str, sizes))
        for name, content in contents.items():
            best, error = min(times[name] for times in rounds), np.abs(runners[name]() - expected).max()
            cells = [
                label,
                name,
                op_counts(content).total(),
                f"{len(content) / 1000:.0f}",
                f"{best:.3g}",
                f"{error:.0e}",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            label = ""


if __name__ == "__main__":
    main()
