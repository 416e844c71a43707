"""The less common ops against a runtime. The official cases have fixed sizes only, and these do not."""

import numpy as np
import onnx.parser
import pytest
import torch
from onnx import TensorProto

import bridge
from bridge.frontends.onnx import op_counts
from tests.helpers import assert_same, count_calls, exported_onnx, outputs_of, run_onnx
from tests.onnx_models import Stored, case, check, check_model, ints, normal, one_node, parse, run_reference

X, IMAGE, SIGNAL = normal(2, 3, 4), normal(2, 4, 7, 6), normal(2, 50, 1)
Q, K, V = normal(2, 4, 3, 8), normal(2, 2, 5, 8, seed=1), normal(2, 2, 5, 6)
TOKENS = np.random.default_rng(0).integers(0, 3, (4, 9))
BOXES, SCORES = np.abs(normal(2, 30, 4)), normal(2, 3, 30)
ROIS = np.array([[0, 0, 5, 6], [-3, 1, 2.5, 9], [2, 2, 2, 2], [1.2, 0.4, 2, 1]], np.float32)
HUGE = np.array([2**64 - 1, 2**63, 2**63 + 5, 7, 2**62 + 3], np.uint64)
DIVISORS = np.array([3, 2**63 + 1, 2**63, 2**64 - 2, 1], np.uint64)


def number(value, dtype=np.float32):
    return Stored(value, dtype)


def by_numpy(function):
    return {"expected": lambda _, *inputs: [function(*inputs)]}


def packed(name, size, values=32):
    """Bytes below 64 keep every float16 scale finite."""
    data = np.random.default_rng(size).integers(0, 256, (6, size)).astype(np.uint8)
    data[:, [81, 83] if name == "q2_k" else [1, 3] if name.endswith("_1") else [0, 1]] %= 64
    options = {"format": f"gguf:{name}", "shape": [3, 2 * values], "opset": 29, "expected": run_reference}
    return case("DequantizePacked", data.ravel(), **options)


CASES = [
    case("Attention", Q, K, V, opset=23, is_causal=1),
    case("Attention", Q, K, V, normal(3, 5) > -0.5, opset=23, scale=0.3),
    case("Attention", Q, K, V, normal(3, 10), K + 1, V - 1, opset=23, outputs=3, is_causal=1),
    case("Attention", Q, K, V, opset=23, softcap=1.5),
    case("Attention", normal(2, 3, 16), X, X, opset=23, q_num_heads=4, kv_num_heads=1),
    case("RotaryEmbedding", Q, normal(9, 4), normal(9, 4, seed=1), TOKENS[:2, :3], opset=23, interleaved=1),
    case("DFT", SIGNAL, number(64, np.int64), opset=17, onesided=1, dynamic={0, 1}, atol=1e-4),
    case("DFT", normal(2, 5, 6, 2), None, number(1, np.int64), opset=20, inverse=1, dynamic={0, 1, 2}),
    case("STFT", SIGNAL, number(7, np.int64), Stored(normal(16)), dynamic={0, 1}, atol=1e-4),
    case(
        "STFT", SIGNAL, number(7, np.int64), None, number(16, np.int64), onesided=0, dynamic={0, 1}, atol=1e-4
    ),
    case("MelWeightMatrix", *(number(n, np.int64) for n in (40, 512, 16000)), number(20), number(7600)),
    *(case(f"{name}Window", np.array(12), periodic=0) for name in ("Hann", "Hamming", "Blackman")),
    case("GridSample", IMAGE, normal(2, 3, 5, 2), mode="bicubic", padding_mode="border"),
    case("GridSample", IMAGE, normal(2, 3, 5, 2) * 2, padding_mode="reflection", align_corners=1),
    case(
        "DeformConv",
        IMAGE,
        Stored(normal(6, 2, 3, 2)),
        normal(2, 24, 4, 5),
        Stored(normal(6)),
        normal(2, 12, 4, 5),
        opset=19,
        group=2,
        offset_group=2,
        strides=[2, 1],
        pads=[1, 0, 1, 0],
    ),
    *(
        case("RoiAlign", IMAGE, ROIS, np.array([1, 0, 0, 1]), output_height=2, output_width=3, **options)
        for options in ({}, {"mode": "max", "sampling_ratio": 1}, {"opset": 10, "spatial_scale": 0.5})
    ),
    case("Col2Im", normal(2, 12, 20), ints(5, 7), ints(2, 3), pads=[0, 1, 0, 1], dilations=[1, 2]),
    case("MaxUnpool", X, np.arange(24).reshape(2, 3, 4) * 2, kernel_shape=[2], strides=[2]),
    case("NonMaxSuppression", BOXES, SCORES, ints(7), number([0.2]), number([0.1])),
    case("NonMaxSuppression", BOXES, SCORES, ints(2**62), number([0.1]), center_point_box=1),
    case("NonMaxSuppression", BOXES[:, :0], SCORES[..., :0], ints(3), number([0.5])),
    case("Unique", TOKENS, outputs=4, sorted=0),
    case("Unique", TOKENS[:2], outputs=4, axis=1, dynamic={1}),
    case("Unique", TOKENS[:0], outputs=4),
    case(
        "TfIdfVectorizer",
        TOKENS,
        mode="TF",
        min_gram_length=1,
        max_gram_length=2,
        max_skip_count=2,
        ngram_counts=[0, 2],
        ngram_indexes=[3, 0, 1, 2],
        pool_int64s=[0, 2, 1, 1, 2, 0],
    ),
    case(
        "TfIdfVectorizer",
        TOKENS,
        mode="TFIDF",
        min_gram_length=1,
        max_gram_length=1,
        max_skip_count=0,
        ngram_counts=[0],
        ngram_indexes=[1, 0],
        pool_int64s=[0, 2],
        weights=[0.5, 3.0],
    ),
    case("Compress", X, np.array([True, False, True]), axis=2),
    case("EyeLike", X[0], k=1, dtype=TensorProto.INT32),
    case("Det", normal(2, 3, 3)),
    case("CenterCropPad", X, ints(5, 2), axes=[1, 2]),
    case("TensorScatter", K, K[:, :, :2] + 1, np.array([4, 1]), opset=24, mode="circular"),
    case("SoftmaxCrossEntropyLoss", X, TOKENS[:2, :4], ignore_index=1),
    case(
        "Pad",
        X,
        np.array([0, 0, -5, 0, 1, 3]),
        number(2),
        **by_numpy(lambda *_: np.full((2, 4, 2), 2, np.float32)),
    ),
    case(
        "ScatterND",
        X,
        np.zeros((2, 0), np.int64),
        normal(2, 2, 3, 4),
        reduction="add",
        **by_numpy(lambda x, _, u: x + u.sum(0)),
    ),
    case("Div", HUGE, DIVISORS, **by_numpy(np.floor_divide)),
    case("Mod", HUGE, DIVISORS, **by_numpy(np.mod)),
    case("Less", HUGE, DIVISORS, **by_numpy(np.less)),
    case("Max", HUGE, DIVISORS, **by_numpy(np.maximum)),
    case(
        "BitShift", HUGE, np.array([0, 1, 63, 2, 9], np.uint64), direction="RIGHT", **by_numpy(np.right_shift)
    ),
    *(
        packed(name, size)
        for name, size in (("q4_0", 18), ("q4_1", 20), ("q5_0", 22), ("q5_1", 24), ("q8_0", 34))
    ),
    *(packed("iq4_nl", 18), packed("mxfp4", 17), packed("q2_k", 84, 256)),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_op(op_type, inputs, options):
    check(op_type, *inputs, **options)


def test_attention_is_one_call():
    module = bridge.to_torch(one_node("Attention", [Q, K, V], opset=23, is_causal=1))
    assert count_calls(module, torch.nn.functional.scaled_dot_product_attention) == 1


@pytest.mark.parametrize(
    ("op_type", "options"),
    [
        ("LRN", {"size": 3}),
        ("LpNormalization", {}),
        ("LpPool", {"kernel_shape": [2, 2]}),
        ("GlobalLpPool", {}),
        ("MeanVarianceNormalization", {}),
        ("ReduceL2", {}),
    ],
)
def test_half_precision_does_not_overflow_on_the_way(op_type, options):
    x = (IMAGE * 300).astype(np.float16)
    (wanted,) = run_onnx(one_node(op_type, [IMAGE], **options), x.astype(np.float32))
    module = bridge.to_torch(one_node(op_type, [x], **options))
    assert_same(outputs_of(module, x), [wanted.astype(np.float16)], rtol=1e-3)


def test_log_softmax_keeps_its_gradient():
    module = bridge.to_torch(one_node("LogSoftmax", [X])).double()
    x = torch.from_numpy(X * 4).double().requires_grad_()
    assert torch.autograd.gradcheck(module, x)


def test_random_values_have_their_distribution_and_differ_between_nodes():
    text = """g (float[n] x) => (a, b, c) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        c = RandomUniform<shape = [10000], low = -1.0, high = 3.0>() }"""
    module = bridge.to_torch(parse(text))
    for converted in (module, bridge.to_torch(exported_onnx(module))):
        a, b, c = outputs_of(converted, normal(10000))
        assert np.allclose(
            [a.mean(), a.std(), c.min(), c.max(), np.corrcoef(a, b)[0, 1]], [3, 2, -1, 3, 0], atol=0.1
        )


FUNCTIONS = """<ir_version: 10, opset_import: ["": 18, "local": 1]>
g (float[n, 3] x, bool c) => (float[n, 3] y, float[n, 3] z) {
    y = local.Outer<slope = 0.3>(x, c)
    z = local.Leaky(x) }
<domain: "local", opset_import: ["": 18, "local": 1]>
Outer <slope> (x, c) => (y) {
    top = Constant<value_float = 0.5>()
    y = If(c) <then_branch = a () => (float[n, 3] t) { t = local.Leaky<alpha: float = @slope>(x, top) },
               else_branch = b () => (float[n, 3] e) { e = local.Leaky(x) }> }
<domain: "local", opset_import: ["": 18]>
Leaky <alpha: float = 0.7> (x, top) => (y) {
    z = LeakyRelu<alpha: float = @alpha>(x)
    y = Clip(z, "", top) }"""


def test_local_functions_with_attributes_defaults_and_inputs_left_out():
    def leaky(x, alpha):
        return np.where(x > 0, x, x * np.float32(alpha))

    def expected(_, x, c):
        return [np.minimum(leaky(x, 0.3), np.float32(0.5)) if c else leaky(x, 0.7), leaky(x, 0.7)]

    calls = ([normal(n, 3), np.array(c)] for n, c in ((4, True), (2, False)))
    check_model(onnx.parser.parse_model(FUNCTIONS), *calls, expected=expected)


@pytest.mark.parametrize(
    ("node", "error"), [("Frob(x)", "Frob at 'z/z': the op is not"), ("local.Leaky(x)", "calls itself")]
)
def test_a_problem_in_a_function_names_the_call(node, error):
    text = FUNCTIONS.replace("LeakyRelu<alpha: float = @alpha>(x)", node).replace(
        "local.Outer<slope = 0.3>(x, c)", "Neg(x)"
    )
    with pytest.raises(bridge.BridgeError, match=error):
        bridge.to_torch(onnx.parser.parse_model(text))


def test_ops_are_counted_in_subgraphs_and_functions_too():
    counts = op_counts(onnx.parser.parse_model(FUNCTIONS).SerializeToString())
    assert counts == {"local.Outer": 1, "local.Leaky": 3, "Constant": 1, "If": 1, "LeakyRelu": 1, "Clip": 1}
