"""Whole modules: their variables, their state, their SavedModels and the command line."""

import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import bridge
from bridge._builder import Constant, F, Kind, T
from bridge._exporters.tensorflow.ops import RULES
from tests.calls import X, module_of, weight
from tests.cli.models import running_sum, saved, tagger
from tests.cli.test_commands import run as command
from tests.helpers import assert_same, outputs_of
from tests.onnx_models import normal, parse
from tests.tf_writer.helpers import check_gradients, graph_of, run


def doubling():
    return module_of(lambda x: x * weight(4), [X], dynamic=(0,))


def test_convolutions_have_no_transposes_between_them():
    def function(x):
        for groups in (1, 4, 2):
            x = F.conv2d(x, weight(4, 4 // groups, 3, 3), weight(4), [1, 1], [1, 1], [1, 1], groups)
            mean, variance = (stored(number) for number in (0.1, 2.0))
            x = T.relu(F.batch_norm(x, mean, variance, weight(4), weight(4), eps=1e-3))
        x = F.conv2d(x, weight(3, 4, 1, 1), weight(3), [1, 1], [1, 0], [1, 1], 1)
        return F.max_pool2d(x, [2, 2], [2, 2], [0, 0], [1, 1])

    def stored(number):
        return Constant(torch.full([4], number), "statistic", Kind.STORED)

    model = bridge.to_tensorflow(module := module_of(function, [x := normal(2, 4, 6, 6)], dynamic=(0, 2)))
    moves = [op for op in graph_of(model).get_operations() if op.type == "Transpose"]
    assert sum(not op.outputs[0].shape.is_fully_defined() for op in moves) == 2  # the input and the output
    check_gradients(model, module, x, atol=1e-4)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.LSTM(4, 4, batch_first=True), nn.BatchNorm1d(3)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.table = nn.Embedding(2, 4, padding_idx=0)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad = False

    def forward(self, x):
        y = self.first(self.norm(self.rnn(x)[0])) + self.table((x[..., 0] > 0).long())
        return self.second(y) * y.detach() + self.first.weight.exp().sum()


def test_a_traced_module_keeps_its_parameters_apart():
    module = Tied().eval()
    model = bridge.to_tensorflow(module, torch.tensor(X), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert not model.weights["first.bias"].trainable
    check_gradients(model, module, normal(5, 3, 4))


def test_a_gradient_that_tracing_loses_is_refused():
    class Reversal(torch.autograd.Function):
        forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda _, gradient: -gradient)

    class Adversary(nn.Module):
        def forward(self, x):
            return Reversal.apply(x) * 2

    model = bridge.to_tensorflow(Adversary(), torch.tensor(X))
    assert_same(run(model, X), [X * 2])
    with pytest.raises(LookupError, match="autograd function"), tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        tape.gradient(model(x), x)


def test_a_saved_model_keeps_names_and_trains(tmp_path):
    source = parse("g (float[n, 4] a, int64[n] b) => (y, z) { y = MatMul(a, w) z = Neg(b) }", w=normal(4, 2))
    names = {"a": "in/x:0", "b": "In_x_0", "y": "out/y:0"}
    for info in (*source.graph.input, *source.graph.output):
        info.name = names.get(info.name, info.name)
    for node in source.graph.node:
        node.input[:], node.output[:] = (
            [names.get(x, x) for x in side] for side in (node.input, node.output)
        )
    module, inputs = bridge.to_torch(source), (normal(3, 4), np.arange(3))
    model = bridge.to_tensorflow(module, path=tmp_path / "saved")
    by_name = dict(zip(("in/x:0", "In_x_0"), inputs, strict=True))
    assert_same([y.numpy() for y in model(**by_name)], expected := outputs_of(module, *inputs))

    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    assert [x.name for x in loaded.trainable_variables] == ["w:0"]
    check_gradients(loaded, module, *inputs)
    back = bridge.to_torch(tmp_path / "saved")
    assert back.current_signature().outputs == ("out/y:0", "z")
    assert_same([y.detach().numpy() for y in back(**by_name)], expected)


def test_a_source_signature_keeps_its_key(tmp_path):
    source = tf.Module()
    source.f = tf.function(lambda x: {"twice": x * 2}, input_signature=[tf.TensorSpec([None], name="x")])
    tf.saved_model.save(source, str(tmp_path / "source"), {"classify": source.f})
    bridge.to_tensorflow(bridge.to_torch(tmp_path / "source"), path=tmp_path / "source")
    ((key, signature),) = tf.saved_model.load(str(tmp_path / "source")).signatures.items()
    assert (key, signature(x=tf.ones([3]))["twice"].numpy().tolist()) == ("classify", [2, 2, 2])


def test_kept_state_is_a_variable_that_resets(tmp_path):
    source = parse(
        """g (float[n, 2] x, float[n, 2] sum) => (y, sum_next) {
        shape = Shape(x) all = Expand(sum, shape) y = Add(x, all) sum_next = Identity(y) }""",
        sum=np.zeros([1, 2], np.float32),
    )
    bridge.to_tensorflow(bridge.to_torch(source), path=tmp_path / "saved")
    loaded, x = tf.saved_model.load(str(tmp_path / "saved")), normal(1, 2)
    assert_same([*run(loaded, x), *run(loaded, x)], [x, 2 * x])
    with pytest.raises(tf.errors.InvalidArgumentError, match="reset_state"):
        loaded(x := normal(3, 2))
    loaded.reset_state()
    assert_same(run(loaded, x), [x])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_a_saved_model_is_replaced(tmp_path, monkeypatch):
    (folder := tmp_path / "model").mkdir()
    (folder / "notes.txt").write_text("mine")
    for path in (folder, folder / "notes.txt"):
        with pytest.raises(bridge.BridgeError, match="not a SavedModel"):
            bridge.to_tensorflow(doubling(), path=path)
    assert contents(folder) == {"notes.txt": b"mine"}

    (folder / "variables").mkdir()
    (folder / "variables" / "old shard").touch()
    (folder / "saved_model.pbtxt").touch()
    bridge.to_tensorflow(doubling(), path=folder)
    written = contents(folder)
    assert {"notes.txt", "saved_model.pb"} <= written.keys()
    assert written.keys().isdisjoint({"saved_model.pbtxt", "variables/old shard"})

    def fill_the_disk(model, path, signatures):
        tf.io.write_file(f"{path}/saved_model.pb", "half")
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr(tf.saved_model, "save", fill_the_disk)
    with pytest.raises(bridge.BridgeError, match="No space left"):
        bridge.to_tensorflow(doubling(), path=folder)
    assert contents(folder) == written and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(("build", "flags"), [(tagger, ["--int8"]), (running_sum, ["--state", "explicit"])])
def test_the_command_writes_and_checks(build, flags, tmp_path):
    source = saved(build(), tmp_path / "model.onnx")
    result = command("convert", source, tmp_path / "out.v1", "--to", "savedmodel", "--json", *flags)
    assert result["check"]["ok"] and result["not_checked"] is None
    assert list(tf.saved_model.load(result["written"]).signatures) == ["serving_default"]


def test_the_command_writes_nothing_that_differs(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, torch.tanh, tf.sin)
    source = saved(parse("g (float[n, 2] x) => (y) { y = Tanh(x) }"), tmp_path / "model.onnx")
    command("convert", source, tmp_path / "out", "--to", "savedmodel", code=1)
    assert list(tmp_path.iterdir()) == [source]
