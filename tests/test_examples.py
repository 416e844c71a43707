"""Each example checks its own results, and fails if they are wrong."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_demo_trains_converts_and_agrees_with_onnxruntime():
    output = subprocess.run(
        [sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True, check=True
    ).stdout
    errors = [float(error) for error in re.findall(r"\d\.\de[-+]\d+", output)]
    assert len(errors) == 7
    assert max(errors[i] for i in (1, 4)) < 1e-4 < min(errors[i] for i in (2, 3, 5, 6))
    assert max(errors) < 0.1


@pytest.mark.parametrize("name", ["fine_tune", "streaming"])
def test_a_whole_job(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "onnxruntime" in capsys.readouterr().out
