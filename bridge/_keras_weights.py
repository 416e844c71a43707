"""Copies a module's weights back into the Keras model that it came from.

Converting the model again shows how each of the module's tensors is made from the model's. That is a
rearrangement with sums and signs, so its transpose, which autograd gives, takes new values back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge._builder.graph.constants import from_numpy
from bridge._builder.graph.nodes import Constant, map_nodes
from bridge._builder.operations.recurrent import CALLS
from bridge._builder.programs.emit import constants_by_key
from bridge._builder.programs.ties import Variable
from bridge._conversion import convert
from bridge._errors import BridgeError, import_with_extras
from bridge._runtime.module import ConvertedModule
from bridge._verify.comparison import compare
from bridge._verify.report import Report
from bridge.frontends.request import Request


def update_keras(model: Any, module: nn.Module, inputs: Any = None) -> Report:
    """Copy the weights of `module`, which `to_torch` made from the Keras `model`, into `model`.

    The two are then compared as by `verify`, on `inputs` if given. If they differ, or if a weight cannot be
    mapped back, it raises `BridgeError` and leaves `model` as it was.
    """
    keras_models = import_with_extras("bridge.frontends.tf.keras_models")
    if not keras_models.is_model(model):
        raise BridgeError(f"update_keras takes a Keras model first, not a {type(model).__name__}")
    if not isinstance(module, ConvertedModule):
        raise BridgeError(f"update_keras takes a module from to_torch second, not a {type(module).__name__}")
    names, by_name = keras_models.keras_layers.weight_names(model), defaultdict(list)
    for weight in keras_models.keras_layers.variables_of(model):
        by_name[names[id(weight)]].append(weight)

    def weight_of(source: Variable, key: str) -> Any:
        found = [x for x in by_name[source.name] if from_numpy(np.array(x.numpy())).equal(source.tensor)]
        if len({id(x) for x in found}) != 1:
            raise _unmapped(key, f"the model has {len(found)} weights named {source.name!r} with one value")
        return found[0]

    ports = () if getattr(model, "inputs", None) else module.current_signature().inputs  # for a subclass
    shapes = {
        p.name: [d if isinstance(d, int) else None for d in p.dims or ()] for p in ports if not p.optional
    }
    request = Request(shapes=shapes)
    graphs = (part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule))
    fuse = any(node.target in CALLS for graph in graphs for node in graph.nodes)
    constants = constants_by_key(convert(model, request, fuse, "keep"))
    changes = [(weight_of(x, key), new) for key, x, new in _new_values(constants, module.state_dict())]

    before = [(weight, np.array(weight.numpy())) for weight, _ in changes]
    try:
        for (weight, new), (_, old) in zip(changes, before, strict=True):
            weight.assign(new.numpy().astype(old.dtype))
        report = compare(model, module, inputs, request, None)
        if not report.ok:
            raise BridgeError(
                f"with the module's weights the model differs from it, so none was kept: {report}"
            )
    except BaseException:
        for weight, old in before:
            weight.assign(old)
        raise
    return report


def _unmapped(key: str, cause: str) -> BridgeError:
    return BridgeError(f"cannot map {key!r} back to Keras, so no weight was changed: {cause}")


def _new_values(
    constants: dict[str, Constant], tensors: dict[str, Tensor]
) -> Iterator[tuple[str, Variable, Tensor]]:
    """Each source that must change, in float64, after a key that needs it to."""
    values: dict[Variable, Tensor] = {}
    keys: dict[Variable, str] = {}
    targets: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        x = constants.get(key)
        if x is None or x.dims != tensor.shape or x.dtype.is_floating_point != tensor.is_floating_point():
            raise _unmapped(key, "converting the model gives no such tensor")
        if not tensor.cpu().equal(x.tensor.to(tensor.dtype)):
            if not (tensor.is_floating_point() and tensor.isfinite().all()):
                raise _unmapped(key, "it has changed, and does not hold finite floats")
            targets[key] = tensor.cpu().double()
            for source, (new, places) in _inverted(x, targets[key]).items():
                values[source] = torch.where(places, new, values.get(source, source.tensor.double()))
                keys[source] = key
    for key, wanted in targets.items():
        got = _rebuilt(constants[key], lambda x: values.get(x, x.tensor.double()))
        if not torch.allclose(got, wanted, rtol=1e-6, atol=1e-7):
            raise _unmapped(key, "no values of the model's weights give it")
    return ((keys[source], source, new) for source, new in values.items())


def _rebuilt(x: Constant, value_of: Callable[[Variable], Tensor]) -> Tensor:
    """`x`, folded again from other values of its sources."""
    if isinstance(x, Variable) and x.dtype.is_floating_point:
        return value_of(x)
    if not (x.view or x.origin):
        return x.tensor.double() if x.dtype.is_floating_point else x.tensor
    op, args, kwargs = (*x.view, {}) if x.view else (x.origin.op, x.origin.args, x.origin.kwargs)  # type: ignore[union-attr]
    args, kwargs = map_nodes((args, kwargs), lambda operand: _rebuilt(operand, value_of))
    result = op(*args, **kwargs)
    return result.double() if result.is_floating_point() else result


def _inverted(x: Constant, wanted: Tensor) -> dict[Variable, tuple[Tensor, Tensor]]:
    """For each source of `x`, the values that make it `wanted`, and which of them count.

    Sources that are added together share their sum equally.
    """
    zeros: dict[Variable, Tensor] = {}
    _rebuilt(x, lambda source: zeros.setdefault(source, source.tensor.double() * 0))
    if not zeros:
        return {}
    offset, back = torch.func.vjp(
        lambda *sources: _rebuilt(x, dict(zip(zeros, sources, strict=True)).__getitem__), *zeros.values()
    )[:2]
    signs = dict(zip(zeros, back(torch.ones_like(offset)), strict=True))
    terms = _rebuilt(x, signs.__getitem__) - offset
    values = back(torch.where(terms != 0, (wanted - offset) / terms, 0.0))
    return {source: (new, signs[source] != 0) for source, new in zip(zeros, values, strict=True)}
