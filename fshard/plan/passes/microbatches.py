"""Carries gathered weights, and sums of gradients, from one microbatch to the next.

Each microbatch gathers the same weights, and reduces gradients that are then only added up. So a
weight can be *kept*: the first microbatch gathers it, and hands it to the others. And since a
reduction is linear, it can be *deferred*: microbatches add up its operand, and only the last one
reduces. Either costs the memory of a full tensor, and saves nearly all of that leaf's traffic.

    recorded   [gather(w) ... reduce(g) add]  [gather(w) ... reduce(g) add]  [gather(w) ...]
    planned    [gather(w) ... s += g]         [... s += g]                   [... s += g reduce(s)]

The first and the last microbatch get subgraphs of their own, so their collectives overlap with
computation like any others. Each leaf is chosen by itself, smallest first. That spreads the traffic
that is left over all layers, and depends on no rank's batch.

The catches:

- Microbatches need not run alike. `analysis/microbatches.py` finds what they have in common.
- What precedes a reduction, such as the mask of a weightless microbatch, must still run in each.
- A sum of 16-bit gradients is kept in float32.
- A subgraph cannot free its inputs, so the last would hold every sum beside every shard. It takes
  the sums out of a list instead, which makes them its own.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.microbatches import Shared, find_microbatches, is_plain_sum
from fshard.plan.ir.aten_ops import calling, is_cast, writing
from fshard.plan.ir.graph import Carried, Op, Program, Value
from fshard.plan.passes.gathers import place_gathers
from fshard.plan.passes.simplify import eliminate_dead_code
from fshard.plan.schedule import Limits
from fshard.utils.tensors import summable

aten = torch.ops.aten

_Held = Mapping[object, Value]
"""The kept weight or the running sum of each collective, by its target."""


def carry(
    program: Program, limits: Limits, defer_bytes: float, plan: Callable[[Program], Program]
) -> Program:
    """Keeps `limits.keep_bytes` of weights. Defers the free reductions, and `defer_bytes` more.

    `plan` does the rest for a subgraph whose gathers have been placed.
    """
    ops, carried = [[op] for op in program.ops], list[Carried]()
    flow = Flow(program)
    for places, gathers, reductions in find_microbatches(program):
        kept = {x: x.op.outs[0].twin() for x in _within(gathers, limits.keep_bytes)}
        deferred = {x: _sum_for(x.op) for x in _deferred(reductions, defer_bytes)}
        for x, value in (kept | deferred).items():
            carried.append(Carried(x.op.comm.kind, x.op.comm.layouts[0].path, value.nbytes))
        # What is left may keep other weights from forward to backward, as without microbatches.
        spare = limits.keep_bytes - sum(x.op.comm_bytes for x in kept)
        within = limits._replace(keep_bytes=spare if len(kept) == len(gathers) else 0)
        calls = [program.ops[i] for i in places]
        zeros = {
            v
            for v in flow.made.keys() & calls[-1].written
            if program.ops[flow.made[v]].target is aten.zeros_like.default
            and flow.readers[v][0] >= places[0]
        }
        calls = _carrying(calls, _by_target(kept), _by_target(deferred), zeros, within, plan)
        for i, call in zip(places, calls, strict=True):
            ops[i] = [call]
        if deferred:
            ops[places[0]][:0] = [_zeros(calls[0], x) for x in deferred.values()]
            ops[places[-1]][:0] = [
                calls[-1].sibling(_pack, deferred.values(), calls[-1].reads[-1:])
            ]
        for total in zeros.intersection(calls[-1].outs):
            ops[flow.made[total]] = []
    return dataclasses.replace(program.running(itertools.chain(*ops)), carried=tuple(carried))


def _within(shared: Sequence[Shared], most: float) -> list[Shared]:
    held = itertools.accumulate(x.op.comm_bytes for x in shared)
    return [x for x, nbytes in zip(shared, held, strict=True) if nbytes <= most]


def _deferred(reductions: Sequence[Shared], most: float) -> list[Shared]:
    """A reduction over replicas needs no sum of its own after one that is deferred."""
    chosen = _within([x for x in reductions if not x.is_free], most)
    chosen += [x for x in reductions if x.is_free]
    results = {x.op.outs[0] for x in chosen}
    return [x for x in chosen if x.op.reads[0] not in results]


def _sum_for(reduction: Op) -> Value:
    (term,) = reduction.reads
    return Value.dense(term.shape, summable(reduction.comm.dtype), term.device)


def _by_target(values: Mapping[Shared, Value]) -> _Held:
    return {comm: value for x, value in values.items() for comm in x.comms}


def _carrying(
    calls: Sequence[Op],
    weights: _Held,
    sums: _Held,
    zeros: Collection[Value],
    limits: Limits,
    plan: Callable[[Program], Program],
) -> list[Op]:
    """Calls of planned subgraphs. The last one's last operand is the list of `sums`, if any."""
    planned: dict[object, tuple[Program, tuple[int, ...]]] = {}
    result: list[Op] = []
    for number, call in enumerate(calls):
        (recorded,), outs = call.bodies, call.outs
        given = dict(zip(recorded.inputs, call.reads, strict=True))
        gathers, reduces = bool(weights) and number == 0, bool(sums) and number == len(calls) - 1
        if (key := (recorded, gathers, reduces)) not in planned:
            subgraph = _keeping(place_gathers(recorded, limits), weights, gathers=gathers)
            outs += tuple(dict.fromkeys(weights.values())) if gathers else ()
            if reduces:
                used = {v for earlier in result for v in earlier.reads}
                empty = [v for v, x in given.items() if x in zeros and x not in used]
                subgraph, totals = _returning(_reducing(subgraph, sums), empty)
                outs += tuple(given[v] for v in totals)
            else:
                inputs = (*subgraph.inputs, *dict.fromkeys(sums.values()))
                subgraph = Program(inputs, tuple(_summing(subgraph.ops, sums)))
            subgraph = eliminate_dead_code(subgraph)
            flow = Flow(subgraph)
            inputs = tuple(v for v in subgraph.inputs if flow.readers[v])
            writes = tuple(i for i, v in enumerate(inputs) if flow.is_written(v))
            planned[key] = plan(Program(inputs, subgraph.ops)), writes
        subgraph, writes = planned[key]
        reads = tuple(given.get(v, v) for v in subgraph.inputs)
        result.append(call._replace(target=subgraph, reads=reads, outs=outs, writes=writes))
    return result


def _keeping(subgraph: Program, weights: _Held, *, gathers: bool) -> Program:
    """If it `gathers` the weights, it does so once and returns them. Else they are inputs."""
    ops, same, gathered = list[Op](), dict[Value, Value](), set[Value]()
    for op in subgraph.ops:
        if (weight := weights.get(op.target)) is None:
            ops.append(op.reading(same))
            continue
        same[op.outs[0]] = weight
        if gathers and weight not in gathered:
            gathered.add(weight)
            ops.append(op.reading(same)._replace(outs=(weight,)))
    kept = dict.fromkeys(weights.values())
    if gathers:
        return subgraph.running([*ops[:-1], ops[-1]._replace(reads=(*ops[-1].reads, *kept))])
    return Program((*subgraph.inputs, *kept), tuple(ops))


def _summing(ops: Iterable[Op], sums: _Held, spared: Container[object] = ()) -> Iterator[Op]:
    """Adds to each sum in place of its reductions, whose results then count as zero."""
    zeros, same = set[Value](), dict[Value, Value]()
    for op in ops:
        op = op.reading(same)
        terms = op.reads[1:] if op.target is aten.add_.Tensor else op.reads
        nonzero = [v for v in terms if v not in zeros]
        if op.target in spared:
            yield op
        elif op.target in sums or (terms and not nonzero):
            yield from (writing(op, aten.add_.Tensor, [sums[op.target], v]) for v in nonzero)
            yield from (_zeros(op, v) for v in op.outs)
            zeros.update(op.outs)
        elif len(nonzero) == 1 and is_plain_sum(op):
            same[op.outs[0]] = nonzero[0]
        else:
            yield op


def _reducing(subgraph: Program, sums: _Held) -> Program:
    """Reduces each sum, with this microbatch's terms. The sums come in a list, as the last input.

    A sum of bfloat16 terms is rounded once, and travels as they would have. One of float16 terms
    could overflow, so it stays in float32 from there on.
    """
    packed, widened = Value(), dict[Value, Value]()
    ops = [subgraph.ops[0].sibling(_deferred_sums, [packed], dict.fromkeys(sums.values()))]
    last_of_sum = {sums[op.target]: op.target for op in subgraph.ops if op.target in sums}
    for op in _summing(subgraph.ops, sums, spared=set(last_of_sum.values())):
        is_wide = not widened.keys().isdisjoint(op.reads) and not is_cast(op)
        op = op.reading(widened)
        if op.target in sums:
            ops += _last_term(op, sums[op.target])
            op = op._replace(reads=(*ops[-1].outs, *ops[-1].written))
            is_wide = op.comm.dtype is torch.float16
        if is_wide:
            widened.update((v, dataclasses.replace(v, dtype=torch.float32)) for v in op.outs)
            target = dataclasses.replace(op.comm, dtype=torch.float32) if op.kind else op.target
            op = op._replace(target=target, outs=tuple(widened[v] for v in op.outs))
        ops.append(op)
    return Program((*subgraph.inputs, packed), tuple(ops))


def _last_term(reduction: Op, total: Value) -> Iterator[Op]:
    """What gives `reduction` its new operand."""
    operands = [total, *reduction.reads]
    if reduction.kind == "reduce_scatter":
        yield writing(reduction, aten.add_.Tensor, operands)
    else:  # A write would keep the all-reduce from moving up to the wait for its term.
        yield calling(reduction, aten.add.Tensor, operands, total := total.twin())
    if (dtype := reduction.comm.dtype) is torch.bfloat16:
        narrow = dataclasses.replace(total, dtype=dtype)
        yield calling(reduction, aten._to_copy.default, [total], narrow, dtype=dtype)


def _returning(subgraph: Program, empty: Collection[Value]) -> tuple[Program, list[Value]]:
    """Returns the one term of each total that is still `empty`, which then need never exist."""
    flow, terms, dropped = Flow(subgraph), dict[Value, Value](), set[int]()
    for total in (v for v in empty if len(flow.readers[v]) == 1):
        op = subgraph.ops[at := flow.readers[total][0]]
        term = op.reads[-1]
        only_adds = op.target is aten.add_.Tensor and op.call and not op.call.kwargs
        is_spare = term in flow.made and flow.root(term) is term and flow.readers[term] == [at]
        if only_adds and is_spare and term.meta == total.meta:
            terms[total] = term
            dropped.add(at)
    *ops, end = (op for i, op in enumerate(subgraph.ops) if i not in dropped)
    return subgraph.running([*ops, end._replace(reads=(*end.reads, *terms.values()))]), list(terms)


def _zeros(like: Op, out: Value) -> Op:
    return calling(like, aten.zeros.default, [out.shape], out, dtype=out.dtype, device=out.device)


def _pack(*sums: Tensor) -> list[list[Tensor]]:
    return [list(sums)]


def _deferred_sums(packed: list[Tensor]) -> list[Tensor]:
    sums = packed.copy()
    packed.clear()
    return sums
