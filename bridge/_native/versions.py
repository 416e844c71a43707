"""Compiles a module for the signature of one call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from bridge._builder.programs.program import Program
from bridge._conversion import program_of
from bridge._errors import BridgeError
from bridge._native import target
from bridge._native.function import NativeFunction, only
from bridge._native.plan import planned
from bridge._native.scheduling.rules import why_not_held
from bridge._passes.hooks import copied
from bridge._runtime.module import ConvertedModule
from bridge._runtime.signature import Port
from bridge._runtime.state import State

_Packer = Callable[[list[Tensor]], Any]


class Version(NamedTuple):
    title: str
    function: NativeFunction | None
    why_not: str = ""
    state_shapes: Sequence[Any] = ()
    packed: _Packer = tuple  # makes of the results what the module returns

    def __str__(self) -> str:
        if self.function is None:
            return f"  {self.title}\n    all in torch: {self.why_not!r}"
        plan = self.function.plan
        weights = sum(block.numel() for block in plan.listing.constants)
        lines = [
            f"native: {plan.native_calls} calls in {plan.listing.kernels} kernels",
            *(f"in torch: {n} x {name}, because {why}" for (name, why), n in plan.torch_calls.items()),
            f"arena: {plan.listing.arena:,} bytes; packed weights: {weights:,} bytes",
        ]
        return "\n    ".join([f"  {self.title}", *lines])


def signature_of(args: Sequence[Any], named: dict[str, Any]) -> Hashable:
    """An argument that is not a tensor is compiled in."""
    if not named and all(isinstance(x, Tensor) for x in args):
        return tuple((x.shape, x.dtype) for x in args)
    leaves, structure = pytree.tree_flatten((args, named))
    if others := [x for x in leaves if not isinstance(x, Tensor | bool | int | float | str | None)]:
        raise BridgeError(
            f"a compiled module takes tensors, numbers and strings, not a {type(others[0]).__name__}"
        )
    return structure, *((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves)


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def compiled(model: nn.Module, args: Sequence[Any], named: dict[str, Any]) -> Version:
    given, cpu = tensors_in((args, named)), target.host()
    title = ", ".join(str(Port("", x.dtype, tuple(x.shape))) for x in given)
    states = [part for part in model.modules() if isinstance(part, State)]
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        if isinstance(model, ConvertedModule):
            packed: _Packer = only if len(model.current_signature().outputs) == 1 else tuple
            try:
                program = program_of(model, args, {}, keeps_foreign=True)
                plan = planned(_checked(program, given, states), cpu)
            except BridgeError as error:  # at these sizes, the module may raise an error of its own
                return Version(title, None, str(error))
        else:
            program, packed = _traced(model, args, named)
            plan = planned(_checked(program, given, [state for state in states if state.kept]), cpu)
        return Version(title, NativeFunction(plan, cpu), "", [slot.shape for slot in program.state], packed)


class _OnTensors(nn.Module):
    """Takes and returns lists of tensors, with all other arguments as they were in one call."""

    def __init__(self, model: nn.Module, call: Any) -> None:
        super().__init__()
        self.model, self.call = model, _packer(call)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, named = self.call(list(tensors))
        return tensors_in(self.model(*args, **named))


def _traced(model: nn.Module, args: Sequence[Any], named: dict[str, Any]) -> tuple[Program, _Packer]:
    results = copied(model)(*args, **named)  # on a copy, whose state may move
    example = [x.detach().clone() for x in tensors_in((args, named))]
    program = program_of(_OnTensors(model, (args, named)), example, None)
    if [x.dtype for x in program.outputs] != [x.dtype for x in tensors_in(results)]:
        raise BridgeError("the module's traced outputs are not those that it returns")
    if others := [x for x in pytree.tree_leaves(results) if not isinstance(x, Tensor | None)]:
        raise BridgeError(
            f"a compiled module returns only tensors, and this one a {type(others[0]).__name__}"
        )
    return program, only if isinstance(results, Tensor) else _packer(results)


def _packer(tree: Any) -> _Packer:
    """Puts other tensors in the places of those in `tree`."""
    leaves, structure = pytree.tree_flatten(tree)
    leaves = [Tensor if isinstance(x, Tensor) else x for x in leaves]

    def packed(tensors: list[Tensor]) -> Any:
        pending = iter(tensors)
        return pytree.tree_unflatten([next(pending) if x is Tensor else x for x in leaves], structure)

    return packed


def _checked(program: Program, given: Sequence[Tensor], holders: Sequence[State]) -> Program:
    """The function trusts that each address it gets holds a tensor of its param's type."""
    if [x.type for x in program.inputs] != [(x.dtype, tuple(x.shape)) for x in given]:
        raise BridgeError("its program does not take these inputs")
    if [slot.initial.dtype for slot in program.state] != [holder.initial.dtype for holder in holders]:
        raise BridgeError("some of its state reaches no output")
    for slot, after in zip(program.state, program.body.results[len(program.outputs) :], strict=True):
        is_fixed = all(isinstance(size, int) for size in slot.shape)
        is_steady = not why_not_held(after) and after.type == (slot.initial.dtype, slot.shape)
        if not is_fixed or (program.keeps_state and not is_steady):
            raise BridgeError(f"its state {slot.name!r} cannot be updated in place")
    return program
