"""Runs test bodies in another process.

Triton picks its interpreter or its compiler once, on import, and both need patching here. Neither
choice may leak into the rest of the suite.
"""

import functools
import importlib
import multiprocessing
import os
import traceback
from types import SimpleNamespace

import pytest

_HANG_SECONDS = 600
_workers = {}


def _in_worker(setup_module, interpret):
    def decorate(test):
        @functools.wraps(test)
        def send(**arguments):
            if setup_module not in _workers:
                _workers[setup_module] = _start(setup_module, interpret)
            process, pipe = _workers.pop(setup_module)
            pipe.send((test.__module__, test.__name__, arguments))
            if not pipe.poll(_HANG_SECONDS):
                process.kill()
                pytest.fail("the worker hung")
            failure = pipe.recv()
            _workers[setup_module] = process, pipe
            if failure:
                pytest.fail(failure, pytrace=False)

        return send

    return decorate


interpreted = _in_worker("tests.triton_kernels.watched_memory", interpret="1")
compiled_offline = _in_worker("tests.triton_kernels.offline", interpret="0")


def _start(setup_module, interpret):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, setup_module, interpret), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe, setup_module, interpret):
    os.environ |= {"TRITON_INTERPRET": interpret, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    importlib.import_module(setup_module).install()
    # These tests are the kernels' own, and count launches. `test_trials.py` puts the trials back.
    guarded = importlib.import_module("bridge._runtime.gpu.guarded")
    guarded.verdicts = SimpleNamespace(known=lambda device, question: "")
    while True:
        module, name, arguments = pipe.recv()
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**arguments)
            pipe.send(None)
        except (Exception, pytest.fail.Exception):
            pipe.send(traceback.format_exc())
