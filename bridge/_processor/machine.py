"""Turns IR into machine code, keeps that on disk, and calls it from Python."""

import ctypes
import re
from collections.abc import Callable
from functools import cache
from threading import Lock
from typing import Any

import llvmlite
import torch
from llvmlite import binding

from bridge._files import cached
from bridge._processor import team
from bridge._processor.target import Target, described

# `enter(model, unlocks, step, *table)` gives the model's status. All but `step` are ints, and the model runs
# `step(number)` for what it leaves to Python. A builtin, because a ctypes call costs more than a small model.
# Its `self` gives the number of threads, for a call that is long enough to release the interpreter's lock.
_ENTRY = """
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLong(i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare void @Py_DecRef(ptr)

define internal i32 @host(ptr %step, i32 %number) {
  %lock = call i32 @PyGILState_Ensure()
  %wide = sext i32 %number to i64
  %argument = call ptr @PyLong_FromLong(i64 %wide)
  %result = call ptr @PyObject_CallOneArg(ptr %step, ptr %argument)
  call void @Py_DecRef(ptr %argument)
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %lock)
  %raised = icmp eq ptr %result, null
  %status = sext i1 %raised to i32
  ret i32 %status
}

define ptr @enter(ptr %self, ptr %arguments, i64 %count) {
start:
  %values = alloca ptr, i64 %count
  %step_at = getelementptr ptr, ptr %arguments, i64 2
  %step = load ptr, ptr %step_at
  br label %read
read:
  %i = phi i64 [0, %start], [%next, %read]
  %from = getelementptr ptr, ptr %arguments, i64 %i
  %object = load ptr, ptr %from
  %value = call ptr @PyLong_AsVoidPtr(ptr %object)
  %to = getelementptr ptr, ptr %values, i64 %i
  store ptr %value, ptr %to
  %before_step = icmp eq i64 %i, 1
  %stride = select i1 %before_step, i64 2, i64 1
  %next = add i64 %i, %stride
  %more = icmp ult i64 %next, %count
  br i1 %more, label %read, label %choose
choose:
  %model = load ptr, ptr %values
  %unlocks_at = getelementptr ptr, ptr %values, i64 1
  %unlocks = load ptr, ptr %unlocks_at
  %table = getelementptr ptr, ptr %values, i64 3
  %is_short = icmp eq ptr %unlocks, null
  br i1 %is_short, label %locked, label %unlocked
locked:
  %short = call i32 %model(ptr %table, ptr @host, ptr %step, ptr null)
  br label %done
unlocked:
  %wish = call ptr @PyObject_CallNoArgs(ptr %self)
  %has_raised = icmp eq ptr %wish, null
  br i1 %has_raised, label %raise, label %release
release:
  %wide_threads = call ptr @PyLong_AsVoidPtr(ptr %wish)
  %threads = ptrtoint ptr %wide_threads to i64
  call void @Py_DecRef(ptr %wish)
  %thread = call ptr @PyEval_SaveThread()
  store atomic i64 0, ptr @in_python release, align 8
  %long = call i32 @with_team(ptr %model, ptr %table, ptr %step, i64 %threads)
  call void @wait_for_python()
  call void @PyEval_RestoreThread(ptr %thread)
  br label %done
done:
  %status = phi i32 [%short, %locked], [%long, %release]
  %raised = icmp slt i32 %status, 0
  br i1 %raised, label %raise, label %answer
raise:
  ret ptr null
answer:
  %wide = zext i32 %status to i64
  %result = call ptr @PyLong_FromLong(i64 %wide)
  ret ptr %result
}
"""
_METH_FASTCALL = 0x80
_loading = Lock()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def object_code(ir: str, target: Target, **options: Any) -> bytes:
    module = binding.parse_assembly(ir, binding.create_context())
    module.verify()
    return _machine(target, **options).emit_object(module)


def load(ir: str, target: Target, symbol: str) -> tuple[int, tuple[Any, bytes]]:
    """A function's address, and what must stay alive for as long as it is used."""
    key = repr((target, llvmlite.__version__, binding.llvm_version_info)) + ir
    code = cached("native", key, lambda: object_code(ir, target, jit=True))
    with _loading:
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(target, jit=True))
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        return engine.get_function_address(symbol), (engine, code)


@cache
def entry_point() -> Callable[..., int]:
    source = _ENTRY + team.SOURCE
    for name in re.findall(r"declare \w+ @(Py\w+)", source):
        binding.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    address, owner = load(source, described(binding.get_process_triple(), "", ""), "enter")
    team.forget_at_fork(owner[0].get_global_value_address("pool"))
    method = _MethodDefinition(b"enter", address, _METH_FASTCALL, None)
    # CPython reads the definition while it destroys the builtin, and helpers never end, so neither is freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((method, owner)))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
        ("PyCFunction_NewEx", ctypes.pythonapi)
    )
    return make(ctypes.addressof(method), torch.get_num_threads, None)


def _machine(target: Target, **options: Any) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, **options
    )
