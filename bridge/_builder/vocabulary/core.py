"""The calls that a back end must know. `lowering.lowered` takes the others apart into these."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bridge._builder.graph import sizes
from bridge._builder.vocabulary.groups import BITWISE, CONVS, FACTORIES, RANDOM
from bridge._runtime.control_flow import If, Scan, While

# A comment names the one form of a call that lowering leaves.
CORE: frozenset[Any] = frozenset(
    {
        *(torch.exp, torch.log, torch.sqrt, torch.sin, torch.cos, torch.tanh, torch.erf, torch.atan2),
        *(torch.floor, torch.round),  # of floats
        *(torch.abs, torch.neg, torch.add, torch.sub, torch.mul, torch.fmod, torch.pow),
        torch.div,  # exact for floats, and truncated for integers
        *(torch.maximum, torch.minimum, *BITWISE, torch.eq, torch.lt, torch.le, torch.where),
        *(Tensor.to, Tensor.view),
        *(torch.sum, torch.prod, torch.amax, torch.amin, torch.argmax, torch.cumsum, torch.sort),
        *(torch.reshape, torch.permute, torch.broadcast_to, torch.select, torch.flip, torch.cat),
        operator.getitem,  # slices, or one index tensor, or one of a call's several results
        F.pad,  # with a constant, by amounts that are not negative
        torch.index_put,  # of whole rows, by one vector of indices
        torch.scatter_reduce,  # of vectors
        torch.matmul,  # of matrices, or batches of them
        *(F.linear, *CONVS, torch.nonzero, *FACTORIES, *RANDOM, torch._assert_async),
        *(Tensor.size, Tensor.item, *sizes.OPS, If, Scan, While),
    }
)
