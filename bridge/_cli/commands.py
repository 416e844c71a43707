"""Each command's arguments. The work is in a module of its own, imported when the command runs."""

from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from bridge._cli import options
from bridge._cli.terminal import finish, progress, reporting

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)

_MODEL_HELP = "An ONNX, TFLite, Keras, TensorFlow.js or GraphDef file, a SavedModel, or a TF1 checkpoint."
Source = Annotated[Path, typer.Argument(help=_MODEL_HELP, readable=False)]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"bridge {metadata.version('bridge')}")
        raise typer.Exit


@app.callback()
def bridge(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Move models between TensorFlow, Keras, ONNX, TFLite and PyTorch.

    Exit codes: 0 success, 1 the models differ or a backend is wrong, 2 wrong usage, 3 any other failure.
    """


@app.command()
def convert(
    source: Source,
    target: Annotated[
        Path,
        typer.Argument(
            help="A .onnx, .tflite, .cc or .pt2 file, or a folder for PyTorch source or a SavedModel."
        ),
    ],
    weights: options.Weights = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    fuse: options.Fuse = True,
    state: options.State = "keep",
    compute: options.Compute = "float",
    to: Annotated[
        Literal["savedmodel"] | None, typer.Option(help="Write the target as a TensorFlow SavedModel.")
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="Store the weights as int8.")] = False,
    calibrate: Annotated[
        Path | None,
        typer.Option(help="Compute in integers, with ranges from these inputs.", metavar="FILE.npz"),
    ] = None,
    activations: Annotated[Literal["int8", "int16"] | None, typer.Option(help="With --calibrate.")] = None,
    io: Annotated[
        Literal["float", "int8", "int16"] | None,
        typer.Option(help="With --calibrate: of inputs and outputs."),
    ] = None,
    keep_float: Annotated[
        list[str] | None, typer.Option(help="With --calibrate: a layer or a call to leave.", metavar="NAME")
    ] = None,
    opset: Annotated[int | None, typer.Option(help="The opset of a .onnx target.")] = None,
    lstm: Annotated[
        Literal["fused", "loop"] | None, typer.Option(help="How a .tflite target holds an LSTM.")
    ] = None,
    runtime: Annotated[
        Literal["litert", "micro"] | None, typer.Option(help="What must run a .tflite or .cc target.")
    ] = None,
    check: Annotated[bool, typer.Option(help="Compare the result with the source before writing it.")] = True,
    data: options.Data = None,
    atol: options.Atol = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Convert a model, and check the result against the source's own runtime."""
    suffix = to or ("" if target.is_dir() else target.suffix.lower())
    if suffix not in (".onnx", ".tflite", ".cc", ".cpp", ".pt2", "", to):
        raise typer.BadParameter(
            "it must end in .onnx, .tflite, .cc or .pt2, or be a folder", param_hint="TARGET"
        )
    if suffix in (".cc", ".cpp"):
        suffix, runtime = ".tflite", runtime or "micro"
    flags = ("--opset", opset, ".onnx"), ("--lstm", lstm, ".tflite"), ("--runtime", runtime, ".tflite")
    for flag, value, needed in flags:
        if value is not None and suffix != needed:
            raise typer.BadParameter(f"it applies only to a {needed} target", param_hint=flag)
    given = {"activations": activations, "io": io, "keep_float": keep_float}
    if (integers := {key: value for key, value in given.items() if value}) and not calibrate:
        raise typer.BadParameter("it needs --calibrate", param_hint=f"--{min(integers).replace('_', '-')}")
    chosen = _chosen(weights, inputs, outputs, shapes, signature, compute)
    with reporting(as_json, debug):
        with progress("Starting"):
            from bridge._cli.convert import Job, run
        job = Job(
            source,
            target,
            suffix,
            chosen,
            fuse,
            state,
            int8,
            opset,
            lstm or "fused",
            check,
            data,
            atol,
            runtime,
            calibrate,
            integers,
        )
        outcome = run(job)
    finish(outcome, as_json)


@app.command()
def inspect(
    model: Source,
    weights: options.Weights = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    svg: Annotated[
        Path | None, typer.Option(help="Draw the converted graph here.", metavar="FILE.svg")
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """List a model's inputs, outputs, state, ops and recurrences, and what cannot be converted."""
    chosen = _chosen(weights, inputs, outputs, shapes, signature)
    with reporting(as_json, debug), progress(f"Reading {model}"):
        from bridge._cli.inspect import run

        outcome = run(model, chosen, svg)
    finish(outcome, as_json)


@app.command()
def verify(
    source: Source,
    converted: Annotated[Path, typer.Argument(help="What `bridge convert` made of it.", readable=False)],
    weights: options.Weights = None,
    signature: options.Signature = None,
    data: options.Data = None,
    atol: options.Atol = None,
    trust_code: Annotated[
        bool,
        typer.Option("--trust-code", help="Allow a .pt2 file or a source folder: loading one runs its code."),
    ] = False,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Run both models on the same inputs, and give the error of each output."""
    with reporting(as_json, debug), progress(f"Comparing {converted} with {source}"):
        from bridge._cli.verify import run

        outcome = run(source, converted, signature, data, atol, trust_code, weights)
    finish(outcome, as_json)


@app.command()
def bench(
    model: Source,
    weights: options.Weights = None,
    inputs: options.Inputs = None,
    outputs: options.Outputs = None,
    shapes: options.Shapes = None,
    signature: options.Signature = None,
    compute: options.Compute = "float",
    data: options.Data = None,
    device: Annotated[
        str, typer.Option(help="Where the converted module runs. The source runs on the CPU.")
    ] = "cpu",
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Time the converted module beside the source's own runtime."""
    chosen = _chosen(weights, inputs, outputs, shapes, signature, compute)
    with reporting(as_json, debug), progress(f"Timing {model}"):
        from bridge._cli.bench import run

        outcome = run(model, chosen, data, device)
    finish(outcome, as_json)


@app.command()
def doctor(as_json: options.Json = False, debug: options.Debug = False) -> None:
    """Describe this machine, and check every backend that can run on it. Exits 1 if one is wrong."""
    with reporting(as_json, debug), progress("Checking each backend"):
        from bridge._cli.doctor import run

        outcome = run()
    finish(outcome, as_json)


def _chosen(
    weights: Path | None,
    inputs: list[str] | None,
    outputs: list[str] | None,
    shapes: list[str] | None,
    signature: str | None,
    compute: str = "float",
) -> dict[str, Any]:
    """The keywords that `to_torch`, `inspect` and a frontend's `Request` have in common."""
    cut = {"inputs": inputs or None, "outputs": outputs or None, "signature": signature}
    return {**cut, "shapes": options.parsed_shapes(shapes), "compute": compute, "weights": weights}
