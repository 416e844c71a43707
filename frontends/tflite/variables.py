"""Where state lives: in resources, which any subgraph can assign by name, and in variable tensors."""

from collections.abc import Iterator
from typing import NamedTuple

from bridge.frontends.tflite.flatbuffer import File, Graph, Operator


class Handle(NamedTuple):
    container: str = ""
    shared_name: str = ""


def state_tensors(graph: Graph, operator: Operator) -> list[int]:
    """The inputs that the operator may overwrite. The basic LSTM kernel does so whatever their flags."""
    basic = operator.inputs[1::3] if operator.type == "LSTM" and "kernel_type" in operator.options else ()
    return [i for i in operator.inputs if i >= 0 and (graph.tensors[i].isVariable or i in basic)]


def reachable(file: File, first: int) -> Iterator[Graph]:
    """Subgraph `first` and all that it may run on every call."""
    seen, pending = set(), [first]
    while pending:
        if (index := pending.pop()) not in seen:
            seen.add(index)
            yield file.graphs[index]
            for operator in file.graphs[index].operators:
                pending += () if operator.type == "CALL_ONCE" else operator.subgraphs.values()


def may_assign(file: File, first: int, handle: Handle) -> bool:
    for graph in reachable(file, first):
        made = {o.outputs[:1]: o.options for o in graph.operators if o.type == "VAR_HANDLE"}
        for operator in graph.operators:
            if operator.type == "ASSIGN_VARIABLE":
                options = made.get(operator.inputs[:1])  # one that was passed in could be any
                if options is None or tuple(options.get(key, "") for key in Handle._fields) == handle:
                    return True
    return False
