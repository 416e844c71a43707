"""`torch.compile(model, backend="bridge")`: recurrences move onto bridge's ops.

Inference on a CPU then becomes native code, and Inductor compiles any other graph. torch imports this,
through an entry point, only when the backend is chosen.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch._dynamo.config
import torch._inductor
from torch import fx

from bridge._compile.cells import fuse_cells
from bridge._compile.inference import natively, why_not_native
from bridge._compile.layers import keep_lengths_dynamic, replace_layers
from bridge._errors import BridgeError

torch._dynamo.config.allow_rnn = True
keep_lengths_dynamic()


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    reason = why_not_native(graph)
    fuse_cells(graph)
    replace_layers(graph)
    graph.recompile()
    if reason is None:
        try:
            return natively(graph, example_inputs)
        except BridgeError as error:
            reason = str(error)
    logging.getLogger("bridge").info("Inductor compiles a graph, because %s", reason)
    from torch._inductor.compile_fx import compile_fx

    patches = (torch._inductor.list_mode_options(mode) if mode else {}) | (options or {})
    return compile_fx(graph, example_inputs, config_patches=patches)  # type: ignore[return-value]
