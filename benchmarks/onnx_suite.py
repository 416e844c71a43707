"""Counts ONNX's node cases for bridge and for onnxruntime, with one harness and the cases' own tolerances.

python -m benchmarks.onnx_suite
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnxruntime

from bridge import onnx_backend
from tests.helpers import onnxruntime_session
from tests.onnx import suite

COLUMNS = ("Pass", "Refused", "Differ")


class OnnxRuntime:
    """The part of the backend interface that the harness uses."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.session = onnxruntime_session(model)

    def run(self, inputs: list[Any]) -> Any:
        names = [spec.name for spec in self.session.get_inputs()]
        arrays = [x if x is None or isinstance(x, list) else np.asarray(x) for x in inputs]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))


def outcomes(case: Any) -> Iterator[tuple[str, str]]:
    for name, prepare in (("bridge", onnx_backend.prepare), ("onnxruntime", OnnxRuntime)):
        try:
            prepared = suite.check(case, prepare)
            yield name, "Pass"
            if name == "bridge":
                name = "bridge, exported and imported again"
                suite.check_round_trip(case, prepared)
                yield name, "Pass"
        except AssertionError:
            yield name, "Differ"
        except Exception:
            yield name, "Refused"


def main() -> None:
    cases = suite.node_cases()
    core, every = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for case in cases:
        every.update(found := list(outcomes(case)))
        core.update(found if suite.is_core(case) else ())
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}")
    for title, counts in ((f"{sum(map(suite.is_core, cases)):,} core", core), (f"All {len(cases):,}", every)):
        print(f"\n| {title} cases | {' | '.join(COLUMNS)} |\n|---|---:|---:|---:|")
        for name in sorted({name for name, _ in counts}):
            print(f"| {name} | {' | '.join(f'{counts[name, column]:,}' for column in COLUMNS)} |")


if __name__ == "__main__":
    main()
