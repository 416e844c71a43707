"""What `example_inputs` and `dynamic_shapes` mean to an exporter."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from bridge._builder.programs.program import Program, rewrite
from bridge._errors import BridgeError
from bridge._runtime.signature import Port


def as_call(example_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and named arguments, from a tensor, a sequence or a mapping."""
    example = pytree.tree_map_only(np.ndarray, torch.tensor, example_inputs)
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


def flattened(example_inputs: Any) -> list[Tensor]:
    """The example's tensors, in the order in which tracing makes them inputs."""
    args, named = as_call(example_inputs)
    return [leaf for leaf in pytree.tree_leaves((args, named)) if isinstance(leaf, Tensor)]


def example_shapes(program: Program, example_inputs: Any) -> list[tuple[int, ...]]:
    """The shape of each input in the example, which must be one that the program takes."""
    args, named = as_call(example_inputs)
    ports = program.signature.inputs
    given = dict(zip((port.name for port in ports), args, strict=False)) | named
    shapes = []
    for port in ports:
        if port.name not in given:
            raise BridgeError(f"example_inputs has no value for input {port.name!r}")
        shapes.append(shape := tuple(np.shape(given[port.name])))
        sizes = zip(shape, port.dims or (), strict=False)
        if port.dims is not None and (
            len(shape) != len(port.dims) or any(isinstance(b, int) and a != b for a, b in sizes)
        ):
            raise BridgeError(f"input {port.name!r} must be {port}, and its example has shape {list(shape)}")
    return shapes


def specialised(program: Program, example_inputs: Any, dynamic_shapes: Any) -> Program:
    """With `dynamic_shapes`, only the sizes that it names stay dynamic. The example fixes the others."""
    ports = program.signature.inputs
    if example_inputs is None:
        if dynamic_shapes is not None:
            raise BridgeError("dynamic_shapes needs example_inputs, which gives the other sizes")
        return program
    shapes = example_shapes(program, example_inputs)
    if dynamic_shapes is None:
        changed = [
            p._replace(dims=(None,) * len(s)) if p.dims is None else p
            for p, s in zip(ports, shapes, strict=True)
        ]
    else:
        names = [port.name for port in ports]
        specs = (
            dynamic_shapes
            if isinstance(dynamic_shapes, Mapping)
            else dict(zip(names, dynamic_shapes, strict=False))
        )
        if unknown := [name for name in specs if name not in names]:
            raise BridgeError(f"dynamic_shapes names {unknown}, and the inputs are {names}")
        changed = [
            _port(port, shape, specs.get(port.name)) for port, shape in zip(ports, shapes, strict=True)
        ]
    if tuple(changed) == ports:
        return program
    return rewrite(replace(program, signature=program.signature._replace(inputs=tuple(changed))))


def _port(port: Port, shape: tuple[int, ...], spec: Any) -> Port:
    dims: list[int | str | None] = list(shape)
    for axis, dim in spec.items() if isinstance(spec, Mapping) else enumerate(spec or ()):
        declared = None if port.dims is None else port.dims[axis]
        if dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC:
            continue
        if isinstance(declared, int) and dim != torch.export.Dim.AUTO:
            raise BridgeError(
                f"axis {axis} of input {port.name!r} is fixed in this module; convert it with shapes="
            )
        dims[axis] = dim if isinstance(dim, str) else getattr(dim, "__name__", declared)
    return port._replace(dims=tuple(dims))
