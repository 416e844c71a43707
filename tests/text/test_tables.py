"""Lookup tables of SavedModels and frozen graphs, wherever their contents are kept."""

import shutil

import numpy as np
import pytest

import bridge
from tests.helpers import exported_onnx, run_onnx
from tests.text.models import check, tf

v1, lookup = tf.compat.v1, tf.lookup
WORDS = np.array(["the", "cat", "été", "a b"], object)
ASKED = np.array([*WORDS, "", "dog", "Cat", "7"], object)


def from_constants(folder):
    return lookup.StaticVocabularyTable(lookup.KeyValueTensorInitializer(WORDS, np.arange(4)), 3)


def from_asset(folder):
    (folder / "words.txt").write_bytes("\r\n".join(WORDS).encode())
    lines = lookup.TextFileIndex
    source = (str(folder / "words.txt"), tf.string, lines.WHOLE_LINE, tf.int64, lines.LINE_NUMBER)
    return lookup.StaticHashTable(lookup.TextFileInitializer(*source, value_index_offset=2), -1)


def from_columns(folder):
    (folder / "words.txt").write_text(
        "".join(f"{i * 1.5},{word},x\n" for i, word in enumerate(WORDS)), "utf-8"
    )
    source = lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, 1, tf.float32, 0, 3, ",")
    return lookup.StaticHashTable(source, -1.0)


def from_checkpoint(folder):
    table = lookup.experimental.MutableHashTable(tf.string, tf.float32, [9.0, 8.0])
    table.insert(tf.constant(WORDS), np.arange(8, dtype=np.float32).reshape(4, 2))
    return table


def module_of(table, dtype=tf.string):
    root = tf.Module()
    root.table, root.gain = table, tf.Variable(2.0)
    root.serve = tf.function(
        lambda x: tf.cast(table.lookup(x), tf.float32) * root.gain, [tf.TensorSpec([None], dtype, "x")], False
    )
    return root


@pytest.mark.parametrize("make", [from_constants, from_asset, from_columns, from_checkpoint])
def test_a_table_live_saved_and_loaded(make, tmp_path):
    root = module_of(make(tmp_path))
    tf.saved_model.save(root, str(saved := tmp_path / "saved"), root.serve)
    for source in (root.serve, tf.saved_model.load(str(saved))):
        check(bridge.to_torch(source), root.serve, ASKED)
    (tmp_path / "words.txt").unlink(missing_ok=True)
    check(module := bridge.to_torch(saved), root.serve, ASKED)
    assert bridge.verify(saved, module).ok


def tf1_model(folder, make):
    """Saved, and frozen. The last result is what it makes of `ASKED`."""
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.string, [None], "x")
        weights = v1.get_variable("weights", initializer=np.arange(20, dtype=np.float32).reshape(10, 2))
        y = tf.gather(weights, make().lookup(x), name="y")
        session.run([v1.global_variables_initializer(), start := v1.tables_initializer()])
        v1.saved_model.simple_save(session, str(folder / "saved"), {"x": x}, {"y": y}, start)
        frozen = v1.graph_util.convert_variables_to_constants(session, session.graph_def, ["y", start.name])
        (folder / "frozen.pb").write_bytes(frozen.SerializeToString())
        return session.run(y, {x: ASKED})


@pytest.mark.parametrize("in_file", [False, True])
def test_a_table_of_tf1_saved_and_frozen(in_file, tmp_path):
    from tensorflow.python.ops import lookup_ops

    (words := tmp_path / "words.txt").write_text("\n".join(WORDS) + "\n", "utf-8")
    make = lookup_ops.index_table_from_file if in_file else lookup_ops.index_table_from_tensor
    expected = tf1_model(tmp_path, lambda: make(str(words) if in_file else WORDS, num_oov_buckets=4))
    for path in (tmp_path / "saved", tmp_path / "frozen.pb"):
        check(module := bridge.to_torch(path), lambda _: expected, ASKED)
        assert len(list(module.parameters())) == 1 and bridge.verify(path, module).ok
    if in_file:
        (tmp_path / "elsewhere").mkdir()
        with pytest.raises(bridge.BridgeError, match=r"words\.txt' is not inside the model's folder"):
            bridge.to_torch(shutil.copy(tmp_path / "frozen.pb", tmp_path / "elsewhere"))
        with pytest.raises(bridge.BridgeError, match="pass the model by its path"):
            bridge.to_torch((tmp_path / "frozen.pb").read_bytes())


def test_an_asset_must_be_whole_and_inside_the_folder(tmp_path):
    root = module_of(from_columns(tmp_path))
    tf.saved_model.save(root, str(saved := tmp_path / "saved"), root.serve)
    asset = saved / "assets" / "words.txt"
    for text, cause in [("0,a\n1,b\n", "fewer than 3 lines"), ("0,a\n1\n2,c", "lacks a column")]:
        asset.write_text(text)
        with pytest.raises(bridge.BridgeError, match=rf"HashTableV2 at .*'words\.txt' .*{cause}"):
            bridge.to_torch(saved)
    asset.unlink()
    with pytest.raises(bridge.BridgeError, match="is not inside the model's folder"):
        bridge.to_torch(saved)
    asset.symlink_to(tmp_path / "words.txt")  # as in a download cache
    check(bridge.to_torch(saved), root.serve, ASKED)


def test_a_table_that_a_call_changes_is_refused():
    table = lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def count(x):
        table.insert(x, table.lookup(x) + 1)
        return table.lookup(x)

    with pytest.raises(bridge.BridgeError, match="changes it as the model runs"):
        bridge.to_torch(tf.function(count, [tf.TensorSpec([2], tf.int64)], False))


@pytest.mark.parametrize("count, spread, dtype", [(1, 5, "int64"), (50, 99, "int32"), (37, 2**62, "int64")])
def test_an_integer_table_is_tensors_throughout(count, spread, dtype):
    random, limits = np.random.default_rng(count), np.iinfo(dtype)
    keys = random.permutation(np.unique(random.integers(-spread, spread, count, dtype)))
    table = lookup.StaticHashTable(
        lookup.KeyValueTensorInitializer(keys, np.arange(len(keys), dtype="int32")), -1
    )
    x = np.concatenate([keys, keys - 1, keys + 1, np.array([limits.min, limits.max], dtype)])
    check(module := bridge.to_torch((root := module_of(table, dtype)).serve), root.serve, x)
    np.testing.assert_array_equal(run_onnx(exported_onnx(module), x)[0], root.serve(x))
    np.testing.assert_array_equal(bridge.compile(module)(x), root.serve(x))
    assert list(module.state_dict()) == ["Variable"]
    with pytest.raises(bridge.BridgeError, match=r"only a module .* with text inputs"):
        bridge.tokenizer(module)


def test_an_unknown_integer_goes_to_the_bucket_of_its_digits():
    table = lookup.StaticVocabularyTable(
        lookup.KeyValueTensorInitializer(np.int64([5, 9]), np.int64([0, 1])), 2**61 - 1
    )
    serve = tf.function(table.lookup, [tf.TensorSpec([None], tf.int64)], False)
    edges = [sign * (10**n + d) for n in range(19) for d in (-1, 0, 8) for sign in (1, -1)]
    x = np.int64(
        [*edges, -(2**63), 2**63 - 1, *np.random.default_rng(0).integers(2**63, size=63) >> np.arange(63)]
    )
    np.testing.assert_array_equal((module := bridge.to_torch(serve))(x), serve(x))
    np.testing.assert_array_equal(run_onnx(exported_onnx(module), x)[0], serve(x))


def test_a_table_inside_a_loop():
    table = lookup.StaticHashTable(lookup.KeyValueTensorInitializer([1, 2, 3], [2, 3, 1]), 1)
    walk = tf.function(
        lambda x: tf.scan(lambda a, b: table.lookup(a + b), x), [tf.TensorSpec([None], tf.int32)], False
    )
    check(bridge.to_torch(walk), walk, np.array([1, 0, 2, 1, -1], np.int32))
