"""Files that look odd and convert like clean ones."""

import numpy as np
import pytest

import bridge
from tests.bad_input.models import EXPECTED, FILES, X, write_saved_model, write_tflite
from tests.helpers import assert_same, outputs_of


@pytest.mark.parametrize("format", FILES)
def test_the_name_of_a_file_does_not_matter(format, tmp_path):
    (folder := tmp_path / "mes modèles 模型").mkdir()
    FILES[format](path := folder / "model")
    for name in ("model", f"MODEL.{format.upper()}", "a b.onnx", "é.tflite", "x.pb", "x.h5", "x.meta"):
        path = path.rename(folder / name)
        assert_same(outputs_of(bridge.to_torch(str(path)), X), EXPECTED)


def test_a_saved_model_by_its_folder_or_its_file(tmp_path):
    write_saved_model(folder := tmp_path / "mon modèle.onnx")
    for path in (folder, folder / "saved_model.pb"):
        assert_same(outputs_of(bridge.to_torch(path), X), EXPECTED)


@pytest.mark.parametrize("name", ["self", "class", "training", 'it\'s "x"\nimport os'])
def test_a_tflite_tensor_may_have_any_name(name, tmp_path):
    write_tflite(path := tmp_path / "model", name)
    module = bridge.to_torch(path)
    assert_same([module(**{name: X}).detach()], EXPECTED)
    assert "import os" not in module.code


@pytest.mark.parametrize("format", ["onnx", "tflite", "graph_def", "keras"])
def test_a_wrong_input_is_named(format, tmp_path):
    FILES[format](path := tmp_path / "model")
    module = bridge.to_torch(path)
    for inputs in ([X[0]], [X.astype(np.int64)], [X[:, :2]], [], [X, X]):
        with pytest.raises(bridge.BridgeError, match="'x'"):
            module(*inputs)
