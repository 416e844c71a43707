"""The command line, called in this process."""

import json
import random
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import bridge
from bridge._cli import torch_files
from bridge._cli.commands import app
from bridge._cli.terminal import with_flags
from tests.bad_input.models import keras_model
from tests.cli.models import running_sum, saved, tagger
from tests.helpers import assert_same, run_onnx
from tests.onnx_models import normal, parse


def run(*words, code=0):
    result = CliRunner().invoke(app, list(map(str, words)))
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in words else result.output


@pytest.fixture
def source(tmp_path):
    return saved(tagger(), tmp_path / "tagger.onnx")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "bridge", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "convert" in done.stdout and "typer" in imported and not imported & {"torch", "numpy", "onnx"}


def test_version():
    assert run("--version").startswith("bridge 0.")


@pytest.mark.parametrize("name", ["out.ONNX", "out.tflite", "out.pt2", "out"])
def test_convert_checks_what_it_writes(source, name):
    if name.endswith("tflite"):
        pytest.importorskip("ai_edge_litert")
    result = run("convert", source, target := source.with_name(name), "--json")
    assert result["check"]["ok"] and result["written"] == str(target)
    assert sorted(source.parent.iterdir()) == [target, source]
    assert run("verify", source, target, "--trust-code", "--json")["ok"]
    other = saved(tagger(swapped=True), source.with_name("other.onnx"))
    assert "differ" in run("verify", other, target, "--trust-code", code=1)
    if name in ("out.pt2", "out"):
        assert "--trust-code" in run("verify", source, target, code=3)
    if name == "out":
        assert run("convert", other, target, "--json")["check"]["ok"]
    if name == "out.pt2":
        x = normal(5, 4, 3)
        assert_same([torch.export.load(target).module()(torch.tensor(x)).detach()], run_onnx(source, x))


@pytest.mark.parametrize("name", ["out.onnx", "out.tflite", "out.pt2", "out"])
@pytest.mark.parametrize("state", ["keep", "reset", "explicit"])
def test_convert_with_state(tmp_path, state, name):
    if name.endswith("tflite"):
        pytest.importorskip("ai_edge_litert")
    source = saved(running_sum(), tmp_path / "sum.onnx")
    assert run("convert", source, tmp_path / name, "--state", state, "--json")["check"]["ok"]
    run("verify", source, tmp_path / name, "--trust-code", code=int(state == "reset"))


def test_data_of_one_row_does_not_fix_the_batch_size(source):
    np.savez(data := source.with_name("data.npz"), x=normal(9, 1, 3))
    run("convert", source, target := source.with_name("out.pt2"), "--data", data)
    run("verify", source, target, "--trust-code")


def test_convert_leaves_a_package_of_the_users_alone(source):
    (mine := source.with_name("__init__.py")).write_text("mine")
    assert "overwritten" in run("convert", source, source.parent, code=3) and mine.read_text() == "mine"


def test_convert_with_a_cut_a_shape_and_an_opset(source):
    flags = ["--output", "scores", "--shape", "x=?,4,3", "--opset", 14, "--json"]
    assert list(run("convert", source, target := source.with_name("o.onnx"), *flags)["check"]["errors"]) == [
        "scores"
    ]
    assert run("inspect", target, "--json")["inputs"] == [
        {"name": "x", "dtype": "float32", "shape": [None, 4, 3]}
    ]


@pytest.mark.parametrize("compute", ["float", "int8"])
def test_convert_to_int8_reports_the_loss(source, compute):
    result = run("convert", source, source.with_name("o.onnx"), "--int8", "--compute", compute, "--json")
    assert result["check"]["ok"] and 1e-5 < result["int8_errors"]["y"] < 0.05
    assert result["export_check"]["ok"]


@pytest.mark.parametrize("name", ["out.onnx", "out.tflite", "out.pt2", "out"])
def test_convert_and_verify_have_one_rule_for_int8_compute(tmp_path, name, monkeypatch):
    if name.endswith("tflite"):
        pytest.importorskip("ai_edge_litert")
    text = "g (float[n, 4, 6, 6] x) => (y) { y = Conv(x, k) }"
    right, wrong = (parse(text, k=gain * normal(5, 4, 3, 3)) for gain in (1, 1.1))
    source, target, flags = (
        saved(right, tmp_path / "conv.onnx"),
        tmp_path / name,
        ["--int8", "--compute", "int8"],
    )
    run("convert", source, target, *flags)
    run("verify", source, target, "--trust-code")
    broken = bridge.quantize(bridge.to_torch(wrong), compute="int8")
    monkeypatch.setitem(vars(bridge), "quantize", lambda module, compute: broken)
    assert "not written" in run("convert", source, target, *flags, code=1)
    run("convert", source, target, *flags, "--no-check")
    run("verify", source, target, "--trust-code", code=1)


def test_an_int8_file_that_gives_nan_is_not_written(source, monkeypatch):
    text = """g (float[t, n, 3] x) => (y) { q, scale, zero = DynamicQuantizeLinear(x)
        a = MatMul(x, w) b = Unsqueeze(a, axis) y = Mul(b, scale) }"""
    broken = parse(text, w=normal(3, 2) * np.nan, axis=np.int64([1]))
    monkeypatch.setitem(vars(bridge), "to_onnx", lambda module, path, opset: saved(broken, path))
    output = run("convert", source, target := source.with_name("o.onnx"), "--int8", code=1)
    assert "NaN" in output and not target.exists()


def test_a_program_with_a_sum_of_sizes_can_be_saved(tmp_path):
    class Padded(torch.nn.Module):
        def forward(self, x):
            return x.new_ones(torch.sym_sum([x.shape[0], x.shape[1], 3]))

    module = Padded()
    module.current_signature = bridge.to_torch(
        parse("g (float[a, b] x) => (y) { y = Neg(x) }")
    ).current_signature
    torch_files.save_program(module, [torch.ones(2, 4)], path := tmp_path / "out.pt2")
    assert torch_files.load(path)(torch.ones(5, 3)).shape == (11,)


def test_messages_name_flags():
    message = "cut it with inputs=['a:0', 'a:1'], or use state='explicit' or shapes="
    assert (
        with_flags(message) == "cut it with --input 'a:0' --input 'a:1', or use --state explicit or --shape"
    )


def test_a_wrong_or_interrupted_conversion_leaves_the_old_file(source, monkeypatch):
    (target := source.with_name("out.onnx")).write_text("old")

    def wrong(module, path, opset):
        saved(tagger(swapped=True), path)

    def interrupted(module, path, opset):
        path.write_text("half")
        raise KeyboardInterrupt

    for exporter, code in ((wrong, 1), (interrupted, 130)):
        monkeypatch.setitem(vars(bridge), "to_onnx", exporter)
        run("convert", source, target, code=code)
        assert target.read_text() == "old" and sorted(source.parent.iterdir()) == [target, source]


def test_convert_says_when_it_cannot_check(source, monkeypatch):
    monkeypatch.delitem(sys.modules, "bridge._verify.onnx_runner", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    output = run("convert", source, target := source.with_name("out.onnx"))
    assert "Not checked" in output and "pip install '.[verify]'" in output and target.exists()
    assert "pip install" in run("verify", source, target, code=3)


def test_a_random_model_is_written_unchecked(source):
    saved(parse("g (float[n, 2] x) => (y) { noise = RandomNormalLike(x) y = Add(x, noise) }"), source)
    np.savez(data := source.with_name("data.npz"), x=normal(3, 2))
    for flags in ([], ["--data", data]):
        result = run("convert", source, source.with_name("out.pt2"), *flags, "--json")
        assert result["written"] and "random" in result["not_checked"]


@pytest.mark.parametrize("format", ["onnx", "keras"])
def test_random_state_is_left_as_it_was(source, format):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    if format == "keras":
        keras_model().save(source := source.with_suffix(".keras"))
    module = bridge.to_torch(source)
    module.register_forward_hook(lambda _, inputs, y: y + 0 * torch.rand(()) * np.random.rand())
    before = states()
    assert bridge.verify(source, module).ok
    run("convert", source, source.with_name("out.onnx"))
    assert states() == before


def test_verify_with_data(source):
    np.savez(data := source.with_name("data.npz"), x=normal(9, 1, 3))
    assert "[9, 1, 3]" in run("verify", source, source, "--data", data)
    np.savez(data, x=np.array([print]))
    assert "not a file of numbers" in run("verify", source, source, "--data", data, code=3)


def test_inspect(source):
    summary = run("inspect", source, "--json")
    assert summary["ops"]["LSTM"] == 1 and summary["weight_count"] == 16 * 3 + 16 * 4 + 4 * 2
    assert [found["fused"] for found in summary["recurrences"]] == [True]
    saved(parse("g (float x) => (y) { a = acme.Frob(x) y = acme.Grind(a) }"), source)
    assert [x["op"] for x in run("inspect", source, "--json", code=3)["unsupported"]] == [
        "acme.Frob",
        "acme.Grind",
    ]


def test_names_stay_text_on_a_terminal_and_in_a_drawing(source):
    model, name = tagger(), "[red]</text><script>\x1b[2J"
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    output = run("inspect", saved(model, source), "--svg", svg := source.with_name("graph.svg"))
    assert "[red]</text><script>\\x1b[2J" in output
    texts = [x.text for x in ElementTree.parse(svg).iter("{http://www.w3.org/2000/svg}text")]
    assert {"lstm", "cell", "[red]</text><script>\\x1b[2J"} <= set(texts)


def test_bench(source):
    times = run("bench", source, "--json")["milliseconds"]
    assert list(times) == ["bridge", "onnxruntime", "bridge.compile"]


def test_errors_are_short(source):
    assert "Traceback" not in run("inspect", "absent.onnx", code=3)
    assert "Traceback" in run("inspect", "absent.onnx", "--debug", code=3)
    assert "absent.onnx" in run("inspect", "absent.onnx", "--json", code=3)["error"]
    assert "--input and --output" in run("inspect", source, "--signature", "serve", code=3)
    assert "target is the source" in run("convert", source, source, code=3)
    for words in (["out.txt"], ["out.pt2", "--opset", 14], ["out.onnx", "--shape", "x=a"]):
        run("convert", source, *words, code=2)
