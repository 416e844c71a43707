"""Public speech and text models of 20 to 100 million weights beside onnxruntime, on one thread and on more.

The first run downloads them from Hugging Face. Those that are not published as ONNX are exported into the
folder, which needs the `transformers` package.
"""

import argparse
import fnmatch
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from timing import best_seconds

import bridge

Feeds = dict[str, np.ndarray]
_RANDOM = np.random.default_rng(0)
_VOICE = "rhasspy/piper-voices", "en/en_GB/cori/high/en_GB-cori-high.onnx"
_AGREEMENT = 1e-3  # of an output's largest value


def published(repository: str, file: str, *_: object) -> Path:
    return Path(hf_hub_download(repository, file))


class _Hidden(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(*inputs).last_hidden_state


def exported(repository: str, part: str, path: Path, feeds: Feeds) -> Path:
    if not path.exists():
        from transformers import AutoModel

        model = _Hidden(AutoModel.from_pretrained(repository, use_kernels=False).get_submodule(part)).eval()
        inputs = tuple(map(torch.from_numpy, feeds.values()))
        torch.onnx.export(model, inputs, path, input_names=list(feeds), dynamo=False)
    return path


def tokens(batch: int, length: int, *zeros: str) -> Feeds:
    ids = _RANDOM.integers(1000, 20_000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | dict.fromkeys(zeros, ids * 0)


def noise(*shape: int) -> Feeds:
    return {"x": _RANDOM.standard_normal(shape, np.float32)}


def phonemes(length: int) -> Feeds:
    """The two scales of noise are zero, so that results can be compared."""
    ids = _RANDOM.integers(1, 100, (1, length))
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


class Case(NamedTuple):
    file: Callable[[Path, Feeds], Path]
    feeds: Feeds


_MINI_LM = partial(published, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
CASES = {
    "MiniLM-L6, 16 tokens": Case(_MINI_LM, tokens(1, 16, "token_type_ids")),
    "MiniLM-L6, 4 x 128 tokens": Case(_MINI_LM, tokens(4, 128, "token_type_ids")),
    "DistilBERT, 128 tokens": Case(
        partial(exported, "distilbert/distilbert-base-uncased", ""), tokens(1, 128)
    ),
    "Whisper-base encoder, 30 s": Case(
        partial(exported, "openai/whisper-base", "encoder"), noise(1, 80, 3000)
    ),
    "wav2vec2-base, 3 s": Case(partial(exported, "facebook/wav2vec2-base-960h", ""), noise(1, 48_000)),
    "Piper cori-high, 30 phonemes": Case(partial(published, *_VOICE), phonemes(30)),
}


def session_on(path: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would spin in our turn
    return onnxruntime.InferenceSession(path, options)


def row(name: str, options: argparse.Namespace) -> str:
    file, feeds = CASES[name]
    path = file(options.folder / f"{name.split(',')[0]}.onnx", feeds)
    weights = sum(np.prod(x.dims) for x in onnx.load(path).graph.initializer)
    module, inputs = bridge.to_torch(path), list(map(torch.from_numpy, feeds.values()))
    start = time.perf_counter()
    ours = partial(bridge.compile(module, inputs), *inputs)
    compile_seconds, cells, alone = time.perf_counter() - start, [], []
    for threads in options.threads:
        torch.set_num_threads(threads)
        theirs = partial(session_on(path, threads).run, None, feeds)
        results = ours()
        for got, want in zip(
            [results] if isinstance(results, torch.Tensor) else results, theirs(), strict=True
        ):
            np.testing.assert_allclose(got, want, rtol=0, atol=_AGREEMENT * np.abs(want).max())
        times = best_seconds({"theirs": theirs, "ours": ours}, options.seconds)
        alone.append(times["ours"])
        cells += [f"{times['theirs'] * 1e3:,.1f}", f"{times['theirs'] / times['ours']:.2f}"]
    cells += [f"{alone[0] / alone[-1]:.2f}", f"{compile_seconds:.1f}"]
    return f"| {name} | {weights / 1e6:.0f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the exported models")
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    titles = [title for n in options.threads for title in (f"onnxruntime on {n}, ms", f"Compiled on {n}")]
    titles = ["Million weights", *titles, "Gain from threads", "Compile, s"]
    print(f"| Model | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    for name in CASES:
        if any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
            with torch.no_grad():
                print(row(name, options), flush=True)


if __name__ == "__main__":
    main()
