"""The backward of the recurrent ops: a backend unwinds the steps, then whole GEMMs give the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from bridge._calls import Gradients, GruCall, LstmCall, result_shapes
from bridge._errors import BridgeError
from bridge._runtime import reference
from bridge._runtime.int8 import ROUNDINGS
from bridge._runtime.reference import float_weight

_Call = LstmCall | GruCall
_Matmul = Callable[[Tensor, Tensor], Tensor]
LSTM_VECTORS = ("bias", "peephole", "norm_gain")


def tape_shape(call: _Call) -> tuple[int, ...]:
    return len(call.w_hh), *call.x.shape[:2], 0 if has_dropout(call) else sum(call.tape_widths)


def new_rows(call: _Call, shape: Sequence[int]) -> Tensor:
    """Room for a row per step. Skipped steps are never written, and must add nothing to a GEMM."""
    make = call.x.new_empty if call.lengths is None and call.mask is None else call.x.new_zeros
    return make(shape, dtype=_wide_dtype(call))


def has_dropout(call: _Call) -> bool:
    return call.x_noise is not None or call.h_noise is not None


def needs_more_than_the_tape(call: _Call, wanted: Sequence[str]) -> bool:
    """The tape does not keep the levels to which each step rounded h, and a scale's gradient needs them."""
    return has_dropout(call) or (call.compute == "uint8" and any(name.endswith("_scale") for name in wanted))


def differentiable_fields(call: _Call) -> list[str]:
    """Those that ordinary training wants gradients of: not the scales of int8 weights."""
    given = [
        n for n, field in call._asdict().items() if isinstance(field, Tensor | list | tuple) and len(field)
    ]
    return [n for n in given if tensors_of(call, n)[0].is_floating_point() and not n.endswith("_scale")]


def tensors_of(call: _Call, name: str) -> Sequence[Tensor]:
    field = getattr(call, name)
    return [field] if isinstance(field, Tensor) else field


def check(call: _Call, grads: Sequence[Tensor], tape: Tensor) -> None:
    """Kernels index by these sizes without looking again."""
    call.check()
    given = [(tensor.shape, tensor.device) for tensor in (tape, *grads)]
    expected = [(shape, call.x.device) for shape in (tape_shape(call), *result_shapes(call))]
    if given != expected or tape.dtype != _wide_dtype(call):
        raise BridgeError("the tape and the gradients must be those of this call's forward")


def unwound(
    unwind: Callable[..., None], call: _Call, grads: Sequence[Tensor], tape: Tensor, wanted: Sequence[str]
) -> Gradients:
    """What the reverse time loop `unwind` makes of the gradients of the op's results."""
    directions, steps, batch, _ = tape.shape
    dy, *dstate = grads
    sizes = {name: getattr(call, name)[0].shape[0] for name in LSTM_VECTORS if name in wanted}
    gradients = Gradients(
        _as(tape.dtype, dy),
        new_rows(call, (directions, steps, batch, sum(call.step_gradient_widths))),
        *[_as(tape.dtype, grad.clone()) for grad in dstate],
        **{name: tape.new_zeros((directions, batch, size)) for name, size in sizes.items()},
    )
    unwind(_with_float_weights(call), tape, gradients)
    return gradients


def gradients_from(
    call: _Call, tape: Tensor, gradients: Gradients, wanted: Sequence[str], matmul: _Matmul = torch.mm
) -> list[Tensor]:
    """A gradient for each tensor of the `wanted` fields."""
    found: dict[str, list[Any]] = {name: [] for name in wanted} | {"h0": [gradients.h], "c0": [gradients.c]}
    kept, steps, dx = tape.flatten(1, 2), gradients.steps.flatten(1, 2), None
    for d in range(len(call.w_hh)):
        parts = steps[d].split_with_sizes(call.step_gradient_widths, -1)
        if "x" in wanted:
            share = matmul(parts[0], float_weight(call, "w_ih", d))
            dx = share if dx is None else dx.add_(share)
            found["x"] = [dx.view_as(call.x)]
        rules = _parameter_rules(call, d, kept[d], parts, gradients, matmul)
        for name in wanted:
            if name.endswith("_scale"):
                found[name].append(_scale_gradient(call, name, d, rules[name.removesuffix("_scale")]()))
            elif name in rules:
                found[name].append(rules[name]())
    pairs = [pair for name in wanted for pair in zip(tensors_of(call, name), found[name], strict=True)]
    return [_as(tensor.dtype, gradient) for tensor, gradient in pairs]


def _as(dtype: torch.dtype, x: Tensor) -> Tensor:
    """Even a `to` that has nothing to do takes microseconds."""
    return (x if x.dtype == dtype else x.to(dtype)).contiguous()


def _parameter_rules(
    call: _Call, d: int, tape: Tensor, parts: Sequence[Tensor], gradients: Gradients, matmul: _Matmul
) -> dict[str, Callable[[], Tensor]]:
    """How to compute each parameter's gradient, so that only the wanted ones cost anything."""
    h, (dsums, *others) = tape.narrow(1, 0, call.w_hh[0].shape[1]), parts

    def outer(name: str, dproduct: Tensor, inputs: Tensor) -> Tensor:
        rounding = ROUNDINGS.get(call.compute) if getattr(call, f"{name}_scale") else None
        return matmul(dproduct.t(), rounding(inputs, [-1]) if rounding else inputs)

    rules = {"w_ih": lambda: outer("w_ih", dsums, reference.running_inputs(call).flatten(0, 1))}
    if isinstance(call, LstmCall):
        unprojected, dprojection = others
        return rules | {
            "w_hh": lambda: outer("w_hh", dsums, h),
            "w_proj": lambda: outer("w_proj", dprojection, unprojected),
            "proj_bias": lambda: dprojection.sum(0),
            "bias": lambda: gradients.bias[d].sum(0),  # type: ignore[index]
            "peephole": lambda: gradients.peephole[d].sum(0),  # type: ignore[index]
            "norm_gain": lambda: gradients.norm_gain[d].sum(0),  # type: ignore[index]
        }
    dgates, dcandidate = dsums.tensor_split([2 * call.hidden_size], -1)
    drecurred, recurring = (others[0], h) if call.reset_after else (dcandidate, others[0])
    return rules | {
        "w_hh": lambda: torch.cat([outer("w_hh", dgates, h), outer("w_hh", drecurred, recurring)]),
        "bias_ih": lambda: dsums.sum(0),
        "bias_hh": lambda: torch.cat([dgates.sum(0), drecurred.sum(0)]),
    }


def _scale_gradient(call: _Call, name: str, d: int, dweight: Tensor) -> Tensor:
    weight, scale = name.removesuffix("_scale"), getattr(call, name)[d]
    unscaled: dict[str, Any] = {name: [torch.ones_like(scale)] * len(call.w_hh)}
    return (dweight * float_weight(call._replace(**unscaled), weight, d)).sum(1).sum_to_size(scale.shape)


def _with_float_weights(call: _Call) -> _Call:
    """The call with the matrices of the reverse time loop in the tape's dtype."""
    changes: dict[str, Any] = {}
    for name in ("w_hh", "w_proj"):
        if (weights := getattr(call, name, None)) and weights[0].dtype != _wide_dtype(call):
            changes[name] = [float_weight(call, name, d) for d in range(len(weights))]
            changes |= {field: None for field in (f"{name}_scale", f"{name}_zero") if field in call._fields}
    return call._replace(**changes) if changes else call


def through_the_reference(
    op: str, call: _Call, grads: Sequence[Tensor], wanted: Sequence[str]
) -> list[Tensor]:
    def run(fields: dict[str, Any]) -> tuple[Tensor, ...]:
        return getattr(reference, op)(call._replace(**fields))

    pullback = torch.func.vjp(run, {name: getattr(call, name) for name in wanted})[1]
    found = call._replace(**pullback(tuple(grads))[0])
    # Autograd may hand back one of `grads`, and an op's result must be its own.
    return [
        g.clone(memory_format=torch.contiguous_format) for name in wanted for g in tensors_of(found, name)
    ]


def _wide_dtype(call: _Call) -> torch.dtype:
    return torch.float64 if call.x.dtype == torch.float64 else torch.float32
