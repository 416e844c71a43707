"""onnxruntime's own ops, against onnxruntime."""

import numpy as np
import pytest

from tests.onnx_models import Stored, case, check, normal

X, IMAGE, BIAS = normal(2, 5, 8), normal(2, 4, 7, 6), Stored(normal(8))
GAMMA, QKV = Stored(normal(8, seed=1)), [Stored(normal(8, 24) * 0.4), Stored(normal(24))]
MASK = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]], np.int32)
IDS = np.array([[3, 0, 6, 1, 1], [2, 2, 5, 4, 0]], np.int32)
RANDOM = np.random.default_rng(0)


def integers(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 256, shape).astype(dtype)


def scales(*shape):
    return Stored(np.abs(normal(*shape)) * 0.01 + 0.001 if shape else 0.02, np.float32)


def n_bits(bits, zeros):
    """K leaves the last of three blocks short."""
    zeros = {"packed": Stored(integers(6, -(-3 * bits // 8))), "float": Stored(normal(6, 3) + 8)}.get(zeros)
    weights = Stored(integers(6, 3, 2 * bits)), scales(6, 3), zeros, None, Stored(normal(6))
    return case("MatMulNBits", normal(2, 5, 40), *weights, K=40, N=6, bits=bits, block_size=16)


def attention(*inputs, **options):
    return case("Attention", X, *QKV, *inputs, num_heads=2, **options)


CASES = [
    case("FusedMatMul", X, normal(2, 5, 3), transA=1, alpha=0.5),
    case("FusedMatMul", IMAGE, normal(3, 4, 7, 6), transBatchA=1, transBatchB=1, transB=1),
    case("FusedMatMul", X, Stored(normal(3, 8)), transB=1),
    case(
        "FusedGemm", X[0], Stored(normal(8, 8)), BIAS, activation="LeakyRelu", activation_alpha=0.2, beta=2.0
    ),
    case(
        "FusedConv", IMAGE, Stored(normal(8, 4, 3, 3)), BIAS, activation="Clip", activation_params=[0.0, 6.0]
    ),
    case(
        "FusedConv",
        IMAGE,
        Stored(normal(4, 1, 1, 1)),
        None,
        IMAGE + 1,
        group=4,
        activation="HardSigmoid",
        activation_params=[0.3, 0.4],
    ),
    case("Gelu", X),
    case("BiasGelu", X, BIAS),
    case("FastGelu", X, BIAS),
    case("QuickGelu", X),
    case("SkipLayerNormalization", X, X[::-1], GAMMA, BIAS, Stored(normal(8, seed=2))),
    case("SkipSimplifiedLayerNormalization", X, X[::-1], GAMMA, epsilon=0.1),
    case("SimplifiedLayerNormalization", X, GAMMA, domain=""),
    case(
        "EmbedLayerNormalization",
        IDS,
        MASK,
        *(Stored(normal(n, 8)) for n in (7, 9, 2)),
        GAMMA,
        BIAS,
        np.sort(MASK)[:, ::-1].copy(),
        outputs=3,
    ),
    case(
        "QEmbedLayerNormalization",
        IDS,
        MASK,
        *(Stored(integers(*shape)) for shape in ((7, 8), (9, 8), (2, 8), (8,), (8,))),
        np.sort(MASK)[:, ::-1].copy(),
        *(Stored(0.01 * i, np.float32) for i in range(1, 6)),
        *(Stored(100 + i, np.uint8) for i in range(5)),
        outputs=2,
    ),
    attention(),
    attention(MASK, unidirectional=1),
    attention(MASK * 0, scale=0.1, mask_filter_value=-3.0),
    attention(np.array([3, 5], np.int32)),
    attention(np.array([3, 5, 1, 2], np.int32)),
    attention((normal(2, 5, 5) > -1).astype(np.int32), None, normal(1, 2, 5, 5)),
    attention(None, normal(2, 2, 2, 3, 4), unidirectional=1, outputs=2),
    attention(qkv_hidden_sizes=[6, 6, 12]),
    case("MultiHeadAttention", X[:, :3], X, X + 1, QKV[1], MASK, num_heads=2),
    case(
        "MultiHeadAttention",
        X,
        X,
        X,
        None,
        None,
        None,
        *[normal(2, 2, 3, 4)] * 2,
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    case(
        "QAttention",
        integers(2, 5, 8),
        Stored(integers(8, 24)),
        QKV[1],
        scales(),
        scales(24),
        MASK,
        Stored(120, np.uint8),
        Stored(integers(24)),
        num_heads=2,
        atol=1e-4,
    ),
    case(
        "MatMulIntegerToFloat",
        integers(2, 5, 8),
        Stored(integers(8, 8)),
        scales(),
        scales(8),
        Stored(9, np.uint8),
        Stored(integers(8)),
        BIAS,
    ),
    case(
        "DynamicQuantizeMatMul",
        X,
        Stored(integers(8, 8)),
        scales(8),
        Stored(integers(8)),
        BIAS,
        compute="int8",
    ),
    *(n_bits(4, zeros) for zeros in (None, "packed", "float")),
    n_bits(8, "packed"),
    n_bits(2, None),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_op(op_type, inputs, options):
    check(op_type, *inputs, **{"domain": "com.microsoft"} | options)
