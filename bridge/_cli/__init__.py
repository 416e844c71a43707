"""The `bridge` command. Only a command that runs imports torch, so that `--help` answers at once."""

import os

from bridge._cli.commands import app

__all__ = ["main"]


def main() -> None:
    # The command owns its process. TensorFlow would log to the terminal, and take all of a GPU's memory.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    app(prog_name="bridge")
