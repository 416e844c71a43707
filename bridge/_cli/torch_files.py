"""PyTorch's own formats: an exported program, and a folder of source. Loading either runs code."""

import inspect
import operator
import runpy
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from bridge._errors import BridgeError
from bridge._runtime.module import ConvertedModule
from bridge._runtime.source import TENSORS
from bridge._verify.torch_runner import Torch

CLASS_NAME = "Model"


def save_program(module: ConvertedModule, example: Sequence[Tensor], path: Path) -> None:
    """`example` has a tensor for each input, explicit state included."""
    # A size that the graph itself fixes cannot stay dynamic, and AUTO lets torch find those.
    dynamic = [
        {
            axis: torch.export.Dim.AUTO
            for axis in range(x.ndim)
            if not port.dims or not isinstance(port.dims[axis], int)
        }
        for port, x in zip(module.current_signature().inputs, example, strict=True)
    ]
    try:
        program = torch.export.export(module, tuple(example), dynamic_shapes=tuple(dynamic))
        _spell_out_sums(program.graph_module)
        with path.open("wb") as file:
            torch.export.save(program, file)
    except (BridgeError, OSError):
        raise
    except Exception as error:  # torch's many export errors share no base class
        cause = str(error).strip().partition("\n")[0][:400]
        raise BridgeError(
            f"torch.export failed: {cause}; fix the sizes with shapes=, or write a folder"
        ) from error


def _spell_out_sums(root: nn.Module) -> None:
    """torch traces some sums of sizes as `sym_sum`, and then cannot save that."""
    for module in (part for part in root.modules() if isinstance(part, fx.GraphModule)):
        for node in module.graph.find_nodes(op="call_function", target=torch.sym_sum):
            total, *middle, last = node.args[0]
            for term in middle:
                value = sum(x.meta["val"] if isinstance(x, fx.Node) else x for x in (total, term))
                with module.graph.inserting_before(node):
                    total = module.graph.call_function(operator.add, (total, term))
                total.meta = node.meta | {"val": value}
            node.target, node.args = operator.add, (total, last)
        module.recompile()


def opened(path: Path) -> Torch:
    module = load(path)
    return Torch(module, len(inspect.signature(module.forward).parameters))


def check_replaceable(folder: Path) -> None:
    """A source folder's files have common names, and must not replace a package of the user's own."""
    for name in ("__init__.py", "module.py"):
        if (folder / name).exists() and not (folder / TENSORS).exists():
            raise BridgeError(f"{str(folder / name)!r} would be overwritten; name a new folder")


def load(path: Path) -> nn.Module:
    if not path.is_dir():
        with path.open("rb") as file:
            return torch.export.load(file).module()
    classes = runpy.run_path(str(path / "module.py")).values()
    *_, outermost = (x for x in classes if isinstance(x, type) and issubclass(x, nn.Module))
    return outermost()
