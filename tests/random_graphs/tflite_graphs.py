"""Random TFLite graphs."""

import numpy as np

from tests.random_graphs.drawing import Drawing, Tensor, need
from tests.tflite.models import SAME, VALID, ints, new_model, options


def _shape(dims):
    return [size if isinstance(size, int) else None for size in dims]


class TfliteDrawing(Drawing):
    KEEP_SHAPE = ("unary", "cumsum", "centre", "reverse", "positions")

    def model(self):
        self.graph = new_model()
        return self.graph.returns(*(x.ref for x in self.draw())).pack()

    def declare(self, dims):
        return self.graph.input(shape=_shape(dims))

    def op(self, name, *inputs, table=None, out="float32"):
        return self.graph.op(name, inputs, table, out)

    def subgraph(self, x, fill):
        """Its inputs are a counter, a limit and a tensor like `x`. `fill` returns its outputs."""
        outer, self.graph = self.graph, self.graph.subgraph()
        params = [self.graph.input("int32"), self.graph.input("int32"), Tensor(self.declare(x.dims), x.dims)]
        index, self.graph = self.graph.returns(*fill(*params)).index, outer
        return index

    def inner(self, x):
        return self.op("TANH", self.extended(x, self.KEEP_SHAPE).ref)

    def size(self, x, axis):
        shape = self.op("SHAPE", x.ref, table=options("Shape", outType=2), out="int32")
        bounds, table = map(ints, (axis, axis + 1, 1)), options("StridedSlice", shrinkAxisMask=1)
        return self.op("STRIDED_SLICE", shape, *bounds, table=table, out="int32")

    def packed(self, sizes):
        sizes = [np.int32(size) if isinstance(size, int) else size for size in sizes]
        return self.op("PACK", *sizes, table=options("Pack", valuesCount=len(sizes)), out="int32")

    def positive(self, x):
        return self.op("GREATER", x.ref, np.float32(0.3), out="bool")

    def step_unary(self, x):
        names = ["RELU", "RELU6", "TANH", "LOGISTIC", "NEG", "ABS", "HARD_SWISH", "ELU", "SIN"]
        return self.op(self.choice(names), x.ref), x.dims

    def step_binary(self, x):
        need(x.rank < 5)
        weights = self.floats(*(size if isinstance(size, int) else 1 for size in x.dims[self.flag() :]))
        operands = self.sample([x.ref, self.choice([self.partner(x).ref, weights])], 2)
        return self.op(self.choice(["ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"]), *operands), x.dims

    def step_where(self, x):
        need(x.rank < 5)
        out = self.graph.tensor(shape=_shape(x.dims))  # of single elements, it keeps the declared shape
        return self.op("SELECT_V2", self.positive(x), x.ref, self.partner(x).ref, out=out), x.dims

    def step_softmax(self, x):
        need(x.rank)
        return self.op("SOFTMAX", x.ref, table=options("Softmax", beta=1.0)), x.dims

    def step_cumsum(self, x):
        table = options("Cumsum", exclusive=self.flag(), reverse=self.flag())
        return self.op("CUMSUM", x.ref, np.int32(self.axis(x)), table=table), x.dims

    def step_centre(self, x):
        """A reduction of nothing, on which runtimes differ, is then broadcast to nothing."""
        name, table = self.choice(["MEAN", "REDUCE_MAX", "REDUCE_MIN"]), options("Reducer", keepDims=True)
        return self.op("SUB", x.ref, self.op(name, x.ref, ints(self.axis(x)), table=table)), x.dims

    def step_reverse(self, x):
        return self.op("REVERSE_V2", x.ref, ints(self.axis(x))), x.dims

    def step_positions(self, x):
        steps = self.op("RANGE", np.int32(0), self.size(x, axis := self.axis(x)), np.int32(1), out="int32")
        aligned = self.op("RESHAPE", self.op("CAST", steps), ints(-1, *[1] * (x.rank - 1 - axis)))
        return self.op("ADD", x.ref, aligned), x.dims

    def step_sum(self, x):
        axis, keep = self.axis(x), self.flag()
        return self.op("SUM", x.ref, ints(axis), table=options("Reducer", keepDims=keep)), x.but(
            axis, *[1] * keep
        )

    def step_any(self, x):
        axis, name = self.axis(x), self.choice(["REDUCE_ANY", "REDUCE_ALL"])
        found = self.op(name, self.positive(x), ints(axis), table=options("Reducer"), out="bool")
        return self.op("CAST", found), x.but(axis)

    def step_argmax(self, x):
        axis, table = self.axis(x), options("ArgMax", outputType=2)
        at = self.op("ARG_MAX", self.op("CAST", self.positive(x)), ints(axis), table=table, out="int32")
        return self.op("CAST", at), x.but(axis)

    def step_transpose(self, x):
        need(x.rank > 1)
        order = self.sample(range(x.rank), x.rank)
        return self.op("TRANSPOSE", x.ref, ints(*order)), [x.dims[axis] for axis in order]

    def step_concat(self, x):
        table = options("Concatenation", axis=(axis := self.axis(x)))
        joined = self.op("CONCATENATION", x.ref, self.partner(x, exactly=True).ref, table=table)
        return joined, x.but(axis, self.derived(lambda n: 2 * n, x.dims[axis]))

    def step_stack(self, x):
        table = options("Pack", valuesCount=2, axis=(axis := self.new_axis(x)))
        stack = self.op("PACK", x.ref, self.partner(x, exactly=True).ref, table=table)
        return stack, [*x.dims[:axis], 2, *x.dims[axis:]]

    def step_slice(self, x):
        axis, step = self.axis(x), self.choice([1, 1, 2, -1])
        start, end = self.choice([0, 1, -1, -2]), self.choice([1, 2, -1, 99 * step, 99 * step])
        bounds = ints(*[0] * axis, start), ints(*[0] * axis, end), ints(*[1] * axis, step)
        table = options("StridedSlice", beginMask=2**axis - 1, endMask=2**axis - 1)
        return self.op("STRIDED_SLICE", x.ref, *bounds, table=table), x.but(axis, self.fresh())

    def step_halve(self, x):
        half = self.op("FLOOR_DIV", self.size(x, axis := self.axis(x)), np.int32(2), out="int32")
        begin = self.packed([half if i == axis else 0 for i in range(x.rank)])
        return self.op("SLICE", x.ref, begin, ints(*[-1] * x.rank)), x.but(axis, self.fresh())

    def step_merge(self, x):
        need((axis := self.axis(x)) < x.rank - 1)
        sizes = [self.size(x, i) for i in range(x.rank)]
        sizes[axis : axis + 2] = [self.op("MUL", *sizes[axis : axis + 2], out="int32")]
        return self.op("RESHAPE", x.ref, self.packed(sizes)), [
            *x.dims[:axis],
            self.fresh(),
            *x.dims[axis + 2 :],
        ]

    def step_unsqueeze(self, x):
        axis = self.new_axis(x)
        return self.op("EXPAND_DIMS", x.ref, np.int32(axis)), [*x.dims[:axis], 1, *x.dims[axis:]]

    def step_squeeze(self, x):
        """The result tells which axes were left."""
        need(sum(isinstance(size, str) for size in x.dims) < 3 and "squeeze" not in self.steps)
        squeezed = self.op("SQUEEZE", x.ref, table=options("Squeeze", squeezeDims=[]))
        return self.op("CAST", self.op("SHAPE", squeezed, table=options("Shape", outType=2), out="int32")), [
            self.fresh()
        ]

    def step_expand(self, x):
        need(0 < x.rank < 4)
        sizes = [self.size(x, axis := self.axis(x)), *(self.size(x, i) for i in range(x.rank))]
        return self.op("BROADCAST_TO", x.ref, self.packed(sizes)), [x.dims[axis], *x.dims]

    def step_tile(self, x):
        axis = self.axis(x)
        return self.op("TILE", x.ref, ints(*(1 + (i == axis) for i in range(x.rank)))), x.but(
            axis, self.fresh()
        )

    def step_pad(self, x):
        axis, amounts = self.axis(x), np.zeros((x.rank, 2), np.int32)
        amounts[axis] = self.randint(0, 2), self.randint(0, 1)
        name, table = self.choice([("PAD", None), ("MIRROR_PAD", options("MirrorPad", mode=self.flag()))])
        return self.op(name, x.ref, amounts, table=table), x.but(axis, self.fresh())

    def step_gather(self, x):
        axis, indices = self.axis(x), np.int32(self.choice([0, [0, 0]]))
        return self.op("GATHER", x.ref, indices, table=options("Gather", axis=axis)), x.but(
            axis, *indices.shape
        )

    def step_top(self, x):
        need(x.rank)
        k = self.op("MINIMUM", self.size(x, x.rank - 1), np.int32(2), out="int32")
        return self.op("TOPK_V2", x.ref, k, out=["float32", "int32"])[0], [*x.dims[:-1], self.fresh()]

    def step_select(self, x):
        need(x.rank)
        return self.op("GATHER_ND", x.ref, self.op("WHERE", self.positive(x), out="int64")), [self.fresh()]

    def step_dense(self, x):
        need(x.rank and isinstance(x.dims[-1], int))
        weights, table = (
            [self.floats(3, x.dims[-1]), self.floats(3)],
            options("FullyConnected", keepNumDims=True),
        )
        return self.op("FULLY_CONNECTED", x.ref, *weights, table=table), [*x.dims[:-1], 3]

    def step_gram(self, x):
        need(x.rank > 1)
        product = self.op("BATCH_MATMUL", x.ref, x.ref, table=options("BatchMatMul", adjY=True))
        return self.op("TANH", product), [*x.dims[:-1], x.dims[-2]]

    def window(self, x, kind, padding, **more):
        need(x.rank == 4)
        return options(kind, padding=padding, strideH=1 + self.flag(), strideW=1 + self.flag(), **more)

    def step_pool(self, x):
        table = self.window(
            x, "Pool2D", self.choice([SAME, VALID]), filterHeight=2, filterWidth=2 + self.flag()
        )
        pooled = self.op(self.choice(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), x.ref, table=table)
        return pooled, [x.dims[0], self.fresh(), self.fresh(), x.dims[3]]

    def step_conv(self, x):
        table = self.window(x, "Conv2D", SAME)
        need(isinstance(x.dims[3], int))
        y = self.op("CONV_2D", x.ref, self.floats(2, 3, 2, x.dims[3]), self.floats(2), table=table)
        return y, [x.dims[0], self.fresh(), self.fresh(), 2]

    def step_branch(self, x):
        then, otherwise = (self.subgraph(x, lambda _, __, x: [self.inner(x)]) for _ in range(2))
        test = self.op(
            "GREATER", self.size(x, self.axis(x)) if x.rank else np.int32(2), np.int32(1), out="bool"
        )
        table = options("If", thenSubgraphIndex=then, elseSubgraphIndex=otherwise)
        return self.op("IF", test, np.int32(0), np.int32(0), x.ref, table=table), x.dims

    def step_loop(self, x):
        stride, limit = np.int32(1 + self.flag()), self.size(x, self.axis(x))  # a stride of 1 makes a scan
        test = self.subgraph(x, lambda i, n, _: [self.op("LESS", i, n, out="bool")])
        body = self.subgraph(x, lambda i, n, x: [self.op("ADD", i, stride, out="int32"), n, self.inner(x)])
        table = options("While", condSubgraphIndex=test, bodySubgraphIndex=body)
        return self.op("WHILE", np.int32(0), limit, x.ref, table=table, out=["int32", "int32", "float32"])[
            2
        ], x.dims
