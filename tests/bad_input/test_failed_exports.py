"""A failed or interrupted export leaves the old file whole, and nothing beside it."""

import errno
from pathlib import Path
from unittest.mock import Mock

import pytest

import bridge
from tests.bad_input.models import write_onnx


@pytest.mark.parametrize("exporter", ["to_onnx", "to_tflite"])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), bridge.BridgeError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_write_that_stops_half_way(exporter, failure, raised, tmp_path, monkeypatch):
    if exporter == "to_tflite":
        pytest.importorskip("ai_edge_litert")
    write_onnx(path := tmp_path / "model")
    module, old, write_bytes = bridge.to_torch(path), path.read_bytes(), Path.write_bytes

    def write_half(self, data):
        write_bytes(self, data[: len(data) // 2])
        raise failure

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(raised):
        getattr(bridge, exporter)(module, path=path)
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


def test_source_that_stops_half_way(tmp_path, monkeypatch):
    write_onnx(path := tmp_path / "model")
    (module := bridge.to_torch(path)).to_folder(folder := tmp_path / "source")
    old = {file: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setattr(Path, "write_text", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(bridge.BridgeError, match="No space left"):
        module.double().to_folder(folder)
    assert {file: file.read_bytes() for file in folder.iterdir()} == old


def test_a_folder_that_does_not_exist(tmp_path):
    write_onnx(path := tmp_path / "model")
    with pytest.raises(bridge.BridgeError, match=r"cannot write .*absent.*No such file"):
        bridge.to_onnx(bridge.to_torch(path), path=tmp_path / "absent" / "out.onnx")
