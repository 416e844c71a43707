"""`runtime="micro"`: what is written runs in TFLite Micro as in torch, and the rest is refused by name."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import bridge
from bridge._builder import F, T, call, vocabulary
from bridge._builder.graph.constants import literal
from bridge._builder.operations import control, indexing
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.lift import to_program
from bridge._cli.commands import app
from bridge._verify.adapters import Static
from tests.calls import CALLS, X, module_of, weight, windows_of
from tests.helpers import assert_same, outputs_of
from tests.tflite.lstms import INPUTS, Variant, sequence_lstm
from tests.tflite.models import LiteRT, normal, op_counts

Micro = pytest.importorskip("bridge._verify.micro_runner").Micro
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
REFUSED = {
    "slices": "empty tensor",
    "gather": "no WHERE",
    "sort": "no TOPK_V2",
    "cumulative": "no CUMSUM of torch.int32",
    "scatter_reduce": "no UNSORTED_SEGMENT_SUM",
    "scatter of vectors": "no UNSORTED_SEGMENT_SUM",
    "while with a stack": "size depends on values",
    "bare rounding to bytes": "CAST between",
}


def in_micro(module, example=None):
    return Static(Micro(bridge.to_tflite(module, example, runtime="micro")), to_program(module))


def check(function, *inputs, atol=1e-5):
    module = module_of(function, inputs)
    assert_same(in_micro(module)(inputs), outputs_of(module, *inputs), atol=atol)


@pytest.mark.parametrize("name", CALLS)
def test_call(name):
    if name in REFUSED:
        with pytest.raises(bridge.BridgeError, match=REFUSED[name]):
            check(CALLS[name], X)
    else:
        check(CALLS[name], X)


@pytest.mark.parametrize("name", windows_of(2))
def test_windows(name):
    check(windows_of(2)[name], normal(2, 4, 6, 5))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_keep_every_digit(dtype):
    def function(x, i):
        (total,) = control.scan(lambda total, row: [T.maximum(total, row)], [x[0]], [x])
        moved = T.permute(x, [2, 0, 1]), indexing.gather(x, 1, i), T.where(x > 0, x, -x), T.cat([x] * 23, 1)
        reduced = T.amax(x, [1, 2], False), T.amin(x, [0], True), T.sum(x // 64, [2], False)
        return (
            total,
            *moved,
            *reduced,
            x % 1000,
            T.fmod(x, -7),
            T.prod(x % 5, 1, False),
            T.argmax(cast(x > 0, x.dtype), 1, False),
        )

    x = np.random.default_rng(0).integers(-(2**30), 2**30, (2, 3, 5)).astype(dtype)
    check(function, x, np.array([2, -1, 0]), atol=0)


def test_an_int64_that_outgrows_int32_stops_the_run():
    run = in_micro(module_of(lambda x: x * 1000, [np.int64([1])]))
    assert run([np.int64([2_000_000])])[0] == 2_000_000_000
    with pytest.raises(RuntimeError):
        run([np.int64([3_000_000])])
    with pytest.raises(bridge.BridgeError, match="does not fit in int32"):
        in_micro(module_of(lambda x: T.maximum(x, 2**40), [np.int64([1])]))


def test_functions_that_micro_lacks():
    def function(x, pixels):
        powers = [T.pow(x, 3.0), T.pow(x, -2.0), T.pow(T.abs(x), 0.3), T.pow(literal(2.5), x)]
        rows = T.index_put(x, [literal([1, -1])], x[:2] * 2.0)
        return *powers, rows, T.prod(x, 1, False), T.clamp(x, -1.0, 1.0), cast(pixels, torch.float32)

    check(function, normal(3, 5) + np.float32(0.01), np.uint8([0, 127, 128, 255]))


def test_integers_are_sorted_and_rows_are_put_in_computed_places():
    def function(x, i):
        orders = (y for down in (False, True) for y in T.sort(i, dim=0, descending=down, stable=True))
        return *orders, T.index_put(x, [i], x[:5] * 2.0)

    check(function, normal(7, 2), np.int64([3, -1, 3, 0, 5]), atol=0)


def test_a_packed_sequence_becomes_lengths():
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(3, 2)

        def forward(self, x, lengths):
            return self.lstm(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]

    model, x = Classifier(), torch.from_numpy(normal(5, 4, 3))
    run = Micro(bridge.to_tflite(model, (x, torch.tensor([5, 4, 3, 1])), runtime="micro"))
    assert_same(run([x.numpy(), np.int32([2, 4, 2, 3])]), outputs_of(model, x, torch.tensor([2, 4, 2, 3])))


def test_atan2_in_every_octant():
    values = np.float32([0.0, -0.0, 1e-20, -1e-3, 0.41, -0.7, 1, -1, 3, -1e9])
    y, x = values[:, None], values
    (angles,) = in_micro(module_of(T.atan2, [y, x]))([y, x])
    np.testing.assert_allclose(angles, np.arctan2(np.float64(y), np.float64(x)), rtol=4e-7)


@pytest.mark.parametrize(
    "op", [op for op in vocabulary.FLOAT_UNARY if op is not torch.acosh], ids=lambda op: op.__name__
)
def test_unary(op):
    check(lambda x: call(op, x), np.float32([1e-3, 0.3, 0.5, 0.9]))


@pytest.mark.parametrize("extra", [None, "cifg", "peephole", "projection", "layer_norm"])
def test_an_lstm_is_fused_where_micro_can_and_keeps_its_state(extra):
    source, x = sequence_lstm(Variant(**({extra: True} if extra else {}))), normal(2, 3, INPUTS)
    content, reference = bridge.to_tflite(bridge.to_torch(source), [x], runtime="micro"), LiteRT(source)
    assert op_counts(content)[FUSED] == (extra is None)
    assert_same([y for (y,) in Micro(content).run([[x], [x]])], reference(x) + reference(x))


def test_a_hybrid_model_is_spelled_out():
    def layers(x):
        return F.linear(F.conv1d(x, weight(3, 3, 2), weight(3), [1], [0], [1], 1), weight(5, 3), None)

    lstm = bridge.to_torch(sequence_lstm(Variant()), state="reset")
    for plain, x in (module_of(layers, [X]), X), (lstm, normal(2, 3, INPUTS)):
        module = bridge.quantize(plain, compute="int8")
        assert_same(in_micro(module, [x])([x]), outputs_of(module, x))


def test_sizes_are_fixed():
    module = module_of(lambda x: x * 2.0, [X], dynamic=(0,))
    assert (in_micro(module).dims, in_micro(module, [X]).dims) == ([[1, 3, 4]], [[2, 3, 4]])
    with pytest.raises(bridge.BridgeError, match=r"input 'x0' is .*; give example_inputs or shapes="):
        in_micro(module_of(lambda x: x * 2.0, [X], dynamic=(1,)))
    with pytest.raises(bridge.BridgeError, match="no dynamic sizes"):
        bridge.to_tflite(module, [X], dynamic_shapes=[{0: "batch"}], runtime="micro")


def converted(tmp_path, target):
    source = tmp_path / "source.onnx"
    bridge.to_onnx(module_of(lambda x: T.argmax(T.tanh(x), 2, False), [X], dynamic=(0,)), path=source)
    result = CliRunner().invoke(
        app, ["convert", str(source), str(tmp_path / target), "--runtime", "micro", "--json"]
    )
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_convert_checks_in_micro_and_tells_the_arena(tmp_path):
    data = converted(tmp_path, "model.tflite")
    assert data["check"]["ok"] and data["micro"]["arena_bytes"] < 4096
    assert {"AddTanh", "AddArgMax"} <= set(data["micro"]["ops"])
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    runtime.Interpreter.from_file(str(tmp_path / "model.tflite"), arena_size=data["micro"]["arena_bytes"])


@pytest.mark.skipif(not shutil.which("g++"), reason="it needs a C++ compiler")
def test_the_source_holds_the_file_aligned_and_registers_its_ops(tmp_path):
    ops = converted(tmp_path, "1st model.cc")["micro"]["ops"]
    converted(tmp_path, "model.tflite")
    methods = "".join(f"int {op}() {{ return ++count, 0; }}" for op in ops)
    (tmp_path / "main.cc").write_text(
        f'#include <cstdio>\n#include "1st model.h"\nstruct R {{ unsigned count = 0; {methods} }} r;\n'
        "int main() { fwrite(NAME_data, 1, NAME_size, stdout);\n"
        "return !NAME_add_ops(r) || r.count != NAME_op_count || (size_t)NAME_data % 16; }".replace(
            "NAME", "model_1st_model"
        )
    )
    subprocess.run(
        ["g++", "-std=c++11", "-Wall", "-Werror", "main.cc", "1st model.cc"], cwd=tmp_path, check=True
    )
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout
    assert printed == (tmp_path / "model.tflite").read_bytes()
