"""Leaves the layers that TFLite has kernels for: channels last, and mostly in two dimensions or fewer."""

from typing import Any

from bridge._builder import Node, Value
from bridge._builder.lowering import lowered
from bridge._builder.lowering.channels_last import LAYERS, REWRITES, is_plain, with_channels_last
from bridge._builder.lowering.integer_flow import with_integer_flow, with_last_steps
from bridge._builder.lowering.quantization import in_integer_steps
from bridge._builder.operations import windows
from bridge._builder.operations.fixed_point import grid_behind
from bridge._builder.programs.program import Program
from bridge._builder.vocabulary import AVERAGE_POOLS, CONVS
from bridge._exporters.tflite.recurrent import with_integer_lstms
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime import integer, small_inputs


def legalised(program: Program) -> Program:
    grids = list(map(grid_behind, program.outputs))
    program = in_integer_steps(with_integer_flow(with_integer_lstms(program)))
    return with_last_steps(with_channels_last(lowered(program, _has_kernel)), grids)


@writes(*LAYERS)
def _late_layer(w: Writer, *args: Any, **kwargs: Any) -> Value | None:
    """A decomposition may record a layer after the pass has run."""
    return REWRITES[w.node.op](w.node.op, *args, **kwargs) if _has_kernel(w.node) else None


def _has_kernel(node: Node) -> bool:
    """False for a layer that must be taken apart now, so that the transposes of its parts cancel too."""
    if node.op not in LAYERS or node.op in CONVS:
        return node.op not in (small_inputs.pool, integer.integer_conv)
    x, *args = node.args
    if x.ndim < 5 and node.op in AVERAGE_POOLS and not node.kwargs["count_include_pad"] and any(args[2]):
        kernel, stride, padding = args
        return windows.same_pads(x.shape[2:], kernel, stride, [1] * len(kernel)) == [(p, p) for p in padding]
    return x.ndim < 5 and is_plain(node)
