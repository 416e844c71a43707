"""Bands and diagonals of matrices, determinants and inverses."""

from collections.abc import Callable, Sequence
from typing import Literal

from bridge._builder import Dim, T, Value
from bridge._builder.formats.tf_semantics import require_natural
from bridge._builder.graph.sizes import axis_of, is_negative, largest, product, smallest
from bridge._builder.operations import control, indexing
from bridge._builder.operations.matrices import eliminate
from bridge._builder.operations.tensors import cast, move_axis
from bridge._errors import Invalid
from bridge.frontends.registry import SizeArg, Sizes
from bridge.frontends.tf.ops.signals import not_complex
from bridge.frontends.tf.ops.table import op

# Where the shorter diagonals lie in their rows: those above the main one, and those below it.
Align = Literal["LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"]


def _sides(x: Value) -> tuple[Dim, Dim]:
    return x.shape[axis_of(-2, x.ndim)], x.shape[-1]


def _above_diagonal(rows: Dim, columns: Dim) -> Value:
    return T.arange(columns) - T.arange(rows)[:, None]


@op
def MatrixBandPart(x: Value, lower: Value, upper: Value) -> Value:
    offsets = cast(_above_diagonal(*_sides(x)), lower.dtype)
    return T.where(((lower < 0) | (-offsets <= lower)) & ((upper < 0) | (offsets <= upper)), x, 0)


class _Band:
    """The diagonals from `k[0]` up to `k[-1]`, which are stored as rows, the highest first."""

    def __init__(self, k: Sizes, rows: Dim, columns: Dim, align: Align) -> None:
        if len(k) not in (1, 2):
            raise Invalid("k must be one number or two")
        self.low, self.high, self.rows, self.columns, self.align = k[0], k[-1], rows, columns, align
        require_natural(self.high - self.low, "the diagonals are out of order")
        self.count = largest(self.high - self.low + 1, 1)
        self.length = largest(smallest(rows + smallest(self.high, 0), columns - largest(self.low, 0)), 0)

    def _start(self, diagonal: Value) -> Value:
        """Where each diagonal starts in its row."""
        length = T.minimum(T.minimum(diagonal, 0) + self.rows, self.columns - T.relu(diagonal))
        above, below = ((self.length - length) * int(side == "RIGHT") for side in self.align.split("_"))
        return T.where(diagonal > 0, above, below)  # the main one is never shorter than another

    def read(self, x: Value, padding: Value | float) -> Value:
        diagonal = (self.high - T.arange(self.count))[:, None]
        place = T.arange(self.length) - self._start(diagonal)
        row, column = place + T.relu(-diagonal), place + T.relu(diagonal)
        inside = (place >= 0) & (row < self.rows) & (column < self.columns)
        flat = T.reshape(x, [*x.shape[:-2], self.rows * self.columns])
        return T.where(
            inside, indexing.gather(flat, -1, T.where(inside, row * self.columns + column, 0)), padding
        )

    def written(self, diagonals: Value, batch: Sequence[Dim], rest: Value | float) -> Value:
        diagonal = _above_diagonal(self.rows, self.columns)
        place = T.minimum(T.arange(self.rows)[:, None], T.arange(self.columns)) + self._start(diagonal)
        inside = (diagonal >= self.low) & (diagonal <= self.high)
        at = T.where(inside, (self.high - diagonal) * self.length + place, 0)
        return T.where(
            inside, indexing.gather(T.reshape(diagonals, [*batch, self.count * self.length]), -1, at), rest
        )


def _band_of(x: Value, k: Sizes, align: Align) -> _Band:
    band = _Band(k, *_sides(x), align)
    for room in (largest(band.rows - 1, 0) + band.low, largest(band.columns - 1, 0) - band.high):
        require_natural(room, "a diagonal is outside the matrix")
    return band


def _by_count(k: Sizes, build: Callable[[int], Value]) -> Sequence[Value]:
    """`build` takes the number of axes that the diagonals have. A single one has no axis to count it."""
    return control.branch(k[-1] - k[0], lambda: [build(2)], lambda: [build(1)])


@op.also("MatrixDiag", "MatrixDiagV2")
def MatrixDiagV3(
    x: Value,
    k: Sizes = (0,),
    rows: SizeArg = -1,
    columns: SizeArg = -1,
    padding: Value | float = 0,
    *,
    align: Align = "LEFT_LEFT",
) -> Sequence[Value]:
    length = x.shape[axis_of(-1, x.ndim)]
    least = length - smallest(k[-1], 0), length + largest(k[0], 0)
    square = is_negative(rows) * is_negative(columns) * largest(*least)
    rows, columns = (
        largest(largest(given, own), square) for given, own in zip((rows, columns), least, strict=True)
    )
    band = _Band(k, rows, columns, align)
    return _by_count(k, lambda axes: band.written(x, x.shape[: axis_of(-axes, x.ndim)], padding))


@op.also("MatrixDiagPart", "MatrixDiagPartV2")
def MatrixDiagPartV3(
    x: Value, k: Sizes = (0,), padding: Value | float = 0, *, align: Align = "LEFT_LEFT"
) -> Sequence[Value]:
    diagonals = _band_of(x, k, align).read(x, padding)
    return _by_count(k, lambda axes: diagonals if axes == 2 else diagonals[..., 0, :])


@op.also("MatrixSetDiag", "MatrixSetDiagV2")
def MatrixSetDiagV3(x: Value, diagonals: Value, k: Sizes = (0,), *, align: Align = "LEFT_LEFT") -> Value:
    return T.reshape(_band_of(x, k, align).written(diagonals, x.shape[:-2], x), x.shape)


@op
def Diag(x: Value) -> Value:
    return T.reshape(MatrixDiagV3(T.reshape(x, [-1]))[0], [*x.shape, *x.shape])


@op
def DiagPart(x: Value) -> Value:
    shape = x.shape[: x.ndim // 2]
    return T.reshape(MatrixDiagPartV3(T.reshape(x, [product(shape)] * 2))[0], shape)


@op
def MatrixDeterminant(x: Value) -> Value:
    return T.det(not_complex(x))


@op
def LogMatrixDeterminant(x: Value) -> Sequence[Value]:
    _, pivots = eliminate(not_complex(x), x[..., :0])
    return T.prod(T.sign(pivots), -1), T.sum(T.log(T.abs(pivots)), [-1])


@op
def MatrixSolve(a: Value, b: Value, *, adjoint: bool) -> Value:
    x, pivots = eliminate(move_axis(not_complex(a), -1, -2) if adjoint else not_complex(a), b)
    indexing.require_all(T.ne(pivots, 0.0), "a matrix is not invertible")
    return x


@op
def MatrixInverse(x: Value, *, adjoint: bool) -> Value:
    identity = cast(T.eq(_above_diagonal(*_sides(x)), 0), x.dtype)
    return MatrixSolve(x, T.broadcast_to(identity, x.shape), adjoint=adjoint)
