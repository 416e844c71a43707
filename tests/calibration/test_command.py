"""`bridge convert --calibrate`."""

import numpy as np
import pytest

import bridge
from bridge._cli.data import read_batches
from bridge._runtime.signature import Port
from tests.calibration.models import MODELS, float_tensors, module_of
from tests.cli.test_commands import run
from tests.onnx_models import normal
from tests.tflite.models import op_counts


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bridge.to_onnx(module_of(*MODELS["lstm"]), path="model.onnx")
    np.savez("data.npz", samples=normal(70, 5, 4, dtype=np.float64))
    return tmp_path


def test_it_writes_an_integer_file_and_checks_it(files):
    result = run(
        "convert", "model.onnx", "out.tflite", "--int8", "--calibrate", "data.npz", "--io", "int8", "--json"
    )
    assert result["check"]["ok"] and result["export_check"]["ok"]
    assert result["calibration"]["outputs"]["y0"] > 35 and list(result["calibration"]["input_grids"]) == ["x"]
    content = (files / "out.tflite").read_bytes()
    assert not float_tensors(content) and op_counts(content)["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1


@pytest.mark.parametrize("target", ["out.onnx", "out.cc"])
def test_it_prints_the_report(files, target):
    text = run("convert", "model.onnx", target, "--int8", "--calibrate", "data.npz")
    assert "SNR, dB" in text and "The file and the calibrated module" in text and (files / target).exists()


@pytest.mark.parametrize("runtime", ["litert", "micro"])
def test_a_file_that_differs_from_the_calibrated_module_is_not_written(files, monkeypatch, runtime):
    def to_tflite(module, *args, **options):
        next(x for name, x in module.named_parameters() if "dense" in name).data.neg_()
        content = export(module, *args, **options)
        next(x for name, x in module.named_parameters() if "dense" in name).data.neg_()
        return content

    export = bridge.to_tflite
    monkeypatch.setattr(bridge, "to_tflite", to_tflite)
    run("convert", "model.onnx", "out.tflite", "--calibrate", "data.npz", "--runtime", runtime, code=1)
    assert not (files / "out.tflite").exists()


def test_wrong_usage_and_wrong_data(files):
    assert "needs --calibrate" in run("convert", "model.onnx", "out.tflite", "--keep-float", "lstm", code=2)
    np.savez("data.npz", normal(70, 4, 5))
    assert "batch 0: input 'x' must be" in run(
        "convert", "model.onnx", "a.tflite", "--calibrate", "data.npz", code=3
    )


@pytest.mark.parametrize(
    ("dims", "shape", "streams", "expected"),
    [
        ((None, 4), (70, 4), False, [(32, 4), (32, 4), (6, 4)]),
        ((None, 4), (2, 4), True, [(1, 4)] * 2),
        ((2, 4), (5, 4), False, [(2, 4)] * 2),
        ((None, 4), (2, 3, 4), False, [(3, 4)] * 2),
    ],
)
def test_how_an_array_becomes_batches(tmp_path, dims, shape, streams, expected):
    np.savez(path := tmp_path / "data.npz", rate=np.array(8000), x=normal(*shape))
    batches, _ = read_batches(path, [Port("x", None, dims), Port("rate", None, ())], streams)
    assert [(x.shape, int(rate)) for x, rate in batches] == [(shape, 8000) for shape in expected]
