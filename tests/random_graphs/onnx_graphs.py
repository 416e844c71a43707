"""Random ONNX graphs."""

import operator

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.onnx_models import model_of
from tests.random_graphs.drawing import Drawing, Tensor, need

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def _port(name, dims=None, dtype=FLOAT):
    return helper.make_tensor_value_info(name, dtype, dims)


class OnnxDrawing(Drawing):
    KEEP_SHAPE = ("unary", "binary", "where", "softmax", "cumsum", "centre", "positions", "branch", "loop")

    def model(self):
        self._inputs, self._nodes, self._stored, self._depth = [], [], [], 0
        outputs = [_port(self.op("Identity", x.ref)) for x in self.draw()]
        return model_of(helper.make_graph(self._nodes, "random", self._inputs, outputs, self._stored), 19)

    def declare(self, dims):
        self._inputs.append(_port(self.fresh(), dims))
        return self._inputs[-1].name

    def op(self, op_type, *inputs, outputs=None, **attributes):
        names = [x if isinstance(x, str) else self.fresh() for x in inputs]
        for name, x in zip(names, inputs, strict=True):
            self._stored += [] if isinstance(x, str) else [numpy_helper.from_array(np.asarray(x), name)]
        results = [self.fresh() for _ in range(outputs or 1)]
        self._nodes.append(helper.make_node(op_type, names, results, **attributes))
        return results if outputs else results[0]

    def body(self, inputs, fill):
        """`fill()` adds the nodes, and returns the outputs."""
        need(self._depth < 2)
        outer, self._nodes, self._depth = self._nodes, [], self._depth + 1
        outputs = fill()
        nodes, self._nodes, self._depth = self._nodes, outer, self._depth - 1
        return helper.make_graph(nodes, self.fresh(), inputs, outputs)

    def inner(self, x):
        """`x` after a few steps that keep its shape and its range."""
        for _ in range(self.randint(1, 2)):
            x = self.extended(x, self.KEEP_SHAPE)
        return self.op("Tanh", x.ref)

    def size(self, x, axis):
        return self.op("Shape", x.ref, start=axis, end=axis + 1)

    def total(self, name):
        return self.op("ReduceSum", name, keepdims=0)

    def step_unary(self, x):
        names = ["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Softplus", "Erf", "HardSwish", "Elu", "Sin"]
        return self.op(self.choice(names), x.ref), x.dims

    def step_binary(self, x):
        weights = self.floats(*(size if isinstance(size, int) else 1 for size in x.dims[self.flag() :]))
        operands = self.sample([x.ref, self.choice([self.partner(x).ref, weights])], 2)
        return self.op(self.choice(["Add", "Sub", "Mul", "Max", "Min", "Mean"]), *operands), x.dims

    def step_where(self, x):
        return self.op(
            "Where", self.op("Greater", x.ref, np.float32(0.3)), x.ref, self.partner(x).ref
        ), x.dims

    def step_softmax(self, x):
        return self.op(self.choice(["Softmax", "LogSoftmax"]), x.ref, axis=self.axis(x)), x.dims

    def step_cumsum(self, x):
        return self.op("CumSum", x.ref, self.axis(x), exclusive=self.flag(), reverse=self.flag()), x.dims

    def step_centre(self, x):
        """A reduction of nothing, on which runtimes differ, is then broadcast to nothing."""
        name = self.choice(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceLogSumExp"])
        return self.op("Sub", x.ref, self.op(name, x.ref, [self.axis(x)])), x.dims

    def step_positions(self, x):
        count = self.op("Squeeze", self.size(x, axis := self.axis(x)), [0])
        steps = self.op("Cast", self.op("Range", 0, count, 1), to=FLOAT)
        return self.op("Add", x.ref, self.op("Reshape", steps, [-1] + [1] * (x.rank - 1 - axis))), x.dims

    def step_reduce(self, x):
        axis, keep = self.axis(x), self.flag()
        name = self.choice(["ReduceSum", "ReduceL1", "ReduceL2", "ReduceMax"])
        return self.op("Relu", self.op(name, x.ref, [axis], keepdims=keep)), x.but(axis, *[1] * keep)

    def step_any(self, x):
        axis, flags = (
            self.axis(x),
            self.op("Cast", self.op("Greater", x.ref, np.float32(0.3)), to=TensorProto.INT32),
        )
        found = self.op("Greater", self.op("ReduceMax", flags, [axis]), np.int32(0))
        return self.op("Cast", found, to=FLOAT), x.but(axis, 1)

    def step_transpose(self, x):
        need(x.rank > 1)
        order = self.sample(range(x.rank), x.rank)
        return self.op("Transpose", x.ref, perm=order), [x.dims[axis] for axis in order]

    def step_concat(self, x):
        axis = self.axis(x)
        joined = self.op("Concat", x.ref, self.partner(x, exactly=True).ref, axis=axis)
        return joined, x.but(axis, self.derived(lambda n: 2 * n, x.dims[axis]))

    def step_slice(self, x):
        axis, step = self.axis(x), self.choice([1, 1, 2, -1])
        start, end = self.choice([0, 1, -1, -2]), self.choice([1, 2, -1, 99 * step, 99 * step])
        return self.op("Slice", x.ref, [start], [end], [axis], [step]), x.but(axis, self.fresh())

    def step_halve(self, x):
        half = self.op("Div", self.size(x, axis := self.axis(x)), [2])
        parts = self.op("Concat", half, self.op("Sub", self.size(x, axis), half), axis=0)
        return self.choice(self.op("Split", x.ref, parts, axis=axis, outputs=2)), x.but(axis, self.fresh())

    def step_merge(self, x):
        need((axis := self.axis(x)) < x.rank - 1)
        sizes = [self.size(x, i) for i in range(x.rank)]
        sizes[axis : axis + 2] = [self.op("Mul", *sizes[axis : axis + 2])]
        dims = [*x.dims[:axis], self.derived(operator.mul, *x.dims[axis : axis + 2]), *x.dims[axis + 2 :]]
        return self.op("Reshape", x.ref, self.op("Concat", *sizes, axis=0), allowzero=1), dims

    def step_regroup(self, x):
        """Its first size may be a computed zero, which copies the input's."""
        need(x.rank)
        shape = self.op("Concat", self.op("Div", self.size(x, 0), [self.randint(2, 3)]), [-1], axis=0)
        return self.op("Reshape", x.ref, shape), [self.fresh(), self.fresh()]

    def step_flatten(self, x):
        return self.op("Flatten", x.ref, axis=self.axis(x)), [self.fresh(), self.fresh()]

    def step_unsqueeze(self, x):
        axis = self.new_axis(x)
        return self.op("Unsqueeze", x.ref, [axis]), [*x.dims[:axis], 1, *x.dims[axis:]]

    def step_squeeze(self, x):
        """The result tells which axes were left."""
        need(sum(isinstance(size, str) for size in x.dims) < 3 and "squeeze" not in self.steps)
        sizes = self.op("Cast", self.op("Shape", self.op("Squeeze", x.ref)), to=FLOAT)
        return self.op("Concat", sizes, self.op("Unsqueeze", self.total(x.ref), [0]), axis=0), [self.fresh()]

    def step_expand(self, x):
        need(x.rank < 4 and x.rank)
        shape = self.op("Concat", self.size(x, axis := self.axis(x)), [1] * x.rank, axis=0)
        return self.op("Expand", x.ref, shape), [x.dims[axis], *x.dims]

    def step_tile(self, x):
        axis = self.axis(x)
        return self.op("Tile", x.ref, [1 + (i == axis) for i in range(x.rank)]), x.but(axis, self.fresh())

    def step_pad(self, x):
        axis, mode = self.axis(x), self.choice(["constant", "constant", "edge", "reflect", "wrap"])
        pads = [self.randint(-(mode == "constant"), 3), self.randint(0, 1)]
        return self.op("Pad", x.ref, pads, np.float32(0.5), [axis], mode=mode), x.but(axis, self.fresh())

    def step_gather(self, x):
        axis, indices = self.axis(x), self.choice([0, -1, [0, -1, 0], [[-1], [0]]])
        need(x.rank < 5)
        return self.op("Gather", x.ref, indices, axis=axis), x.but(axis, *np.shape(indices))

    def step_pick(self, x):
        at = self.op(self.choice(["ArgMax", "ArgMin"]), x.ref, axis=(axis := self.axis(x)))
        return self.op("GatherElements", x.ref, at, axis=axis), x.but(axis, 1)

    def step_scatter(self, x):
        first = self.op("Slice", x.ref, [0], [1], [axis := self.axis(x)])
        at = self.op("Expand", -1, self.op("Shape", first))
        return self.op(
            "ScatterElements", x.ref, at, first, axis=axis, reduction=self.choice(["none", "add"])
        ), x.dims

    def step_top(self, x):
        k = self.op("Min", self.size(x, axis := self.axis(x)), [2])
        return self.op("TopK", x.ref, k, axis=axis, largest=self.flag(), outputs=2)[0], x.but(
            axis, self.fresh()
        )

    def step_select(self, x):
        need(x.rank)
        found = self.op("Transpose", self.op("NonZero", self.op("Greater", x.ref, np.float32(0.3))))
        return self.op("GatherND", x.ref, found), [self.fresh()]

    def step_triangle(self, x):
        need(x.rank > 1)
        return self.op("Trilu", x.ref, upper=self.flag()), x.dims

    def step_dense(self, x):
        need(x.rank and isinstance(x.dims[-1], int))
        return self.op("Add", self.op("MatMul", x.ref, self.floats(x.dims[-1], 3)), self.floats(3)), [
            *x.dims[:-1],
            3,
        ]

    def step_gram(self, x):
        need(x.rank > 1)
        flipped = self.op("Transpose", x.ref, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return self.op("Tanh", self.op("MatMul", x.ref, flipped)), [*x.dims[:-1], x.dims[-2]]

    def step_normalise(self, x):
        need(x.rank and isinstance(x.dims[-1], int))
        return self.op("LayerNormalization", x.ref, self.floats(x.dims[-1]), epsilon=0.1), x.dims

    def window(self, x):
        need(x.rank > 2)
        axes = x.rank - 2
        window = {"kernel_shape": self.choices([2, 3], k=axes), "strides": self.choices([1, 2], k=axes)}
        window |= self.choice([{}, {"pads": [1] * 2 * axes}, {"auto_pad": "SAME_UPPER"}])
        return window, [self.fresh() for _ in range(axes)]

    def step_pool(self, x):
        window, sizes = self.window(x)
        return self.op(self.choice(["MaxPool", "AveragePool"]), x.ref, **window), [*x.dims[:2], *sizes]

    def step_conv(self, x):
        window, sizes = self.window(x)
        need(isinstance(x.dims[1], int) and len(window) > 2)
        weights = self.floats(2, x.dims[1], *window["kernel_shape"])
        return self.op("Conv", x.ref, weights, self.floats(2), **window), [x.dims[0], 2, *sizes]

    def step_resize(self, x):
        need(x.rank == 4)
        mode, scales = self.choice(["nearest", "linear"]), np.float32([1, 1, 2, self.choice([1, 1.5])])
        return self.op("Resize", x.ref, "", scales, mode=mode), [*x.dims[:2], self.fresh(), self.fresh()]

    def step_fourier(self, x):
        need(1 < x.rank < 5 and isinstance(x.dims[-1], int))
        pairs = self.op("DFT", self.op("Unsqueeze", x.ref, [-1]), axis=x.rank - 1)
        return pairs, [*x.dims, 2]

    def step_recurrent(self, x):
        need(x.rank == 3 and isinstance(x.dims[-1], int))
        name, gates = self.choice([("LSTM", 4), ("GRU", 3), ("RNN", 1)])
        weights = self.floats(1, 2 * gates, x.dims[-1]), self.floats(1, 2 * gates, 2)
        return self.op(name, x.ref, *weights, hidden_size=2), [x.dims[0], 1, x.dims[1], 2]

    def step_branch(self, x):
        then, otherwise = (self.body([], lambda: [_port(self.inner(x))]) for _ in range(2))
        by_size = x.rank and self.flag()
        test = (self.size(x, self.axis(x)), [1]) if by_size else (self.total(x.ref), np.float32(0.1))
        return self.op("If", self.op("Greater", *test), then_branch=then, else_branch=otherwise), x.dims

    def looped(self, x):
        """The last value of a loop, and a scalar from each of its steps."""
        step, again, carried, stops = self.fresh(), self.fresh(), self.fresh(), self.flag()

        def fill():
            following = self.inner(Tensor(carried, x.dims))
            more = self.op("Less", step, 1) if stops else self.op("Identity", again)
            return [_port(more, [], BOOL), _port(following), _port(self.total(following), [])]

        body = self.body([_port(step, [], INT), _port(again, [], BOOL), _port(carried)], fill)
        by_size = x.rank and self.flag()
        count = self.op("Squeeze", self.size(x, self.axis(x)), [0]) if by_size else self.randint(0, 3)
        return self.op("Loop", count, True, x.ref, body=body, outputs=2)

    def step_loop(self, x):
        return self.looped(x)[0], x.dims

    def step_collect(self, x):
        return self.looped(x)[1], [self.fresh()]

    def step_scan(self, x):
        need(x.rank)
        carried, row = self.fresh(), self.fresh()

        def fill():
            following = self.op("Tanh", self.op("Add", carried, row))
            return [_port(following), _port(self.op("Neg", following))]

        body = self.body([_port(carried), _port(row)], fill)
        start = self.op("ReduceSum", x.ref, [0], keepdims=0)
        return self.op("Scan", start, x.ref, body=body, num_scan_inputs=1, outputs=2)[1], x.dims
