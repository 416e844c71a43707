"""Types a torch call that has no rule in the vocabulary, by running it on fake tensors."""

from typing import Any

import torch

from bridge._builder.graph.nodes import Dim, Foreign, Size, Type, Value, map_nodes
from bridge._errors import Unsupported


def typed_by_caller(function: Any) -> Foreign:
    """An op whose first argument is the `Type` of its result, several of them, or None."""

    def typed(types: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    typed.__name__, typed.takes_types = function.__name__.partition(".")[0], True  # type: ignore[attr-defined]
    return Foreign(typed)


def infer(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if getattr(function, "takes_types", False):
        types = args[0]
        return types and (Type(*types) if isinstance(types[0], torch.dtype) else [Type(*x) for x in types])

    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    if function in (torch.squeeze, torch.Tensor.squeeze) and args[0].static_numel is None:
        raise Unsupported("the rank after squeeze would depend on a dynamic size; index with 0 instead")

    # Symbols are fresh for each call and have no example value, so nothing can fix them silently.
    environment = ShapeEnv()
    symbols: dict[Size, Any] = {}

    def symbol(dim: Dim) -> Any:
        if isinstance(dim, Size) and dim not in symbols:
            symbols[dim] = environment.create_unbacked_symint()
            if dim.nonnegative:
                torch._check(symbols[dim] >= 0)
        return dim if isinstance(dim, int) else symbols[dim]

    def fake(node: Value | Size) -> Any:
        if isinstance(node, Size):
            return symbol(node)
        return torch.empty([symbol(dim) for dim in node.shape], dtype=node.dtype)

    def type_of(tensor: Any) -> Type:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"it returns {type(tensor).__name__}, not tensors")
        # With several symbols, torch assumes that none is 1 when it broadcasts them.
        dynamic = len(symbols) > 1
        names = {str(fake_size): size for size, fake_size in symbols.items() if not dynamic}
        return Type(
            tensor.dtype, [dim if isinstance(dim, int) else names.get(str(dim)) for dim in tensor.shape]
        )

    try:
        with FakeTensorMode(shape_env=environment):
            fake_args, fake_kwargs = map_nodes((args, kwargs), fake)
            result = function(*fake_args, **fake_kwargs)
            return tuple(map(type_of, result)) if isinstance(result, tuple | list) else type_of(result)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        name = getattr(function, "__name__", function)
        raise Unsupported(f"torch cannot type {name}: {str(error).partition(chr(10))[0]}") from error
