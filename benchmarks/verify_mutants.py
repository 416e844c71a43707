"""Counts the mutants that `verify` catches, and its false alarms, on a folder of models.

python -m benchmarks.verify_mutants FOLDER [PATTERN ...]

FOLDER holds model files or SavedModels, or a folder for each model with a `case.json`. That names the file as
"model" and, if its "format" is "graphdef", the "inputs" and "outputs" to cut it at. An `io.npz` beside it may
hold real inputs `in0`, `in1`, ... They show which mutants change nothing. `verify` never sees them.
"""

import argparse
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import bridge
from tests.cli.mutants import sweep

OUTCOMES = ("caught", "missed", "equivalent")


def opened(path: Path) -> tuple[Path, dict[str, Any], list[np.ndarray]]:
    """The model, the options that convert it, and any real inputs."""
    if not (path / "case.json").exists():
        return path, {}, []
    case = json.loads((path / "case.json").read_text())
    cut = {key: case[key] for key in ("inputs", "outputs") if case.get("format") == "graphdef"}
    arrays = np.load(path / "io.npz") if (path / "io.npz").exists() else {}
    return path / case["model"], cut, [arrays[f"in{i}"] for i in range(len(arrays)) if f"in{i}" in arrays]


def print_table(title: str, rows: dict[str, Counter[str]]) -> None:
    print(f"\n| {title} | Caught | Missed | Equivalent | Share caught |\n|---|---:|---:|---:|---:|")
    for name, counts in {**rows, "all": sum(rows.values(), Counter())}.items():
        share = counts["caught"] / max(counts["caught"] + counts["missed"], 1)
        print(f"| {name} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} | {share:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--most", type=int, default=3, help="mutants of each kind in each model")
    args = parser.parse_args()
    by_kind: dict[str, Counter[str]] = defaultdict(Counter)
    by_model: dict[str, Counter[str]] = defaultdict(Counter)
    alarms = []
    for path in dict.fromkeys(
        path for pattern in args.patterns for path in sorted(args.folder.glob(pattern))
    ):
        source, options, example = opened(path)
        try:
            alarm, verdicts = sweep(source, bridge.to_torch(source, **options), example, args.most)
        except bridge.BridgeError as error:
            print(f"{path.name}: skipped: {error}", flush=True)
            continue
        print(f"{path.name}: {f'FALSE ALARM: {alarm}' if alarm else f'{len(verdicts)} mutants'}", flush=True)
        alarms.append(bool(alarm))
        for (kind, graph, node), outcome, effect in verdicts:
            by_kind[kind][outcome] += 1
            by_model[path.name][outcome] += 1
            if outcome != "caught":
                print(f"  {outcome}: {kind} at {graph}/{node} changes an output by {effect:.1e} of its scale")
    print_table("Mutation", by_kind)
    print_table("Model", by_model)
    print(f"\nFalse alarms: {sum(alarms)} in {len(alarms)} models")


if __name__ == "__main__":
    main()
