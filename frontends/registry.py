"""A format's table of ops. An op's signature is its schema.

Inputs arrive by position and attributes by keyword, so an attribute that a later version turned into an
input is one parameter. Annotations say what a parameter needs:

- `Sizes` or `SizeArg`: ints, some of which may be known only at run time;
- `Ints`, `Floats`, `int`, `float` or `bool`: a constant;
- `Literal[...]`: one of these choices;
- anything else: whatever arrives.

A keyword-only parameter that starts with an underscore, such as `_opset`, asks the frontend for context.
"""

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeVar

from bridge._builder import Dim, Value
from bridge._builder.graph.constants import contents
from bridge._builder.operations.tensors import to_sizes
from bridge._builder.recorder.record import T
from bridge._errors import Invalid, Unsupported

Ints = Sequence[int]
Floats = Sequence[float]
Sizes = Sequence[Dim]
SizeArg = Dim

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Op:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)

    def check(self, attributes: Mapping[str, Any]) -> list[str]:
        """What is wrong with `attributes`, as far as can be told without the inputs."""
        parameters, causes = self.signature.parameters, []
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        for name, value in attributes.items():
            if name not in parameters or name.startswith("_"):
                causes += [] if takes_any else [f"attribute {name!r} is not supported"]
                continue
            choices = typing.get_args(wanted := parameters[name].annotation)
            if typing.get_origin(wanted) is Literal and value not in choices:
                causes.append(f"{name}={value!r} is not supported; the choices are {list(choices)}")
        return causes

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any], **context: Any) -> Sequence[Any]:
        parameters = self.signature.parameters
        asked = {f"_{name}": value for name, value in context.items() if f"_{name}" in parameters}
        try:
            bound = self.signature.bind(*inputs, **attributes, **asked)
        except TypeError as error:
            raise Unsupported(f"its inputs and attributes do not fit the op: {error}") from error
        for name, value in bound.arguments.items():
            if isinstance(value, Value):
                bound.arguments[name] = _converted(value, parameters[name].annotation, name)
            elif value is None:  # an input that was left out
                if parameters[name].default is inspect.Parameter.empty:
                    raise Unsupported(f"its input {name!r} is missing")
                bound.arguments[name] = parameters[name].default
        results = self.function(*bound.args, **bound.kwargs)
        return results if isinstance(results, tuple | list) else [results]


def _converted(x: Value, annotation: Any, name: str) -> Any:
    def wants(*kinds: Any) -> bool:
        return any(annotation in (kind, kind | None) for kind in kinds)

    if wants(Sizes):
        return to_sizes(x)
    if wants(Ints, Floats):
        return contents(T.reshape(x, [-1]), repr(name))
    if wants(SizeArg, int, float, bool):
        if x.static_numel not in (1, None):
            raise Invalid(f"{name!r} must be one number, and is {x}")
        scalar = T.reshape(x, [])
        return to_sizes(scalar)[0] if wants(SizeArg) else contents(scalar, repr(name))
    return x


class OpTable:
    def __init__(self) -> None:
        self._ops: dict[tuple[str, str], Op] = {}

    def __call__(self, function: _Function) -> _Function:
        """Registers the op under the function's name."""
        self.add(function.__name__, function)
        return function

    def also(self, *names: str) -> Callable[[_Function], _Function]:
        """Registers the op under these names too."""

        def register(function: _Function) -> _Function:
            for name in names:
                self.add(name, function)
            return self(function)

        return register

    def add(self, name: str, function: Callable[..., Any], domain: str = "") -> None:
        self._ops[domain, name] = Op(function)

    def add_all(self, rows: Mapping[str, Any], make: Callable[[Any], Callable[..., Any]]) -> None:
        for name, row in rows.items():
            self.add(name, make(row))

    def get(self, name: str, domain: str = "") -> Op | None:
        return self._ops.get((domain, name))

    def names(self) -> Iterable[tuple[str, str]]:
        return self._ops.keys()
