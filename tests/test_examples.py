"""Each example checks its own results, and fails if they are wrong."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import bridge
from bridge._cli.commands import app

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_the_demo_trains_times_and_exports(tmp_path, monkeypatch, capsys):
    def in_this_process(command):
        result = CliRunner().invoke(app, command[3:])
        print(result.output)
        return result.exit_code

    monkeypatch.setattr(subprocess, "call", in_this_process)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--out", str(tmp_path)])
    assert runpy.run_path(str(EXAMPLES / "demo.py"))["main"]() == 0
    output = capsys.readouterr().out
    assert "Recurrent ops ran on: cpu" in output
    assert re.search(r"onnxruntime +[\d.]+ ms.*\n +bridge.compile +[\d.]+ ms", output)
    for name in ("exported.onnx", "exported.tflite"):
        assert bridge.verify(tmp_path / "denoiser.onnx", tmp_path / name).ok


def test_the_real_time_stream(capsys):
    runpy.run_path(str(EXAMPLES / "real_time.py"))["main"](seconds=0.2)
    assert "99th percentile" in capsys.readouterr().out


def test_from_keras_to_a_microcontroller(tmp_path, capsys):
    pytest.importorskip("tflite_micro")
    runpy.run_path(str(EXAMPLES / "microcontroller.py"))["main"](tmp_path, epochs=6)
    assert "in TFLite Micro" in capsys.readouterr().out and (tmp_path / "digits.h").exists()


@pytest.mark.parametrize("name", ["fine_tune", "streaming"])
def test_a_whole_job(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "onnxruntime" in capsys.readouterr().out
