"""Each stored format's quantised models, loops and FFTs: as modules, as weights and as source."""

import importlib
import pickle

import pytest
import torch

import bridge
from bridge._runtime import quantization
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of
from tests.saving import kinds
from tests.saving.test_saving import FORMATS
from tests.saving.test_stored_names import unstable_names
from tests.tflite.models import LiteRT, assert_within_steps, op_counts, unpacked

every_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
every_kind = pytest.mark.parametrize("kind", kinds.KINDS, ids=lambda kind: kind.__name__)
# The first release stored other keys for these.
RESPELLED = (
    kinds.trained_with_pairs,
    kinds.fake_quant,
    kinds.fake_quant_cell,
    kinds.fake_quant_with_learned_ranges,
    kinds.quantized_transform,
    kinds.quantized_transform_layers,
)


def load(folder, kind):
    return torch.load(folder / "kinds" / f"{kind.__name__}.pt", weights_only=False)


@every_format
@every_kind
def test_a_stored_module_gives_its_numbers_and_is_stored_again_under_public_names(folder, kind):
    stored = load(folder, kind)
    again = pickle.dumps(stored["module"])
    assert b"torch._C" not in again
    for module in (stored["module"], pickle.loads(again)):
        torch.testing.assert_close(module(stored["x"]), stored["y"])
        assert list(module.state_dict()) == list(stored["weights"])


@every_format
@every_kind
def test_stored_weights_fit_a_new_conversion(folder, kind):
    stored, (module, _) = load(folder, kind), kind()
    assert not unstable_names(module)
    assert kind in RESPELLED or set(module.state_dict()) == set(stored["weights"])
    for key, tensor in module.state_dict().items():
        if key.removesuffix("_int8") in stored["weights"] or key in stored["weights"]:
            tensor.zero_()
    module.load_state_dict(dict(stored["weights"]))
    expected = stored["y"]
    if kind is kinds.integer_lstm:  # the stored module is a step from LiteRT, and a new conversion is not
        expected = torch.from_numpy(LiteRT(kinds.integer_lstm_file(), reference=True)(stored["x"])[0])
    torch.testing.assert_close(module(stored["x"]), expected)


@every_format
@pytest.mark.parametrize("kind", [kinds.full_integer, kinds.fft], ids=lambda kind: kind.__name__)
def test_a_source_folder_runs(folder, kind):
    module = importlib.import_module(f"tests.saving.{folder.name}.kinds.{kind.__name__}").Model()
    stored = load(folder, kind)
    torch.testing.assert_close(module(stored["x"]), stored["y"])


def test_a_new_source_folder_names_only_public_torch(tmp_path):
    kinds.fft()[0].to_folder(tmp_path)
    assert "torch.fft.rfft(" in (text := (tmp_path / "module.py").read_text()) and "torch._C" not in text


@every_format
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "kind",
    [kinds.full_integer, kinds.integer_lstm, kinds.calibrated, kinds.integer_operators],
    ids=lambda kind: kind.__name__,
)
def test_a_stored_integer_module_exports_as_integer_ops(folder, kind):
    stored = load(folder, kind)
    x, y, content = stored["x"].numpy(), stored["y"].numpy(), bridge.to_tflite(stored["module"], stored["x"])
    graph = unpacked(content).subgraphs[0]
    assert not any(tensor.type == 0 and tensor.buffer and len(tensor.shape) for tensor in graph.tensors)
    if kind is kinds.full_integer:
        assert op_counts(content) == {"CONV_2D": 1, "RESHAPE": 1, "FULLY_CONNECTED": 1}
        assert_within_steps(LiteRT(content)(x), [y], 1)
    else:
        assert_same(LiteRT(content)(x), [y], atol=0.051)  # one step
    assert "DequantizeLinear" in {node.op_type for node in exported_onnx(stored["module"]).graph.node}


@pytest.mark.parametrize(
    ("kind", "op", "count"),
    [
        (kinds.calibrated, quantization.fake_quantize, 3),
        (kinds.fake_quant, quantization.fake_quantize_range, 2),
    ],
)
def test_format_1_roundings_now_pass_gradients(kind, op, count):
    stored = load(FORMATS[0], kind)
    module, x = stored["module"], stored["x"].requires_grad_()
    assert count_calls(module, op) == count and not count_calls(module, torch.round) + count_calls(
        module, torch.floor
    )
    assert torch.autograd.grad(module(x).sum(), x)[0].any()
    assert_same(outputs_of(module, x), [stored["y"]])


def test_format_2_holds_metadata_and_the_sources_gradients():
    exported = exported_onnx(load(FORMATS[1], kinds.fft)["module"])
    assert [(entry.key, entry.value) for entry in exported.metadata_props] == [("sample_rate", "16000")]
    (fresh, x), stored = kinds.own_gradients(), load(FORMATS[1], kinds.own_gradients)["module"]
    torch.testing.assert_close(*(torch.autograd.grad(m(x).sum(), m.gain) for m in (stored, fresh)))
