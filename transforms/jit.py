"""`jit`: record a whole step, plan its communication, and run the plan."""

import contextlib
import functools
import gc
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from fshard.core import World, recorder
from fshard.distributed import agree, digest, progress, report_failure, transport
from fshard.distributed.eager import REMEDY
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.passes.pipeline import run_passes
from fshard.plan.report.plan import Plan, summarize
from fshard.plan.runtime import executor
from fshard.plan.schedule import Schedule
from fshard.plan.trace.capture import Recording, record
from fshard.plan.trace.inputs import Arguments, Dynamic
from fshard.plan.trace.mutation_checks import check_no_aliasing, check_writes
from fshard.sharding import is_traced
from fshard.sharding.sharded import mark_donated
from fshard.transforms._common import is_differentiating, positions
from fshard.utils import FshardError, leaf, warn

P = ParamSpec("P")
R = TypeVar("R")
_Key = tuple[Any, ...]

MOST_PLANS = 64
"""How many plans one function keeps. The least recently used goes first."""
_WARN_AT = 4
"""How many signatures one argument may take before its changes are pointed out."""


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Keys and plans are many objects and no cycles, so collections would make them superlinear."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass(frozen=True, eq=False)
class _Planned:
    recording: Recording
    plan: Plan
    executable: executor.Executable
    worlds: dict[World, None]
    donated: tuple[int, ...]
    changed: set[int]
    """The inputs that running it may overwrite."""


class Jitted(Generic[P, R]):
    """What `jit` returns. Its only state is the cache of plans."""

    def __init__(
        self,
        f: Callable[P, R],
        donate: tuple[int, ...],
        dynamic: Dynamic | None,
        schedule: Schedule,
        compiled: bool,
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._donate, self._dynamic = f, donate, dynamic
        self._schedule, self._compiled = schedule, compiled
        self._plans: dict[_Key, list[_Planned]] = {}
        self._recent: OrderedDict[_Planned, _Key] = OrderedDict()
        self._warned = False

    def __get__(self, instance: object, _: object = None) -> Any:
        """On a method, binds `self`. Any other function in a class stays as if it were static."""
        is_method = inspect.isfunction(self._f) and "self" in inspect.signature(self._f).parameters
        if instance is None or not is_method:
            return self
        unbound: Any = self
        bound: Any = functools.partial(unbound, instance)
        bound.plan = functools.partial(unbound.plan, instance)
        return bound

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """The plan for these arguments. Nothing runs, and no other rank takes part."""
        arguments = Arguments(args, kwargs)
        return self._planned(arguments, arguments.worlds()).plan

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = Arguments(args, kwargs)
        if recorder.get() is not None or is_differentiating() or is_traced(arguments.tensors):
            return self._f(*args, **kwargs)
        if torch.is_anomaly_enabled():
            warn("Anomaly detection cannot see into a plan, so jit runs the function as it is.")
            return self._f(*args, **kwargs)
        worlds = arguments.worlds()
        try:
            planned = self._planned(arguments, worlds)
            if planned.changed:
                check_no_aliasing(arguments, planned.recording.captured, planned.changed)
        except Exception as error:
            for world in worlds:
                report_failure(world.full_mesh, error)
            raise
        if planned.recording.differentiable:
            return self._f(*args, **kwargs)

        origins = hash(tuple([layout.tree_id for layout in arguments.layouts]))
        trees = ("the hash of the shard calls that made the arguments", f"{origins:x}")
        for world in planned.worlds:
            begun = progress(world.full_mesh)
            known = digest([begun, trees, ("the plan", planned.executable.digest)])
            claims = itertools.chain([begun], planned.executable.fingerprints, [trees])
            agree(world.full_mesh, claims, _REMEDY, known=known)
        transport.connect(planned.executable.meshes)
        return cast(R, self._run(planned, arguments))

    def _run(self, planned: _Planned, arguments: Arguments) -> Any:
        def mark_clobbered() -> None:
            mark_donated([arguments.tensors[i] for i in planned.donated])

        inputs = [*arguments.tensors, *planned.recording.captured]
        outputs = executor.run(planned.executable, inputs, mark_clobbered)
        mark_clobbered()
        if planned.donated:  # Results in donated memory must not carry the mark.
            outputs = [x.detach() if isinstance(x, Tensor) else x for x in outputs]
        return planned.recording.results.build(outputs, arguments.leaves)

    @_collector_paused()
    def _planned(self, arguments: Arguments, worlds: dict[World, None]) -> _Planned:
        if self._dynamic is not None:
            arguments.mark_dynamic(self._dynamic)
        key, sizes = (arguments.context(), *arguments.describe()), arguments.sizes()
        for found in self._plans.get(key, ()):
            if found.recording.accepts(sizes):
                self._recent.move_to_end(found)
                for check in found.recording.checks:
                    check()
                return found
        found = self._make(arguments, worlds)
        self._plans.setdefault(key, []).append(found)
        self._recent[found] = key
        if len(self._recent) > MOST_PLANS:
            oldest, its_key = self._recent.popitem(last=False)
            self._plans[its_key].remove(oldest)
            if not self._plans[its_key]:
                del self._plans[its_key]
        self._warn_of_changes(key, arguments)
        return found

    def _make(self, arguments: Arguments, worlds: dict[World, None]) -> _Planned:
        count = len(arguments.structure.child(0).children())
        given = positions(self._donate, count, "donate")
        donated = tuple(i for i, position in enumerate(arguments.positions) if position in given)
        recording = record(self._f, arguments, worlds)
        inputs, flow = recording.program.inputs, Flow(recording.program)
        check_writes(recording.program, arguments, frozenset(donated))
        changed = {*donated, *(i for i, value in enumerate(inputs) if flow.is_written(value))}
        with torch.inference_mode(False):
            program = run_passes(recording.program, self._schedule, {inputs[i] for i in donated})
            executable = executor.Executable(program, compiled=self._compiled)
        return _Planned(recording, summarize(program), executable, worlds, donated, changed)

    def _warn_of_changes(self, key: _Key, arguments: Arguments) -> None:
        alike, variants = [k for k in self._plans if k[0] == key[0]], len(self._plans[key])
        variants *= bool(arguments.dynamic)
        forms = [len(set(column)) for column in list(zip(*alike, strict=True))[1:]]
        if self._warned or max(variants, *forms, 0) < _WARN_AT:
            return
        self._warned = True
        if variants >= _WARN_AT:
            name = arguments.name(next(iter(arguments.dynamic)))
            advice = "The function fixes its dynamic size, say by a Python loop. Pad it instead."
        else:
            name = f"{leaf(arguments.paths[forms.index(max(forms))])} of the arguments"
            advice = "List a size that varies in `dynamic`; pass a number that varies as a tensor."
        title = getattr(self._f, "__name__", "a function")
        warn(f"jit keeps recording {title}: {name} keeps changing. {advice}")


_REMEDY = f"{REMEDY} Under jit that takes the same function, Python arguments and Schedule."


def jit(
    f: Callable[P, R],
    *,
    donate: int | Iterable[int] = (),
    dynamic: Dynamic | None = None,
    schedule: Schedule = Schedule(),  # noqa: B008 (it is frozen)
    compile: bool = False,
) -> Jitted[P, R]:
    """Records a whole step once for each signature of its arguments, and runs it from a plan.

    What `f` closes over is captured when it is recorded: later writes in place are seen, and
    rebinding is not. Under differentiation, `vmap` or another `jit`, this is just `f`.

    Args:
        f: The step.
        donate: The positions of arguments to overwrite with results. They may not be used again.
        dynamic: `dynamic(path, tensor)` returns the dims of a plain tensor to keep symbolic. The
            path begins with the argument's position or keyword.
        schedule: How to trade memory for speed.
        compile: Whether to hand the computation to Inductor.

    Returns:
        A function with the same results. Its method `plan` gives the `Plan` and runs nothing.

    Example:
        >>> step = fshard.jit(fshard.grad(fshard.fsdp(loss)))
        >>> [collective.kind for collective in step.plan(params, x).collectives]
        ['all_gather', 'reduce_scatter']
    """
    if not isinstance(schedule, Schedule):
        raise FshardError(f"schedule is {schedule!r}. Pass an fshard.Schedule.")
    given = (donate,) if isinstance(donate, int) else tuple(donate)
    return Jitted(f, given, dynamic, schedule, compile)
