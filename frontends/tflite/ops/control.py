"""IF, WHILE, calls and resource variables. A subgraph arrives as a function of its inputs."""

from collections.abc import Callable, Sequence
from typing import Any

from bridge._builder import Constant, Value
from bridge._builder.graph.constants import number_in
from bridge._builder.operations import control
from bridge._errors import Invalid, Unsupported
from bridge.frontends.tflite import flex, loops
from bridge.frontends.tflite.ops.table import op
from bridge.frontends.tflite.variables import Handle, may_assign

op.add("VAR_HANDLE", lambda *, container="", shared_name="": [Handle(container, shared_name)])


@op
def READ_VARIABLE(handle: Handle, *, _translator: Any) -> Value:
    if handle not in _translator.resources:
        raise Invalid(f"the variable {handle.shared_name!r} is read before it is given a value")
    return _translator.resources[handle]


@op
def ASSIGN_VARIABLE(handle: Handle, x: Value, *, _translator: Any) -> tuple[()]:
    _translator.resources[handle] = x
    return ()


@op
def CALL_ONCE(*, init: Any, _translator: Any) -> tuple[()]:
    _translator.initialise(init)
    return ()


@op
def STABLEHLO_COMPOSITE(*inputs: Any, decomposition: Any, **_: Any) -> Sequence[Value]:
    return decomposition(*inputs)


def _assigned(translator: Any, *subgraphs: Any) -> list[Handle]:
    return [
        h for h in translator.resources if any(may_assign(translator.file, s.index, h) for s in subgraphs)
    ]


def _pure(subgraph: Any, handles: Sequence[Handle]) -> Callable[..., list[Any]]:
    """The subgraph, with what these resources hold as further inputs and outputs."""

    def run(*arguments: Any) -> list[Any]:
        translator, count = subgraph.translator, len(arguments) - len(handles)
        outside = translator.resources
        translator.resources = outside | dict(zip(handles, arguments[count:], strict=True))
        try:
            results = subgraph(*arguments[:count])
            if len(translator.resources) > len(outside):
                raise Unsupported("a variable that gets its first value inside control flow is not supported")
            return [*results, *(translator.resources[handle] for handle in handles)]
        finally:
            translator.resources = outside

    return run


def _stored(translator: Any, handles: Sequence[Handle], results: Sequence[Any]) -> Sequence[Any]:
    count = len(results) - len(handles)
    translator.resources.update(zip(handles, results[count:], strict=True))
    return results[:count]


@op
def IF(condition: Value, *inputs: Any, _translator: Any, **branches: Any) -> Sequence[Value]:
    handles = _assigned(_translator, *branches.values())
    arguments = *inputs, *(_translator.resources[handle] for handle in handles)
    traced: list[Any] = []

    def branch(name: str) -> list[Value]:
        traced[:] = _pure(branches[name], handles)(*arguments)
        return list(map(flex.as_tensor, traced))

    results = control.branch(condition, lambda: branch("then"), lambda: branch("else"))
    return _stored(_translator, handles, list(map(flex.like, traced, results)))


@op
def WHILE(*inputs: Any, cond: Any, body: Any, _translator: Any) -> Sequence[Any]:
    if _assigned(_translator, cond):
        raise Unsupported("a condition that assigns a variable is not supported")
    handles, graph = _assigned(_translator, body), body.graph
    initial = [*inputs, *(_translator.resources[handle] for handle in handles)]
    passed_on = [a == b for a, b in zip(graph.inputs, graph.outputs, strict=True)] + [False] * len(handles)
    changing = [i for i, x in enumerate(initial) if not isinstance(x, Handle) and not passed_on[i]]
    initial = flex.with_shaped_lists(initial, changing, _pure(body, handles))

    def completed(carried: Sequence[Value]) -> list[Any]:
        replaced = dict(zip(changing, carried, strict=True))
        return [flex.like(x, replaced[i]) if i in replaced else x for i, x in enumerate(initial)]

    def step(*carried: Value) -> list[Value]:
        results = _pure(body, handles)(*completed(carried))
        if any(isinstance(x, Handle) and x != result for x, result in zip(initial, results, strict=True)):
            raise Unsupported("a loop that swaps its variables is not supported")
        return [flex.as_tensor(results[i]) for i in changing]

    counters = [k for k, i in enumerate(changing) if i < len(inputs) and _counts(body, i, initial)]
    results = loops.while_loop(
        lambda *carried: _pure(cond, handles)(*completed(carried))[0],
        step,
        [flex.as_tensor(initial[i]) for i in changing],
        counters,
    )
    return _stored(_translator, handles, completed(results))


def _counts(body: Any, position: int, initial: Sequence[Any]) -> bool:
    """Whether the body adds 1 to its input at this position."""
    graph, x = body.graph, initial[position]
    maker = next((o for o in graph.operators if o.outputs == (graph.outputs[position],)), None)
    if maker is None or maker.type != "ADD" or "activation" in maker.options:
        return False
    others = [i for i in maker.inputs if i != graph.inputs[position]]
    if len(others) != 1 or x.static_numel != 1 or x.dtype.is_floating_point or x.dtype.itemsize < 4:
        return False
    step = body.translator.constant(body.index, others[0])
    return isinstance(step, Constant) and number_in(step) == 1 and step.ndim <= x.ndim
