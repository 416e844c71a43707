"""Empty, short and rejected inputs: the module and both exports, beside LiteRT."""

import numpy as np
import pytest

import bridge
from tests.helpers import assert_same, outputs_of
from tests.onnx.test_edges import check_everywhere, forms
from tests.tflite.models import VALID, LiteRT, ints, new_model, normal, options
from tests.tflite.test_control import by_slices, recurrence
from tests.tflite.test_ops import Case, Fed, build, fed, pool

X = fed(2, 3, dynamic=(0, 1))
NAN = Fed(np.array([[1, np.nan, 3, -1], [3, 1, -1, np.nan]], np.float32), (0,))


def in_litert(content, *inputs):
    return LiteRT(content)(*inputs)


def inputs_of(case):
    return [operand.array for operand in case.operands if isinstance(operand, Fed)]


EDGES = [
    Case("ARG_MAX", [NAN, ints(1)], options("ArgMax", outputType=2), "int32"),
    Case("ARG_MIN", [NAN, ints(0)], options("ArgMin", outputType=2), "int32"),
    *(
        Case(name, [Fed(normal(2, 0) > 0, (1,)), ints(1)], options("Reducer"), "bool")
        for name in ("REDUCE_ANY", "REDUCE_ALL")
    ),
    *(
        Case(f"{kind}_POOL_2D", [fed(1, 2, 4, 2, dynamic=(1, 2))], pool(VALID, (2, 1)))
        for kind in ("MAX", "AVERAGE")
    ),
    *(Case("SQUEEZE", [fed(n, 1, 3)], options("Squeeze", squeezeDims=[])) for n in (1, 2)),
]


@pytest.mark.parametrize("case", EDGES, ids=lambda case: case.name)
def test_an_edge_gives_what_litert_gives(case):
    for dynamic in (False, True):
        check_everywhere(build(case, dynamic), inputs_of(case), expected=in_litert)


REJECTED = [
    Case("GATHER", [X, Fed(ints(-1))], options("Gather", axis=1)),
    *(Case("GATHER", [X, Fed(ints([i], [0]))], options("Gather", axis=1, batchDims=1)) for i in (-1, 3)),
    *(Case("GATHER_ND", [X, Fed(ints([0, i]))]) for i in (-1, 3)),
    Case("EMBEDDING_LOOKUP", [Fed(ints(-1)), normal(3, 4)]),
    *(Case("SCATTER_ND", [Fed(ints([0, i])), fed(1), ints(2, 3)]) for i in (-1, 3)),
    *(
        Case(
            "SPARSE_TO_DENSE",
            [Fed(ints([0, i])), ints(2, 3), normal(1), np.float32(0)],
            options("SparseToDense"),
        )
        for i in (-1, 3)
    ),
    Case("UNSORTED_SEGMENT_SUM", [X, Fed(ints(0, 3)), np.int32(3)]),
    *(Case("SEGMENT_SUM", [X, Fed(ints(*segments))]) for segments in ((-1, 0), (1, 0))),
    *(
        Case("SLICE", [X, Fed(ints(0, start)), Fed(ints(1, size))])
        for start, size in ((-1, 1), (3, 1), (1, -2))
    ),
    Case("PAD", [X, Fed(ints([0, 0], [-1, 0]))]),
    Case("SPLIT", [np.int32(1), X], options("Split", numSplits=2), ["float32"] * 2),
    Case("REVERSE_SEQUENCE", [X, Fed(ints(4, 1))], options("ReverseSequence", seqDim=1, batchDim=0)),
]


@pytest.mark.parametrize("case", REJECTED, ids=lambda case: case.name)
def test_what_litert_rejects_gives_no_numbers(case):
    content, inputs = build(case, dynamic=True), inputs_of(case)
    with pytest.raises(RuntimeError):
        in_litert(content, *inputs)
    for run in forms(content):
        with pytest.raises(
            Exception, match=r"[Oo]ut of|not inside|negative|more than|add up|numbered|invalid ind"
        ):
            run(*inputs)


def test_a_check_of_indices_lets_the_batch_size_change():
    graph, table = new_model(), normal(5, 4)
    content = graph.returns(graph.op("GATHER", [table, graph.input("int32", (1, 3), name="x")])).pack()
    module, tokens = bridge.to_torch(content, shapes={"x": (None, 3)}), ints([0, 4, 2], [1, 1, 3])
    assert_same(outputs_of(module, tokens), [table[tokens]])
    with pytest.raises(RuntimeError, match="negative"):
        module(tokens - 1)


def test_a_loop_over_a_sequence_of_no_steps():
    check_everywhere(recurrence(write=by_slices), [normal(0, 2, 3)], [normal(1, 2, 3)], expected=in_litert)
