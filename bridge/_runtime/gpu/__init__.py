"""Runs the recurrent ops on a GPU that nobody has tested. docs/gpu-safety.md is the guide."""


class Declined(Exception):
    """Why the Triton kernels do not run a call."""


class Failed(Declined):
    """How they went wrong."""
