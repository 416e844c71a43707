"""The vocabularies that a `.keras` file keeps as text files."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from bridge._errors import BridgeError

_FILE = "vocabulary.txt"


def among(names: Iterable[str]) -> list[str]:
    """The vocabularies among an archive's entries. Their folders have plain names, so none leads outside."""
    return [name for name in names if re.fullmatch(r"assets[/\\](\w[\w -]*[/\\])*vocabulary\.txt", name)]


def in_folder(folder: Path) -> list[str]:
    found = (path for path in folder.glob(f"assets/**/{_FILE}") if path.is_file())
    return among(path.relative_to(folder).as_posix() for path in found)


def read_as_written() -> AbstractContextManager[Any]:
    """Keras 3 also ends a line at characters such as U+0085, which shifts the id of every later word."""
    return patch("keras.src.layers.preprocessing.index_lookup.IndexLookup.load_assets", _load)


def _load(layer: Any, folder: str | None) -> None:
    if layer.input_vocabulary is not None:
        return
    if folder is None or not (path := Path(folder, _FILE)).is_file():
        raise BridgeError(f"it lacks the {_FILE} of layer {layer.name!r}")
    words: list[Any] = path.read_text(encoding="utf-8").rstrip("\n").split("\n")
    if (size := layer._frozen_vocab_size) not in (None, len(words)):
        raise BridgeError(f"the {_FILE} of layer {layer.name!r} had {size} words, and has {len(words)} lines")
    weights = layer.idf_weights_const.numpy() if layer.output_mode == "tf_idf" else None
    layer.set_vocabulary(words if layer.vocabulary_dtype == "string" else list(map(int, words)), weights)
