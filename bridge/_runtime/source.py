"""Writes a converted module as a folder of PyTorch source that a person can read and edit."""

import math
import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from bridge._files import staged
from bridge._runtime import storage
from bridge._runtime.state import State

TENSORS = "tensors.pt"
_INFIX = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//", operator.mod: "%"}
_HEADER = f'''"""A model converted by bridge. Its tensors are in {TENSORS}, beside this file."""

from pathlib import Path

import torch

{{imports}}
'''


def write_folder(module: fx.GraphModule, folder: Path, class_name: str) -> None:
    writer = _Writer()
    writer.add_class(module, class_name, "")
    imports = "\n".join(f"import {name}" for name in sorted(writer.imports))
    text = "\n\n".join([_HEADER.format(imports=imports), *writer.classes])
    folder.mkdir(parents=True, exist_ok=True)
    with staged(folder.resolve()) as draft:
        draft.mkdir()
        torch.save(writer.tensors, draft / TENSORS)
        (draft / "module.py").write_text(text, encoding="utf-8")
        (draft / "__init__.py").write_text(f"from .module import {class_name}\n", encoding="utf-8")


class _Writer:
    def __init__(self) -> None:
        self.classes: list[str] = []
        self.tensors: dict[str, Tensor] = {}
        self.imports = {"bridge"}

    def add_class(self, module: fx.GraphModule, name: str, path: str) -> None:
        """`path` is the module's place in the outermost one, which loads the tensors for all."""
        init = ["super().__init__()"]
        init += [] if path else [f"tensors = torch.load(Path(__file__).with_name({TENSORS!r}))"]
        used = {node.target for node in module.graph.find_nodes(op="get_attr")}
        for key, parameter in module.named_parameters(recurse=False):
            frozen = "" if parameter.requires_grad else ", requires_grad=False"
            init.append(f"self.{key} = torch.nn.Parameter({self._tensor(path + key, parameter)}{frozen})")
        for key, buffer in module.named_buffers(recurse=False):
            if (stored := key not in module._non_persistent_buffers_set) or key in used:
                persistence = "" if stored else ", persistent=False"
                init.append(f"self.register_buffer({key!r}, {self._tensor(path + key, buffer)}{persistence})")
        init += [
            f"self.{key} = {self._child(child, f'{path}{key}.')}" for key, child in module.named_children()
        ]
        init += [] if path else ["self.eval()"]
        placeholders = module.graph.find_nodes(op="placeholder")
        parameters = ", ".join(
            ["self", *(node.name + ("=None" if node.args else "") for node in placeholders)]
        )
        body = [
            self._statement(node) for node in module.graph.nodes if node.op not in ("placeholder", "get_attr")
        ]
        lines = [f"class {name}(torch.nn.Module):", f"    def __init__(self{', tensors' if path else ''}):"]
        lines += [*(f"        {line}" for line in init), "", f"    def forward({parameters}):"]
        self.classes.append("\n".join([*lines, *(f"        {line}" for line in body), ""]))

    def _tensor(self, key: str, tensor: Tensor) -> str:
        self.tensors[key] = tensor.detach().cpu()
        return f"tensors[{key!r}]"

    def _child(self, module: nn.Module, path: str) -> str:
        if isinstance(module, fx.GraphModule):
            self.add_class(module, name := f"Body_{path.replace('.', '_')}".rstrip("_"), path)
            return f"{name}(tensors)"
        if isinstance(module, State):
            arguments = [repr(module.name), self._tensor(path + "initial", module.initial), repr(module.kept)]
        else:
            arguments = [self._child(child, f"{path}{key}.") for key, child in module.named_children()]
        return f"{self._function(type(module))}({', '.join(arguments)})"

    def _function(self, function: Any) -> str:
        home, _, name = storage.name_of(function).partition(":")
        if home.partition(".")[0] != "torch":
            self.imports.add(home)
        return f"{home}.{name}".removesuffix(".default")

    def _statement(self, node: fx.Node) -> str:
        args = list(map(self._value, node.args))
        if node.op == "output":
            return f"return {args[0]}"
        if node.target in _INFIX:
            text = f" {_INFIX[node.target]} ".join(args)
        elif node.target is getattr:
            text = f"{args[0]}.{node.args[1]}"
        elif node.target is operator.getitem:
            key = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
            text = f"{args[0]}[{', '.join(map(self._index, key))}]"
        else:
            if node.op == "call_function":
                callee = self._function(node.target)
            else:
                callee = f"{args.pop(0) if node.op == 'call_method' else 'self'}.{node.target}"
            keywords = (f"{key}={self._value(value)}" for key, value in node.kwargs.items())
            text = f"{callee}({', '.join([*args, *keywords])})"
        return f"{node.name} = {text}" if node.users else text

    def _index(self, part: Any) -> str:
        if not isinstance(part, slice):
            return self._value(part)
        bounds = ("" if bound is None else self._value(bound) for bound in (part.start, part.stop, part.step))
        return ":".join(bounds).removesuffix(":")

    def _value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return f"self.{value.target}" if value.op == "get_attr" else value.name
        if isinstance(value, tuple | list):
            return f"({', '.join(map(self._value, value))}{',' * (len(value) == 1)})"
        return (
            f"float({str(value)!r})" if isinstance(value, float) and not math.isfinite(value) else repr(value)
        )
