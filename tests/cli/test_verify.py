"""`bridge.verify` passes what is right and fails what is wrong."""

import math

import numpy as np
import onnx
import pytest
import torch

import bridge
from tests.cli.models import running_sum, tagger
from tests.onnx_models import normal, parse


def altered(source, change):
    module = bridge.to_torch(source)
    module.register_forward_hook(lambda _, inputs, y: change(y))
    return module


def test_a_module_and_its_export_agree_at_several_sizes_of_each_dynamic_axis():
    module, seen = bridge.to_torch(tagger()), []
    exported = bridge.to_onnx(module)
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape))
    for converted in (module, exported):
        report = bridge.verify(tagger(), converted)
        assert report and report.ok and report.first_mismatch is None and report.errors["y"] < 1e-5
    assert all(1 in sizes and len(set(sizes)) > 2 for sizes in list(zip(*seen, strict=True))[:2])


def test_a_swapped_gate_is_traced_to_its_tensor():
    for converted in (bridge.to_torch(tagger(swapped=True)), tagger(swapped=True)):
        report = bridge.verify(tagger(), converted)
        assert not report and report.first_mismatch == "states" and report.errors["y"] > 1e-2


def test_a_changed_weight_is_traced_to_its_tensor():
    module = bridge.to_torch(tagger())
    module.head.data *= 1.01
    assert bridge.verify(tagger(), module).first_mismatch == "scores"
    assert bridge.verify(tagger(), module, atol=0.05).ok


def test_leaked_state():
    stateless = parse("g (float[2, 3] x) => (y) { s = Add(total, x) y = Tanh(s) }", total=normal(2, 3))
    report = bridge.verify(stateless, bridge.to_torch(running_sum()))
    assert not report.ok and "In call 2" in str(report) and "check the state" in str(report)


def test_a_fault_that_only_a_later_input_shows_is_not_blamed_on_state():
    text = "g (float[2] x, bool on) => (y) { y = Where(on, x, other) }"
    report = bridge.verify(parse(text, other=np.float32(1)), parse(text, other=np.float32(2)))
    assert not report.ok and "In call 2" in str(report) and "state" not in str(report)


@pytest.mark.parametrize("state", ["keep", "explicit", "reset"])
def test_state_must_be_carried(state):
    assert bridge.verify(running_sum(), bridge.to_torch(running_sum(), state=state)).ok == (state != "reset")


def test_a_compiled_module_is_judged_by_its_machine_code():
    source = running_sum()
    for state in ("keep", "explicit"):
        assert bridge.verify(source, bridge.compile(bridge.to_torch(source, state=state))).ok
    wrong = bridge.compile(bridge.to_torch(parse("g (float[2, 3] x) => (y) { y = Neg(x) }")))
    wrong(torch.ones(2, 3))
    vars(wrong)["model"] = bridge.to_torch(source)  # now only the machine code is wrong
    assert not bridge.verify(source, wrong).ok


def test_the_module_is_left_as_it_was():
    module, twin, x = bridge.to_torch(running_sum()).train(), bridge.to_torch(running_sum()), normal(2, 3)
    module(x), twin(x)
    assert bridge.verify(running_sum(), module).ok
    assert module.training and torch.equal(module(x), twin(x))


@pytest.mark.parametrize("batch", [1, 2, 3, 7, 12])
def test_a_frozen_batch_size(batch):
    frozen = bridge.to_torch(tagger(), shapes={"x": (None, batch, 3)})
    for converted in (frozen, bridge.to_onnx(frozen)):
        assert bridge.verify(tagger(), converted).errors == {"y": math.inf}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda y: y.flatten().index_fill(0, torch.tensor(5), math.nan).view_as(y), "NaN"),
        (lambda y: y.double(), "is float64"),
        (lambda y: y[None], "has shape"),
        (lambda y: (y, y), "2 outputs"),
    ],
)
def test_a_wrong_result(change, cause):
    report = bridge.verify(tagger(), altered(tagger(), change), atol=10)
    assert not report.ok and cause in str(report)


def test_neither_tiny_outputs_nor_mask_values_hide_an_error():
    text = "g (float[n, 2] x) => (y) { a = Mul(x, scale) y = Add(a, mask) }"
    for scale, mask in ((1e-8, 0), (1, -1e9)):
        source = parse(text, scale=np.float32(scale), mask=np.float32([0, mask]))
        assert bridge.verify(source, bridge.to_torch(source)).ok
        assert not bridge.verify(source, altered(source, lambda y: y * torch.tensor([1.01, 1]))).ok


def test_large_integers_must_be_equal():
    source = parse("g (int64[2] x) => (y) { y = Add(x, big) }", big=np.int64(1 << 60))
    assert bridge.verify(source, altered(source, lambda y: y + 1)).errors == {"y": 1}


def test_generated_ids_cover_the_table_and_lengths_fit():
    text = """g (int64[t, n] ids, int32[n] lengths) => (y) {
        x = Gather(table, ids) y = LSTM<hidden_size = 4>(x, w, r, , lengths) }"""
    source = parse(text, table=normal(9, 3), w=normal(1, 16, 3), r=normal(1, 16, 4))
    module, seen = bridge.to_torch(source), []
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    assert bridge.verify(source, module).ok
    assert {i for ids, _ in seen for i in ids.flatten().tolist()} == set(range(9))
    assert all(n.min() >= 1 and n.max() <= len(ids) for ids, n in seen)
    assert any(len(n.unique()) > 1 for _, n in seen)


def test_generated_inputs_avoid_nan_and_grow_until_they_fit():
    source = parse("g (float[n, 1, t] x) => (y) { a = Log(x) y = Conv(a, k) }", k=normal(2, 1, 100))
    report = bridge.verify(source, bridge.to_torch(source))
    assert report.ok and "[2, 1, 128]" in report.notes[0] and "NaN" not in str(report)


def test_generated_inputs_grow_until_the_results_are_not_empty():
    text = "g (float[n, t] x) => (y) { y = Slice(x, start, end, axis) }"
    source = parse(text, start=np.int64([100]), end=np.int64([1 << 30]), axis=np.int64([1]))
    assert not bridge.verify(source, altered(source, lambda y: y + 1)).ok


def test_given_inputs():
    module, x = bridge.to_torch(tagger()), normal(5, 1, 3)
    for inputs in (x, [torch.tensor(x)], {"x": x.astype(np.float64)}):
        assert "[5, 1, 3]" in bridge.verify(tagger(), module, inputs).notes[0]
    for inputs in (x[0], [x, x], {"z": x}):
        with pytest.raises(bridge.BridgeError, match="'x'"):
            bridge.verify(tagger(), module, inputs)
    with pytest.raises(bridge.BridgeError, match="all NaN"):
        bridge.verify(tagger(), module, x * np.nan)


def test_a_model_with_other_inputs():
    other = parse("g (float[2] a, float[2] b) => (c) { c = Add(a, b) }")
    assert "takes the inputs ['a', 'b'], and is given 1" in str(bridge.verify(tagger(), other))


def test_part_of_a_source():
    report = bridge.verify(tagger(), bridge.to_torch(tagger(), inputs=["soft"], outputs=["scores"]))
    assert report.ok and list(report.errors) == ["scores"] and "Only the source's part" in str(report)


def test_external_data_through_a_download_cache_of_links(tmp_path):
    (blobs := tmp_path / "blobs").mkdir(), (snapshot := tmp_path / "snapshot").mkdir()
    onnx.save(tagger(), blobs / "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    for i, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(i)))
    assert bridge.verify(snapshot / "m.onnx", bridge.to_torch(tagger())).ok


def test_int8_weights_are_a_difference_until_atol_allows_them():
    small = bridge.quantize(bridge.to_torch(tagger()))
    assert not bridge.verify(tagger(), small).ok and bridge.verify(tagger(), small, atol=0.05).ok
