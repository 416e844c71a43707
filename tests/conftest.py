import importlib

import pytest
import torch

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


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def own_op_tables(monkeypatch):
    """Ops that the test registers are gone after it."""
    from bridge._register import FORMATS

    for name in FORMATS:
        table = importlib.import_module(f"bridge.frontends.{name}.ops").op
        monkeypatch.setattr(table, "_ops", dict(table._ops))
