"""An fx graph as plain data, for pickling. Stored modules embed this form: keep reading every version.

fx's own pickling traces the generated source again, which loses the module's class and fails on calls
that it cannot trace.
"""

import operator
import pkgutil
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from bridge._errors import BridgeError
from bridge._runtime import migration

FORMAT = 2
# Public homes, because many functions report a private module that torch may rename.
_NAMESPACES = (torch, torch.nn.functional, torch.fft, torch.linalg, torch.special, operator)


def encode(graph: fx.Graph) -> dict[str, Any]:
    """Each node is (name, op, target, args, kwargs, source name). In arguments, {name} is a node."""
    nodes = []
    for node in graph.nodes:
        target = name_of(node.target) if node.op == "call_function" else node.target
        args, kwargs = _map((node.args, node.kwargs), fx.Node, lambda used: {used.name})
        nodes.append((node.name, node.op, target, args, kwargs, node.meta.get("source", "")))
    return {"format": FORMAT, "nodes": nodes}


def decode(data: dict[str, Any], root: nn.Module) -> fx.Graph:
    """`root` has the tensors that the graph names."""
    if data["format"] > FORMAT:
        raise BridgeError(
            f"this module was saved in format {data['format']} by a newer bridge; upgrade bridge"
        )
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for name, op, target, args, kwargs, source in data["nodes"]:
        args, kwargs = _map((args, kwargs), set, lambda used: nodes[min(used)])
        if op == "call_function":
            target = pkgutil.resolve_name(migration.public_name(target) if data["format"] == 1 else target)
        nodes[name] = graph.create_node(op, target, args, kwargs, name)
        nodes[name].meta["source"] = source
    if data["format"] == 1:
        migration.from_format_1(graph, root)
    return graph


@cache
def name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return f"torch:ops.{function}"
    homes = (
        f"{namespace.__name__}:{name}"
        for namespace in _NAMESPACES
        for name, found in vars(namespace).items()
        if found is function
    )
    # It may have aliases, or a name that is not its public one, as torch.fft.rfft has.
    own = f"{function.__module__}:{function.__qualname__}"
    return min(homes, key=lambda home: not home.endswith(f":{function.__name__}"), default=own)


def _map(argument: Any, kind: type, function: Any) -> Any:
    if isinstance(argument, kind):
        return function(argument)
    if isinstance(argument, tuple | list):
        return (tuple if isinstance(argument, tuple) else list)(
            _map(part, kind, function) for part in argument
        )
    if isinstance(argument, dict):
        return {key: _map(part, kind, function) for key, part in argument.items()}
    if isinstance(argument, slice):
        return slice(*_map((argument.start, argument.stop, argument.step), kind, function))
    return argument
