"""Rewrites a program so that backward reads recomputed values."""

from collections import defaultdict
from collections.abc import Mapping

from fshard.plan.budget.liveness import Graph, Unit, is_late, statistics
from fshard.plan.ir.aten_ops import arguments, calling
from fshard.plan.ir.graph import Op, Program, Value, rearranged
from fshard.plan.passes.remat import with_same_draws


def replayed(program: Program, graph: Graph, when: Mapping[Unit, int]) -> Program:
    """No collective starts in another order. The wait for a weight may come earlier."""
    ops, flow = list(program.ops), graph.flow
    before: dict[int, list[Op]] = defaultdict(list)
    twins: dict[tuple[Value, Value], Value] = {}
    """What stands for a value, given what stands for its root."""
    roots: dict[Value, Value] = {}
    early_waits: set[int] = set()

    def stand_in(value: Value, at: int) -> Value:
        root = flow.root(value)
        new = roots.get(root) or graph.source(root, at)
        if new in graph.copies and (wait := flow.made[new]) >= at and wait not in early_waits:
            early_waits.add(wait)
            before[at].append(ops[wait])
        if value is root or new is root:
            return new if value is root else value
        if (value, new) not in twins:
            view = program.ops[flow.made[value]]
            outs = tuple(out.twin() for out in view.outs)
            repeat(view._replace(reads=tuple(stand_in(v, at) for v in view.reads), outs=outs), at)
            twins.update(((old, new), out) for old, out in zip(view.outs, outs, strict=True))
        return twins[value, new]

    def repeat(op: Op, at: int) -> None:
        before[at].append(op._replace(phase=ops[at].phase, remat_scope=0, impure=False))

    due: dict[int, list[int]] = defaultdict(list)
    for unit, at in when.items():
        due[at] += unit.places
    first_late = {root: unit.first_late or len(ops) for unit in when for root in unit.made}
    for at, reader in enumerate(program.ops):
        for i in sorted(due.get(at, ())):
            if program.ops[i].base is not None:
                continue
            op = _without_statistics(program.ops[i])
            op = op._replace(reads=tuple(stand_in(v, at) for v in op.reads))
            roots.update((out, out.twin()) for out in op.outs)
            saves, again = with_same_draws(op._replace(outs=tuple(map(roots.__getitem__, op.outs))))
            before[i] += saves
            before[at] += [x._replace(phase=reader.phase, remat_scope=0) for x in again]
        if is_late(reader):
            old = (
                v for v in reader.reads if flow.made.get(v, at) < first_late.get(flow.root(v), 0)
            )
            ops[at] = reader.reading({v: stand_in(v, at) for v in old})
    return program.running(rearranged(ops, before, early_waits))


def _without_statistics(op: Op) -> Op:
    if not statistics(op):
        return op
    args = arguments(op)
    bare = calling(op, op.target, [*args[:3], None, None, *args[5:]])
    assert op.call is not None and bare.call is not None
    return bare._replace(outs=op.outs, call=bare.call._replace(unpack=op.call.unpack))
