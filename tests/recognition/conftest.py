import pytest

import bridge


@pytest.fixture(autouse=True)
def _reference_backend():
    """These tests make dozens of variants. The kernels have their own, and would compile for each."""
    with bridge.use_backend("reference"):
        yield
