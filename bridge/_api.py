"""The public functions. Each imports what it needs when called, so that `import bridge` stays light."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from torch import fx, nn

from bridge._errors import BridgeError

if TYPE_CHECKING:
    import onnx

    from bridge._inspect import Summary
    from bridge.frontends.request import Request

_Module = TypeVar("_Module", bound=nn.Module)
Compute = Literal["float", "int8"]


def to_torch(
    model: Any,
    *,
    weights: str | os.PathLike[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    signature: str | None = None,
    fuse: bool = True,
    state: Literal["keep", "reset", "explicit"] = "keep",
    compute: Compute = "float",
) -> fx.GraphModule:
    """Convert a model, given as a path, bytes or a live object, to a module in eval mode.

    `weights` is the file that holds them for a Keras JSON file or a TensorFlow graph.
    `inputs` and `outputs` name tensors at which to cut the graph. `shapes` overrides the shapes that
    inputs declare, with None for a dynamic size. What cannot be converted exactly raises `BridgeError`.
    """
    from bridge import _conversion

    request = _request(weights, inputs, outputs, shapes, signature, state, compute)
    return _conversion.to_torch(model, request, fuse, state)


def inspect(
    model: Any,
    *,
    weights: str | os.PathLike[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    signature: str | None = None,
    fuse: bool = True,
    state: Literal["keep", "reset", "explicit"] = "keep",
    compute: Compute = "float",
) -> "Summary":
    """Describe a model as `to_torch` would convert it with these options. Print the result to read it.

    It lists the ops that cannot be converted, and how each recurrence is fused or why it is not.
    """
    from bridge._inspect import summarise

    return summarise(
        model, _request(weights, inputs, outputs, shapes, signature, state, compute), fuse, state
    )


def to_onnx(
    module: nn.Module,
    example_inputs: Any = None,
    path: str | os.PathLike[str] | None = None,
    *,
    dynamic_shapes: Any = None,
    opset: int | None = None,
) -> "onnx.ModelProto":
    """Export a module to ONNX, and write it to `path` if that is given.

    A module from `to_torch` keeps its source's names and dynamic sizes, and needs no example. Any other
    needs `example_inputs`, and takes `dynamic_shapes` as `torch.export.export` does.
    """
    from bridge import _conversion
    from bridge._exporters.onnx import save

    model = _conversion.export_onnx(module, example_inputs, dynamic_shapes, opset)
    if path is not None:
        save(model, Path(path))
    return model


def to_tflite(
    module: nn.Module,
    example_inputs: Any = None,
    path: str | os.PathLike[str] | None = None,
    *,
    dynamic_shapes: Any = None,
    lstm: Literal["fused", "loop"] = "fused",
    runtime: Literal["litert", "micro"] | None = None,
) -> bytes:
    """Export a module to TFLite, and write it to `path` if that is given. The arguments are `to_onnx`'s.

    The file stores the example's shapes. `lstm="loop"` is for runtimes that refuse variable tensors.
    `runtime="micro"` writes only what TFLite Micro runs. It is the default for a path that ends in `.cc`,
    which gets the model as an array, with a header beside it.
    """
    from bridge import _conversion

    _check_choice("lstm", lstm, ("fused", "loop"))
    _check_choice("runtime", runtime or "litert", ("litert", "micro"))
    target = None if path is None else Path(path)
    return _conversion.export_tflite(module, example_inputs, dynamic_shapes, lstm, runtime, target)


def to_tensorflow(
    module: nn.Module,
    example_inputs: Any = None,
    path: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
) -> Any:
    """Export a module as a `tf.Module`, and write it to `path` as a SavedModel if that is given.

    The arguments are `to_onnx`'s. Parameters become variables, and TensorFlow can train them.
    """
    from bridge import _conversion

    folder = None if path is None else Path(path)
    return _conversion.export_tensorflow(module, example_inputs, dynamic_shapes, folder)


def quantize(
    module: nn.Module,
    *,
    compute: Compute = "float",
    calibration: Iterable[Any] | None = None,
    activations: Literal["int8", "int16"] = "int8",
    io: Literal["float", "int8", "int16"] = "float",
    keep_float: Sequence[str] = (),
    lstm: Literal["fused", "loop"] = "fused",
    dynamic_shapes: Any = None,
) -> Any:
    """A copy of `module` whose recurrent, linear and convolution weights are int8, with a scale per row.

    With `compute="int8"` each layer also rounds its inputs, which lets a CPU use integer dot products.
    With `calibration`, an iterable of batches of inputs, it computes in integers throughout, except in the
    layers that `keep_float` names. Its `calibration_report` then gives each layer's noise.
    """
    if not isinstance(module, nn.Module):
        raise BridgeError(f"quantize takes a torch.nn.Module, not a {type(module).__name__}")
    if _is_compiled(module):
        raise BridgeError("a compiled module's weights are already packed; quantize first, and then compile")
    _check_choice("compute", compute, ("float", "int8"))
    _check_choice("activations", activations, ("int8", "int16"))
    _check_choice("io", io, ("float", "int8", "int16"))
    _check_choice("lstm", lstm, ("fused", "loop"))
    if calibration is None:
        from bridge._passes.quantize import quantize_module

        if (activations, io, lstm, dynamic_shapes) != ("int8", "float", "fused", None) or keep_float:
            raise BridgeError("activations, io, keep_float, lstm and dynamic_shapes need calibration=")
        return quantize_module(module, compute)
    from bridge._calibration import calibrate

    return calibrate(module, calibration, activations, io, _names(keep_float) or (), lstm, dynamic_shapes)


def tokenizer(module: nn.Module) -> Callable[..., Any]:
    """The function that turns a text model's inputs into the ids that its exported and compiled forms take.

    It holds no weights, and pickles by itself.
    """
    from bridge._runtime.module import metadata_of

    if (found := metadata_of(module.model if _is_compiled(module) else module).tokenizer) is None:  # type: ignore[arg-type]
        raise BridgeError("only a module that to_torch made from a model with text inputs has a tokenizer")
    return found


def accelerate(module: _Module) -> _Module:
    """Replace each `torch.nn.LSTM` and `GRU` in `module`, in place, with bridge's on the same parameters.

    Subclasses are left alone. The LSTMs, GRUs and Linears of `torch.ao.quantization.quantize_dynamic`
    become layers like those of `quantize`.
    """
    from bridge._passes.modules import replace_layers

    return replace_layers(module)


def compile(module: nn.Module, example_inputs: Any = None) -> nn.Module:
    """A copy of `module` for inference on a CPU, which runs as one native function.

    It compiles at the first call of each signature, or at once for `example_inputs`. Print it to see what
    runs natively.
    """
    from bridge._native.module import Compiled

    if not isinstance(module, nn.Module):
        raise BridgeError(f"compile takes a torch.nn.Module, not a {type(module).__name__}")
    compiled = Compiled(module.model if isinstance(module, Compiled) else module)
    return compiled if example_inputs is None else compiled.compile_for(example_inputs)


compile.__module__ = "bridge"  # which a pickle of its result names


def _request(
    weights: str | os.PathLike[str] | None,
    inputs: Sequence[str] | None,
    outputs: Sequence[str] | None,
    shapes: Mapping[str, Sequence[int | None]] | None,
    signature: str | None,
    state: str,
    compute: str,
) -> "Request":
    from bridge.frontends.request import Request

    _check_choice("state", state, ("keep", "reset", "explicit"))
    _check_choice("compute", compute, ("float", "int8"))
    for name, shape in (shapes or {}).items():
        if not all(size is None or (isinstance(size, int) and size >= 0) for size in shape):
            raise BridgeError(f"the shape of {name!r} must hold sizes and None, not {shape!r}")
    path = None if weights is None else Path(weights)
    return Request(_names(inputs), _names(outputs), shapes or {}, signature, compute, path)


def _is_compiled(module: nn.Module) -> bool:
    """Without importing the compiler, which alone makes such a module."""
    return isinstance(module, getattr(sys.modules.get("bridge._native.module"), "Compiled", ()))


def _names(names: Sequence[str] | None) -> Sequence[str] | None:
    return [names] if isinstance(names, str) else names


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise BridgeError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
