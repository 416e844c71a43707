"""Builds a program directly, for tests of passes that need no particular format."""

import torch

from bridge._builder import Block, Constant, Kind, Value
from bridge._builder.graph import scope
from bridge._builder.programs.emit import to_module
from bridge._builder.programs.program import Program, State, placeholder
from bridge._passes.state import with_state_mode
from bridge._runtime.signature import Port, Signature


def program_of(function, **inputs):
    """`function` gets a value for each input, given as its dims or as (dtype, dims)."""
    types = {
        name: spec if isinstance(spec, tuple) else (torch.float32, spec) for name, spec in inputs.items()
    }
    ports = tuple(Port(name, dtype, tuple(dims)) for name, (dtype, dims) in types.items())
    with scope.program_scope():
        params = [placeholder(port) for port in ports]
        results = function(*params)
        results = [results] if isinstance(results, Value) else results
        return Program(Signature(ports, tuple(f"y{i}" for i in range(len(results)))), Block(params, results))


def weight(tensor, name="w"):
    return Constant(tensor, name, Kind.WEIGHT)


def running_sum(dims, mode="keep"):
    """A module with state: it returns the sum of all its inputs so far."""
    port = Port("x", torch.float32, tuple(dims))
    with scope.program_scope():
        x = placeholder(port)
        total = Value(x.type)
        slot = State("total", Constant(torch.zeros(())), x.shape)
        program = Program(Signature((port,), ("y",)), Block([x, total], [x + total] * 2), (slot,))
    return to_module(with_state_mode(program, mode))
