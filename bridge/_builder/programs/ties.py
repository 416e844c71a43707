"""Keeps a weight one tensor when the graph uses it in several folded forms. Stored apart, they would train
apart."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from bridge._builder import vocabulary
from bridge._builder.graph.constants import plain
from bridge._builder.graph.nodes import Block, Constant, Kind, Node, map_nodes, nodes_in
from bridge._runtime.quantization import fake_quantize, fake_quantize_range, quantize

_Sources = Callable[[Constant], list[Constant]]
_SELECTIONS: tuple[Any, ...] = (
    torch.reshape,
    torch.permute,
    torch.unsqueeze,
    torch.select,
    operator.getitem,
    torch.index_select,
)
# A step on the result of one of these is the same as a step on its operand.
_EQUIVALENT = (*_SELECTIONS, *vocabulary.CASTS, torch.cat, torch.stack, torch.flip, torch.clone)
_EQUIVALENT += (torch.neg, torch.add, torch.sub, torch.detach)


class Variable(Constant):
    """A tensor that the source itself trains. What is computed from it, such as a masked form, stays so."""

    varies = True


def unfolded(constants: Iterable[Node]) -> set[Constant]:
    """The constants to compute at run time instead, each from its `view` or its `origin`."""
    used = _weights(constants)
    shared = _reparametrised(used) | _operands_to_hold(used) | _held(used)
    while True:
        computed = _derived(used | shared, _sources)
        if (found := _shared(_leaves(used, computed))) <= shared:
            return computed
        shared |= found


def formerly_unfolded(constants: Iterable[Node]) -> set[Constant]:
    """Likewise in the first release, whose keys a stored `state_dict` may have. It did not see through a
    layer's renaming of its weights, or compare forms of which none was the weight itself."""
    return _derived(_weights(map(plain, constants)), lambda x: [] if _is_renamed(x) else _sources(x))


def stored(constants: Iterable[Node]) -> set[Constant]:
    """What a module that reads these constants holds in its `state_dict`."""
    used = _weights(constants)
    return _leaves(used, unfolded(used))


def formerly_stored(constants: Collection[Node]) -> set[Constant]:
    return _leaves(_weights(map(plain, constants)), formerly_unfolded(constants))


def respelled(body: Block, computed: set[Constant]) -> set[Constant]:
    """The stored weights in whose place the first release stored what is now computed from them."""
    sources = _leaves(_weights(body.captures), computed) - formerly_stored(body.captures)
    return {x for x in sources | _leaves(rounded(body), computed) if x.kind >= Kind.FROZEN and not x.is_held}


def rounded(body: Block) -> set[Constant]:
    """The weights that each call rounds."""
    roundings = (quantize, fake_quantize, fake_quantize_range)
    return _weights(node.args[0] for node in body.walk() if node.op in roundings)


def _weights(constants: Iterable[Node]) -> set[Constant]:
    return {x for x in constants if isinstance(x, Constant) and x.kind != Kind.LITERAL}


def _held(used: Iterable[Constant]) -> set[Constant]:
    return {x for x in _ancestry(used, _parents) if x.is_held}


def _reparametrised(used: set[Constant]) -> set[Constant]:
    results = [x for x in _ancestry(used, _parents) if x.origin and x.origin.op not in _EQUIVALENT]
    return {x for x in _ancestry(results, _parents) if isinstance(x, Variable) and x.kind == Kind.WEIGHT}


def _operands_to_hold(used: set[Constant]) -> set[Constant]:
    """The operands of calls whose results no parameter can stand for: masks, and rerouted gradients."""
    return {
        source
        for x in _ancestry(used, _parents)
        if x.origin and (x.origin.op in vocabulary.REROUTING or not x.dtype.is_floating_point)
        for source in _sources(x)
    }


def _derived(used: set[Constant], sources: _Sources) -> set[Constant]:
    """The constants that are made from another one in use, or are views of the same one."""
    used, bases, computed = set(used), set(map(_base, used)), set()
    pending = list(bases)
    while pending:
        if (base := pending.pop()) not in computed and _descends_from(base, bases, sources):
            computed.add(base)
            used.update(sources(base))
            pending += map(_base, sources(base))
    forms = Counter(map(_base, used))
    for x in used:
        while x.view and (forms[_base(x)] > 1 or _base(x) in computed):
            computed.add(x)
            x = x.view[1][0]
    return computed


def _shared(held: set[Constant]) -> set[Constant]:
    """The weights of which some element is in several of `held`, or in several parts of one.

    Each of `held` claims its elements, and the claims pass up to the sources. Disjoint slices are not shared.
    """
    order = sorted(_ancestry(held, _parents), key=operator.attrgetter("serial"), reverse=True)
    claims: dict[Constant, dict[Any, Tensor | None]] = defaultdict(dict)  # by claimant; None is every element
    shared = set()
    for x in order:
        on_x = claims.pop(x, {}) | ({x: None} if x in held else {})
        if _overlap(list(on_x.values())):
            shared.add(x)
        elif on_x:
            claimant, mask = next(iter(on_x)) if len(on_x) == 1 else x, _union(on_x.values())
            for parent in _parents(x):
                part = (x, parent) if x.origin and x.origin.op in (torch.cat, torch.stack) else claimant
                masks = [_read(x, mask, parent), *([claims[parent][part]] if part in claims[parent] else [])]
                claims[parent][part] = _union(masks)
    return shared


def _read(x: Constant, mask: Tensor | None, parent: Constant) -> Tensor | None:
    """The elements of `parent` that those of `x` in `mask` may come from."""
    op, args = x.view or (x.origin.op, x.origin.args)  # type: ignore[union-attr]
    if op not in _SELECTIONS or (mask is None and x.tensor.numel() == parent.tensor.numel()):
        return None
    read, rest = torch.zeros(parent.tensor.shape, dtype=torch.bool), map_nodes(args[1:], lambda y: y.tensor)
    if op is torch.index_select:
        read.index_fill_(rest[0], rest[1].long(), True)
    elif list(nodes_in(args[1:])):  # indices, which may repeat
        read[rest[0]] = True
    else:
        op(read, *rest)[...] = True if mask is None else mask
    return read


def _union(masks: Iterable[Tensor | None]) -> Tensor | None:
    first, *rest = masks
    for mask in rest:
        first = None if first is None or mask is None else first | mask
    return first


def _overlap(masks: list[Any]) -> bool:
    if len(masks) < 2:
        return False
    union = _union(masks)
    return union is None or int(union.count_nonzero()) < sum(int(mask.count_nonzero()) for mask in masks)


def _leaves(used: set[Constant], computed: set[Constant]) -> set[Constant]:
    def operands(x: Constant) -> set[Constant]:
        return _weights(x.origin.inputs if x.origin else _parents(x)) if x in computed else set()

    return _ancestry(used, operands) - computed


def _ancestry(start: Iterable[Constant], parents: Callable[[Constant], Iterable[Constant]]) -> set[Constant]:
    pending, reached = list(start), set()
    while pending:
        if (x := pending.pop()) not in reached:
            reached.add(x)
            pending += parents(x)
    return reached


def _descends_from(x: Constant, bases: set[Constant], sources: _Sources) -> bool:
    return not bases.isdisjoint(_ancestry(map(_base, sources(x)), lambda y: map(_base, sources(y))))


def _base(x: Constant) -> Constant:
    while x.view:
        x = x.view[1][0]
    return x


def _parents(x: Constant) -> list[Constant]:
    return [x.view[1][0]] if x.view else _sources(x)


def _sources(x: Constant) -> list[Constant]:
    operands = x.origin.inputs if x.origin else ()
    return [source for source in operands if isinstance(source, Constant) and source.kind >= Kind.FROZEN]


def _is_renamed(x: Constant) -> bool:
    return x.origin is not None and x.origin.op is torch.reshape and x.origin.args[0].tensor is x.tensor
