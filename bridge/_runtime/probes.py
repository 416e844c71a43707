"""Holds an implementation of a recurrent op against the reference in float64, on seeded inputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from bridge._calls import GruCall, LstmCall, result_shapes
from bridge._runtime import backward_reference, reference
from bridge._runtime.backward import tape_shape, unwound

_Call = LstmCall | GruCall

STEPS = 4  # each of the barrier's two mailboxes is written again after it has been read
# Four times what the tests allow. A false alarm costs a user the kernels, and a real fault is far larger.
_TOLERANCES = {torch.float32: 4e-5, torch.float16: 8e-3, torch.bfloat16: 8e-2}


class Mismatch(Exception):
    """How a result differs from the reference's."""


def fault_of(check: Callable[..., object], *arguments: Any) -> str:
    """Empty if the check passes."""
    try:
        check(*arguments)
    except torch.OutOfMemoryError:  # which says nothing about the implementation
        raise
    except Exception as error:
        return described(error)
    return ""


def described(error: Exception) -> str:
    text = " ".join(str(error).split())[-300:]  # a compiler's message ends with its cause
    return text if isinstance(error, Mismatch) else f"{type(error).__name__}: {text}"


def seeded_like(call: _Call, steps: int, batch: int) -> _Call:
    """A call with the same options, layer sizes and dtypes. It reads no value of `call`."""
    on: dict[str, Any] = {"device": call.x.device, "generator": torch.Generator(call.x.device).manual_seed(0)}
    row = torch.arange(batch, device=call.x.device)

    def seeded(name: str, like: Tensor) -> Tensor:
        if name == "lengths":
            return (steps - row % 3).to(like.dtype)
        if name == "mask":
            return (torch.arange(steps, device=row.device)[:, None] + row) % 4 != 2
        if like.dtype == torch.int8:
            return torch.randint(-128, 128, like.shape, dtype=like.dtype, **on)
        shape = (steps if name == "x" else len(like), batch, like.shape[2]) if like.ndim == 3 else like.shape
        values = torch.rand(shape, dtype=torch.float32, **on) * 2 - 1
        if name.startswith("w_"):  # sums stay near 1, where the gates neither saturate nor ignore an error
            inputs = getattr(call, name.removesuffix("_scale"))[0].shape[1]
            values = ((values + 2) / 384 if name.endswith("_scale") else values) * inputs**-0.5
        return values.to(like.dtype)

    return type(call)(
        *(tree_map_only(Tensor, partial(seeded, name), x) for name, x in call._asdict().items())
    )


def seeded_grads(probe: _Call) -> list[Tensor]:
    """A gradient for each result."""
    generator = torch.Generator(probe.x.device).manual_seed(1)
    return [probe.x.new_empty(shape).uniform_(-1, 1, generator=generator) for shape in result_shapes(probe)]


def new_tape(probe: _Call, dtype: torch.dtype = torch.float32) -> Tensor:
    return probe.x.new_zeros(tape_shape(probe), dtype=dtype)


def check_forward(op: str, forward: Callable[..., Any], probe: _Call, taped: bool, tf32: bool) -> None:
    tapes = [new_tape(probe, dtype) for dtype in (torch.float32, torch.float64) if taped]
    found = forward(probe, *tapes[:1])
    expected = getattr(reference, op)(in_float64(probe), *tapes[1:])
    compare(probe, tf32, [*found, *tapes[:1]], [*expected, *tapes[1:]])


def check_backward(
    op: str, unwind: Callable[..., None], probe: _Call, wanted: Sequence[str], tf32: bool
) -> None:
    """Both unwind the reference's tape, so that a fault of the forward is not blamed on the backward."""
    getattr(reference, op)(probe, tape := new_tape(probe))
    grads, exact = seeded_grads(probe), getattr(backward_reference, f"unwind_{op}")

    def filled(unwind: Callable[..., None], call: _Call, tape: Tensor) -> list[Tensor]:
        return [part for part in unwound(unwind, call, grads, tape, wanted) if part is not None]

    # Rounding decides on which side of a clip's corner a value falls, and both slopes are right there.
    sides = [filled(exact, in_float64(probe), tape.double() * (1 + nudge)) for nudge in (0, -1e-6, 1e-6)]
    compare(probe, tf32, filled(unwind, probe, tape), *sides)


def compare(probe: _Call, tf32: bool, found: Iterable[Tensor], *expected: Iterable[Tensor]) -> None:
    """Each tensor must be near the range of its expected values, relative to the largest of them.

    `tf32` says that the implementation follows torch's TF32 switch for RNNs.
    """
    switch = torch.backends.cudnn.rnn.fp32_precision  # type: ignore[attr-defined]
    is_tf32 = tf32 and switch == "tf32" and probe.x.dtype == torch.float32
    tolerance = _TOLERANCES[torch.float16 if is_tf32 or probe.compute != "float" else probe.x.dtype]
    for ours, *theirs in zip(found, *expected, strict=True):
        low, high = torch.stack(theirs).aminmax(dim=0)
        if not ours.isfinite().all():
            raise Mismatch("it gave NaN or infinity")
        error = ((ours - ours.double().clamp(low, high)).abs().max() / high.abs().max().clamp(min=1)).item()
        if not error <= tolerance:
            raise Mismatch(f"it is {error:.1e} from the reference, and may be {tolerance:.0e}")


def in_float64(call: _Call) -> _Call:
    return tree_map_only(Tensor, lambda t: t.double() if t.is_floating_point() else t, call)
