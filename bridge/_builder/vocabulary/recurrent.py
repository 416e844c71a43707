"""Type rules for the recurrent ops."""

from collections.abc import Sequence
from typing import Any

from bridge._builder.graph.nodes import Dim, Type, Value
from bridge._builder.graph.sizes import agree
from bridge._builder.vocabulary.rules import float_dtype, of_rank, types
from bridge._calls import GruCall, LstmCall
from bridge._runtime import recurrent_ops


@types(recurrent_ops.lstm)
def _lstm(
    x: Value, w_ih: Sequence[Value], w_hh: Sequence[Value], *more: Any, **options: Any
) -> tuple[Type, ...]:
    """Read a node's arguments by name with `LstmCall(*node.args, **node.kwargs)`."""
    call: Any = LstmCall(x, w_ih, w_hh, *more, **options)  # type: ignore[arg-type]
    return _recurrent(call, len(call.gates), [(call.h0, w_hh[0].shape[-1]), (call.c0, call.hidden_size)])


@types(recurrent_ops.gru)
def _gru(
    x: Value, w_ih: Sequence[Value], w_hh: Sequence[Value], *more: Any, **options: Any
) -> tuple[Type, ...]:
    call: Any = GruCall(x, w_ih, w_hh, *more, **options)  # type: ignore[arg-type]
    return _recurrent(call, 3, [(call.h0, call.hidden_size)])


def _recurrent(call: Any, gates: int, states: list[tuple[Value | None, Dim]]) -> tuple[Type, ...]:
    steps, batch, inputs = of_rank(call.x, 3, "the sequence")
    directions, dtype = len(call.w_hh), float_dtype(call.x, *(state for state, _ in states))
    agree(inputs, of_rank(call.w_ih[0], 2, "a weight")[1], what="the input's and the weight's features")
    agree(call.w_ih[0].shape[0], call.w_hh[0].shape[0], gates * call.hidden_size, what="the weights' rows")
    for state, size in states:
        if state is not None:
            for pair in zip(of_rank(state, 3, "a state"), (directions, batch, size), strict=True):
                agree(*pair, what="the initial state's and the layer's sizes")
    finals = [Type(dtype, [directions, batch, size]) for _, size in states]
    return Type(dtype, [steps, batch, directions * states[0][1]]), *finals
