"""Connects a recurrent op to autograd. `torch.library.register_autograd` could not keep a tape."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from bridge._calls import GruCall, LstmCall, flattened, result_shapes


class Invocation(NamedTuple):
    """A call of an op as the dispatcher passes it, with the two functions that differentiate it."""

    make_call: type[LstmCall] | type[GruCall]
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    forward_with_tape: Callable[..., tuple[Tensor, ...]]
    backward: Callable[..., list[Tensor]]


def record(invocation: Invocation) -> tuple[Tensor, ...]:
    """The results of `forward_with_tape`, in the autograd graph."""
    return _Recurrence.apply(invocation, *flattened(invocation.arguments)[0])


def refuse_tangents(arguments: tuple[Any, ...]) -> None:
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in flattened(arguments)[0]
    ):
        raise NotImplementedError("bridge's recurrent ops have no forward-mode derivative")


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, invocation: Invocation, *leaves: Tensor) -> tuple[Tensor, ...]:
        results = invocation.forward_with_tape(*invocation.arguments, **invocation.options)
        ctx.save_for_backward(*results[-2:], *leaves)
        ctx.mark_non_differentiable(*results[-2:])
        ctx.set_materialize_grads(False)  # or the tape would get a gradient of zeros
        # Only `save_for_backward` may hold tensors, so that hooks can move or drop them.
        ctx.invocation = invocation._replace(arguments=flattened(invocation.arguments)[1])
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        make_call, outlines, options, _, backward = ctx.invocation
        (tape, backend, *leaves), needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        arguments: list[Any] = []
        positions: list[int] = []
        wanted, start = [], 0
        for name, outline in zip(make_call._fields, outlines, strict=False):  # without trailing defaults
            if outline is None:
                arguments.append(None)
                continue
            stop = start + (1 if outline is Tensor else outline)
            arguments.append(leaves[start] if outline is Tensor else leaves[start:stop])
            if any(needed[start:stop]):
                wanted.append(name)
                positions += range(start, stop)
            start = stop

        shapes = result_shapes(make_call(*arguments, **options))
        given = [leaves[0].new_zeros(s) if g is None else g for g, s in zip(grads[:-2], shapes, strict=True)]
        found = backward(given, tape, backend, " ".join(wanted), *arguments, **options)
        by_position = dict(zip(positions, found, strict=True))
        return None, *map(by_position.get, range(len(leaves)))
