"""The errors that bridge raises."""


class BridgeError(Exception):
    """Base of every error about a model or its use."""

    __module__ = "bridge"


class Unsupported(BridgeError):
    """One operation cannot be converted exactly. The caller adds which node it was."""


class Invalid(Unsupported):
    """One operation provably cannot run on its operands, in any runtime."""
