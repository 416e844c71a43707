"""`torch.compile(backend="bridge")` beside Inductor on each recurrent model in a folder, on one thread.

The folder is as for whole_models.py. A run starts from empty caches, and compiles a small module with both
backends before it times a first call. Inductor takes up to minutes for a model, so each row is added
to the file `--rows`, and a later run skips the models that are there.
"""

import argparse
import copy
import fnmatch
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import torch
from timing import best_seconds
from whole_models import cut

import bridge

BACKENDS = ("bridge", "inductor")


def is_recurrent(module: torch.nn.Module) -> bool:
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    ops = torch.ops.bridge.lstm.default, torch.ops.bridge.gru.default
    return any(node.target in ops for graph in graphs for node in graph.nodes)


def measure(folder: Path, seconds: float) -> dict[str, Any] | None:
    case, stored = json.loads((folder / "case.json").read_text()), np.load(folder / "io.npz")
    if not is_recurrent(eager := bridge.to_torch(folder / case["model"], **cut(case))):
        return None
    tensors = [torch.from_numpy(stored[f"in{i}"]) for i in range(len(case["inputs"]))]
    runs, first = {"eager": partial(eager, *tensors)}, {}
    torch.compiler.reset()
    for backend in BACKENDS:
        runs[backend] = partial(torch.compile(copy.deepcopy(eager), backend=backend), *tensors)
        start = time.perf_counter()
        results = runs[backend]()
        first[backend] = time.perf_counter() - start
        for i, result in enumerate([results] if isinstance(results, torch.Tensor) else results):
            np.testing.assert_allclose(result.double(), stored[f"out{i}"], atol=case["atol"][i], rtol=0)
    return {"call": best_seconds(runs, seconds), "first": first}


def print_table(rows: dict[str, Any]) -> None:
    print("| Model | µs | vs Inductor | vs eager | First call, s | vs Inductor |\n|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name, row in sorted(rows.items()):
        call, first = row["call"], row["first"]
        ratios.append([call["inductor"] / call["bridge"], call["eager"] / call["bridge"]])
        ratios[-1].append(first["inductor"] / first["bridge"])
        cells = "{:.2f} | {:.2f} | {took:.1f} | {:.1f}".format(*ratios[-1], took=first["bridge"])
        print(f"| {name} | {1e6 * call['bridge']:,.0f} | {cells} |")
    means = map(geometric_mean, zip(*ratios, strict=True))
    print("| Geometric mean | | {:.2f} | {:.2f} | | {:.1f} |".format(*means))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rows", type=Path, help="a JSON file that keeps the rows between runs")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = json.loads(options.rows.read_text()) if options.rows and options.rows.exists() else {}
    with tempfile.TemporaryDirectory() as empty, torch.no_grad():
        os.environ.update(XDG_CACHE_HOME=empty, TORCHINDUCTOR_CACHE_DIR=empty)
        for backend in BACKENDS:  # imports, the CPU kernel, and Inductor's probes of the C++ compiler
            start = time.perf_counter()
            torch.compile(torch.nn.Sequential(torch.nn.Tanh(), bridge.nn.GRU(1, 1)), backend=backend)(
                torch.ones(1, 1)
            )
            print(f"The first module of the process, with {backend}: {time.perf_counter() - start:.1f} s\n")
        for path in sorted(options.folder.glob("*/case.json")):
            name = path.parent.name
            if name not in rows and any(fnmatch.fnmatch(name, pattern) for pattern in options.patterns):
                if row := measure(path.parent, options.seconds):
                    rows[name] = row
                if options.rows:
                    options.rows.write_text(json.dumps(rows))
    print_table(rows)


if __name__ == "__main__":
    main()
