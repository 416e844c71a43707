"""All that is decided about a program before LLVM runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from bridge._builder.graph import scope, sizes
from bridge._builder.graph.nodes import Node
from bridge._builder.lowering import DECOMPOSITIONS, lowered
from bridge._builder.programs.program import Program
from bridge._builder.vocabulary import FFTS
from bridge._errors import BridgeError
from bridge._native import tensors
from bridge._native.attention import in_blocks
from bridge._native.extents import Unknowns, largest, same
from bridge._native.scheduling.blocks import TorchStep, Walker
from bridge._native.scheduling.main_function import Listing
from bridge._native.scheduling.rules import BY_VALUES, why_not_held, why_not_native, why_not_typed
from bridge._native.sizing import Solver, shape_of
from bridge._native.strands import with_rows_apart
from bridge._native.tensors import Buffer, Shape, View
from bridge._processor.target import Target


class Plan(NamedTuple):
    """The function's arguments are the program's params, and then the results that are `written`."""

    listing: Listing
    unknowns: Unknowns
    shapes: Sequence[Shape]  # of the params
    inputs: int  # how many of those are not state
    steps: Sequence[TorchStep]
    python_params: dict[int, int]  # by position, the number of each that stays in Python
    python_results: dict[int, int]  # likewise
    written: Sequence[tuple[Shape, Shape, torch.dtype]]  # the other results, but for kept state
    native_calls: int
    torch_calls: dict[tuple[str, str], int]  # by name and reason


def planned(program: Program, target: Target, example: Sequence[Sequence[int]] = ()) -> Plan:
    """If some sizes are dynamic, the function serves the `example` of the inputs' shapes and all like it."""
    solver = Solver()
    with scope.program_scope(), scope.setting(sizes.solver, solver if example else None):
        program = solver.program(program, example) if example else program
        program = in_blocks(lowered(with_rows_apart(program), _stays_whole))
    _check_state(program)
    body, walker = program.body, Walker(target)
    params: list[Any] = [
        walker.in_python(x) if why_not_held(x) else _argument(x, i) for i, x in enumerate(body.params)
    ]
    values, kept = walker.block(body, params), len(program.state) * program.keeps_state
    results, next_state = values[: len(values) - kept], values[len(values) - kept :]
    written = [x for x in results if not isinstance(x, int)]
    places = [_argument(x, place) for place, x in enumerate(written, len(params))]
    # State changes last, so that a call that fails leaves it as it was.
    walker.assign(list(zip([*places, *params[len(params) - kept :]], [*written, *next_state], strict=True)))
    return Plan(
        walker.main.finished(solver.unknowns, len(params) + len(written)),
        solver.unknowns,
        list(map(shape_of, body.params)),
        len(program.inputs),
        walker.steps,
        _in_python(params),
        _in_python(results),
        [(x.shape, _contiguous(x.shape), x.dtype) for x in written],
        walker.native_calls,
        dict(walker.torch_calls),
    )


def _check_state(program: Program) -> None:
    params, results = program.body.params[len(program.inputs) :], program.body.results[len(program.outputs) :]
    for slot, before, after in zip(program.state, params, results, strict=True):
        is_steady = not why_not_held(after) and after.dtype == before.dtype and after.ndim == before.ndim
        if why_not_held(before) == BY_VALUES or (
            program.keeps_state and not (is_steady and all(map(same, shape_of(before), shape_of(after))))
        ):
            raise BridgeError(f"its state {slot.name!r} cannot be updated in place")


def _contiguous(shape: Shape) -> Shape:
    """torch's strides."""
    return tuple(math.prod(largest(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _stays_whole(node: Node) -> bool:
    """What has no emitter is taken apart only if its parts might have one."""
    if node.op not in DECOMPOSITIONS or node.op in FFTS:
        return True
    return bool(why_not_typed(node)) or not why_not_native(node)


def _argument(x: Any, place: int) -> View:
    return tensors.dense(Buffer(0, argument=place), x.dtype, shape_of(x))


def _in_python(values: Sequence[Any]) -> dict[int, int]:
    return {i: x for i, x in enumerate(values) if isinstance(x, int)}
