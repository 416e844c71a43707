"""Registers `bridge::lstm`, `bridge::gru` and their backward ops with torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _any_requires_grad
from torch.utils import _pytree as pytree

from bridge._calls import GruCall, LstmCall
from bridge._runtime import backends, reference

# Saved modules embed these. Add defaulted arguments only: tensors before the star, others at the end.
_LSTM_ARGUMENTS = """
    Tensor x, Tensor[] w_ih, Tensor[] w_hh, Tensor[]? bias=None, Tensor? h0=None, Tensor? c0=None,
    Tensor? lengths=None, Tensor? mask=None, Tensor[]? w_ih_scale=None, Tensor[]? w_hh_scale=None,
    Tensor[]? peephole=None, Tensor[]? w_proj=None, Tensor[]? w_proj_scale=None, Tensor[]? proj_bias=None,
    Tensor[]? norm_gain=None, Tensor[]? w_ih_zero=None, Tensor[]? w_hh_zero=None,
    Tensor? x_noise=None, Tensor? h_noise=None, *,
    bool reverse=False, str gates="ifgo", str activations="sigmoid tanh tanh", float gate_clip=0.,
    float cell_clip=0., float proj_clip=0., float norm_eps=1e-08, bool repeat_output=False,
    str compute="float"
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


def _register(name: str, make_call: Callable[..., LstmCall | GruCall], arguments: str, states: int) -> Any:
    def forward(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        call = make_call(*tensors, **options)
        call.check()
        return backends.choose(name, call)(call)

    def fake_forward(*tensors: Any, **options: Any) -> tuple[Tensor, ...]:
        call = make_call(*tensors, **options)
        x, directions, out = call.x, len(call.w_hh), call.w_hh[0].shape[1]
        finals = [x.new_empty(directions, x.shape[1], size) for size in (out, call.hidden_size)[:states]]
        return x.new_empty(*x.shape[:2], directions * out), *finals

    def backward(grads: Sequence[Tensor], *tensors: Any, **options: Any) -> list[Tensor]:
        """The gradient of each float tensor in `tensors`, by running the reference again."""

        def run(*floats: Tensor) -> tuple[Tensor, ...]:
            return getattr(reference, name)(make_call(*_with_floats(tensors, floats), **options))

        pullback = torch.func.vjp(run, *_floats(tensors))[1]
        return [grad.clone(memory_format=torch.contiguous_format) for grad in pullback(tuple(grads))]

    def fake_backward(grads: Sequence[Tensor], *tensors: Any, **options: Any) -> list[Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in _floats(tensors)]

    def save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: Any) -> None:
        leaves, ctx.structure = pytree.tree_flatten(inputs)
        ctx.save_for_backward(*leaves)
        ctx.options = keyword_only_inputs

    def differentiate(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        tensors = pytree.tree_unflatten(ctx.saved_tensors, ctx.structure)
        floats = iter(backward_op(list(grads), *tensors, **ctx.options))
        results = pytree.tree_map(lambda leaf: next(floats) if _is_float(leaf) else None, tensors)
        return results[: len(ctx.needs_input_grad)]  # the dispatcher drops trailing defaults

    def define(op: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        _library.define(op + " ".join(schema.split()), tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(op, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"bridge::{op}", fake, lib=_library)
        return getattr(torch.ops.bridge, op).default

    forward_op = define(name, f"({arguments}) -> (Tensor{', Tensor' * states})", forward, fake_forward)
    # A second op, because a traced backward would be compiled again for every length.
    backward_op = define(
        f"{name}_backward", f"(Tensor[] grads, {arguments}) -> Tensor[]", backward, fake_backward
    )
    torch.library.register_autograd(forward_op, differentiate, setup_context=save, lib=_library)
    torch.library.register_autograd(backward_op, _refuse_second_derivative, lib=_library)
    _skip_idle_autograd(forward_op, forward)
    return forward_op


def _skip_idle_autograd(op: Any, forward: Callable[..., Any]) -> None:
    """Runs `forward` at once for plain CPU tensors that need no gradient.

    torch's autograd layer would dispatch a second time, which is a quarter of a streaming step's cost.
    """
    through_autograd = torch.library.get_kernel(op, "AutogradCPU")

    def run(keys: Any, *tensors: Any, **options: Any) -> Any:
        if keys.raw_repr() == _PLAIN_CPU and not (torch.is_grad_enabled() and _any_requires_grad(*tensors)):
            return forward(*tensors, **options)
        return through_autograd.call_boxed(keys, *tensors, **options)

    _library.impl(op, run, "AutogradCPU", with_keyset=True)


def _refuse_second_derivative(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError("bridge's recurrent ops have no second derivative")


def _is_float(leaf: Tensor | None) -> bool:
    return leaf is not None and leaf.is_floating_point()


def _floats(tensors: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tensors) if _is_float(leaf)]


def _with_floats(tensors: Any, floats: Sequence[Tensor]) -> Any:
    remaining = iter(floats)
    return pytree.tree_map(lambda leaf: next(remaining) if _is_float(leaf) else leaf, tensors)


lstm = _register("lstm", LstmCall, _LSTM_ARGUMENTS, states=2)
gru = _register("gru", GruCall, _GRU_ARGUMENTS, states=1)
