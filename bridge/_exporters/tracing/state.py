"""State in a traced module. That of converted parts becomes inputs with defaults and outputs `<name>_next`.
Any other is refused, since the file would start afresh at every call."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from bridge._builder.programs.names import Namer
from bridge._errors import BridgeError
from bridge._exporters.examples import Call
from bridge._runtime.state import State, reset_state

_READ = "bridge::state"
_WEIGHTS = ("_parameters", "_buffers", "_flat_weights")


class _Traced(State):
    """Its first read is a placeholder for the file's input."""

    key: str
    latest: dict[str, Tensor]  # not an attribute of each, whose assignment torch.export would report

    def reset(self) -> None:
        self.latest[self.key] = self.initial

    def forward(self, shape: Sequence[int], given: Tensor | None = None) -> Tensor:
        if self.key not in self.latest:
            like: Any = {"dtype": self.initial.dtype, "shape": self.initial.shape}
            self.latest[self.key] = torch.onnx.ops.symbolic(_READ, [], {"key": self.key}, version=1, **like)
        return torch.broadcast_to(self.latest[self.key], shape).clone()

    def store(self, value: Tensor) -> None:
        self.latest[self.key] = value.detach().to(self.initial.dtype, copy=True)


class CarriedState:
    """Changes `module`, which is a copy, to return its parts' next state after its own results."""

    def __init__(self, module: nn.Module) -> None:
        self._holders: dict[str, State] = {}
        self._latest: dict[str, Tensor] = {}
        self._keys: list[str] = []
        self._assigned: list[str] = []
        self._numbers = {name: x for name, x in _attributes(module) if isinstance(x, int | float)}
        for key, part in module.named_modules():
            # A wrapper handles explicit state itself. A converted module's own is an optional input.
            if isinstance(part, State) and (part.kept or "." not in key):
                self._holders[key] = part
                part.__class__ = _Traced
                vars(part).update(key=key, latest=self._latest)
        module.register_forward_hook(self._with_next_state)

    def _with_next_state(self, module: nn.Module, inputs: Any, results: Any) -> Any:
        self._keys = [key for key in self._latest if self._holders[key].kept]
        following = [self._latest[key].clone() for key in self._keys]
        self._latest.clear()
        self._assigned = [
            name
            for name, x in _attributes(module)
            if (x != self._numbers.get(name) if isinstance(x, int | float) else _holds_fakes(x))
        ]
        return (results, following) if following else results

    def refuse_other_state(
        self, program: ExportedProgram, new_copy: Callable[[], nn.Module], call: Call
    ) -> None:
        signature = program.graph_signature
        changed = [f"buffer {name!r}" for name in signature.buffers_to_mutate.values()]
        changed += [f"parameter {name!r}" for name in signature.parameters_to_mutate.values()]
        if not changed and self._assigned and _remembers(new_copy(), call):
            changed = [f"attribute {self._assigned[0]!r}"]
        if changed:
            raise BridgeError(
                f"the module changes its {changed[0]}, which a trace does not keep; "
                "make it an input and an output"
            )

    def own_outputs(self, graph: ir.Graph) -> list[ir.Value]:
        return list(graph.outputs)[: len(graph.outputs) - len(self._keys)]

    def write(self, graph: ir.Graph) -> None:
        own = self.own_outputs(graph)
        taken = [str(x.name) for x in (*graph.inputs, *own)]
        names = Namer([*taken, *(name.removesuffix("_next") for name in taken if self._keys)])
        reads = {
            node.attributes["key"].value: node for node in graph if f"{node.domain}::{node.op_type}" == _READ
        }
        following = dict(zip(self._keys, list(graph.outputs)[len(own) :], strict=True))
        for key, holder in self._holders.items():
            name = names.unique(holder.name)
            if key in following:
                following[key].name = f"{name}_next"
            if read := reads.get(key):
                start, shape = read.outputs[0], _shape(read.outputs[0])
                default = ir.tensor(holder.initial.cpu(), name=name)
                given = ir.Value(name=name, type=start.type, shape=shape, const_value=default)
                start.replace_all_uses_with(given)
                graph.remove(read, safe=True)
                graph.inputs.append(given)
                if (other := graph.initializers.get(name)) is not None:
                    other.name = names.unique(f"{name}_weight")
                graph.register_initializer(given)


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, part in module.named_modules():
        yield from (
            (f"{path}.{name}".lstrip("."), x) for name, x in vars(part).items() if name not in _WEIGHTS
        )


def _holds_fakes(value: Any) -> bool:
    return any(map(is_fake, pytree.tree_leaves(value)))


def _remembers(module: nn.Module, call: Call) -> bool:
    """What `forward` assigns may also be a cache, or be there for the caller to look at."""
    results = []
    for _ in range(2):
        reset_state(module)
        args, named = pytree.tree_map_only(Tensor, torch.clone, (call.args, call.named))
        with torch.no_grad(), torch.random.fork_rng():
            results.append(
                [x.clone() for x in pytree.tree_leaves(module(*args, **named)) if torch.is_tensor(x)]
            )
    return not all(
        a.shape == b.shape and torch.allclose(a, b, equal_nan=True) for a, b in zip(*results, strict=False)
    )


def _shape(start: Any) -> ir.Shape:
    """The default has one row, which an Expand takes to the batch."""
    expanded = [use.node.outputs[0].shape for use in start.uses() if use.node.op_type == "Expand"]
    return ir.Shape([dim if isinstance(dim, int) else None for dim in (*expanded, start.shape)[0]])
