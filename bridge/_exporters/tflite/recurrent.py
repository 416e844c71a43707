"""One fused op for each direction of an LSTM, or a WHILE for what that op cannot express."""

import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from bridge._builder import Constant, Node, T, Value
from bridge._builder.formats.tflite_schema import schema
from bridge._builder.graph.constants import is_zero, literal
from bridge._builder.graph.nodes import Type, map_nodes
from bridge._builder.lowering.recurrent_loops import as_loops
from bridge._builder.operations import rounding
from bridge._builder.operations.fixed_point import known
from bridge._builder.operations.indexing import chunk
from bridge._builder.operations.quantization import Grid, grid_of
from bridge._builder.operations.recurrent import MATRICES, arguments_of, float_weight
from bridge._builder.programs.program import Program, Rewriter, rewrite
from bridge._builder.vocabulary import VIEWS
from bridge._calls import LstmCall
from bridge._errors import Unsupported
from bridge._exporters.tflite import weights
from bridge._exporters.tflite.graph import Tensor
from bridge._exporters.tflite.quantization import final_state
from bridge._exporters.tflite.writer import Writer, writes
from bridge._runtime import recurrent_ops
from bridge._runtime.fixed_point.kernel import parsed
from bridge._runtime.fixed_point.lstm import weight_of
from bridge._runtime.quantization import fake_quantize, quantize

_FUNCTIONS = {"tanh": "TANH", "relu": "RELU", "clip(0.0,6.0)": "RELU6", "clip(-1.0,1.0)": "RELU_N1_TO_1"}
_NORM_EPS = 1e-8
_SEQUENCE = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_COUNTS = {"w_ih": 4, "w_hh": 4, "peephole": 3, "bias": 4, "w_proj": 1, "proj_bias": 1, "norm_gain": 4}


def with_integer_lstms(program: Program) -> Program:
    """An LSTM of int8 weights between two int8 grids becomes integer. Its clip says how far c must reach."""
    grids: dict[Node, Grid] = {}
    for node in program.body.walk():
        grid = grid_of(node) if isinstance(node, Value) and node.op in (quantize, fake_quantize) else None
        if grid and grid.dtype == torch.int8:
            y = node.args[0].behind(*VIEWS)
            if y.op is operator.getitem and y.args[0].op is recurrent_ops.lstm and y.args[1] < 2:
                grids |= {} if "integers" in y.args[0].kwargs else {y.args[0]: grid}

    def rule(rewriter: Rewriter, node: Node) -> Any:
        if node not in grids:
            return None
        a = LstmCall(*rewriter.new(node.args), **rewriter.new(node.kwargs))
        is_plain = len(a.w_hh) == 1 and a.gates != "igo" and not a.norm_gain and _activation(a) == "TANH"
        if not (is_plain and 0 < a.cell_clip <= 64 and fused_weights(a)):
            return None
        given = {key: x for key, x in a._asdict().items() if not key.endswith(("integers", "_scale"))}
        given |= {field: [float_weight(a, field, 0)] for field in MATRICES if getattr(a, field)}
        cell = 2.0 ** (max(math.ceil(math.log2(a.cell_clip)), 0) - 15)
        hidden = Grid(torch.int8, 1 / 127, 0) if a.w_proj else None
        with suppress(Unsupported):
            return rounding.lstm(**given, h=grids[node], cell=cell, hidden=hidden)
        return None

    return rewrite(program, rule) if grids else program


def fused_weights(a: Any) -> list[list[Any]] | None:
    """For each direction, the op's inputs 1 to 17 and its four gains. None if the op does not fit."""
    if a.integers:
        return [_integer_weights(a)]
    # TFLite Micro would compute tanh whatever the op says. It can run the loop, if every size is fixed.
    plain = _activation(a) == "TANH" or (_activation(a) and a.x.static_numel is None)
    skips = a.lengths is not None or a.mask is not None
    if not plain or skips or a.gate_clip > 0 or (a.norm_gain and a.norm_eps != _NORM_EPS):
        return None
    if a.compute == "uint8":  # the hybrid op rounds row by row
        return None
    directions = [_weights(a, d) for d in range(len(a.w_hh))]
    if not _is_hybrid(a):
        return directions
    for inputs in directions:
        for i in (*range(11), 15):  # the matrices and the peepholes
            if inputs[i] is not None and (integers := weights.hybrid(inputs[i], channel_axis=None)) is None:
                return None
            inputs[i] = None if inputs[i] is None else integers
    return directions


def _activation(a: Any) -> str | None:
    """The op's, if it has the call's."""
    (gate, *others), *rest = (list(map(str, functions)) for functions in dict.fromkeys(a.functions))
    return _FUNCTIONS.get(others[0]) if gate == "sigmoid" and len(set(others)) == 1 and not rest else None


def _is_hybrid(a: Any) -> bool:
    return a.compute != "float" and bool(a.w_ih_scale or a.w_hh_scale or a.w_proj_scale)


def _weights(a: Any, d: int) -> list[Any]:
    def gates(rows: Value | None, wanted: str = "ifgo", odd: bool = True) -> list[Value | None]:
        if rows is None:
            return [None] * len(wanted)
        names = [gate for gate in a.gates if gate in wanted]
        blocks = dict(zip(names, chunk(rows, 0, len(names)), strict=True))
        if a.gates == "igo":  # TFLite keeps the forget gate, and sigmoid(-z) = 1 - sigmoid(z)
            blocks["f"] = -blocks.pop("i") if odd else blocks.pop("i")
        return [blocks.get(gate) for gate in wanted]

    def optional(tensors: Sequence[Value] | None) -> Value | None:
        return tensors[d] if tensors else None

    bias = a.bias[d] if a.bias else literal(torch.zeros(int(a.w_hh[d].shape[0])))
    return [
        *gates(float_weight(a, "w_ih", d)),
        *gates(float_weight(a, "w_hh", d)),
        *gates(optional(a.peephole), "ifo"),
        *gates(bias),
        float_weight(a, "w_proj", d) if a.w_proj else None,
        optional(a.proj_bias),
        *gates(optional(a.norm_gain), odd=False),
    ]


def _integer_weights(a: Any) -> list[Tensor | None]:
    kernel, inputs = parsed(a.integers), list[Tensor | None]()
    stored = type(a)(*map_nodes(a, known))
    for field, count in _COUNTS.items():
        scales = kernel.options[field] if getattr(a, field) else []
        if scales and not isinstance(rows := weight_of(stored, field), Constant):
            raise Unsupported("an integer LSTM's weights must be constants")
        blocks = zip(rows.tensor.chunk(len(scales)) if scales else (), scales, strict=True)
        inputs += [None] * (count - len(scales))
        inputs += [Tensor.holding(block, field, scales=(scale,)) for block, scale in blocks]
    return inputs


def _integer_lstm(w: Writer, a: Any, inputs: Sequence[Any]) -> Sequence[Value]:
    kernel, flipped = parsed(a.integers), [0] if a.reverse else []
    if kernel.name == "16x8" and not w.model.is_micro:
        raise Unsupported("LiteRT has no LSTM of int16 activations; pass runtime='micro'")
    source, h_grid, c_grid, *inner, held = (Grid(*grid) for grid in (*kernel.inputs, kernel.output))
    (steps, batch, _), out = a.x.shape, a.w_hh[0].shape[1]
    h, c = _variable(w, a, 0, 0, h_grid, held), _variable(w, a, 0, 1, c_grid, c_grid)
    # Only a kernel that misreads its peepholes tells one layout from the other.
    order = [1, 0, 2] if a.peephole and a.w_proj and not kernel.options["time_major"] else [0, 1, 2]
    x, options = T.permute(source.quantize(T.flip(a.x, flipped)), order), {"timeMajor": not order[0]}
    type, x, options = ("LSTM", x[0], {}) if kernel.name == "8x8_8" else (_SEQUENCE, x, options)
    y = w.op(
        type,
        *(x, *inputs[:17], h, c, *inputs[17:]),
        like=w.declare(Type(torch.float32, [*x.shape[:-1], out])).like(held),
        fusedActivationFunction=schema.ActivationFunctionType.TANH,
        cellClip=kernel.options["clip"],
        projClip=kernel.options["output_clip"],
        **options,
    )
    w.tensor(y).producer.intermediates = [Tensor(None, (0,), (0,), "intermediate").like(g) for g in inner]
    y = T.permute(y, order) if options else T.reshape(y, [steps, batch, out])
    last = c_grid.dequantize(final_state(w, c, y[-1][:, :1]))
    return held.dequantize(T.flip(y, flipped)), held.dequantize(y[-1][None]), last[None]


@writes(recurrent_ops.lstm)
def _lstm(w: Writer, *_: Any, **__: Any) -> Sequence[Value] | None:
    a = arguments_of(w.node)
    if not w.model.fuses_lstm or (directions := fused_weights(a)) is None:
        return as_loops(a._replace(integers="")) if a.integers else None
    if a.integers:
        return _integer_lstm(w, a, directions[0])
    results = []
    for d, inputs in enumerate(directions):
        flipped = [0] if a.reverse or d else []
        h, c = _variable(w, a, d, 0), _variable(w, a, d, 1)
        # TFLite Micro would misread int8 weights and other activations, but refuses the op's shorter form.
        gains = [] if (_is_hybrid(a) or _activation(a) != "TANH") and not a.norm_gain else inputs[17:]
        y = w.op(
            _SEQUENCE,
            *(T.flip(a.x, flipped), *inputs[:17], h, c, *gains),
            like=Type(a.x.dtype, [*a.x.shape[:2], a.w_hh[0].shape[1]]),
            fusedActivationFunction=getattr(schema.ActivationFunctionType, _activation(a) or ""),
            cellClip=max(a.cell_clip, 0.0),
            projClip=max(a.proj_clip, 0.0),
            timeMajor=True,
            asymmetricQuantizeInputs=a.compute == "int8_asymmetric",
        )
        results.append((T.flip(y, flipped), y[-1], final_state(w, c, y[-1][:, :1])))
    ys, hs, cs = zip(*results, strict=True)
    return T.cat(ys, -1), T.stack(hs), T.stack(cs)


def _variable(w: Writer, a: Any, d: int, i: int, *grids: Grid) -> Value:
    """A direction's h or c. The op updates it in place, so unless it is kept it is written before every call.

    An integer one has the grid on which the op reads it, and the grid on which the module holds it.
    """
    initial, size = (a.c0, a.hidden_size) if i else (a.h0, a.w_hh[0].shape[1])
    shape, kept_as = [a.x.shape[1], size], w.model.own_state.get((w.node, d, i))
    tensor = w.declare(Type(torch.float32, shape), kept_as or "").like(*grids[:1])
    tensor.variable = True
    if kept_as is not None:
        return w.value(tensor)
    if initial is None or is_zero(initial := grids[1].quantize(initial[d]) if grids else initial[d]):
        zero = literal(grids[1].zero * (initial is None), grids[1].dtype) if grids else literal(0.0)
        return w.op("FILL", w.ints(shape), Tensor.holding(zero.tensor), like=tensor)
    return w.op("BROADCAST_TO", initial, w.ints(shape), like=tensor)
