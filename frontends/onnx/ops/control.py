"""If, Loop and Scan. A graph attribute arrives as a function of the graph's inputs."""

from collections.abc import Sequence

from bridge._builder import T, Value, control
from bridge._builder.constants import literal, number_in
from bridge._builder.control import Body, is_true
from bridge._builder.tensors import move_axis, to_sizes
from bridge._errors import Unsupported
from bridge.frontends.onnx.ops.table import op
from bridge.frontends.registry import Ints

_UNBOUNDED = 2**31 - 1  # exporters write "no limit" as this or more


@op
def If(condition: Value, *, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    return control.branch(condition, then_branch, else_branch)


@op
def Loop(
    count: Value | None = None, condition: Value | None = None, *carried: Value, body: Body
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
    results = list(control.scan(body, inputs[:count], sequences))
    for i, y in enumerate(results[count:]):
        y = T.flip(y, [0]) if scan_output_directions and scan_output_directions[i] else y
        results[count + i] = move_axis(y, 0, scan_output_axes[i]) if scan_output_axes else y
    return results
