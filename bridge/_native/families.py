"""Which function serves a call, and when another is compiled.

Calls that differ only in their sizes are a family. Its first call gets a function for its sizes alone. From
then on, each size that has been seen to change is dynamic, and those that changed together are one.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any

from torch import nn

from bridge._errors import BridgeError
from bridge._native import calls
from bridge._native.extents import LARGEST
from bridge._native.versions import Dims, Shapes, Signature, Version, compiled

MOST_FUNCTIONS = 32
# A call that is empty, or too small for a dynamic function, is quick in torch. So many get a function.
RARE_CALLS = 32
# Sizes that a dynamic function takes gain little from their own, which may pack the weights once more.
_MOST_PROMOTED, _MANY_WEIGHT_BYTES = 4, 2**25


@dataclass
class _Family:
    seen: deque[Shapes] = field(default_factory=lambda: deque(maxlen=MOST_FUNCTIONS))  # when it compiled
    why_fixed: dict[Dims, str] = field(default_factory=dict)
    rare_calls: int = 0  # since it last compiled


class Functions:
    """Those of one module, which all of its streams share."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, Version] = {}
        self.calls_in_torch = 0  # for their sizes
        self._families: dict[Hashable, _Family] = {}
        self._promoted, self._compiling = 0, RLock()

    def for_call(
        self, model: nn.Module, signature: Signature, call: Any, is_own: bool = False
    ) -> Version | None:
        """`call` is the positional and the named arguments. If `is_own`, no size is dynamic."""
        if version := self._found(signature, is_own):
            return version
        with self._compiling:
            if version := self._found(signature, is_own):  # another thread has compiled it
                return version
            family = self._families.setdefault(signature.family, _Family())
            if is_own or not family.seen:
                return self._added(signature, compiled(model, signature, call), family)
            for version, sizes in self._taking(signature):
                sizes.calls = 0
                if self._promoted >= _MOST_PROMOTED or version.weight_bytes > _MANY_WEIGHT_BYTES:
                    return version
                self._promoted += 1
                return self._added(signature, compiled(model, signature, call), family)
            examples = [_count(x.signature.shapes) for x in self.kept.values() if x.has(signature)]
            is_empty = 0 in map(math.prod, signature.shapes)
            if family.rare_calls < RARE_CALLS and (
                is_empty or _count(signature.shapes) <= max(examples, default=0)
            ):
                family.rare_calls += 1
                self.calls_in_torch += 1
                return None
            return self._generalised(model, signature, call, family)

    def _found(self, signature: Signature, is_own: bool) -> Version | None:
        if (own := self.kept.get(signature)) or is_own:
            return own
        for version, sizes in self._taking(signature):
            sizes.calls += 1
            return version if sizes.calls <= calls.PATIENCE else None
        return None

    def _taking(self, signature: Signature) -> Iterator[tuple[Version, calls.Sizes]]:
        """The dynamic functions that do, the oldest and so the most special first."""
        for version in list(self.kept.values()):
            function = version.function if version.has(signature) else None
            if function and function.is_dynamic and (sizes := function.sizes_of(*signature.shapes)):
                yield version, sizes

    def _generalised(self, model: nn.Module, signature: Signature, call: Any, family: _Family) -> Version:
        dims = _general([*family.seen, signature.shapes])
        why = family.why_fixed.get(dims, "")
        if dims != signature.shapes and not why:
            try:
                return self._added((signature, dims), compiled(model, signature, call, dims), family)
            except Exception as error:  # a module's own code may fail in any way on a size that is not an int
                why = str(error) if isinstance(error, BridgeError) else f"{type(error).__name__}: {error}"
        version = compiled(model, signature, call)
        if version.function and why:  # or else it is the call that is at fault
            family.why_fixed[dims], version = why, version._replace(why_fixed=why)
        return self._added(signature, version, family)

    def _added(self, key: Hashable, version: Version, family: _Family) -> Version:
        self.kept[key], family.rare_calls = version, 0
        if version.function:
            family.seen.append(version.signature.shapes)
        for own in [x for x in self.kept if isinstance(x, Signature)]:
            for _, sizes in self._taking(own):
                if own is not key and self.kept[own].weight_bytes > _MANY_WEIGHT_BYTES:
                    del self.kept[own]
                    break
                sizes.calls = calls.PATIENCE  # so that the dynamic function leaves them alone
        while len(self.kept) > MOST_FUNCTIONS:  # a dynamic function is worth many, so it goes last
            del self.kept[min(list(self.kept)[:-1], key=lambda x: not isinstance(x, Signature))]
        alive = {x.signature.family for x in self.kept.values()}
        self._families = {name: x for name, x in self._families.items() if name in alive}
        return version


def _count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _general(seen: Sequence[Shapes]) -> Dims:
    """A name for each size that has changed, unless it is 0 now."""
    names: dict[tuple[int, ...], str] = {}

    def dim(*history: int) -> int | str:
        is_fixed = len(set(history)) == 1 or not 0 < history[-1] <= LARGEST
        return history[-1] if is_fixed else names.setdefault(history, f"n{len(names)}")

    return tuple(tuple(map(dim, *shapes)) for shapes in zip(*seen, strict=True))
