"""Builds small ONNX models, and holds their conversions against a runtime."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import bridge
from bridge.frontends.onnx import op_counts
from tests.finite_differences import assert_gradients
from tests.helpers import assert_same, assert_types_hold, exported_onnx, outputs_of, run_onnx

_QUANTISED = re.compile(r"[Qq]uantize|\bQ[A-Z]|Integer")


class Stored:
    """Marks an input as an initializer."""

    def __init__(self, values, dtype=None):
        self.array = np.asarray(values, dtype)


def ints(*values):
    return Stored(values, np.int64)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def model_of(graph, opset):
    imports = [helper.make_opsetid("", opset)]
    domains = [helper.make_opsetid(domain, 1) for domain in {node.domain for node in graph.node} - {""}]
    return helper.make_model(
        graph, opset_imports=imports + domains, ir_version=max(7, helper.find_min_ir_version_for(imports))
    )


def parse(text, opset=18, **initializers):
    """A model from a graph in ONNX's text syntax."""
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    return model_of(graph, opset)


def one_node(op_type, inputs, *, opset=18, outputs=1, dynamic=lambda index, axis: False, **attributes):
    """An input is an array that the caller feeds, a `Stored`, or None."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    declared, stored = [], []
    for i, (name, x) in enumerate(zip(names, inputs, strict=True)):
        if isinstance(x, Stored):
            stored.append(numpy_helper.from_array(x.array, name))
        elif x is not None:
            dims = [f"{name}_{axis}" if dynamic(i, axis) else size for axis, size in enumerate(x.shape)]
            declared.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), dims)
            )
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op_type, names, results, "node", **attributes)
    graph = helper.make_graph(
        [node], "test", declared, [onnx.ValueInfoProto(name=name) for name in results], stored
    )
    return model_of(graph, opset)


def run_reference(model, *inputs):
    evaluator = ReferenceEvaluator(model)
    return evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))


def check_model(model, *calls, expected=run_onnx, atol=1e-5, gradients=None, **options):
    """Each call is a list of inputs. `expected(model, *inputs)` gives the right outputs.

    `gradients` holds options for `assert_gradients`.
    """
    module = bridge.to_torch(model, **options)
    again = exported_onnx(module)
    for inputs in calls:
        wanted = expected(model, *inputs)
        assert_same(outputs_of(module, *inputs), wanted, atol)
        assert_types_hold(module, *inputs)
        assert_same(run_onnx(again, *inputs), wanted, atol)
    if not any(_QUANTISED.search(name) for name in op_counts(model)):  # those train straight through
        assert_gradients(module, calls[0], **gradients or {})
    return module


def check(
    op_type, *inputs, expected=run_onnx, atol=1e-5, dynamic=True, compute="float", gradients=None, **options
):
    """One node, with static sizes and then with its first input's dynamic: all, or a set of axes."""
    fed = [x for x in inputs if x is not None and not isinstance(x, Stored)]
    for free in [(), range(9) if dynamic is True else dynamic][: 1 + bool(dynamic)]:
        model = one_node(
            op_type, inputs, dynamic=lambda index, axis, free=free: index == 0 and axis in free, **options
        )
        check_model(model, fed, expected=expected, atol=atol, gradients=gradients, compute=compute)


def case(op_type, *inputs, **options):
    """The arguments of `check`, as a parameter of a test."""
    return pytest.param(op_type, inputs, options, id=op_type)
