"""Which function serves a call, and when another is compiled.

Calls that differ only in their sizes are a family. Its first call gets a function for its sizes alone. From
then on, each size that has been seen to change is dynamic, and those that changed together are one.
"""

import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from threading import RLock
from typing import Any

from torch import Tensor, nn

from bridge._errors import BridgeError
from bridge._native.versions import Dims, Shapes, Signature, Version, compiled, tensors_in

MOST_FUNCTIONS = 32
# A call that is empty, or too small for a dynamic function, is quick in torch. So many get a function.
RARE_CALLS = 32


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
        self._compiling = RLock()

    def for_call(
        self, model: nn.Module, signature: Signature, call: Any, is_own: bool = False
    ) -> Version | None:
        """`call` is the positional and the named arguments. If `is_own`, no size is dynamic."""
        given = tensors_in(call)
        if version := self.kept.get(signature) or (not is_own and self._dynamic_for(signature, given)):
            return version
        with self._compiling:
            if version := self.kept.get(signature) or (not is_own and self._dynamic_for(signature, given)):
                return version
            family, shapes = self._families.setdefault(signature.family, _Family()), signature.shapes
            others = [x for x in self.kept.values() if x.has(signature)]
            if is_own or any(x.sizes(given) for x in others) or not family.seen:
                return self._added(signature, compiled(model, signature, call), family)
            is_small = 0 in map(math.prod, shapes) or any(
                _count(shapes) <= _count(x.signature.shapes) for x in others
            )
            if is_small and family.rare_calls < RARE_CALLS:
                family.rare_calls += 1
                self.calls_in_torch += 1
                return None
            return self._generalised(model, signature, call, family)

    def _dynamic_for(self, signature: Signature, given: Sequence[Tensor]) -> Version | None:
        for version in list(self.kept.values()):
            if version.function and version.has(signature) and (sizes := version.sizes(given)):
                sizes.calls += 1
                return version if sizes.calls <= version.function.patience else None
        return None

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
        # A dynamic function is worth many, so it goes last.
        while len(self.kept) > MOST_FUNCTIONS:
            del self.kept[min(list(self.kept)[:-1], key=lambda key: not isinstance(key, Signature))]
        alive = {version.signature.family for version in self.kept.values()}
        self._families = {name: family for name, family in self._families.items() if name in alive}
        for own in (key for key in self.kept if isinstance(key, Signature)):
            for other in self.kept.values():
                if other.function and other.has(own) and (sizes := other.function.sizes_of(*own.shapes)):
                    sizes.calls = math.inf  # so that a dynamic function leaves these sizes to their own
        return version


def _count(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _general(seen: Sequence[Shapes]) -> Dims:
    """A name for each size that has changed, unless it is 0 now."""
    names: dict[tuple[int, ...], str] = {}

    def dim(*history: int) -> int | str:
        is_fixed = len(set(history)) == 1 or not history[-1]
        return history[-1] if is_fixed else names.setdefault(history, f"n{len(names)}")

    return tuple(tuple(map(dim, *shapes)) for shapes in zip(*seen, strict=True))
