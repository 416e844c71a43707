"""IF, WHILE, calls and resource variables, imported and exported again."""

import numpy as np
import pytest
import torch

import bridge
from bridge._runtime.control_flow import Scan, While
from bridge._runtime.recurrent_ops import lstm
from tests.helpers import assert_same, count_calls, outputs_of
from tests.tflite.models import LiteRT, check_both_ways, check_import, ints, new_model, normal, options

ZERO, ONE = np.int32(0), np.int32(1)


def subgraph(graph, types, fill):
    inner = graph.subgraph()
    return inner.returns(*fill(inner, *(inner.input(*type) for type in types))).index


def while_op(graph, initial, types, condition, body):
    table = options(
        "While",
        condSubgraphIndex=subgraph(graph, types, lambda *args: [condition(*args)]),
        bodySubgraphIndex=subgraph(graph, types, body),
    )
    return graph.op("WHILE", initial, table, [graph.tensor(*type) for type in types])


def loops_in(module):
    return [type(part) for part in module.modules() if isinstance(part, Scan | While)]


def pack(graph, *scalars):
    return graph.op("PACK", scalars, options("Pack", valuesCount=len(scalars)), "int32")


def increment(graph, i):
    return graph.op("ADD", [i, ONE], out="int32")


def by_update(graph, table, row, i):
    return graph.op("DYNAMIC_UPDATE_SLICE", [table, row, pack(graph, i, ZERO, ZERO)])


def by_slices(graph, table, row, i):
    head = graph.op("SLICE", [table, ints(0, 0, 0), pack(graph, i, -ONE, -ONE)])
    tail = graph.op("SLICE", [table, pack(graph, increment(graph, i), ZERO, ZERO), ints(-1, -1, -1)])
    return graph.op("CONCATENATION", [head, row, tail], options("Concatenation"))


def by_gather(graph, x, i):
    return graph.op("GATHER", [x, i], options("Gather"))


def by_slice(graph, x, i):
    row = graph.op("SLICE", [x, pack(graph, i, ZERO, ZERO), ints(1, -1, -1)])
    return graph.op("RESHAPE", [row, ints(-1, 3)])


def simple_cell(graph, x, h, c):
    return graph.op("TANH", [graph.op("ADD", [x, h])]), c


def lstm_cell(graph, x, h, c):
    table = options("FullyConnected")
    products = [
        graph.op("FULLY_CONNECTED", [v, normal(12, 3, seed=i), normal(12)], table)
        for i, v in enumerate((x, h))
    ]
    i, f, g, o = graph.op(
        "SPLIT", [ONE, graph.op("ADD", products)], options("Split", numSplits=4), ["float32"] * 4
    )
    i, f, o = (graph.op("LOGISTIC", [gate]) for gate in (i, f, o))
    c = graph.op("ADD", [graph.op("MUL", [f, c]), graph.op("MUL", [i, graph.op("TANH", [g])])])
    return graph.op("MUL", [o, graph.op("TANH", [c])]), c


def recurrence(read=by_gather, write=by_update, cell=simple_cell, steps=None, start=0, short_by=0):
    """A loop over [steps, 2, 3], as TensorFlow's converter writes it."""
    graph, sequence, state = new_model(), ("float32", (steps, 2, 3)), ("float32", (2, 3))
    x = graph.input(*sequence)
    shape = graph.op("SHAPE", [x], options("Shape", outType=2), "int32")
    limit = graph.op("SUB", [first_size(graph, shape), np.int32(short_by)], out="int32")

    def body(inner, i, limit, x, h, c, table):
        h, c = cell(inner, read(inner, x, i), h, c)
        return increment(inner, i), limit, x, h, c, write(inner, table, inner.op("EXPAND_DIMS", [h, ZERO]), i)

    zeros = np.zeros((2, 3), np.float32)
    i, _, _, h, _, table = while_op(
        graph,
        [np.int32(start), limit, x, zeros, zeros, graph.op("FILL", [shape, np.float32(7)])],
        [("int32",), ("int32",), sequence, state, state, sequence],
        lambda inner, i, limit, *_: inner.op("LESS", [i, limit], out="bool"),
        body,
    )
    return graph.returns(table, h, i).pack()


def first_size(graph, shape):
    return graph.op("GATHER", [shape, ZERO], options("Gather"), "int32")


@pytest.mark.parametrize("steps", [4, None])
@pytest.mark.parametrize("write", [by_update, by_slices])
@pytest.mark.parametrize("read", [by_gather, by_slice])
def test_counted_loop_becomes_a_scan(read, write, steps):
    calls = [[normal(steps or length, 2, 3)] for length in (4, 1, 6)]
    module, _ = check_both_ways(recurrence(read, write, steps=steps), *calls)
    assert loops_in(module) == [Scan]
    assert count_calls(module, torch.cat) == count_calls(module, torch.select) == 0


@pytest.mark.parametrize("steps", [4, None])
@pytest.mark.parametrize("write", [by_update, by_slices])
@pytest.mark.parametrize(("start", "short_by"), [(1, 0), (0, 1), (0, 9)])
def test_loop_over_part_of_a_sequence(start, short_by, write, steps):
    check_both_ways(recurrence(write=write, steps=steps, start=start, short_by=short_by), [normal(4, 2, 3)])


@pytest.mark.parametrize("write", [by_update, by_slices])
def test_cell_in_a_loop_is_fused(write):
    module, _ = check_both_ways(recurrence(write=write, cell=lstm_cell), [normal(4, 2, 3)], [normal(2, 2, 3)])
    assert (count_calls(module, lstm), loops_in(module)) == (1, [])


def test_loop_that_keeps_only_its_last_row():
    def overwrite(graph, table, row, i):
        return graph.op("TILE", [row, ints(4, 1, 1)])

    check_both_ways(recurrence(write=overwrite, steps=4), [normal(4, 2, 3)])


def test_loop_that_depends_on_data():
    graph, types = new_model(), [("float32",), ("float32", (None,))]

    def body(inner, x, seen):
        grown = inner.op("CONCATENATION", [seen, inner.op("RESHAPE", [x, ints(1)])], options("Concatenation"))
        return inner.op("MUL", [x, np.float32(2)]), grown

    def condition(inner, x, seen):
        return inner.op("LESS", [x, np.float32(20)], out="bool")

    results = while_op(graph, [graph.input(), normal(1)], types, condition, body)
    module, _ = check_both_ways(graph.returns(*results).pack(), *([np.float32(x)] for x in (1, 30, 7)))
    assert loops_in(module) == [While]


def handle(graph, name="total"):
    return graph.op("VAR_HANDLE", [], options("VarHandle", container="", sharedName=name), "resource")


def add_to(graph, resource, x):
    graph.op("ASSIGN_VARIABLE", [resource, graph.op("ADD", [read(graph, resource), x])], out=[])


def read(graph, resource):
    return graph.op("READ_VARIABLE", [resource], out=graph.tensor(shape=(3,)))


def with_variables():
    """A graph in which "total" and "gain" have their first values."""

    def initialise(inner):
        for seed, name in enumerate(("total", "gain")):
            inner.op("ASSIGN_VARIABLE", [handle(inner, name), normal(3, seed=seed)], out=[])
        return []

    graph = new_model()
    graph.op("CALL_ONCE", [], options("CallOnce", initSubgraphIndex=subgraph(graph, [], initialise)), [])
    return graph


def test_resource_variables():
    graph = with_variables()
    before = graph.op("MUL", [read(graph, handle(graph)), read(graph, handle(graph, "gain"))])
    add_to(graph, handle(graph), graph.input(shape=(3,)))
    content = graph.returns(before, read(graph, handle(graph))).pack()
    calls = [[normal(3, seed=seed)] for seed in range(3)]
    module, _ = check_both_ways(content, *calls)
    assert [parameter.shape for parameter in module.parameters()] == [(3,)]  # nothing assigns "gain"
    for inputs in calls:
        assert_same(outputs_of(bridge.to_torch(content, state="reset"), *inputs), LiteRT(content)(*inputs))


def test_variable_assigned_in_a_loop():
    graph, types = with_variables(), [("int32",), ("float32", (3,))]

    def body(inner, i, x):
        add_to(inner, handle(inner), x)
        return increment(inner, i), x

    def condition(inner, i, x):
        return inner.op("LESS", [i, np.int32(3)], out="bool")

    while_op(graph, [ZERO, graph.input(shape=(3,))], types, condition, body)
    check_both_ways(graph.returns(read(graph, handle(graph))).pack(), [normal(3)], [normal(3)])


def test_if():
    graph, types = with_variables(), [("float32", (3,))]

    def then(inner, x):
        add_to(inner, handle(inner), x)
        return [inner.op("NEG", [x])]

    table = options(
        "If",
        thenSubgraphIndex=subgraph(graph, types, then),
        elseSubgraphIndex=subgraph(graph, types, lambda inner, x: [inner.op("EXP", [x])]),
    )
    y = graph.op("IF", [graph.input("bool"), graph.input(shape=(3,))], table, graph.tensor(shape=(3,)))
    calls = [[np.bool_(flag), normal(3)] for flag in (True, False, True)]
    check_both_ways(graph.returns(y, read(graph, handle(graph))).pack(), *calls)


def test_composite_runs_its_decomposition():
    graph = new_model()
    index = subgraph(graph, [("float32", (3,))], lambda inner, x: [inner.op("SIN", [x])])
    table = options(
        "StableHLOComposite",
        name="acme.wave",
        decompositionSubgraphIndex=index,
        compositeAttributes=[0, 0, 1],
    )
    y = graph.op("STABLEHLO_COMPOSITE", [graph.input(shape=(3,))], table, graph.tensor(shape=(3,)))
    check_import(graph.returns(y).pack(), [normal(3)])


def test_variable_without_a_value_is_refused():
    graph = new_model()
    with pytest.raises(bridge.BridgeError, match="'total' is read before it is given a value"):
        bridge.to_torch(graph.returns(read(graph, handle(graph))).pack())


def test_subgraph_that_calls_itself_is_refused():
    graph = new_model()
    table = options("StableHLOComposite", name="again", decompositionSubgraphIndex=0)
    graph.returns(graph.op("STABLEHLO_COMPOSITE", [graph.input(shape=(3,))], table))
    with pytest.raises(bridge.BridgeError, match="calls itself"):
        bridge.to_torch(graph.pack())
