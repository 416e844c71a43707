"""The arguments of `bridge::lstm` and `bridge::gru`, as every implementation receives them.

Sizes: T steps, B rows, I inputs, H cells, O outputs (H without a projection), D directions and
G gates. A list holds one tensor per direction. docs/recurrent-ops.md has the equations.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bridge._errors import BridgeError

# How many of (alpha, beta) each function takes.
ACTIVATION_ARITY = {
    "sigmoid": 0,
    "tanh": 0,
    "relu": 0,
    "softsign": 0,
    "softplus": 0,
    "elu": 1,
    "leaky_relu": 1,
    "thresholded_relu": 1,  # x if x > alpha, else 0
    "affine": 2,  # alpha x + beta
    "hard_sigmoid": 2,  # clip(alpha x + beta, 0, 1)
    "scaled_tanh": 2,  # alpha tanh(beta x)
    "clip": 2,  # clip(x, alpha, beta)
}
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_LISTS = (list, tuple)

Tensors = Sequence[Tensor] | None


class Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __str__(self) -> str:
        numbers = ",".join(map(repr, (self.alpha, self.beta)[: ACTIVATION_ARITY[self.name]]))
        return f"{self.name}({numbers})" if numbers else self.name


@lru_cache(maxsize=256)
def parse_activations(text: str, count: int, directions: int) -> tuple[tuple[Activation, ...], ...]:
    """Each direction's `count` functions, from text such as "hard_sigmoid(0.2,0.5) tanh tanh"."""
    functions = []
    for word in text.split():
        name, *numbers = re.split(r"[(,]", word.removesuffix(")"))
        if ACTIVATION_ARITY.get(name) != len(numbers):
            raise BridgeError(f"unknown activation {word!r}; the choices are {', '.join(ACTIVATION_ARITY)}")
        functions.append(Activation(name, *map(float, numbers)))
    if len(functions) == count:
        functions *= directions
    if len(functions) != count * directions:
        raise BridgeError(f"expected {count} activations, or {count} per direction, got {text!r}")
    return tuple(tuple(functions[d * count : (d + 1) * count]) for d in range(directions))


class LstmCall(NamedTuple):
    """The fields are the op's schema, in order. Saved modules embed it: only add defaulted fields."""

    x: Tensor  # [T, B, I]
    w_ih: Sequence[Tensor]  # [G*H, I], float or int8
    w_hh: Sequence[Tensor]  # [G*H, O], float or int8
    bias: Tensors = None  # [G*H]
    h0: Tensor | None = None  # [D, B, O]
    c0: Tensor | None = None  # [D, B, H]
    lengths: Tensor | None = None  # [B], int32 or int64: step t of a row runs if t < length
    mask: Tensor | None = None  # [T, B], bool: a step runs if true
    w_ih_scale: Tensors = None  # [G*H] or [1], given exactly when the weight is int8
    w_hh_scale: Tensors = None
    peephole: Tensors = None  # [(G-1)*H], in the order of `gates` without g
    w_proj: Tensors = None  # [O, H], float or int8
    w_proj_scale: Tensors = None  # [O] or [1]
    proj_bias: Tensors = None  # [O]
    norm_gain: Tensors = None  # [G*H]: turns on layer norm
    w_ih_zero: Tensors = None  # int8 zero points, [G*H] or [1]
    w_hh_zero: Tensors = None
    x_noise: Tensor | None = None  # [D, G or 1, T or 1, B, I]: dropout, which scales x as each gate sees it
    h_noise: Tensor | None = None  # [D, G or 1, B, O]: likewise for h, at every step
    # The rest are keyword-only in the schema.
    reverse: bool = False  # for one direction; of two, the second runs in reverse
    gates: str = "ifgo"  # row order; "igo" couples f = 1 - i, and "fgo" couples i = 1 - f
    activations: str = "sigmoid tanh tanh"  # for the gates, the candidate and the cell's output
    gate_clip: float = 0.0  # a clip of 0 is off
    cell_clip: float = 0.0
    proj_clip: float = 0.0
    norm_eps: float = 1e-8
    repeat_output: bool = False  # a skipped step repeats the last output instead of giving zeros
    compute: str = "float"  # the others round what meets an int8 weight: see int8.ROUNDINGS
    integers: str = ""  # makes it an integer LSTM of TFLite: see `_runtime/fixed_point/lstm.py`

    @property
    def hidden_size(self) -> int:
        return self.w_hh[0].shape[0] // len(self.gates)

    @property
    def functions(self) -> tuple[tuple[Activation, ...], ...]:
        return parse_activations(self.activations, 3, len(self.w_hh))

    @property
    def tape_widths(self) -> tuple[int, ...]:
        """What a step keeps for the backward: h before it, W x + R h, c before it, and the projection
        before its clip. W x + R h includes the bias, unless layer norm comes between them."""
        rows, out = self.w_hh[0].shape
        return out, rows, self.hidden_size, out if self.w_proj else 0

    @property
    def step_gradient_widths(self) -> tuple[int, ...]:
        """What unwinding a step leaves: the gradient of W x + R h, then the projection's input and the
        gradient of its product."""
        rows, out = self.w_hh[0].shape
        return (rows, self.hidden_size, out) if self.w_proj else (rows, 0, 0)

    def check(self) -> None:
        """Kernels index by these sizes without looking again."""
        if self.gates not in ("ifgo", "igo", "fgo"):
            raise BridgeError(f"gates must be 'ifgo', 'igo' or 'fgo', not {self.gates!r}")
        _check_sequence(self)
        x, directions, hidden = self.x, len(self.w_hh), self.hidden_size
        rows, out = hidden * len(self.gates), self.w_hh[0].shape[1] if self.w_proj else hidden
        _check_weight(self, "w_ih", (rows, x.shape[2]), self.w_ih_scale, self.w_ih_zero)
        _check_weight(self, "w_hh", (rows, out), self.w_hh_scale, self.w_hh_zero)
        _check_weight(self, "w_proj", (out, hidden), self.w_proj_scale)
        _check_list(self, "bias", (rows,))
        if self.peephole or self.proj_bias or self.norm_gain:
            _check_list(self, "peephole", (rows - hidden,))
            _check_list(self, "proj_bias", (out,))
            _check_list(self, "norm_gain", (rows,))
        _check_tensor("h0", self.h0, x, (directions, x.shape[1], out))
        _check_tensor("c0", self.c0, x, (directions, x.shape[1], hidden))
        if not self.w_proj and (self.proj_bias or self.proj_clip):
            raise BridgeError("proj_bias and proj_clip need w_proj")
        if self.integers and (directions > 1 or self.lengths is not None or self.mask is not None):
            raise BridgeError("an integer LSTM has one direction, and runs every step")


class GruCall(NamedTuple):
    """As `LstmCall`, with rows in the order reset, update, candidate."""

    x: Tensor  # [T, B, I]
    w_ih: Sequence[Tensor]  # [3H, I], float or int8
    w_hh: Sequence[Tensor]  # [3H, H], float or int8
    bias_ih: Tensors = None  # [3H]
    bias_hh: Tensors = None  # [3H]
    h0: Tensor | None = None  # [D, B, H]
    lengths: Tensor | None = None
    mask: Tensor | None = None
    w_ih_scale: Tensors = None
    w_hh_scale: Tensors = None
    x_noise: Tensor | None = None
    h_noise: Tensor | None = None
    # The rest are keyword-only in the schema.
    reverse: bool = False
    reset_after: bool = True  # the reset gate scales w_hh h + bias_hh, rather than h
    activations: str = "sigmoid tanh"  # for the gates and the candidate
    gate_clip: float = 0.0
    repeat_output: bool = False
    compute: str = "float"

    @property
    def hidden_size(self) -> int:
        return self.w_hh[0].shape[1]

    @property
    def functions(self) -> tuple[tuple[Activation, ...], ...]:
        return parse_activations(self.activations, 2, len(self.w_hh))

    @property
    def tape_widths(self) -> tuple[int, ...]:
        """h before the step, the sums of the reset and update gates, and the candidate's products with
        `w_ih` and `w_hh`. All include their biases."""
        return (self.hidden_size,) * 5

    @property
    def step_gradient_widths(self) -> tuple[int, ...]:
        """The gradient of W x. Then, of the candidate's product with `w_hh`, the gradient if
        `reset_after` and otherwise the input."""
        return 3 * self.hidden_size, self.hidden_size

    def check(self) -> None:
        _check_sequence(self)
        x, hidden = self.x, self.hidden_size
        _check_weight(self, "w_ih", (3 * hidden, x.shape[2]), self.w_ih_scale)
        _check_weight(self, "w_hh", (3 * hidden, hidden), self.w_hh_scale)
        _check_list(self, "bias_ih", (3 * hidden,))
        _check_list(self, "bias_hh", (3 * hidden,))
        _check_tensor("h0", self.h0, x, (len(self.w_hh), x.shape[1], hidden))


class Gradients(NamedTuple):
    """What a reverse time loop reads and fills, beside the tape of [D, T, B, sum(tape_widths)].

    All are contiguous, and float32 unless the call is float64. Skipped steps stay zero in `steps` and
    in the tape. The loop's call has `w_hh` and `w_proj` in that dtype too, with any scales applied.
    """

    y: Tensor  # [T, B, D*O]
    steps: Tensor  # [D, T, B, sum(step_gradient_widths)]
    h: Tensor  # [D, B, O]: of the final state on entry, and of the initial state on return
    c: Tensor | None = None  # [D, B, H]: likewise
    # An LSTM's vectors, if wanted, as [D, B, size]. They are zero on entry, and get each row's share.
    bias: Tensor | None = None
    peephole: Tensor | None = None
    norm_gain: Tensor | None = None


def result_shapes(call: LstmCall | GruCall) -> list[tuple[int, ...]]:
    (steps, batch, _), directions, out = call.x.shape, len(call.w_hh), call.w_hh[0].shape[1]
    sizes = (out, call.hidden_size) if isinstance(call, LstmCall) else (out,)
    return [(steps, batch, directions * out), *((directions, batch, size) for size in sizes)]


def flattened(arguments: Sequence[Any]) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The tensors of positional arguments, and for each argument None, the class Tensor, or a length."""
    tensors: list[Any] = []
    outline = list(arguments)
    for i, argument in enumerate(arguments):
        if type(argument) in _LISTS:
            tensors += argument
            outline[i] = len(argument)
        elif argument is not None:
            tensors.append(argument)
            outline[i] = Tensor
    return tensors, tuple(outline)


def _check_sequence(call: LstmCall | GruCall) -> None:
    x = call.x
    if x.ndim != 3 or x.dtype not in _FLOATS:
        raise BridgeError(f"x must be a float tensor of [steps, batch, inputs], not {_describe(x)}")
    if len(call.w_hh) not in (1, 2) or len(call.w_ih) != len(call.w_hh) or call.w_hh[0].ndim != 2:
        raise BridgeError("w_ih and w_hh must each hold one matrix per direction, for one or two directions")
    if call.reverse and len(call.w_hh) == 2:
        raise BridgeError("reverse applies to a single direction")
    if call.compute not in (choices := ("float", "int8", "int8_asymmetric", "uint8")):
        raise BridgeError(f"compute must be one of {choices}, not {call.compute!r}")
    if call.lengths is not None:
        dtype = torch.int32 if call.lengths.dtype == torch.int32 else torch.int64
        _check_tensor("lengths", call.lengths, x, x.shape[1:2], dtype)
    if call.mask is not None:
        _check_tensor("mask", call.mask, x, x.shape[:2], torch.bool)
    if call.x_noise is not None or call.h_noise is not None:
        steps = 1 if call.x_noise is not None and call.x_noise.shape[2:3] == (1,) else len(x)
        _check_noise(call, "x_noise", steps, *x.shape[1:])
        _check_noise(call, "h_noise", x.shape[1], call.w_hh[0].shape[1])


def _check_noise(call: LstmCall | GruCall, name: str, *sizes: int) -> None:
    if (noise := getattr(call, name)) is not None:
        gates = 1 if noise.shape[1:2] == (1,) else call.w_hh[0].shape[0] // call.hidden_size
        _check_tensor(name, noise, call.x, (len(call.w_hh), gates, *sizes))


def _check_weight(
    call: LstmCall | GruCall, name: str, shape: tuple[int, int], scales: Tensors, zeros: Tensors = None
) -> None:
    _check_list(call, name, shape, torch.int8 if scales else None)
    if not scales and not zeros:
        return
    # Half precision has too few bits for a scale, so autocast leaves it float32.
    is_wider = scales and call.x.itemsize == 2 and scales[0].dtype == torch.float32
    scale_dtype = torch.float32 if is_wider else None
    for suffix, tensors, dtype in (("scale", scales, scale_dtype), ("zero", zeros, torch.int8)):
        if tensors:
            per_tensor = tensors[0].shape == (1,)
            _check_list(call, f"{name}_{suffix}", (1,) if per_tensor else shape[:1], dtype)
    if (zeros and not scales) or (scales and not getattr(call, name)):
        raise BridgeError(f"{name} has zero points without scales, or scales without a weight")


def _check_list(
    call: LstmCall | GruCall, name: str, shape: Sequence[int], dtype: torch.dtype | None = None
) -> None:
    tensors = getattr(call, name)
    if tensors and len(tensors) != len(call.w_hh):
        raise BridgeError(f"{name} must hold one tensor per direction")
    for tensor in tensors or ():
        _check_tensor(name, tensor, call.x, shape, dtype)


def _check_tensor(
    name: str, tensor: Tensor | None, x: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None
) -> None:
    dtype = dtype or x.dtype
    if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype or tensor.device != x.device):
        raise BridgeError(f"{name} must be {dtype} {list(shape)} on {x.device}, not {_describe(tensor)}")


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
