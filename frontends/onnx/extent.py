"""Holds a model against the limits on nodes and depth, before any of it is translated."""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from bridge._builder.graph import limits
from bridge.frontends.onnx import protos


def check_extent(model: ModelProto) -> None:
    functions = {(protos.domain(f.domain), f.name, f.overload): f for f in model.functions}
    measured: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Sequence[NodeProto], depth: int) -> tuple[int, int]:
        """How many nodes there are with calls expanded, and how many levels lie below them."""
        limits.check_depth(depth)
        limits.check_nodes(count := len(nodes))
        levels = 0
        for node in nodes:
            inner = [measure(graph.node, depth + 1) for graph in protos.subgraphs(node)]
            if (key := (protos.domain(node.domain), node.op_type, node.overload)) in functions:
                if key not in measured:
                    measured[key] = 0, 0  # the translator refuses a function that calls itself
                    measured[key] = measure(functions[key].node, depth + 1)
                inner.append(measured[key])
            for size, below in inner:
                limits.check_nodes(count := count + size)
                levels = max(levels, below + 1)
        limits.check_depth(depth + levels)
        return count, levels

    measure(model.graph.node, 0)
