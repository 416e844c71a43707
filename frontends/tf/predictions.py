"""Finds the outputs of a graph that does not declare them. One that trains computes much else."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection

from bridge._errors import BridgeError
from bridge.frontends.tf.graph import Node, Nodes, Ref, reachable

PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
QUEUES = ("IteratorGetNext", *(f"QueueDequeue{kind}{v}" for kind in ("", "Many", "UpTo") for v in ("", "V2")))
_NEVER_OUTPUTS = (
    *(*PLACEHOLDERS, "PlaceholderWithDefault", "Const", "NoOp", "Assert", "Exit", "Switch"),
    *("SaveV2", "RestoreV2", "MergeV2Checkpoints", "VarIsInitializedOp", "ReadVariableOp"),
)
_TRAINS = re.compile(r"(Resource)?(Sparse)?Apply|Save(V2|Slices)$")
_GRADIENT = re.compile(r"(^|/)gradients(_\d+)?/")
_LOSS = re.compile(r"(?i)(cross_?entropy|loss|squared_error|absolute_difference)[^/]*/")  # a library's scope
_LAYERS = re.compile(r"(Batch)?MatMul|Conv\d|Depthwise|(Resource)?Gather|\w*(LSTM|GRU|RNN)|Einsum")
_SIZES = re.compile(r"Shape|Size|Rank|ZerosLike|OnesLike|TensorArraySize|\w*Summary")  # no values pass on
_DECISIONS = ("ArgMax", "ArgMin", "Round", "Greater", "GreaterEqual", "Cast")  # for an accuracy
_RESULTS = ("Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Relu", "Identity", "Reshape", "Squeeze", "BiasAdd")
_MOST_FOUND = 16


def outputs(nodes: Nodes) -> dict[str, Ref]:
    """Without training ops or a saver, the nodes that nothing reads."""
    read = {name for node in nodes.values() for name in (*(ref.node for ref in node.inputs), *node.after)}
    ends = [name for name, node in nodes.items() if name not in read and _may_be_output(node, nodes)]
    trains = any(_TRAINS.match(node.op) for node in nodes.values())
    is_clear = len(ends) <= (1 if trains else _MOST_FOUND)
    if trains and (found := _predictions(nodes, set(ends)))[0]:
        ends, is_clear = found
    if not is_clear:
        raise BridgeError(f"name its outputs with outputs=; the likely ones are {ends[:_MOST_FOUND]}")
    return {name: Ref(name) for name in ends}


def _may_be_output(node: Node, nodes: Nodes) -> bool:
    """TensorFlow adds some copies whether or not they are used."""
    source = nodes.get(node.inputs[0].node) if node.op == "Identity" and node.inputs else None
    is_stub = source is not None and (source.op == "Switch" or node.name.endswith("/read"))
    is_stub |= source is not None and source.op == "Exit"
    return node.op not in _NEVER_OUTPUTS and not node.writes and not is_stub


def _predictions(graph: Nodes, unread: Collection[str]) -> tuple[list[str], bool]:
    """The last tensors that need the weights and no labels, the likeliest first, and whether one is sure."""
    nodes = {
        name: node
        for name, node in graph.items()
        if not (node.writes or _GRADIENT.search(name) or _SIZES.match(node.op))
    }
    readers: dict[str, list[Node]] = defaultdict(list)
    for node in nodes.values():
        for ref in node.inputs:
            readers[ref.node].append(node)

    def after(is_source: Callable[[Node], object]) -> dict[str, int]:
        """For each node, the sources that it depends on, as bits."""
        found = {name: 1 << i for i, name in enumerate(name for name in nodes if is_source(nodes[name]))}
        pending = list(found)
        for name in pending:  # it grows
            for reader in readers[name]:
                if found[name] & ~found.get(reader.name, 0):
                    found[reader.name] = found.get(reader.name, 0) | found[name]
                    pending.append(reader.name)
        return found

    weights = after(lambda node: node.op.startswith(("Variable", "VarHandle")))
    fed = after(lambda node: node.op in (*PLACEHOLDERS, *QUEUES))
    layers = [n for n in nodes.values() if n.name in weights and n.name in fed and _LAYERS.match(n.op)]
    layers = [
        node for node in layers if any(ref.node in weights and ref.node not in fed for ref in node.inputs)
    ]
    # Labels are the inputs that reach no layer. One queue gives both features and labels.
    before = reachable(nodes, [Ref(node.name) for node in layers])
    features = {ref for node in before.values() for ref in node.inputs}

    def reads_labels(node: Node) -> bool:
        sources = (ref for ref in node.inputs if ref not in features and ref.node in nodes)
        return any(nodes[ref.node].op in (*PLACEHOLDERS, *QUEUES) for ref in sources)

    losses = after(lambda node: reads_labels(node) or (_LOSS.search(node.name) and node.name not in before))
    past_layers = after(set(layers).__contains__)
    live = {name: nodes[name] for name in nodes if name in past_layers and name not in losses}
    for name in reversed(list(live)):
        if (
            live[name].op in _DECISIONS
            and name not in unread
            and not any(r.name in live for r in readers[name])
        ):
            del live[name]
    ends = [name for name in live if not any(reader.name in live for reader in readers[name])]
    ends = [name for name in ends if _may_be_output(live[name], graph)]
    most = max((past_layers[name].bit_count() for name in ends), default=0)
    ends = [
        name for name in ends if past_layers[name].bit_count() == most or live[name].op == "Identity"
    ] or ends

    def is_result(name: str) -> bool:
        node = live[name]
        return node.op in _RESULTS or any(ref.node in weights and ref.node not in fed for ref in node.inputs)

    def likelihood(name: str) -> tuple[int, bool]:
        return past_layers[name].bit_count(), name in ends

    others = [name for name in live if name in ends or (is_result(name) and name not in before)]
    # A model that learns its own input has a loss and no labels.
    may_be_loss = any(node.op in ("Mean", "Sum") and name not in before for name, node in live.items())
    if len(ends) == 1 and (ends[0] in unread or is_result(ends[0])) and not may_be_loss:
        return ends, True
    others = [name for name in others if _may_be_output(live[name], graph)]
    return sorted(others, key=likelihood, reverse=True), False
