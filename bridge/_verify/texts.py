"""Seeded inputs for a text model: its own words, mixed with what tokenizers tend to get wrong."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from bridge._builder.programs.program import Program
from bridge._errors import BridgeError
from bridge._runtime.signature import TEXT, Port
from bridge._runtime.tokenizer import Tokenizer
from bridge._verify.ranges import uses_of_inputs
from bridge._verify.runner import Arrays, CannotCheck, Refused, Runner
from bridge._verify.samples import Trial, is_random
from bridge._verify.values import Draw, drawn

_SIZES = ((2, 7), (3, 12), (8, 3))  # the batch, and every other dynamic size
_AWKWARD = [
    text.encode()
    for text in (
        "",
        "Unheard-of",
        "it's",
        "(x_y)!",
        "ÉTÉ",
        "Straße",
        "日本語",
        "a\xa0b",
        "a\u2003b",
        "\t\n",
        "z" * 70,
    )
]
_MOST_WORDS = 64


def source_ports(program: Program) -> tuple[Port, ...]:
    tokenizer = program.metadata.tokenizer
    return tokenizer.ports if tokenizer else program.signature.inputs


def text_trials(source: Runner, program: Program, tokenizer: Tokenizer) -> list[Trial]:
    """A source that rejects unknown words gets single known ones."""
    random, words = np.random.default_rng(0), list(tokenizer.words)
    words = [words[i] for i in random.permutation(len(words))[:_MOST_WORDS]]
    uses = uses_of_inputs(program)

    def trial(batch: int, n: int, pool: Sequence[bytes], longest: int) -> Trial:
        def shape(port: Port) -> tuple[int, ...]:
            return tuple(
                d if isinstance(d, int) else n if i else batch for i, d in enumerate(port.dims or ())
            )

        def sentence() -> bytes:
            count = 1 if random.random() < 0.4 else random.integers(1, longest, endpoint=True)
            return b" ".join(pool[i] for i in random.integers(len(pool), size=count))

        def inputs(numbers: Arrays) -> Arrays:
            arrays = []
            for port, end in zip(tokenizer.ports, np.cumsum(tokenizer.counts), strict=True):
                texts = np.array([sentence() for _ in np.ndindex(shape(port))], object).reshape(shape(port))
                arrays.append(texts if port.dtype == TEXT else numbers[end - 1])
            return arrays

        calls = list(map(inputs, drawn(program, uses, tuple(map(shape, program.signature.inputs)), Draw())))
        if is_random(source, found := Trial(calls, source.run(calls))):
            raise Refused("the results are random")
        return found

    causes: list[Refused] = []
    for tame in (False, True):
        pool = [*words, *words, *map(bytes.title, words[:8]), *_AWKWARD]
        pool = [word for word in words if _is_known(tokenizer, word)] if tame else pool
        trials = []
        for batch, n in _SIZES if pool else ():
            try:
                trials.append(trial(batch, n, pool, 1 if tame else n))
            except Refused as error:
                causes.append(error)
        if trials:
            return trials
    raise CannotCheck(
        f"the source needs inputs of your own. Of generated text, {source.runtime} says: {causes[0]}"
    )


def _is_known(tokenizer: Tokenizer, word: bytes) -> bool:
    with suppress(BridgeError, RuntimeError):
        shapes = ([d if isinstance(d, int) else 1 for d in port.dims or ()] for port in tokenizer.ports)
        tokenizer(
            *(np.array(word, object).repeat(np.prod(shape, dtype=int)).reshape(shape) for shape in shapes)
        )
        return True
    return False
