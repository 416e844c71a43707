"""Tests every Triton kernel on this machine's GPU, then times it beside cuDNN.

Run it from a checkout. It needs torch, Triton and pytest, and bridge need not be installed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
QUICK_DEADLINES = {"tests": 420, "timings": 530, "tuning": 530}  # seconds from the start
START = time.monotonic()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--quick", action="store_true", help="a smaller grid that ends within 9 minutes")
    modes.add_argument("--rehearse", action="store_true", help="try the suite itself on a CPU, interpreted")
    parser.add_argument("--tune", action="store_true", help="write the dispatch table instead of timings")
    parser.add_argument("--out", type=Path, help="a folder for the logs and timings.jsonl")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        print("Skipped: there is no CUDA GPU.")
        return 0

    mode = "rehearsal" if options.rehearse else "quick" if options.quick else "full"
    with tempfile.TemporaryDirectory() as scratch:
        out = (options.out or Path(scratch)).resolve()
        out.mkdir(parents=True, exist_ok=True)
        # The project's other test settings need packages that a GPU machine may lack.
        alone = ["--confcutdir=tests/gpu", "--override-ini=addopts=", "-p", "no:cacheprovider"]
        stages = {"tests": ["-m", "pytest", "tests/gpu", "-v", "--tb=short", *alone]}
        if options.tune:
            table = [str(out / "dispatch_table.csv")] if options.rehearse else []  # never the real one
            stages["tuning"] = ["-m", "benchmarks.gpu_tuning", *table]
        if options.rehearse or not options.tune:
            stages["timings"] = ["-m", "benchmarks.gpu_timings", str(out / "timings.jsonl")]
        failed = [name for name, command in stages.items() if not run_stage(name, command, mode, out)]
    print(f"Failed: {' and '.join(failed)}." if failed else "Passed.")
    return len(failed)


def run_stage(name: str, command: list[str], mode: str, out: Path) -> bool:
    environment = os.environ | {
        "BRIDGE_BACKEND": "auto",
        "BRIDGE_GPU_SUITE": mode,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "TRITON_INTERPRET": str(int(mode == "rehearsal")),
        "XDG_CACHE_HOME": str(out / "cache"),  # so that no stored verdict stands in for a trial
    }
    # Only tuning uses the caller's table, which may not exist yet.
    if (table := environment.pop("BRIDGE_GPU_TABLE", None)) and name == "tuning":
        environment["BRIDGE_GPU_TABLE"] = str(Path(table).resolve())
    log = out / f"{name}.log"
    seconds = int(START + QUICK_DEADLINES[name] - time.monotonic()) if mode == "quick" else None
    print(f"Running the {name}, into {log}", flush=True)
    with log.open("w") as file:
        try:
            passed = not subprocess.call(
                [sys.executable, "-u", *command],
                cwd=ROOT,
                env=environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            passed = False
            print(f"\nStopped after {seconds} seconds.", file=file)
    print(*(line for line in log.read_text().splitlines() if " PASSED " not in line), sep="\n", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(main())
