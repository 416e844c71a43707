"""`torch.compile(model, backend="bridge")`: recurrences move onto bridge's ops, and Inductor does the rest.

torch imports this, through an entry point, only when the backend is chosen.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch._dynamo.config
import torch._inductor
from torch import fx

from bridge._compile.cells import fuse_cells
from bridge._compile.layers import replace_layers

torch._dynamo.config.allow_rnn = True


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    fuse_cells(graph)
    replace_layers(graph)
    graph.recompile()
    patches = (torch._inductor.list_mode_options(mode) if mode else {}) | (options or {})
    return compile_fx(graph, example_inputs, config_patches=patches)  # type: ignore[return-value]
