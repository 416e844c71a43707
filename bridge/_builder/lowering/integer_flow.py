"""Values on a grid cross the edges of a program, and of its loops and branches, as integers.

A module holds them as floats there, so that gradients pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bridge._builder import vocabulary
from bridge._builder.graph import scope
from bridge._builder.graph.nodes import Block, Constant, Node, Results, Type, Value
from bridge._builder.operations import control
from bridge._builder.operations.fixed_point import grid_behind
from bridge._builder.operations.quantization import Grid, grid_of, levels_of
from bridge._builder.operations.tensors import cast
from bridge._builder.programs.program import Program, Rewriter, placeholder, rewrite
from bridge._builder.recorder.record import add_node, call
from bridge._runtime.control_flow import If, Scan, While
from bridge._runtime.quantization import dequantize, fake_quantize, quantize

_ORDERING = (*vocabulary.COMPARISONS, torch.argmax, torch.argmin)
_Grids = Sequence[Grid | None]


def with_integer_flow(program: Program) -> Program:
    """For a runtime: kept state, and what enters and leaves each body, are integers where that is exact."""
    if not any(node.op is fake_quantize for node in program.body.walk()):
        return program
    body = program.body
    state = zip(
        program.state, body.params[len(program.inputs) :], body.results[len(program.outputs) :], strict=True
    )
    kept = {slot.name: grid for slot, x, y in state if program.keeps_state and (grid := _carried(body, x, y))}
    return rewrite(with_integer_ports(program, kept, {}), _rule)


def with_last_steps(program: Program, grids: _Grids) -> Program:
    """A writer makes moves integer only on their way to a rounding, so each output on a grid gets one."""
    outputs = {
        y: grid for y, grid in zip(program.outputs, grids, strict=True) if grid and y.op is not dequantize
    }

    def rule(rewriter: Rewriter, node: Any) -> Value | None:
        grid = outputs.get(node)
        return grid and call(dequantize, grid.quantize(rewriter.copy(node)), *grid.operands)

    return rewrite(program, rule) if outputs else program


def with_integer_ports(program: Program, taken: Mapping[str, Grid], given: Mapping[str, Grid]) -> Program:
    """The inputs and states in `taken`, and the outputs in `given`, become integers on those grids."""
    ports = [
        p._replace(dtype=taken[p.name].dtype) if p.name in taken else p for p in program.signature.inputs
    ]
    rewriter, slots = Rewriter(), []
    with scope.program_scope():
        params = list(map(placeholder, ports))
        rewriter.replaced.update(zip(program.inputs, params, strict=True))
        for slot in program.state:
            initial = _integers(slot.initial, taken[slot.name]) if slot.name in taken else slot.initial
            slots.append(replace(slot, initial=initial, shape=rewriter.new(slot.shape)))
            params.append(Value(Type(initial.dtype, slots[-1].shape)))
        grids = [*(taken.get(port.name) for port in ports), *(taken.get(slot.name) for slot in slots)]
        results = rewriter.inline(program.body, _floats(params, grids))
        body = Block(
            params, _steps(results, [*map(given.get, program.signature.outputs), *grids[len(ports) :]])
        )
    return replace(
        program, signature=program.signature._replace(inputs=tuple(ports)), body=body, state=tuple(slots)
    )


def _integers(x: Constant, grid: Grid) -> Constant:
    scale, zero = torch.tensor(grid.scale), torch.tensor(grid.zero)
    return Constant(quantize(x.tensor, scale, zero, levels_of(grid.dtype), ties="away"))


def _floats(values: Sequence[Value], grids: _Grids) -> list[Value]:
    return [grid.dequantize(q) if grid else q for q, grid in zip(values, grids, strict=True)]


def _steps(values: Sequence[Value], grids: _Grids) -> list[Value]:
    return [grid.quantize(x, "away") if grid else x for x, grid in zip(values, grids, strict=True)]


def _read_on(block: Block, param: Value) -> Grid | None:
    """The grid to which `block` rounds `param` before any other use."""
    readers = (node for node in block.nodes if param in node.inputs and node.op is not Tensor.size)
    grids = {grid_of(node) if node.op is fake_quantize else None for node in readers}  # type: ignore[arg-type]
    return grids.pop() if len(grids) == 1 and param not in block.results else None


def _carried(block: Block, param: Value, following: Value, first: Value | None = None) -> Grid | None:
    """A loop of no steps returns `first`."""
    is_read = any(param in node.inputs for node in block.nodes) or param in block.results
    if (grid := grid_behind(following)) is None or (is_read and grid != _read_on(block, param)):
        return None
    if isinstance(first, Constant):
        return (
            grid
            if first.tensor.equal((_integers(first, grid).tensor.float() - grid.zero) * grid.scale)
            else None
        )
    return grid if first is None or grid_behind(first) == grid else None


def _rule(rewriter: Rewriter, node: Any) -> Any:
    if node.op is fake_quantize:
        x = rewriter.new(node.args[0])
        from_kernel = isinstance(x.args[0], Results) and x.args[0].kwargs.get("integers") if x.op else False
        return x if grid_of(node) and (grid_behind(x) == grid_of(node) or from_kernel) else None
    if (
        node.op in _ORDERING
        and len(shared := {grid_behind(x) for x in node.inputs}) == 1
        and (grid := shared.pop())
    ):
        steps = (
            cast(grid.quantize(x), torch.int32) if isinstance(x, Value) else x
            for x in rewriter.new(node.args)
        )
        return (
            call(node.op, *steps) if node.op in vocabulary.COMPARISONS or grid.dtype == torch.int16 else None
        )
    if node.op is If:
        condition, *blocks = node.args
        pairs = zip(*(map(grid_behind, block.results) for block in blocks), strict=True)
        grids = [a if a == b else None for a, b in pairs]
        bodies = (_body(rewriter, block, [], grids) for block in blocks)
        return _floats(control.branch(rewriter.new(condition), *bodies), grids)
    if node.op not in (Scan, While):
        return None
    block, skip = node.args[0], int(node.op is While)
    firsts, results = node.args[1 + skip], block.results[skip:]
    grids = [_carried(block, *three) for three in zip(block.params, results, firsts, strict=False)]
    scanned = [_read_on(block, param) for param in block.params[len(grids) :]]
    made = [*grids, *map(grid_behind, results[len(grids) :])]
    body, carried = (
        _body(rewriter, block, grids + scanned, [None] * skip + made),
        _steps(rewriter.new(firsts), grids),
    )
    if node.op is While:
        return _floats(control.loop(body, rewriter.new(node.args[1]), carried), made)
    return _floats(control.scan(body, carried, _steps(rewriter.new(node.args[2]), scanned)), made)


def _body(rewriter: Rewriter, block: Block, taken: _Grids, made: _Grids) -> control.Body:
    outer: dict[Any, Value] = {x: rewriter.new(x) for x in block.captures if _is_activation(x)}
    steps = {x: (grid.quantize(outer[x], "away"), *grid.operands) for x in outer if (grid := grid_behind(x))}

    def body(*params: Value) -> Sequence[Value]:
        for x, args in steps.items():  # `call` would find the one outside
            rewriter.replaced[x] = add_node(dequantize, args, {}, outer[x].type)
        results = rewriter.inline(block, _floats(params, taken))
        rewriter.replaced.update(outer)
        return _steps(results, made)

    return body


def _is_activation(x: Node) -> bool:
    is_weight = x.op in vocabulary.QUANTIZATION and isinstance(x.args[0], Constant)
    return isinstance(x, Value) and not isinstance(x, Constant) and not is_weight
