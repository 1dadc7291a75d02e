"""The passes, in order: from a recorded program to a verified one.

To see what each changes, set the logger `fshard.passes` to `DEBUG`.
"""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from fshard.core.comm_op import CommOp
from fshard.plan.ir import compare
from fshard.plan.ir.equivalence import checked
from fshard.plan.ir.graph import Op, Program, Value
from fshard.plan.ir.verify import (
    ASYNC,
    FINAL,
    PER_LEAF,
    RECORDED,
    Form,
    Invalid,
    bucketed,
    started,
    verify,
)
from fshard.plan.passes import fusion, overlap, reductions, simplify, unstack, updates
from fshard.plan.passes.copies import eliminate_copies
from fshard.plan.passes.decoders import hoist_decoder_gradients, purify_decoders
from fshard.plan.passes.gathers import (
    fold_casts,
    fold_gradient_casts,
    place_gathers,
    skip_lone_gathers,
)
from fshard.plan.passes.insert_frees import insert_frees
from fshard.plan.passes.microbatches import carry
from fshard.plan.passes.offload import defer_host_work, insert_fetches
from fshard.plan.passes.ordered import add_on_arrival
from fshard.plan.passes.reductions import place_reductions
from fshard.plan.passes.remat import recompute
from fshard.plan.passes.tiling.tile_rows import tile_rows
from fshard.plan.passes.updates import batch_updates, optimizer_in_backward, rescale_on_use
from fshard.plan.schedule import Limits, Schedule, with_defaults

_log = logging.getLogger("fshard.passes")


class Pass(NamedTuple):
    """`run` takes the program, then the options that `reads` names, then its `kind` if it has one.

    It is skipped if it needs a `kind` of collective that the program lacks, or an option
    that is empty.
    """

    run: Callable[..., Program]
    needs: Form
    gives: Form
    reads: tuple[str, ...] = ()
    kind: str | None = None

    @property
    def name(self) -> str:
        return " ".join(filter(None, (self.run.__name__, self.kind)))


class Options(NamedTuple):
    schedule: Schedule
    donated: Collection[Value] = ()
    compiled: bool = False
    defer_bytes: float = 0
    """How much of the full gradients is reduced only in the last microbatch. A budget sets it."""


def prepare_subgraphs(program: Program) -> Program:
    """Runs the passes so far on the body that microbatches share, as a program of its own.

    before: subgraph[all_gather()] subgraph[all_gather()]
    after:  subgraph[all_gather([0]) all_gather([1])] subgraph[all_gather([0]) all_gather([1])]
    """
    return in_subgraphs(lambda subgraph: run(SHARED, subgraph, Schedule()), program)


def schedule_subgraphs(program: Program, options: Options) -> Program:
    """Runs the other passes on them, and carries what it may from one microbatch to the next.

    before: subgraph[all_gather(a)] subgraph[all_gather(a)]
    after:  subgraph[all_gather.start(a) all_gather.wait(a)] subgraph[]
    """
    subgraphs = dict.fromkeys(body for op in program.ops for body in op.bodies)
    if not subgraphs:
        return program
    limits = _limits(options.schedule, (op for subgraph in subgraphs for op in subgraph.ops))
    schedule = dataclasses.replace(options.schedule, bucket_bytes=limits.bucket_bytes)

    def plan(subgraph: Program) -> Program:
        return run(_AFTER_GATHERS, subgraph, schedule, (), options.compiled)

    return carry(program, limits, options.defer_bytes, plan)


def in_subgraphs(rewrite: Callable[[Program], Program], program: Program) -> Program:
    """`program` with each subgraph rewritten, or the same object if none changes."""
    subgraphs = {op.target for op in program.ops if isinstance(op.target, Program)}
    done: dict[object, Program] = {one: rewrite(one) for one in subgraphs}
    if all(old is new for old, new in done.items()):
        return program
    return program.running(op._replace(target=done.get(op.target, op.target)) for op in program.ops)


def _limits(schedule: Schedule, ops: Iterable[Op]) -> Limits:
    comms = (op for op in ops if isinstance(op.target, CommOp))
    return with_defaults(schedule, ((op.comm, op.comm_bytes) for op in comms))


def user_passes(program: Program, schedule: Schedule) -> Program:
    """Runs `Schedule.passes`, and checks that each keeps the results. This one swaps two lines.

    before: sin cos
    after:  cos sin
    """
    for rewrite in schedule.passes:
        program = checked(rewrite, program)
    return program


def _for_gradients(kind: str, before: str) -> Iterable[Pass]:
    yield Pass(overlap.bucket_reductions, started(before), bucketed(kind), ("limits",), kind)
    yield Pass(overlap.overlap, bucketed(kind), started(kind), (), kind)
    yield Pass(reductions.hoist_consumers, started(kind), started(kind), (), kind)


SHARED = (
    Pass(simplify.simplify, RECORDED, RECORDED),
    Pass(simplify.eliminate_dead_code, RECORDED, RECORDED),
    Pass(purify_decoders, RECORDED, RECORDED),
    Pass(hoist_decoder_gradients, RECORDED, RECORDED),
    Pass(recompute, RECORDED, RECORDED),
    Pass(fold_casts, RECORDED, RECORDED),
    Pass(unstack.unstack_gathers, RECORDED, RECORDED),
    Pass(unstack.unstack_gradients, RECORDED, RECORDED),
    Pass(simplify.eliminate_dead_code, RECORDED, PER_LEAF),
    Pass(reductions.hoist_producers, PER_LEAF, PER_LEAF),
    Pass(place_reductions, PER_LEAF, PER_LEAF),
    Pass(prepare_subgraphs, PER_LEAF, PER_LEAF),
)
"""The same for every schedule."""

_AFTER_GATHERS = (
    Pass(skip_lone_gathers, PER_LEAF, PER_LEAF),
    Pass(overlap.bucket_gathers, PER_LEAF, bucketed("all_gather"), ("limits",)),
    Pass(
        overlap.prefetch, bucketed("all_gather"), started("all_gather"), ("limits",), "all_gather"
    ),
    Pass(insert_fetches, started("all_gather"), bucketed("fetch")),
    Pass(overlap.prefetch, bucketed("fetch"), started("fetch"), ("limits",), "fetch"),
    *_for_gradients("reduce_scatter", before="fetch"),
    Pass(add_on_arrival, started("reduce_scatter"), started("reduce_scatter")),
    *_for_gradients("all_reduce", before="reduce_scatter"),
    *_for_gradients("store", before="all_reduce"),
    Pass(overlap.overlap_explicit, started("store"), ASYNC),
    Pass(user_passes, ASYNC, ASYNC, ("schedule",)),
    Pass(updates.reuse_donated, ASYNC, ASYNC, ("donated",)),
    Pass(rescale_on_use, ASYNC, ASYNC, ("donated",)),
    Pass(reductions.hoist_selections, ASYNC, ASYNC, ("donated",)),
    Pass(optimizer_in_backward, ASYNC, ASYNC, ("donated",)),
    Pass(updates.copy_into_donated, ASYNC, ASYNC, ("donated",)),
    Pass(defer_host_work, ASYNC, ASYNC),
    # These move no collective past another, so they may depend on the batch.
    Pass(unstack.stack_on_arrival, ASYNC, ASYNC),
    Pass(eliminate_copies, ASYNC, ASYNC),
    Pass(tile_rows, ASYNC, ASYNC, ("schedule",)),
    Pass(fold_gradient_casts, ASYNC, ASYNC),
    Pass(batch_updates, ASYNC, ASYNC),
    Pass(fusion.widen_fusion_regions, ASYNC, ASYNC, ("compiled",)),
    Pass(fusion.recompute_cheap, ASYNC, ASYNC, ("compiled",)),
)
PLACING = (
    Pass(schedule_subgraphs, PER_LEAF, PER_LEAF, ("options",)),
    Pass(place_gathers, PER_LEAF, PER_LEAF, ("limits",)),
    *_AFTER_GATHERS,
)
"""A memory budget runs these for several schedules, and recomputes what each then needs to."""

PASSES = (*SHARED, *PLACING, Pass(insert_frees, ASYNC, FINAL))


def run_passes(program: Program, *options: Any) -> Program:
    """The program that will run, given the fields of `Options`."""
    return finished(run(PASSES[:-1], program, *options))


def finished(program: Program) -> Program:
    program = run(PASSES[-1:], program, Schedule())
    for each in (program, *{op.target for op in program.ops if isinstance(op.target, Program)}):
        verify(each)
    return program


def run(passes: Sequence[Pass], program: Program, *given: Any) -> Program:
    """Applies `passes` with the fields of `Options`. Each must get the form that it needs."""
    options, names = Options(*given), dict[Value, str]()
    form, limits = passes[0].needs, None
    for step in passes:
        if fault := step.needs.fault(program) or (form != step.needs and f"it is {form.name}"):
            raise Invalid(f"the pass {step.name} needs a {step.needs.name} program, but {fault}")
        if limits is None and form is not RECORDED:
            limits = _limits(options.schedule, program.ops)
        form, before = step.gives, program
        known = options._asdict() | {"limits": limits, "options": options}
        read = [known[name] for name in step.reads]
        if all(read) and (not step.kind or any(op.kind == step.kind for op in program.ops)):
            program = step.run(program, *read, *filter(None, [step.kind]))
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("%s\n%s", step.name, compare.diff(before, program, names) or "(no change)")
    return program
