"""Finds the first of a source's tensors that a converted module gets wrong."""

from collections import defaultdict
from typing import Any

import numpy as np
from torch import Tensor, fx

from bridge._runtime.module import ConvertedModule
from bridge._verify.runner import Calls, Inner, Runner
from bridge._verify.tolerance import Rule, tolerance
from bridge._verify.torch_runner import Torch, to_array


def first_divergence(source: Runner, converted: Torch, calls: Calls, output: int, rule: Rule) -> str | None:
    """The earliest tensor that differs in the last of `calls`, and whose fault reaches `output`.

    Each fx node knows the source node that it came from. Passes fuse nodes and change layouts, so a tensor
    is looked for among that node's values, whatever the order of its elements.
    """
    if not isinstance(module := converted.module, ConvertedModule):
        return None
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    converted.run(calls[:-1])
    converted.call_through(interpreter.run, calls[-1])
    by_source = defaultdict(list)
    for node, value in interpreter.env.items():
        if isinstance(value, Tensor):
            by_source[node.meta.get("source")].append(node)

    right: set[fx.Node] = set()
    wrong: list[tuple[Inner, list[fx.Node]]] = []
    for inner in source.inner_tensors(calls):
        values = {node: to_array(interpreter.env[node]) for node in by_source[inner.node]}
        alike = [node for node, x in values.items() if _comparable(x, inner.value)]
        limit = tolerance([inner.value], (), rule)
        expected = np.sort(inner.value, axis=None)
        equal = [node for node in alike if not limit.excess(np.sort(values[node], axis=None), expected)]
        right.update(equal[-1:])
        if alike and not equal:
            wrong.append((inner, alike))

    results: Any = module.graph.output_node().args[0]
    pending, suspects = [results[output] if isinstance(results, tuple) else results], set()
    while pending:
        if (node := pending.pop()) not in suspects and node not in right:
            suspects.add(node)
            pending += node.all_input_nodes
    return next((inner.name for inner, nodes in wrong if suspects.intersection(nodes)), None)


def _comparable(a: np.ndarray, b: np.ndarray) -> bool:
    return a.size == b.size and a.dtype.kind == b.dtype.kind
