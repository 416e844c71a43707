"""TFLite's LSTM ops, imported and exported again, against LiteRT over several calls."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from ai_edge_litert.compiled_model import CompiledModel

import bridge
from bridge._runtime.recurrent_ops import lstm
from tests.helpers import assert_same, count_calls, outputs_of
from tests.tflite.lstms import (
    CELLS,
    INPUTS,
    Variant,
    bidirectional_lstm,
    sequence_lstm,
    step_lstm,
)
from tests.tflite.models import (
    NONE,
    RELU,
    RELU6,
    RELU_N1_TO_1,
    TANH,
    LiteRT,
    check_both_ways,
    check_export,
    check_import,
    int8_weights,
    new_model,
    normal,
    op_counts,
    options,
)

FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"
VARIANTS = [Variant(*flags) for flags in itertools.product([False, True], repeat=3)]
FULL = Variant(peephole=True, projection=True)
CLIPS = {"cellClip": 0.9, "projClip": 0.7}


def name_of(variant):
    return (
        "-".join(name for name in ("cifg", "peephole", "projection", "layer_norm") if getattr(variant, name))
        or "plain"
    )


def calls(*shape):
    return [[normal(*shape, seed=call)] for call in range(3)]


def int8_numel(module):
    return sum(x.numel() for x in module.state_dict().values() if x.dtype == torch.int8)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_float(variant, layer_norm):
    content = sequence_lstm(replace(variant, layer_norm=layer_norm), **CLIPS)
    module, exported = check_both_ways(content, *calls(2, 4, INPUTS))
    assert count_calls(module, lstm) == op_counts(exported)[FUSED] == 1


@pytest.mark.parametrize("stored_as", ["int8", "uint8"])
@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_hybrid_weights_in_float(variant, stored_as):
    content, twin = (sequence_lstm(replace(variant, weights=w), **CLIPS) for w in (stored_as, "dequantised"))
    module, exported = check_both_ways(content, *calls(2, 4, INPUTS), reference=twin)
    assert int8_numel(module) >= (4 - variant.cifg) * CELLS * (INPUTS + variant.outputs)
    assert op_counts(exported)[FUSED] == 1
    assert op_counts(exported)["DEQUANTIZE"] >= 6


@pytest.mark.parametrize(("stored_as", "asymmetric"), [("int8", False), ("uint8", False), ("int8", True)])
@pytest.mark.parametrize("variant", [*VARIANTS, replace(FULL, layer_norm=True)], ids=name_of)
def test_hybrid_kernel(variant, stored_as, asymmetric):
    # A row that is clipped at both ends has its zero point on a rounding tie.
    clips = CLIPS | ({"projClip": 0.0} if asymmetric else {})
    content = sequence_lstm(replace(variant, weights=stored_as), asymmetricQuantizeInputs=asymmetric, **clips)
    module, exported = check_both_ways(content, *calls(2, 2, INPUTS), compute="int8")
    assert count_calls(module, lstm) == op_counts(exported)[FUSED] == 1
    assert not op_counts(exported)["DEQUANTIZE"]


@pytest.mark.parametrize("activation", [RELU, RELU6, RELU_N1_TO_1])
def test_activations_time_major(activation):
    check_both_ways(
        sequence_lstm(FULL, timeMajor=True, fusedActivationFunction=activation), *calls(4, 2, INPUTS)
    )


def test_no_activation_is_refused():
    with pytest.raises(bridge.BridgeError, match=f"{FUSED} at .* the activation NONE"):
        bridge.to_torch(sequence_lstm(FULL, fusedActivationFunction=NONE))


def test_time_is_dynamic():
    content = sequence_lstm(FULL)
    module = bridge.to_torch(content, state="reset")
    for steps in (1, 7):
        assert_same(outputs_of(module, normal(2, steps, INPUTS)), LiteRT(content)(normal(2, steps, INPUTS)))


@pytest.mark.parametrize("count", [18, 20, 24])
@pytest.mark.parametrize(("build", "shape"), [(sequence_lstm, (2, 3, INPUTS)), (step_lstm, (2, INPUTS))])
def test_numbers_of_inputs(build, shape, count):
    # LiteRT refuses 18 inputs.
    twin = build(FULL, count=max(count, 20), **CLIPS)
    module, _ = check_both_ways(build(FULL, count=count, **CLIPS), *calls(*shape), reference=twin)
    assert count_calls(module, lstm) == 1


@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_one_hybrid_step(variant):
    check_import(step_lstm(replace(variant, weights="int8")), *calls(2, INPUTS), compute="int8")


def test_diagonal_recurrence():
    graph, variant = new_model(), Variant()
    tensors = variant.tensors(graph)
    tensors[4:8] = variant.gates(graph, CELLS, seed=7)
    inputs = [graph.input(shape=(2, 3, INPUTS)), *tensors, *variant.states(graph, 2)]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH, diagonalRecurrentTensors=True)
    check_both_ways(graph.returns(graph.op(FUSED, inputs, table)).pack(), *calls(2, 3, INPUTS))


def test_hybrid_scales_per_row_are_refused_as_a_kernel():
    graph, variant = new_model(), Variant(weights="int8")
    tensors = variant.tensors(graph)
    values, quantization = int8_weights(normal(CELLS, INPUTS), axis=0)
    inputs = [graph.input(shape=(2, 3, INPUTS)), graph.constant(values, **quantization), *tensors[1:]]
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    graph.returns(graph.op(FUSED, [*inputs, *variant.states(graph, 2)], table))
    with pytest.raises(bridge.BridgeError, match="a scale for each row"):
        bridge.to_torch(graph.pack(), compute="int8")


@pytest.mark.parametrize("state_is_fed", [False, True])
def test_basic_kernel(state_is_fed):
    graph = new_model()
    x = graph.input(shape=(2, INPUTS))
    h, c = (
        graph.input(shape=(2, CELLS)) if state_is_fed else graph.tensor(shape=(2, CELLS), variable=True)
        for _ in "hc"
    )
    inputs = [x, h, normal(4 * CELLS, INPUTS + CELLS), normal(4 * CELLS), c]
    results = graph.op("LSTM", inputs, options("LSTM", kernelType=1, cellClip=0.1), ["float32"] * 4)
    state = [normal(2, CELLS, seed=i) for i in range(2 * state_is_fed)]
    module, _ = check_both_ways(
        graph.returns(*results[:2]).pack(), *([x, *state] for (x,) in calls(2, INPUTS))
    )
    assert count_calls(module, lstm) == 1


@pytest.mark.parametrize("weights", ["float", "int8"])
@pytest.mark.parametrize("variant", VARIANTS, ids=name_of)
def test_bidirectional(variant, weights):
    content = bidirectional_lstm(*[replace(variant, weights=weights)] * 2, **CLIPS)
    module, exported = check_both_ways(content, *calls(3, 2, INPUTS), compute="int8")
    assert (count_calls(module, lstm), op_counts(exported)[FUSED]) == (1, 2)


@pytest.mark.parametrize(
    ("backward", "extra", "fields"),
    [
        (FULL, None, {"mergeOutputs": True}),
        (FULL, None, {"timeMajor": False}),
        (Variant(cifg=True, projection=True), None, {"mergeOutputs": True}),
        (FULL, "weighted", {}),
        (FULL, "backward", {}),
    ],
)
def test_bidirectional_layouts(backward, extra, fields):
    shape = (3, 2, INPUTS) if fields.get("timeMajor", True) else (2, 3, INPUTS)
    inputs = [[x, -x[::-1]] if extra else [x] for (x,) in calls(*shape)]
    check_both_ways(bidirectional_lstm(FULL, backward, extra=extra, **fields), *inputs)


def test_merged_batch_major_outputs_are_the_two_outputs_joined():
    # LiteRT's own merged result is wrong for this layout when there are several rows.
    x = normal(2, 3, INPUTS)
    separate = LiteRT(bidirectional_lstm(FULL, FULL, timeMajor=False))(x)
    module = bridge.to_torch(bidirectional_lstm(FULL, FULL, timeMajor=False, mergeOutputs=True))
    assert_same(outputs_of(module, x), [np.concatenate(separate, -1)])


def test_state_modes():
    content, inputs = sequence_lstm(FULL), calls(2, 3, INPUTS)
    runtime = LiteRT(content)
    carried, fresh = [runtime(x) for (x,) in inputs], [LiteRT(content)(x) for (x,) in inputs]

    kept = check_import(content, *inputs)
    assert_same(outputs_of(kept, *inputs[0]), fresh[0])
    for form in ("fused", "loop"):
        check_export(bridge.to_tflite(kept, inputs[0], lstm=form), inputs, carried)

    reset = bridge.to_torch(content, state="reset")
    for (x,), expected in zip(inputs, fresh, strict=True):
        assert_same(outputs_of(reset, x), expected)
    check_export(bridge.to_tflite(reset), inputs, fresh)

    explicit = bridge.to_torch(content, state="explicit")
    exported = bridge.to_tflite(explicit)
    signature = LiteRT(exported).interpreter.get_signature_list()["serving_default"]
    assert (set(signature["inputs"]), set(signature["outputs"]) >= {"h_next", "c_next"}) == (
        {"x", "h", "c"},
        True,
    )
    for run in (lambda *x: outputs_of(explicit, *x), LiteRT(exported), LiteRT(exported, xnnpack=True)):
        state = [np.zeros((2, FULL.outputs), np.float32), np.zeros((2, CELLS), np.float32)]
        for (x,), expected in zip(inputs, carried, strict=True):
            y, *state = run(x, *state)
            assert_same([y], expected)


@pytest.mark.parametrize("form", ["fused", "loop"])
def test_kept_state_with_a_dynamic_batch(form):
    module = bridge.to_torch(sequence_lstm(FULL, batch=1), shapes={"x": (None, None, INPUTS)})
    exported = bridge.to_tflite(module, [normal(1, 4, INPUTS)], lstm=form)
    imported = bridge.to_torch(exported)
    for batch in (1, 3, 300):
        inputs, source = calls(batch, 4, INPUTS), LiteRT(sequence_lstm(FULL, batch=batch))
        expected = [source(x) for (x,) in inputs]
        for same in module, imported:
            bridge.reset_state(same)
            for (x,), wanted in zip(inputs, expected, strict=True):
                assert_same(outputs_of(same, x), wanted)
        check_export(exported, inputs, expected)
    with pytest.raises(bridge.BridgeError, match="before changing the batch size"):
        imported(normal(3, 4, INPUTS))
    for xnnpack in (False, True):  # a new batch must not start from the last one's state
        (runtime := LiteRT(exported, xnnpack))(normal(1, 4, INPUTS))
        for _ in range(2):
            with pytest.raises(RuntimeError, match="GATHER"):
                runtime(normal(3, 4, INPUTS))


def test_declared_dynamic_batch():
    module, (x,) = bridge.to_torch(sequence_lstm(FULL, batch=None)), calls(3, 4, INPUTS)[0]
    assert_same(outputs_of(module, x), LiteRT(sequence_lstm(FULL, batch=3))(x))


@pytest.mark.parametrize("state", ["keep", "reset"])
def test_loop_form_runs_as_a_compiled_model(state):
    content, x = sequence_lstm(FULL), normal(2, 3, INPUTS)
    exported = bridge.to_tflite(bridge.to_torch(content, state=state), [x], lstm="loop")
    model, source = CompiledModel.from_buffer(exported), LiteRT(content)
    (given,), (result,) = model.create_input_buffers(0), model.create_output_buffers(0)
    for _ in range(2):
        (expected,) = source(x) if state == "keep" else LiteRT(content)(x)
        given.write(x)
        model.run_by_index(0, [given], [result])
        assert_same([result.read(expected.size, np.float32).reshape(expected.shape)], [expected])


def test_state_that_a_later_op_overwrites():
    graph, variant = new_model(), Variant()
    h, c = variant.states(graph, 2)
    table = options("LSTM", fusedActivationFunction=TANH)
    y = graph.op("LSTM", [graph.input(shape=(2, INPUTS)), *variant.tensors(graph), h, c], table)
    graph.op("NEG", [y], out=c)
    check_both_ways(graph.returns(y).pack(), *calls(2, INPUTS))


@pytest.mark.parametrize("form", ["fused", "loop"])
@pytest.mark.parametrize("batch", [1, None])
@pytest.mark.parametrize(("stored_as", "twin"), [("float", "float"), ("int8", "dequantised")])
def test_state_survives_a_change_of_length(form, batch, stored_as, twin):
    content, twin = (sequence_lstm(replace(FULL, weights=w), batch=1) for w in (stored_as, twin))
    x = normal(1, 60, INPUTS)
    exported = bridge.to_tflite(bridge.to_torch(content, shapes={"x": (batch, None, INPUTS)}), lstm=form)
    chunks = ([[chunk] for chunk in np.split(a, [2, 5, 8, 9, 55], 1)] for a in (x, *LiteRT(twin)(x)))
    check_export(exported, *map(list, chunks))
    assert op_counts(exported)[FUSED] == (form == "fused")
    check_import(exported, [x[:, :2]], [x[:, 2:5]])


def test_state_of_a_fixed_size_model_stays_in_the_op():
    x = normal(2, 3, INPUTS)
    exported = bridge.to_tflite(bridge.to_torch(sequence_lstm(FULL)), [x], dynamic_shapes={})
    assert set(op_counts(exported)) == {"TRANSPOSE", FUSED}
    runtime = LiteRT(exported)
    first = runtime(x)
    runtime.interpreter.reset_all_variables()
    assert_same(runtime(x), first)


@pytest.mark.parametrize("first", [0.0, 0.5])
def test_state_that_starts_as_a_float16_constant_is_kept(first):
    """TFLiteConverter's float16 files dequantise each variable's zeros."""
    graph, variant = new_model(), Variant()
    x, states = graph.input(shape=(2, None, INPUTS)), variant.states(graph, 2)
    for state in states:
        graph.op("DEQUANTIZE", [np.full((2, CELLS), first, np.float16)], out=state)
    table = options("UnidirectionalSequenceLSTM", fusedActivationFunction=TANH)
    content = graph.returns(graph.op(FUSED, [x, *variant.tensors(graph), *states], table)).pack()
    check_both_ways(content, *([normal(2, 3, INPUTS, seed=call)] for call in range(3)))
