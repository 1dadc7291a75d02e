"""Cuts a region into loops, and puts them in the program in its place.

Only the stretch of the program from the region's first operation to its last is looked at.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import calling, viewing, writing
from fshard.plan.ir.graph import Op, Value, Wait
from fshard.plan.passes.tiling import rules
from fshard.plan.passes.tiling.body import stored
from fshard.plan.passes.tiling.loop import RowLoop
from fshard.plan.passes.tiling.region import Region
from fshard.plan.passes.tiling.rules import PRODUCTS, RESHAPES, Rows, Shared, kind
from fshard.plan.passes.tiling.tiles import Slot, Step

aten = torch.ops.aten


class Stages:
    """Which loop can run each operation of `ops`. Loops are numbered from 0.

    An operation that reads a tile of another's result can run in the same loop. One that needs all
    of that result must wait for the next. Narrow operations that work row by row may join a loop,
    such as those from a token's log-probability to its cotangent, unless they are `reserved`.
    """

    def __init__(
        self, ops: Sequence[Op], flow: Flow, region: Region, reserved: Collection[Value]
    ) -> None:
        self.ops, self.flow, self.region, self.reserved = ops, flow, region, reserved
        self.after = _dependencies(ops, flow)
        self.made = {value: i for i, op in enumerate(ops) for value in op.outs}
        self.steps: dict[int, Step] = {}
        """What could run in a loop."""
        self.owned: set[int] = set()
        """What runs nowhere else."""
        self.loop: dict[int, int] = {}
        """The first loop that could run each of the `steps`."""
        self.done: list[int] = []
        """How many loops must end before the results of each operation exist whole."""
        tiled: dict[Value, Slot] = {}
        for i, op in enumerate(ops):
            self.done.append(max((self.done[j] for j in self.after[i]), default=0))
            own = region.steps.get(op.outs[0]) if op.outs else None
            step = own or self._joining(op, tiled)
            if step is None:
                continue
            near = {self.made[x.value] for x in step.reads if tiled.get(x.value) == x}
            near -= {self.made.get(x.value) for x in step.reads if tiled.get(x.value) != x}
            waits = (self.loop[j] if j in near else self.done[j] for j in self.after[i])
            self.steps[i], self.loop[i] = step, max(waits, default=0)
            if own or self._finishes(i, near):
                self.owned.add(i)
                self.done[i] = self.loop[i] + 1
            tiled.update((x.value, x) for x in step.outs if isinstance(x.role, Rows))

    def _joining(self, op: Op, tiled: Mapping[Value, Slot]) -> Step | None:
        place = next((place for place, value in enumerate(op.reads) if value in tiled), None)
        if place is None or kind(op) in PRODUCTS:
            return None
        if any(v in self.reserved or self.flow.is_written(v) for v in op.outs):
            return None
        found = rules.roles(op, place, tiled[op.reads[place]].rows)
        return Step(op, tuple(found)) if found and Shared.SUM not in found else None

    def _finishes(self, i: int, near: Collection[int]) -> bool:
        """Whether it only reshapes or adds results of one loop, which then need not be kept."""
        op, tensors = self.ops[i], [v for v in self.ops[i].reads if v.dtype]
        if kind(op) not in RESHAPES and (kind(op) != "add" or len(tensors) < 2):
            return False
        makers = [self.made.get(v, -1) for v in tensors]
        ours = all(j in near and j in self.owned and self.loop[j] == self.loop[i] for j in makers)
        return ours and all(len(self.flow.readers[v]) == 1 for v in tensors)

    def sinks(self) -> dict[int, list[int]]:
        """For each loop, the operations that give its results."""
        found = defaultdict(list)
        for i in sorted(self.owned):
            if any(value not in self.region.wide for value in self.ops[i].outs):
                found[self.loop[i]].append(i)
        return found

    def body(self, number: int, sinks: Sequence[int]) -> list[int]:
        """What a loop runs. What is wide is computed again, and what is narrow and done is read."""
        body, due = set(sinks), list(sinks)
        while due:
            for value in self.ops[due.pop()].reads:
                i = self.made.get(value, -1)
                needed = i in self.steps and (value in self.region.wide or self.done[i] > number)
                if needed and i not in body:
                    body.add(i)
                    due.append(i)
        return sorted(body)


def _dependencies(ops: Sequence[Op], flow: Flow) -> list[set[int]]:
    """What each operation must follow: for its operands, for writes, and for its turn.

    Collectives start in turn, and so do draws and writes to arguments, which ranks count alike.
    """
    after, turn = list[set[int]](), set[int]()
    made, wrote, read = dict[Value, int](), dict[Value, int](), defaultdict[Value, set[int]](set)
    for i, op in enumerate(ops):
        roots, written = set(map(flow.root, op.reads)), set(map(flow.root, op.written))
        needs = {made[v] for v in op.reads if v in made} | {wrote[v] for v in roots if v in wrote}
        for root in roots:
            read[root].add(i)
        for root in written:
            needs |= read.pop(root) - {i}
            wrote[root] = i
        is_opaque = op.call is None and not isinstance(op.target, Wait | RowLoop)
        outside = any(root not in flow.made and root not in made for root in written)
        if op.impure or op.is_random or is_opaque or outside:
            needs, turn = needs | turn, {i}
        made.update(dict.fromkeys(op.outs, i))
        after.append(needs)
    return after


def with_factor_last(stages: Stages) -> Stages | None:
    """The same, with no second loop, if all that this waits for is a number that it is linear in.

    For `loss ** 2`, backward starts from `2 * loss`, which needs every row. So the first loop runs
    backward from 1, and its results are multiplied by that number afterwards.
    """
    ops, flow, region = stages.ops, stages.flow, stages.region
    zeros = {v for op in ops if rules.gives_zeros(op) for v in op.outs if not flow.is_written(v)}
    late = {v for v, i in stages.made.items() if stages.loop.get(i, stages.done[i])}
    second = {i for i in stages.owned if stages.loop[i]}
    scaled, wanted = set[int](), set[Value]()
    for i in reversed(range(len(ops))):
        if i < min(second) and [v.shape for v in wanted] == [()]:
            break
        if i in second or not wanted.isdisjoint(ops[i].outs):
            of_another = ops[i].outs[0] in stages.reserved and i not in second
            if of_another or ops[i].writes or not rules.is_linear(ops[i], late, zeros):
                return None
            scaled.add(i)
            wanted = wanted.difference(ops[i].outs) | late.intersection(ops[i].reads)
    read = {v for i in scaled for v in ops[i].reads}
    if [v.shape for v in wanted] != [()] or any(map(flow.is_written, read & late)):
        return None
    if any(v.dtype == torch.float16 for v in read):
        return None  # Without the factor, which has the loss's scale, small gradients would vanish.

    (factor,) = wanted
    twins = {v: v.twin() for v in (factor, *(v for i in scaled for v in ops[i].outs))}
    where = {"dtype": factor.dtype, "device": factor.device}
    new = [calling(ops[0], aten.ones.default, [()], twins[factor], **where)]
    steps = dict(region.steps)
    for i, op in enumerate(ops):
        if i not in scaled or op.outs[0] not in steps:
            new.append(op)
        if i in scaled:
            new.append(op.reading(twins)._replace(outs=tuple(twins[v] for v in op.outs)))
        if i in scaled and (step := steps.pop(op.outs[0], None)):
            steps[new[-1].outs[0]] = step._replace(op=new[-1])
            for value in (v for v in op.outs if v not in region.wide):
                if value in read:
                    new.append(calling(op, aten.mul.Tensor, [twins[value], factor], value))
                else:
                    new.append(writing(op, aten.mul_.Tensor, [twins[value], factor]))
                    new.append(viewing(op, aten.alias.default, [twins[value]], value))
    region = Region(region.seed, steps, {twins.get(v, v) for v in region.wide})
    found = Stages(new, flow, region, stages.reserved)
    return found if len(found.sinks()) == 1 else None


def looped(
    stages: Stages, new_loop: Callable[[tuple[Step, ...], tuple[Slot, ...]], RowLoop]
) -> list[Op] | None:
    """Each loop runs as soon as it can, and only what needs a loop is put off.

    There is no such order if, say, a weight is overwritten before the last loop could read it.
    """
    ops, after, owned = stages.ops, stages.after, stages.owned
    nodes = {i: [op] for i, op in enumerate(ops) if i not in owned}
    needs = {i: after[i] - owned for i in nodes}
    writers = [i for i in nodes if ops[i].writes]
    for number, sinks in stages.sinks().items():
        body, first = stages.body(number, sinks), ops[sinks[0]]
        results = (
            x for i in sinks for x in stages.steps[i].outs if x.value not in stages.region.wide
        )
        steps = [stages.steps[i] for i in body]
        steps = [x._replace(op=x.op._replace(phase=max(x.op.phase, first.phase))) for x in steps]
        at = min(i for i in owned if stages.loop[i] == number)
        nodes[at] = _running(first, new_loop(tuple(steps), tuple(results)))
        needs[at] = {j for i in body for j in after[i] if ops[j].writes}
        for i in writers:
            if not after[i].isdisjoint(body):
                needs[i].add(at)
    makers = {value: i for i, node in nodes.items() for op in node for value in op.outs}
    for i, node in nodes.items():
        needs[i].update(makers[v] for v in node[0].reads if v in makers)
    order = _earliest_first(needs)
    return [op for i in order for op in nodes[i]] if len(order) == len(nodes) else None


def _running(like: Op, loop: RowLoop) -> list[Op]:
    """The operation that runs `loop`, and those that round its sums."""
    outs = list(map(stored, loop.results))
    ops = [like.sibling(loop, (slot.value for slot in loop.operands), outs)]
    for slot, total in zip(loop.results, outs, strict=True):
        if total is not slot.value:
            maker = next(step.op for step in loop.steps if slot.value in step.op.outs)
            ops.append(
                calling(maker, aten._to_copy.default, [total], slot.value, dtype=slot.value.dtype)
            )
    return ops


def _earliest_first(needs: Mapping[int, set[int]]) -> list[int]:
    """A topological order that keeps to the numbers where it can. It leaves out any cycle."""
    followers, waiting = defaultdict(list), {i: len(earlier) for i, earlier in needs.items()}
    for i, earlier in needs.items():
        for j in earlier:
            followers[j].append(i)
    ready, order = sorted(i for i in needs if not waiting[i]), []
    while ready:
        order.append(j := heapq.heappop(ready))
        for i in followers[j]:
            waiting[i] -= 1
            if not waiting[i]:
                heapq.heappush(ready, i)
    return order
