"""The collectives that microbatches have in common, and so could run once for all of them.

Microbatches need not run alike, so each collective gets a name that says what it does. A gather is
named by how its shard is computed from what no microbatch changes. A reduction is named by the
linear steps that take its result to a total, which no microbatch reads. What has the same name in
every subgraph is shared, also between two calls of `fsdp` within a microbatch.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import arguments, is_rearrangement
from fshard.plan.ir.graph import Op, Program, Value, is_comm

aten = torch.ops.aten

_REDUCTIONS = ("reduce_scatter", "all_reduce")


@dataclass(frozen=True, eq=False)
class Shared:
    """A gather that could be kept, or a reduction that could be deferred."""

    op: Op
    """As the first microbatch has it."""
    is_free: bool
    """Whether its sum only takes the place of the total, as one over replicas does."""
    comms: tuple[CommOp, ...]
    """Its targets in all subgraphs, by which it is known again once gathers have been placed."""


class Microbatches(NamedTuple):
    """The places of one `accumulate`'s calls, and what they share, smallest first."""

    places: list[int]
    gathers: list[Shared]
    reductions: list[Shared]


def find_microbatches(program: Program) -> Iterator[Microbatches]:
    flow = Flow(program)
    steps = (i for i, op in enumerate(program.ops) if op.target is not Tensor.size)
    for is_call, group in itertools.groupby(steps, lambda i: bool(program.ops[i].bodies)):
        if not is_call:
            continue
        if len(places := list(group)) == 1:
            yield Microbatches(places, [], [])
            continue
        calls = [program.ops[i] for i in places]
        written = {flow.root(v) for call in calls for v in call.written}
        common = set.intersection(*(set(call.reads) for call in calls))
        fixed = {v for v in common if flow.root(v) not in written}
        totals = {v for v in common & written if v in flow.made and flow.readers[v][0] == places[0]}
        subgraphs, numbers = _arguments(calls).items(), dict[object, int]()
        gathers = _in_all(_gathers(*each, fixed, numbers) for each in subgraphs)
        reductions = _in_all(_reductions(*each, totals) for each in subgraphs)
        yield Microbatches(places, gathers, reductions)


def _arguments(calls: Sequence[Op]) -> dict[Program, dict[Value, Value]]:
    """For each subgraph, the inputs for which all its calls pass one value, and that value."""
    found: dict[Program, dict[Value, Value]] = {}
    for call in calls:
        (subgraph,) = call.bodies
        given = dict(zip(subgraph.inputs, call.reads, strict=True))
        found[subgraph] = {v: x for v, x in found.get(subgraph, given).items() if given[v] is x}
    return found


_Named = Iterable[tuple[object, Op, bool]]
"""Collectives, each with a name that it has in any subgraph, and whether it is free."""


def _in_all(subgraphs: Iterable[_Named]) -> list[Shared]:
    found: dict[object, list[tuple[Op, bool]]] = defaultdict(list)
    names: list[set[object]] = []
    for named in subgraphs:
        names.append(set())
        for name, op, is_free in named:
            names[-1].add(name)
            found[name].append((op, is_free))
    common = set.intersection(*names)
    shared = (
        Shared(*alike[0], tuple(op.comm for op, _ in alike))
        for name, alike in found.items()
        if name in common
    )
    return sorted(shared, key=lambda x: x.op.comm_bytes)


def _action(op: Op) -> object:
    """Equal for operations that do the same to their operands."""
    return (op.comm.bucket_key, op.comm.layouts) if op.kind else (op.target, repr(op.call))


def _gathers(
    subgraph: Program,
    given: Mapping[Value, Value],
    fixed: Collection[Value],
    numbers: dict[object, int],
) -> _Named:
    """The gathers of what is computed from `fixed` values alone. Each such computation, in any
    subgraph, is named by its entry in `numbers`."""
    flow = Flow(subgraph)
    names: dict[Value, object] = {v: x for v, x in given.items() if x in fixed}
    for op in subgraph.ops:
        is_pure = (op.aten or is_comm(op, "all_gather", "fetch")) and not (op.impure or op.writes)
        if is_pure and all(v in names for v in op.reads) and not any(map(flow.is_written, op.outs)):
            name = numbers.setdefault((_action(op), *map(names.get, op.reads)), len(numbers))
            names.update((v, (name, i)) for i, v in enumerate(op.outs))
            if is_comm(op, "all_gather") and (op.comm.mesh.size > 1 or op.comm.layouts[0].offload):
                yield name, op, False


def _reductions(
    subgraph: Program, given: Mapping[Value, Value], totals: Collection[Value]
) -> _Named:
    """The reductions whose results only add to `totals`, named by the steps on the way."""
    flow, ops = Flow(subgraph), subgraph.ops
    names: dict[Value, object] = {}
    offloaded: set[Value] = set()
    for i, op in reversed(list(enumerate(ops))):
        if op.target is aten.add_.Tensor and given.get(total := op.reads[0]) in totals:
            if flow.readers[total] == [i]:
                names[total] = given[total]
                offloaded.update(op.reads if total.offload else ())
        elif _is_linear(op) and len(readers := flow.readers[out := op.outs[0]]) == 1:
            reader = ops[readers[0]]
            result = (*reader.written, *reader.outs, out)[0]
            if result in names and not flow.is_written(out):
                step = _action(reader), reader.reads.index(out)
                names[out] = names[result] if is_plain_sum(reader) else (step, names[result])
                offloaded.update([out] if result in offloaded else ())
    for op in ops:
        if not is_comm(op, *_REDUCTIONS) or (out := op.outs[0]) not in names:
            continue
        if op.comm.mesh.size > 1 or out in offloaded:
            yield (_action(op), names[out]), op, op.kind == "all_reduce" and out not in offloaded


def _is_linear(op: Op) -> bool:
    dtypes = (None if v.symbolic else v.dtype for v in (*op.reads, *op.outs))
    if len(op.outs) != 1 or not all(x and (x.is_floating_point or x.is_complex) for x in dtypes):
        return False
    if op.target in (aten.mul.Tensor, aten.div.Tensor):
        return op.reads == (arguments(op)[0],)
    if op.target is aten.add.Tensor:
        return len(op.reads) == 2
    moves = is_comm(op, *_REDUCTIONS, "store")
    return moves or is_rearrangement(op) or op.target is aten.stack.default


def is_plain_sum(op: Op) -> bool:
    """Whether `op` adds two tensors like its result, as autograd does for a leaf's two uses."""
    alike = len(op.reads) == 2 and len({v.meta for v in (*op.reads, *op.outs)}) == 1
    return op.target is aten.add.Tensor and alike and op.call is not None and not op.call.kwargs
