"""Names a fused layer as its source does, for `state_dict()` and for findings."""

import re
from itertools import takewhile

from bridge._passes.recognition.steps import Step

# Parts of a name that a framework or a converter adds, and that say nothing about the layer.
_PLUMBING = re.compile(
    r"(?i)(read(variableop)?|resource|matmul|transpose|identity|strided_slice|while|\w*partitionedcall"
    r"|arith|tfl)[_\d]*"
)


def layer_name(step: Step) -> str:
    return "/".join(_weights_folder(step) or _folder(step.output.label)) or step.layer.kind


def place_of(step: Step) -> str:
    """The name of the cell's last node, unless only its weights say which layer it is."""
    label, folder = step.output.label, _weights_folder(step)
    return "/".join(folder) if folder and not _folder(label) else label


def _weights_folder(step: Step) -> list[str]:
    folders = [_folder(getattr(block.value, "name", "")) for (block,) in dict(step.layer.matrices)["w_hh"]]
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))]


def _folder(name: str) -> list[str]:
    """The path to a node or a weight. TFLite joins the names of all that it merged with semicolons."""
    folders = []
    for path in name.split(";"):
        parts = path.removesuffix(":0").split("/" if "/" in path else ".")
        while parts and _PLUMBING.fullmatch(parts[-1]):
            parts.pop()
        folders.append([part for part in parts[:-1] if not _PLUMBING.fullmatch(part)])
    return next(filter(None, folders), [])
