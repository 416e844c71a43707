"""Runs each page's Python blocks in order, in a folder that holds the files they name."""

import re
from pathlib import Path

import onnx
import pytest
import torch

import bridge
from tests.onnx_models import normal, parse

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODEL = """g (float[batch, time, 4] x) => (y) {
    steps = Transpose<perm = [1, 0, 2]>(x) all, h = LSTM<hidden_size = 5>(steps, w, r)
    y = MatMul(h, head) }"""


def write_models(folder, code):
    model = parse(MODEL, w=normal(1, 20, 4), r=normal(1, 20, 5), head=normal(5, 2))
    onnx.save(model, folder / "model.onnx")
    if ".tflite" in code:
        bridge.to_tflite(bridge.to_torch(model), normal(1, 6, 4), folder / "model.tflite")
    if ".keras" in code:
        import keras

        for name, stateful in (("model", False), ("stateful", True)):
            x = keras.Input([None, 4], batch_size=1 if stateful else None, name="x")
            keras.Model(x, keras.layers.LSTM(5, stateful=stateful)(x)).save(folder / f"{name}.keras")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch, own_op_tables):
    code = "\n".join(BLOCK.findall(page.read_text("utf-8")))
    write_models(tmp_path, code)
    monkeypatch.chdir(tmp_path)
    x = torch.randn(1, 6, 4)
    exec(compile(code, page.name, "exec"), {"bridge": bridge, "x": x, "frames": x.split(1, 1)})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
