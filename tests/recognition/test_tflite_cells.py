"""Layers that TensorFlow's converter has spelled in TFLite's plain ops, held against LiteRT."""

from functools import partial

import pytest
import torch

from tests.onnx_models import normal
from tests.recognition.checks import GRU, LSTM, calls_of, check
from tests.recognition.keras_models import built

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
litert = pytest.importorskip("ai_edge_litert.interpreter")

STEPS, INPUTS, CELLS = 4, 40, 32  # the converter leaves smaller weights in float


def converted(layer, batch, hybrid=False):
    x = keras.Input((STEPS, INPUTS), batch_size=batch)
    converter = tf.lite.TFLiteConverter.from_keras_model(built(keras, x, layer(x), scale=0.2))
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * hybrid
    return converter.convert()


def run_litert(model, x):
    builtin = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(model_content=model, experimental_op_resolver_type=builtin)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(output["index"]) for output in interpreter.get_output_details()]


@pytest.mark.parametrize(
    ("name", "options", "batch", "weights"),
    [("LSTM", {}, 1, 3), ("GRU", {}, 3, 4), ("GRU", {"reset_after": False}, 1, 3)],
)
def test_the_first_unrolled_step_joins_the_rest_with_its_zero_state_folded_away(
    name, options, batch, weights
):
    model = converted(
        getattr(keras.layers, name)(CELLS, unroll=True, return_sequences=True, **options), batch
    )
    module = check(model, partial(run_litert, model), [[normal(batch, STEPS, INPUTS)]], **{name.lower(): 1})
    assert len(module.state_dict()) == weights


@pytest.mark.parametrize(("name", "op", "unroll"), [("LSTM", LSTM, True), ("GRU", GRU, False)])
def test_int8_weights_and_their_rounding_pass_into_the_op(name, op, unroll):
    layer = keras.layers.Bidirectional(getattr(keras.layers, name)(CELLS, unroll=unroll))
    model, x = converted(layer, 2, hybrid=True), normal(2, STEPS, INPUTS)
    module = check(model, partial(run_litert, model), [[x]], compute="int8", **{name.lower(): 1})
    assert calls_of(module, op)[0].kwargs["compute"].startswith("int8")
    assert [w.dtype for w in module.state_dict().values() if w.ndim == 2] == [torch.int8] * 4
