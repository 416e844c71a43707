"""What recognition reports about each recurrence, and how a match says why it failed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One recurrent layer, or one loop or cell that looks like one."""

    place: str  # the source's name for a node of it
    kind: str  # "lstm", "gru", or "unknown" for a loop with no cell that could be matched
    fused: bool
    detail: str  # how it was fused, or why it was not

    def __str__(self) -> str:
        kind = "recurrence" if self.kind == "unknown" else self.kind.upper()
        place = f" at {self.place!r}" if self.place else ""
        return f"{kind}{place}: {'fused' if self.fused else 'not fused'}: {self.detail}"


class Refusal(Exception):
    """A proof failed. The message completes "it is not fused, because ...", for the model's author."""
