"""How many bytes of tensors a program holds on the device, step by step and by kind."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fshard.distributed import transport
from fshard.plan.ir import branches
from fshard.plan.ir.aten_ops import is_rearrangement
from fshard.plan.ir.graph import FREE, Op, Program, Start, Value, Wait


class Usage(NamedTuple):
    """The bytes in use during one step."""

    arguments: int
    """What the caller holds: shards, moments and the batch."""
    activations: int
    """All that is of no other kind."""
    weights: int
    """Gathered or fetched weights, and what is computed from them alone."""
    gradients: int
    """What goes into, and comes out of, reductions of sharded leaves."""
    buffers: int
    """The transport's own, while a collective is in flight."""


_ARGUMENTS, _ACTIVATIONS, _WEIGHTS, _GRADIENTS, _BUFFERS = range(len(Usage._fields))


def usage(program: Program, *, expanded: bool = True) -> Iterator[Usage]:
    """The bytes in use during each operation but frees. One with bodies gives a row for each of
    their steps or, unless they are `expanded`, one row for what is held outside them."""
    (roots, kinds), padding = _classified(program), _padding(program)
    accelerated = any(v.device is not None and v.device.type != "cpu" for v in roots)
    results = {op.reads[0]: op.outs for op in program.ops if isinstance(op.target, Wait)}
    held, views = [0] * len(Usage._fields), Counter(program.inputs)
    cases = branches.cases(program.ops)
    scratch: dict[Value, int] = {}
    inner: dict[Program, list[Usage]] = {}

    def hold(value: Value, sign: int = 1) -> None:
        on_host = accelerated and value.device is not None and value.device.type == "cpu"
        if value.offload is None and not on_host and not cases.get(value):
            held[kinds.get(value, _ACTIVATIONS)] += sign * (value.nbytes + padding.get(value, 0))

    def within(op: Op) -> Iterator[Usage]:
        if not expanded or not op.bodies:
            yield Usage(*held)
            return
        for body in op.bodies:
            if body not in inner:
                inner[body] = list(usage(body))
            for _, *own in inner[body]:  # Its arguments are counted here already.
                yield Usage(*map(sum, zip(held, [0, *own], strict=True)))

    for value in program.inputs:
        hold(value)
    for op in program.ops:
        if op.target is FREE:
            for value in op.reads:
                views[roots[value]] -= 1
                if not views[roots[value]]:
                    hold(roots[value], -1)
            continue
        if isinstance(op.target, Program):  # Its results are its own until it returns.
            yield from within(op)
        made = op.outs if op.base is None and not isinstance(op.target, Wait) else ()
        if isinstance(op.target, Start):
            made = results[op.outs[0]]
            scratch[op.outs[0]] = transport.scratch_bytes(op.comm, op.reads)
            held[_BUFFERS] += scratch[op.outs[0]]
        for value in made:
            hold(value)
        for value in op.outs:
            views[roots[value]] += 1
        if not isinstance(op.target, Program):
            yield from within(op)
        if isinstance(op.target, Wait):
            held[_BUFFERS] -= scratch.pop(op.reads[0])


def _padding(program: Program) -> dict[Value, int]:
    """The bytes that a value takes beyond its elements. A subgraph may return such a value."""
    found, of_subgraph = dict[Value, int](), functools.cache(_padding)
    operands = {op.outs[0]: op.reads for op in program.ops if isinstance(op.target, Start)}
    for op in program.ops:
        if isinstance(op.target, Wait) and op.kind in ("all_gather", "reduce_scatter"):
            extra = transport.padding_bytes(op.comm, operands[op.reads[0]])
            found.update(zip(op.outs, extra, strict=True))
        elif isinstance(op.target, Program):
            pairs = zip(op.outs, op.target.outputs, strict=True)
            found.update((v, of_subgraph(op.target).get(result, 0)) for v, result in pairs)
    return found


def _classified(program: Program) -> tuple[dict[Value, Value], dict[Value, int]]:
    """The root of each value, and the kind of each root that is no activation."""
    roots, kinds = {v: v for v in program.inputs}, dict.fromkeys(program.inputs, _ARGUMENTS)
    inner: dict[Program, dict[Value, int]] = {}
    for op in program.ops:
        for value in op.outs:
            roots[value] = value if op.base is None else roots[op.reads[op.base]]
        if isinstance(op.target, Wait) and not op.comm.is_explicit:
            inward = op.kind in ("all_gather", "fetch")
            for value in op.outs if inward else (*op.reads[1:], *op.outs):
                kinds.setdefault(roots[value], _WEIGHTS if inward else _GRADIENTS)
        elif isinstance(op.target, Program):  # It adds to sums, and may return kept weights.
            for value in op.written:
                kinds.setdefault(roots[value], _GRADIENTS)
            if op.target not in inner:
                inner[op.target] = _classified(op.target)[1]
            for value, result in zip(op.outs, op.target.outputs, strict=True):
                kinds[value] = inner[op.target].get(result, _ACTIVATIONS)
        elif op.call is not None and op.base is None:
            read = {kinds.get(roots[v], _ACTIVATIONS) for v in op.reads if v.dtype is not None}
            if read == {_WEIGHTS} or (read == {_GRADIENTS} and is_rearrangement(op)):
                kinds.update(dict.fromkeys(op.outs, read.pop()))
    return roots, kinds
