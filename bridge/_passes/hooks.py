"""What torch's hooks and parametrisations add to a module, beyond its graph and its stored weights."""

import copy
import dis
import inspect
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode


def is_hooked(module: nn.Module) -> bool:
    """Whether calling `module` runs more than the `forward` of its class and of its parts' classes."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks) or any(
        _hooks(part) or parametrize.is_parametrized(part) or "forward" in vars(part)
        for part in module.modules()
    )


def settled(module: nn.Module) -> nn.Module:
    """A copy in which each pruned, normalised or parametrised weight is a plain parameter, with the value
    that it has in eval mode. Other tensors are shared, and other hooks stay."""
    result = copied(module, shares_tensors=True)
    for part in reversed(list(result.modules())):  # a parametrisation may itself be pruned
        _settle_parametrisations(part)
        for key, hook in reversed(list(part._forward_pre_hooks.items())):
            if isinstance(hook, BasePruningMethod | WeightNorm | SpectralNorm):
                del part._forward_pre_hooks[key]
                _settle_hook(part, hook)
    return result


def copied(module: nn.Module, shares_tensors: bool = False) -> Any:
    """`copy.deepcopy`, which alone refuses tensors that hooks computed."""
    memo: dict[int, Any] = {id(x): x for x in module.parameters()} if shares_tensors else {}
    with _CopyingTensors(shares_tensors):
        return copy.deepcopy(module, memo)


def with_hooks_of(old: nn.Module, new: nn.Module) -> nn.Module:
    """`new`, which was emitted from the graph `old`, with the hooks of `old` and of its parts."""
    parts = dict(new.named_modules())
    for path, part in old.named_modules():
        if path in parts:
            hooks = {name: x for name, x in vars(part).items() if name.startswith(("_forward", "_backward"))}
            vars(parts[path]).update(hooks)
    return new


def keeps_float_weights(layer: nn.Module) -> bool:
    """Whether a hook might read or set the layer's weights, and would find int8 values in their place."""
    keeps = bool(layer._parameters) and ("forward" in vars(layer) or any(map(_uses_module, _hooks(layer))))
    if keeps:
        message = f"a {type(layer).__name__} stays in float, because one of its hooks may use its weights"
        warnings.warn(message, stacklevel=4)
    return keeps


def _hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def _uses_module(hook: Any, position: int = 0) -> bool:
    """False only if the hook's code never reads the argument in which it gets the module."""
    if isinstance(hook, partial):
        return _uses_module(hook.func, position + len(hook.args))
    if inspect.ismethod(hook):
        return _uses_module(hook.__func__, position + 1)
    if not inspect.isfunction(hook):
        return not inspect.ismethod(hook.__call__) or _uses_module(hook.__call__, position)
    if position >= (code := hook.__code__).co_argcount:
        return True
    loaded = (step.argval for step in dis.get_instructions(code) if "LOAD" in step.opname)
    return any(code.co_varnames[position] in (x if isinstance(x, tuple) else (x,)) for x in loaded)


class _CopyingTensors(TorchFunctionMode):
    def __init__(self, shares: bool) -> None:
        super().__init__()
        self.shares = shares

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and (self.shares or not args[0].is_leaf):
            return args[0] if self.shares else args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def _settle_parametrisations(part: Any) -> None:
    """torch's own removal would change the class that the copy shares with the user's module."""
    if parametrize.is_parametrized(part):
        part.__class__ = parametrize.type_before_parametrizations(part)
        for name, computed in part._modules.pop("parametrizations").eval().items():
            _set_weight(part, name, computed())


def _settle_hook(part: nn.Module, hook: Any) -> None:
    """torch's own removal of pruning would write into the user's parameter."""
    if isinstance(hook, BasePruningMethod):
        name, value, sources = hook._tensor_name, hook.apply_mask(part), ["_orig", "_mask"]
    elif isinstance(hook, WeightNorm):
        name, value, sources = hook.name, hook.compute_weight(part), ["_g", "_v"]
    else:
        name, value, sources = hook.name, hook.compute_weight(part, False), ["_orig", "_u", "_v"]
        for hooks in (part._state_dict_hooks, part._load_state_dict_pre_hooks):
            for key in [key for key, x in hooks.items() if getattr(getattr(x, "hook", x), "fn", 0) is hook]:
                del hooks[key]
    for suffix in sources:
        delattr(part, name + suffix)
    _set_weight(part, name, value)


def _set_weight(part: nn.Module, name: str, value: torch.Tensor) -> None:
    setattr(part, name, nn.Parameter(value.detach(), value.requires_grad))
