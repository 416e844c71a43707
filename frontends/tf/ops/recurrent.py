"""The ops that hold a whole LSTM or GRU: the block cells and layers."""

from collections.abc import Collection, Sequence
from typing import Any

from bridge._builder import F, T, Value
from bridge._builder.formats.tf_semantics import ranked
from bridge._builder.graph.constants import as_weight
from bridge._builder.operations import control, recurrent
from bridge._builder.operations.indexing import chunk, split
from bridge._builder.operations.tensors import to_sizes
from bridge.frontends.tf.graph import Node
from bridge.frontends.tf.ops.table import op
from bridge.frontends.tf.patterns import LAST_CELL_STATE

_CELL, _OUTPUT = 1, 6  # among a block op's outputs: i, c, f, o, candidate, tanh(c), h


def layer_name(node: Node) -> str:
    return node.name.rpartition("/")[0] or "lstm"


class _Block:
    """A block op's weights, in the order and form that `bridge::lstm` takes."""

    def __init__(self, w: Value, peepholes: Sequence[Value], b: Value, node: Node) -> None:
        order = "ifgo" if node.op == "BlockLSTMV2" else "igfo"
        rows = recurrent.reorder_gates(T.permute(as_weight(w), [1, 0]), order, "ifgo")
        hidden = rows.shape[0] // 4
        self.w_ih, self.w_hh = split(rows, 1, [rows.shape[1] - hidden, hidden])
        i, f, g, o = chunk(recurrent.reorder_gates(as_weight(ranked(b, 1)), order, "ifgo"), 0, 4)
        self.bias = T.cat([i, f + (node.attr("forget_bias") or 0.0), g, o])
        self.peephole = T.cat(list(map(as_weight, peepholes))) if node.attr("use_peephole") else None
        self.clip, self.name = max(node.attr("cell_clip"), 0.0), layer_name(node)

    def run(self, x: Value, c: Value, h: Value, lengths: Value | None) -> tuple[Value, Value]:
        """Every step's output, and the last cell state."""
        y, _, last = recurrent.lstm(
            x,
            self.name,
            w_ih=[self.w_ih],
            w_hh=[self.w_hh],
            bias=[self.bias],
            peephole=None if self.peephole is None else [self.peephole],
            h0=h[None],
            c0=c[None],
            lengths=lengths,
            cell_clip=self.clip,
        )
        self._share(y.args[0])
        return y, last[0]

    def _share(self, node: Any) -> None:
        """The gates must be computed from the very tensors that the op was given, to train with them."""
        given = recurrent.arguments_of(node)
        self.w_ih, self.w_hh, self.bias = given.w_ih[0], given.w_hh[0], given.bias[0]
        self.peephole = given.peephole[0] if given.peephole else None

    def sums(self, x: Value, h: Value) -> Value:
        return F.linear(x, self.w_ih, self.bias) + F.linear(h, self.w_hh)

    def gates(self, c: Value, sums: Value) -> list[Value]:
        """One step's outputs but the last, from the old cell state."""
        i, f, g, o = chunk(sums, -1, 4)
        i, f = T.sigmoid(self._peeking(i, c, 0)), T.sigmoid(self._peeking(f, c, 1))
        c = recurrent.clip(f * c + i * T.tanh(g), self.clip)
        return [i, c, f, T.sigmoid(self._peeking(o, c, 2)), T.tanh(g), T.tanh(c)]

    def _peeking(self, z: Value, c: Value, gate: int) -> Value:
        # A slice of the peepholes would be folded into a weight of its own.
        return z if self.peephole is None else z + chunk(T.tile(c, [1, 3]) * self.peephole, 1, 3)[gate]


@op
def LSTMBlockCell(
    x: Value, c: Value, h: Value, w: Value, wci: Value, wcf: Value, wco: Value, b: Value, *, _node: Node
) -> Sequence[Value]:
    block, (x, c, h) = _Block(w, (wci, wcf, wco), b, _node), (ranked(t, 2) for t in (x, c, h))
    y, last = block.run(x[None], c, h, None)
    outputs = [*block.gates(c, block.sums(x, h)), y[0]]
    outputs[_CELL] = last
    return outputs


@op.also("BlockLSTMV2")
def BlockLSTM(
    limit: Value,
    x: Value,
    c: Value,
    h: Value,
    w: Value,
    wci: Value,
    wcf: Value,
    wco: Value,
    b: Value,
    *,
    _node: Node,
    _ports: Collection[int],
) -> Sequence[Value | None]:
    block, x, c, h = _Block(w, (wci, wcf, wco), b, _node), ranked(x, 3), ranked(c, 2), ranked(h, 2)
    (steps, batch, _), limit = x.shape, T.reshape(limit, [])
    whole = to_sizes(limit)[0] == steps
    y, last = block.run(x, c, h, None if whole else T.broadcast_to(limit, [batch]))
    outputs: list[Value | None] = [None] * (LAST_CELL_STATE + 1)
    outputs[_OUTPUT], outputs[LAST_CELL_STATE] = y, last if whole else T.where(limit < steps, 0.0, last)
    # With every h known, the gates need no product inside the loop.
    if inner := sorted(port for port in _ports if port < _OUTPUT):
        previous = T.reshape(T.cat([h[None], y])[:-1], y.shape)

        def step(old: Value, sums: Value) -> Sequence[Value]:
            gates = block.gates(old, sums)
            return gates[_CELL], *(gates[port] for port in inner)

        for port, rows in zip(inner, control.scan(step, [c], [block.sums(x, previous)])[1:], strict=True):
            outputs[port] = rows if whole else T.where((T.arange(steps) < limit)[:, None, None], rows, 0.0)
    return outputs


@op
def GRUBlockCell(
    x: Value, h: Value, w_gates: Value, w_candidate: Value, b_gates: Value, b_candidate: Value, *, _node: Node
) -> Sequence[Value | None]:
    rows = T.cat([T.permute(as_weight(w), [1, 0]) for w in (w_gates, w_candidate)])
    hidden = rows.shape[0] // 3
    w_ih, w_hh = split(rows, 1, [rows.shape[1] - hidden, hidden])
    bias = T.cat([as_weight(b_gates), as_weight(b_candidate)])
    y, _ = recurrent.gru(
        ranked(x, 2)[None],
        layer_name(_node),
        w_ih=[w_ih],
        w_hh=[w_hh],
        bias_ih=[bias],
        h0=ranked(h, 2)[None],
        reset_after=False,
    )
    given = recurrent.arguments_of(y.args[0])  # the gates must train the very tensors that the op was given
    sums, of_state = F.linear(x, given.w_ih[0], given.bias_ih[0]), given.w_hh[0]
    reset, update, _ = chunk(T.sigmoid(sums + F.linear(h, of_state)), 1, 3)
    return reset, update, chunk(T.tanh(sums + F.linear(reset * h, of_state)), 1, 3)[2], y[0]
