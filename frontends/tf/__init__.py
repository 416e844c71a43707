"""Reads TensorFlow and Keras."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bridge._builder import Block, Constant, Value
from bridge._builder.graph import scope
from bridge._builder.programs.program import Program, State, placeholder
from bridge._errors import BridgeError
from bridge.frontends.request import Request
from bridge.frontends.tf import cuts, sources, text
from bridge.frontends.tf.constants import Constants
from bridge.frontends.tf.graph import Ref, reachable
from bridge.frontends.tf.model import Model
from bridge.frontends.tf.translator import Abandoned, Translator
from bridge.frontends.tf.variables import Store, Variable


def read(source: Any, request: Request) -> Program:
    model = sources.load(source, request)
    cut, metadata = text.split(cuts.cut(model, request), model, request)
    # A variable is a constant until it is seen to be written. Then it is state, and we start again.
    state: list[Variable] = []
    while True:
        with scope.program_scope():
            inputs = [placeholder(port) for port in cut.signature.inputs]
            before = {variable: Value(variable.initial.type) for variable in state}
            translator = Translator(Store(before), Constants(frozen=not model.variables), model.training)
            outputs, store = _outputs(translator, cut, inputs, model), translator.store
            if store.written <= set(state):
                translator.problems.raise_any()
                body = Block([*inputs, *before.values()], [*outputs, *store.values()])
                slots = (State(v.name, Constant(v.initial.tensor), v.initial.shape) for v in state)
                nodes = {node.name for node, _, _ in cut.graph.plan(range(len(outputs)), checked=False).steps}
                training = model.training.within(nodes, (variable.name for variable in store.seen))
                metadata = replace(
                    metadata, signatures={model.signature: ({}, {})} if model.signature else {}
                )
                return training.noted_on(Program(cut.signature, body, tuple(slots), metadata=metadata))
        state = [v for v in {**store.seen, **before} if v in store.written or v in before]


def _outputs(translator: Translator, cut: cuts.Cut, inputs: Sequence[Value], model: Model) -> list[Value]:
    names, translator.outermost = cut.signature.outputs, cut.graph
    try:
        results = translator.run(cut.graph, [*inputs, *model.variables.values()], range(len(names)))
    except Abandoned:
        return []
    outputs = [translator.store.read(x) if isinstance(x, Variable) else x for x in results]
    for name, x in zip(names, outputs, strict=True):
        if not isinstance(x, Value):
            raise BridgeError(f"output {name!r} is a list, not a tensor; name the tensor that stacks it")
    return outputs


def op_counts(source: Any, weights: Path | None = None) -> Counter[str]:
    """The source's ops by type, in function bodies too. Of a model with signatures, those they use."""
    model = sources.load(source, Request(weights=weights))
    library = {function.signature.name: function for function in model.graph_def.library.function}
    messages = list(model.graph_def.node)
    if model.outputs is not None:
        given = [*map(Ref, model.variables)]
        used = reachable(model.nodes, model.outputs.values(), given, model.targets)
        messages = [message for message in messages if message.name in used]
    counts: Counter[str] = Counter()
    for message in messages:  # grows as functions are met
        counts[message.op] += 1
        values = [message.attr[key] for key in message.attr if not key.startswith("_")]
        for name in (message.op, *(f.name for value in values for f in (value.func, *value.list.func))):
            messages += library.pop(name).node_def if name in library else ()
    return counts
