"""Empty, short and rejected inputs, and odd loops: the module and both exports, beside onnxruntime."""

import pickle

import numpy as np
import pytest
import torch

import bridge
from tests.finite_differences import assert_gradients
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import Stored, case, ints, normal, one_node, parse
from tests.tflite.models import LiteRT

X = normal(2, 3)
NAN = np.array([[1, np.nan, 3, -1], [np.nan, 1, 3, -1], [np.nan] * 4, [3, 3, -1, np.nan]], np.float32)


def forms(model, opset=None):
    """The module and its two exports, as functions."""
    module = bridge.to_torch(model)
    again, content = exported_onnx(module, opset=opset), bridge.to_tflite(module)
    return (
        lambda *inputs: outputs_of(module, *inputs),
        lambda *inputs: run_onnx(again, *inputs),
        lambda *inputs: LiteRT(content)(*inputs),
    )


def check_everywhere(model, *calls, expected=run_onnx):
    for run in forms(model):
        for inputs in calls:
            assert_same(run(*inputs), expected(model, *inputs))


def both_ways(op_type, inputs, dynamic=range(9), **options):
    """The node with fixed sizes and with dynamic ones, and what it is fed."""
    fed = [x for x in inputs if x is not None and not isinstance(x, Stored)]
    for free in ((), dynamic):
        yield (
            one_node(op_type, inputs, dynamic=lambda i, axis, free=free: not i and axis in free, **options),
            fed,
        )


EDGES = [
    *(case(name, NAN, axis=1, select_last_index=last) for name in ("ArgMax", "ArgMin") for last in (0, 1)),
    case("ArgMax", NAN.T.copy(), keepdims=0),
    case("Hardmax", NAN[::3]),
    case("GatherND", X, np.zeros((2, 0), np.int64)),
    case("GatherND", X, np.zeros(0, np.int64)),
    case("GatherND", X, np.zeros((2, 4, 0), np.int64), batch_dims=1),
    case("Compress", X, np.array([True, False, False, True]), axis=1),
    case("Pad", X[None], ints(0, 0, 7, 0, 0, 4), mode="wrap", opset=19, dynamic={0, 2}),
    case("Pad", normal(1, 0, 3), ints(0, 0, 1, 0, 0, 1), mode="edge"),
    *(
        case("DFT", normal(2, 0, 4, 1), axis=2, dynamic={0, 1}, **how)
        for how in ({"onesided": 1}, {"inverse": 1})
    ),
    case("STFT", normal(0, 9, 1), Stored(4, np.int64), Stored(normal(8)), dynamic={0, 1}),
    *(
        case(name, normal(1, 2, *sizes), kernel_shape=[3] * len(sizes), **window)
        for name in ("MaxPool", "AveragePool", "LpPool")
        for sizes, window in (
            ((2, 4, 4), {"pads": [1] * 6}),  # only the padding makes it long enough
            ((2, 6), {"strides": [3, 2]}),  # one window overhangs, and only where none fits
            ((2,), {}),  # no results
        )
    ),
    *(
        case("AveragePool", normal(1, 2, 1), kernel_shape=[4], strides=[4], count_include_pad=1, **more)
        for opset in (18, 19)
        for more in ({"opset": opset}, {"opset": opset, "pads": [1, 1]})
    ),
    case(
        "AveragePool",
        normal(1, 2, 2),
        kernel_shape=[2],
        strides=[2],
        dilations=[2],
        count_include_pad=1,
        opset=19,
    ),
    case("MaxPool", normal(1, 2, 2), kernel_shape=[3], strides=[2], outputs=2),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), EDGES)
def test_an_edge_gives_what_onnxruntime_gives(op_type, inputs, options):
    for model, fed in both_ways(op_type, inputs, **options):
        check_everywhere(model, fed)


def test_an_overhanging_mean_is_the_same_at_every_opset():
    x = normal(1, 2, 1)
    _, (model, _) = both_ways("AveragePool", [x], kernel_shape=[2], strides=[2], count_include_pad=1)
    assert_same(forms(model, opset=19)[1](x), run_onnx(model, x))


@pytest.mark.parametrize(("op_type", "identity"), [("ReduceMax", -np.inf), ("ReduceMin", np.inf)])
def test_an_extreme_of_nothing_is_its_identity(op_type, identity):
    module = bridge.to_torch(one_node(op_type, [X, ints(1)], dynamic=lambda *_: True))
    for same in (
        module,
        pickle.loads(pickle.dumps(module)),
        torch.fx.symbolic_trace(torch.nn.Sequential(module)),
    ):
        assert_same(outputs_of(same, torch.from_numpy(X)), run_onnx(one_node(op_type, [X, ints(1)]), X))
    assert_same(outputs_of(module, normal(2, 0)), [np.full((2, 1), identity, np.float32)])


REJECTED = [
    *(case("GatherElements", X, np.array([[index], [0]]), axis=1) for index in (3, -4)),
    *(case("GatherND", X, np.array([at])) for at in ([0, 3], [1, -4])),
    *(
        case("ScatterND", X, np.array([at]), normal(1), reduction=reduction)
        for at in ([0, 3], [1, -4], [-3, 0])
        for reduction in ("none", "add")
    ),
    case("ScatterND", X, np.array([[-3]]), X[:1]),
    case("ScatterElements", X, np.array([[-4]]), X[:1, :1], axis=1),
    *(case("ReverseSequence", X, np.array([n, 1]), batch_axis=0, time_axis=1) for n in (4, -1)),
    case("TopK", X, np.array([-1]), outputs=2),
    case("Split", X, np.array([1, 1]), axis=1, outputs=2),
    case("Split", X, axis=1, outputs=2, opset=11),
    case("MaxUnpool", normal(1, 1, 2), np.array([[[0, -1]]]), kernel_shape=[2], strides=[2]),
    case("RoiAlign", normal(2, 1, 4, 4), np.float32([[0, 0, 2, 2]]), np.array([-1])),
    case("ArrayFeatureExtractor", X, np.array([-1]), domain="ai.onnx.ml"),
    case("TensorScatter", normal(2, 3, 2), normal(2, 1, 2), np.array([-1, 0]), opset=24),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), REJECTED)
def test_what_onnxruntime_rejects_gives_no_numbers(op_type, inputs, options):
    _, (model, fed) = both_ways(op_type, inputs, **options)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run_onnx(model, *fed)
    for run in forms(model):
        with pytest.raises(Exception, match=r"[Oo]ut of|negative|more than|add up|invalid ind"):
            run(*fed)


@pytest.mark.parametrize("size", ["Div(rows, two)", "Mod(rows, one)", "Sub(rows, one)", "Shape(other)"])
def test_a_size_that_is_zero_only_at_run_time_copies_the_inputs(size):
    text = f"""g (float[n, 4] x, float[m] other) => (y) {{
        rows = Shape<end = 1>(x) size = {size}
        shape = Concat<axis = 0>(size, rest) y = Reshape(x, shape) }}"""
    model = parse(text, one=[1], two=[2], rest=[-1])
    check_everywhere(model, [normal(1, 4), normal(0)], [normal(2, 4), normal(4)])


def squeezing(rest):
    text = f"g (float[n, 1, t] x) => (y) {{ s = Squeeze(x) {rest} }}"
    return parse(text, w=normal(3, 2), flat=[-1], first=[0])


@pytest.mark.parametrize(
    "rest", ["y = Relu(s)", "y = Shape(s)", "again = Squeeze(x) both = Add(s, again) y = Reshape(both, flat)"]
)
def test_a_squeeze_without_axes_drops_a_dynamic_axis_that_is_one(rest):
    check_everywhere(squeezing(rest), *([normal(n, 1, t)] for n in (1, 2) for t in (1, 3)))


def test_a_rank_that_the_rest_of_the_graph_cannot_take_stops_the_module():
    model = squeezing("row = Unsqueeze(s, first) y = Gemm(row, w)")
    check_everywhere(model, [normal(1, 1, 3)], [normal(3, 1, 1)])
    with pytest.raises(RuntimeError, match="a branch that cannot run: Gemm at 'y'"):
        bridge.to_torch(model)(normal(2, 1, 3))


def test_both_ranks_share_their_weights_and_compile():
    module = bridge.to_torch(squeezing("y = MatMul(s, w)"), shapes={"x": (None, 1, 3)})
    assert [weight.shape for weight in module.parameters()] == [(2, 3)]
    compiled = torch.compile(module, fullgraph=True, backend="eager", dynamic=True)
    for x in (normal(1, 1, 3), normal(4, 1, 3)):
        assert_same(outputs_of(compiled, torch.from_numpy(x)), [np.squeeze(x) @ normal(3, 2)])
        assert_gradients(module, [x])


def loop(outputs, start, body, count="count", suffix=""):
    """`body` makes `next` and `row` from `v`, each with the suffix."""
    i, go, v, on, following, row = (name + suffix for name in ("i", "go", "v", "on", "next", "row"))
    ports = f"(int64 {i}, bool {go}, {v}) => (bool {on}, {following}, {row})"
    return f"{outputs} = Loop({count}, yes, {start}) <body = b {ports} {{ {on} = Identity({go}) {body} }}>"


@pytest.mark.parametrize("stored", [False, True])
def test_a_loop_of_no_steps_keeps_its_input_and_its_stacks_sizes(stored):
    nodes = loop("last, rows", "x", "next = Tanh(v) row = Neg(next)")
    inputs = "float[n, 3] x" if stored else "float[n, 3] x, int64 count"
    model = parse(f"g ({inputs}) => (last, rows) {{ {nodes} }}", yes=True, **({"count": 0} if stored else {}))
    wanted = [X, np.zeros((0, 2, 3), np.float32)]
    check_everywhere(model, [X] if stored else [X, np.array(0)], expected=lambda *_: wanted)


def test_a_loop_collects_scalars_until_a_condition():
    text = """g (float x, bool start) => (rows) {
        last, rows = Loop("", start, x) <body = b (int64 i, bool go, float v)
                                          => (bool on, float next, float row) {
            next = Add(v, v) on = Less(next, limit) row = Identity(v) }> }"""
    calls = ([np.array(x, np.float32), np.array(start)] for x, start in ((1, True), (30, True), (1, False)))
    check_everywhere(parse(text, limit=np.float32(20)), *calls)


def test_rows_that_nothing_reads_are_not_stacked():
    inner = loop("next, row", "v", "next2 = Concat<axis = 0>(v2, v2) row2 = Neg(v2)", suffix="2")
    model = parse(f"g (float[n, 3] x) => (y) {{ {loop('y, unused', 'x', inner)} }}", yes=True, count=2)
    check_everywhere(model, [X], expected=lambda _, x: [np.tile(x, (16, 1))])
    assert count_calls(bridge.to_torch(model), torch.neg) == 0


def test_an_inner_loop_may_stack_rows_whose_sizes_only_the_outer_graph_knows():
    inner = loop("last, rows", "twice", "next2 = Neg(v2) row2 = Abs(v2)", suffix="2")
    outer = loop("y, sums", "x", f"{inner} next = Neg(v) row = ReduceSum<keepdims = 0>(rows)")
    text = f"g (float[n, 3] x) => (y, sums) {{ twice = Concat<axis = 1>(x, x) {outer} }}"
    check_everywhere(parse(text, yes=True, count=3), [X], [X[:1]])


def test_an_exported_sum_of_int64_keeps_every_digit():
    exported = bridge.to_onnx(bridge.to_torch(parse("g (int64[n, 2] x) => (y) { y = ReduceSum(x) }")))
    for x in (np.array([[2**60 + 1, 3], [-5, 2**57 + 1]]), np.zeros((0, 2), np.int64)):
        assert run_onnx(exported, x)[0].tolist() == [[x.sum()]]
