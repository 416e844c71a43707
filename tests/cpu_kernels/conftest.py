import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine the reference's small ops wait on OpenMP, which also does not survive a fork."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
