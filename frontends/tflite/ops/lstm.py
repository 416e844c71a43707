"""The three LSTM ops, each as one `bridge::lstm`."""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from bridge._builder import Constant, Dim, Kind, T, Value
from bridge._builder.graph.constants import literal
from bridge._builder.operations import recurrent
from bridge._builder.operations.indexing import chunk, split
from bridge._builder.operations.quantization import Grid, dequantize, quantized_parts
from bridge._builder.operations.tensors import full
from bridge._errors import Invalid, Unsupported
from bridge._runtime.fixed_point.kernel import Kernel, integers
from bridge._runtime.fixed_point.lstm import by_row
from bridge.frontends.tflite.operands import Operands
from bridge.frontends.tflite.ops.table import op
from bridge.frontends.tflite.storage import grid_of

if TYPE_CHECKING:
    from bridge.frontends.tflite.translator import Variable

Variables = Callable[[int], Any]  # the Variable at a position among the inputs

_POSITIONS = {"w_ih": range(1, 5), "w_hh": range(5, 9), "peephole": range(9, 12), "bias": range(12, 16)}
_POSITIONS |= {"w_proj": range(16, 17), "proj_bias": range(17, 18), "norm_gain": range(20, 24)}
_ACTIVATIONS = {"TANH": "tanh", "RELU": "relu", "RELU6": "clip(0.0,6.0)", "RELU_N1_TO_1": "clip(-1.0,1.0)"}


class _Cell(NamedTuple):
    """The options that all directions share."""

    activation: str = "NONE"
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    asymmetric_quantize_inputs: bool = False
    rounds: bool = False
    time_major: bool = True

    def arguments(self, tensors: Sequence[Any], gains: Sequence[Any] = ()) -> dict[str, Any]:
        """One direction's arguments of `bridge::lstm`, from its 17 weights in TFLite's order."""
        if self.activation not in _ACTIVATIONS:
            raise Unsupported(f"the activation {self.activation} is not supported: LiteRT mishandles it")
        first = 1 if tensors[0] is None else 0  # a coupled input gate has no tensors
        projection, projection_bias = tensors[15:17]
        recurrent_weights = [_square(w) if w is not None and w.ndim == 1 else w for w in tensors[4:8]]
        lists = {
            "w_ih": _joined(tensors[first:4]),
            "w_hh": _joined(recurrent_weights[first:]),
            "peephole": _joined(tensors[8 + first : 11]),
            "bias": _joined(tensors[11 + first : 15]),
            "norm_gain": _joined(gains[first:]),
            "w_proj": projection,
            "proj_bias": None if projection is None else projection_bias,
        }
        function = _ACTIVATIONS[self.activation]
        rounding = "int8_asymmetric" if self.asymmetric_quantize_inputs else "int8"
        return {name: [x] for name, x in lists.items() if x is not None} | {
            "gates": "ifgo"[first:],
            "activations": f"sigmoid {function} {function}",
            "cell_clip": max(self.cell_clip, 0.0),
            "proj_clip": 0.0 if projection is None else max(self.proj_clip, 0.0),
            "compute": rounding if self.rounds else "float",
        }


def _square(diagonal: Value) -> Value:
    if not isinstance(diagonal, Constant):
        raise Unsupported("diagonal recurrent weights must be float constants")
    return Constant(torch.diag(diagonal.tensor), diagonal.name, Kind.FROZEN)  # training would fill it in


def _joined(gates: Sequence[Any]) -> Value | None:
    """The gates' rows in one tensor. Each gate's int8 weights keep their own scale."""
    if all(gate is None for gate in gates):
        return None
    if None in gates:
        raise Invalid("some of its gates lack a tensor that the others have")
    parts: list[Any] = [quantized_parts(gate) for gate in gates]
    if not all(parts):
        return T.cat(gates)
    scales = [scale.tensor.expand(len(values.tensor), *[1] * (values.ndim - 1)) for values, scale in parts]
    return dequantize(T.cat([values for values, _ in parts]), Constant(torch.cat(scales), parts[0][1].name))


def _check_scales(tensors: Sequence[Any], hybrid: bool) -> None:
    if hybrid and any(x is not None and (p := quantized_parts(x)) and p[1].ndim for x in tensors):
        raise Unsupported("LiteRT's hybrid LSTM misreads weights with a scale for each row")


def _run(
    x: Value, directions: Sequence[dict[str, Any]], states: Sequence["Variable"], name: str, **more: Any
) -> Value:
    """`x` is time major, and `states` holds h and c for each direction."""
    arguments = {
        key: [*value, *(other[key][0] for other in directions[1:])] if isinstance(value, list) else value
        for key, value in directions[0].items()
    }
    sizes = _sizes(arguments)
    initial = [
        T.reshape(s.read(x.shape[1], sizes[i % 2]), [x.shape[1], sizes[i % 2]]) for i, s in enumerate(states)
    ]
    if grid := states[1].grid:  # an integer cell saturates
        limit = grid.scale * torch.iinfo(grid.dtype).max
        arguments["cell_clip"] = min(arguments["cell_clip"] or limit, limit)
    y, *finals = recurrent.lstm(
        x, name, h0=T.stack(initial[::2]), c0=T.stack(initial[1::2]), **arguments, **more
    )
    for i, state in enumerate(states):
        state.write(finals[i % 2][i // 2])
    return y


def _sizes(arguments: dict[str, Any]) -> tuple[Dim, Dim]:
    """Of h and of c."""
    rows, outputs = arguments["w_hh"][0].shape
    return outputs, rows // len(arguments["gates"])


def time_major_view(x: Value, time_major: bool) -> Value:
    if x.ndim != 3:
        raise Invalid(f"the sequence must have rank 3, and is {x}")
    return x if time_major else T.permute(x, [1, 0, 2])


def _one_direction(
    x: Value, operands: Operands, cell: _Cell, variable: Variables, intermediates: Sequence[Any], name: str
) -> list[Value]:
    """The op's results, with y last and time major."""
    if len(intermediates) == 12 and len(operands.values) == 24:
        _drop_what_8x8_8_ignores(operands.values)
    inputs = operands.values[1:]
    if len(inputs) not in (17, 19, 23):
        raise Invalid(f"it takes 18, 20 or 24 inputs, not {len(inputs) + 1}")
    _check_scales(inputs, cell.rounds)
    arguments = cell.arguments(inputs[:17], inputs[19:])
    if len(inputs) > 17 and variable(18).grid:
        h, c = variable(18), variable(19)
        kernel = _kernel(operands, cell, h.grid, c.grid, intermediates)
        return [_integer(x, arguments, kernel, operands, h, c, name)]
    if len(inputs) > 17:
        return [_run(x, [arguments], [variable(18), variable(19)], name)]
    # The oldest form keeps its state in its outputs, which are scratch memory, h, c and y.
    states = [variable(-3), variable(-2)]
    y = _run(x, [arguments], states, name)
    scratch = full([x.shape[1], arguments["w_hh"][0].shape[0]], 0.0, x.dtype)
    return [scratch, *(state.value for state in states), y]


def _drop_what_8x8_8_ignores(values: list[Any]) -> None:
    """That kernel always couples its gates, has no peepholes, and loses h on the way to its output gate."""
    for unread in (1, 5, 9, 10, 11, 12, 20):
        values[unread] = None
    if parts := quantized_parts(values[8]):
        values[8] = dequantize(Constant(parts[0].tensor * 0, parts[0].name, Kind.STORED), parts[1])


def _present(operands: Operands, field: str) -> list[int]:
    return [i for i in _POSITIONS[field] if i < len(operands.values) and operands.values[i] is not None]


def _kernel(operands: Operands, cell: _Cell, h: Grid, c: Grid | None, intermediates: Sequence[Any]) -> Kernel:
    grids: dict[str, Any] = {
        field: list(map(operands.grid, _present(operands, field))) for field in _POSITIONS
    }
    x, y = operands.grid(0), operands.output
    if not (x and y and c and c.dtype == torch.int16 and all(map(all, grids.values()))):
        raise Invalid("some of its tensors are quantised, and others are not")
    options: dict[str, Any] = {
        field: [grid.scale for grid in found] for field, found in grids.items() if found
    }
    options |= {"clip": cell.cell_clip, "output_clip": cell.proj_clip * (h.scale / y.scale)}
    inner: list[Any] = [grid_of(tensor) for tensor in intermediates]
    form = "16x8" if x.dtype == torch.int16 else "8x8_8" if len(inner) == 12 else "8x8_16"
    extras = {"peephole", "w_proj", "norm_gain"} & set(options)
    if form == "16x8":
        fits, inner = not extras and len(options["w_ih"]) == 4, [*[None] * 4, h]
    elif form == "8x8_8":
        fits = extras >= {"w_proj", "norm_gain"} and all(inner[-3 * len(options["w_ih"]) :])
    else:
        fits = len(inner) == 5 and all(inner[-1 - len(options.get("norm_gain", ())) :])
        fits = fits and ("w_proj" not in options or inner[-1].zero > -128)
    if not fits or cell.activation != "TANH":
        raise Unsupported(f"the integer kernel {form} has no form with these tensors and this activation")
    inner = [grid or Grid(torch.int16, 2.0**-12, 0) for grid in inner]
    held = h if "w_proj" in options else inner[4]
    return Kernel(form, [x, h, c, *inner], held, options | {"time_major": cell.time_major})


def _integer(
    x: Value, arguments: dict[str, Any], kernel: Kernel, operands: Operands, h: Any, c: Any, name: str
) -> Value:
    """The kernel copies the same integers to h and to y, whatever scales those declare.

    Without a projection it rounds to its last intermediate's grid, and reads h back on h's own. The two
    often differ. The recurrent weights and the bias make up for that wherever the call runs in floats.
    """
    if (held := kernel.output) != h.grid:
        if (parts := quantized_parts(arguments["w_hh"][0])) is None or "norm_gain" in arguments:
            raise Unsupported("its output state and its last intermediate must have one scale and zero point")
        values, scale = parts
        shift = values.tensor.sum(1) * scale.tensor.flatten() * ((held.zero - h.grid.zero) * h.grid.scale)
        rescaled = Constant(scale.tensor * (h.grid.scale / held.scale), scale.name)
        arguments |= {"w_hh": [dequantize(values, rescaled)], "bias": [arguments["bias"][0] + literal(shift)]}
        h = replace(h, grid=held)
    if "peephole" in arguments and operator.gt(*_sizes(arguments)):
        raise Unsupported(
            "with peepholes, LiteRT's kernel overruns a cell that is smaller than its projection"
        )
    options = dict(kernel.options)
    for field in {"bias", "proj_bias"} & set(arguments):
        stored = torch.cat([operands.given[i].tensor for i in _present(operands, field)]).long()
        grid = Grid(torch.int64, by_row(options[field], len(stored)), 0)
        if (rest := stored - integers(arguments[field][0].tensor, grid)).any():
            options[f"{field}_rest"] = rest.tolist()
    if kernel.name == "8x8_8" or -15 <= round(math.log2(c.grid.scale)) < 0:
        arguments["integers"] = str(kernel._replace(options=options))
    else:
        _warn_of_floats(name, "LiteRT's kernel skips the tanh of a cell with this scale")
    return h.grid.quantize(_run(x, [arguments], [h, c], name))


def _warn_of_floats(name: str, cause: str) -> None:
    warnings.warn(f"the LSTM {name!r} computes in float, and not LiteRT's integers: {cause}", stacklevel=1)


@op
def UNIDIRECTIONAL_SEQUENCE_LSTM(
    x: Value,
    *inputs: Any,
    activation: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    asymmetric_quantize_inputs: bool = False,
    time_major: bool = False,
    diagonal_recurrent_tensors: bool = False,
    _intermediates: Sequence[Any],
    _operands: Operands,
    _rounds: bool,
    _variable: Variables,
    _name: str,
) -> list[Value]:
    cell = _Cell(activation, cell_clip, proj_clip, asymmetric_quantize_inputs, _rounds, time_major)
    *rest, y = _one_direction(
        time_major_view(x, time_major), _operands, cell, _variable, _intermediates, _name
    )
    return [*rest, time_major_view(y, time_major)]


@op
def LSTM(
    x: Value,
    *inputs: Any,
    activation: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    asymmetric_quantize_inputs: bool = False,
    kernel_type: Literal[0, 1] = 0,
    _intermediates: Sequence[Any],
    _operands: Operands,
    _rounds: bool,
    _variable: Variables,
    _name: str,
) -> list[Value]:
    if kernel_type == 1:
        return _basic(x, inputs[1], inputs[2], _variable(1), _variable(4), _name)
    cell = _Cell(activation, cell_clip, proj_clip, asymmetric_quantize_inputs, _rounds)
    *rest, y = _one_direction(x[None], _operands, cell, _variable, _intermediates, _name)
    return [*rest, y[0]]


def _basic(x: Value, weight: Value, bias: Value, h: "Variable", c: "Variable", name: str) -> list[Value]:
    """Its last two outputs are scratch memory. It ignores the options."""
    if x.ndim != 2:
        raise Unsupported(f"the basic kernel's input must have rank 2, and is {x}")
    if h.grid:
        _warn_of_floats(name, "LiteRT's basic kernel rounds differently from one processor to another")
    hidden = weight.shape[0] // 4
    w_ih, w_hh = split(weight, 1, [weight.shape[1] - hidden, hidden])
    tensors = {"w_ih": w_ih, "w_hh": w_hh, "bias": bias}
    arguments = {key: [recurrent.reorder_gates(rows, "igfo", "ifgo")] for key, rows in tensors.items()}
    _run(x[None], [arguments | {"gates": "ifgo", "cell_clip": 0.0}], [h, c], name)
    return [h.value, c.value, *(full([x.shape[0], size], 0.0, x.dtype) for size in weight.shape[::-1])]


@op
def BIDIRECTIONAL_SEQUENCE_LSTM(
    x: Value,
    *inputs: Any,
    activation: str = "NONE",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
    asymmetric_quantize_inputs: bool = False,
    merge_outputs: bool = False,
    time_major: bool = True,
    _rounds: bool,
    _variable: Variables,
    _name: str,
) -> list[Value]:
    """With auxiliary weights, only `compute="float"`."""
    if len(inputs) != 47:
        raise Invalid(f"it takes 48 inputs, not {len(inputs) + 1}")
    _check_scales(inputs, _rounds)
    cell = _Cell(activation, cell_clip, proj_clip, asymmetric_quantize_inputs, _rounds)
    forward, backward = cell.arguments(inputs[:17]), cell.arguments(inputs[17:34])
    states, extra = [_variable(position) for position in range(35, 39)], inputs[38]
    sequences = [time_major_view(x, time_major)] * 2
    if extra is not None and inputs[40] is None:  # without weights, it feeds the backward direction
        sequences[1] = time_major_view(extra, time_major)
    elif extra is not None:
        if _rounds:
            raise Unsupported("compute='int8' does not support auxiliary weights")
        sequences = [time_major_view(T.cat([x, extra], -1), time_major)] * 2
        for arguments, weights in ((forward, inputs[39:43]), (backward, inputs[43:47])):
            arguments["w_ih"] = [T.cat([*arguments["w_ih"], _joined(weights[-len(arguments["gates"]) :])], 1)]
    if sequences[0] is sequences[1] and _layout(forward) == _layout(backward):
        y = _run(sequences[0], [forward, backward], states, _name)
        results = [y] if merge_outputs else chunk(y, -1, 2)
    else:
        results = [
            _run(sequences[0], [forward], states[:2], _name),
            _run(sequences[1], [backward], states[2:], f"{_name}_reverse", reverse=True),
        ]
        results = [T.cat(results, -1)] if merge_outputs else results
    return [time_major_view(y, time_major) for y in results]


def _layout(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value[0].shape if isinstance(value, list) else value for key, value in arguments.items()}
