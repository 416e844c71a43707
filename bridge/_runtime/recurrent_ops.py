"""Registers `bridge::lstm`, `bridge::gru` and their backward ops with torch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _any_requires_grad

from bridge._calls import GruCall, LstmCall, result_shapes
from bridge._runtime import backends, input_dropout
from bridge._runtime.backward import has_dropout, new_rows, tape_shape, tensors_of
from bridge._runtime.backward_autograd import Invocation, record, refuse_tangents

# Saved modules embed these. Add defaulted arguments only: tensors before the star, others at the end.
_LSTM_ARGUMENTS = """
    Tensor x, Tensor[] w_ih, Tensor[] w_hh, Tensor[]? bias=None, Tensor? h0=None, Tensor? c0=None,
    Tensor? lengths=None, Tensor? mask=None, Tensor[]? w_ih_scale=None, Tensor[]? w_hh_scale=None,
    Tensor[]? peephole=None, Tensor[]? w_proj=None, Tensor[]? w_proj_scale=None, Tensor[]? proj_bias=None,
    Tensor[]? norm_gain=None, Tensor[]? w_ih_zero=None, Tensor[]? w_hh_zero=None,
    Tensor? x_noise=None, Tensor? h_noise=None, *,
    bool reverse=False, str gates="ifgo", str activations="sigmoid tanh tanh", float gate_clip=0.,
    float cell_clip=0., float proj_clip=0., float norm_eps=1e-08, bool repeat_output=False,
    str compute="float", str integers=""
"""
_GRU_ARGUMENTS = """
    Tensor x, Tensor[] w_ih, Tensor[] w_hh, Tensor[]? bias_ih=None, Tensor[]? bias_hh=None, Tensor? h0=None,
    Tensor? lengths=None, Tensor? mask=None, Tensor[]? w_ih_scale=None, Tensor[]? w_hh_scale=None,
    Tensor? x_noise=None, Tensor? h_noise=None, *,
    bool reverse=False, bool reset_after=True, str activations="sigmoid tanh", float gate_clip=0.,
    bool repeat_output=False, str compute="float"
"""

_library = torch.library.Library("bridge", "FRAGMENT")
# A dispatch mode, a tensor subclass or a transform adds a key to these.
_PLAIN_CPU = DispatchKeySet(DispatchKey.CPU).add(DispatchKey.AutogradCPU).raw_repr()
_PLAIN_CUDA = DispatchKeySet(DispatchKey.CUDA).add(DispatchKey.AutogradCUDA).raw_repr()


def _register(name: str, make_call: type[LstmCall] | type[GruCall], arguments: str, states: int) -> Any:
    def forward(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        return backends.dispatched(name, make_call, tensors, options)[0]

    def fake_forward(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        call = make_call(*tensors, **options)
        return tuple(map(call.x.new_empty, result_shapes(call)))

    def with_tape(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        call = make_call(*tensors, **options)
        call.check()
        tape = new_rows(call, tape_shape(call))
        results, route = backends.dispatched(
            name, make_call, tensors, options, None if has_dropout(call) else tape
        )
        return *results, tape.zero_() if route == "cudnn" else tape, _as_tensor(route)

    def fake_with_tape(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        call = make_call(*tensors, **options)
        backend = call.x.new_empty((), dtype=torch.uint8, device="cpu")
        return *fake_forward(*tensors, **options), new_rows(call, tape_shape(call)), backend

    def backward(
        grads: Sequence[Tensor], tape: Tensor, backend: Tensor, wanted: str, *tensors: Any, **options: Any
    ) -> list[Tensor]:
        call = make_call(*tensors, **options)
        with torch._C._DisableAutocast():
            return backends.gradients(name, call, grads, tape, backends.ROUTES[int(backend)], wanted.split())

    def fake_backward(
        grads: Sequence[Tensor], tape: Tensor, backend: Tensor, wanted: str, *tensors: Any, **options: Any
    ) -> list[Tensor]:
        call = make_call(*tensors, **options)
        return [
            tensor.new_empty(tensor.shape) for field in wanted.split() for tensor in tensors_of(call, field)
        ]

    noise_at = make_call._fields.index("x_noise")

    def autograd_kernel(op: Any, result_count: int) -> Callable[..., Any]:
        def run(keys: Any, *tensors: Any, **options: Any) -> Any:
            refuse_tangents(tensors)
            if len(tensors) == noise_at + 1 and op is forward_op:  # an x_noise, and no h_noise
                call = make_call(*tensors, **options)
                if input_dropout.can_go_ahead(call):
                    return input_dropout.ahead_of(op, call)
            # A second dispatch would be a quarter of a streaming step's cost.
            is_plain = keys.raw_repr() == _PLAIN_CPU
            if torch.is_grad_enabled() and _any_requires_grad(*tensors):
                if keys.raw_repr() == _PLAIN_CUDA and op is forward_op:
                    (call := make_call(*tensors, **options)).check()
                    if results := backends.under_autograd(name, call):
                        return results
                taping = with_tape if is_plain else partial(_below_autograd, taping_op, keys)
                return record(Invocation(make_call, tensors, options, taping, backward_op))[:result_count]
            if is_plain and op is forward_op:
                return backends.dispatched(name, make_call, tensors, options)[0]
            return _below_autograd(op, keys, *tensors, **options)

        return run

    results = ", ".join(["Tensor"] * (1 + states))
    forward_op = _define(name, f"({arguments}) -> ({results})", forward, fake_forward)
    # Autograd calls these two in its place. A traced backward would be compiled again for every length.
    taping_op = _define(
        f"{name}_with_tape", f"({arguments}) -> ({results}, Tensor, Tensor)", with_tape, fake_with_tape
    )
    backward_op = _define(
        f"{name}_backward",
        f"(Tensor[] grads, Tensor tape, Tensor backend, str wanted, {arguments}) -> Tensor[]",
        backward,
        fake_backward,
    )
    _library.impl(forward_op, autograd_kernel(forward_op, 1 + states), "Autograd", with_keyset=True)
    _library.impl(taping_op, autograd_kernel(taping_op, 3 + states), "Autograd", with_keyset=True)
    torch.library.register_autograd(backward_op, _refuse_second_derivative, lib=_library)
    refusing = torch.library.get_kernel(backward_op, "AutogradCPU").call_boxed

    def backward_on_cpu(keys: Any, *arguments: Any, **options: Any) -> list[Tensor]:
        if keys.raw_repr() == _PLAIN_CPU and not torch.is_grad_enabled():
            return backward(*arguments, **options)
        return refusing(keys, *arguments, **options)

    _library.impl(backward_op, backward_on_cpu, "AutogradCPU", with_keyset=True)
    _library.impl(forward_op, partial(_autocast, forward_op, make_call, "cpu"), "AutocastCPU")
    _library.impl(forward_op, partial(_autocast, forward_op, make_call, "cuda"), "AutocastCUDA")
    return forward_op


def _define(op: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(op + " ".join(schema.split()), tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(op, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bridge::{op}", fake, lib=_library)
    return getattr(torch.ops.bridge, op).default


def _below_autograd(op: Any, keys: Any, /, *tensors: Any, **options: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *tensors, **options)


def _as_tensor(route: str) -> Tensor:
    """A compiled graph chooses its backend as it runs, and only tensors pass from there to its backward."""
    return torch.scalar_tensor(backends.ROUTES.index(route), dtype=torch.uint8, device="cpu")


def _autocast(op: Any, make_call: Any, device: str, /, *tensors: Any, **options: Any) -> tuple[Tensor, ...]:
    """Results take autocast's dtype. A CPU computes in float32 anyway, so its inputs are not rounded."""
    narrow = torch.get_autocast_dtype(device)

    def cast(value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list | tuple):
            return [cast(tensor, dtype) for tensor in value]
        is_eligible = value is not None and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_eligible else value

    with torch._C._DisableAutocast():
        arguments = [
            cast(value, torch.float32 if device == "cpu" or field.endswith("_scale") else narrow)
            for field, value in zip(make_call._fields, tensors, strict=False)  # without trailing defaults
        ]
        return tuple(cast(op(*arguments, **options), narrow))


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("bridge's recurrent ops have no second derivative")


lstm = _register("lstm", LstmCall, _LSTM_ARGUMENTS, states=2)
gru = _register("gru", GruCall, _GRU_ARGUMENTS, states=1)
