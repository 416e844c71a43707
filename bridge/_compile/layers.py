"""Replaces the calls that `nn.LSTM` and `nn.GRU` make."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import symbolic_convert

from bridge._runtime.layer_stacks import LAYERS, stack


def replace_layers(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        # The form for packed sequences has batch sizes second, and a flag where this one has a count.
        if node.target in LAYERS and not node.kwargs and isinstance(node.args[3], bool):
            node.target = _layers


def keep_lengths_dynamic() -> None:
    """Dynamo finds the sizes of a layer's results by unrolling it, which fixes its length."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        unrolled = op.py_kernels[key]
        kernel = partial(_as_the_backend_runs_it, unrolled)
        op.py_kernels.update({at: kernel for at, found in op.py_kernels.items() if found is unrolled})
        op._dispatch_cache.clear()


def _as_the_backend_runs_it(unrolled: Any, *args: Any) -> Any:
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    is_ours = tracer is not None and getattr(tracer.output.compiler_fn, "__name__", None) == "bridge"
    return _layers(*args) if is_ours else unrolled(*args)


def _layers(x: Tensor, state: Any, *rest: Any) -> tuple[Tensor, ...]:
    return stack(LAYERS[torch.gru if isinstance(state, Tensor) else torch.lstm], x, state, *rest)
