"""Converts files in a process of its own, where a crash, a hang or a huge allocation cannot hide."""

import faulthandler
import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

_MEMORY = 2 << 30  # beyond what the libraries have reserved
_CPU_SECONDS = 20  # for each file; a loaded machine does not count against this


def outcomes(paths, *libraries):
    """For each file, "converted" or the message of its BridgeError."""
    command = [sys.executable, "-m", "tests.bad_input.capped", *libraries]
    root, names = Path(__file__).parents[2], json.dumps(list(map(str, paths)))
    done = subprocess.run(command, input=names, capture_output=True, text=True, cwd=root, timeout=900)
    found = list(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 0, f"{paths[min(len(found), len(paths) - 1)]}:\n{done.stderr[-3000:]}"
    return found


def _convert_all():
    import bridge

    for library in sys.argv[1:]:
        __import__(library)
    most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + _MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    for path in json.load(sys.stdin):
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        try:
            bridge.to_torch(path, weights=next(Path(path).parent.glob("*.weights.h5"), None))
            outcome = "converted"
        except bridge.BridgeError as error:
            if "MemoryError" in str(error) or "allocate memory" in str(error):
                raise
            outcome = str(error)
        print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    _convert_all()
