"""Run a stateful Keras model on audio frame by frame, in PyTorch and then in onnxruntime.

Needs the tf and verify extras.
"""

import keras
import numpy as np
import onnxruntime
import torch

import bridge

RATE, FRAME = 16000, 160


def voice_detector() -> keras.Model:
    frames = keras.Input([None, FRAME], batch_size=1, name="frames")
    hidden = keras.layers.LSTM(64, stateful=True, return_sequences=True)(frames)
    return keras.Model(frames, keras.layers.Dense(1, activation="sigmoid")(hidden))


def main() -> None:
    keras.utils.set_random_seed(0)
    source = voice_detector()
    seconds = np.arange(RATE, dtype=np.float32) / RATE
    audio = (np.sin(2 * np.pi * 440 * seconds) * (seconds > 0.5)).reshape(1, -1, FRAME)
    frames = np.split(audio, audio.shape[1], axis=1)
    module = bridge.to_torch(source)
    expected = source(audio)

    # The module keeps its state between calls, as the source does.
    with torch.inference_mode():
        streamed = torch.cat([module(frame) for frame in frames], 1)
    bridge.reset_state(module)  # before the next recording

    # In ONNX the state is explicit: feed each `<name>_next` output back as `<name>`.
    session = onnxruntime.InferenceSession(bridge.to_onnx(module).SerializeToString())
    names = [output.name.removesuffix("_next") for output in session.get_outputs()[1:]]
    state: dict[str, np.ndarray] = {}
    exported = []
    for frame in frames:
        probability, *following = session.run(None, {"frames": frame, **state})
        state = dict(zip(names, following, strict=True))
        exported.append(probability)

    for runtime, result in (("PyTorch", streamed.numpy()), ("onnxruntime", np.concatenate(exported, 1))):
        error = np.abs(result - expected).max()
        print(f"{runtime}, {len(frames)} frames, against Keras on the whole: {error:.1e}")
        np.testing.assert_allclose(result, expected, atol=1e-4)


if __name__ == "__main__":
    main()
