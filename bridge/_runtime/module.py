"""The `GraphModule` that a conversion returns."""

import copy
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from bridge._errors import BridgeError
from bridge._runtime import former, old_weights, source, storage
from bridge._runtime.metadata import Metadata
from bridge._runtime.signature import Port, Signature
from bridge._runtime.tokenizer import is_text

_MODULE_FIELDS = frozenset(vars(nn.Module()))
_serials = itertools.count()


class StoredGraph(fx.GraphModule):
    """A GraphModule that keeps its class and its buffers' persistence when copied or pickled."""

    @classmethod
    def create(cls, root: nn.Module, graph: fx.Graph) -> Self:
        return restore(cls, vars(root), graph).eval()

    def _fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in _MODULE_FIELDS}

    def __reduce__(self) -> tuple[Any, ...]:
        # fx gives each instance a class of its own, under the one that was asked for.
        return restore, (type(self).__base__, self._fields(), storage.encode(self.graph))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        cls = parametrize.type_before_parametrizations(self)
        replica: Any = StoredGraph.__new__(cls)
        memo[id(self)], type(replica).__name__ = replica, cls.__name__
        for name, x in nn.Module.__getstate__(self).items():
            is_computed = isinstance(x, Tensor) and not x.is_leaf  # a pruned weight, which deepcopy refuses
            vars(replica)[name] = x.detach().clone() if is_computed else copy.deepcopy(x, memo)
        replica.graph = replica._graph  # compiles it
        if cls is not type(self):  # a parametrised weight is a property of a further class
            replica.__class__ = type(type(self).__name__, (type(replica),), dict(vars(type(self))))
        return replica

    def __copy__(self) -> Self:
        function, arguments = self.__reduce__()
        return function(*arguments)


def restore(cls: Any, fields: dict[str, Any], graph: fx.Graph | dict[str, Any]) -> Any:
    module = cls(nn.Module(), fx.Graph(), cls.__name__)
    vars(module).update(fields)
    module.graph = graph if isinstance(graph, fx.Graph) else storage.decode(graph, module)
    return module


class ConvertedModule(StoredGraph):
    """Takes tensors, NumPy arrays and Python numbers, in the source's order or by the source's names."""

    _ports: tuple[tuple[Any, ...], ...]  # plain tuples, so that pickles name as few classes as possible
    _output_names: tuple[str, ...]
    _source_metadata: Mapping[str, Any] = {}  # the fields of a Metadata
    _former: "ConvertedModule | None" = None  # see former.py. It is no submodule, and nothing changes it

    @classmethod
    def create(
        cls,
        root: nn.Module,
        graph: fx.Graph,
        signature: Signature | None = None,
        metadata: Metadata | None = None,
    ) -> Self:
        assert signature is not None
        for i, port in enumerate(signature.inputs):
            # These follow .to(), so they tell each input's dtype and device.
            root.register_buffer(f"_input_{i}", torch.empty(0, dtype=port.dtype), persistent=False)
        module = super().create(root, graph)
        module._ports = tuple((port.name, port.dims, port.optional) for port in signature.inputs)
        module._output_names = signature.outputs
        module._source_metadata = vars(metadata or Metadata())
        return module

    def _fields(self) -> dict[str, Any]:
        own = ("_ports", "_output_names", "_source_metadata", "_former")
        return super()._fields() | {name: getattr(self, name) for name in own}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self._former)] = self._former
        return super().__deepcopy__(memo)

    def recompile(self) -> Any:
        code = super().recompile()
        # fx's wrapper costs time, and cannot pass on an input named `self`. Each module gets code of its own,
        # by which Dynamo counts recompiles and remembers sizes.
        shared = ConvertedModule.__call__.__code__
        own = shared.replace(co_name=f"call_{next(_serials)}")
        type(self).__call__ = FunctionType(own, globals())  # type: ignore[method-assign]
        return code

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        if self._former is not None:
            former.fit(self, state_dict, prefix)
        old_weights.unrounded(self, state_dict, prefix)
        old_weights.reshaped(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        """Write a Python package in which `module_name()` builds this model as a plain `nn.Module`."""
        source.write_folder(self, Path(folder), module_name)

    def current_signature(self) -> Signature:
        ports = (
            Port(name, self.get_buffer(f"_input_{i}").dtype, dims, optional)
            for i, (name, dims, optional) in enumerate(self._ports)
        )
        return Signature(tuple(ports), self._output_names)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        ports = self._ports
        if named or len(args) != len(ports) or self._source_metadata.get("tokenizer") is not None:
            args = self._in_order(args, named)
        tensors = [self._checked(i, value) for i, value in enumerate(args)]
        return nn.Module.__call__(self, *tensors)

    def _in_order(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        if self._source_metadata.get("tokenizer") is not None and any(map(is_text, (*args, *named.values()))):
            args, named = self._tokenized(args, named)
        names = [port[0] for port in self._ports]
        if len(args) > len(names):
            raise BridgeError(f"got {len(args)} inputs, and the model takes {len(names)}: {names}")
        given = dict(zip(names, args, strict=False))
        for key, value in named.items():
            name = key if key in names else self._source_name(key, names)
            if name in given:
                raise BridgeError(f"input {name!r} was given twice")
            given[name] = value
        return tuple(given.get(name) for name in names)

    @torch._disable_dynamo
    def _tokenized(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        tokenizer = self._source_metadata["tokenizer"]
        return tokenizer.replaced(args, named, lambda i, ids: ids.to(self._buffers[f"_input_{i}"]))

    def _source_name(self, key: str, names: list[str]) -> str:
        """`forward` has its own names for inputs whose source names are not identifiers."""
        code = type(self).forward.__code__
        parameters = code.co_varnames[1 : code.co_argcount]
        if key not in parameters:
            raise BridgeError(f"the model has no input {key!r}; its inputs are {names}")
        return names[parameters.index(key)]

    def _checked(self, i: int, x: Any) -> Tensor | None:
        name, dims, optional = self._ports[i]
        like: Any = self._buffers[f"_input_{i}"]
        if not isinstance(x, Tensor):
            if isinstance(x, fx.Proxy) or (x is None and optional):
                return x  # type: ignore[return-value]
            x = _as_tensor(x, name, like, dims)
        fits = x.dtype == like.dtype or (
            x.is_floating_point() and like.is_floating_point() and torch.is_autocast_enabled(x.device.type)
        )
        if fits and dims is not None:
            shape = x.shape
            fits = len(shape) == len(dims)
            for size, wanted in zip(shape, dims, strict=False):
                fits = fits and (not isinstance(wanted, int) or size == wanted)
        if not fits:
            wanted, got = Port(name, like.dtype, dims), Port(name, x.dtype, tuple(x.shape))
            raise BridgeError(f"input {name!r} must be {wanted}, not {got}")
        return x


def metadata_of(module: nn.Module) -> Metadata:
    """A module round a converted one is a new model, of which the source's metadata may be untrue."""
    return Metadata(**module._source_metadata) if isinstance(module, ConvertedModule) else Metadata()


def _as_tensor(x: Any, name: str, like: Tensor, dims: tuple[Any, ...] | None) -> Tensor:
    if x is None:
        raise BridgeError(f"input {name!r} is missing")
    try:
        if isinstance(x, np.ndarray):
            return torch.from_numpy(np.require(x, requirements=["C", "A", "W"])).to(like.device)
        array = np.asarray(x)
        tensor = torch.from_numpy(array.copy())
    except (TypeError, ValueError) as error:
        raise BridgeError(f"input {name!r} must be a tensor, an array or a number: {error}") from error
    if tensor.ndim == 0 and dims is not None and all(dim == 1 for dim in dims):
        tensor = tensor.reshape(dims)
    # Python's numbers have no dtype, so they take the input's if it can hold them.
    converted = tensor.to(like.dtype)
    holds = like.is_floating_point() or torch.equal(converted.to(tensor.dtype), tensor)
    return (converted if holds else tensor).to(like.device)
