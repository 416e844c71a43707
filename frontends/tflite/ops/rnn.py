"""The recurrent ops other than LSTMs: plain RNNs and SVDF."""

from collections.abc import Callable
from typing import Any

from bridge._builder import T, Value
from bridge._builder.graph.constants import as_weight
from bridge._builder.operations import control
from bridge._errors import Unsupported
from bridge._runtime.fixed_point.kernel import Kernel
from bridge.frontends.tflite.operands import Operands, recorded
from bridge.frontends.tflite.ops.activations import FUSED_ACTIVATIONS
from bridge.frontends.tflite.ops.layers import linear
from bridge.frontends.tflite.ops.lstm import Variables, time_major_view
from bridge.frontends.tflite.ops.table import op

Linear = Callable[[Value, Value, Value | None], Value]


def _activation(name: str) -> Callable[[Value], Value]:
    if (function := T.tanh if name == "TANH" else FUSED_ACTIVATIONS.get(name)) is None:
        raise Unsupported(f"the activation {name} is not supported")
    return function


def _linear(rounds: bool, asymmetric: bool) -> Linear:
    return lambda x, weight, bias: linear(x, weight, bias, rounds, asymmetric)


def _steps(projected: Value, weight: Value, state: Any, activation: str, product: Linear) -> Value:
    """`projected` is every step's input times its weight, time major."""

    def step(h: Value, row: Value) -> list[Value]:
        return [_activation(activation)(row + product(h, weight, None))] * 2

    last, y = control.scan(step, [state.read(*projected.shape[1:])], [projected])
    state.write(last)
    return y


@op
def UNIDIRECTIONAL_SEQUENCE_RNN(
    x: Value,
    w_ih: Value,
    w_hh: Value,
    bias: Value,
    state: Value | None = None,
    *,
    activation: str = "NONE",
    time_major: bool = False,
    asymmetric_quantize_inputs: bool = False,
    _rounds: bool,
    _variable: Variables,
) -> Value:
    product = _linear(_rounds, asymmetric_quantize_inputs)
    projected = product(time_major_view(x, time_major), w_ih, bias)
    return time_major_view(_steps(projected, w_hh, _variable(4), activation, product), time_major)


@op
def RNN(
    x: Value,
    w_ih: Value,
    w_hh: Value,
    bias: Value,
    state: Value | None = None,
    *,
    activation: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
    _rounds: bool,
    _variable: Variables,
) -> Value:
    product, h = _linear(_rounds, asymmetric_quantize_inputs), _variable(4)
    h.write(
        _activation(activation)(
            product(x, w_ih, bias) + product(h.read(x.shape[0], bias.shape[0]), w_hh, None)
        )
    )
    return h.value


@op
def BIDIRECTIONAL_SEQUENCE_RNN(
    x: Value,
    *inputs: Any,
    activation: str = "NONE",
    time_major: bool = False,
    merge_outputs: bool = False,
    asymmetric_quantize_inputs: bool = False,
    _rounds: bool,
    _variable: Variables,
) -> list[Value]:
    """Time major if the backward direction has its own input, and batch major for `compute="int8"`."""
    product, results = _linear(_rounds, asymmetric_quantize_inputs), []
    extra, *extra_weights = inputs[8:]
    if extra is not None and extra_weights[0] is None and not time_major:
        raise Unsupported("LiteRT ignores the backward direction's own input when it is batch major")
    if _rounds and time_major:
        raise Unsupported("LiteRT's time-major hybrid kernel repeats the sequence; use compute='float'")
    for d, flipped in enumerate(([], [0])):
        w_ih, w_hh, bias = inputs[4 * d : 4 * d + 3]
        replaced = d and extra is not None and extra_weights[d] is None  # it feeds the backward direction
        projected = product(extra if replaced else x, w_ih, bias)
        if extra_weights[d] is not None:
            projected += product(extra, extra_weights[d], None)
        projected = T.flip(time_major_view(projected, time_major), flipped)
        y = _steps(projected, w_hh, _variable(4 * d + 4), activation, product)
        results.append(time_major_view(T.flip(y, flipped), time_major))
    return [T.cat(results, -1)] if merge_outputs else results


@op
def SVDF(
    x: Value,
    feature_weight: Value,
    time_weight: Value,
    bias: Value | None = None,
    state: Value | None = None,
    *,
    rank: int,
    activation: str = "NONE",
    asymmetric_quantize_inputs: bool = False,
    _rounds: bool,
    _variable: Variables,
    _operands: Operands,
) -> Value:
    batch, (filters, steps), memory = x.shape[0], time_weight.shape, _variable(4)
    if memory.grid:  # the integer kernel skips the activation, and leaves it to the output's range
        if bias is None:
            raise Unsupported("the integer kernel needs a bias")
        floats = [x, feature_weight, time_weight, bias, memory.read(batch, filters * steps)]
        grids, given = [*map(_operands.grid, range(4)), memory.grid], [*_operands.given[:4], None]
        kernel = Kernel("SVDF", grids, _operands.output, {"rank": rank})
        memory.write(recorded(kernel._replace(name="SVDF state", output=memory.grid), floats, given))
        return recorded(kernel, floats, given)
    newest = linear(x, feature_weight, None, _rounds, asymmetric_quantize_inputs)
    history = T.reshape(memory.read(batch, filters * steps), [batch, filters, steps])
    memory.write(T.reshape(T.cat([history[..., 1:], newest[..., None]], -1), [batch, filters * steps]))
    filtered = T.reshape(memory.value, history.shape) * as_weight(time_weight)
    y = T.sum(T.reshape(filtered, [batch, filters // rank, rank * steps]), [-1])
    return _activation(activation)(y if bias is None else y + as_weight(bias))
