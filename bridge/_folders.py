"""Replacing a folder whose files only make sense together."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from bridge._errors import BridgeError


@contextmanager
def staged_folder(path: Path, replaced: Collection[str]) -> Iterator[Path]:
    """Where to write the folder `path`. Of an old one, the entries that are not in `replaced` stay."""
    try:
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".bridge-") as folder:
            yield (draft := Path(folder, "new"))
            if not target.exists():
                draft.rename(target)
                return
            shutil.copytree(
                target, draft, True, lambda at, _: replaced if Path(at) == target else (), dirs_exist_ok=True
            )
            try:
                target.rename(old := Path(folder, "old"))
                draft.rename(target)
            finally:
                if not target.exists():
                    old.rename(target)
    except OSError as error:
        raise BridgeError(f"cannot write {str(path)!r}: {error.strerror or error}") from error
