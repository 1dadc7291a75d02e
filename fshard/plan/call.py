"""One call of a plan: agreeing on it, running it, and what becomes of its arguments."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.core.mesh import Mesh, World
from fshard.distributed import eager, host_memory, transport
from fshard.distributed.agreement.consistency import check_reports, compare, progress, tick
from fshard.distributed.agreement.rounds import digest
from fshard.distributed.connections import connections
from fshard.distributed.transport.activations import HostPool
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.summary import Summary
from fshard.plan.axes.check import AxisCheck
from fshard.plan.budget.search import NO_COMMON_RUNG, Offer, Search, best_rung
from fshard.plan.ir.graph import Program
from fshard.plan.report import text
from fshard.plan.report.plan import Plan, as_plan
from fshard.plan.runtime import executor
from fshard.plan.runtime.executor import Progress
from fshard.plan.trace.capture import Recording
from fshard.plan.trace.guards.closure import Binding
from fshard.plan.trace.inputs import Arguments
from fshard.sharding import donation
from fshard.sharding.severed import severed
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError

DONATED, CAPTURED = "donated", "captured"
_ESTIMATES = "the step's estimates under a memory budget"
_STOPS = "where the plan first writes"
_SETTLED = "the call in which ranks settled on their adjoints"
_ADJOINTS = "the list of collectives that backward undoes"
_AXES = "what must be equal along each axis"
REMEDY = (
    f"{eager.REMEDY} Under jit that takes the same function, Python arguments and Schedule. If "
    "ranks use their weights at different times, as the stages of a pipeline may, gather them once "
    "with Schedule(keep_bytes=math.inf)."
)


@dataclass(frozen=True, eq=False)
class Planned:
    """A plan that is ready to run. `donated`, `changed` and `reused` index its inputs."""

    recording: Recording
    plan: Plan
    executable: executor.Executable
    worlds: dict[World, None]
    donated: tuple[int, ...]
    changed: set[int]
    """What running it may overwrite."""
    reused: tuple[int, ...]
    """What it overwrites with results, though the function itself does not."""
    checks: dict[Mesh, AxisCheck] = field(default_factory=dict)
    """Made on the first call, since only running needs them."""

    @property
    def meshes(self) -> list[Mesh]:
        return [world.full_mesh for world in self.worlds]


def prepared(
    recording: Recording,
    worlds: dict[World, None],
    donated: tuple[int, ...],
    compiled: bool,
    program: Program,
    summary: Summary,
) -> Planned:
    """`program`, which the passes made of `recording`, ready to run."""
    inputs, flow = program.inputs, Flow(recording.program)
    written = {i for i, value in enumerate(inputs) if flow.is_written(value)}
    kinds = dict.fromkeys(inputs[len(inputs) - len(recording.closure.captured) :], CAPTURED)
    kinds.update((inputs[i], DONATED) for i in donated)
    spare = choice.memory - choice.needs if (choice := summary._choice) else math.inf
    executable = executor.Executable(program, kinds, compiled=compiled, spare=spare)
    reused = tuple(i for i in donated if i not in written and inputs[i] in executable.written)
    plan = as_plan(summary)
    return Planned(recording, plan, executable, worlds, donated, {*donated, *written}, reused)


class Forced(NamedTuple):
    """The adjoints that a rank runs only because another needs them: see `sharding/adjoints.py`.

    They depend on the plans of all ranks. So they serve a later call only if every rank comes to it
    with the adjoints that it `settled` on in one and the same call.
    """

    adjoints: frozenset[str] = frozenset()
    settled: str = ""

    def dated(self, meshes: Sequence[Mesh]) -> "Forced":
        """These, as settled in the present call unless they were in an earlier one."""
        return self._replace(settled=self.settled or str(connections(meshes[0]).votes))


def agree_on(
    planned: Planned, arguments: Arguments, binding: Binding, forced: Forced
) -> set[int] | Forced:
    """Has the ranks agree to run `planned`, and gives the stops of its `Progress`. If they must
    first record again, with other forced adjoints, it gives those instead.

    Raises if the plans differ in any other way, or lack adjoints that were `forced` already, or if
    they mix up what varies along an axis.
    """
    executable = planned.executable
    origins = hash(tuple([layout.tree_id for layout in arguments.layouts]))
    stops = set(executable.stops)
    ours = [
        ("the hash of the shard calls that made the arguments", f"{origins:x}"),
        (_SETTLED, forced.settled),
        (_STOPS, json.dumps(sorted(stops))),
        (_ADJOINTS, json.dumps(planned.recording.adjoints)),
    ]
    inputs = [*arguments.tensors, *binding.captured]
    for mesh in planned.meshes:
        if mesh not in planned.checks:
            planned.checks[mesh] = AxisCheck(planned.recording, arguments, mesh)
        count, check = progress(mesh), planned.checks[mesh]
        stated = [*ours, (_AXES, check.vote(inputs))]
        known = digest([count, *stated, ("the plan", executable.digest)])
        reports = compare(mesh, itertools.chain([count], executable.fingerprints, stated), known)
        votes = set()
        if reports and all(theirs and theirs[-1].key == _AXES for theirs in reports):
            votes, reports = {x[-1].value for x in reports}, [x[:-1] for x in reports]
            settled, their_stops, adjoints = ({x[i].value for x in reports} for i in (-3, -2, -1))
            if len(settled) > 1:
                return Forced()
            stops.update(*map(json.loads, their_stops))
            needed = forced.adjoints.union(*map(json.loads, adjoints))
            if len(adjoints) > 1 and needed != forced.adjoints:
                return Forced(needed)
        check_reports(reports, REMEDY, may_differ=_STOPS)
        check.finish(inputs, unanimous=len(votes) < 2)
    return stops


def run(
    planned: Planned, arguments: Arguments, binding: Binding, stops: set[int], pool: HostPool
) -> Any:
    """The function's result. Even if it fails, it marks the inputs that it has overwritten."""
    executable, recording, given = planned.executable, planned.recording, arguments.tensors
    closure = recording.closure
    mesh = next((mesh for mesh in planned.meshes if mesh.size > 1), None)
    if recording.results.has_shards or closure.results.has_shards:
        for each in planned.meshes:
            tick(each)
    transport.connect(executable.meshes)
    inputs = [*given, *binding.captured]
    overwritten = dict.fromkeys(planned.reused)

    def mark_donated() -> None:
        donation.mark_overwritten([given[i] for i in overwritten])
        if len(overwritten) < len(planned.donated):
            donation.mark_donated(given[i] for i in planned.donated if i not in overwritten)

    state = Progress(executable, mesh, stops, pool)
    try:
        with executor.running(state):
            for at in donation.aliased([given[i] for i in planned.reused]):
                i = planned.reused[at]
                inputs[i] = _copy(given[i], arguments.leaves[arguments.places[i]])
                del overwritten[i]
            for i in planned.changed:
                if inputs[i].is_inference():
                    inputs[i] = _writable(inputs[i])
            owners = closure.owners(binding, arguments)
            closure.early.make(owners)
            outputs = executor.run(state, inputs)
        if planned.donated:  # Results in donated memory must not carry the mark.
            outputs = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
            mark_donated()
    except BaseException:
        if DONATED in state.written:
            mark_donated()
        if CAPTURED in state.written:
            donation.mark_torn(inputs[i] for i in planned.changed if i >= len(given))
        raise
    if recording.severed:
        leaves = [x for x in binding.captured if x.requires_grad]
        joined = severed([outputs[i] for i in recording.severed], leaves)
        for i, x in zip(recording.severed, joined, strict=True):
            outputs[i] = x
    remaining = iter(outputs)
    result = recording.results.build(remaining, arguments.leaves)
    closure.late.make(owners, closure.results.build(remaining, arguments.leaves))
    return result


def _writable(x: Tensor) -> Tensor:
    """An ordinary tensor in the memory of an inference tensor. A plan runs outside that mode."""
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=x.dtype, device=x.device)
        return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _copy(x: Tensor, leaf: Any) -> Tensor:
    """Takes the place of a donated tensor, whose aliases then keep their values."""
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(leaf, Sharded) and leaf.layout.offload is not None and x.is_contiguous():
            return host_memory.duplicate(x, leaf.layout)
        return x.new_empty_strided(x.shape, x.stride()).copy_(x)


class Budgeted:
    """The plans of one recording under a memory budget, for dynamic sizes up to `sizes`.

    Ranks whose batches differ would each choose another schedule, but must gather their weights
    alike. So they exchange their estimates for every schedule, and take the best for all.
    """

    def __init__(
        self, search: Search, build: Callable[[Program, Summary], Planned], sizes: Sequence[int]
    ) -> None:
        if not search.fits:
            raise text.over_budget(search.smallest.summary)
        self._search, self._build, self.sizes = search, build, sizes
        self._rung, self._settled = best_rung([search.offer]), False
        self._plans = {self._rung: build(*search.fastest[:2])}

    @property
    def planned(self) -> Planned:
        """The plan that ranks last settled on, or else this rank's own choice."""
        if self._rung not in self._plans:
            if (found := self._search.at(self._rung)).seconds == math.inf:
                raise FshardError(NO_COMMON_RUNG)
            self._plans[self._rung] = self._build(found.program, found.summary)
        return self._plans[self._rung]

    def has_room(self, sizes: Sequence[int]) -> bool:
        return all(size <= most for size, most in zip(sizes, self.sizes, strict=True))

    def agree_on_plan(self, meshes: Sequence[Mesh]) -> Planned:
        """The plan for all ranks. Once they have chosen, and until one records again, this costs
        only a vote."""
        offers = [self._search.offer]
        known = digest([("the rung", str(self._rung))]) if self._settled else None
        for mesh in meshes:
            if reports := compare(mesh, [(_ESTIMATES, json.dumps(offers[0]))], known):
                check_reports(reports, REMEDY, may_differ=_ESTIMATES)
                offers += [Offer(*json.loads(theirs[0].value)) for theirs in reports]
                self._rung = best_rung(offers)
        self._settled = True
        return self.planned
