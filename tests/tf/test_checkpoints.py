"""TensorFlow 1's checkpoints: a training graph in `.meta`, and its variables beside it."""

import re
import shutil

import numpy as np
import pytest

import bridge
from tests.cli.test_commands import run
from tests.helpers import assert_same, outputs_of
from tests.tf.formats import X, check_whole, checkpoint, dense, lstm
from tests.tf.models import floats, normal, tf, v1

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated:UserWarning")
ROWS = X[:, 0]


def classify(logits, labels):
    scores = tf.nn.softmax(logits, name="scores")
    tf.reduce_mean(tf.cast(tf.equal(tf.argmax(scores, 1), tf.argmax(labels, 1)), tf.float32), name="accuracy")
    loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(labels, logits))
    v1.summary.histogram("logits", logits)
    v1.train.AdamOptimizer().minimize(loss, v1.train.get_or_create_global_step())


def regress(y, labels):
    v1.train.MomentumOptimizer(0.1, 0.9).minimize(tf.reduce_mean(tf.square(y - labels)))


def small(size=2, name="y"):
    regress(dense(floats(None, 3), name, size), floats(None, size, name="labels"))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    prefix, session = checkpoint(small, tmp_path_factory.mktemp("checkpoint"))
    return prefix, session.run("y:0", {"x:0": ROWS})


@pytest.fixture
def prefix(written, tmp_path):
    """A copy, whose `checkpoint` file still has the original's path."""
    return shutil.copytree(written[0].parent, tmp_path / "run [1]") / written[0].name


def test_a_trained_classifier(tmp_path):
    def build():
        classify(dense(lstm(floats(None, None, 3)), "logits"), floats(None, 2, name="labels"))

    prefix, session = checkpoint(build, tmp_path)
    check_whole(module := bridge.to_torch(prefix), X, session.run("scores:0", {"x:0": X}))
    assert not any("Adam" in key or "global_step" in key for key in module.state_dict())
    assert "Compared with TensorFlow" in run("convert", tmp_path, tmp_path / "out.onnx", "--output", "logits")


def test_any_of_its_names_will_do(written, prefix):
    for path in (prefix, prefix.parent, *prefix.parent.iterdir()):
        assert_same(outputs_of(bridge.to_torch(path), ROWS), [written[1]])


def test_a_graph_that_is_stored_apart(written, prefix):
    meta = v1.MetaGraphDef.FromString((path := prefix.with_name(f"{prefix.name}.meta")).read_bytes())
    path = path.rename(path.with_name("first.meta"))
    text = tf.io.write_graph(meta.graph_def, str(prefix.parent.parent), "graph.pbtxt")
    for source, weights in (
        (prefix, None),
        (path, prefix),
        (path.read_bytes(), prefix),
        (text, prefix.parent),
    ):
        assert_same(outputs_of(module := bridge.to_torch(source, weights=weights), ROWS), [written[1]])
        assert [x.requires_grad for x in module.parameters()] == [True, True]
    with pytest.raises(bridge.BridgeError, match=r"'first.index' is missing.*weights="):
        bridge.to_torch(path)


def test_a_folder_means_its_latest_checkpoint(written, prefix):
    for file in list(prefix.parent.glob("model.*")):
        file.with_name(file.name.replace("-7", "-9")).write_bytes(b"unfinished")
    (record := prefix.with_name("checkpoint")).write_text(r'model_checkpoint_path: "C:\\me\\model.ckpt-7"')
    assert_same(outputs_of(bridge.to_torch(prefix.parent), ROWS), [written[1]])
    record.write_text('model_checkpoint_path: "model.ck')
    with pytest.raises(bridge.BridgeError, match="checkpoint': it is damaged or cut short"):
        bridge.to_torch(prefix.parent)
    record.unlink()
    with pytest.raises(bridge.BridgeError, match=r"several checkpoints.*'model.ckpt-7', 'model.ckpt-9'"):
        bridge.to_torch(prefix.parent)


@pytest.mark.parametrize("options", [{"write_version": 1}, {"sharded": True}], ids=str)
def test_other_savers(options, written, tmp_path):
    assert_same(outputs_of(bridge.to_torch(checkpoint(small, tmp_path, **options)[0]), ROWS), [written[1]])


@pytest.mark.parametrize(
    "batches",
    [
        lambda: v1.train.batch([tf.random.normal([3]), tf.random.normal([2])], 2),
        lambda: v1.data.make_initializable_iterator(
            v1.data.Dataset.from_tensor_slices((ROWS, normal(2, 2))).batch(2)
        ).get_next(),
    ],
    ids=["queue", "dataset"],
)
def test_an_input_pipeline_is_cut_away(batches, tmp_path):
    def build():
        x, labels = batches()
        classify(dense(x, "logits", resource=True), labels)

    prefix, session = checkpoint(build, tmp_path)
    (port,) = (module := bridge.to_torch(prefix)).current_signature().inputs
    assert port.dims[1:] == (3,)
    assert_same(outputs_of(module, ROWS), [session.run("scores:0", {port.name: ROWS})])


def test_switches_for_training_stay_inputs(tmp_path):
    def build():
        keep, trains = v1.placeholder(tf.float32, name="keep"), v1.placeholder(tf.bool, name="trains")
        x = v1.nn.dropout(floats(None, 3), keep_prob=keep)
        regress(
            dense(tf.cond(trains, lambda: tf.nn.dropout(x, 0.5), lambda: x), "y"), floats(None, 2, name="t")
        )

    prefix, session = checkpoint(build, tmp_path)
    expected = session.run("y:0", {"x:0": ROWS, "keep:0": 1, "trains:0": False})
    module = bridge.to_torch(prefix)
    assert_same([module(x=ROWS, keep=np.float32(1), trains=np.False_).detach()], [expected])
    assert bridge.verify(prefix, module).ok


def two_heads():
    h = dense(floats(None, 3), "hidden")
    regress(tf.concat([dense(h, "left"), dense(h, "right")], 0), floats(None, 2, name="labels"))
    tf.identity(h, "features")


def own_input_as_labels():
    regress(dense(x := floats(None, 3), "copy", 3), x)


@pytest.mark.parametrize(
    ("build", "likely"), [(two_heads, "features left right"), (own_input_as_labels, "copy")]
)
def test_unclear_outputs_are_listed(build, likely, tmp_path):
    with pytest.raises(bridge.BridgeError, match="outputs=; the likely ones") as caught:
        bridge.to_torch(checkpoint(build, tmp_path)[0])
    listed = re.findall(r"'([^']*)'", str(caught.value).rpartition("[")[2])
    assert set(likely.split()) <= set(listed) and len(listed) <= 4


@pytest.mark.parametrize("ending", ["meta", "index", "data-00000-of-00001"])
def test_a_file_that_is_missing_or_cut_short(ending, prefix):
    path = prefix.with_name(f"{prefix.name}.{ending}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 8])
    with pytest.raises(bridge.BridgeError, match=f"{path.name}.*cut short"):
        bridge.to_torch(prefix)
    path.unlink()
    with pytest.raises(bridge.BridgeError, match=f"{path.name}' is missing"):
        bridge.to_torch(prefix)


@pytest.mark.parametrize(
    ("other", "cause"),
    [(lambda: small(size=4), r"'y/\w+' as .*4\], and"), (lambda: small(name="z"), "lacks 'y/")],
)
def test_a_checkpoint_of_another_graph(other, cause, written, tmp_path):
    with pytest.raises(bridge.BridgeError, match=f"{tmp_path.name}.*does not fit the graph.*{cause}"):
        bridge.to_torch(written[0], weights=checkpoint(other, tmp_path)[0])
