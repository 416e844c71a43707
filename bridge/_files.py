"""The files that a model names, writes that leave the old file whole if they fail, and the user's cache."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bridge._errors import BridgeError

_MOST_CACHED = 1024  # files of one kind
_SEAL_BYTES = 32


def file_inside(folder: Path, name: str, role: str) -> Path:
    """The file that a model in `folder` names, with either system's separators.

    The name must stay inside the folder. A link there is followed, because download caches are made of them.
    """
    folder = folder.resolve()
    path = Path(os.path.normpath(folder / name.replace("\\", "/")))
    if not path.is_relative_to(folder):
        raise BridgeError(f"its {role} {name!r} leaves the model's folder")
    if not os.path.isfile(path):
        raise BridgeError(f"its {role} {name!r} is missing")
    return path


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Where to write the file or folder `path`. On success it moves into place, after any beside it."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".bridge-") as folder:
            yield (draft := Path(folder, path.name))
            for file in sorted(filter(Path.is_file, draft.parent.rglob("*")), key=draft.__eq__):
                (target := path.parent / file.relative_to(draft.parent)).parent.mkdir(exist_ok=True)
                os.replace(file, target)
    except OSError as error:
        raise BridgeError(f"cannot write {str(path)!r}: {error.strerror}") from error


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key before. A cache that is missing, read-only or damaged costs only time.

    Each entry is a file of its own, moved into place whole, so that processes need no lock.
    """
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bridge", kind)
    path = folder / hashlib.sha256(key.encode()).hexdigest()

    def sealed(content: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + content).digest() + content

    with suppress(OSError):
        if (stored := path.read_bytes()) == sealed(stored[_SEAL_BYTES:]):
            return stored[_SEAL_BYTES:]
    content = make()
    with suppress(OSError, BridgeError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with staged(path) as draft:
            draft.write_bytes(sealed(content))
        for oldest in sorted(filter(Path.is_file, folder.iterdir()), key=os.path.getmtime)[:-_MOST_CACHED]:
            oldest.unlink()
    return content
