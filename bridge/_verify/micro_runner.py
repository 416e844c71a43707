"""Runs a file that `to_tflite` has just written for TFLite Micro, in Micro's own interpreter."""

import faulthandler
import os
import resource
from bisect import bisect_left

from tflite_micro.python.tflite_micro.runtime import Interpreter

from bridge._errors import BridgeError
from bridge._native_logs import without_native_logs
from bridge._verify import tflite_runner
from bridge._verify.runner import Arrays, Runner

_ARENA = 1 << 28  # only the pages that the model uses are touched
_ALIGNMENT = 16


class Micro(Runner):
    runtime = "TFLite Micro"

    def __init__(self, content: bytes) -> None:
        self._content, lite = content, tflite_runner.as_converted(content, None)
        self.names, self.aliases, self.dims, self.rounds = lite.names, lite.aliases, lite.dims, lite.rounds
        self.reset()

    def reset(self) -> None:
        try:
            self._interpreter = Interpreter.from_bytes(self._content, arena_size=_ARENA)
        except RuntimeError as error:
            raise BridgeError(f"TFLite Micro cannot load the file in an arena of 256 MiB: {error}") from error

    def __call__(self, inputs: Arrays) -> Arrays:
        for i, x in enumerate(inputs):
            self._interpreter.set_input(x, i)
        with without_native_logs():
            self._interpreter.invoke()
        return list(map(self._interpreter.get_output, range(len(self.namings[0][1]))))

    def arena_bytes(self) -> int:
        """The least that the file loads in. The interpreter's own count leaves out what loading needs."""
        enough = next(filter(self._loads_in, (_ARENA >> shift for shift in range(16, -1, -4))))
        return _ALIGNMENT * bisect_left(range(0, enough, _ALIGNMENT), True, key=self._loads_in)

    def _loads_in(self, arena: int) -> bool:
        if not (child := os.fork()):  # too small an arena can end the process
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                with without_native_logs():
                    Interpreter.from_bytes(self._content, arena_size=arena)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0
