"""What a traced module needs on its way to a writer that trains it. ONNX itself knows no gradients."""

import json
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from bridge._exporters.examples import Call

DETACHES = (torch.detach, Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_LOST = "the module has a gradient that tracing cannot keep: no_grad, a backward hook or an autograd function"
_OWN_GRADIENTS = (torch.ops.bridge.with_slope.default, torch.ops.bridge.refuse_gradient.default)


def hold_parameters(model: ir.Model, module: nn.Module, prefix: str, domain: str) -> None:
    """Puts a placeholder between each parameter and its readers, which folding cannot see through."""
    graph, first = model.graph, {parameter: name for name, parameter in module.named_parameters()}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if (x := graph.initializers.get(prefix + name)) is not None:
            arguments = [{"dtype": str(parameter.dtype)}, first[parameter], parameter.requires_grad]
            held, uses = ir.Value(name=f"{x.name}/held", type=x.type, shape=x.shape), list(x.uses())
            node = ir.node(
                "variable", [x], {"call": json.dumps([arguments, {}])}, domain=domain, outputs=[held]
            )
            graph.insert_before(graph.node(0), node)
            for reader, index in uses:
                reader.replace_input_with(index, held)
            model.opset_imports[domain] = 1


def embedding(indices: Tensor, table: Tensor, padding_idx: int, **options: Any) -> Tensor:
    """`F.embedding`, spelled so that the padding row still gets no gradient."""
    rows = torch.nn.functional.embedding(indices, table, **options)
    return torch.where((indices == padding_idx % len(table))[..., None], rows.detach(), rows)


def refuse_gradients(model: ir.Model, domain: str) -> None:
    """A backward pass through any float output then raises."""
    for i, y in enumerate(model.graph.outputs):
        if y.dtype is not None and y.dtype.is_floating_point():
            model.graph.outputs[i] = barred = ir.Value(name=y.name, type=y.type, shape=y.shape)
            y.name, call = f"{y.name}/open", json.dumps([[{"dtype": ""}, [{"dtype": ""}], _LOST], {}])
            model.graph.append(ir.node("refuse", [y, y], {"call": call}, domain=domain, outputs=[barred]))
            model.opset_imports[domain] = 1


def reroutes_gradients(module: nn.Module, call: Call) -> bool:
    """Whether `module`, which this runs, has a gradient other than that of the calls that tracing sees."""
    if any(part._backward_hooks or part._backward_pre_hooks for part in module.modules()):
        return True

    def watched(x: Tensor) -> Tensor:
        return x.detach().clone().requires_grad_(x.is_floating_point()).clone()

    with torch.inference_mode(False), torch.enable_grad():
        args, named = pytree.tree_map_only(Tensor, watched, (call.args, call.named))
        with _Watch() as watch:
            module(*args, **named)
    return watch.reroutes


class _Watch(TorchFunctionMode):
    """Gradients are off in the `forward` of an autograd function, as they are under `no_grad`."""

    reroutes = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not torch.is_grad_enabled() and function not in (*DETACHES, Tensor.copy_):
            given, made = (
                [x for x in pytree.tree_leaves(y) if isinstance(x, Tensor)] for y in ((args, kwargs), result)
            )
            self.reroutes |= any(x.requires_grad for x in given) and any(map(torch.is_floating_point, made))
        self.reroutes |= function in (*_OWN_GRADIENTS, Tensor.register_hook)
        self.reroutes |= bool((kwargs or {}).get("scale_grad_by_freq"))
        return result
