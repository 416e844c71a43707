"""Loads a `state_dict` from the first release, which stored a copy of a shared weight for each of its forms.

Training will have moved the copies apart, so no one tensor can stand for them. The module takes them back.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx, nn


def restore_copies(module: Any, state_dict: Mapping[str, Any], prefix: str) -> None:
    """`module._former_weights` has, for each copy's key, the nodes that now compute it and its shape."""
    former, graph = module._former_weights, module.graph
    if not former or any(
        getattr(state_dict.get(prefix + key), "shape", None) != former[key][-1] for key in former
    ):
        return
    warnings.warn(
        f"this state_dict holds separate copies of a shared weight, so the module now has the parameters "
        f"{list(former)}, which train apart; make its optimiser after loading",
        stacklevel=1,
    )
    nodes, replaced = {node.name: node for node in graph.nodes}, set()
    for key, (*names, _) in former.items():
        replaced |= (upstream := upstream_of(nodes[name] for name in names))
        sources = [getattr(module, node.target) for node in upstream if node.op == "get_attr"]  # type: ignore[arg-type]
        like = max((x for x in sources if isinstance(x, nn.Parameter)), key=lambda x: x.requires_grad)
        tensor = state_dict[prefix + key].detach().to(like, copy=True)
        module.register_parameter(key, nn.Parameter(tensor, like.requires_grad))
        for name in names:
            with graph.inserting_after(nodes[name]):
                nodes[name].replace_all_uses_with(graph.get_attr(key))
    for node in reversed(graph.nodes):
        if node in replaced and not node.users:
            graph.erase_node(node)
    # In the order of their first use, as they were: an optimiser's own state_dict goes by position.
    used = (
        node.target for node in graph.nodes if node.op == "get_attr" and node.target in module._parameters
    )
    unused = {node.target for node in replaced if node.op == "get_attr" and not node.users}
    order = [*used, *(key for key in module._parameters if key not in unused)]
    module._parameters, module._former_weights = {key: module._parameters[key] for key in order}, {}
    module._buffers = {key: x for key, x in module._buffers.items() if key not in unused}
    module.recompile()


def upstream_of(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    pending, reached = list(nodes), set()
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += node.all_input_nodes
    return reached
