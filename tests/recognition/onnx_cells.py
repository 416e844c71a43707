"""Writes cells as Python expressions, and puts them in ONNX models as a Scan, a Loop or unrolled steps."""

import itertools
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.helpers import run_onnx
from tests.onnx_models import model_of, normal
from tests.recognition.checks import SIZES, check, reasons

INPUTS, CELLS = 3, 5
FORMS = ["scan", "loop", "unrolled"]


class Tensor:
    def __init__(self, graph, name):
        self.graph, self.name = graph, name

    def __add__(self, other):
        return self.graph.Add(self, other)

    def __sub__(self, other):
        return self.graph.Sub(self, other)

    def __mul__(self, other):
        return self.graph.Mul(self, other)

    def __matmul__(self, other):
        return self.graph.MatMul(self, other)

    def __radd__(self, other):
        return self.graph.Add(other, self)

    def __rsub__(self, other):
        return self.graph.Sub(other, self)

    def __getitem__(self, columns):
        bounds = (np.array([bound]) for bound in (columns.start or 0, columns.stop or 2**62, -1))
        return self.graph.Slice(self, *bounds)


class Graph:
    """`graph.Add(a, b)` adds a node. A number or an array becomes a constant."""

    def __init__(self):
        self.nodes, self.inputs, self.stored = [], [], {}
        self._names = (f"t{i}" for i in itertools.count())

    def __getattr__(self, op_type):
        return partial(self._node, op_type)

    def _node(self, op_type, *inputs, outputs=None, **attributes):
        names = [next(self._names) for _ in range(outputs or 1)]
        inputs = [x.name if isinstance(x, Tensor) else "" if x is None else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, names, f"{op_type}_{names[0]}", **attributes))
        results = [Tensor(self, name) for name in names]
        return results if outputs else results[0]

    def _constant(self, x):
        return self.store(next(self._names), np.float32(x) if isinstance(x, float) else x).name

    def store(self, name, array):
        self.stored.setdefault(name, numpy_helper.from_array(np.asarray(array), name))
        return Tensor(self, name)

    def weight(self, name, *shape):
        """The same name gives the same weight."""
        return self.store(name, normal(*shape, seed=int.from_bytes(name.encode(), "little")) / 2)

    def input(self, name, *shape, dtype=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, dtype, shape))
        return Tensor(self, name)

    def body(self, function, count):
        outer, self.nodes = self.nodes, []
        params = [next(self._names) for _ in range(count)]
        results = [self.Identity(x).name for x in function(*(Tensor(self, name) for name in params))]
        nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, "body", _untyped(params), _untyped(results))

    def loop_body(self, function, carried):
        body = self.body(function, 2 + carried)
        for info, dtype in zip(body.input, (TensorProto.INT64, TensorProto.BOOL), strict=False):
            info.CopyFrom(helper.make_tensor_value_info(info.name, dtype, []))
        return body

    def model(self, *outputs):
        names = [self.Identity(x).name for x in outputs]
        graph = helper.make_graph(self.nodes, "cells", self.inputs, _untyped(names), self.stored.values())
        return model_of(graph, 18)


def _untyped(names):
    return [onnx.ValueInfoProto(name=name) for name in names]


def run_steps(graph, form, step, state, sequences, steps):
    """`step(*elements, *state)` returns the next state and then its outputs. So does this, with stacks."""
    count, results = len(state), []

    def recorded(elements, state):
        results[:] = step(*elements, *state)
        return list(results)

    if form == "scan":
        body = graph.body(lambda *x: recorded(x[count:], x[:count]), count + len(sequences))
        return graph.Scan(*state, *sequences, body=body, num_scan_inputs=len(sequences), outputs=len(results))
    if form == "loop":

        def indexed(t, again, *state):
            return again, *recorded([graph.Gather(x, t) for x in sequences], state)

        body = graph.loop_body(indexed, count)
        length = graph.Gather(graph.Shape(sequences[0]), np.int64(0))
        return graph.Loop(length, np.True_, *state, body=body, outputs=len(results))
    rows = []
    for t in range(steps):
        results = step(*(graph.Gather(x, np.int64(t)) for x in sequences), *state)
        state = results[:count]
        rows.append([graph.Unsqueeze(y, np.array([0])) for y in results[count:]])
    return [*state, *(graph.Concat(*column, axis=0) for column in zip(*rows, strict=True))]


def cell_model(form, cell, widths, steps, masked=False):
    """The inputs are x [T, B, INPUTS], a mask [T, B, 1] if asked for, and a state of each width."""
    graph, length = Graph(), steps if form == "unrolled" else "T"
    sequences = [graph.input("x", length, "B", INPUTS)]
    sequences += [graph.input("mask", length, "B", 1, dtype=TensorProto.BOOL)] if masked else []
    state = [graph.input(f"state{i}", "B", width) for i, width in enumerate(widths)]
    return graph.model(*run_steps(graph, form, partial(cell, graph), state, sequences, steps))


def feeds(batch, steps, widths, masked=False):
    mask = [normal(steps, batch, 1, seed=1) > -0.3] if masked else []
    return [normal(steps, batch, INPUTS), *mask, *(normal(batch, w, seed=i) for i, w in enumerate(widths))]


def check_cell(form, cell, widths=(CELLS, CELLS), masked=False, **counts):
    """Two batch sizes and two lengths. A count may be a function of the length. Returns the last model."""
    for sizes in [[size] for size in SIZES] if form == "unrolled" else [SIZES]:
        steps = sizes[0][1]
        model = cell_model(form, cell, widths, steps, masked)
        wanted = {name: count(steps) if callable(count) else count for name, count in counts.items()}
        check(model, partial(run_onnx, model), [feeds(*size, widths, masked) for size in sizes], **wanted)
    if any(wanted.get(kind) for kind in ("lstm", "gru")):
        assert not reasons(model)
    return model


def gate_inputs(g, x, h, name="cell", inputs=INPUTS, outputs=CELLS, gates=4):
    z = x @ g.weight(f"{name}/kernel", inputs, gates * CELLS)
    z = (
        z
        + h @ g.weight(f"{name}/recurrent", outputs, gates * CELLS)
        + g.weight(f"{name}/bias", gates * CELLS)
    )
    return g.Split(z, axis=-1, num_outputs=gates, outputs=gates)


def lstm(g, x, h, c, name="cell", inputs=INPUTS):
    i, f, candidate, o = gate_inputs(g, x, h, name, inputs)
    c = g.Sigmoid(f) * c + g.Sigmoid(i) * g.Tanh(candidate)
    h = g.Sigmoid(o) * g.Tanh(c)
    return h, c, h
