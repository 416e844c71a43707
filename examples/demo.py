"""Import an ONNX model, quantise it and export it again, beside onnxruntime.

Without a file, it first trains a small bidirectional LSTM and saves that with PyTorch's own exporter.
"""

import argparse
import itertools
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import bridge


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


def session_of(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # see docs/int8.md
    return onnxruntime.InferenceSession(path, options)


def made_up_inputs(session: onnxruntime.InferenceSession) -> dict[str, np.ndarray]:
    """A file does not say which sizes and values are valid, so try common ones until the model runs."""
    random = np.random.default_rng(0)
    for length, scalar in itertools.product((100, 1, 576, 16000), (1, 16000)):
        feeds = {}
        for spec in session.get_inputs():
            name = spec.type.removeprefix("tensor(").removesuffix(")")
            dtype = np.dtype("float32" if name == "float" else name)
            lengths = itertools.chain([1], itertools.repeat(length))  # the first dynamic size is the batch
            shape = [size if isinstance(size, int) else next(lengths) for size in spec.shape]
            values = random.random(shape) if dtype.kind == "f" else np.full(shape, 1 if shape else scalar)
            feeds[spec.name] = np.asarray(values, dtype)
        try:
            session.run(None, feeds)
        except Exception:  # onnxruntime's errors share no other base
            continue
        return feeds
    sys.exit(
        "No made-up inputs fit this model. Save some with numpy.savez, by name, and add INPUTS=file.npz."
    )


def compare(source: Path, feeds: dict[str, np.ndarray] | None, folder: Path) -> None:
    module = bridge.to_torch(source)
    original = session_of(source)
    feeds = feeds or made_up_inputs(original)
    tensors = {name: torch.from_numpy(x) for name, x in feeds.items()}
    print("Inputs:", ", ".join(f"{name!r} {list(x.shape)}" for name, x in feeds.items()))

    def in_torch(module: nn.Module) -> tuple[Callable[[], Any], int]:
        return lambda: module(**tensors), sum(x.nbytes for x in module.state_dict().values())

    def exported(module: nn.Module, name: str) -> tuple[Callable[[], Any], int]:
        bridge.to_onnx(module, path=(path := folder / f"{name}.onnx"))
        session = session_of(path)
        return lambda: session.run(None, feeds), path.stat().st_size

    small, fast = bridge.quantize(module), bridge.quantize(module, compute="int8")
    contenders = {
        "onnxruntime, the source file": (lambda: original.run(None, feeds), source.stat().st_size),
        "bridge, float": in_torch(module),
        "bridge, int8 weights": in_torch(small),
        "bridge, int8 compute": in_torch(fast),
        "onnxruntime, float export": exported(module, "float"),
        "onnxruntime, int8 weights export": exported(small, "small"),
        "onnxruntime, int8 compute export": exported(fast, "fast"),
    }
    expected = original.run(None, feeds)
    errors = {name: largest_error(run(), expected) for name, (run, _) in contenders.items()}
    rounds = [[timeit.timeit(run, number=3) / 3 for run, _ in contenders.values()] for _ in range(10)]
    seconds = np.min(rounds, axis=0)
    table = Table(
        "", "Largest error", "Size, kB", "Time, ms", "Speed", caption="One thread; speed is against row 1"
    )
    for (name, (_, size)), took in zip(contenders.items(), seconds, strict=True):
        table.add_row(
            name,
            f"{errors[name]:.1e}",
            f"{size / 1e3:,.0f}",
            f"{took * 1e3:.3f}",
            f"{seconds[0] / took:.2f}x",
        )
    Console().print(table)


def largest_error(actual: Any, expected: Sequence[np.ndarray]) -> float:
    pairs = zip([actual] if isinstance(actual, torch.Tensor) else actual, expected, strict=True)
    return float(np.max([np.abs(np.asarray(a).astype(float) - b).max(initial=0) for a, b in pairs]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="an ONNX file")
    parser.add_argument("--inputs", type=Path, help="an .npz file with an array for each input, by name")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    source, feeds = arguments.model, dict(np.load(arguments.inputs)) if arguments.inputs else None
    with tempfile.TemporaryDirectory() as folder:
        if source is None:
            train_and_save(source := Path(folder, "denoiser.onnx"))
            feeds = feeds or {"noisy": waves(1, 200)[0].numpy()}
        try:
            with torch.inference_mode():
                compare(source, feeds, Path(folder))
        except bridge.BridgeError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
