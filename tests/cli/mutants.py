"""Breaks a converted module in small ways, one call at a time, and counts what `verify` catches."""

import copy
import random
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

import bridge
from bridge._calls import GruCall, LstmCall
from bridge._runtime.fixed_point.kernel import parsed
from bridge._runtime.state import State
from bridge._verify.comparison import faults
from bridge._verify.pairing import paired
from bridge._verify.rounds import rounds
from bridge._verify.torch_runner import call_name
from bridge.frontends.request import Request

CELLS = {"lstm": LstmCall, "gru": GruCall}
CONVS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d")
PRODUCTS = ("linear", *CONVS)
INTEGER_OPS = {"FULLY_CONNECTED": "linear", "CONV_2D": "conv2d", "DEPTHWISE_CONV_2D": "conv2d", "ADD": "add"}
KINDS = {}  # by name: the calls that it applies to, and what takes such a call's place


class Inapplicable(Exception):
    pass


def need(condition):
    if not condition:
        raise Inapplicable


def mutation(*calls):
    def register(function):
        KINDS[function.__name__.replace("_", " ")] = calls, function

    return register


def in_plain_form(op, args):
    """An integer op under the name of its float op, and with that op's first arguments."""
    if call_name(op) != "fixed_point" or (name := INTEGER_OPS.get(parsed(args[-1]).name)) is None:
        return op, args

    def plain(*operands):
        given = zip(operands, args[0], strict=True)
        return op([torch.zeros_like(old) if x is None else x for x, old in given], *args[1:])

    plain.__name__ = name
    return plain, args[0]


def cell(op, args, kwargs):
    return CELLS[call_name(op)](*args, **kwargs)


def changed(op, args, kwargs, **fields):
    """A recurrent call with some of its arguments replaced."""
    count = CELLS[call_name(op)]._fields.index("reverse")
    call = cell(op, args, kwargs)._replace(**fields)
    return op(*call[:count], **dict(list(call._asdict().items())[count:]))


def in_gates(op, args, kwargs, order):
    call, fields = cell(op, args, kwargs), {}
    count = 4 if call_name(op) == "lstm" else 3
    for name in ("w_ih", "w_hh", "bias", "bias_ih", "bias_hh", "w_ih_scale", "w_hh_scale"):
        if tensors := getattr(call, name, None):
            fields[name] = [
                x.unflatten(0, (count, -1))[[*order, 3][:count]].flatten(0, 1) if len(x) % count == 0 else x
                for x in tensors
            ]
    return changed(op, args, kwargs, **fields)


@mutation(*CELLS)
def swapped_gate(op, args, kwargs, memory):
    return in_gates(op, args, kwargs, [1, 0, 2])


@mutation(*PRODUCTS, *CELLS)
def dropped_bias(op, args, kwargs, memory):
    if call_name(op) in CELLS:
        name = "bias" if call_name(op) == "lstm" else "bias_ih"
        need((biases := getattr(cell(op, args, kwargs), name)) and biases[0].any())
        return changed(op, args, kwargs, **{name: [torch.zeros_like(x) for x in biases]})
    need(args[2:] and args[2] is not None and args[2].any())
    return op(*args[:2], None, *args[3:], **kwargs)


@mutation(*PRODUCTS, *CELLS)
def transposed_square_weight(op, args, kwargs, memory):
    if call_name(op) in CELLS:
        weights = cell(op, args, kwargs).w_hh
        need(len(weights[0]) % (size := weights[0].shape[1]) == 0)
        return changed(op, args, kwargs, w_hh=[w.view(-1, size, size).mT.flatten(0, 1) for w in weights])
    x, weight, *rest = args
    axes = [(a, b) for a, b in ((0, 1), (2, 3)) if b < weight.ndim and weight.shape[a] == weight.shape[b] > 1]
    need(axes)
    return op(x, weight.transpose(*axes[0]), *rest, **kwargs)


@mutation(*PRODUCTS, *CELLS)
def weight_5_percent_too_large(op, args, kwargs, memory):
    if call_name(op) in CELLS:
        name = "w_hh_scale" if (call := cell(op, args, kwargs)).w_hh_scale else "w_hh"
        return changed(op, args, kwargs, **{name: [x * 1.05 for x in getattr(call, name)]})
    return op(args[0], args[1] * 1.05, *args[2:], **kwargs)


@mutation(*PRODUCTS)
def two_swapped_channels(op, args, kwargs, memory):
    y, axis = op(*args, **kwargs), -1 if call_name(op) == "linear" else 1
    need((count := y.shape[axis]) > 1)
    return y.index_select(axis, torch.tensor([*range(count - 2), count - 1, count - 2]))


@mutation(*CONVS)
def flipped_kernel(op, args, kwargs, memory):
    need(args[1].shape[-1] > 1)
    return op(args[0], args[1].flip(-1), *args[2:], **kwargs)


@mutation(*CELLS)
def leaked_state(op, args, kwargs, memory):
    start, last = cell(op, args, kwargs).h0, memory.get("h")
    need(start is None or not start.any())  # or else it is meant to keep state
    fits = last is not None and last.shape[1] == args[0].shape[1]
    results = changed(op, args, kwargs, h0=last if fits else start)
    memory["h"] = results[1]
    return results


@mutation(*CELLS)
def lost_state(op, args, kwargs, memory):
    need((start := cell(op, args, kwargs).h0) is not None)
    return changed(op, args, kwargs, h0=torch.zeros_like(start))


@mutation(*CELLS)
def reversed_time(op, args, kwargs, memory):
    need(len(args[0]) > 1)
    return op(args[0].flip(0), *args[1:], **kwargs)


@mutation(*CELLS)
def ignored_mask(op, args, kwargs, memory):
    need((call := cell(op, args, kwargs)).mask is not None or call.lengths is not None)
    return changed(op, args, kwargs, mask=None, lengths=None)


@mutation("relu", "sigmoid", "tanh", "gelu", *CELLS)
def similar_activation(op, args, kwargs, memory):
    if (name := call_name(op)) in CELLS:
        need(not kwargs.get("integers"))  # whose tables are fixed
        first, *rest = cell(op, args, kwargs).activations.split()
        other = "hard_sigmoid(0.2,0.5)" if first == "sigmoid" else "sigmoid"
        return changed(op, args, kwargs, activations=" ".join([other, *rest]))
    return {"relu": F.leaky_relu, "sigmoid": F.hardsigmoid, "tanh": F.hardtanh, "gelu": F.silu}[name](args[0])


@mutation("pad")
def padding_on_the_wrong_side(op, args, kwargs, memory):
    x, amounts, *rest = args
    need((other := [amounts[i ^ 1] for i in range(len(amounts))]) != list(amounts))
    return op(x, other, *rest, **kwargs)


@mutation("add")
def dropped_residual(op, args, kwargs, memory):
    need(all(torch.is_tensor(x) and x.is_floating_point() and x.ndim > 1 for x in args[:2]))
    need(args[0].shape == args[1].shape)
    return args[0].clone()


@mutation("cat")
def swapped_concatenation(op, args, kwargs, memory):
    need(args[0][0].is_floating_point())
    return op(args[0][::-1], *args[1:], **kwargs)


@mutation("batch_norm", "layer_norm")
def wrong_epsilon(op, args, kwargs, memory):
    need(isinstance(kwargs.get("eps", 1e-5), float) and not any(isinstance(x, float) for x in args))
    return op(*args, **kwargs | {"eps": 1e-5 if kwargs.get("eps", 1e-5) >= 1e-4 else 1e-3})


class Mutant(NamedTuple):
    kind: str
    graph: str  # the name of the submodule that holds the call
    node: str


class Verdict(NamedTuple):
    mutant: Mutant
    outcome: str  # caught, missed or equivalent
    effect: float | None = None  # of one that was not caught, as a share of the outputs' scale


@contextmanager
def replaced(module, graph_name, functions):
    """Each of `functions` takes the place of the node of its name. It is given the op and its arguments."""
    part = module.get_submodule(graph_name)
    targets = {node: node.target for node in part.graph.nodes if node.name in functions}
    for node, op in targets.items():

        def call(*args, _op=op, _function=functions[node.name], **kwargs):
            return _function(*in_plain_form(_op, args), kwargs)

        node.target = call
    part.recompile()
    try:
        yield
    finally:
        for node, op in targets.items():
            node.target = op
        part.recompile()


@contextmanager
def mutated(module, mutant):
    """`reset_state` clears what the mutant remembers, as it would a real leak."""
    holder, change = State("leak", torch.zeros(()), True), KINDS[mutant.kind][1]
    memory = {}
    holder.reset = memory.clear

    def call(op, args, kwargs):
        try:
            return change(op, args, kwargs, memory)
        except Inapplicable:
            return op(*args, **kwargs)

    module.add_module("leak", holder)
    try:
        with replaced(module, mutant.graph, {mutant.node: call}):
            yield
    finally:
        del module.leak


def mutants_of(module, example, most):
    """Up to `most` of each kind, drawn from the calls that `example` reaches."""
    found = defaultdict(dict)
    for name, part in list(module.named_modules()):
        if not isinstance(part, fx.GraphModule):
            continue
        probes = {}
        for node in part.graph.nodes:
            called = call_name(in_plain_form(node.target, node.args)[0])
            if kinds := [kind for kind, (calls, _) in KINDS.items() if called in calls]:
                probes[node.name] = _probe(found, [Mutant(kind, name, node.name) for kind in kinds])
        _results(module, [example])  # so that kept state is not zero
        with replaced(module, name, probes), torch.no_grad():
            module(*example)
    draw = random.Random(0)
    return [x for kind in KINDS for x in draw.sample(list(found[kind]), min(most, len(found[kind])))]


def _probe(found, pending):
    def call(op, args, kwargs):
        while pending:
            try:
                KINDS[(mutant := pending.pop()).kind][1](op, args, kwargs, {})
                found[mutant.kind][mutant] = None
            except Inapplicable:
                pass
        return op(*args, **kwargs)

    return call


def _results(module, examples):
    bridge.reset_state(module)
    with torch.no_grad():
        return [pytree.tree_leaves(module(*inputs)) for inputs in examples]


class _Activations(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if call_name(op) in ("quantize", "fake_quantize", "fixed_point"):
            self.seen.append(result)
        return result


def survivor(module, mutant, example):
    """A mutant is equivalent if, in float64, it changes no element of any output beyond rounding.

    The inputs are `example`, and twelve shuffles of it at 1/100 to 100 times its magnitude. A small change
    seldom shows in integer outputs, so a model with those must be quantised, with every activation the same.
    """
    shuffle, examples = np.random.default_rng(1).permutation, [example]
    for gain in (0.01, 0.1, 0.5, 1, 10, 100) * 2:
        shuffled = (shuffle(x.ravel()).reshape(x.shape) for x in example)
        examples.append([x * gain if x.dtype.kind == "f" and x.size > 1 else x for x in shuffled])
    examples = [[x.astype(np.float64) if x.dtype.kind == "f" else x for x in xs] for xs in examples]
    module = copy.deepcopy(module).double()
    with _Activations() as old:
        before = _results(module, examples)
    with mutated(module, mutant), _Activations() as new:
        after = _results(module, examples)
    pairs = list(zip(pytree.tree_leaves(before), pytree.tree_leaves(after), strict=True))
    gaps = ((a.double() - b.double()).abs().max() / a.double().abs().max() for a, b in pairs if a.numel())
    effect = max(float(gap.nan_to_num(0, 1)) for gap in gaps)
    same = effect < 1e-12 and all(a.double().allclose(b.double(), 1e-6, 0) for a, b in pairs)
    if not all(a.is_floating_point() for a, _ in pairs):
        same = (
            same and old.seen and len(old.seen) == len(new.seen) and all(map(torch.equal, old.seen, new.seen))
        )
    return Verdict(mutant, "equivalent" if same else "missed", effect)


def sweep(source, module, example, most):
    """The false alarm on `module`, if there is one, and else a verdict on each of its mutants.

    The source runs once. Each mutant then meets the same rounds that `verify` would put it through.
    """
    with paired(source, module, Request()) as pair:
        planned = list(rounds(pair, None, None))

        def first_fault():
            errors = [0.0] * len(pair.program.outputs)
            return next((fault for round in planned for fault in faults(pair, round, errors)), None)

        if alarm := first_fault():
            return alarm.note, []
        example, verdicts = example or planned[0].trials[0].calls[0], []
        for mutant in mutants_of(module, example, most):
            with mutated(module, mutant):
                caught = first_fault()
            verdicts.append(Verdict(mutant, "caught") if caught else survivor(module, mutant, example))
        return None, verdicts
