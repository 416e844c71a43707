"""Keeps a weight one tensor when the graph uses it in several folded forms. Stored apart, they would train
apart."""

from collections import Counter
from collections.abc import Iterable

from bridge._builder.graph.nodes import Constant, Kind, Node


def unfolded(constants: Iterable[Node]) -> set[Constant]:
    """The constants to compute at run time instead, each from its `view` or its `origin`."""
    used = {x for x in constants if isinstance(x, Constant) and x.kind != Kind.LITERAL}
    bases, computed = set(map(_base, used)), set()
    pending = list(bases)
    while pending:
        if (base := pending.pop()) not in computed and _descends_from(base, bases):
            computed.add(base)
            used.update(_sources(base))
            pending += map(_base, _sources(base))
    forms = Counter(map(_base, used))
    for x in used:
        while x.view and (forms[_base(x)] > 1 or _base(x) in computed):
            computed.add(x)
            x = x.view[1][0]
    return computed


def _base(x: Constant) -> Constant:
    while x.view:
        x = x.view[1][0]
    return x


def _sources(x: Constant) -> list[Constant]:
    operands = x.origin.inputs if x.origin else ()
    return [source for source in operands if isinstance(source, Constant) and source.kind >= Kind.FROZEN]


def _descends_from(x: Constant, bases: set[Constant]) -> bool:
    pending, seen = [x], set[Constant]()
    while pending:
        for source in set(map(_base, _sources(pending.pop()))) - seen:
            if source in bases:
                return True
            seen.add(source)
            pending.append(source)
    return False
