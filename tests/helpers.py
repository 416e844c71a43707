"""Checks that the tests of every frontend and exporter share."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import bridge
from bridge._builder import Size, Value
from bridge._builder.graph.nodes import map_nodes
from bridge._builder.programs.lift import to_program
from bridge._runtime.training import dropout_mask

ALL_CASES = bool(os.environ.get("BRIDGE_ALL_CASES"))
sweep = pytest.mark.skipif(not ALL_CASES, reason="set BRIDGE_ALL_CASES=1")


def outputs_of(module, *inputs):
    with torch.no_grad():
        results = module(*inputs)
    return [x.numpy() for x in ([results] if isinstance(results, torch.Tensor) else results)]


def assert_same(actual, expected, atol=1e-5, rtol=1e-5):
    """Equal counts, shapes and dtypes. Floats within the tolerance, and everything else exactly."""
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        got, want = np.asarray(got), np.asarray(want)
        if want.dtype.kind in "fc":
            np.testing.assert_allclose(got, want, atol=atol, rtol=rtol, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


def onnxruntime_session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    # Without VNNI, its default int8 kernel saturates.
    options.add_session_config_entry("session.x64quantprecision", "1")
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options)


def run_onnx(model, *inputs):
    session = onnxruntime_session(model)
    return session.run(
        None, {spec.name: np.asarray(x) for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    )


def exported_onnx(module, *args, **options):
    model = bridge.to_onnx(module, *args, **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def count_calls(module, op):
    """How many nodes call `op`, in control-flow bodies too."""
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    return sum(node.target is op for graph in graphs for node in graph.nodes)


def assert_types_hold(module, *inputs):
    """Every dtype and size that the builder inferred is the one that torch computes for these inputs."""
    program = to_program(module)
    actual = dict(zip(program.body.params, (torch.from_numpy(np.array(x)) for x in inputs), strict=True))

    def value_of(node):
        if node not in actual:
            if hasattr(node, "tensor"):
                return node.tensor
            args, kwargs = map_nodes((node.args, node.kwargs), value_of)
            actual[node] = getattr(node.op, "function", node.op)(*args, **kwargs)
        return actual[node]

    if any(isinstance(node.op, type) for node in program.body.nodes):
        checked = dict(zip(program.outputs, map(torch.from_numpy, outputs_of(module, *inputs)), strict=True))
        actual |= checked
    else:
        values = (node for node in program.body.nodes if isinstance(node, Value))
        checked = [node for node in values if node.op is not dropout_mask]  # which is None at inference
    for node in checked:
        tensor = value_of(node)
        assert tensor.dtype == node.dtype, node.op
        if node.dims is not None:
            assert tensor.ndim == node.ndim, node.op
            for size, dim in zip(tensor.shape, node.dims, strict=True):
                if not isinstance(dim, Size) or isinstance(checked, list) or dim.args[0] in actual:
                    assert size == (value_of(dim) if isinstance(dim, Size) else dim), node.op
