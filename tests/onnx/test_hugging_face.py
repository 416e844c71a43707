"""A published model, downloaded by name. Set BRIDGE_TEST_DOWNLOADS=1 to run this."""

import os
from pathlib import Path

import numpy as np
import pytest

import bridge
from bridge.frontends.onnx import op_counts
from tests.helpers import assert_same, exported_onnx, outputs_of, run_onnx

pytestmark = pytest.mark.skipif(not os.environ.get("BRIDGE_TEST_DOWNLOADS"), reason="needs the network")


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(1000, 20000, (batch, length))
    mask = np.arange(length) < np.linspace(length, length / 2, batch)[:, None]
    return ids, mask.astype(np.int64), np.zeros_like(ids)


def test_minilm_matches_onnxruntime_at_several_sizes():
    module = bridge.to_torch(path := download("model"))
    for inputs in (tokens(1, 1), tokens(1, 7), tokens(3, 40), tokens(2, 128)):
        assert_same(outputs_of(module, *inputs), wanted := run_onnx(path, *inputs), atol=1e-4, rtol=0)
    assert_same(run_onnx(exported_onnx(module), *inputs), wanted, atol=1e-4, rtol=0)


def test_quantised_minilm_is_nearer_to_onnxruntime_than_to_the_float_model():
    module, inputs = bridge.to_torch(path := download("model_quantized")), tokens(3, 40)
    assert sum(tensor.nbytes for tensor in module.state_dict().values()) < os.path.getsize(path)
    (wanted,), (unrounded,) = run_onnx(path, *inputs), run_onnx(download("model"), *inputs)
    # One activation that rounds the other way moves all that follow, so the two cannot agree closely.
    for (got,) in (outputs_of(module, *inputs), run_onnx(exported_onnx(module), *inputs)):
        assert np.abs(got - wanted).mean() < np.abs(unrounded - wanted).mean()


def test_minilm_after_onnxruntimes_transformer_optimiser(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(download("model"), "bert", 12, 384, opt_level=0).save_model_to_file(
        path := str(tmp_path / "m.onnx")
    )
    assert op_counts(Path(path))["com.microsoft.Attention"] == 6
    assert_same(
        outputs_of(bridge.to_torch(path), *tokens(3, 40)), run_onnx(path, *tokens(3, 40)), atol=1e-4, rtol=0
    )
