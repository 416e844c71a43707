"""Has `auto` treat CPU tensors as a GPU's. torch's CPU layers then stand in for cuDNN."""

from contextlib import contextmanager
from unittest import mock

import torch

from bridge._runtime import recurrent_ops


@contextmanager
def as_cuda(capturing=False):
    with (
        mock.patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False),
        mock.patch.multiple(
            torch.cuda, device=mock.MagicMock(), is_current_stream_capturing=lambda: capturing
        ),
        mock.patch.object(recurrent_ops, "_PLAIN_CUDA", recurrent_ops._PLAIN_CPU),
    ):
        yield
