"""Keeps lengths a tensor where a module hands them to `pack_padded_sequence` as a list or a NumPy array."""

from collections.abc import Callable
from typing import Any, NoReturn, Self
from unittest.mock import patch

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

_tolist = FakeTensor.tolist


class _Unread:
    """Stands for a tensor's values in Python, until they become a tensor again."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.clone()

    def tolist(self) -> Self:
        return self

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("tolist() and numpy() read values that tracing cannot see; work on the tensor")

    __getattr__ = __getitem__ = __len__ = __eq__ = __ne__ = _refuse


def _listed(x: FakeTensor) -> Any:
    """Of a fixed length, torch gives a list of symbols."""
    return _tolist(x) if all(isinstance(size, int) for size in x.shape) else _Unread(x)


def kept_as_tensors() -> Any:
    """A fake tensor's `tolist` is its own, so no function mode sees it."""
    return patch.object(FakeTensor, "tolist", _listed)


def _numpy(x: Tensor, force: bool = False) -> _Unread | None:
    return _Unread(x) if isinstance(x, FakeTensor) else None


def _as_tensor(data: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor | None:
    if dtype is None:  # a list and an array would differ in it
        return None
    if isinstance(data, _Unread):
        return data.tensor.to(device, dtype)
    if isinstance(data, list) and any(isinstance(x, torch.SymInt) for x in data):
        return torch.stack([torch.full((), x, dtype=dtype, device=device) for x in data])
    return None


SPELLINGS: dict[Any, Callable[..., Any]] = {Tensor.numpy: _numpy, torch.as_tensor: _as_tensor}
SPELLINGS[Tensor.data.__get__] = lambda x: x.detach()  # type: ignore[attr-defined]  # torch would lose track of it
