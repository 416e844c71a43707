"""What `bridge.verify` returns."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """True if the two models agree."""

    errors: Mapping[str, float]  # each output's largest; infinite for a NaN, a wrong shape or a failed call
    tolerances: Mapping[str, float]
    first_mismatch: str | None  # the first tensor found to differ: an inner one if possible, or an output
    notes: tuple[str, ...]  # what was run, what went wrong, and what the check could not cover

    @property
    def ok(self) -> bool:
        return self.first_mismatch is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [
            "The models agree." if self.ok else f"The models differ, first at {self.first_mismatch!r}.",
            *(
                f"  {name!r}: error {x:.2g}, tolerance {self.tolerances[name]:.2g}"
                for name, x in self.errors.items()
            ),
            *self.notes,
        ]
        # Names from a file must not reach a terminal as control characters.
        return "\n".join(line if line.isprintable() else repr(line) for line in lines)
