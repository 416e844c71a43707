"""The `bridge` command. Only a command that runs imports torch, so that `--help` answers at once."""

from bridge._cli.commands import app

__all__ = ["main"]


def main() -> None:
    app(prog_name="bridge")
