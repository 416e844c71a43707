"""A tensor while it is being compiled: a strided view of memory, or a formula of such views."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch

from bridge._errors import Invalid

Shape = tuple[int, ...]

# These two read their first operand at places other than the element's own.
PRODUCT = "product"  # of two views, summed over each `SummedAxis` in its `detail`
TAKE = "take"  # an element of a view, so many elements further on as its second operand says


class SummedAxis(NamedTuple):
    size: int
    first_stride: int
    second_stride: int


@dataclass(eq=False)
class Buffer:
    """Memory in the arena, unless it has `data` or is an `argument` of the function."""

    size: int  # in bytes
    data: np.ndarray | None = None  # flat
    argument: int | None = None


class View(NamedTuple):
    """Strides and offsets count elements."""

    buffer: Buffer
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    shifts: tuple[tuple[str, int], ...] = ()  # more offsets: a register of the main function, times a stride

    @property
    def number(self) -> Any:
        """The constant that fills it, if one does."""
        data = self.buffer.data
        if data is None or not data.size or any(self.strides) or self.shifts:
            return None
        return data[self.offset].item()

    @property
    def is_constant(self) -> bool:
        return self.buffer.data is not None and not self.shifts

    def array(self) -> np.ndarray:
        """Of a constant."""
        data: Any = self.buffer.data
        strides = [stride * data.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(data[self.offset :], self.shape, strides, writeable=False)

    def row(self, register: str) -> "View":
        shifts = (*self.shifts, (register, self.strides[0]))
        return self._replace(shape=self.shape[1:], strides=self.strides[1:], shifts=shifts)


class Formula:
    """Not yet computed. Every operand has its shape, and `op` is a torch call, `PRODUCT` or `TAKE`."""

    def __init__(self, op: Any, operands: Sequence["Tensor"], dtype: torch.dtype, detail: Any = None) -> None:
        self.op, self.operands, self.dtype, self.detail = op, tuple(operands), dtype, detail
        self.shape: Shape = operands[0].shape
        # The formulas below it, each after its own operands.
        self.below: dict[Formula, None] = {}
        for operand in operands:
            if isinstance(operand, Formula):
                self.below |= operand.below | {operand: None}

    @property
    def views(self) -> list[View]:
        """The operands of a `PRODUCT` or a `TAKE`, which are always in memory."""
        return [x for x in self.operands if isinstance(x, View)]


Tensor = View | Formula


def parts(x: Tensor) -> list[Formula]:
    return [*x.below, x] if isinstance(x, Formula) else []


def views_in(*tensors: Tensor) -> list[View]:
    found = [x for tensor in tensors for part in parts(tensor) for x in part.operands]
    return list(dict.fromkeys(x for x in (*tensors, *found) if isinstance(x, View)))


def products_in(*tensors: Tensor) -> list[Formula]:
    return list(dict.fromkeys(part for x in tensors for part in parts(x) if part.op == PRODUCT))


def is_call(x: Tensor, op: Any) -> TypeGuard[Formula]:
    return isinstance(x, Formula) and x.op is op


def is_constant(x: Tensor) -> TypeGuard[View]:
    return isinstance(x, View) and x.is_constant


def number_in(x: Tensor) -> Any:
    return x.number if isinstance(x, View) else None


def numel(x: Tensor) -> int:
    return math.prod(x.shape)


def substituted(tensors: Sequence[Tensor], new: Mapping[Any, Tensor]) -> list[Tensor]:
    """`new` maps views and formulas to what replaces them. What the tensors share stays shared."""
    new = dict(new)
    for part in (part for x in tensors for part in parts(x)):
        if part not in new:
            new[part] = Formula(part.op, [new.get(x, x) for x in part.operands], part.dtype, part.detail)
    return [new.get(x, x) for x in tensors]


def _moved(x: Any, move: Callable[[View], View | None]) -> Any:
    """A formula moves by moving its views. None if one of them cannot."""
    if isinstance(x, View):
        return move(x)
    moved: dict[Any, Any] = {view: move(view) for view in views_in(x)}
    return None if None in moved.values() else substituted([x], moved)[0]


def restrided(x: Any, axes: Sequence[tuple[int, int, int]], starts: Mapping[int, int] | None = None) -> Any:
    """Each new axis is (size, old axis, step along that). `starts` says where old axes begin."""

    def move(view: View) -> View:
        strides = tuple(view.strides[old] * step if step and size != 1 else 0 for size, old, step in axes)
        offset = view.offset + sum(view.strides[old] * start for old, start in (starts or {}).items())
        return view._replace(shape=tuple(axis[0] for axis in axes), strides=strides, offset=offset)

    return _moved(x, move)


def permuted(x: Any, order: Iterable[int]) -> Any:
    return restrided(x, [(x.shape[axis], axis, 1) for axis in order])


def sliced(x: Any, ranges: Mapping[int, range]) -> Any:
    whole = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    axes = [(len(part), axis, part.step) for axis, part in enumerate(whole)]
    return restrided(x, axes, {axis: part.start for axis, part in ranges.items() if part})


def selected(x: Any, axis: int, index: int) -> Any:
    return restrided(x, [(size, i, 1) for i, size in enumerate(x.shape) if i != axis], {axis: index})


def broadcast(x: Any, shape: Sequence[int]) -> Any:
    if x.shape == tuple(shape):
        return x
    if any(size not in (1, n) for size, n in zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)):
        raise Invalid(f"a tensor of {list(x.shape)} cannot broadcast to {list(shape)}")
    new = len(shape) - len(x.shape)
    return restrided(x, [(n, i - new, int(i >= new and x.shape[i - new] == n)) for i, n in enumerate(shape)])


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    """None if that needs a copy."""

    def move(view: View) -> View | None:
        strides = _reshaped_strides(view.shape, view.strides, tuple(shape))
        return None if strides is None else view._replace(shape=tuple(shape), strides=strides)

    return _moved(x, move)


@lru_cache(maxsize=4096)
def _reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    if 0 in new:
        return (0,) * len(new)
    pending = [(size, stride) for size, stride in zip(old, strides, strict=True) if size > 1]
    result, left, stride = [], 1, 0  # a run of `left` evenly spaced elements is being shared out
    for size in reversed(new):
        while left % size:
            more, spacing = pending.pop()
            if left > 1 and spacing != stride * left:
                return None
            left, stride = left * more, stride if left > 1 else spacing
        result.append(stride if size > 1 else 0)
        left, stride = left // size, stride * size
    return tuple(reversed(result))


def dense(
    buffer: Buffer, dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None
) -> View:
    """`order` lists the axes, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = stride if shape[axis] > 1 else 0, stride * shape[axis]
    return View(buffer, dtype, tuple(shape), tuple(strides))


def new(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
    return dense(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, order)


def ramp(size: int, axis: int, rank: int, dtype: type = np.int64) -> View:
    """Each position along an axis, to broadcast against a tensor of that rank."""
    return constant(np.arange(size, dtype=dtype).reshape(size, *[1] * (rank - 1 - axis % rank)))


def constant(values: np.ndarray) -> View:
    flat = np.require(values, requirements="C").reshape(-1)
    return dense(Buffer(flat.nbytes, flat), _torch_dtype(flat.dtype), values.shape)


def filled(number: Any, dtype: torch.dtype, shape: Sequence[int] = ()) -> View:
    return broadcast(_scalar(repr(number), number, dtype), shape)


@lru_cache(maxsize=4096)
def _scalar(_: str, number: Any, dtype: torch.dtype) -> View:
    """The first argument tells 0.0 from -0.0."""
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
    return constant(exact.to(dtype).numpy())


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
