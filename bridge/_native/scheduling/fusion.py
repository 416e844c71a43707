"""Finds the values that several kernels read. They are written to memory, and every other is fused."""

from collections import defaultdict
from collections.abc import Container, Hashable

from bridge._builder import vocabulary
from bridge._builder.graph.nodes import Block, Node, Value
from bridge._builder.operations.fixed_point import high_half
from bridge._runtime.quantization import dequantize

_FUSING = frozenset((*vocabulary.ELEMENTWISE, dequantize, high_half))


def shared_values(block: Block, in_torch: Container[Node]) -> set[Node]:
    """From the results back, each value joins the kernel of its readers if they have only one."""
    kernels: dict[Node, set[Hashable]] = defaultdict(set)
    for result in block.results:  # those of one shape are written together
        kernels[result].add(result.dims)
    shared = set()
    for node in reversed(block.nodes):
        readers = kernels[node]
        if len(readers) > 1:
            shared.add(node)
        kernel = next(iter(readers)) if len(readers) == 1 else node
        for position, operand in enumerate(node.inputs):
            if node.op not in _FUSING or node in in_torch:
                kernels[operand].add((node, position))
            elif isinstance(operand, Value) and isinstance(node, Value) and operand.dims == node.dims:
                kernels[operand].add(kernel)
            else:  # a broadcast reads each element many times
                kernels[operand] |= {kernel, None}
    return shared
