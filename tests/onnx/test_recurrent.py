"""LSTM, GRU and RNN against onnxruntime, imported and exported again, at shapes other than the first."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bridge
from tests.helpers import count_calls, exported_onnx, run_onnx
from tests.onnx_models import Stored, check_model, normal, one_node

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
FUNCTIONS = {"LSTM": 3, "GRU": 2, "RNN": 1}
SHAPES = [(5, 3), (1, 1), (9, 2)]
# Each with its alpha and beta.
ACTIVATIONS = [
    ("Sigmoid",), ("Tanh",), ("Relu",), ("Softsign",), ("Softplus",), ("Elu", 0.7), ("LeakyRelu", 0.1),
    ("ThresholdedRelu", 0.2), ("HardSigmoid", 0.25, 0.4), ("ScaledTanh", 0.9, 1.2), ("Affine", 0.3, 0.1),
]  # fmt: skip


def check_layer(
    op_type, given=(), *, hidden=5, features=4, layout=0, weights_are_inputs=False, zero_h=False, **attributes
):
    """`given` names the optional inputs: bias, lengths, h, c and peepholes."""
    directions, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[op_type] * hidden
    weight = (lambda x: x) if weights_are_inputs else Stored

    def inputs(steps, batch, layout):
        def laid_out(x):
            return x.swapaxes(0, 1).copy() if layout else x

        optional = {
            "bias": weight(normal(directions, 2 * rows) * 0.3),
            "lengths": np.array([steps, 0, steps // 2][:batch], np.int32),
            "h": laid_out(normal(directions, batch, hidden, seed=1) * (not zero_h)),
            "c": laid_out(normal(directions, batch, hidden, seed=2)),
            "peepholes": weight(normal(directions, 3 * hidden) * 0.3),
        }
        matrices = [
            weight(normal(directions, rows, size, seed=i) * 0.3) for i, size in enumerate((features, hidden))
        ]
        rest = [x if name in given else None for name, x in optional.items()][: 5 if op_type == "LSTM" else 3]
        return [laid_out(normal(steps, batch, features)), *matrices, *rest]

    def model(layout):
        def dynamic(index, axis):
            return (index, axis) in ((0, 0), (0, 1), (4, 0), (5, 1 - layout), (6, 1 - layout))

        options = {
            "outputs": 2 + (op_type == "LSTM"),
            "dynamic": dynamic,
            "hidden_size": hidden,
            "layout": layout,
        }
        return one_node(op_type, inputs(*SHAPES[0], layout), **options, **attributes)

    def fed(shape, layout):
        return [x for x in inputs(*shape, layout) if isinstance(x, np.ndarray)]

    def batch_first(_, x, *rest):
        """onnxruntime refuses layout=1, which the specification defines by these transposes."""
        y, *states = run_onnx(model(0), *fed(x.shape[1::-1], 0))
        return [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]

    calls = [fed(shape, layout) for shape in SHAPES]
    module = check_model(model(layout), *calls, expected=batch_first if layout else run_onnx, atol=1e-4)
    if op_type != "RNN":
        assert count_calls(module, getattr(torch.ops.bridge, op_type.lower()).default) == 1
        assert [node.op_type for node in exported_onnx(module).graph.node].count(op_type) == 1
    return module


@pytest.mark.parametrize(("op_type", "examples"), [("LSTM", 80), ("GRU", 40), ("RNN", 20)])
def test_random_variants(op_type, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def run(data):
        options = {"direction": data.draw(st.sampled_from(["forward", "reverse", "bidirectional"]))}
        flags = {"LSTM": ["input_forget"], "GRU": ["linear_before_reset"], "RNN": []}[op_type]
        options |= {flag: data.draw(st.integers(0, 1)) for flag in ["layout", "weights_are_inputs", *flags]}
        if data.draw(st.booleans()):
            options["clip"] = 0.6
        if data.draw(st.booleans()):
            count = FUNCTIONS[op_type] * (1 + (options["direction"] == "bidirectional"))
            # onnxruntime's RNN, unlike its LSTM and GRU, gives every function an alpha.
            choices = st.sampled_from(ACTIVATIONS[:5] if op_type == "RNN" else ACTIVATIONS)
            chosen = data.draw(st.lists(choices, min_size=count, max_size=count))
            options["activations"] = [function[0] for function in chosen]
            for i, key in ((1, "activation_alpha"), (2, "activation_beta")):
                options[key] = [function[i] for function in chosen if len(function) > i] or None
        given = data.draw(st.sets(st.sampled_from(["bias", "lengths", "h", "c", "peepholes"])))
        check_layer(op_type, given, hidden=data.draw(st.sampled_from([1, 5, 19])), **options)

    run()


@pytest.mark.parametrize("given", [{"h"}, {"c"}, set()])
def test_either_initial_state_alone_and_no_activations_attribute(given):
    check_layer("LSTM", given)


def test_bidirectional_with_zero_h_and_non_zero_c():
    check_layer("LSTM", {"bias", "h", "c"}, direction="bidirectional", zero_h=True)


def test_batch_first_layout_with_states():
    check_layer("LSTM", {"h", "c", "lengths"}, direction="bidirectional", layout=1)


def test_weights_are_named_parameters_that_train():
    module = check_layer("LSTM", {"bias", "peepholes"}, direction="bidirectional")
    names = [
        f"node_{key}{suffix}"
        for key in ("weight_ih", "weight_hh", "bias", "peephole")
        for suffix in ("", "_reverse")
    ]
    assert sorted(module.state_dict()) == sorted(dict(module.named_parameters())) == sorted(names)
    module(normal(4, 2, 4))[0].sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in module.parameters())


def test_an_alpha_that_runtimes_disagree_on_is_refused():
    with pytest.raises(bridge.BridgeError, match="LSTM at 'node': runtimes disagree on what Affine means"):
        check_layer("LSTM", activations=["Sigmoid", "Affine", "Tanh"])
