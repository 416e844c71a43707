"""`quantize` with calibration data: reads the batches, and makes a program of the module."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

from bridge._builder import Size
from bridge._builder.operations import recurrent
from bridge._builder.programs.program import Program
from bridge._conversion import program_of
from bridge._errors import BridgeError
from bridge._passes.calibration import calibrated
from bridge._passes.calibration.observing import Batch
from bridge._runtime.module import ConvertedModule, metadata_of

_MOST_HELD, _MOST_HELD_BYTES = 64, 2**22  # of the first batches, which the report reads again


def calibrate(
    module: nn.Module,
    data: Any,
    activations: str,
    io: str,
    keep_float: Sequence[str],
    lstm: str,
    dynamic_shapes: Any,
) -> nn.Module:
    if isinstance(data, Mapping | str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise BridgeError(f"calibration must be an iterable of batches, not a {type(data).__name__}")
    batches: Iterator[Batch] = itertools.starmap(_batch, enumerate(data))
    if not (first := _first(batches)):
        raise BridgeError("the calibration data is empty: it has no batch 0")
    if isinstance(module, ConvertedModule):
        program = program_of(module, None if dynamic_shapes is None else _example(first[0]), dynamic_shapes)
    else:
        program = _traced(module, first, dynamic_shapes)
        first, batches = list(map(_flat, first)), map(_flat, batches)
    program = replace(program, metadata=metadata_of(module))
    dtypes = getattr(torch, activations), None if io == "float" else getattr(torch, io)
    result = calibrated(program, first, batches, *dtypes, keep_float, fuses=lstm == "fused")
    return result.to(next(itertools.chain(module.parameters(), module.buffers()), torch.empty(0)).device)


def _batch(number: int, given: Any) -> Batch:
    """A copy on the CPU, since a generator may fill one array again and again."""

    def copied(x: Any) -> Any:
        if isinstance(x, np.ndarray) and x.dtype.kind in "biufc":
            x = torch.from_numpy(x.astype(x.dtype.newbyteorder("="), order="C"))
        if not isinstance(x, Tensor):
            return x
        return x.detach().to("cpu", torch.float32 if x.dtype == torch.float64 else x.dtype, copy=True)

    leaves = pytree.tree_leaves(given)
    if isinstance(given, list) and given and all(isinstance(x, str | bytes) for x in leaves):
        given = (given,)  # one input of text
    given = pytree.tree_map(copied, dict(given) if isinstance(given, Mapping) else given)
    args = () if isinstance(given, dict) else tuple(given) if isinstance(given, tuple | list) else (given,)
    tensors = _tensors(batch := Batch(args, given if isinstance(given, dict) else {}))
    numbers = (torch.as_tensor(x) for x in pytree.tree_leaves(batch) if isinstance(x, Tensor | float))
    if not all(x.isfinite().all() for x in numbers):
        raise BridgeError(f"calibration batch {number} holds NaN or infinity")
    if tensors and not any(x.numel() for x in tensors if x.ndim) and any(x.ndim for x in tensors):
        raise BridgeError(f"calibration batch {number} is empty")
    return batch


def _tensors(batch: Batch) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(batch) if isinstance(x, Tensor)]


def _first(batches: Iterator[Batch]) -> list[Batch]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += sum(x.nbytes for x in _tensors(batch))
        if size >= _MOST_HELD_BYTES or len(held) == _MOST_HELD:
            break
    return held


def _example(batch: Batch) -> Any:
    return batch.named or batch.args


def _flat(batch: Batch) -> Batch:
    """As a traced module takes it."""
    is_flat = all(isinstance(x, Tensor) for x in batch.named.values())
    return batch if batch.named and is_flat else Batch(tuple(_tensors(batch)), {})


def _traced(module: nn.Module, first: Sequence[Batch], dynamic_shapes: Any) -> Program:
    """By default the batch size is dynamic, and so is every size that varies among the first batches."""

    def with_batch_axis(batch_axis: int) -> Program:
        shapes, tensors = ShapesCollection(), _tensors(first[0])
        size = tensors[0].shape[batch_axis : batch_axis + 1]
        for x, *others in zip(*map(_tensors, first), strict=False):
            alike = [y.shape for y in others if y.ndim == x.ndim]
            varying = {axis for shape in alike for axis in range(x.ndim) if shape[axis] != x.shape[axis]}
            batched = [axis for axis in range(x.ndim) if (x.shape[axis],) == size]
            batched = [batch_axis] if x is tensors[0] and size else batched[: 2 if size == (1,) else None]
            shapes[x] = dict.fromkeys({*varying, *batched}, Dim.AUTO)
        return program_of(module, _example(first[0]), shapes.dynamic_shapes(module, *first[0]))

    try:
        if dynamic_shapes is not None or not _tensors(first[0]):
            return program_of(module, _example(first[0]), dynamic_shapes)
        program = with_batch_axis(0)
        steps = (node.args[0].shape[0] for node in program.body.walk() if node.op in recurrent.CALLS)
        rows = next(iter(program.inputs[0].shape), None)
        return with_batch_axis(1) if isinstance(rows, Size) and rows in steps else program
    except TypeError as error:
        raise BridgeError(
            f"calibration batch 0 must hold the module's inputs alone, without labels: {error}"
        ) from error
    except (BridgeError, ValueError) as error:
        raise BridgeError(f"cannot trace the module on calibration batch 0: {error}") from error
