"""Loads a `state_dict` whose tensors the first release made and a conversion no longer does.

That release stored a rounded or masked weight as its result, and a shared one as a copy for each form.
Training has since moved them, so nothing maps them back. The module takes the graph that they belong to,
which `_passes/former.py` left in its `_former`.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bridge._runtime.control_flow import If, Scan, While

MARK = "_"  # ends the key of a weight that such results are made from, so that it is never taken for one


def layout(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {key: (x.squeeze().shape, x.is_floating_point()) for key, x in tensors.items()}


def fit(module: Any, state: dict[str, Tensor], prefix: str) -> None:
    """If `state` is that release's, changes `module` to take it."""
    own = {key: x for key, x in module.state_dict().items() if "." not in key}
    former = module._former.state_dict()
    unmarked = {key.removesuffix(MARK): x for key, x in own.items()}
    given = {key: x for key in own | unmarked | former if isinstance(x := state.get(prefix + key), Tensor)}
    marked, found = unmarked.keys() - own.keys(), layout(given)
    if found == layout(unmarked) and all(_are_equal(given[key], unmarked[key]) for key in marked):
        # These are the very weights that the module has, so they are no results.
        state.update({prefix + key + MARK: state.pop(prefix + key) for key in marked})
    elif found == layout(former):
        _take_former_graph(module)
        # The zero point of a weight's pair may be in the file twice, and only one copy is read now.
        zeros = [x for x in given.values() if x.element_size() == 1 and x.ndim < 2]
        for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in given]:
            if any(state[key].dtype == x.dtype and _are_equal(state[key], x) for x in zeros):
                del state[key]


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.to(b).flatten().equal(b.flatten())


def _take_former_graph(module: Any) -> None:
    warnings.warn(
        "this state_dict holds weights as the first release stored them, so the module now computes and "
        "trains as it did then; make its optimiser after loading",
        stacklevel=1,
    )
    former, tensors = copy.deepcopy(module._former), [*module.parameters(), *module.buffers()]
    for stand_in in former.state_dict(keep_vars=True).values():
        stand_in.data = stand_in.data.clone(memory_format=torch.contiguous_format)
    dtypes = {x.dtype for x in tensors if x.is_floating_point()}
    former.to(tensors[0].device, dtypes.pop() if len(dtypes) == 1 else None).train(module.training)
    if not any(x.requires_grad for x in tensors):
        former.requires_grad_(False)
    for key, weight in module.named_parameters(recurse=False):
        if getattr(former._parameters.get(key := key.removesuffix(MARK)), "shape", None) == weight.shape:
            former._parameters[key] = weight  # an optimiser may already hold it
    kept = {name: x for name, x in module.named_children() if not isinstance(x, If | Scan | While)}
    former._modules.update(kept)  # with the live state
    for field in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(module)[field] = vars(former)[field]
    module.graph, module._former = former.graph, None


def without_weights(module: Any) -> Any:
    """Changes `module` so that each entry of its `state_dict` takes the memory of one number."""
    for key, x in module.state_dict(keep_vars=True).items():
        ones = x.new_ones(()).expand(x.shape)
        setattr(module, key, nn.Parameter(ones, x.requires_grad) if isinstance(x, nn.Parameter) else ones)
    return module
