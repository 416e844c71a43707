"""LSTM, GRU and RNN. Where the specification is silent, these do what onnxruntime does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from bridge._builder import Constant, F, Kind, T, Value
from bridge._builder.graph.constants import as_stored, as_weight, is_zero
from bridge._builder.graph.sizes import agree
from bridge._builder.lowering import recurrent_loops
from bridge._builder.operations import recurrent
from bridge._builder.operations.indexing import checked, chunk
from bridge._builder.operations.quantization import follows_its_layer, rearranged
from bridge._builder.operations.recurrent import reorder_gates
from bridge._builder.operations.tensors import cast
from bridge._calls import ACTIVATION_ARITY, Activation
from bridge._errors import Invalid, Unsupported
from bridge.frontends.onnx.ops.table import op, op_in
from bridge.frontends.registry import Floats

Direction = Literal["forward", "reverse", "bidirectional"]

# With the alpha and beta of the op of the same name, for when a layer gives none.
_ACTIVATIONS = {
    function.name.replace("_", ""): function
    for function in (
        *map(Activation, ("sigmoid", "tanh", "relu", "softsign", "softplus")),
        Activation("elu", 1.0),
        Activation("leaky_relu", 0.01),
        Activation("thresholded_relu", 1.0),
        Activation("affine", 1.0, 0.0),
        Activation("hard_sigmoid", 0.2, 0.5),
        Activation("scaled_tanh", 1.0, 1.0),
    )
}
_DISPUTED_DEFAULTS = ("thresholded_relu", "affine", "scaled_tanh")  # onnxruntime takes 0


def _functions(
    names: Sequence[str], alphas: Floats, betas: Floats, count: int, directions: int
) -> list[Activation]:
    functions, supplies = [], (list(alphas), list(betas))
    for name in names:
        if (function := _ACTIVATIONS.get(name.lower())) is None:
            raise Unsupported(f"the activation {name!r} is not supported")
        arity = ACTIVATION_ARITY[function.name]  # only a function that needs a number consumes one
        if function.name in _DISPUTED_DEFAULTS and not all(
            supplies[: 1 if function.name == "affine" else arity]
        ):
            raise Unsupported(
                f"runtimes disagree on what {name} means without activation_alpha and activation_beta"
            )
        numbers = [
            supply.pop(0) if supply else default
            for supply, default in zip(supplies[:arity], function[1:], strict=False)
        ]
        functions.append(Activation(function.name, *numbers))
    if len(functions) not in (count, count * directions) and (count, len(functions)) != (1, 2):
        raise Invalid(f"it needs {count} activations for each direction, and has {len(functions)}")
    return (functions * directions)[: count * directions]


@dataclass
class _Layer:
    """What the three ops share: layouts, directions and lengths."""

    direction: Direction
    layout: int
    lengths: Value | None

    @property
    def count(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def time_major(self, x: Any) -> Any:
        """A sequence or a state, to or from the op's layout."""
        return T.permute(x, [1, 0, 2]) if self.layout and x is not None else x

    def split(self, weights: Value, rank: int) -> list[Value]:
        if weights.ndim != rank:
            raise Invalid(f"a weight must have rank {rank}, and is {weights}")
        agree(weights.shape[0], self.count, what="the layer's and the weights' directions")
        if not follows_its_layer(weights) or weights.args[1].ndim not in (0, rank):
            return [T.select(as_weight(weights), 0, d) for d in range(self.count)]

        def picked(d: int) -> Callable[[Value], Value]:
            return lambda x: x[min(d, int(x.shape[0]) - 1)] if x.ndim else x

        return [rearranged(weights, picked(d), picked(d)) for d in range(self.count)]

    def gates(self, weights: Value | None, rank: int, source: str, target: str) -> list[Value] | None:
        return (
            None if weights is None else [reorder_gates(w, source, target) for w in self.split(weights, rank)]
        )

    def options(self, functions: Sequence[Activation], clip: float) -> dict[str, Any]:
        words = list(map(str, functions))
        half = words[: len(words) // self.count]
        return {
            "lengths": self.lengths,
            "reverse": self.direction == "reverse",
            "activations": " ".join(half if half * self.count == words else words),
            "gate_clip": clip,
        }

    def lstm(
        self,
        x: Value,
        weights: dict[str, Value],
        b: Value | None,
        h: Value | None,
        c: Value | None,
        p: Value | None,
        input_forget: int,
        name: str,
        options: dict[str, Any],
    ) -> list[Value]:
        gates = "igo" if input_forget else "ifgo"
        for field, tensor in weights.items():
            if field in recurrent.MATRICES or tensor.ndim > 1:
                options[field] = self.gates(tensor, 3 if field in recurrent.MATRICES else 2, "iofg", gates)
            else:  # one scale or zero point for each direction
                options[field] = self.split(tensor[:, None], 2)
        results = recurrent.lstm(
            self.time_major(x),
            name,
            bias=self.gates(None if b is None else T.add(*chunk(b, 1, 2)), 2, "iofg", gates),
            peephole=self.gates(p, 2, "iof", gates.replace("g", "")),
            h0=self.time_major(h),
            c0=self.time_major(c),
            gates=gates,
            **options,
        )
        return self.results(*results)

    def results(self, y: Value, *finals: Value) -> list[Value]:
        steps, batch, _ = y.shape
        if self.lengths is not None:
            checked(self.lengths, steps + 1)
        y = T.reshape(y, [steps, batch, self.count, finals[0].shape[2]])
        if self.lengths is not None:  # an empty row's state is zeroed, not kept
            finals = tuple(T.where((self.lengths > 0)[:, None], state, 0.0) for state in finals)
        return [T.permute(y, [1, 0, 2, 3] if self.layout else [0, 2, 1, 3]), *map(self.time_major, finals)]


@op
def LSTM(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh"),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
    _name: str,
) -> list[Value]:
    """Affine, ScaledTanh and ThresholdedRelu need their alpha and beta given."""
    layer = _Layer(direction, layout, sequence_lens)
    options = layer.options(_functions(activations, activation_alpha, activation_beta, 3, layer.count), clip)
    return layer.lstm(x, {"w_ih": w, "w_hh": r}, b, initial_h, initial_c, p, input_forget, _name, options)


@op_in("com.microsoft")
def DynamicQuantizeLSTM(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *quantization: Value,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh"),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    _name: str,
    _compute: str,
) -> list[Value]:
    """With `compute="int8"`, it rounds whole tensors as onnxruntime does."""
    if len(quantization) != 4 or None in quantization:
        raise Invalid("it needs a scale and a zero point for each weight")
    layer = _Layer(direction, 0, sequence_lens)
    weights: dict[str, Value] = {}
    for field, values, (scale, zero) in (("w_ih", w, quantization[:2]), ("w_hh", r, quantization[2:])):
        weights |= {field: T.permute(_signed(values), [0, 2, 1]), f"{field}_scale": as_stored(scale)}
        weights |= {} if is_zero(zero := _signed(zero)) else {f"{field}_zero": zero}
    options = layer.options(_functions(activations, activation_alpha, activation_beta, 3, layer.count), clip)
    options["compute"] = "uint8" if _compute == "int8" else "float"
    return layer.lstm(x, weights, b, initial_h, initial_c, p, input_forget, _name, options)


def _signed(x: Value) -> Value:
    """Shifting values and their zero point alike changes nothing."""
    if x.dtype != torch.uint8:
        return x
    if isinstance(x, Constant):
        return Constant((x.tensor ^ 128).view(torch.int8), x.name, Kind.STORED)
    return cast(x - 128, torch.int8)


@op
def GRU(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh"),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
    _name: str,
) -> list[Value]:
    """Affine, ScaledTanh and ThresholdedRelu need their alpha and beta given."""
    layer = _Layer(direction, layout, sequence_lens)
    bias_ih, bias_hh = (None, None) if b is None else chunk(b, 1, 2)
    results = recurrent.gru(
        layer.time_major(x),
        _name,
        w_ih=layer.gates(w, 3, "zrn", "rzn"),
        w_hh=layer.gates(r, 3, "zrn", "rzn"),
        bias_ih=layer.gates(bias_ih, 2, "zrn", "rzn"),
        bias_hh=layer.gates(bias_hh, 2, "zrn", "rzn"),
        h0=layer.time_major(initial_h),
        reset_after=bool(linear_before_reset),
        **layer.options(_functions(activations, activation_alpha, activation_beta, 2, layer.count), clip),
    )
    return layer.results(*results)


@op
def RNN(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = ("Tanh",),
    clip: float = 0.0,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> list[Value]:
    """Affine, ScaledTanh and ThresholdedRelu need their alpha and beta given."""
    layer = _Layer(direction, layout, sequence_lens)
    x, functions = (
        layer.time_major(x),
        _functions(activations, activation_alpha, activation_beta, 1, layer.count),
    )
    if x.ndim != 3:
        raise Invalid(f"the sequence must have rank 3, and is {x}")
    biases = [None] * layer.count if b is None else layer.split(T.add(*chunk(b, 1, 2)), 2)

    def one_way(w: Value, r: Value, bias: Value | None, function: Activation) -> recurrent_loops.Direction:
        return F.linear(x, w, bias), lambda z, h: [
            recurrent.activate(function, recurrent.clip(z + F.linear(h, r), clip))
        ]

    directions = list(map(one_way, layer.split(w, 3), layer.split(r, 3), biases, functions))
    initial, active = (
        [(layer.time_major(initial_h), r.shape[2])],
        recurrent_loops.steps_that_run(x, sequence_lens, None),
    )
    return layer.results(*recurrent_loops.run_directions(directions, initial, active, direction == "reverse"))
