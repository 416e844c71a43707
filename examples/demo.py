"""Import a model, time it beside its own runtime, and export it, all with the `bridge` command.

Without a file, it first trains a small bidirectional LSTM and saves that with PyTorch's own exporter.
"""

import argparse
import shlex
import subprocess
import sys
import time
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, 128, batch_first=True, bidirectional=True)
        self.head = nn.Linear(256, 1)

    def forward(self, noisy: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(noisy)[0])


def waves(rows: int, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
    clean = torch.sin(torch.arange(steps) * (0.1 + 0.2 * torch.rand(rows, 1)) + 6.3 * torch.rand(rows, 1))
    return (clean + 0.4 * torch.randn(rows, steps))[..., None], clean[..., None]


def train_and_save(path: Path) -> None:
    model, losses, start = Denoiser(), [], time.monotonic()
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    while time.monotonic() - start < 4:
        noisy, clean = waves(16, 40)
        loss = nn.functional.mse_loss(model(noisy), clean)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    print(f"Trained a bidirectional LSTM to denoise sine waves: loss {losses[0]:.3f} to {losses[-1]:.3f}.")
    axes = {name: {0: "batch", 1: "time"} for name in ("noisy", "clean")}
    names: dict[str, Any] = {"input_names": ["noisy"], "output_names": ["clean"], "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        # The newer exporter would fix the number of steps.
        torch.onnx.export(model.eval(), (waves(1, 40)[0],), path, dynamo=False, **names)


def bridge(*arguments: object) -> int:
    words = list(map(str, arguments))
    print(f"\n$ bridge {shlex.join(words)}", flush=True)
    return subprocess.call([sys.executable, "-m", "bridge", *words])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="a TensorFlow, Keras, ONNX or TFLite model")
    parser.add_argument("--inputs", type=Path, help="an .npz file with an array for each input, by name")
    parser.add_argument("--out", type=Path, default=Path("build", "demo"), help="a folder for the exports")
    arguments = parser.parse_args()
    source, out, data = arguments.model, arguments.out, ["--data", arguments.inputs] * bool(arguments.inputs)
    out.mkdir(parents=True, exist_ok=True)
    if source is None:
        torch.manual_seed(0)
        train_and_save(source := out / "denoiser.onnx")
    commands = [
        ["bench", source, "--device", "cuda" if torch.cuda.is_available() else "cpu"],
        ["convert", source, out / "exported.onnx"],
    ]
    if find_spec("ai_edge_litert"):
        commands.append(["convert", source, out / "exported.tflite"])
    if arguments.model is None:  # whether int8 suits a model of your own is for your own data to say
        commands.append(["convert", source, out / "exported_int8.onnx", "--int8"])
    return next(filter(None, (bridge(*command, *data) for command in commands)), 0)


if __name__ == "__main__":
    sys.exit(main())
