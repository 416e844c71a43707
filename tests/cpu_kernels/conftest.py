import pytest

from bridge._cpu_kernels import launch, reverse_launch
from bridge._runtime import backends
from tests.cpu_kernels.cases import threads


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine the reference's small ops wait on OpenMP, which also does not survive a fork."""
    with threads(1):
        yield


@pytest.fixture
def share_between(monkeypatch):
    """From then on, the kernels share even a short call. torch's own ops stay on one thread."""

    def share(count):
        monkeypatch.setattr(backends, "_launches", {})
        for module in (launch, reverse_launch):
            monkeypatch.setattr(module, "useful_threads", lambda plan: count)
            monkeypatch.setattr(module, "execute", threads(count)(module.execute))

    return share
