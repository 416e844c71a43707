"""Sources that run in LiteRT and in TensorFlow."""

import pytest

import bridge
from tests.bad_input.models import FILES, W, keras_model, write_saved_model
from tests.onnx_models import normal, parse


@pytest.mark.parametrize("format", [*FILES, "saved_model"])
def test_each_format_passes_and_then_fails(format, tmp_path):
    FILES.get(format, write_saved_model)(path := tmp_path / "model")
    path = path.rename(tmp_path / "model [v2]")
    module = bridge.to_torch(path)
    assert bridge.verify(path, module).ok
    next(module.parameters()).data *= 1.01
    report = bridge.verify(path, module)
    assert not report.ok
    assert format == "saved_model" or report.first_mismatch not in report.errors  # the product, before tanh


@pytest.mark.parametrize("compute", ["float", "int8"])
def test_hybrid_weights_are_held_against_the_same_arithmetic(compute):
    pytest.importorskip("ai_edge_litert")
    from tests.tflite.models import int8_weights, new_model, options

    g, (values, scales) = new_model(), int8_weights(normal(8, 16))
    operands = [g.input(shape=(None, 16)), g.constant(values, **scales), None]
    source = g.returns(g.op("FULLY_CONNECTED", operands, options("FullyConnected"))).pack()
    module = bridge.to_torch(source, compute=compute)
    report = bridge.verify(source, module)
    assert report.ok and max(report.errors.values()) < 1e-4
    assert bridge.verify(source, bridge.to_onnx(module)).ok
    module.register_forward_hook(lambda _, inputs, y: y * (1.001 if compute == "float" else 1.1))
    assert not bridge.verify(source, module).ok


def test_an_integer_lstm_on_inputs_that_saturate_its_sums():
    pytest.importorskip("ai_edge_litert")
    from tests.tflite.lstms import Variant, integer_lstm

    module = bridge.to_torch(source := integer_lstm(Variant(peephole=True)))
    assert bridge.verify(source, module).ok
    assert bridge.verify(source, bridge.to_tflite(bridge.to_torch(source, state="explicit"))).ok
    assert not bridge.verify(source, bridge.to_torch(source, state="reset")).ok
    assert not bridge.verify(source, bridge.to_torch(integer_lstm(Variant()))).ok


@pytest.mark.parametrize("name", ["CONV_2D", "float ends"])
def test_a_full_integer_source_allows_nothing(name):
    pytest.importorskip("ai_edge_litert")
    from tests.tflite.integer_ops import built

    module = bridge.to_torch(source := built(name, "int8", 0)[0])
    for converted in (module, bridge.to_tflite(module)):
        report = bridge.verify(source, converted)
        assert report.ok and set(report.tolerances.values()) == {0}
    assert bridge.verify(source, bridge.to_onnx(module)).ok  # on kernels that round in their own way

    def one_step(_, inputs, y):
        y.view(-1)[0] += 1 if name == "CONV_2D" else 1e-6

    module.register_forward_hook(one_step)
    assert not bridge.verify(source, module).ok


def test_a_softmax_that_would_end_the_process_is_not_run():
    pytest.importorskip("ai_edge_litert")
    from tests.tflite.integer_ops import Model, options

    m = Model("int8", 0)
    y = m.op("SOFTMAX", [m.input((1, 1000), scale=0.1)], options("Softmax", beta=1.0), **m.unit())
    module = bridge.to_torch(source := m.graph.returns(y).pack())
    assert bridge.verify(source, module, m.inputs).ok
    with pytest.raises(bridge.BridgeError, match="so flat a softmax"):
        bridge.verify(source, module, m.inputs[0] * 0)


def test_a_fake_quantised_activation_may_be_a_step_off():
    tf = pytest.importorskip("tensorflow")

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def source(x):
        return tf.quantization.fake_quant_with_min_max_args(x @ W, -16, 15.875)

    for gain, right in ((1.002, True), (1.3, False)):
        module = bridge.to_torch(source)
        module.register_forward_pre_hook(lambda _, inputs, gain=gain: inputs[0] * gain)
        assert bridge.verify(source, module).ok == right


def test_a_generated_sample_rate_is_one_that_mfcc_takes():
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        samples, rate = tf.compat.v1.placeholder(tf.float32, [512, 1]), tf.compat.v1.placeholder(tf.int32, [])
        power = tf.raw_ops.AudioSpectrogram(
            input=samples, window_size=256, stride=128, magnitude_squared=True
        )
        tf.raw_ops.Mfcc(spectrogram=power, sample_rate=rate, filterbank_channel_count=20)
    assert bridge.verify(graph, bridge.to_torch(graph)).ok


def test_a_tflite_file_is_lined_up_by_its_signature():
    """TFLiteConverter gives the tensors other names, in another order."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    from tests.tflite.models import new_model, options

    (first := new_model()).returns(first.op("NEG", [first.input(shape=[2])]))
    g = first.subgraph()
    c, a, b = (g.input(shape=[2]) for _ in range(3))
    p = g.op("SUB", [a, b], options("Sub"))
    g.returns(q := g.op("DIV", [p, c], options("Div")), p)
    inputs, outputs = (
        [schema.TensorMapT(name=name, tensorIndex=ref.index) for name, ref in refs.items()]
        for refs in ({"a": a, "b": b, "c": c}, {"p": p, "q": q})
    )
    entry = schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey="serve", subgraphIndex=1)
    g.model.signatureDefs = [entry]
    text = "g (float[2] a, float[2] b, float[2] c) => (p, q) { p = Sub(a, b) q = Div(p, c) }"
    assert bridge.verify(g.pack(), g.pack(), signature="serve").ok
    del g.model.subgraphs[0]
    entry.subgraphIndex = 0
    for pair in ((parse(text), g.pack()), (g.pack(), parse(text))):
        report = bridge.verify(*pair)
        assert report.ok and "part" not in str(report)
    assert not bridge.verify(parse(text.replace("(a, b)", "(b, a)")), g.pack()).ok


def test_a_live_stateful_keras_model_is_left_as_it_was():
    keras_model()
    import keras

    model = keras.Sequential([keras.Input(batch_shape=[2, 4, 3]), keras.layers.LSTM(2, stateful=True)])
    assert bridge.verify(model, bridge.to_torch(model)).ok
    assert not bridge.verify(model, bridge.to_torch(model, state="reset")).ok
    assert not any(state.numpy().any() for state in model.layers[0].states)


def test_a_live_session():
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.tanh(tf.compat.v1.placeholder(tf.float32, [None, 3], "x") @ tf.Variable(W), "y")
        session.run(tf.compat.v1.global_variables_initializer())
        assert bridge.verify(session, bridge.to_torch(session, outputs=["y"])).ok


def test_a_saved_model_that_would_write_a_file_is_not_run(tmp_path):
    pytest.importorskip("tensorflow")
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    write_saved_model(folder := tmp_path / "model")
    saved = SavedModel.FromString((file := folder / "saved_model.pb").read_bytes())
    meta = saved.meta_graphs[0]
    text = meta.graph_def.node.add(name="text", op="Const")
    text.attr["dtype"].type = text.attr["value"].tensor.dtype = 7  # a string
    text.attr["value"].tensor.string_val.append(bytes(tmp_path / "written"))
    meta.graph_def.node.add(name="write", op="WriteFile", input=["text", "text"])
    (restore,) = (node for node in meta.graph_def.node if node.name == meta.saver_def.restore_op_name)
    restore.input.append("^write")
    file.write_bytes(saved.SerializeToString())
    with pytest.raises(bridge.BridgeError, match="WriteFile"):
        bridge.verify(folder, bridge.to_torch(folder))
    assert not (tmp_path / "written").exists()
