import gc
import importlib
import os
import sys
import zlib

# The workers share few cores, and a thread that spins while it waits takes one from the others.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

gc.set_threshold(100_000)  # each full collection walks all of torch and TensorFlow

try:
    from hypothesis import HealthCheck, Phase, settings
except ImportError:  # the GPU suite runs without it
    pass
else:
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in () if os.environ.get("BRIDGE_ALL_CASES") else items:
        if item.get_closest_marker("sampled") and zlib.crc32(item.name.encode()) % 2:
            item.add_marker(pytest.mark.skip(reason="set BRIDGE_ALL_CASES=1"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    """Dynamo counts the compiles of a class against one limit, whichever test made them."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    if frames and frames.input_codes.seen:
        torch.compiler.reset()


@pytest.fixture
def own_op_tables(monkeypatch):
    """Ops that the test registers are gone after it."""
    from bridge._register import FORMATS

    for name in FORMATS:
        table = importlib.import_module(f"bridge.frontends.{name}.ops").op
        monkeypatch.setattr(table, "_ops", dict(table._ops))


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Verdicts and machine code go to a folder of the run's own. Downloads keep the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
