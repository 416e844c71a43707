"""The whole journey: Keras to PyTorch, fine-tuned, quantised, and out to ONNX and TFLite.

Needs the tf, tflite and verify extras.
"""

import keras
import numpy as np
import onnxruntime
import torch
from ai_edge_litert.interpreter import Interpreter

import bridge

VOCABULARY = 20


def keras_model() -> keras.Model:
    tokens = keras.Input([None], dtype="int32", name="tokens")
    embedded = keras.layers.Embedding(VOCABULARY, 16, mask_zero=True)(tokens)
    encoded = keras.layers.Bidirectional(keras.layers.LSTM(24))(embedded)
    return keras.Model(tokens, keras.layers.Dense(2, name="logits")(encoded))


def sentences(count: int, longest: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens padded with zeros, and whether each row's first token is larger than its last."""
    tokens, lengths = (
        torch.randint(1, VOCABULARY, (count, longest)),
        torch.randint(2, longest + 1, (count, 1)),
    )
    labels = tokens[:, 0] > tokens.gather(1, lengths - 1)[:, 0]
    return (tokens * (torch.arange(longest) < lengths)).int(), labels.long()


def fine_tune(module: torch.nn.Module) -> tuple[float, float]:
    optimiser, losses = torch.optim.Adam(module.train().parameters(), lr=0.02), []
    for _ in range(120):
        tokens, labels = sentences(64, 8)
        loss = torch.nn.functional.cross_entropy(module(tokens), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    module.eval()
    return float(np.mean(losses[:10])), float(np.mean(losses[-10:]))


def main() -> None:
    keras.utils.set_random_seed(0)
    torch.manual_seed(0)
    source = keras_model()
    module = bridge.to_torch(source)
    tokens = sentences(5, 12)[0].numpy()
    with torch.no_grad():
        np.testing.assert_allclose(module(tokens), source(tokens), atol=1e-4)

    before, after = fine_tune(module)
    print(f"loss: {before:.3f} to {after:.3f}")
    assert after < before / 2

    small = bridge.quantize(module)
    with torch.no_grad():
        expected = small(tokens).numpy()
    session = onnxruntime.InferenceSession(bridge.to_onnx(small).SerializeToString())
    runner = Interpreter(model_content=bridge.to_tflite(small, tokens)).get_signature_runner()
    results = {"onnxruntime": session.run(None, {"tokens": tokens}), "LiteRT": runner(tokens=tokens).values()}
    for runtime, (logits,) in results.items():
        print(f"{runtime} against PyTorch: {np.abs(logits - expected).max():.1e}")
        np.testing.assert_allclose(logits, expected, atol=1e-4)


if __name__ == "__main__":
    main()
