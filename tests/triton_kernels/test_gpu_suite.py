"""The GPU suite's own logic, as far as it runs without a GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

from bridge.triton_kernels import dispatch_table

SUITE = Path(__file__).parents[2] / "benchmarks" / "gpu_suite.py"


def run_suite(folder, *options, **environment):
    command = [sys.executable, SUITE, *options]
    finished = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_it_skips_without_a_gpu(tmp_path):
    assert "Skipped" in run_suite(tmp_path, "--quick", CUDA_VISIBLE_DEVICES="")


def test_a_rehearsal_needs_only_torch_triton_and_pytest(tmp_path):
    absent = [
        "hypothesis",
        "numba",
        "onnx",
        "onnx_ir",
        "onnxruntime",
        "onnxscript",
        "rich",
        "tensorflow",
        "typer",
    ]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CUDA_VISIBLE_DEVICES": ""}
    run_suite(tmp_path, "--rehearse", "--tune", "--out", "results", **environment)

    assert "test_plain_layers[fp16-h8-b2-int8-t2] PASSED" in (tmp_path / "results/tests.log").read_text()
    machine, barrier, *rows = map(json.loads, (tmp_path / "results/timings.jsonl").read_text().splitlines())
    assert "interpreter" in machine["device"]
    assert barrier["barrier_programs"] == 1
    assert [row["cell"] for row in rows if "eager_speedup" in row] == [
        "lstm",
        "lstm",
        "gru",
        "projected lstm",
        "lstm with backward",
        "gru with backward",
        "layer-norm lstm with backward",
    ]
    assert set(rows[0]["microseconds"]["eager"]) == {"bridge", "cudnn", "cudnn_padded"}

    timings = dispatch_table.read(str(tmp_path / "results/dispatch_table.csv"))
    assert {timing.gpu for timing in timings} == {"interpreter"}
    assert len({timing.kind for timing in timings}) == 6
