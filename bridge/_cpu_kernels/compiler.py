"""Decorators that compile annotated functions with Numba, each for exactly one signature."""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any, TypeVar

from numba import cfunc, types
from numba.core.registry import CPUDispatcher
from numba.extending import lower_builtin, type_callable

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean, None: types.none}
# Nothing here holds a Numba array, so nothing needs reference counts.
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_INNER_OPTIONS = {**_OPTIONS, "nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def numba_type(annotation: Any) -> Any:
    """The type meant by a scalar class, a `struct` or `Annotated[Any, a Numba type]`."""
    if hasattr(annotation, "__metadata__"):
        return annotation.__metadata__[0]
    return _SCALARS.get(annotation) or annotation.numba_type


def jit(function: _Function) -> _Function:
    """A function for compiled code to call. It is compiled only if its caller is not on disk."""
    return _Declared(function, targetoptions=dict(_INNER_OPTIONS))


def inline(function: _Function) -> _Function:
    """As `jit`, for a function that is too short to be worth a call."""
    return _Declared(function, targetoptions=dict(_INNER_OPTIONS, forceinline=True))


def primitive(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A function for compiled code to call, written as `emit(builder, *llvm_values)`."""
    signature = _signature(emit, skip=1)

    def stub(*arguments: Any) -> Any:
        raise TypeError(f"{emit.__name__} runs only in compiled code")

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        # Unrolling loops that are already whole vectors wide only adds compile time and prologues.
        builder.function.attributes.add("optsize")
        result = emit(builder, *values)
        return context.get_dummy_value() if signature.return_type == types.none else result

    def typer(*arguments: Any) -> Any:
        return signature

    typer.__signature__ = inspect.Signature(list(inspect.signature(emit).parameters.values())[1:])  # type: ignore[attr-defined]
    type_callable(stub)(lambda context: typer)
    lower_builtin(stub, *signature.args)(lower)
    return stub


@cache
def address_of(function: Callable[..., Any]) -> int:
    """Of `function` compiled for C to call, and cached on disk where possible. Numba never unloads it."""
    # Numba watches only the function's own file. The name of the cache entry covers the others.
    function.__qualname__ = f"{function.__name__}_{_SOURCE_DIGEST}"
    signature = _signature(function)
    try:
        return cfunc(signature, cache=True, **_OPTIONS)(function).address
    except (RuntimeError, OSError):  # no folder is writable
        return cfunc(signature, **_OPTIONS)(function).address


class _Declared(CPUDispatcher):
    """Converts arguments to the annotated types, where Numba would compile again for every literal."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        signature = _signature(self.py_func)
        if not self.overloads:
            self.compile(signature)
            self.disable_compile()
        return super().get_call_template(signature.args, {})


def _signature(function: Callable[..., Any], skip: int = 0) -> Any:
    declared = inspect.signature(function)
    parameters = list(declared.parameters.values())[skip:]
    return numba_type(declared.return_annotation)(*(numba_type(p.annotation) for p in parameters))


def _source_digest() -> str:
    folders = resources.files(__package__), resources.files("bridge._vectors")
    files = sorted((file for folder in folders for file in folder.iterdir()), key=lambda file: file.name)
    source = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(source).hexdigest()[:16]


_SOURCE_DIGEST = _source_digest()  # now, in case an upgrade replaces the files before the first call
