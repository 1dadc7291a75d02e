"""Decides where each weight is gathered, and in which dtype."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import calling, is_cast, viewing
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait, is_comm
from fshard.plan.passes.simplify import eliminate_dead_code
from fshard.plan.passes.weights import Use, find_weights, is_vector
from fshard.plan.schedule import Limits

aten = torch.ops.aten


def fold_casts(program: Program) -> Program:
    """Gathers a weight in the narrower dtype, if that is the only one in which it is read.

    That is exact, and halves the traffic. A cast or fetch of the shard also becomes part of the
    gather, so that it happens whenever the gather does.

        before: all_gather(a) cast mm
        after:  all_gather(a) mm
    """
    ops, flow = list(program.ops), Flow(program)
    same: dict[Value, Value] = {}
    for i, op in enumerate(program.ops):
        if not is_comm(op, "all_gather"):
            continue
        (source,), (full,), comm = op.reads, op.outs, op.comm
        if (cast := _sole_step(source, program, flow)) and is_cast(cast):
            source = cast.reads[0]
        elif casts := _narrowing_readers(full, program, flow):
            full = casts[0].outs[0].twin()
            comm = dataclasses.replace(comm, dtype=full.dtype or comm.dtype)
            same.update((cast.outs[0], full) for cast in casts)
        if (fetch := _sole_step(source, program, flow)) and is_comm(fetch, "fetch"):
            layout = comm.layouts[0].offloaded_to(fetch.comm.layouts[0].offload)
            source, comm = fetch.reads[0], dataclasses.replace(comm, layouts=(layout,))
        ops[i] = op._replace(target=comm, reads=(source,), outs=(full,))
    return eliminate_dead_code(program.running(op.reading(same) for op in ops))


def fold_gradient_casts(program: Program) -> Program:
    """On GPUs, leaves a gradient's cast to its reduction, which casts and packs it in one kernel.

    The collectives stay as they are, so ranks need not fold alike. CPU ranks pack nothing.

        before: cast reduce_scatter.start(a)
        after:  reduce_scatter.start(a)
    """
    flow, sources = Flow(program), dict[Value, Value]()
    for op in program.ops:
        scatters = isinstance(op.target, Start) and op.kind == "reduce_scatter"
        if scatters and op.comm.mesh.device.type != "cpu":
            for full in op.reads:
                cast, only_here = _sole_step(full, program, flow), len(flow.readers[full]) == 2
                if cast and is_cast(cast) and only_here and cast.reads[0].nbytes < full.nbytes:
                    sources[full] = cast.reads[0]
    return program.running(
        op.reading(sources) if isinstance(op.target, Start | Wait) else op
        for op in program.ops
        if not (op.outs and op.outs[0] in sources)
    )


def _sole_step(value: Value, program: Program, flow: Flow) -> Op | None:
    """The operation that made `value` from one other, if neither changes afterwards."""
    if value not in flow.made or flow.is_written(value):
        return None
    op = program.ops[flow.made[value]]
    return op if len(op.reads) == 1 and not flow.is_written(op.reads[0], flow.made[value]) else None


def _narrowing_readers(full: Value, program: Program, flow: Flow) -> list[Op]:
    readers = [program.ops[i] for i in flow.readers[full]]
    if not readers or not all(map(is_cast, readers)):
        return []
    outs = [op.outs[0] for op in readers]
    alike = len({out.dtype for out in outs}) == 1 and outs[0].nbytes < full.nbytes
    shared = len(outs) > 1 and any(flow.last_use(out) == len(program.ops) - 1 for out in outs)
    return readers if alike and not shared and not any(map(flow.is_written, outs)) else []


def place_gathers(program: Program, limits: Limits) -> Program:
    """Moves each gather to the weight's first use, and gathers again where it is not kept.

    As recorded, `fsdp` gathers every weight at the start and autograd holds it until backward, so
    the whole model would be in memory at once.

        before: all_gather(a) all_gather(b) all_gather(c) sin sin sin cos cos cos
        after:  all_gather(a) sin all_gather(b) sin all_gather(c) sin cos cos all_gather(b) cos

    Here `c` was used last and so is kept, and backward never reads `a`.
    """
    recipes, _, uses = find_weights(program, Flow(program))
    sizes = {use.weight: recipes[use.weight].comm_bytes for use in uses}  # Equal on all ranks.
    kept = _kept(program.ops, uses, sizes, limits)
    dropped: dict[int, list[Value]] = {}
    for number, use in enumerate(uses):
        stale = dropped.setdefault(use.at, [])
        if number not in kept:
            stale.append(use.weight)

    rebuilder = _Rebuilder(recipes)
    for i, op in enumerate(program.ops):
        if i in dropped:
            rebuilder.add_use(op, dropped[i])
        elif not (op.outs and op.outs[0] in recipes):
            rebuilder.ops.append(op)
    return program.running(rebuilder.ops)


class _Rebuilder:
    """Makes each weight just before the operation that uses it.

    What is computed from a gathered weight may be far larger, so it is not kept with it. It serves
    again only if it is needed soon, as in a loop over a stack of experts.
    """

    _SOON = 8
    """Within a pass, in operations that use weights."""

    def __init__(self, recipes: Mapping[Value, Op]) -> None:
        self.ops: list[Op] = []
        self._recipes, self._users = recipes, list[Op]()
        self._latest: dict[Value, Value] = {}
        self._last_user: dict[Value, int] = {}
        self._views: dict[tuple[Value, Value], Value] = {}

    def add_use(self, op: Op, gathers: Sequence[Value]) -> None:
        self._users.append(op)
        for weight in gathers:
            self._latest[weight] = self._repeat(weight, self._recipes[weight].reads)[weight]
        reads = tuple(map(self._rebuilt, op.reads))
        self.ops.append(op._replace(reads=reads))

    def _rebuilt(self, value: Value) -> Value:
        recipe = self._recipes.get(value)
        if recipe is None or is_comm(recipe, "all_gather"):
            return self._latest.get(value, value)
        if recipe.base is not None:
            base = self._rebuilt(recipe.reads[0])
            if (value, base) not in self._views:
                made = self._repeat(value, (base, *recipe.reads[1:]))
                self._views.update(((old, base), new) for old, new in made.items())
            return self._views[value, base]
        if not self._is_recent(value):
            self._latest |= self._repeat(value, tuple(map(self._rebuilt, recipe.reads)))
        self._last_user[value] = len(self._users) - 1
        return self._latest[value]

    def _is_recent(self, value: Value) -> bool:
        if (last := self._last_user.get(value)) is None:
            return False
        same_pass = self._users[last].phase == self._users[-1].phase
        return len(self._users) - 1 - last <= (self._SOON if same_pass else 1)

    def _repeat(self, value: Value, reads: tuple[Value, ...]) -> dict[Value, Value]:
        """Runs the recipe of `value` on `reads`, and gives what stands for each of its results."""
        recipe, user = self._recipes[value], self._users[-1]
        made = recipe._replace(reads=reads, outs=tuple(out.twin() for out in recipe.outs))
        self.ops.append(made._replace(phase=user.phase, line=user.line, modules=user.modules))
        return dict(zip(recipe.outs, made.outs, strict=True))


def _kept(
    ops: Sequence[Op], uses: Sequence[Use], sizes: Mapping[Value, int], limits: Limits
) -> set[int]:
    """The uses that find their weight still there from its previous use.

    - Within a backward pass a weight stays, so one gather serves recomputation and backward.
    - The weight used last stays, since nothing else would take its room.
    - Otherwise the shortest waits are served first, from `keep_bytes`. Within a forward pass there
      is also room for one bucket or the largest weight, which covers a tied embedding.
    """
    kept, waits, previous = set(), [], dict[Value, int]()
    for number, (at, weight, _) in enumerate(uses):
        last, previous[weight] = previous.get(weight), number
        if last is None:
            continue
        same_pass = ops[uses[last].at].phase == ops[at].phase
        if (same_pass and ops[at].backward) or _is_still_in_use(uses, last, number):
            kept.add(number)
        else:
            waits.append((same_pass, number - last, last, number))

    slack = max([limits.bucket_bytes, *sizes.values()])
    for within, budget in ((False, limits.keep_bytes), (True, limits.keep_bytes + slack)):
        held = np.zeros(len(uses))
        for _, _, last, number in sorted(wait for wait in waits if wait[0] == within):
            size = sizes[uses[number].weight]
            if held[last:number].max() + size <= budget:
                kept.add(number)
                held[last:number] += size
            elif not within:
                # Block its interval, so that no longer-lived weight is kept in its place.
                held[last:number] = math.inf
    return kept


def _is_still_in_use(uses: Sequence[Use], last: int, now: int) -> bool:
    """Whether between two uses there are only those of the weights that go with it, and a bias."""
    together = uses[now].together
    if now - last > len(together) + 1:
        return False
    others = [use.weight for use in uses[last + 1 : now] if use.weight not in together]
    is_bias = len(others) == 1 and is_vector(others[0]) and not all(map(is_vector, together))
    return not others or is_bias


def skip_lone_gathers(program: Program) -> Program:
    """Reads a weight where it lies if one rank has all of it, and the gather would only copy it.

    before: all_gather(a) mm
    after:  alias mm
    """
    flow, ops = Flow(program), list(program.ops)
    for i, op in enumerate(ops):
        if not is_comm(op, "all_gather") or op.comm.mesh.size > 1:
            continue
        (shard,), (full,) = op.reads, op.outs
        if shard.offload or shard.dtype != full.dtype:
            continue
        is_private = flow.is_written(full) or flow.last_use(full) == len(ops) - 1
        if is_private or flow.is_written(shard, i) or shard.meta != full.meta:
            dense = torch.contiguous_format
            ops[i] = calling(op, aten.clone.default, [shard], full, memory_format=dense)
        else:
            ops[i] = viewing(op, aten.alias.default, [shard], full)
    return program.running(ops)
