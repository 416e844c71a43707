"""A converted module's inputs and outputs, under the source's names."""

from typing import Any, NamedTuple

import torch

TEXT: Any = "string"  # the dtype of an input that only a tokenizer takes


class Port(NamedTuple):
    name: str
    dtype: torch.dtype
    dims: tuple[int | str | None, ...] | None  # a dynamic size is its name or None; None is any rank
    optional: bool = False  # explicit state

    def __str__(self) -> str:
        dims = (
            "..."
            if self.dims is None
            else ", ".join(str(d) if isinstance(d, int) else "?" for d in self.dims)
        )
        return f"{str(self.dtype).removeprefix('torch.')}[{dims}]"


class Signature(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
