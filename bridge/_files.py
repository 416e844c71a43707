"""Writing files so that a failure leaves the old ones whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bridge._errors import BridgeError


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
