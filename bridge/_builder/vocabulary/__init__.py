"""The torch calls that a program is made of, each with the rule that types its result.

A rule's signature is the canonical form of its call: passes and writers find every argument in that
position, with defaults filled in. Tensor operands of one call share a dtype, so nothing is promoted.
"""

from bridge._builder.vocabulary import (  # noqa: F401  (they register rules)
    elementwise,
    gradients,
    integers,
    layers,
    movement,
    quantization,
    recurrent,
    reductions,
    training,
)
from bridge._builder.vocabulary.core import CORE as CORE
from bridge._builder.vocabulary.groups import *  # noqa: F403
from bridge._builder.vocabulary.rules import RULES as RULES
