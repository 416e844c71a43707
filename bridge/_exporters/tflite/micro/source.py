"""A model as a C++ array, with a header that also registers its ops."""

import re
from pathlib import Path
from typing import NamedTuple

from bridge._builder.formats.tflite_schema import schema
from bridge._exporters.tflite.micro.kernels import method

_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_BYTES_IN_A_LINE = 16


class Needs(NamedTuple):
    """What a program must give Micro's interpreter, besides an arena."""

    methods: list[str]  # of the op resolver
    variables: int  # resource variables


def needs(content: bytes) -> Needs:
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    types = [_NAMES[code.builtinCode] for code in model.operatorCodes or ()]
    handles = [o for o in model.subgraphs[0].operators or () if types[o.opcodeIndex] == "VAR_HANDLE"]
    return Needs(sorted(map(method, types)), len(handles))


def write(content: bytes, path: Path) -> None:
    """Writes `path`, and the header beside it."""
    name = re.sub(r"^(?=\d|_|$)", "model_", re.sub(r"\W", "_", path.stem, flags=re.ASCII))
    methods, variables = needs(content)
    lines = (content[i : i + _BYTES_IN_A_LINE] for i in range(0, len(content), _BYTES_IN_A_LINE))
    array = "".join(f"    0x{line.hex(' ').replace(' ', ', 0x')},\n" for line in lines)
    declaration = f"extern const unsigned char {name}_data[{len(content)}];"
    path.write_text(f"{declaration}\n\nalignas(16) const unsigned char {name}_data[] = {{\n{array}}};\n")
    calls = "\n      && ".join(f"resolver.{method}() == 0" for method in methods) or "true"
    path.with_suffix(".h").write_text(
        f"#pragma once\n\n{declaration}\n"
        f"constexpr unsigned int {name}_size = {len(content)};\n"
        f"constexpr unsigned int {name}_op_count = {len(methods)};\n"
        f"constexpr int {name}_variable_count = {variables};  // for tflite::MicroResourceVariables\n\n"
        f"// Takes a tflite::MicroMutableOpResolver<{name}_op_count>, and returns whether all went well.\n"
        f"template <typename Resolver>\nbool {name}_add_ops(Resolver& resolver) {{\n  return {calls};\n}}\n"
    )
