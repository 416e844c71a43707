"""What a source file tells applications beside its graph, kept for the files that a module exports to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bridge._runtime.tokenizer import Tokenizer

FILE_PREFIX = "associated_file:"  # of an entry that TFLite packs behind the flatbuffer
TFLITE_METADATA = "TFLITE_METADATA"  # the entry that describes each input and output, by position


@dataclass(frozen=True)
class Metadata:
    """Pickles hold its fields by name, so each needs a default."""

    entries: Mapping[str, bytes] = field(default_factory=dict)
    description: str = ""
    # Only ONNX has a place for these.
    model_version: int = 0
    domain: str = ""
    graph_name: str = ""
    graph_description: str = ""
    # By signature key, for the inputs and then the outputs: the module's name for each of the signature's.
    signatures: Mapping[str, tuple[Mapping[str, str], ...]] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None  # of a source that takes text, whose program starts at the ids
