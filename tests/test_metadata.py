"""What applications read from a file beside its graph survives a round trip."""

import copy
import io
import pickle
import zipfile

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers.table import Table

import bridge
from bridge._builder.formats.tflite_metadata import MOST_BYTES
from tests.helpers import assert_same
from tests.onnx_models import parse
from tests.tflite.lstms import Variant, sequence_lstm
from tests.tflite.models import Graph, LiteRT, new_model, normal, options, unpacked

PROPERTIES = {"sample_rate": "16000", "vocabulary": "\0 a\nß 字", "empty": "", "odd": "bridge-base64:?"}
FILES = {"labels.txt": "yes\nnö\n".encode(), "../tokens/model.bin": bytes(range(256))}


def edited(module):
    """A call that bridge did not write, which makes the exporters trace the module."""
    (output,) = module.graph.find_nodes(op="output")
    last = output.all_input_nodes[0]
    with module.graph.inserting_before(output):
        output.replace_input_with(last, module.graph.call_method("fliplr", (last,)))
    module.recompile()
    return module


JOURNEYS = pytest.mark.parametrize(
    "journey",
    [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), bridge.quantize, edited],
    ids=["direct", "copied", "pickled", "quantised", "traced"],
)


def onnx_source():
    model = parse("g (float[2, 3] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=normal(3, 4))
    onnx.helper.set_model_props(model, PROPERTIES | {"onnx.infer": "onnxruntime.quant"})
    model.doc_string, model.model_version, model.domain = "Spots keywords.", 7, "org.example"
    model.graph.doc_string = "The encoder."
    return model


def description(inputs, outputs):
    """TFLITE_METADATA with a name, a licence, a table for each tensor, and a tokeniser of the inputs."""
    b = flatbuffers.Builder()

    def built(x):
        if isinstance(x, str):
            return b.CreateString(x)
        if isinstance(x, list):
            parts = list(map(built, x))
            b.StartVector(4, len(parts), 4)
            for part in reversed(parts):
                b.PrependUOffsetTRelative(part)
            return b.EndVector()
        parts = {slot: built(value) for slot, value in x.items()}
        b.StartObject(10)
        for slot, part in parts.items():
            b.PrependUOffsetTRelativeSlot(slot, part, 0)
        return b.EndObject()

    graph = {2: [{0: name} for name in inputs], 3: [{0: name} for name in outputs], 5: [{}]}
    b.Finish(built({0: "spotter", 3: [graph], 5: "MIT"}), b"M001")
    return bytes(b.Output())


def described(data):
    def text(table, slot):
        return table.String(table.Pos + at).decode() if (at := table.Offset(4 + 2 * slot)) else None

    def tables(table, slot):
        count = table.VectorLen(at) if (at := table.Offset(4 + 2 * slot)) else 0
        return [Table(data, table.Indirect(table.Vector(at) + 4 * i)) for i in range(count)]

    root = Table(data, Table(data, 0).Indirect(0))
    (graph,) = tables(root, 3)
    assert (data[4:8], text(root, 0), text(root, 5)) == (b"M001", "spotter", "MIT")
    return *([text(x, 0) for x in tables(graph, slot)] for slot in (2, 3)), bool(tables(graph, 5))


def signature(key, inputs, outputs, graph=0):
    ports = ([schema.TensorMapT(name, x.index) for name, x in side.items()] for side in (inputs, outputs))
    return schema.SignatureDefT(*ports, key, graph)


def packed(graph, entries, files=FILES, method=zipfile.ZIP_DEFLATED):
    model = graph.model
    model.metadata = [schema.MetadataT(name, len(model.buffers) + i) for i, name in enumerate(entries)]
    model.buffers += [schema.BufferT(data=np.frombuffer(data, np.uint8)) for data in entries.values()]
    with zipfile.ZipFile(file := io.BytesIO(graph.pack()), "a", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


ENTRIES = {"TFLITE_METADATA": description(["sound"], ["logits", "odds"]), "rate": b"16000"}


def tflite_source(entries=ENTRIES, **arguments):
    graph = new_model()
    x, hidden = graph.input(shape=(2, 3), name="call_audio:0"), graph.tensor(shape=(2, 4), name="hidden")
    graph.op("FULLY_CONNECTED", [x, normal(4, 3), None], options("FullyConnected"), hidden)
    a, b = (graph.op(op, [hidden], out=graph.tensor(name=f"Call:{op}")) for op in ("NEG", "EXP"))
    other = graph.returns(a, b).subgraph()
    other.returns(z := other.op("NEG", [y := other.input(shape=(3,))]))
    graph.model.description = "Spots keywords."
    graph.model.signatureDefs = [
        signature("spot", {"audio": x}, {"score": a, "odds": b}),
        signature("alias", {"x": x}, {"y": a, "z": b}),
        signature("negate", {"value": y}, {"negated": z}, graph=1),
    ]
    stale = dict.fromkeys(("min_runtime_version", "OfflineMemoryAllocation"), b"1.5.0")
    return packed(graph, entries | stale, **arguments)


def entries_of(content):
    model = unpacked(content)
    return {item.name.decode(): bytes(model.buffers[item.buffer].data) for item in model.metadata or ()}


def files_of(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
        return {name: archive.read(name) for name in archive.namelist()}


def signatures_of(content):
    return LiteRT(content).interpreter.get_signature_list()


@JOURNEYS
def test_onnx_round_trip(journey):
    model = bridge.to_onnx(journey(bridge.to_torch(onnx_source())), normal(2, 3))
    meta = onnxruntime.InferenceSession(model.SerializeToString()).get_modelmeta()
    assert meta.custom_metadata_map == PROPERTIES
    assert (meta.description, meta.version, meta.domain) == ("Spots keywords.", 7, "org.example")
    assert (meta.graph_name, meta.graph_description) == ("g", "The encoder.")


@JOURNEYS
def test_tflite_round_trip(journey):
    source, x = tflite_source(), normal(2, 3)
    content = bridge.to_tflite(journey(bridge.to_torch(source)), x)
    assert (entries_of(content), files_of(content)) == (ENTRIES, FILES)
    assert unpacked(content).description == b"Spots keywords."
    assert signatures_of(content) == {key: signatures_of(source)[key] for key in ("spot", "alias")}
    ours, theirs = (LiteRT(c).interpreter.get_signature_runner("spot")(audio=x) for c in (content, source))
    assert_same(
        [np.log(ours["odds"])], [np.log(theirs["odds"])], atol=0.03 if journey is bridge.quantize else 1e-5
    )


def test_a_chosen_signature_keeps_its_key():
    content = bridge.to_tflite(bridge.to_torch(tflite_source(), signature="negate"))
    assert signatures_of(content) == {"negate": {"inputs": ["value"], "outputs": ["negated"]}}
    assert files_of(content) == FILES
    assert entries_of(content)["TFLITE_METADATA"] != ENTRIES["TFLITE_METADATA"]


def test_from_onnx_to_tflite_and_back():
    content = bridge.to_tflite(bridge.to_torch(onnx_source()))
    assert entries_of(content) == {key: value.encode() for key, value in PROPERTIES.items()}
    model = bridge.to_onnx(bridge.to_torch(content))
    assert ({p.key: p.value for p in model.metadata_props}, model.doc_string) == (
        PROPERTIES,
        "Spots keywords.",
    )


def test_from_tflite_to_onnx_and_back():
    model = bridge.to_onnx(bridge.to_torch(tflite_source()))
    properties = {p.key: p.value for p in model.metadata_props}
    assert (properties["rate"], properties["associated_file:labels.txt"]) == ("16000", "yes\nnö\n")
    content = bridge.to_tflite(bridge.to_torch(model))
    assert (entries_of(content), files_of(content)) == (ENTRIES, FILES)
    cut = bridge.to_tflite(bridge.to_torch(model, outputs=["Call:EXP"]))
    assert list(entries_of(cut)) == ["rate"]


@pytest.mark.parametrize(
    ("cut", "names", "expected"),
    [
        (
            {"outputs": ["Call:EXP", "hidden"]},
            (["audio"], ["hidden", "odds"]),
            (["sound"], ["odds", None], True),
        ),
        ({"inputs": ["hidden"]}, (["hidden"], ["odds", "score"]), ([None], ["logits", "odds"], False)),
    ],
)
def test_a_cut_keeps_what_still_holds(cut, names, expected):
    content = bridge.to_tflite(bridge.to_torch(tflite_source(), **cut))
    assert tuple(map(sorted, signatures_of(content)["spot"].values())) == names
    assert (described(entries_of(content)["TFLITE_METADATA"]), files_of(content)) == (expected, FILES)


@pytest.mark.parametrize("state", ["keep", "reset", "explicit"])
def test_explicit_state_adds_ports_that_nothing_describes(state):
    (graph := Graph(schema.ModelT(subgraphs=[]))).model = unpacked(sequence_lstm(Variant()))
    source = packed(graph, {"TFLITE_METADATA": description(["sound"], ["logits"])})
    content, added = (
        bridge.to_tflite(bridge.to_torch(source, state=state)),
        [None] * 2 * (state == "explicit"),
    )
    assert described(entries_of(content)["TFLITE_METADATA"]) == (["sound", *added], ["logits", *added], True)


def test_a_damaged_description_is_only_dropped_by_a_cut():
    whole, generator, dropped = ENTRIES["TFLITE_METADATA"], np.random.default_rng(0), 0
    for _ in range(20):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[generator.integers(0, len(whole), 4)] = 255
        source = tflite_source({"TFLITE_METADATA": damaged.tobytes()})
        dropped += not entries_of(bridge.to_tflite(bridge.to_torch(source, outputs=["hidden"])))
        assert entries_of(bridge.to_tflite(bridge.to_torch(source))) == {"TFLITE_METADATA": damaged.tobytes()}
    assert dropped


def test_packed_files_are_bounded():
    source = tflite_source(files={"a": b"x" * 1000})
    size = source.rindex(b"PK\x01\x02") + 24  # where the directory declares it
    for declared, cause in ((MOST_BYTES, "take more than"), (10, "'a' is damaged")):
        with pytest.raises(bridge.BridgeError, match=cause):
            bridge.to_torch(source[:size] + declared.to_bytes(4, "little") + source[size + 4 :])
    with pytest.raises(bridge.BridgeError, match="neither stored nor deflated"):
        bridge.to_torch(tflite_source(method=zipfile.ZIP_BZIP2))


def test_a_module_stored_without_metadata_exports():
    restore, (kind, fields, graph) = bridge.to_torch(tflite_source()).__reduce__()
    del fields["_source_metadata"]
    content = bridge.to_tflite(copy.deepcopy(restore(kind, fields, graph)))
    assert (list(signatures_of(content)), entries_of(content)) == (["serving_default"], {})
