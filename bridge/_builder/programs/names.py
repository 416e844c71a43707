"""Turns the names in a model file into safe, unique identifiers."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable


class Namer:
    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = set(reserved)
        self._tries: Counter[str] = Counter()

    def unique(self, base: str) -> str:
        name = base
        while name in self._taken:
            self._tries[base] += 1
            name = f"{base}_{self._tries[base]}"
        self._taken.add(name)
        return name

    def identifier(self, text: str, fallback: str) -> str:
        words = "_".join(re.findall(r"[A-Za-z0-9]+", text.removesuffix(":0")))
        if not words[:1].isalpha() or keyword.iskeyword(words):
            words = f"{fallback}_{words}".rstrip("_")
        return self.unique(words)
