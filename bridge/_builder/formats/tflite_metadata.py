"""Metadata as a TFLite file holds it: named buffers, and a zip archive behind the flatbuffer."""

import io
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence

import flatbuffers
from flatbuffers.table import Table

from bridge._errors import BridgeError
from bridge._runtime.metadata import FILE_PREFIX, TFLITE_METADATA

MOST_BYTES = 1 << 28
# These tell of the source's own ops, tensors or converter.
_STALE = {"min_runtime_version", "CONVERSION_METADATA", "OfflineMemoryAllocation", "COMPRESSION_METADATA"}
_STALE |= {"model_control_dependencies", "buffer_location", "debug_metadata"}
_STALE |= {"keep_stablehlo_constant", "use_stablehlo_tensor"}
# Fields of TFLITE_METADATA. For inputs and outputs: each tensor's table, then what concerns them together.
_IDENTIFIER, _SUBGRAPHS, _SIDES = b"M001", 3, ((2, 5, 7), (3, 6, 8))


def read(buffers: Mapping[str, memoryview], content: bytes) -> dict[str, bytes]:
    """The named buffers that stay true of a converted model, and the files packed in `content`."""
    kept = {name: data for name, data in buffers.items() if name not in _STALE}
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except zipfile.BadZipFile:
        archive = zipfile.ZipFile(io.BytesIO(), "w")  # an empty one
    with archive:
        members = archive.infolist()
        if sum(map(len, kept.values())) + sum(member.file_size for member in members) > MOST_BYTES:
            raise BridgeError(f"its metadata and packed files take more than {MOST_BYTES:,} bytes")
        files = {FILE_PREFIX + member.filename: _unzipped(archive, member) for member in members}
    return {name: bytes(data) for name, data in kept.items()} | files


def _unzipped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Only for these two methods does a read stop at the size that the archive declares."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BridgeError(f"its packed file {member.filename!r} is neither stored nor deflated")
    try:
        with archive.open(member) as file:
            return file.read(member.file_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BridgeError(f"its packed file {member.filename!r} is damaged or encrypted") from error


def with_files(content: bytes, entries: Mapping[str, bytes]) -> bytes:
    """They are not compressed, because TFLite's libraries read them where they lie."""
    if not (names := [name for name in entries if name.startswith(FILE_PREFIX)]):
        return content
    (file := io.BytesIO()).write(content)
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name.removeprefix(FILE_PREFIX)), entries[name])
    return file.getvalue()


def refitted(entries: Mapping[str, bytes], subgraph: int, *sides: Sequence[int | None]) -> dict[str, bytes]:
    """`entries` for a model whose inputs and outputs were at these positions in that subgraph, or are new."""
    fitted = dict(entries)
    if (data := fitted.get(TFLITE_METADATA)) is not None:
        try:
            fitted[TFLITE_METADATA] = _refitted(data, subgraph, sides)
        except (struct.error, TypeError, ValueError):  # nothing in it can be known to hold
            del fitted[TFLITE_METADATA]
    return fitted


def _refitted(data: bytes, subgraph: int, sides: Sequence[Sequence[int | None]]) -> bytes:
    """New tables for the model and the subgraph, which point into the old bytes for all else."""
    if data[4:8] != _IDENTIFIER:
        raise ValueError("it has another schema")
    builder = flatbuffers.Builder()
    builder.Prep(16, len(data))
    start = builder.CreateByteVector(data) - 4  # a builder's offsets count back from the end

    def fields(offset: int) -> dict[int, int]:
        """In these two tables, every field is an offset."""
        old = Table(data, start - offset)
        places = {slot: old.Offset(4 + 2 * slot) for slot in range(16)}
        return {slot: target(old.Pos + place) for slot, place in places.items() if place}

    def target(position: int) -> int:
        if (found := Table(data, 0).Indirect(position)) >= len(data):
            raise ValueError("an offset is out of range")
        return start - found

    def items(offset: int | None) -> list[int]:
        count = 0 if offset is None else struct.unpack_from("<I", data, first := start - offset)[0]
        return [target(first + 4 + 4 * i) for i in range(count)]

    def table(offsets: Mapping[int, int]) -> int:
        builder.StartObject(max(offsets, default=0) + 1)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return builder.EndObject()

    def vector(offsets: Sequence[int]) -> int:
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    model = fields(target(0))
    for graph in map(fields, items(model.pop(_SUBGRAPHS, None))[subgraph : subgraph + 1]):
        for (each, *together), positions in zip(_SIDES, sides, strict=True):
            if old := dict[int | None, int](enumerate(items(graph.get(each)))):
                graph[each] = vector([old.get(position) or table({}) for position in positions])
            if old.keys() - set(positions):
                graph = {slot: offset for slot, offset in graph.items() if slot not in together}
        model[_SUBGRAPHS] = vector([table(graph)])
    builder.Finish(table(model), _IDENTIFIER)
    return bytes(builder.Output())
