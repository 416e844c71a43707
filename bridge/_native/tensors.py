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
from bridge._native.extents import Int, example, is_fixed, quotient, same

Shape = tuple[Int, ...]

# These two read their first operand at places other than the element's own.
PRODUCT = "product"  # of two views, summed over each `SummedAxis` in its `detail`
TAKE = "take"  # an element of a view, so many elements further on as its second operand says


class SummedAxis(NamedTuple):
    size: Int
    first_stride: Int
    second_stride: Int


class Span(NamedTuple):
    """Evenly spaced positions along an axis."""

    start: Int
    size: Int
    step: int = 1


@dataclass(eq=False)
class Buffer:
    """Memory in the arena, unless it has `data` or is an `argument` of the function."""

    size: Int  # in bytes
    data: np.ndarray | None = None  # flat
    argument: int | None = None


class View(NamedTuple):
    """Strides and offsets count elements."""

    buffer: Buffer
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: Int = 0
    shifts: tuple[tuple[str, Int], ...] = ()  # more offsets: a register of the main function, times a stride

    @property
    def number(self) -> Any:
        """The constant that fills it, if one does."""
        data = self.buffer.data
        if data is None or not data.size or any(self.strides) or not self.is_stored:
            return None
        return data[self.offset].item()

    @property
    def is_stored(self) -> bool:
        """Whether it is a constant, or one that is broadcast along dynamic axes."""
        if self.buffer.data is None or self.shifts or not is_fixed(self.offset, *self.strides):
            return False
        return is_fixed(*(size for size, stride in zip(self.shape, self.strides, strict=True) if stride))

    @property
    def is_constant(self) -> bool:
        return self.is_stored and is_fixed(*self.shape)

    def array(self) -> np.ndarray:
        """Of a constant."""
        data: Any = self.buffer.data
        shape, strides = list(map(int, self.shape)), [int(stride) * data.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(data[self.offset :], shape, strides, writeable=False)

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


def numel(x: Tensor) -> Int:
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


def restrided(x: Any, axes: Sequence[tuple[Int, int, Int]], starts: Mapping[int, Int] | None = None) -> Any:
    """Each new axis is (size, old axis, step along that). `starts` says where old axes begin."""

    def move(view: View) -> View:
        strides = tuple(view.strides[old] * step if step and size != 1 else 0 for size, old, step in axes)
        offset = view.offset + sum(view.strides[old] * start for old, start in (starts or {}).items())
        return view._replace(shape=tuple(axis[0] for axis in axes), strides=strides, offset=offset)

    return _moved(x, move)


def permuted(x: Any, order: Iterable[int]) -> Any:
    return restrided(x, [(x.shape[axis], axis, 1) for axis in order])


def sliced(x: Any, ranges: Mapping[int, Span | range]) -> Any:
    spans = {i: Span(r.start, len(r), r.step) if isinstance(r, range) else r for i, r in ranges.items()}
    whole = [spans.get(axis, Span(0, size)) for axis, size in enumerate(x.shape)]
    axes = [(part.size, axis, part.step) for axis, part in enumerate(whole)]
    return restrided(x, axes, {axis: part.start for axis, part in spans.items() if part.size})


def selected(x: Any, axis: int, index: Int) -> Any:
    return restrided(x, [(size, i, 1) for i, size in enumerate(x.shape) if i != axis], {axis: index})


def broadcast(x: Any, shape: Sequence[Int]) -> Any:
    if x.shape == tuple(shape):
        return x
    new = len(shape) - len(x.shape)
    kept = [i >= new and x.shape[i - new] != 1 and same(x.shape[i - new], n) for i, n in enumerate(shape)]
    if new < 0 or not all(
        is_kept or same(size, 1) for size, is_kept in zip(x.shape, kept[new:], strict=True)
    ):
        raise Invalid(f"a tensor of {list(x.shape)} cannot broadcast to {list(shape)}")
    return restrided(x, [(n, i - new, int(kept[i])) for i, n in enumerate(shape)])


def common_shape(*shapes: Shape) -> Shape:
    """What they broadcast to, if they do."""
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(min(sizes, key=lambda n: (n == 1, example(n) == 1, not is_fixed(n))) for sizes in columns)[
        ::-1
    ]


def reshaped(x: Any, shape: Sequence[Int]) -> Any:
    """None if that needs a copy."""

    def move(view: View) -> View | None:
        strides = _reshaped_strides(view.shape, view.strides, tuple(shape))
        return None if strides is None else view._replace(shape=tuple(shape), strides=strides)

    return _moved(x, move)


@lru_cache(maxsize=4096)
def _reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    if not same(math.prod(old), math.prod(new)):
        raise Invalid(f"a tensor of {list(old)} cannot take the shape {list(new)}")
    if 0 in new or not any(strides):
        return (0,) * len(new)
    if strides == dense_strides(old):  # even where one size does not provably divide another
        return dense_strides(new)
    pending = [(size, stride) for size, stride in zip(old, strides, strict=True) if size != 1]
    result: list[Int] = []
    left: Int = 1  # a run of so many evenly spaced elements is being shared out
    stride: Int = 0
    for size in reversed(new):
        while (rest := quotient(left, size)) is None:
            if not pending or (left != 1 and pending[-1][1] != stride * left):
                return None
            more, spacing = pending.pop()
            left, stride = left * more, spacing if left == 1 else stride
        result.append(0 if size == 1 else stride)
        left, stride = rest, stride * size
    return tuple(reversed(result))


def dense_strides(shape: Sequence[Int], order: Sequence[int] | None = None) -> Shape:
    """`order` lists the axes, outermost first."""
    strides: list[Int] = [0] * len(shape)
    stride: Int = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], stride = 0 if shape[axis] in (0, 1) else stride, stride * shape[axis]
    return tuple(strides)


def dense(
    buffer: Buffer, dtype: torch.dtype, shape: Sequence[Int], order: Sequence[int] | None = None
) -> View:
    return View(buffer, dtype, tuple(shape), dense_strides(shape, order))


def new(shape: Sequence[Int], dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
    return dense(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape, order)


def constant(values: np.ndarray) -> View:
    flat = np.require(values, requirements="C").reshape(-1)
    return dense(Buffer(flat.nbytes, flat), _torch_dtype(flat.dtype), values.shape)


def filled(number: Any, dtype: torch.dtype, shape: Sequence[Int] = ()) -> View:
    return broadcast(_scalar(repr(number), number, dtype), shape)


@lru_cache(maxsize=4096)
def _scalar(_: str, number: Any, dtype: torch.dtype) -> View:
    """The first argument tells 0.0 from -0.0."""
    exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
    return constant(exact.to(dtype).numpy())


@cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
