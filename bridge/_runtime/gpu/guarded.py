"""The Triton kernels, behind their trials. Each function raises `Declined` in place of running them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from bridge import triton_kernels as kernels
from bridge._calls import Gradients, GruCall, LstmCall
from bridge._runtime.backward import differentiable_fields, unwound
from bridge._runtime.gpu import Declined, Failed, cudnn, trials, verdicts
from bridge._runtime.probes import described
from bridge.triton_kernels import dispatch

_Call = LstmCall | GruCall


def forward(op: str, call: _Call, tape: Tensor | None, forced: bool) -> tuple[Tensor, ...]:
    question = admit(op, call, tape is not None, forced)
    with _blaming(call, [] if forced else [question]):
        return getattr(kernels, op)(call, tape)


def unwind(
    op: str, call: _Call, grads: Sequence[Tensor], tape: Tensor, wanted: Sequence[str], forced: bool
) -> Gradients:
    if reason := kernels.why_not_unwind(call):
        raise Declined(reason)
    # A backward that fails takes its forward with it, so that plain calls then train on cuDNN.
    with _blaming(call, [] if forced else [trials.configuration(call, taped=True)]):
        _prove_backward(op, call, wanted)
        return unwound(getattr(kernels, f"unwind_{op}"), call, grads, tape, wanted)


def admit(op: str, call: _Call, taped: bool, forced: bool) -> Hashable:
    """The call's configuration, once that has passed its trials and is no slower than cuDNN."""
    if reason := kernels.why_not(call):
        raise Declined(reason)
    has_rival = not forced and cudnn.is_plain(call)
    by_timing = has_rival and not torch.are_deterministic_algorithms_enabled()
    unwinds = taped and kernels.why_not_unwind(call) is None
    winner = dispatch.winner_in_the_table(call) if by_timing and not taped else None
    if winner == "cudnn" or (has_rival and taped and not unwinds):
        raise Declined("cuDNN is faster")

    question = trials.configuration(call, taped)
    if fault := _verdict(call, question, partial(trials.forward_fault, op, call, taped)):
        raise Failed(fault)
    if unwinds:
        _prove_backward(op, call, differentiable_fields(call))
    if by_timing and winner is None:
        with _blaming(call, [question]):
            winner = _verdict(
                call, (question, trials.race_size(call)), partial(trials.winner, op, call, taped)
            )
    if has_rival and (winner or dispatch.winner_by_design(call)) != "triton":
        raise Declined("cuDNN is faster")
    return question


def _prove_backward(op: str, call: _Call, wanted: Sequence[str]) -> None:
    question = trials.backward_configuration(call, wanted)
    if fault := _verdict(call, question, partial(trials.backward_fault, op, call, wanted)):
        raise Failed(fault)


def _verdict(call: _Call, question: Hashable, trial: Callable[[], str]) -> str:
    if (verdict := verdicts.known(call.x.device, question)) is not None:
        return verdict
    if call.x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Declined("it has not been checked; make the same call once before the graph's capture")
    try:
        return verdicts.settle(call.x.device, question, trial)
    except torch.OutOfMemoryError as error:
        raise Declined("the device has no memory left to check it") from error


@contextmanager
def _blaming(call: _Call, questions: Sequence[Hashable]) -> Iterator[None]:
    """A driver may refuse a launch that it took before, such as a cooperative one on a shared card."""
    try:
        yield
    except Exception as error:
        if type(error) is Declined or isinstance(error, torch.OutOfMemoryError):
            raise
        fault = str(error) if isinstance(error, Failed) else described(error)
        for question in questions:
            verdicts.overrule(call.x.device, question, fault)
        raise Failed(fault) from error
