"""The inner loops of the matrix product, unrolled into LLVM so that every sum stays in a register.

A word is 32 bits: one float, or four int8 values that one integer dot product consumes. A tile
multiplies a few input rows by a few weight rows, which are in one of two layouts:

- stored: [rows, depth], as the caller has them. Vectors run along the depth, and their lanes are
  summed at the end.
- packed: a panel of [depth in words, PANEL rows]. Vectors run across the rows.

For a stored tile, input rows are padded with zeros to whole vectors.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba.core import cgutils

from bridge._cpu_kernels.compiler import primitive
from bridge._cpu_kernels.memory import I8, I32, I64, Bytes, Floats, call
from bridge._cpu_kernels.target import (
    HAS_ARM_DOT,
    HAS_AVX2,
    HAS_AVX512,
    HAS_VNNI,
    LANES,
    REGISTERS,
    VECTOR_BYTES,
)
from bridge._cpu_kernels.vectors import (
    FLOAT_LANES,
    INT_LANES,
    emit_fma,
    emit_fold,
    emit_keep_first,
    emit_load,
    emit_shuffle,
    emit_splat,
    emit_store,
)

# The arithmetic: float weights; int8 weights widened to float; int8 weights and inputs, summed as int32.
FLOAT, WIDENED, INTEGER = range(3)

_PANEL_VECTORS = 4 if REGISTERS == 32 else 3
PANEL = _PANEL_VECTORS * LANES
STREAMS = 4  # weight rows that a stored tile reads at once

# The most input rows whose sums fit in registers, indexed by arithmetic.
_SPARE = 0 if HAS_VNNI or HAS_ARM_DOT else 2  # an emulated dot product needs temporaries
PACKED_HEIGHTS = (6, 6, 6 - _SPARE) if REGISTERS == 32 else (4, 4, 4 - _SPARE)
STORED_HEIGHTS = (4, 4, 4) if REGISTERS == 32 else (2, 2, 2)

# VNNI multiplies unsigned by signed bytes, so integer tiles see each weight raised by this much.
WEIGHT_OFFSET = 128 if HAS_VNNI else 0

_BYTE_LANES = ir.VectorType(I8, VECTOR_BYTES)
_SHORT_LANES = ir.VectorType(ir.IntType(16), 2 * LANES)


def _stored_tile(arithmetic: int) -> Callable[..., None]:
    columns_per_step = VECTOR_BYTES if arithmetic == INTEGER else LANES
    weight_step = LANES if arithmetic == WIDENED else VECTOR_BYTES

    @primitive
    def tile(
        builder: Any,
        height: int,
        depth: int,
        weights: Bytes,
        stride: int,
        stream_rows: int,
        x: Bytes,
        x_stride: int,
        y: Floats,
        y_stride: int,
    ) -> None:
        """Covers STREAMS runs of `stream_rows` weight rows. Long runs suit the hardware's prefetcher."""

        def add_step(sums: _Sums, rows: list[Any], step: Any, columns: Any = None) -> None:
            offset = builder.mul(step, I64(weight_step))
            vectors = [_load_weights(builder, arithmetic, row, offset) for row in rows]
            if columns is not None and arithmetic == FLOAT:  # the next row may hold NaN
                vectors = [emit_keep_first(builder, vector, columns) for vector in vectors]
            offset = builder.mul(step, I64(VECTOR_BYTES))
            for m in range(sums.height):
                sums.add(m, emit_load(builder, _row(builder, x, x_stride, m), offset, sums.kind), vectors)

        whole, rest = builder.udiv(depth, I64(columns_per_step)), builder.urem(depth, I64(columns_per_step))
        for count in _cases(builder, height, STORED_HEIGHTS[arithmetic]):
            with _loop(builder, stream_rows) as position:
                indices = [builder.add(position, builder.mul(stream_rows, I64(n))) for n in range(STREAMS)]
                rows = [builder.gep(weights, [builder.mul(index, stride)]) for index in indices]
                sums = _Sums(builder, arithmetic, count, STREAMS)
                with _loop(builder, whole) as step:
                    add_step(sums, rows, step)
                with builder.if_then(builder.icmp_signed(">", rest, I64(0))):
                    add_step(sums, rows, whole, rest)
                for m in range(count):
                    totals, target = (
                        _lane_sums(builder, sums.row(m), sums.plus),
                        _row(builder, y, y_stride, m),
                    )
                    for n, index in enumerate(indices):
                        emit_store(builder, target, index, builder.extract_element(totals, I32(n)))

    return tile


def _packed_tile(arithmetic: int, width: int = _PANEL_VECTORS) -> Callable[..., None]:
    @primitive
    def tile(
        builder: Any,
        height: int,
        words: int,
        panel: Bytes,
        x: Bytes,
        x_stride: int,
        word_stride: int,
        y: Floats,
        y_stride: int,
        adds: bool,
    ) -> None:
        """Covers `width` vectors of one panel. If it `adds`, that is to what `y` holds."""

        def add_word(sums: _Sums, word: Any) -> None:
            weights = builder.gep(panel, [builder.mul(word, I64(4 * PANEL))])
            vectors = [emit_load(builder, weights, I64(n * VECTOR_BYTES), sums.kind) for n in range(width)]
            for m in range(sums.height):
                row, offset = _row(builder, x, x_stride, m), builder.mul(word, word_stride)
                sums.add(m, emit_splat(builder, emit_load(builder, row, offset, sums.kind.element)), vectors)

        for count in _cases(builder, height, PACKED_HEIGHTS[arithmetic]):
            places = [
                (_row(builder, y, y_stride, m), I64(n * LANES)) for m in range(count) for n in range(width)
            ]
            even = _Sums(builder, arithmetic, count, width)
            # One row has too few sums to hide the latency of an FMA, so its odd words get their own.
            odd = _Sums(builder, arithmetic, count, width) if count == 1 else even
            with _loop(builder, builder.and_(words, I64(-2)), 2) as word:
                add_word(even, word)
                add_word(odd, builder.add(word, I64(1)))
            with builder.if_then(builder.trunc(words, ir.IntType(1))):
                add_word(even, builder.sub(words, I64(1)))
            totals = [total for m in range(count) for total in even.row(m)]
            totals = totals if odd is even else list(map(even.plus, totals, odd.row(0)))
            with builder.if_else(adds) as (adding, writing):
                with adding:
                    for place, total in zip(places, totals, strict=True):
                        emit_store(builder, *place, even.plus(total, emit_load(builder, *place, even.kind)))
                with writing:
                    for place, total in zip(places, totals, strict=True):
                        emit_store(builder, *place, total)

    return tile


def _packer(arithmetic: int) -> Callable[..., None]:
    columns_per_step = VECTOR_BYTES if arithmetic == INTEGER else LANES
    weight_step = LANES if arithmetic == WIDENED else VECTOR_BYTES

    @primitive
    def pack(
        builder: Any, panel: Bytes, weights: Bytes, stride: int, depth: int, zero_points: Floats
    ) -> None:
        """Transposes LANES stored rows into one vector's width of a panel."""
        steps = builder.udiv(builder.add(depth, I64(columns_per_step - 1)), I64(columns_per_step))
        with _loop(builder, steps) as step:
            offset = builder.mul(step, I64(weight_step))
            rows = [
                _load_weights(builder, arithmetic, _row(builder, weights, stride, n), offset)
                for n in range(LANES)
            ]
            if arithmetic == FLOAT:  # the next row may hold NaN
                columns = builder.sub(depth, builder.mul(step, I64(LANES)))
                rows = [emit_keep_first(builder, row, columns) for row in rows]
            words = _transpose(builder, rows)
            if arithmetic == WIDENED:
                zeros = emit_load(builder, zero_points, I64(0), FLOAT_LANES)
                words = [builder.fsub(word, zeros) for word in words]
            target = builder.gep(panel, [builder.mul(step, I64(LANES * 4 * PANEL))])
            for index, word in enumerate(words):
                emit_store(builder, target, I64(index * 4 * PANEL), word)

    return pack


class _Sums:
    """A grid of vector accumulators that start at zero."""

    def __init__(self, builder: Any, arithmetic: int, height: int, width: int) -> None:
        self.builder, self.height = builder, height
        is_integer = arithmetic == INTEGER
        self.kind = INT_LANES if is_integer else FLOAT_LANES
        self.plus = builder.add if is_integer else builder.fadd
        self.multiply_add = _dot_bytes if is_integer else emit_fma
        self.slots = [
            [cgutils.alloca_once_value(builder, self.kind(None)) for _ in range(width)] for _ in range(height)
        ]

    def add(self, row: int, inputs: Any, weights: list[Any]) -> None:
        for slot, vector in zip(self.slots[row], weights, strict=True):
            self.builder.store(self.multiply_add(self.builder, vector, inputs, self.builder.load(slot)), slot)

    def row(self, row: int) -> list[Any]:
        return [self.builder.load(slot) for slot in self.slots[row]]


def _cases(builder: Any, value: Any, last: int) -> Iterator[int]:
    """Emits the loop's body once for each of 1 to `last`, as the cases of a switch on `value`."""
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for case in range(1, last + 1):
        block = builder.append_basic_block()
        switch.add_case(I64(case), block)
        builder.position_at_end(block)
        yield case
        builder.branch(end)
    builder.position_at_end(end)


@contextmanager
def _loop(builder: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    with cgutils.for_range_slice(builder, I64(0), stop, I64(step)) as (index, _):
        yield index


def _row(builder: Any, first: Any, stride: Any, index: int) -> Any:
    return builder.gep(first, [builder.mul(stride, I64(index))])


def _load_weights(builder: Any, arithmetic: int, row: Any, offset: Any) -> Any:
    if arithmetic == FLOAT:
        return emit_load(builder, row, offset, FLOAT_LANES)
    if arithmetic == WIDENED:
        return builder.sitofp(emit_load(builder, row, offset, ir.VectorType(I8, LANES)), FLOAT_LANES)
    raised = builder.xor(
        emit_load(builder, row, offset, _BYTE_LANES), _BYTE_LANES([-WEIGHT_OFFSET] * VECTOR_BYTES)
    )
    return builder.bitcast(raised, INT_LANES)


def _dot_bytes(builder: Any, weights: Any, inputs: Any, sums: Any) -> Any:
    """Adds to each lane the dot product of its four weights and four inputs."""
    if HAS_VNNI:
        if llvmlite.binding.llvm_version_info >= (22,):  # which changed the operands' declared type
            weights, inputs = builder.bitcast(weights, _BYTE_LANES), builder.bitcast(inputs, _BYTE_LANES)
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INT_LANES, sums, weights, inputs)
    if HAS_ARM_DOT:
        weights, inputs = builder.bitcast(weights, _BYTE_LANES), builder.bitcast(inputs, _BYTE_LANES)
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT_LANES, sums, weights, inputs)
    if HAS_AVX2:
        return builder.add(sums, _dot_bytes_avx2(builder, weights, inputs))
    # Sign-extend the even and the odd bytes in place. Two products still fit 16 bits: inputs avoid -128.
    weight_halves, input_halves = (
        _halves(builder, builder.bitcast(x, _SHORT_LANES)) for x in (weights, inputs)
    )
    pairs = builder.add(*map(builder.mul, weight_halves, input_halves))
    return builder.add(sums, builder.add(*_halves(builder, builder.bitcast(pairs, INT_LANES))))


def _dot_bytes_avx2(builder: Any, weights: Any, inputs: Any) -> Any:
    """Moves each weight's sign to its input. Pairs then reach 2 * 128 * 127, short of saturating."""
    weights, inputs = builder.bitcast(weights, _BYTE_LANES), builder.bitcast(inputs, _BYTE_LANES)
    sizes = call(builder, f"llvm.abs.v{VECTOR_BYTES}i8", _BYTE_LANES, weights, cgutils.false_bit)
    if HAS_AVX512:
        signed = builder.select(
            builder.icmp_signed("<", weights, _BYTE_LANES(None)), builder.neg(inputs), inputs
        )
    else:
        signed = call(builder, "llvm.x86.avx2.psign.b", _BYTE_LANES, inputs, weights)
    bytes_to_shorts, shorts_to_ints = (
        ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
        if HAS_AVX512
        else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    )
    pairs = call(builder, f"llvm.x86.{bytes_to_shorts}", _SHORT_LANES, sizes, signed)
    return call(builder, f"llvm.x86.{shorts_to_ints}", INT_LANES, pairs, _SHORT_LANES([1] * 2 * LANES))


def _halves(builder: Any, x: Any) -> tuple[Any, Any]:
    """The low and the high half of each lane, sign-extended."""
    shift = x.type([x.type.element.width // 2] * x.type.count)
    return builder.ashr(builder.shl(x, shift), shift), builder.ashr(x, shift)


def _exchange(builder: Any, a: Any, b: Any, size: int) -> tuple[Any, Any]:
    """Swaps the odd groups of `size` lanes in `a` with the even groups in `b`."""
    return (
        emit_shuffle(builder, a, b, (LANES + i - size if i & size else i for i in range(LANES))),
        emit_shuffle(builder, a, b, (LANES + i if i & size else i + size for i in range(LANES))),
    )


def _transpose(builder: Any, rows: list[Any]) -> list[Any]:
    rows = list(rows)
    for size in (1 << bit for bit in range(LANES.bit_length() - 1)):
        for i in range(LANES):
            if not i & size:
                rows[i], rows[i + size] = _exchange(builder, rows[i], rows[i + size], size)
    return rows


def _lane_sums(builder: Any, vectors: list[Any], plus: Callable[[Any, Any], Any]) -> Any:
    """One short vector that holds the sum of each of `vectors`."""
    size = 1
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [plus(*_exchange(builder, a, b, size)) for a, b in pairs]
        size *= 2
    return emit_fold(builder, vectors[0], plus, size)


stored_float_tile, stored_widened_tile, stored_integer_tile = map(_stored_tile, (FLOAT, WIDENED, INTEGER))
packed_float_tile, packed_integer_tile = map(_packed_tile, (FLOAT, INTEGER))
narrow_float_tile = _packed_tile(FLOAT, 1)
pack_float, pack_widened, pack_integer = map(_packer, (FLOAT, WIDENED, INTEGER))
