"""Compiles a module for one call, or for all that differ from it in some sizes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from bridge._builder.programs.program import Program
from bridge._conversion import program_of
from bridge._errors import BridgeError
from bridge._native.extents import example
from bridge._native.function import NativeFunction
from bridge._native.plan import planned
from bridge._native.shortcuts import only
from bridge._native.stages import Stage
from bridge._passes.hooks import copied
from bridge._processor import target
from bridge._runtime.module import ConvertedModule
from bridge._runtime.signature import Port
from bridge._runtime.state import State

Shapes = tuple[tuple[int, ...], ...]
Dims = tuple[tuple[int | str, ...], ...]  # a dynamic size is a name, which sizes that are equal share
_Packer = Callable[[list[Tensor]], Any]


class Signature(NamedTuple):
    family: Hashable  # all of a call but its tensors' sizes and values
    shapes: Shapes


class Version(NamedTuple):
    signature: Signature  # of the call that it was compiled at
    ports: Sequence[Port]
    function: NativeFunction | None
    why_not: str = ""
    packed: _Packer = tuple  # makes of the results what the module returns
    why_fixed: str = ""

    def has(self, signature: Signature) -> bool:
        """Whether it differs only in dynamic sizes, of which those of one name are equal."""
        if signature.family != self.signature.family:
            return False
        named: dict[Any, int] = {}
        pairs = zip(chain(*(port.dims or () for port in self.ports)), chain(*signature.shapes), strict=True)
        return all(n == (dim if isinstance(dim, int) else named.setdefault(dim, n)) for dim, n in pairs)

    @property
    def weight_bytes(self) -> int:
        return sum(block.numel() for block in self.function.plan.listing.constants) if self.function else 0

    def __str__(self) -> str:
        title = ", ".join(map(str, self.ports))
        if self.function is None:
            return f"  {title}\n    all in torch: {self.why_not!r}"
        plan = self.function.plan
        at = (
            f" at {', '.join(str(list(x)) for x in self.signature.shapes)}"
            if self.function.is_dynamic
            else ""
        )
        lines = [
            *([f"for these sizes alone: {self.why_fixed!r}"] if self.why_fixed else []),
            f"native: {plan.native_calls} calls in {plan.listing.kernels} kernels",
            *(f"in torch: {n} x {name}, because {why}" for (name, why), n in plan.torch_calls.items()),
            *(str(step.function) for step in plan.steps if isinstance(step.function, Stage)),
            f"arena: {example(plan.listing.arena):,} bytes{at}; packed weights: {self.weight_bytes:,} bytes",
        ]
        return "\n    ".join([f"  {title}", *lines])


def signature_of(args: Sequence[Any], named: dict[str, Any]) -> Signature:
    """An argument that is not a tensor is compiled in."""
    if not named and all(isinstance(x, Tensor) for x in args):
        return Signature(tuple([(x.ndim, x.dtype) for x in args]), tuple([x.shape for x in args]))
    leaves, structure = pytree.tree_flatten((args, named))
    if others := [x for x in leaves if not isinstance(x, Tensor | bool | int | float | str | None)]:
        raise BridgeError(
            f"a compiled module takes tensors, numbers and strings, not a {type(others[0]).__name__}"
        )
    family = structure, *((x.ndim, x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves)
    return Signature(family, tuple(x.shape for x in leaves if isinstance(x, Tensor)))


def tensors_in(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def compiled(model: nn.Module, signature: Signature, call: Any, dims: Dims | None = None) -> Version:
    """`call` is the positional and the named arguments. It raises if the `dims` cannot be dynamic."""
    ports = [
        Port("", x.dtype, tuple(d)) for x, d in zip(tensors_in(call), dims or signature.shapes, strict=True)
    ]
    free = [
        {axis: Dim.DYNAMIC for axis, dim in enumerate(x.dims or ()) if isinstance(dim, str)} for x in ports
    ]
    states = [part for part in model.modules() if isinstance(part, State)]

    def version(program: Program, holders: Sequence[State], packed: _Packer) -> Version:
        plan = planned(_checked(program, ports, holders), cpu, signature.shapes if dims else ())
        return Version(signature, ports, NativeFunction(plan, cpu), packed=packed)

    cpu = target.host()
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        if not isinstance(model, ConvertedModule):
            inputs = [x.detach().clone() for x in tensors_in(call)]
            args, named = _packer(call)(inputs)
            results = copied(model)(*args, **named)  # on a copy, whose state may move
            if any(x._version for x in inputs):
                return Version(signature, ports, None, "it writes to an input")
            program, packed = _traced(model, call, inputs, results, (tuple(free),) if dims else None)
            return version(program, [state for state in states if state.kept], packed)
        try:
            program = program_of(model, call[0], free if dims else {}, keeps_foreign=True)
            return version(program, states, only if len(model.current_signature().outputs) == 1 else tuple)
        except BridgeError as error:  # at these sizes, the module may raise an error of its own
            if dims:
                raise
            return Version(signature, ports, None, str(error))


class _OnTensors(nn.Module):
    """Takes and returns lists of tensors, with all other arguments as they were in one call."""

    def __init__(self, model: nn.Module, call: Any) -> None:
        super().__init__()
        self.model, self.call = model, _packer(call)

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        args, named = self.call(list(tensors))
        return tensors_in(self.model(*args, **named))


def _traced(
    model: nn.Module, call: Any, inputs: list[Tensor], results: Any, free: Any
) -> tuple[Program, _Packer]:
    program = program_of(_OnTensors(model, call), inputs, free)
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


def _checked(program: Program, ports: Sequence[Port], holders: Sequence[State]) -> Program:
    """With the ports' names for its sizes. The function trusts that each address holds such a tensor."""
    own = program.signature.inputs

    def types(ports: Sequence[Port]) -> list[Any]:
        return [(x.dtype, [dim if isinstance(dim, int) else None for dim in x.dims or ()]) for x in ports]

    if types(own) != types(ports):
        raise BridgeError("its program does not take these inputs")
    if [slot.initial.dtype for slot in program.state] != [holder.initial.dtype for holder in holders]:
        raise BridgeError("some of its state reaches no output")
    named = tuple(port._replace(name=x.name) for port, x in zip(ports, own, strict=True))
    return replace(program, signature=program.signature._replace(inputs=named))
