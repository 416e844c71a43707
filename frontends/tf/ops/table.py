"""The table of TensorFlow's ops."""

from typing import Any, NoReturn

from bridge._errors import Unsupported
from bridge.frontends.registry import OpTable

op = OpTable()


def refuse(cause: str, *names: str) -> None:
    """For ops that the frontend replaces wherever they are used in the regular way."""

    def run(*inputs: Any, _node: Any) -> NoReturn:
        raise Unsupported(cause)

    for name in names:
        op.add(name, run)
