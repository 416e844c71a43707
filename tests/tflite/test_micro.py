"""TFLite Micro has kernels of its own, which check less. It must compute an export rightly, or refuse it."""

import pytest

import bridge
from bridge._builder import F, T
from bridge._builder.operations.tensors import require
from tests.helpers import assert_same, outputs_of
from tests.tflite.lstms import INPUTS, Variant, sequence_lstm
from tests.tflite.models import RELU, RELU6, TANH, LiteRT, check_export, normal, op_counts
from tests.tflite.test_export_calls import module_of, weight
from tests.tflite.test_export_recurrent import FUSED, VARIANTS

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")


def in_micro(content, x, outputs=1):
    """The results of two calls."""
    interpreter, results = runtime.Interpreter.from_bytes(content, arena_size=1 << 20), []
    for _ in range(2):
        interpreter.set_input(x, 0)
        interpreter.invoke()
        results += map(interpreter.get_output, range(outputs))
    return results


def check(function, x):
    expected = outputs_of(module := module_of(function, [x]), x)
    assert_same(in_micro(bridge.to_tflite(module), x, len(expected)), expected * 2)


def exported(source, x, **options):
    return bridge.to_tflite(bridge.to_torch(source, **options), [x], dynamic_shapes={})


@pytest.mark.parametrize("activation", [TANH, RELU, RELU6])
def test_an_lstm_with_each_activation_keeps_its_state(activation):
    source, x = (
        sequence_lstm(Variant(), fusedActivationFunction=activation, cellClip=2.0),
        normal(2, 3, INPUTS),
    )
    content, reference = exported(source, x), LiteRT(source)
    assert_same(in_micro(content, x), reference(x) + reference(x))
    assert op_counts(content)[FUSED] == (activation == TANH)


@pytest.mark.parametrize("activation", [RELU, RELU6])
def test_an_lstm_of_dynamic_size_is_fused_with_any_activation_and_refused(activation):
    source, x = sequence_lstm(Variant(), fusedActivationFunction=activation), normal(2, 3, INPUTS)
    name, reference = LiteRT(source).interpreter.get_input_details()[0]["name"], LiteRT(source)
    content = bridge.to_tflite(bridge.to_torch(source, shapes={name: [2, None, INPUTS]}), [x])
    assert op_counts(content)[FUSED]
    check_export(content, [[x], [x]], [reference(x), reference(x)])
    with pytest.raises(RuntimeError, match="failed to allocate"):
        in_micro(content, x)


@pytest.mark.parametrize(
    "variant",
    [{name: True} for name in ("cifg", "peephole", "projection", "layer_norm")]
    + [{"weights": "int8"}, {"weights": "int8", "layer_norm": True}],
    ids=" ".join,
)
def test_a_fused_lstm_that_micro_lacks_is_refused(variant):
    x = normal(2, 3, INPUTS)
    content = exported(sequence_lstm(Variant(**variant)), x, compute="int8")
    assert op_counts(content)[FUSED]
    with pytest.raises(RuntimeError, match="failed to allocate"):
        in_micro(content, x)


def test_the_loop_form_runs_what_the_fused_op_lacks():
    source, x = sequence_lstm(Variant(True, True, True, True)), normal(2, 3, INPUTS)
    content, reference = (
        bridge.to_tflite(bridge.to_torch(source), [x], dynamic_shapes={}, lstm="loop"),
        LiteRT(source),
    )
    assert_same(in_micro(content, x), reference(x) + reference(x))


@pytest.mark.parametrize("name", ["no bias", "reverse", "learned state", "chained", "hard sigmoid"])
def test_a_stateless_lstm(name):
    check(VARIANTS[name][0], normal(4, 2, 5))


LAYERS = {
    "dilated": lambda x: F.conv2d(x, weight(3, 4, 3, 3), weight(3), [1, 1], [2, 2], [2, 2], 1),
    "grouped": lambda x: F.conv2d(x, weight(6, 2, 3, 3), weight(6), [2, 2], [1, 1], [1, 1], 2),
    "depthwise": lambda x: F.conv2d(x, weight(8, 1, 3, 3), weight(8), [1, 2], [0, 1], [2, 1], 4),
    "pooled": lambda x: F.avg_pool2d(x, [3, 3], [2, 2], [1, 1], count_include_pad=False),
    "resized": lambda x: F.interpolate(x, [9, 4], mode="bilinear", align_corners=False),
    "linear": lambda x: F.linear(x, weight(3, 6), None),
    "reduced": lambda x: T.mean(x, [0, 2], False) - T.amax(x, [1, 2, 3], False)[0],
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_with_a_fused_activation(name):
    check(lambda x: T.clamp(LAYERS[name](x), 0, 6), normal(2, 4, 7, 6) * 4)


def test_a_failed_assertion_gives_no_numbers():
    def guarded(x):
        require(x[0] > 100.0, "too small")
        return x * 2.0

    with pytest.raises(RuntimeError):
        in_micro(bridge.to_tflite(module_of(guarded, [normal(3)])), normal(3))
