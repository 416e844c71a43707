"""For TFLite Micro, `convert` opens the file there, and tells what a program must provide."""

from typing import Any

from bridge._builder.programs.lift import to_program
from bridge._errors import BridgeError, import_with_extras
from bridge._verify.adapters import Static


def opened(content: bytes, module: Any) -> tuple[Any, list[str], dict[str, Any]]:
    """The runner that checks the file, the lines to print, and the same facts as data."""
    methods, variables = import_with_extras("bridge._exporters.tflite.micro.source").needs(content)
    lines = [f"Ops to register ({len(methods)}): {', '.join(methods)}"]
    lines += [f"Resource variables: {variables}"] if variables else []
    data = {"ops": methods, "resource_variables": variables, "arena_bytes": None}
    try:
        micro = import_with_extras("bridge._verify.micro_runner")
    except BridgeError as error:
        runner = import_with_extras("bridge._verify.tflite_runner").as_converted(content, None)
        lines.append(f"LiteRT stands in for Micro's interpreter, and cannot tell the arena's size: {error}")
    else:
        runner = micro.Micro(content)
        data["arena_bytes"] = runner.arena_bytes()
        lines.append(f"Arena in TFLite Micro: {data['arena_bytes']:,} bytes")
    return Static(runner, to_program(module)), lines, data
