"""Decides, before any data is seen, which values are rounded, to how many bits, and which share a grid.

A call that only picks elements keeps its operand's grid. Rounding commutes with picking, so a value that is
read only through such calls takes its range from where they lead: `conv`, in `max_pool(relu(conv(x)))`, from
the pool. Inside a loop and for a variance, products read 8 bits and all else has 16, as in the integer LSTM.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bridge._builder import Block, Constant, Node, Value
from bridge._builder.graph.constants import number_in
from bridge._builder.graph.nodes import Results
from bridge._builder.operations import recurrent
from bridge._builder.operations.quantization import Grid
from bridge._builder.operations.rounding import OUTPUT_GRIDS
from bridge._builder.programs.program import Program
from bridge._passes.calibration import forms
from bridge._passes.calibration.forms import Kept, float_operands, is_float
from bridge._passes.calibration.ranges import Histogram
from bridge._runtime import recurrent_ops
from bridge._runtime.control_flow import If, Scan, While
from bridge._runtime.quantization import dequantize

WIDE = torch.int16
_SQUASHING = (torch.sigmoid, torch.tanh)


@dataclass(eq=False)
class Site:
    """A grid that is yet to be chosen."""

    dtype: torch.dtype
    watched: list[Value] = field(default_factory=list)
    reader: Any = None  # the one call that reads those, if it saturates
    fixed: Grid | None = None
    finer_than: "Site | None" = None  # an 8-bit site, all of whose levels it has
    is_cell: bool = False
    seen: Histogram = field(default_factory=Histogram)

    @cached_property
    def finer(self) -> "Site":
        return Site(WIDE, finer_than=self)

    @cached_property
    def grid(self) -> Grid:
        if self.finer_than:
            return Grid(WIDE, self.finer_than.grid.scale / 128, 0)
        if self.is_cell:
            return Grid(WIDE, self.seen.cell_scale(), 0)
        return self.fixed or self.seen.grid(
            self.dtype, self.reader if self.reader in _SQUASHING else torch.clone
        )


class Plan:
    def __init__(self, program: Program, kept: Kept, dtype: torch.dtype, io: torch.dtype | None) -> None:
        self.program, self.kept, self._dtype, self._io = program, kept, dtype, io
        self.sites: list[Site] = []
        self.result: dict[Value, Site] = {}
        # The sites that an operand passes through for its reader. None reads the outputs.
        self.operand: dict[tuple[Any, Value], list[Site]] = defaultdict(list)
        self.cells: dict[Node, tuple[Site, Site]] = {}  # each LSTM's h and c
        self.sources: dict[Value, list[Value]] = {}  # of what is picked, or handed over by control flow
        self.readers: dict[Value, list[Any]] = defaultdict(list)
        self.receivers: dict[tuple[Block, int], Value] = {}  # what each result of a body becomes
        self._pinned: dict[Value, Site] = {}
        self._demanded: dict[Value, Site] = {}
        self._wide: set[Node] = set()
        self._observing: dict[tuple[Value, torch.dtype], Site] = {}
        self._wanted = cache(self._widest_wanted)

        body, count = program.body, len(program.outputs)
        self._link(body)
        for x in program.outputs:
            self.readers[x].append(None)
        for x in body.results[count:]:
            self.readers[x].append(body)
        for x in body.params:
            self._place(x, self._io if x in program.inputs and x.label not in kept.ids else None)
        for i, param in enumerate(body.params[len(program.inputs) :], count):
            if site := self.result.get(param):
                self.receivers[body, i] = param
                self._demand(body.results[i], site)
        self._place_all(body)
        for x in filter(is_float, program.outputs if io else ()):
            self.operand[None, x] = self._as(x, io)

    def site_for(self, reader: Node | None, x: Value) -> Site:
        return path[-1] if (path := self.operand.get((reader, x))) else self.result[x]

    def _new(self, dtype: torch.dtype, **fields: Any) -> Site:
        self.sites.append(Site(dtype, **fields))
        return self.sites[-1]

    def _demand(self, x: Value, site: Site) -> None:
        site.watched.append(x)
        self._demanded.setdefault(x, site)

    def _link(self, block: Block, in_loop: bool = False) -> None:
        for node in block.nodes:
            if in_loop:
                self._wide.add(node)
            for inner in blocks_of(node):
                self._link(inner, in_loop or node.op is not If)
            if node.op in forms.CONTROL and node not in self.kept:
                self._link_control(node)
            elif node.op in (*forms.PICKING, *forms.AVERAGING) and node not in self.kept and is_float(node):
                if not isinstance(node.args[0], Results):
                    self._hand(node, *float_operands(node))  # type: ignore[arg-type]
            elif node.op is not Tensor.size:
                for x in filter(is_float, dict.fromkeys(node.inputs)):
                    self.readers[x].append(node)  # type: ignore[index]
            if node.op is recurrent_ops.lstm and node not in self.kept:
                self._link_lstm(node)
            if node.op in (torch.rsqrt, torch.sqrt):
                self._wide.update(_variance(node))

    def _hand(self, target: Value, *sources: Value) -> None:
        if is_float(target):
            self.sources[target] = list(dict.fromkeys(sources))
            for x in self.sources[target]:
                self.readers[x].append(target)

    def _link_control(self, node: Any) -> None:
        blocks = blocks_of(node)
        if node.op is If:
            for i, target in enumerate(node.values):
                self._hand(target, *(block.results[i] for block in blocks))
                self.receivers |= {(block, i): target for block in blocks}
            return
        (body,), carried = blocks, node.args[1 if node.op is Scan else 2]
        results, count = body.results[node.op is While :], len(carried)
        targets = [*body.params[:count], *node.values[count:]]
        self.receivers |= {(body, i): target for i, target in enumerate(targets, node.op is While)}
        for param, first, following in zip(body.params, carried, results, strict=False):
            self._hand(param, first, following)
            if is_float(param):
                self._pinned[param] = site = self._new(WIDE)
                self._demand(first, site)
                self._demand(following, site)
        for target, source in zip(node.values, [*body.params[:count], *results[count:]], strict=True):
            self._hand(target, source)
        for param, sequence in zip(body.params[count:], node.args[2], strict=False):
            self._hand(param, sequence)

    def _link_lstm(self, node: Any) -> None:
        a, (y, last_h, last_c) = recurrent.arguments_of(node), node.values
        h, c = self.cells[node] = self._new(self._dtype), self._new(WIDE, is_cell=True)
        self._pinned |= {y: h, last_h: h, last_c: c}
        for state, site in ((a.h0, h), (a.c0, c)):
            if state is not None:
                self._demand(state, site)

    def _widest_wanted(self, x: Value) -> torch.dtype | None:
        """None if only float code reads `x`."""
        return _widest(*(self._wanted_by(reader, x) for reader in self.readers[x]))

    def _wanted_by(self, reader: Any, x: Value) -> torch.dtype | None:
        if reader is None or reader is self.program.body:
            return self._io if reader is None else None
        if reader in self._pinned:
            return self._pinned[reader].dtype
        if reader in self.sources:
            return _widest(self._wanted(reader), self._dtype if reader.op in forms.AVERAGING else None)
        if reader in self.kept:
            return None
        if reader in self.cells:
            return WIDE if x is recurrent.arguments_of(reader).c0 else self._dtype
        return self._dtype if reader.op in forms.PRODUCTS else self._width(reader)

    def _width(self, node: Any) -> torch.dtype:
        if node.op not in forms.COMPUTING[WIDE]:
            return self._dtype
        wide = node in self._wide or (node.op in forms.PRODUCTS and self._wanted(node) == WIDE)
        return WIDE if wide else self._dtype

    def _place_all(self, block: Block) -> None:
        for node in block.nodes:
            for inner in blocks_of(node):
                for param in inner.params:
                    self._place(param)
                self._place_all(inner)
            if isinstance(node, Value):
                self._place(node)
            if node in self.kept:
                continue
            if node in self.cells:
                self.operand[node, node.args[0]] = self._as(node.args[0], self._dtype)
            elif node.op in forms.ORDERING and (operands := float_operands(node)):
                self._place_compared(node, operands)
            elif node.op in forms.COMPUTING[torch.int8] and is_float(node):
                self._place_operands(node)

    def _place(self, x: Value, dtype: torch.dtype | None = None) -> None:
        if not is_float(x):
            return
        if x in self._pinned:
            site: Site | None = self._pinned[x]
        elif x in self.sources:
            site = self._picked(x)
        elif x.op in forms.COMPUTING[torch.int8] and x not in self.kept:
            dtype = self._width(x)
            fixed = OUTPUT_GRIDS.get(x.op, {}).get(dtype)
            site = self._new(dtype, fixed=fixed) if fixed else self._destination(x, dtype)
        elif _is_cast_of_bytes(x) and self._wanted(x) == torch.int8:
            site = self._new(torch.int8, fixed=Grid(torch.int8, 1.0, -128 * (x.args[0].dtype == torch.uint8)))
        else:
            site = self._destination(x, dtype or self._wanted(x))
        if site:
            self.result[x] = site

    def _picked(self, x: Value) -> Site | None:
        sources = self.sources[x]
        sites = [self.result.get(source) for source in sources if not isinstance(source, Constant)]
        if len(set(sites)) == 1 and sites[0] and len(sites) == len(sources) and not _adds_numbers(x):
            return sites[0]
        if sites and all(sites):
            return self._destination(x, _widest(*(site.dtype for site in sites if site)))
        if is_lookup(x) and (dtype := self._wanted(x)):  # later data may pick other rows
            return self._new(dtype, watched=sources)
        return self._destination(x, self._wanted(x))

    def _destination(self, x: Value, dtype: torch.dtype | None) -> Site | None:
        while dtype:
            if x in self._demanded and self._demanded[x].dtype == dtype:
                return self._demanded[x]
            reader, *others = self.readers[x] or [None]
            if others or reader not in self.sources or reader.op in forms.AVERAGING or reader in self._pinned:
                return self._observed(x, dtype)
            x = reader
        return None

    def _observed(self, x: Value, dtype: torch.dtype) -> Site:
        if (x, dtype) not in self._observing:
            ops = {getattr(reader, "op", None) for reader in self.readers[x]}
            saturating = len(ops) == 1 and ops <= {*_SQUASHING, torch.softmax}
            self._observing[x, dtype] = self._new(
                dtype, watched=[x], reader=ops.pop() if saturating else None
            )
        return self._observing[x, dtype]

    def _as(self, x: Value, dtype: Any) -> list[Site]:
        site = self.result.get(x)
        if site and site.dtype == dtype:
            return []
        return [site.finer if site and dtype == WIDE else self._observed(x, dtype)]

    def _place_operands(self, node: Any) -> None:
        dtype = self.result[node].dtype
        for x in float_operands(node):
            if isinstance(x, Constant) and node.op not in forms.LAYERS:
                continue
            path = self._as(x, self._dtype if node.op in forms.PRODUCTS else dtype)
            if (last := path[-1] if path else self.result[x]).dtype != dtype:
                path = [*path, last.finer]
            self.operand[node, x] = path

    def _place_compared(self, node: Node, operands: list[Value]) -> None:
        """On one grid that reaches both sides, a comparison is exact."""
        if len(operands) == 1:
            return
        sites = [self.result.get(x) for x in operands if not _is_zero(x)]
        shared = sites[0] if len(set(sites)) == 1 else None
        shared = shared or self._new(self._dtype, watched=operands)
        for x in operands:
            self.operand[node, x] = [shared]


def blocks_of(node: Node) -> list[Block]:
    return [arg for arg in node.args if isinstance(arg, Block)]


def is_lookup(x: Value) -> bool:
    return x.op in (operator.getitem, torch.gather) and isinstance(x.args[0], Constant)


def _variance(root: Node) -> list[Node]:
    """`root`, and the sums and squares that lead to it."""
    terms = root.inputs if root.op is not torch.mul else []
    squares = (torch.add, torch.mean, torch.sum, torch.mul)
    return [root, *(y for x in terms if x.op in squares and len(x.inputs) for y in _variance(x))]


def _is_cast_of_bytes(x: Value) -> bool:
    return (
        x.op is dequantize
        and x.args[0].dtype.itemsize == 1
        and (number_in(x.args[1]), x.args[2]) == (1, None)
    )


def _is_zero(x: Value) -> bool:
    return isinstance(x, Constant) and not x.tensor.any()


def _adds_numbers(x: Value) -> bool:
    """Whether it may give a number of its own, which its operand's grid need not reach."""
    if x.op is torch.clamp:
        return (x.args[1] or 0) > 0 or (x.args[2] or 0) < 0
    return x.op is functional.pad and bool(x.args[3])


def _widest(*dtypes: torch.dtype | None) -> torch.dtype | None:
    return max(filter(None, dtypes), key=lambda dtype: dtype.itemsize, default=None)
