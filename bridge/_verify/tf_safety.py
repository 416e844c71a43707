"""A TensorFlow graph can write files and call Python. One from a file runs only if it does neither."""

from collections.abc import Iterable
from typing import Any

from bridge._verify.runner import CannotCheck
from bridge.frontends.tf import protos

# TensorFlow marks an op with side effects as stateful. These touch nothing outside the session.
_HARMLESS = (
    *("Var", "ReadVariableOp", "Assign", "Resource", "RestoreV2", "TensorArray", "Assert", "CheckNumerics"),
    *("If", "Case", "While", "StatefulPartitionedCall", "Random", "TruncatedNormal", "CudnnRNN", "Rng"),
    *("HashTable", "MutableHashTable", "LookupTable", "Multinomial", "SampleDistortedBoundingBox"),
)
_UNMARKED = ("ReadFile", "MatchingFiles", "ImmutableConst", "PyFuncStateless", "Abort", "Debug")


def check_harmless(nodes: Iterable[Any], library: Any) -> None:
    functions = {function.signature.name: function for function in library.function}
    # TensorFlow may swap a function for another that claims to implement the same thing.
    swappable = [name for name, function in functions.items() if "api_implements" in function.attr]
    pending, names = (
        [*nodes, *(node for name in swappable for node in functions[name].node_def)],
        set(functions),
    )
    while pending:
        node = pending.pop()
        definition = protos.definition(node.op)
        acts = definition.is_stateful if definition else node.op not in names
        if node.op.startswith(_UNMARKED) or (acts and not node.op.startswith(_HARMLESS)):
            raise CannotCheck(
                f"TensorFlow would run its {node.op} node {node.name!r}, which can act outside the model"
            )
        called = [f.name for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in (node.op, *called):
            pending += functions.pop(name).node_def if name in functions else ()
