"""Pointers and structs for compiled code. They cost less than Numba's arrays, to pass and to compile."""

import ctypes
import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from bridge._cpu_kernels.compiler import jit, numba_type, primitive

CACHE_LINE = 64
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_Struct = TypeVar("_Struct", bound=type[ctypes.Structure])


class _Pointer(types.CPointer):
    """As in C: `p[i]`, `p + i` and `if p`. It converts to any other pointer, or to a struct."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"bridge.{dtype}*"

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, _Pointer | _Reference) else None


class _Reference(types.Type):
    """The address of a struct."""

    def __init__(self, layout: type[ctypes.Structure]) -> None:
        self.layout = layout
        super().__init__(f"bridge.{layout.__name__}")

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, _Pointer) else None

    def field(self, name: str) -> Any:
        return numba_type(self.layout.__annotations__[name])


register_model(_Pointer)(models.PointerModel)
register_model(_Reference)(models.OpaqueModel)

Bytes: TypeAlias = Annotated[Any, _Pointer(types.int8)]
Floats: TypeAlias = Annotated[Any, _Pointer(types.float32)]
Ints: TypeAlias = Annotated[Any, _Pointer(types.int64)]


def struct(layout: _Struct) -> _Struct:
    """Gives a ctypes structure its annotated fields, which compiled code can then read and write.

    Python sets a pointer to an integer address. A field that is itself a struct is stored in line.
    """
    scalars: dict[Any, Any] = {int: ctypes.c_int64, float: ctypes.c_float}
    layout._fields_ = [
        (name, ctypes.c_void_p if hasattr(kind, "__metadata__") else scalars.get(kind) or kind)
        for name, kind in layout.__annotations__.items()
    ]
    layout.numba_type = _Reference(layout)  # type: ignore[attr-defined]
    return layout


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        return reference.field(name)


def field_address(builder: Any, layout: Any, base: Any, name: str, llvm_type: Any) -> Any:
    return builder.bitcast(builder.gep(base, [I64(getattr(layout, name).offset)]), llvm_type.as_pointer())


@lower_getattr_generic(_Reference)
def _get_field(context: Any, builder: Any, reference: _Reference, base: Any, name: str) -> Any:
    kind = reference.field(name)
    if isinstance(kind, _Reference):
        return field_address(builder, reference.layout, base, name, I8)
    return builder.load(field_address(builder, reference.layout, base, name, context.get_value_type(kind)))


@lower_setattr_generic(_Reference)
def _set_field(context: Any, builder: Any, signature: Any, values: Any, name: str) -> None:
    reference, given = signature.args
    value = context.cast(builder, values[1], given, reference.field(name))
    builder.store(value, field_address(builder, reference.layout, values[0], name, value.type))


@lower_cast(_Pointer, _Pointer)
@lower_cast(_Pointer, _Reference)
@lower_cast(_Reference, _Pointer)
def _convert(context: Any, builder: Any, source: Any, target: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, context.get_value_type(target))


@type_callable(operator.add)
def _type_offset(context: Any) -> Callable[..., Any]:
    return lambda pointer, count: pointer(pointer, types.int64) if isinstance(pointer, _Pointer) else None


@lower_builtin(operator.add, _Pointer, types.int64)
def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


@type_callable(bool)
def _type_is_set(context: Any) -> Callable[..., Any]:
    return lambda pointer: types.boolean if isinstance(pointer, _Pointer) else None


@lower_builtin(bool, _Pointer)
def _is_set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return cgutils.is_not_null(builder, values[0])


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emits a call to an LLVM intrinsic or a function of the C library."""
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


@primitive
def copy_bytes(builder: Any, target: Bytes, source: Bytes, count: int) -> None:
    cgutils.raw_memcpy(builder, target, source, count, 1)


@primitive
def copy_floats(builder: Any, target: Bytes, source: Bytes, count: int) -> None:
    cgutils.raw_memcpy(builder, target, source, count, 4)


@primitive
def clear_bytes(builder: Any, target: Bytes, count: int) -> None:
    cgutils.memset(builder, target, count, 0)


@primitive
def round_up(builder: Any, count: int, multiple: int) -> int:
    return builder.mul(builder.udiv(builder.add(count, builder.sub(multiple, I64(1))), multiple), multiple)


@struct
class Arena(ctypes.Structure):
    """Scratch memory, laid out twice: from address 0 to learn its size, then from a real address."""

    start: Bytes
    used: int


@jit
def reserve(arena: Arena, size: int) -> Bytes:
    address = arena.start + arena.used
    arena.used += round_up(size, CACHE_LINE)
    return address


@jit
def reserve_zeros(arena: Arena, count: int) -> Floats:
    floats = reserve(arena, 4 * count)
    if arena.start:
        clear_bytes(floats, 4 * count)
    return floats
