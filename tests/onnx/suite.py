"""Runs the node cases that the installed onnx package ships, with its own comparison and tolerances."""

import re
import warnings

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import bridge
from bridge import onnx_backend

_NOT_CORE = re.compile(r"STRING|FLOAT8|FLOAT[46]E|U?INT[24]$")


def node_cases():
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        return load_model_tests(kind="node")


def is_core(case):
    """No strings, sequences, optionals, training ops, float8 or sub-byte types."""
    graph = case.model.graph
    types = [info.type for info in (*graph.input, *graph.output)]
    plain = all(
        kind.HasField("tensor_type")
        and not _NOT_CORE.match(TensorProto.DataType.Name(kind.tensor_type.elem_type))
        for kind in types
    )
    inner = any(re.match("Optional|Sequence", node.op_type) for node in graph.node)
    return plain and not inner and "training" not in case.name + "".join(node.domain for node in graph.node)


def _arrays(items):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in items]


def _compare(case, expected, actual):
    for want, got in zip(expected, actual, strict=True):
        if isinstance(want, list):  # the runner pairs a sequence's items up without counting them
            assert isinstance(got, list) and len(got) == len(want)
            _compare(case, want, got)
        else:
            Runner.assert_similar_outputs([np.asarray(want)], [got], case.rtol, case.atol)


def converted(case):
    """The prepared model after its first run, or None if it is refused."""
    try:
        prepared = onnx_backend.prepare(case.model)
        prepared.run(_arrays(case.data_sets[0][0]))
    except bridge.BridgeError:
        return None
    return prepared


def check(case, prepare=onnx_backend.prepare):
    """Raises AssertionError for a wrong value. Returns the prepared model."""
    prepared = prepare(case.model)
    for inputs, expected in case.data_sets:
        _compare(case, _arrays(expected), prepared.run(_arrays(inputs)))
    return prepared


def check_round_trip(case, prepared):
    """Exports the module that passed `check`, and holds its second import to the same values."""
    exported = bridge.to_onnx(prepared.module)
    onnx.checker.check_model(exported, full_check=True)
    _compare(case, _arrays(case.data_sets[-1][1]), prepared.outputs_of(bridge.to_torch(exported)))
    return exported
