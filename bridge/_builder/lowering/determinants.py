"""Determinants, by elimination with partial pivoting."""

import torch

from bridge._builder.graph.nodes import Value
from bridge._builder.lowering.table import decomposes
from bridge._builder.operations.matrices import eliminate
from bridge._builder.recorder.record import T


@decomposes(torch.det)
def _det(x: Value) -> Value:
    return T.prod(eliminate(x, x[..., :0])[1], -1)
