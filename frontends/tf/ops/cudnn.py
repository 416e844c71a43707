"""cuDNN's recurrent layers. Their weights are one vector: every matrix, and then every bias, in the order
of layers, directions, input before state, and gates."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from bridge._builder import F, T, Value
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.constants import as_weight, is_zero
from bridge._builder.graph.sizes import product
from bridge._builder.lowering import recurrent_loops
from bridge._builder.operations import recurrent
from bridge._builder.operations.indexing import chunk, split
from bridge._errors import Invalid, Unsupported
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.recurrent import layer_name
from bridge.frontends.tf.ops.table import op

Mode = Literal["lstm", "gru", "rnn_tanh", "rnn_relu"]
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_MOST_STATES = 1024


def _layer(
    mode: Mode, name: str, x: Value, states: Sequence[Value], lengths: Value | None, weights: Sequence[Any]
) -> Sequence[Value]:
    w_ih, w_hh, b_ih, b_hh = weights
    shared: dict[str, Any] = {"w_ih": w_ih, "w_hh": w_hh, "h0": states[0], "lengths": lengths}
    if mode == "gru":
        return recurrent.gru(x, name, bias_ih=b_ih, bias_hh=b_hh, **shared)
    bias = list(map(T.add, b_ih, b_hh))
    if mode == "lstm":
        return recurrent.lstm(x, name, bias=bias, c0=states[1], **shared)

    def one_way(w: Value, r: Value, b: Value) -> recurrent_loops.Direction:
        return F.linear(x, w, b), lambda z, h: [
            (T.tanh if mode == "rnn_tanh" else T.relu)(z + F.linear(h, r))
        ]

    active, initial = recurrent_loops.steps_that_run(x, lengths, None), [(states[0], states[0].shape[2])]
    return recurrent_loops.run_directions(list(map(one_way, w_ih, w_hh, bias)), initial, active, False)


@op.also("CudnnRNNV2", "CudnnRNNV3")
def CudnnRNN(
    x: Value,
    h: Value,
    c: Value,
    params: Value,
    lengths: Value | None = None,
    *,
    rnn_mode: Mode,
    input_mode: Literal["linear_input"],
    direction: Literal["unidirectional", "bidirectional"],
    dropout: float,
    is_training: bool,
    num_proj: Literal[0] = 0,
    time_major: bool = True,
    _node: Node,
    _ports: Collection[int],
) -> Sequence[Value]:
    def by_time(t: Value) -> Value:
        return T.permute(t, [0, 1, 2] if time_major else [1, 0, 2])

    x, states = by_time(x), [by_time(state) for state in ((h, c) if rnn_mode == "lstm" else (h,))]
    (count, batch, hidden), sides = states[0].shape, 1 + (direction == "bidirectional")
    if not 0 < count <= _MOST_STATES or count % sides:
        raise Invalid(f"a state of {count} rows does not fit its layers and directions")
    is_seen = set(_ports) - {0} or not all(map(is_zero, states))
    if not time_major and count > 1 and batch != 1 and is_seen:
        raise Unsupported(
            "without time_major, TensorFlow's kernel and its documentation lay out the states of several "
            "layers or directions differently; they must start as zeros, and not be read at the end"
        )
    rows = _GATES[rnn_mode] * hidden
    widths = [x.shape[2] if i < sides else sides * hidden for i in range(count)]
    shapes = [*([rows, size] for width in widths for size in (width, hidden)), *[[rows]] * (2 * count)]
    parts = list(map(T.reshape, split(as_weight(ranked(params, 1)), 0, list(map(product, shapes))), shapes))
    kinds = [part[i::2] for part in (parts[: 2 * count], parts[2 * count :]) for i in (0, 1)]
    finals = []
    for i, initial in enumerate(zip(*(chunk(state, 0, count // sides) for state in states), strict=True)):
        if i and is_training and dropout:
            x = T.where(T.rand_like(x) < dropout, 0.0, x / (1.0 - dropout))
        name, weights = layer_name(_node) + f"_{i}" * (i > 0), [kind[i * sides :][:sides] for kind in kinds]
        x, *last = _layer(rnn_mode, name, x, initial, lengths, weights)
        finals.append(last)
    return [by_time(x), *(by_time(T.cat(parts)) for parts in zip(*finals, strict=True))]


@op.also("CudnnRNNCanonicalToParamsV2")
def CudnnRNNCanonicalToParams(
    layers: Value,
    units: Value,
    inputs: Value,
    *parts: Value,
    rnn_mode: Mode,
    input_mode: Literal["linear_input"],
    direction: str,
    dropout: float,
    num_proj: Literal[0] = 0,
) -> Value:
    return T.cat([T.reshape(as_weight(part), [-1]) for part in parts])
