"""The module that `bridge.compile` returns. It checks each call, and finds a native function for it."""

import copy
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from bridge._errors import BridgeError
from bridge._exporters.examples import as_call
from bridge._native import shortcuts
from bridge._native.families import Functions
from bridge._native.function import NativeFunction
from bridge._native.shortcuts import Shortcut, is_recorded
from bridge._native.versions import signature_of, tensors_in
from bridge._passes.hooks import copied, is_hooked, settled
from bridge._processor import target
from bridge._runtime.module import ConvertedModule
from bridge._runtime.state import State

_NO_TRAINING = "a compiled module is for inference; train the module that it was compiled from"
_Args = tuple[Any, ...]


class Compiled(nn.Module):
    """It keeps a private copy of the module, from which it compiles, and which runs what it cannot."""

    model: Any
    _functions: Functions
    _shortcuts: dict[NativeFunction, Shortcut]
    _latest: Shortcut
    _own_state: list[Tensor]  # which nothing else holds, so that a function may write it
    _states: list[State]
    _kept: list[State]

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        own = copied(settled(module) if is_hooked(module) else module)
        self._adopt(own.requires_grad_(False).eval(), Functions())

    def _adopt(self, model: nn.Module, functions: Functions) -> None:
        states = [part for part in model.modules() if isinstance(part, State)]
        self.state, self.training = nn.ModuleList(states).eval(), False  # where `reset_state` finds them
        vars(self).update(model=model, _functions=functions, _shortcuts={}, _latest=lambda args: None)
        vars(self).update(_states=states, _kept=[state for state in states if state.kept], _own_state=[])
        self._device = next((x.device for x in (*model.buffers(), *model.parameters())), torch.device("cpu"))

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if named or self._forward_hooks or self._forward_pre_hooks:
            return nn.Module.__call__(self, *args, **named)
        results = self._latest(args)
        return self.forward(*args) if results is None else results

    def forward(self, /, *args: Any, **named: Any) -> Any:
        args, named, count = self._normalised(args, named)
        for shortcut in () if named else list(self._shortcuts.values()):
            if (results := shortcut(args)) is not None:
                vars(self)["_latest"] = shortcut
                return results
        signature, given = signature_of(args[:count], named), tensors_in((args[:count], named))
        if torch.is_grad_enabled() and any(x.requires_grad for x in (*given, *tensors_in(args[count:]))):
            raise BridgeError(f"an input needs gradients, and {_NO_TRAINING}. Call it under torch.no_grad()")
        call, functions = (args[:count], named), self._functions
        version = functions.for_call(self.model, signature, call) if self._can_read(args, named) else None
        # A failed check leaves the state as it was, and the module then raises its own error.
        if (
            version
            and version.function
            and (results := self._natively(version.function, given, args[count:])) is not None
        ):
            if not named and all(map(_is_ready, args)):
                alive = {x.function for x in list(functions.kept.values())}
                made = shortcuts.shortcut(version.function, args, self._kept, version.packed)
                others = {key: shortcut for key, shortcut in self._shortcuts.items() if key in alive}
                vars(self).update(_latest=made, _shortcuts=others | {version.function: made})
            return version.packed(results)
        with torch.no_grad():
            return self.model(*args, **named)

    def compile_for(self, example_inputs: Any) -> Self:
        args, named, count = self._normalised(*as_call(example_inputs))
        if self._can_read(args, named):
            call = args[:count], named
            self._functions.for_call(self.model, signature_of(*call), call, is_own=True)
        return self

    def _normalised(self, args: _Args, named: dict[str, Any]) -> tuple[_Args, dict[str, Any], int]:
        """Checked as the module checks them. Positions from the count on are explicit state."""
        devices = (x.device for x in args or named.values() if isinstance(x, Tensor))
        if (device := next(devices, self._device)) != self._device:
            self.to(device)
        if not isinstance(self.model, ConvertedModule):
            return args, named, len(args)
        args = tuple(self.model._checked(*pair) for pair in enumerate(self.model._in_order(args, named)))
        return args, {}, len(args) - len(self._states) + len(self._kept)

    def _can_read(self, args: _Args, named: dict[str, Any]) -> bool:
        """Whether the tensors are plain memory, and nothing is recording what happens to them."""
        is_plain = all(type(x) in (Tensor, nn.Parameter) and x.is_cpu for x in tensors_in((args, named)))
        return is_plain and not is_recorded()

    def _natively(self, function: Any, inputs: list[Tensor], explicit: Sequence[Any]) -> list[Tensor] | None:
        holders, shapes = self._states if explicit else self._kept, function.sizes(inputs).state
        given = zip(holders, shapes, explicit or [None] * len(holders), strict=True)
        with torch.no_grad():
            state = [holder.forward(shape, x) for holder, shape, x in given]
        if any(x.dtype != holder.initial.dtype for x, holder in zip(state, holders, strict=True)):
            return None
        if list(map(id, state)) != list(map(id, self._own_state)):  # or the other shortcuts would lapse
            state = [_plain(x.clone(memory_format=torch.contiguous_format)) for x in state]
        if (results := function([*map(_plain, inputs), *state])) is not None and self._kept:
            vars(self)["_own_state"] = state
            for holder, value in zip(self._kept, state, strict=True):
                holder.value, holder.fresh = value, False
        return results

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise BridgeError(_NO_TRAINING)
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self.train(requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        self._adopt(
            copied(self.model)._apply(fn), Functions()
        )  # a copy, since other streams share the weights
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Another stream: its own state, and the same weights and machine code."""
        nn.Module.__init__(stream := object.__new__(type(self)))
        vars(stream).update(copy.deepcopy(self._hooks(), memo))
        stream._adopt(copied(self.model, shares_tensors=True), self._functions)
        for holder in stream._kept:
            holder.value = holder.value.clone()
        return stream

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the public function is named, so the compiler may change freely."""
        return pkgutil.resolve_name("bridge:compile"), (self.model,), self._hooks()

    def _hooks(self) -> dict[str, Any]:
        return {name: hooks for name, hooks in vars(self).items() if name.startswith("_forward")}

    def __repr__(self) -> str:
        if self._device.type != "cpu":
            return f"Compiled: on {self._device} the module runs in torch, with the Triton kernels on a GPU"
        lines = [*map(str, list(self._functions.kept.values()))]
        if count := self._functions.calls_in_torch:
            lines.append(
                f"  in torch: {count} x the whole call, because its sizes were too small to compile for"
            )
        return "\n".join(
            [f"Compiled for {target.host().cpu}{'' if lines else ', at the first call'}", *lines]
        )


def _plain(x: Tensor) -> Tensor:
    return x.detach().resolve_conj().resolve_neg().contiguous()


def _is_ready(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_contiguous() and not (x.requires_grad or x.is_neg() or x.is_conj())
