"""Makes the interpreter refuse any access outside a launch's tensors, and fresh memory hold NaN."""

import numpy as np
import torch
from torch.utils import _pytree as pytree
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

_tensors = []  # (argument name, first address, end address) for the running launch
listeners = []  # each is called with ("load", "store" or "atomic", argument name) before an access


def install():
    torch.use_deterministic_algorithms(True)  # `torch.empty` now fills with NaN
    np.seterr(over="ignore", invalid="ignore")  # a GPU raises no floating-point warnings
    launch = InterpretedFunction.run

    def run(self, **arguments):
        _tensors[:] = [
            (name, tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            for name, value in arguments.items()
            for tensor in pytree.tree_leaves(value)
            if isinstance(tensor, torch.Tensor)
        ]
        return launch(self, **arguments)

    InterpretedFunction.run = run
    _watch("create_masked_load", "load", pointers=0, mask=1)
    _watch("create_masked_store", "store", pointers=0, mask=2)
    _watch("create_atomic_rmw", "atomic", pointers=1, mask=3)


def _watch(method, kind, pointers, mask):
    access = getattr(interpreter_builder, method)

    def checked(*arguments):
        addresses = arguments[pointers].data[arguments[mask].data.astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            names = [name for name, first, end in _tensors if first <= low and high < end]
            assert names, f"a {kind} is out of bounds"
            for listener in listeners:
                listener(kind, names[0])
        return access(*arguments)

    setattr(interpreter_builder, method, checked)
