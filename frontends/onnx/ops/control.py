"""If, Loop and Scan. A graph attribute arrives as a function of the graph's inputs."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Constant, T, Value
from bridge._builder.graph import scope
from bridge._builder.graph.constants import literal, number_in
from bridge._builder.graph.nodes import Type
from bridge._builder.operations import control
from bridge._builder.operations.control import Body, is_true
from bridge._builder.operations.tensors import cast, from_sizes, move_axis, require, to_sizes
from bridge._errors import Unsupported
from bridge.frontends.onnx.ops.sequences import ConcatFromSequence
from bridge.frontends.onnx.ops.table import op
from bridge.frontends.onnx.values import Growing, Listed, Stacked, tensors_only
from bridge.frontends.registry import Ints

_UNBOUNDED = 2**31 - 1  # exporters write "no limit" as this or more
_MOST_UNROLLED = 256


@op
def If(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    """It returns sequences and optionals only if the condition is a constant."""
    if isinstance(condition, Constant):
        return control.branch(condition, then_branch, else_branch)
    return control.branch(condition, tensors_only(then_branch), tensors_only(else_branch))


@op
def Loop(
    count: Value | None = None,
    condition: Value | None = None,
    *carried: Any,
    body: Body,
    _joined: Sequence[int | None],
) -> Sequence[Any]:
    """It may append to sequences. For more than that, it must run a constant count of at most 256."""
    if all(isinstance(x, Value) for x in carried):
        return _loop(count, condition, carried, tensors_only(body))
    steps = number_in(count)
    counted = steps in range(1, _MOST_UNROLLED + 1) and (condition is None or is_true(condition))
    return (counted and _unrolled(steps, carried, body)) or _appending(
        count, condition, carried, body, [*_joined, *[None] * len(carried)]
    )


def _unrolled(steps: int, carried: Sequence[Any], body: Body) -> Sequence[Any] | None:
    rows = []
    for step in range(steps):
        again, *results = body(literal(step), literal(True), *carried)
        if not is_true(again):
            return None
        carried = results[: len(carried)]
        rows.append(tensors_only(lambda *row: row)(*results[len(carried) :]))
    return *carried, *map(T.stack, zip(*rows, strict=True))


def _appending(
    count: Value | None,
    condition: Value | None,
    carried: Sequence[Any],
    body: Body,
    joined: Sequence[int | None],
) -> Sequence[Any]:
    """What each step appends to a sequence becomes one more value that the loop stacks.

    Pieces of varying size cannot be stacked. If they are only `joined` along an axis afterwards, the loop
    carries their elements in a growing vector, and stacks their shapes.
    """
    sequences = [i for i, x in enumerate(carried) if not isinstance(x, Value)]
    if not all(isinstance(carried[i], Listed | Stacked) for i in sequences):
        raise Unsupported(
            "a loop of dynamic length can carry only tensors, and sequences that it alone appends to"
        )
    tensors = [x for x in carried if isinstance(x, Value)]
    ragged: dict[int, tuple[int, Type]] = {}  # each one's axis, and its pieces' type with that axis first

    def run(growing: Sequence[int]) -> list[Any]:
        def step(number: Value, go: Value, *state: Value) -> Sequence[Value]:
            rest, here = iter(state[len(growing) :]), scope.current.get()
            results: Any = body(
                number, go, *(Growing(i) if i in sequences else next(rest) for i in range(len(carried)))
            )
            vectors, stacks = dict(zip(growing, state, strict=False)), []
            for i in sequences:
                if not (isinstance(x := results[1 + i], Growing) and x.origin == i and x.added):
                    raise Unsupported("a loop of dynamic length must append to each sequence that it carries")
                if (axis := joined[i]) is None:
                    stacks.append(T.stack(x.added))
                    continue
                piece = T.cat(x.added, axis)
                if i in vectors or getattr(piece.shape[axis], "scope", None) is here:
                    first = move_axis(piece, axis, 0)
                    steady = [None if getattr(n, "scope", None) is here else n for n in first.shape]
                    ragged[i] = axis, Type(piece.dtype, steady)
                    if i in vectors:
                        vectors[i] = T.cat([vectors[i], T.reshape(first, [-1])])
                        piece = from_sizes(first.shape)
                stacks.append(piece[None])
            again, *others = (x for i, x in enumerate(results, -1) if i not in sequences)
            return again, *vectors.values(), *others, *stacks

        empties = [literal([], ragged[i][1].dtype) for i in growing]
        return list(_loop(count, condition, [*empties, *tensors], tensors_only(step)))

    results = run([])
    if growing := sorted(ragged):
        results = run(growing)
    vectors = dict(zip(growing, results, strict=False))
    results, stacks = results[len(growing) : -len(sequences)], results[-len(sequences) :]
    for i, stack in zip(sequences, stacks, strict=True):
        before = carried[i]
        added = T.reshape(stack, [stack.shape[0] * stack.shape[1], *stack.shape[2:]])
        if i in vectors:
            added = _from_elements(vectors[i], added, *ragged[i])
        elif (axis := joined[i]) is not None:
            added = ConcatFromSequence(Stacked(added), axis=axis)
        if (axis := joined[i]) is not None:  # one tensor is as good as its pieces to their only reader
            firsts = [ConcatFromSequence(before, axis=axis)] if isinstance(before, Stacked) else before.items
            results.insert(i, Listed((*firsts, added)))
        else:
            firsts = [before.value] if isinstance(before, Stacked) else [x[None] for x in before.items]
            results.insert(i, Stacked(T.cat([*firsts, added])))
    return results


def _from_elements(elements: Value, shapes: Value, axis: int, piece: Type) -> Value:
    """The concatenation of pieces, from their elements and shapes with `axis` moved first."""
    differing = T.sum(cast(T.ne(shapes[:, 1:], shapes[:1, 1:]), torch.int64), [0, 1])
    require(T.eq(differing, 0), f"tensors that are concatenated may differ only along axis {axis}")
    first = T.sum(shapes[:1], [0])  # zeros if there were no steps
    shape = to_sizes(T.sum(shapes[:, 0], [0]))
    shape += [to_sizes(first[i])[0] if n is None else n for i, n in enumerate(piece.dims or ()) if i]
    return move_axis(T.reshape(elements, shape), 0, axis)


def _loop(
    count: Value | None, condition: Value | None, carried: Sequence[Value], body: Body
) -> Sequence[Value]:
    true = literal(True)
    count = None if count is None or (number_in(count) or 0) >= _UNBOUNDED else T.reshape(count, [])
    if count is not None and (condition is None or is_true(condition)):
        conditions = []

        def counted(*arguments: Value) -> Sequence[Value]:
            again, *results = body(arguments[-1], true, *arguments[:-1])
            conditions.append(again)
            return results

        results = control.counted_loop(counted, to_sizes(count)[0], carried)
        if is_true(conditions[-1]):
            return results

    def conditional(step: Value, *state: Value) -> Sequence[Value]:
        again, *results = body(step, true, *state)
        return again if count is None else again & (step + 1 < count), step + 1, *results

    first = true if condition is None else condition
    return control.loop(conditional, first if count is None else first & (count > 0), [literal(0), *carried])[
        1:
    ]


@op
def Scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Ints = (),
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    _opset: int,
) -> Sequence[Value]:
    """In opset 8, no `sequence_lens`."""
    if _opset < 9:
        if inputs[0] is not None:
            raise Unsupported("sequence_lens is not supported: opset 8 leaves the padding undefined")

        def one_row(*row: Value) -> Sequence[Value]:
            return Scan(
                *row, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, _opset=9
            )

        return control.scan(one_row, [], inputs[1:])
    count = len(inputs) - num_scan_inputs
    sequences = []
    for i, x in enumerate(inputs[count:]):
        x = move_axis(x, scan_input_axes[i], 0) if scan_input_axes else x
        sequences.append(T.flip(x, [0]) if scan_input_directions and scan_input_directions[i] else x)
    results = list(control.scan(tensors_only(body), inputs[:count], sequences))
    for i, y in enumerate(results[count:]):
        y = T.flip(y, [0]) if scan_output_directions and scan_output_directions[i] else y
        results[count + i] = move_axis(y, 0, scan_output_axes[i]) if scan_output_axes else y
    return results
