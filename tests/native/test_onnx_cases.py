"""ONNX's own node cases, compiled. A seeded sample runs by default, and all with BRIDGE_ALL_CASES=1."""

import random
from collections import Counter

import onnx
import pytest
import torch

import bridge
from bridge import onnx_backend
from bridge._builder import vocabulary
from bridge._builder.programs.lift import to_program
from tests.helpers import ALL_CASES
from tests.native.checks import assert_matches, check_sizes, listed, natively
from tests.native.machines import machine_for
from tests.onnx import suite


def outcome(case, seed, reasons):
    try:
        prepared = onnx_backend.prepare(case.model)
        prepared.run(suite._arrays(case.data_sets[0][0]))
    except bridge.BridgeError:
        return "not converted"
    module, inputs = prepared.module.eval(), list(prepared.fed.values())
    with machine_for(seed) as calls, torch.no_grad():
        actual, plan = natively(bridge.compile(module), inputs, calls, in_torch=None)
        expected = listed(module(*inputs))
    if any(node.op in vocabulary.RANDOM for node in to_program(module).body.walk()):
        assert [(y.dtype, y.shape) for y in actual] == [(y.dtype, y.shape) for y in expected]
    else:
        assert_matches(actual, expected)
    reasons.update({name if "emitter" in why else why for name, why in plan.torch_calls})
    return "partly in torch" if plan.steps else "native"


def dynamic_outcome(case, seed, reasons):
    """With every size of the first input dynamic, and the sizes of other float inputs that equal those."""
    model, r = onnx.ModelProto.FromString(case.model.SerializeToString()), random.Random(seed)
    arrays, names = suite._arrays(case.data_sets[0][0]), {}
    for i, port in enumerate(model.graph.input):
        for dim in port.type.tensor_type.shape.dim:
            is_float = port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
            if dim.dim_value and (not i or (is_float and dim.dim_value in names)):
                dim.dim_param = names.setdefault(dim.dim_value, f"n{dim.dim_value}")
    try:
        prepared = onnx_backend.prepare(model)
        prepared.run(arrays)
    except bridge.BridgeError:
        return "not converted"
    module, inputs = prepared.module.eval(), list(prepared.fed.values())
    if any(node.op in vocabulary.RANDOM for node in to_program(module).body.walk()):
        return "random"
    ports = module.current_signature().inputs
    dims = [x.shape if port.dims is None else port.dims for port, x in zip(ports, inputs, strict=True)]

    def resized(x, dims, sizes):
        for axis, dim in enumerate(dims):
            x = x[(slice(None),) * axis + (torch.arange(sizes[dim]) % x.shape[axis],)] if dim in sizes else x
        return x

    draws = [
        {name: r.choice([n, n, 1, 2, n + 1, 2 * n, 16, 17]) for n, name in names.items()} for _ in range(5)
    ]
    others = [[resized(*pair, sizes) for pair in zip(inputs, dims, strict=True)] for sizes in draws]
    try:
        taken = check_sizes(module, dims, inputs, *others, seed=seed, in_torch=None)
    except bridge.BridgeError as error:
        reasons[f"{case.name}: {error}"[:150]] += 1
        return "fixed sizes"
    return "native" if any(taken) else "only the example"


@pytest.mark.parametrize(("outcome", "sample"), [(outcome, 100), (dynamic_outcome, 20)])
def test_node_cases(outcome, sample):
    cases = sorted(suite.node_cases(), key=lambda case: case.name)
    cases = cases if ALL_CASES else random.Random(0).sample(cases, sample)
    outcomes, reasons, failures = Counter(), Counter(), []
    for seed, case in enumerate(cases):
        try:
            outcomes[outcome(case, seed, reasons)] += 1
        except Exception as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:250]}")
    print(dict(outcomes), reasons.most_common())
    assert not failures, "\n".join(failures)
    assert outcomes["native"] > 0.6 * len(cases)
