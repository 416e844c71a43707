import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.export import Dim

import bridge
from bridge._builder import Block, Constant, Kind
from bridge._builder.graph import scope
from bridge._builder.operations import recurrent
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, placeholder
from bridge._runtime.signature import Port, Signature
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import normal, parse

NAMED = 'g (float[batch, time, 3] "in:0") => (float[batch, time, 2] "out/y") { "out/y" = MatMul("in:0", w) }'


class Tagger(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, batch_first=True, **options)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return y, h, c


def op_types(model):
    return [node.op_type for node in model.graph.node]


def dims_of(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def test_names_and_dynamic_sizes_are_the_sources():
    module = bridge.to_torch(parse(NAMED, w=normal(3, 2)))
    for example in (None, normal(1, 4, 3)):
        graph = exported_onnx(module, example).graph
        ports = [(info.name, dims_of(info)) for info in (*graph.input, *graph.output)]
        assert ports == [("in:0", ["batch", "time", 3]), ("out/y", ["batch", "time", 2])]
    graph = exported_onnx(module, normal(1, 4, 3), dynamic_shapes=[{1: Dim("steps")}]).graph
    assert dims_of(graph.output[0]) == [1, "steps", 2]
    with pytest.raises(bridge.BridgeError, match="axis 2 of input 'in:0' is fixed"):
        bridge.to_onnx(module, normal(1, 4, 3), dynamic_shapes=[{2: Dim("features")}])


def test_trained_weights_are_the_ones_written():
    module = bridge.to_torch(parse(NAMED, w=normal(3, 2)))
    module.w.data.mul_(3)
    assert_same(run_onnx(exported_onnx(module), normal(2, 4, 3)), [normal(2, 4, 3) @ normal(3, 2) * 3])


@pytest.mark.parametrize("opset", [13, 17, 22])
def test_older_and_newer_opsets(opset):
    text = "g (float[n, 4] x) => (y) { a = LayerNormalization(x, w) b = Gelu(a) y = ReduceMean(b, one) }"
    model = parse(text, opset=20, w=normal(4), one=[1])
    exported = exported_onnx(bridge.to_torch(model), opset=opset)
    assert exported.opset_import[0].version == opset
    assert_same(run_onnx(exported, normal(3, 4)), run_onnx(model, normal(3, 4)))


def test_what_an_opset_lacks_is_refused_by_name():
    module = bridge.to_torch(parse("g (int32[2] x) => (y) { [flip] y = BitwiseNot(x) }"))
    with pytest.raises(bridge.BridgeError, match="at 'flip' as ONNX: BitwiseNot is not in opset 13"):
        bridge.to_onnx(module, opset=13)


def test_a_users_lstm_exports_time_after_time_with_dynamic_batch_and_time():
    shapes = {"x": {0: Dim("batch"), 1: Dim("time")}}
    for options, accelerated in (
        ({"num_layers": 2, "bidirectional": True}, False),
        ({}, True),
        ({"proj_size": 3}, False),
    ):
        model, x = Tagger(**options), torch.randn(5, 9, 4)
        expected = outputs_of(model, x)
        exported = exported_onnx(
            bridge.accelerate(model) if accelerated else model, torch.randn(2, 3, 4), dynamic_shapes=shapes
        )
        assert op_types(exported).count("Scan" if "proj_size" in options else "LSTM") == options.get(
            "num_layers", 1
        )
        assert dims_of(exported.graph.input[0]) == ["batch", "time", 4]
        assert_same(run_onnx(exported, x), expected)
        assert model.training and isinstance(model.lstm, nn.LSTM) != accelerated


def test_an_imported_module_inside_a_users_module_or_with_an_edited_graph():
    module, x = bridge.to_torch(parse(NAMED, w=normal(3, 2))), normal(2, 4, 3)
    assert_same(run_onnx(exported_onnx(nn.Sequential(module, nn.Tanh()), x), x), [np.tanh(x @ normal(3, 2))])
    output = module.graph.output_node()
    with module.graph.inserting_before(output):
        output.args = (module.graph.call_function(torch.exp2, output.args),)
    module.recompile()
    assert_same(run_onnx(exported_onnx(module), x), [np.exp2(x @ normal(3, 2))])


def layer_module(op, tensors, fed, options):
    """A converted module that is one recurrent op. `fed` names the tensors that are inputs."""
    ports = tuple(Port(name, tensors[name].dtype, (None,) * tensors[name].ndim) for name in fed)
    with scope.program_scope():
        inputs = {port.name: placeholder(port) for port in ports}
        stored = {
            name: [Constant(x, name, Kind.STORED) for x in xs]
            for name, xs in tensors.items()
            if name not in fed
        }
        results = getattr(recurrent, op)(**inputs, **stored, **options)
        return to_module(
            Program(Signature(ports, ("y", "h", "c")[: len(results)]), Block(list(inputs.values()), results))
        )


@settings(max_examples=80)
@given(data=st.data(), op=st.sampled_from(["lstm", "lstm", "gru"]), directions=st.integers(1, 2))
def test_every_variant_is_one_node_or_a_correct_scan(data, op, directions):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def weights(*shape):
        return [torch.randn(shape) * 0.4 for _ in range(directions)]

    def sometimes():
        return pick(False, False, False, True)

    torch.manual_seed(0)
    options = {
        "reverse": directions == 1 and pick(False, True),
        "gate_clip": pick(0.0, 0.8),
        "repeat_output": sometimes(),
    }
    gate = pick("sigmoid", "sigmoid", "hard_sigmoid(0.2,0.5)", "hard_sigmoid(0.2,0.3)", "clip(0.0,1.0)")
    if op == "lstm":
        options |= {
            "gates": pick("ifgo", "igo", "fgo"),
            "activations": f"{gate} tanh tanh",
            "cell_clip": 0.5 * sometimes(),
        }
        rows, out = 5 * len(options["gates"]), 3 if sometimes() else 5
        tensors = {"bias": weights(rows), "peephole": weights(rows - 5), "c0": torch.randn(directions, 3, 5)}
    else:
        options |= {"reset_after": pick(False, True), "activations": f"{gate} tanh"}
        rows, out = 15, 5
        tensors = {"bias_ih": weights(rows), "bias_hh": weights(rows)}
    tensors |= {"h0": torch.randn(directions, 3, out), "lengths": torch.tensor([9, 0, 2])}
    tensors = {name: x for name, x in tensors.items() if pick(False, True)}
    tensors |= {"x": torch.randn(6, 3, 4), "w_ih": weights(rows, 4), "w_hh": weights(rows, out)}
    if sometimes():
        tensors["mask"] = torch.rand(6, 3) > 0.3
    if op == "lstm" and sometimes():
        tensors["norm_gain"] = weights(rows)
    if out == 3:
        tensors |= {"w_proj": weights(3, 5), "proj_bias": weights(3)}
        options["proj_clip"] = 0.4
    if sometimes():
        for name in ("w_ih", "w_hh"):
            count = pick(1, rows)
            tensors[name] = [(x * 100).clamp(-128, 127).to(torch.int8) for x in tensors[name]]
            tensors[f"{name}_scale"] = [x.abs() / 50 for x in weights(count)]
            if op == "lstm":
                tensors[f"{name}_zero"] = [(x * 20).to(torch.int8) for x in weights(count)]

    fed = [name for name, x in tensors.items() if isinstance(x, torch.Tensor)]
    exported = exported_onnx(layer_module(op, tensors, fed, options))
    assert (op_types(exported).count(op.upper()), op_types(exported).count("Scan")) in (
        (1, 0),
        (0, directions),
    )
    wide = torch.utils._pytree.tree_map(lambda x: x.double() if x.is_floating_point() else x, tensors)
    with bridge.use_backend("reference"):
        expected = [x.float() for x in getattr(torch.ops.bridge, op)(**wide, **options)]
    inputs = [tensors[name] for name in fed]
    assert_same(run_onnx(exported, *inputs), expected, atol=1e-4)
    assert_same(outputs_of(bridge.to_torch(exported), *inputs), expected, atol=1e-4)


def test_a_model_past_protobufs_limit_uses_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr("bridge._exporters.onnx._MOST_BYTES", 1000)
    module = bridge.to_torch(parse(NAMED, w=normal(3, 400)))
    bridge.to_onnx(module, path=(path := tmp_path / "big model.onnx"))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["big model.onnx", "big model.onnx.data"]
    assert path.stat().st_size < 1000
    x = normal(1, 2, 3)
    assert_same([*run_onnx(path, x), *outputs_of(bridge.to_torch(path), x)], [x @ normal(3, 400)] * 2)


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fill_the_disk(path, data):
        with path.open("wb") as file:
            file.write(data[:10])
        raise OSError(28, "No space left on device")

    module = bridge.to_torch(parse(NAMED, w=normal(3, 2)))
    model = bridge.to_onnx(module, path=(path := tmp_path / "m.onnx"))
    monkeypatch.setattr(type(path), "write_bytes", fill_the_disk)
    with pytest.raises(bridge.BridgeError, match=r"cannot write .*m\.onnx': No space"):
        bridge.to_onnx(module, path=path)
    assert onnx.load(path) == model and list(tmp_path.iterdir()) == [path]


def test_a_layer_that_is_called_twice_is_stored_once():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 32)

        def forward(self, x):
            return self.lstm(x, self.lstm(x.flip(0))[1])[0]

    module, x = Twice(), torch.from_numpy(normal(3, 2, 4))
    model = exported_onnx(module, (x,))
    assert_same(run_onnx(model, x), outputs_of(module, x))
    assert sum(list(t.dims) == [1, 128, 32] for t in model.graph.initializer) == 1


def test_an_lstm_under_a_branch_inside_a_users_module():
    text = """g (float[t, n, 4] x, bool go) => (float[t, n, 4] y) {
        y = If(go) <
            then_branch = a () => (u) { all = LSTM<hidden_size = 4>(x, w, r) u = Squeeze(all, one) },
            else_branch = b () => (v) { v = Neg(x) }> }"""
    source = parse(text, w=normal(1, 16, 4), r=normal(1, 16, 4, seed=1), one=[1])

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = bridge.to_torch(source)

        def forward(self, x, go):
            return self.inner(x, go)

    example = torch.zeros(3, 2, 4), torch.tensor(True)
    model = exported_onnx(Wrapper(), example, dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, None))
    for go in (True, False):
        assert_same(run_onnx(model, normal(5, 1, 4), go), run_onnx(source, normal(5, 1, 4), go))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("size", ["70", "n"])
def test_an_arg_extreme_keeps_its_rule_for_nan(op, size):
    source = parse(f"g (float[3, {size}] x) => (int64[3, 1] y) {{ y = {op}<axis = 1>(x) }}")
    x = normal(3, 70)
    x[0, :3], x[1, 5] = (np.nan, np.inf, -np.inf), np.nan
    exported = exported_onnx(module := bridge.to_torch(source))
    assert_same(outputs_of(module, x) + run_onnx(exported, x), run_onnx(source, x) * 2)
    assert size == "n" or op_types(exported) == [op, "Identity"]
