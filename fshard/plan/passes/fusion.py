"""Arranges a program so that Inductor, which sees one region at a time, moves few bytes.

A recording is what eager autograd does. It writes each intermediate that backward will read, such
as a norm's float32 copy of its input, and its elementwise work is cut up by waits and products.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import torch

from fshard.plan.analysis.cost_model import flops
from fshard.plan.analysis.dataflow import Flow, regions
from fshard.plan.ir.aten_ops import is_cast
from fshard.plan.ir.graph import Op, Program, Value, rearranged
from fshard.plan.passes.reductions import hoisted

_NEARBY = 2
"""How many products an operation may pass, and keep its operands for."""


class _Group:
    """Operations that stay together, and the storages that they read and set."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self.ops = flow, list[Op]()
        self._made, self._read, self._written = set[Value](), set[Value](), set[Value]()

    def add(self, op: Op) -> None:
        self.ops.append(op)
        self._made.update(op.outs)
        self._read.update(map(self._flow.root, op.reads))
        self._written.update(map(self._flow.root, op.written))

    def precedes(self, op: Op) -> bool:
        """Whether `op` must come after these."""
        needs = any(v in self._made or self._flow.root(v) in self._written for v in op.reads)
        return needs or any(self._flow.root(v) in self._read for v in op.written)


def widen_fusion_regions(program: Program, compiled: bool) -> Program:
    """Moves collectives and updates out of runs of elementwise work, which Inductor then fuses.

    A norm's weight is awaited in the middle of the norm. Here that wait moves up to the last matrix
    product, and what cannot move up moves down to the next. They keep their order among themselves.

        before: mm sin all_gather.wait(b) mul cos
        after:  mm all_gather.wait(b) sin mul cos
    """
    program = _join_readers(_join_producers(program))
    flow, ops = Flow(program), list[Op]()
    up, run, down = (_Group(flow) for _ in range(3))
    for op in program.ops:
        fixed = (op.impure and not op.is_random) or bool(op.bodies) or flops(op) > 0
        fusible = op.call is not None and not op.impure
        if fixed or (fusible and down.precedes(op)):
            ops += up.ops + run.ops + down.ops
            up, run, down = (_Group(flow) for _ in range(3))
        if fixed:
            ops.append(op)
        elif fusible:
            run.add(op)
        else:
            (down if down.ops or op.writes or run.precedes(op) else up).add(op)
    return program.running(ops)


def _join_producers(program: Program) -> Program:
    """Moves elementwise work up to the elementwise work whose result only it reads, through views.

    So the two halves of a gated activation's backward meet, and a copy for a product's sake.
    """
    flow, ops, chosen = Flow(program), program.ops, set[int]()
    for i, producer in enumerate(ops):
        chain, op = list[int](), producer
        while _is_elementwise(producer) and (op is producer or op.is_view) and len(op.outs) == 1:
            if len(readers := flow.readers[op.outs[0]]) != 1:
                break
            chain += readers
            op = ops[readers[0]]
        if chain and _is_elementwise(op) and op.outs[0].nbytes <= producer.outs[0].nbytes:
            others = [v for j in chain for v in ops[j].reads if flow.made.get(v) not in (i, *chain)]
            if flow.ready(op._replace(reads=(*others, *producer.outs)), chain[-1]) == i + 1:
                chosen.update(chain)
    return hoisted(program, flow, chosen)


def _join_readers(program: Program) -> Program:
    """Moves elementwise work down to its one elementwise reader, as a gated activation's halves."""
    flow, ops = Flow(program), program.ops
    products = list(itertools.accumulate(flops(op) > 0 for op in ops))
    before: dict[int, list[Op]] = defaultdict(list)
    moved: set[int] = set()
    for i in reversed(range(len(ops))):
        readers = flow.readers[ops[i].outs[0]] if _is_elementwise(ops[i]) else []
        if len(readers) != 1 or (at := readers[0]) in moved or not _is_elementwise(ops[at]):
            continue
        if 0 < products[at] - products[i] <= _NEARBY and flow.ready(ops[i], at) <= i:
            before[at].append(ops[i])
            moved.add(i)
    return program.running(rearranged(ops, before, moved))


def _is_elementwise(op: Op) -> bool:
    pure = len(op.outs) == 1 and not op.writes and not op.impure
    return pure and op.aten is not None and torch.Tag.pointwise in op.aten.tags


def recompute_cheap(program: Program, compiled: bool) -> Program:
    """Has each region compute elementwise values again, where that moves fewer bytes.

    Autograd saves `exp(sin(h))` in float32 for backward. Reading the bfloat16 `h` and computing it
    again within the fused kernel is cheaper, and then it is never written. As in torch.compile, a
    minimum cut chooses what a region reads.

        before: mm sin exp mm mm mm cos mm
        after:  mm sin exp mm mm mm sin exp cos mm
    """
    flow, ops, spans = Flow(program), list(program.ops), regions(program)
    fused = {i for span in spans for i in span}
    # Nothing is gained by computing again what must be in memory anyway.
    stored = {
        flow.root(v)
        for i, op in enumerate(ops)
        if i not in fused or (op.base is not None and not op.is_view)
        for v in (*op.reads, *op.outs)
    }.union(program.inputs)
    before: dict[int, list[Op]] = defaultdict(list)
    for span in spans:

        def recipe(root: Value, end: int = span.stop) -> Op | None:
            if root in stored or flow.is_written(root):
                return None
            op = program.ops[at := flow.made[root]]
            return op if _is_cheap(op) and flow.ready(op, end) <= at else None

        work = [i for i in span if not ops[i].is_view]
        read = dict.fromkeys(flow.root(v) for i in work for v in ops[i].reads if v.dtype)
        wanted = [root for root in read if flow.made.get(root, -1) < span.start]
        again = _cheapest(wanted, recipe, stored, flow)
        copies: dict[Value, Value] = {}
        for i in work:
            ops[i] = _reading_copies(ops[i], again, copies, before[i], program, flow)
        operands = (flow.root(v) for root in again for v in program.ops[flow.made[root]].reads)
        stored.update({*wanted, *operands} - again)
    return program.running(_without_unread(rearranged(ops, before)))


def _is_cheap(op: Op) -> bool:
    on_device = all(v.offload is None for v in op.reads)
    return (_is_elementwise(op) or is_cast(op)) and on_device


def _cheapest(
    wanted: Iterable[Value],
    recipe: Callable[[Value], Op | None],
    stored: Collection[Value],
    flow: Flow,
) -> set[Value]:
    """The roots to compute again so that `wanted` costs the fewest bytes. In a tie, the fewest."""
    if not any(map(recipe, wanted)):
        return set()
    import networkx  # It is slow to import.

    graph, due = networkx.DiGraph(), list(wanted)
    graph.add_edges_from((("read", root), "region") for root in wanted)
    graph.add_node("memory")
    while due:
        if ("made", root := due.pop()) in graph:
            continue
        passes = 1 if root in stored else 2  # It is read, and first written.
        graph.add_edge(("made", root), ("read", root), capacity=passes * root.nbytes)
        if (op := recipe(root)) is None:
            graph.add_edge("memory", ("made", root))
            continue
        # What is broadcast is small, and would be computed again for each element that reads it.
        size = math.prod(root.shape)
        operands = [v for v in map(flow.root, op.reads) if v.dtype and math.prod(v.shape) >= size]
        graph.add_edges_from((("read", v), ("made", root)) for v in operands)
        due += operands
    _, (_, inside) = networkx.minimum_cut(graph, "memory", "region")
    return {root for step, root in inside - {"region"} if step == "made"}


def _reading_copies(
    reader: Op,
    again: Collection[Value],
    copies: dict[Value, Value],
    added: list[Op],
    program: Program,
    flow: Flow,
) -> Op:
    """`reader` on `copies` of the roots in `again`. What makes new ones goes to `added`."""
    for value in reader.reads:
        if flow.root(value) in again and value not in copies:
            maker = program.ops[flow.made[value]]._replace(phase=reader.phase, remat_scope=0)
            maker = _reading_copies(maker, again, copies, added, program, flow)
            added.append(maker._replace(outs=tuple(out.twin() for out in maker.outs)))
            copies.update(zip(maker.outs, added[-1].outs, strict=True))
    return reader.reading(copies)


def _without_unread(ops: list[Op]) -> list[Op]:
    kept, read = list[Op](), set[Value]()
    for op in reversed(ops):
        if not (op.is_view or _is_cheap(op)) or not read.isdisjoint(op.outs):
            kept.append(op)
            read.update(op.reads)
    return kept[::-1]
