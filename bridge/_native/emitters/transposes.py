"""A map that reads along one axis and writes along another. It turns square blocks in registers."""

from collections.abc import Sequence

from bridge._native.emitters.elements import Place, instructions, views_read
from bridge._native.emitters.functions import Axis, Carried, Kernel, Pointers, axes_of, parameters
from bridge._native.emitters.sharing import Index, Shareable, steps_over
from bridge._native.extents import bounds, magnitude, usual
from bridge._native.tensors import TAKE, Shape, Tensor, View, numel, parts
from bridge._processor.target import Target
from bridge._vectors.lanes import Lanes

TURN_CYCLES = 0.5  # for each element
_LEAST_ELEMENTS = 1024  # fewer are not worth the time to compile
_LEAST_SIDE = 8


def transposing_kernel(target: Target, result: View, x: Tensor) -> Kernel | None:
    """None where a plain map serves. Blocks overlap, so none may read what another has written."""
    views = [result, *(read := views_read(x))]
    if usual(numel(x)) < _LEAST_ELEMENTS or any(part.op == TAKE for part in parts(x)):
        return None
    axes = sorted(axes_of(views), key=lambda axis: -magnitude(axis.strides[0]))
    along = axes.pop()
    turned = [i for i, stride in enumerate(along.strides) if i and stride not in (0, 1, -1)]
    across = next((axis for axis in axes if all(axis.strides[i] == 1 for i in turned)), None)
    if not turned or across is None or along.strides[0] != 1 or any(v.buffer is result.buffer for v in read):
        return None
    least = min(target.lanes, *(int(max(bounds(axis.size)[0], 1)) for axis in (along, across)))
    if least < min(_LEAST_SIDE, target.lanes) or any(views[i].dtype.itemsize != 4 for i in turned):
        return None
    side, outer = 1 << least.bit_length() - 1, [axis for axis in axes if axis is not across]
    cycles = usual(numel(x)) * (TURN_CYCLES * len(turned) + instructions(x) / 2 / side)
    code = Shareable(cycles, numel(x))
    blocks = {i: code.scratch(views[i].dtype, side * side) for i in turned}

    def replaced(strides: Shape, stride: int) -> Shape:
        return tuple(stride if i in blocks else own for i, own in enumerate(strides))

    def write(at: Pointers, _: Carried) -> None:
        place = Place(code, read, at[1:], replaced(along.strides, 1)[1:], side, side)
        code.store(place.value(x), at[0], 1, side)

    def block(indices: Sequence[Index]) -> None:
        at = code.at(parameters(views), outer, indices[:-2])
        for axis, index in zip((across, along), indices[-2:], strict=True):
            at = code.overlapping(at, axis, side, index)
        for i, scratch in blocks.items():
            rows = [code.run(at[i].plus(row * along.strides[i]), side) for row in range(side)]
            for row, lanes in enumerate(_transposed(rows)):
                code.store(lanes, scratch.plus(row * side), 1, side)
        code.nest(
            [Axis(side, replaced(across.strides, side))], [blocks.get(i, p) for i, p in enumerate(at)], write
        )

    code.loops(
        [*(axis.size for axis in outer), *(steps_over(axis.size, side) for axis in (across, along))], block
    )
    return Kernel(code, views, cycles)


def _transposed(rows: Sequence[Lanes]) -> Sequence[Lanes]:
    """Each round interleaves the first half of the rows with the second."""
    side = len(rows)
    picks = [lane // 2 + lane % 2 * side for lane in range(2 * side)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [a.picked(half, b) for a, b in pairs for half in (picks[:side], picks[side:])]
    return rows
