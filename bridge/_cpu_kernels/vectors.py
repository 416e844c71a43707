"""A register of float32 lanes as a Numba type, with arithmetic operators. Scalars convert to it."""

import operator
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from bridge._cpu_kernels.compiler import primitive
from bridge._cpu_kernels.memory import I8, I32, I64, Bytes, Floats, call
from bridge._cpu_kernels.target import LANES
from bridge._vectors.lanes import Lanes

FLOAT_LANES = ir.VectorType(ir.FloatType(), LANES)
INT_LANES = ir.VectorType(I32, LANES)


class _Vector(types.Type):
    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Float) else None


_VECTOR = _Vector("bridge.Vector")
Vector: TypeAlias = Annotated[Any, _VECTOR]
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOAT_LANES))


# These emit LLVM instructions, for primitives to build on.


def emit_load(builder: Any, pointer: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, offset: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(builder.gep(pointer, [offset]), value.type.as_pointer()), align=1)


def emit_shuffle(builder: Any, a: Any, b: Any, indices: Iterable[int]) -> Any:
    chosen = list(indices)
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(chosen))(chosen))


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return emit_shuffle(builder, first, first, [0] * LANES)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_LANES, a, b, c)


def emit_keep_first(builder: Any, x: Any, count: Any) -> Any:
    count = builder.trunc(call(builder, "llvm.smin.i64", I64, count, I64(LANES)), I32)
    kept = builder.icmp_signed("<", INT_LANES(list(range(LANES))), emit_splat(builder, count))
    return builder.select(kept, x, x.type(None))


def emit_fold(builder: Any, x: Any, combine: Callable[[Any, Any], Any], lanes: int) -> Any:
    """Combines the halves of `x` until `lanes` are left."""
    while (count := x.type.count) > lanes:
        low, high = (
            emit_shuffle(builder, x, x, half) for half in (range(count // 2), range(count // 2, count))
        )
        x = combine(low, high)
    return x


def emit_maths(builder: Any, function: Callable[..., Lanes], *operands: Any) -> Any:
    """A function of `_vectors.maths`, which writes its instructions as text."""
    code = _TextInto(builder)
    function(*(Lanes(code, x.get_reference(), torch.float32, LANES) for x in operands))
    return code.latest


class _TextInto:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def emit(self, instruction: str) -> str:
        self.latest = ir.Instruction(self.builder.block, FLOAT_LANES, "", [])
        self.latest.descr = lambda lines: lines.append(f"{instruction}\n")
        self.builder._insert(self.latest)
        return self.latest.get_reference()

    def declare(self, function: str, result: str, parameters: list[str]) -> None:
        kind = ir.FunctionType(FLOAT_LANES, [FLOAT_LANES] * len(parameters))
        cgutils.get_or_insert_function(self.builder.module, kind, function)


def _emit_at_least(builder: Any, x: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", x, bound), bound, x)


def _emit_at_most(builder: Any, x: Any, bound: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", x, bound), bound, x)


@lower_cast(types.Float, _Vector)
def _from_scalar(context: Any, builder: Any, source: Any, target: Any, scalar: Any) -> Any:
    return emit_splat(builder, context.cast(builder, scalar, source, types.float32))


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def typer(context: Any) -> Callable[..., Any]:
        return lambda a, b: _VECTOR(_VECTOR, _VECTOR) if _VECTOR in (a, b) else None

    @lower_builtin(function, _Vector, _Vector)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@primitive
def load(builder: Any, source: Floats, index: int) -> Vector:
    return emit_load(builder, source, index, FLOAT_LANES)


@primitive
def store(builder: Any, target: Floats, index: int, x: Vector) -> None:
    emit_store(builder, target, index, x)


@primitive
def splat(builder: Any, x: Vector) -> Vector:
    return x


@primitive
def fma(builder: Any, a: Vector, b: Vector, c: Vector) -> Vector:
    """a b + c, fused where the processor can."""
    return emit_fma(builder, a, b, c)


@primitive
def magnitude(builder: Any, x: Vector) -> Vector:
    return call(builder, f"llvm.fabs.v{LANES}f32", FLOAT_LANES, x)


@primitive
def floor(builder: Any, x: Vector) -> Vector:
    return call(builder, f"llvm.floor.v{LANES}f32", FLOAT_LANES, x)


@primitive
def nearest(builder: Any, x: Vector) -> Vector:
    """Ties go to the even number."""
    return call(builder, f"llvm.rint.v{LANES}f32", FLOAT_LANES, x)


@primitive
def at_least(builder: Any, x: Vector, bound: Vector) -> Vector:
    """NaN in `x` stays NaN."""
    return _emit_at_least(builder, x, bound)


@primitive
def at_most(builder: Any, x: Vector, bound: Vector) -> Vector:
    """NaN in `x` stays NaN."""
    return _emit_at_most(builder, x, bound)


@primitive
def clamp(builder: Any, x: Vector, low: Vector, high: Vector) -> Vector:
    """NaN in `x` stays NaN."""
    return _emit_at_most(builder, _emit_at_least(builder, x, low), high)


@primitive
def replace_up_to(builder: Any, x: Vector, threshold: Vector, replacement: Vector) -> Vector:
    """`replacement` where x <= threshold, and `x` elsewhere."""
    return builder.select(builder.fcmp_ordered("<=", x, threshold), replacement, x)


@primitive
def if_within(builder: Any, x: Vector, low: Vector, high: Vector, inside: Vector, outside: Vector) -> Vector:
    """`inside` where low <= x <= high."""
    within = builder.and_(builder.fcmp_ordered(">=", x, low), builder.fcmp_ordered("<=", x, high))
    return builder.select(within, inside, outside)


@primitive
def keep_first(builder: Any, x: Vector, count: int) -> Vector:
    """Zero in every lane from `count` on."""
    return emit_keep_first(builder, x, count)


@primitive
def lane_sum(builder: Any, x: Vector) -> float:
    return builder.extract_element(emit_fold(builder, x, builder.fadd, 1), I32(0))


@primitive
def lane_max(builder: Any, x: Vector) -> float:
    return builder.extract_element(
        emit_fold(builder, x, lambda a, b: _emit_at_least(builder, a, b), 1), I32(0)
    )


@primitive
def store_rounded(builder: Any, target: Bytes, index: int, x: Vector) -> Vector:
    """Stores `x` as int8, with ties away from zero, and returns what it stored."""
    half = call(builder, f"llvm.copysign.v{LANES}f32", FLOAT_LANES, FLOAT_LANES([0.5] * LANES), x)
    whole = builder.fptosi(builder.fadd(x, half), INT_LANES)
    emit_store(builder, target, index, builder.trunc(whole, ir.VectorType(I8, LANES)))
    return builder.sitofp(whole, FLOAT_LANES)


@primitive
def load_difference(builder: Any, source: Floats, index: int, a: Vector, b: Vector) -> Vector:
    """The int32 values stored at `source`, less a b for whole a and b, with no rounding until the end."""
    product = builder.mul(builder.fptosi(a, INT_LANES), builder.fptosi(b, INT_LANES))
    return builder.sitofp(builder.sub(emit_load(builder, source, index, INT_LANES), product), FLOAT_LANES)
