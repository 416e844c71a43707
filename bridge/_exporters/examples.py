"""What `example_inputs` and `dynamic_shapes` mean to an exporter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim
from torch.utils import _pytree as pytree

from bridge._builder.programs.program import Program, rewrite
from bridge._errors import BridgeError
from bridge._runtime.signature import Port
from bridge._runtime.tokenizer import HOW, is_text

_ANY_SIZE = 64  # wider than most windows


class Call(NamedTuple):
    """What `torch.export` takes."""

    args: tuple[Any, ...]
    named: dict[str, Any]
    dynamic_shapes: Any


def as_call(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and named arguments, from a tensor, a sequence or a mapping."""
    if any(isinstance(x, np.ndarray) and is_text(x) for x in pytree.tree_leaves(example_inputs)):
        raise BridgeError(f"example_inputs holds text. {HOW}")
    example = pytree.tree_map_only(np.ndarray, torch.tensor, example_inputs)
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


def flattened(example_inputs: Any) -> list[Tensor]:
    """The example's tensors, in the order in which tracing makes them inputs."""
    args, named = as_call(example_inputs)
    return [leaf for leaf in pytree.tree_leaves((args, named)) if isinstance(leaf, Tensor)]


def example_shapes(ports: Sequence[Port], example_inputs: Any) -> list[tuple[int, ...]]:
    """The shape of each input in the example, which must be one that the ports take."""
    args, named = as_call(example_inputs)
    given = dict(zip((port.name for port in ports), args, strict=False)) | named
    shapes = []
    for port in ports:
        if port.name not in given:
            raise BridgeError(f"example_inputs has no value for input {port.name!r}")
        if is_text(given[port.name]):
            raise BridgeError(f"example_inputs holds text. {HOW}")
        shapes.append(shape := tuple(np.shape(given[port.name])))
        sizes = zip(shape, port.dims or (), strict=False)
        if port.dims is not None and (
            len(shape) != len(port.dims) or any(isinstance(b, int) and a != b for a, b in sizes)
        ):
            raise BridgeError(f"input {port.name!r} must be {port}, and its example has shape {list(shape)}")
    return shapes


def batch_of_one(ports: Sequence[Port]) -> list[Tensor]:
    """For a runtime whose sizes are fixed. Only a first axis has a size that goes without saying."""
    example = []
    for port in (port for port in ports if not port.optional):
        if port.dims is None or not all(isinstance(dim, int) for dim in port.dims[1:]):
            raise BridgeError(
                f"every size must be fixed, and input {port.name!r} is {port}; give example_inputs or shapes="
            )
        example.append(
            torch.zeros([dim if isinstance(dim, int) else 1 for dim in port.dims], dtype=port.dtype)
        )
    return example


def specialised(program: Program, example_inputs: Any, dynamic_shapes: Any) -> Program:
    ports = exported_ports(program.signature.inputs, example_inputs, dynamic_shapes)
    if ports == program.signature.inputs:
        return program
    return rewrite(replace(program, signature=program.signature._replace(inputs=ports)))


def exported_ports(ports: Sequence[Port], example_inputs: Any, dynamic_shapes: Any) -> tuple[Port, ...]:
    """With `dynamic_shapes`, only the sizes that it names stay dynamic. The example fixes the others."""
    ports = tuple(port for port in ports if not port.optional)
    if example_inputs is None:
        if dynamic_shapes is not None:
            raise BridgeError("dynamic_shapes needs example_inputs, which gives the other sizes")
        return ports
    pairs = zip(ports, example_shapes(ports, example_inputs), strict=True)
    if dynamic_shapes is None:
        return tuple(p._replace(dims=(None,) * len(shape)) if p.dims is None else p for p, shape in pairs)
    names = [port.name for port in ports]
    specs = (
        dynamic_shapes
        if isinstance(dynamic_shapes, Mapping)
        else dict(zip(names, dynamic_shapes, strict=False))
    )
    if unknown := [name for name in specs if name not in names]:
        raise BridgeError(f"dynamic_shapes names {unknown}, and the inputs are {names}")
    return tuple(_port(port, shape, specs.get(port.name)) for port, shape in pairs)


def call_for(ports: Sequence[Port], example_inputs: Any, device: torch.device) -> Call:
    """How to trace a converted module. Tracing reads no values, so the ports can stand in for an example."""
    if example_inputs is not None:
        shapes, free = example_shapes(ports, example_inputs), Dim.AUTO
    elif unranked := [port.name for port in ports if port.dims is None]:
        raise BridgeError(f"example_inputs is needed to trace the module, for the rank of {unranked[0]!r}")
    else:
        shapes = [tuple(d if isinstance(d, int) else _ANY_SIZE for d in port.dims or ()) for port in ports]
        free = Dim.DYNAMIC
    args = (torch.zeros(shape, dtype=p.dtype, device=device) for p, shape in zip(ports, shapes, strict=True))
    sizes = ({axis: free for axis, d in enumerate(p.dims or ()) if not isinstance(d, int)} for p in ports)
    return Call(tuple(args), {}, tuple(sizes))


def _port(port: Port, shape: tuple[int, ...], spec: Any) -> Port:
    dims: list[int | str | None] = list(shape)
    for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
        declared = None if port.dims is None else port.dims[axis]
        if dim is None or isinstance(dim, int) or dim == Dim.STATIC:
            continue
        if isinstance(declared, int) and dim != Dim.AUTO:
            raise BridgeError(
                f"axis {axis} of input {port.name!r} is fixed in this module; convert it with shapes="
            )
        dims[axis] = dim if isinstance(dim, str) else getattr(dim, "__name__", declared)
    return port._replace(dims=tuple(dims))
