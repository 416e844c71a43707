"""Gives fused LSTMs and GRUs their source's dropout, and makes a program refuse what it cannot train.

It runs after recognition, which would not fuse a cell with dropout inside it.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from bridge._builder import Block, Constant, Dim, Node, call
from bridge._builder.graph import scope
from bridge._builder.operations import recurrent
from bridge._builder.programs.program import CellDropout, Program, Rewriter, rewrite
from bridge._runtime import training


def with_training(program: Program) -> Program:
    refused, plan = dict(program.untrainable), {}
    calls, weights = defaultdict(list), {x.name for x in program.body.captures if isinstance(x, Constant)}
    for node in program.body.walk() if program.cell_dropouts else ():
        if node.op in recurrent.CALLS:
            for weight in recurrent.arguments_of(node).w_hh:
                calls[getattr(weight, "name", "").removesuffix("_reverse")].append(node)
    settings: dict[Node, list[CellDropout]] = defaultdict(list)
    for cell in program.cell_dropouts:
        nodes = calls[f"{cell.kernel.rpartition('/')[0]}_weight_hh"]
        if not 0 < len(nodes) <= cell.calls or cell.kernel in weights:
            refused[cell.layer] = "has dropout inside a cell that is not fused into one call"
        for node in nodes:
            settings[node].append(cell)
    for node, cells in settings.items():
        kinds = {(cell.input_rate, cell.state_rate, cell.per_gate, cell.per_step) for cell in cells}
        if len(kinds) > 1 or len(cells) != len(recurrent.arguments_of(node).w_hh):
            refused[cells[0].layer] = "has different dropout in its two directions"
        plan[node] = cells[0]
    program = replace(program, cell_dropouts=(), untrainable=())
    if refused:
        return _refusing(program, refused)

    def rule(rewriter: Rewriter, node: Node) -> Any:
        return _dropping(rewriter, node, plan[node]) if node in plan else None

    return rewrite(program, rule) if plan else program


def _dropping(rewriter: Rewriter, node: Node, cell: CellDropout) -> Any:
    arguments = recurrent.CALLS[node.op](*rewriter.new(node.args), **rewriter.new(node.kwargs))
    x, directions, (rows, width) = arguments.x, len(arguments.w_hh), arguments.w_hh[0].shape
    masks = rows // width if cell.per_gate else 1

    def noise(rate: float, *sizes: Dim) -> Any:
        return call(training.dropout_mask, x, [directions, masks, *sizes], rate) if rate else None

    x_noise = noise(cell.input_rate, x.shape[0] if cell.per_step else 1, *x.shape[1:])
    h_noise = noise(cell.state_rate, x.shape[1], width)
    return recurrent.record(node.op, arguments._replace(x_noise=x_noise, h_noise=h_noise))


def _refusing(program: Program, refused: dict[str, str]) -> Program:
    causes = "; ".join(f"layer {layer!r} {cause}" for layer, cause in refused.items())
    message = f"this module cannot run in training mode: {causes}. Gradients still flow after eval()"

    class Refusing(Rewriter):
        def inline(self, block: Block, arguments: Any) -> Any:
            if block is program.body:  # first, so that no statistic has moved by then
                with scope.labelled(next(iter(refused))):
                    call(training.refuse, message)
            return super().inline(block, arguments)

    return Refusing().program(program)
