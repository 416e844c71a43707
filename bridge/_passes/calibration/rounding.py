"""Puts the roundings of a plan into its program."""

from collections.abc import Sequence
from typing import Any

import torch

from bridge._builder import Block, Constant, Node, Value, call, vocabulary
from bridge._builder.graph.nodes import Results, map_nodes
from bridge._builder.operations import recurrent, rounding
from bridge._builder.operations.quantization import Grid, levels_of
from bridge._builder.programs.program import Rewriter
from bridge._errors import Invalid
from bridge._passes.calibration import forms, weights
from bridge._passes.calibration.observing import Observations
from bridge._passes.calibration.ranges import spanning
from bridge._passes.calibration.sites import WIDE, Plan, Site, is_lookup
from bridge._runtime.control_flow import Scan, While
from bridge._runtime.quantization import fake_quantize

_TAKE_ACTIVATIONS = (*forms.LAYERS, torch.add, torch.sub, torch.mul)
_FUSED_CLAMPS = ((0, None), (0, 6), (-1, 1))
_HIDDEN = Grid(torch.int8, 1 / 127, 0)  # what an LSTM projects is a sigmoid times a tanh


class Rounder(Rewriter):
    def __init__(self, plan: Plan, seen: Observations) -> None:
        super().__init__()
        self._plan, self._seen, self._weights = plan, seen, weights.Weights()
        self.unreached: dict[Block, str] = {}
        self._unrounded: dict[Node, Value] = {}  # for the layers that stay float

    def inline(self, block: Block, arguments: Sequence[Value]) -> Sequence[Value]:
        plan = self._plan
        missed = () if block in self._seen.reached else block.walk()
        if (x := next((x for x in missed if x in plan.result), None)) is not None:
            # A branch then becomes an assertion, and a loop is refused.
            self.unreached[block] = message = f"no calibration batch reached {forms.layer_name(x)!r}"
            raise Invalid(message)
        super().inline(block, list(map(self._finished, block.params, arguments)))
        results = [self._on(x, plan.receivers.get((block, i))) for i, x in enumerate(block.results)]
        if block is plan.program.body:
            results[: len(plan.program.outputs)] = (self._operand(None, x) for x in plan.program.outputs)
        return results

    def copy(self, node: Any) -> Any:
        if node in self._plan.cells:
            return self._lstm(node)
        if node.op in (Scan, While) and node not in self._plan.kept:
            return self._loop(node)
        if node.op in forms.CONTROL or isinstance(node.args[0], Results):
            y = super().copy(node)
        elif node.op in forms.LAYERS and node not in self._plan.kept:
            y = self._layer(node)
        else:
            args = map_nodes(node.args, lambda x: self._operand(node, x))
            y = call(node.op, *args, **self.new(node.kwargs))
        return y if self._is_fused(node) else self._finished(node, y)

    def _finished(self, x: Value, y: Value) -> Value:
        if (site := self._plan.result.get(x)) is None:
            return y
        if x.op is None or x in self._plan.kept:
            self._unrounded[x] = y
            return _marked(y, site.grid)
        result = rounding.rounded(y, site.grid)
        if result.op is fake_quantize and x.op in forms.COMPUTING[torch.int8]:
            raise forms.refusal([x], site.dtype)
        return result

    def _is_fused(self, x: Any) -> bool:
        """Whether the kernel that makes `x` will also apply the activation that reads it."""
        plan = self._plan
        if x.op not in _TAKE_ACTIVATIONS or x in plan.kept or len(plan.readers[x]) != 1:
            return False
        reader = plan.readers[x][0]
        if reader not in plan.sources or plan.result.get(reader) is not plan.result.get(x):
            return False
        return reader.op is torch.relu or (reader.op is torch.clamp and reader.args[1:] in _FUSED_CLAMPS)

    def _on(self, x: Value, target: Value | Site | None) -> Value:
        """`x` on the grid of `target`, if that has one."""
        site, y = self._plan.result.get(target) if isinstance(target, Value) else target, self.new(x)
        if site is None or site is self._plan.result.get(x):
            return y
        return rounding.rounded(y, site.grid) if x in self._plan.result else _marked(y, site.grid)

    def _operand(self, reader: Any, x: Any) -> Any:
        plan, y = self._plan, self.new(x)
        if not forms.is_float(x):
            return y
        only_picks_floats = reader in plan.sources and reader not in plan.result
        if only_picks_floats or (reader is not None and reader in plan.kept):
            return self._unrounded.get(x, y)
        if reader in plan.sources:
            if isinstance(x, Constant):  # the result is rounded, and a writer then rounds these too
                return _marked(self._weights.master(x), plan.result[reader].grid) if is_lookup(reader) else x
            return self._on(x, reader)
        if isinstance(x, Constant) and reader is not None and reader.op in forms.COMPUTING[torch.int8]:
            return self._constant(reader, x)
        for site in plan.operand.get((reader, x), ()):
            y = _marked(self._weights.master(x), site.grid) if y is x else rounding.rounded(y, site.grid)
        return y

    def _constant(self, reader: Value, x: Constant) -> Value:
        """A term that would saturate any sum, such as a mask's, needs to be no larger than that."""
        plan, limit = self._plan, torch.inf
        if reader.op is torch.add:
            sites = plan.result[reader], plan.site_for(reader, reader.args[0])
            limit = sum(site.grid.scale * 256**site.dtype.itemsize for site in sites)
        held = x.tensor.clamp(-limit, limit)
        master = self._weights.master(x) if held.equal(x.tensor) else weights.fresh(x, held)
        return _marked(master, spanning(held.min().item(), held.max().item(), plan.result[reader].dtype))

    def _loop(self, node: Any) -> Any:
        """Its first values are on the grids that it carries."""
        args, at = list(node.args), 1 if node.op is Scan else 2
        args[at] = tuple(map(self._on, args[at], args[0].params))
        self.replaced.update((x, x) for x in args[at])
        return super().copy(Node(node.op, tuple(args)))

    def _layer(self, node: Value) -> Value:
        x, weight, bias, *window = node.args
        axis = int(node.op in vocabulary.TRANSPOSED_CONVS)
        offset = torch.zeros(weight.shape[axis]) + (0 if bias is None else bias.tensor)
        steps = offset / self._plan.site_for(node, x).grid.scale
        filters = self._weights.rounded(weight, axis, weight.shape[axis], steps)
        if not axis:
            offset -= weights.drift(filters, self._seen.means[node].value, *window[-1:])
        return call(node.op, self._operand(node, x), filters, weights.bias(bias, weight, offset), *window)

    def _lstm(self, node: Any) -> Any:
        a, (h, c) = recurrent.arguments_of(node), self._plan.cells[node]
        given = {
            field: value for field, value in a._asdict().items() if value != a._field_defaults.get(field)
        }
        for field in given.keys() & {"peephole", "norm_gain", "proj_bias"}:
            given[field] = [self._weights.master(given[field][0])]
        given |= {
            field: self._on(given[field], site) for field, site in (("h0", h), ("c0", c)) if field in given
        }
        if a.w_proj:
            steps = a.proj_bias[0].tensor / _HIDDEN.scale if a.proj_bias else torch.zeros(1)
            given["w_proj"] = [self._weights.rounded(a.w_proj[0], 0, 1, steps)]
        bias = a.bias[0].tensor if a.bias else torch.zeros(a.w_hh[0].shape[0])
        steps = bias / self._plan.site_for(node, a.x).grid.scale
        sides = ("w_ih", self._seen.means, steps), ("w_hh", self._seen.recurred, steps * 0)
        for field, means, least in sides:
            given[field] = [self._weights.rounded(getattr(a, field)[0], 0, len(a.gates), least)]
            if not a.norm_gain:  # whose bias comes after the norm
                bias = bias - weights.drift(given[field][0], means[node].value)
        given["bias"] = [weights.bias(a.bias[0] if a.bias else None, a.w_hh[0], bias)]
        return rounding.lstm(
            self._operand(node, given.pop("x")),
            h=h.grid,
            cell=c.grid.scale,
            hidden=_HIDDEN if a.w_proj else None,
            gate_scales=[seen.grid(WIDE).scale for seen in self._seen.gates[node]],
            **given,
        )


def _marked(x: Value, grid: Grid) -> Value:
    """Floats that no kernel makes, on `grid`."""
    return call(fake_quantize, x, *grid.operands, levels_of(grid.dtype), ties="away")
