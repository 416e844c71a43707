"""Builds TFLite files by hand, runs them in LiteRT, and holds bridge against that."""

from collections import Counter
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import bridge
from tests.finite_differences import assert_gradients
from tests.helpers import assert_same, outputs_of

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = range(2)
_OP_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPE_NAMES = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}


def normal(*shape, seed=None):
    generator = np.random.default_rng(shape if seed is None else [seed, *shape])
    return generator.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int32)


def int8_weights(weights, axis=None):
    """The values, and the arguments of `Graph.constant` that give their scales."""
    others = None if axis is None else tuple(i for i in range(weights.ndim) if i != axis)
    scale = np.abs(weights).max(others, keepdims=True) / 127
    return np.round(weights / scale).astype(np.int8), {"scale": scale.flatten(), "axis": axis or 0}


def options(table, **fields):
    return getattr(schema, f"{table}OptionsT")(**fields)


@dataclass(frozen=True)
class Ref:
    index: int


class Graph:
    def __init__(self, model):
        self.model, self.index = model, len(model.subgraphs)
        self.packed = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        model.subgraphs.append(self.packed)

    def subgraph(self):
        return Graph(self.model)

    def tensor(self, dtype="float32", shape=(), *, name=None, scale=None, zero=0, axis=0, variable=False):
        index, type_name = len(self.packed.tensors), dtype if isinstance(dtype, str) else np.dtype(dtype).name
        tensor = schema.TensorT(
            shape=[1 if size is None else size for size in shape],
            shapeSignature=[-1 if size is None else size for size in shape] if None in shape else None,
            type=getattr(schema.TensorType, type_name.upper()),
            name=name or f"t{index}",
            isVariable=variable,
        )
        if scale is not None:
            scales = np.ravel(scale).tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        self.packed.tensors.append(tensor)
        return Ref(index)

    def input(self, *args, **kwargs):
        self.packed.inputs.append((ref := self.tensor(*args, **kwargs)).index)
        return ref

    def constant(self, array, **kwargs):
        array = np.asarray(array)
        ref = self.tensor(**{"dtype": array.dtype, "shape": array.shape} | kwargs)
        self.packed.tensors[ref.index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return ref

    def op(self, name, inputs, table=None, out="float32", intermediates=()):
        """An input is a Ref, None, or a constant. `out` is a dtype or a Ref, or a list of those."""
        refs = [x if x is None or isinstance(x, Ref) else self.constant(x) for x in inputs]
        results = [
            x if isinstance(x, Ref) else self.tensor(x) for x in (out if isinstance(out, list) else [out])
        ]
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        operator = schema.OperatorT(
            opcodeIndex=len(self.model.operatorCodes),
            inputs=[-1 if ref is None else ref.index for ref in refs],
            outputs=[ref.index for ref in results],
            intermediates=[ref.index for ref in intermediates],
        )
        if table is not None:
            kind = type(table).__name__.removesuffix("T")
            union = "" if hasattr(schema.BuiltinOptions, kind) else "2"
            setattr(operator, f"builtinOptions{union}", table)
            setattr(
                operator,
                f"builtinOptions{union}Type",
                getattr(getattr(schema, f"BuiltinOptions{union}"), kind),
            )
        self.model.operatorCodes.append(
            schema.OperatorCodeT(
                deprecatedBuiltinCode=min(number, 127),
                builtinCode=number,
                customCode=name if number == schema.BuiltinOperator.CUSTOM else None,
                version=2 if name == "BROADCAST_TO" else 1,
            )
        )
        self.packed.operators.append(operator)
        return results if isinstance(out, list) else results[0]

    def returns(self, *refs):
        self.packed.outputs = [ref.index for ref in refs]
        return self

    def pack(self):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


def new_model():
    return Graph(schema.ModelT(version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()]))


class LiteRT:
    """An interpreter as a function. It resizes its inputs when they change."""

    def __init__(self, content, xnnpack=False, reference=False):
        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        resolver = OpResolverType.BUILTIN_REF if reference else resolver
        self.interpreter = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
        self._shapes = None

    def __call__(self, *inputs):
        interpreter, inputs = self.interpreter, [np.asarray(x) for x in inputs]
        ports = list(zip(interpreter.get_input_details(), inputs, strict=True))
        if self._shapes != (shapes := [x.shape for x in inputs]):
            for port, x in ports:
                interpreter.resize_tensor_input(port["index"], x.shape, strict=True)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for port, x in ports:
            interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
        return [  # get_tensor refuses some empty tensors
            np.zeros(port["shape"], port["dtype"])
            if 0 in port["shape"]
            else interpreter.get_tensor(port["index"])
            for port in interpreter.get_output_details()
        ]


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def dequantised(content):
    """The same graph with floats for every quantised tensor."""
    graph = new_model()
    model = graph.model = unpacked(content)
    for tensor in (
        tensor for subgraph in model.subgraphs for tensor in subgraph.tensors if tensor.quantization
    ):
        if (data := model.buffers[tensor.buffer].data) is not None:
            values = data.view(_TYPE_NAMES[tensor.type].lower()).reshape(tensor.shape)
            q = tensor.quantization
            aligned = [-1 if axis == q.quantizedDimension else 1 for axis in range(values.ndim)]
            floats = ((values - q.zeroPoint[0]) * q.scale.reshape(aligned)).astype(np.float32)
            model.buffers[tensor.buffer].data = np.frombuffer(floats.tobytes(), np.uint8)
        tensor.type, tensor.quantization = schema.TensorType.FLOAT32, None
    return graph.pack()


class FloatTwin:
    """An integer model of one input and one output, run by LiteRT's float kernels."""

    def __init__(self, content):
        interpreter, self._run = LiteRT(content).interpreter, LiteRT(dequantised(content))
        (self._input,), (self._output,) = interpreter.get_input_details(), interpreter.get_output_details()

    def __call__(self, x):
        (x_scale, x_zero), (scale, zero) = self._input["quantization"], self._output["quantization"]
        (y,), limits = self._run((x.astype(np.float32) - x_zero) * x_scale), np.iinfo(self._output["dtype"])
        return [(np.round(y / scale) + zero).clip(limits.min, limits.max).astype(limits.dtype)]


def op_counts(content):
    model = unpacked(content)
    codes = [_OP_NAMES[code.builtinCode] for code in model.operatorCodes]
    return Counter(codes[o.opcodeIndex] for graph in model.subgraphs for o in graph.operators or ())


def assert_within_steps(actual, expected, steps):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got.astype(np.int64), want, rtol=0, atol=steps)


def _is_quantised(content):
    tensors = (tensor for graph in unpacked(content).subgraphs for tensor in graph.tensors)
    return any(tensor.quantization for tensor in tensors) or "FAKE_QUANT" in op_counts(content)


def check_import(content, *calls, reference=None, atol=1e-5, gradients=None, **arguments):
    """Each call is a list of inputs. State carries from one to the next.

    `gradients` holds options for `assert_gradients`.
    """
    module, runtime = bridge.to_torch(content, **arguments), LiteRT(reference or content)
    for inputs in calls:
        assert_same(outputs_of(module, *inputs), runtime(*inputs), atol)
    bridge.reset_state(module)
    if not _is_quantised(content):  # that would train straight through
        assert_gradients(module, calls[0], **gradients or {})
    return module


def check_export(content, calls, expected, atol=1e-5):
    """With XNNPACK and without."""
    for xnnpack in (False, True):
        runtime = LiteRT(content, xnnpack)
        for inputs, outputs in zip(calls, expected, strict=True):
            assert_same(runtime(*inputs), outputs, atol)


def check_both_ways(content, *calls, reference=None, atol=1e-5, **arguments):
    """The imported module, and the file that it exports to, both give what LiteRT gives for the source."""
    module = check_import(content, *calls, reference=reference, atol=atol, **arguments)
    exported, runtime = bridge.to_tflite(module, calls[0]), LiteRT(reference or content)
    check_export(exported, calls, [runtime(*inputs) for inputs in calls], atol)
    return module, exported
