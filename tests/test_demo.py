import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parent.parent / "examples" / "demo.py"


def test_the_demo_trains_converts_and_agrees_with_onnxruntime():
    output = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, check=True).stdout
    errors = [float(error) for error in re.findall(r"\d\.\de[-+]\d+", output)]
    assert len(errors) == 7
    assert max(errors[i] for i in (1, 4)) < 1e-4 < min(errors[i] for i in (2, 3, 5, 6))
    assert max(errors) < 0.1
