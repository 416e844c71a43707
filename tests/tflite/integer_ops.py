"""One-op full-integer models with seeded grids and weights."""

import numpy as np

from tests.tflite.models import NONE, RELU, RELU6, RELU_N1_TO_1, SAME, VALID, ints, new_model, options

IMAGE = (2, 7, 6, 8)
ALL, NARROW, SIGNED = ("int8", "uint8", "int16"), ("int8", "uint8"), ("int8", "int16")


class Model:
    def __init__(self, dtype, seed):
        self.graph, self.dtype, self.limits = new_model(), dtype, np.iinfo(dtype)
        self.random, self.inputs, self.seed = np.random.default_rng(seed), [], seed

    def choice(self, *choices):
        return choices[self.random.integers(len(choices))]

    def grid(self, reach, dtype=None):
        """For real numbers within about `reach`."""
        limits = np.iinfo(dtype or self.dtype)
        zero = 0 if limits.bits == 16 else int(self.random.integers(60, 200)) + limits.min
        return {"scale": np.float32(self.random.uniform(1.5, 3) * reach / 2**limits.bits), "zero": zero}

    def unit(self, signed=False):
        if self.dtype == "int16":
            return {"scale": 2.0**-15, "zero": 0}
        return {"scale": 2.0 ** (signed - 8), "zero": self.limits.min + 128 * signed}

    def integers(self, shape, lowest=None):
        lowest = self.limits.min if lowest is None else lowest
        return self.random.integers(lowest, self.limits.max, shape, self.dtype, endpoint=True)

    def input(self, shape=IMAGE, above=None, **grid):
        """All of it is at least `above` steps over its zero point."""
        self.last = grid or self.grid(4)
        self.inputs.append(self.integers(shape, None if above is None else self.last["zero"] + above))
        return self.graph.input(self.dtype, (None, *shape[1:]), **self.last)

    def every(self, above=None):
        x = self.input((1, 2**self.limits.bits))
        lowest = self.limits.min if above is None else self.last["zero"] + above
        self.inputs[-1] = (
            np.arange(self.limits.min, self.limits.max + 1).clip(lowest).astype(self.dtype)[None]
        )
        return x

    def constant(self, *shape, dtype=None):
        return self.graph.constant(self.integers(shape).astype(dtype or self.dtype), **self.grid(2, dtype))

    def op(self, name, inputs, table=None, reach=4, dtype=None, **grid):
        out = self.graph.tensor(dtype or self.dtype, **grid or self.grid(reach, dtype))
        return self.graph.op(name, inputs, table, out)

    def activation(self):
        return {"fusedActivationFunction": self.choice(NONE, NONE, RELU, RELU6, RELU_N1_TO_1)}

    def weights(self, shape, axis, per_channel=True, biases=(np.int64, np.int32)):
        """And the bias, for the last input. One of its numbers is too large for float32."""
        count = shape[axis] if per_channel and self.dtype != "uint8" else 1
        scale = np.float32(self.random.uniform(0.5, 2, count) * 0.01 * (shape[axis] / np.prod(shape)) ** 0.5)
        values, zero = self.random.integers(-127, 128, shape), 120 * (self.dtype == "uint8")
        values = (values + 128).astype(np.uint8) if zero else values.astype(np.int8)
        units = scale * self.last["scale"]
        bias = np.round(self.random.normal(size=shape[axis]) / units)
        bias[0] = bias[0] if self.dtype != "int16" else 2**25 + 1
        bias = bias.astype(self.choice(*biases) if self.dtype == "int16" else np.int32)
        return self.graph.constant(values, scale=scale, zero=zero, axis=axis), self.graph.constant(
            bias, scale=units
        )

    def window(self, dilated=False):
        fields = {
            "padding": self.choice(SAME, VALID),
            "strideH": self.choice(1, 2),
            "strideW": self.choice(1, 2, 3),
        }
        return fields | ({"dilationHFactor": self.choice(1, 2)} if dilated else {})


def fully_connected(m):
    x, (weight, bias) = m.input(), m.weights((9, 8), 0, m.seed % 2)
    table = options("FullyConnected", keepNumDims=m.choice(False, True), **m.activation())
    return m.op("FULLY_CONNECTED", [x, weight, m.choice(bias, bias, None)], table)


def conv(m):
    x, table = m.input(), options("Conv2D", **m.window(True), **m.activation())
    groups = 1 if m.dtype == "uint8" else m.choice(1, 1, 2)
    return m.op("CONV_2D", [x, *m.weights((6, 3, m.choice(1, 2, 3), 8 // groups), 0, m.seed % 3)], table)


def depthwise(m):
    x, times = m.input(), m.choice(1, 2)
    table = options("DepthwiseConv2D", depthMultiplier=times, **m.window(True), **m.activation())
    weight, bias = m.weights((1, 3, 3, 8 * times), 3, biases=[np.int64])
    return m.op("DEPTHWISE_CONV_2D", [x, weight, bias], table)


def transposed_conv(m):
    x, (weight, bias), padding = m.input(), m.weights((5, 3, 3, 8), 0), m.choice(SAME, VALID)
    table = options("TransposeConv", padding=padding, strideH=2, strideW=2, **m.activation())
    return m.op("TRANSPOSE_CONV", [ints(2, 14 + padding, 12 + padding, 5), weight, x, bias], table)


def batch_matmul(m):
    adjoint = {"adjX": m.choice(False, True), "adjY": m.choice(False, True)}
    other = m.input((2, 1, 8, 8)) if m.seed % 2 else m.constant(8, 8)
    return m.op("BATCH_MATMUL", [m.input((2, 3, 8, 8)), other], options("BatchMatMul", **adjoint), reach=30)


def binary(name, table=None, reach=7):
    def build(m):
        other = m.input() if m.seed % 2 else m.constant(8)
        return m.op(name, [m.input(), other], table and options(table, **m.activation()), reach)

    return build


def powers_of_two(m):
    a, b = m.input(scale=2.0**-12, zero=0), m.input(scale=2.0**-14, zero=0)
    name = m.choice("Add", "Sub")
    return m.op(name.upper(), [a, b], options(name, potScaleInt16=m.seed % 2 == 0), scale=2.0**-12, zero=0)


def unary(name, table=None, above=None, reach=4):
    return lambda m: m.op(name, [m.every(above)], table, reach)


def reduction(name, reach, *choices):
    def build(m):
        return m.op(
            name, [m.input(), m.choice(*choices)], options("Reducer", keepDims=m.choice(False, True)), reach
        )

    return build


def pool(name):
    def build(m):
        table = options("Pool2D", filterHeight=m.choice(2, 3), filterWidth=2, **m.window(), **m.activation())
        return m.op(name, [m.input()], table, **m.last)

    return build


def resize(name):
    def build(m):
        alignment = [{}, {"alignCorners": True}, {"halfPixelCenters": True}][m.seed % 3]
        table = options(name.title().replace("_", ""), **alignment)
        return m.op(name, [m.input(), ints(m.choice(3, 11, 14), m.choice(1, 9, 12))], table, **m.last)

    return build


def requantize(m):
    targets = {"int8": ALL, "uint8": NARROW, "int16": SIGNED}[m.dtype]
    return m.op("QUANTIZE", [m.every()], dtype=targets[m.seed % len(targets)])


def softmax(m):
    x, table = (
        m.input((40, m.choice(3, 50)), **m.grid(m.choice(2, 10, 40))),
        options("Softmax", beta=m.choice(1, 0.7)),
    )
    return m.op("SOFTMAX", [x], table, **m.unit())


def concatenation(m):
    parts = [m.input(), m.input(**m.last if m.dtype == "int8" else {})]
    return m.op("CONCATENATION", parts, options("Concatenation", axis=3), **m.last)


def comparison(m):
    name = ("EQUAL", "LESS", "NOT_EQUAL", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")[m.seed % 6]
    return m.graph.op(name, [m.input(**m.grid(0.1)), m.input(**m.grid(0.1))], out="bool")


def float_ends(m):
    grid = m.grid(4) | {"scale": m.choice(np.float32(0.03), 2.0**-5)}
    m.inputs.append(np.arange(-600, 600, dtype=np.float32)[None] / 4 * np.float32(grid["scale"]))
    q = m.op("QUANTIZE", [m.graph.input(shape=(None, 1200))], **grid)
    return m.graph.op("DEQUANTIZE", [m.op("RELU", [q])])


def svdf(m):
    x, graph, rank = m.input((2, 8)), m.graph, m.choice(1, 2)
    features = graph.constant(m.integers((6, 8), -127), scale=0.004)
    times = graph.constant(m.random.integers(-3000, 3000, (6, 3), np.int16), scale=1e-4)
    bias = graph.constant(m.random.integers(-(10**7), 10**7, 6 // rank, np.int32), scale=3e-8)
    state = graph.tensor("int16", (2, 18), scale=3e-4, variable=True)
    table = options("SVDF", rank=rank, fusedActivationFunction=RELU)
    graph.packed.tensors[x.index].shape, graph.packed.tensors[x.index].shapeSignature = [2, 8], None
    return m.op("SVDF", [x, features, times, bias, state], table, reach=2)


OPS = {
    "FULLY_CONNECTED": (ALL, fully_connected),
    "CONV_2D": (ALL, conv),
    "DEPTHWISE_CONV_2D": (ALL, depthwise),
    "TRANSPOSE_CONV": (ALL, transposed_conv),
    "BATCH_MATMUL": (SIGNED, batch_matmul),
    "SVDF": (["int8"], svdf),
    **{name.upper(): (ALL, binary(name.upper(), name)) for name in ("Add", "Sub", "Mul")},
    "powers of two": (["int16"], powers_of_two),
    "DIV": (ALL, lambda m: m.op("DIV", [m.input(), m.input(above=1)], options("Div"), reach=0.8)),
    "SQUARED_DIFFERENCE": (["int8"], binary("SQUARED_DIFFERENCE", reach=30)),
    "PRELU": (
        ALL,
        lambda m: m.op("PRELU", [m.input(), m.constant(1, 1, 8, dtype=m.dtype.replace("16", "8"))]),
    ),
    "MAXIMUM": (ALL, binary("MAXIMUM")),
    "comparison": (ALL, comparison),
    **{name: (ALL, unary(name)) for name in ("RELU", "RELU6")},
    **{name: (NARROW, unary(name)) for name in ("RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH")},
    **{name: (SIGNED, unary(name)) for name in ("ABS", "NEG", "LOG")},
    "EXP": (SIGNED, unary("EXP", reach=60)),
    "SQRT": (SIGNED, unary("SQRT", above=0, reach=2)),
    "RSQRT": (SIGNED, unary("RSQRT", above=0)),
    "ELU": (["int8"], unary("ELU")),
    "GELU": (ALL, lambda m: m.op("GELU", [m.every()], options("Gelu", approximate=m.seed % 2))),
    "LEAKY_RELU": (ALL, unary("LEAKY_RELU", options("LeakyRelu", alpha=0.2))),
    "LOGISTIC": (ALL, lambda m: m.op("LOGISTIC", [m.every()], **m.unit())),
    "TANH": (ALL, lambda m: m.op("TANH", [m.every()], **m.unit(signed=True))),
    "QUANTIZE": (ALL, requantize),
    "float ends": (ALL, float_ends),
    "SOFTMAX": (ALL, softmax),
    "LOG_SOFTMAX": (
        NARROW,
        lambda m: m.op("LOG_SOFTMAX", [m.input((90, 20))], scale=1 / 16, zero=m.limits.max),
    ),
    "L2_NORMALIZATION": (NARROW, lambda m: m.op("L2_NORMALIZATION", [m.input()], **m.unit(signed=True))),
    "MEAN": (ALL, reduction("MEAN", 2, ints(1, 2), ints(-1), ints(1))),
    "SUM": (ALL, reduction("SUM", 20, ints(1, 2), ints(-1))),
    "REDUCE_PROD": (SIGNED, reduction("REDUCE_PROD", 50, ints(2))),
    **{name: (ALL, pool(name)) for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    **{name: (ALL, resize(name)) for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")},
    "CONCATENATION": (ALL, concatenation),
    "PAD": (ALL, lambda m: m.op("PAD", [m.input(), ints([0, 0], [1, 2], [0, 1], [0, 0])], **m.last)),
    "TRANSPOSE": (ALL, lambda m: m.op("TRANSPOSE", [m.input(), ints(0, 2, 3, 1)], **m.last)),
    "ARG_MAX": (
        NARROW,
        lambda m: m.graph.op("ARG_MAX", [m.input(), ints(3)], options("ArgMax", outputType=2), "int32"),
    ),
}


def built(name, dtype, seed):
    """The file and its inputs."""
    m = Model(dtype, seed)
    return m.graph.returns(OPS[name][1](m)).pack(), m.inputs
