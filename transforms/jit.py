"""`jit`: record a whole step, plan its communication, and run the plan."""

import contextlib
import functools
import gc
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch

from fshard.core import World, recorder
from fshard.distributed import job_wide, report_failure
from fshard.plan.budget.search import Search
from fshard.plan.passes.pipeline import run_passes
from fshard.plan.report.plan import Plan, summarize
from fshard.plan.schedule import Schedule
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments, Dynamic
from fshard.plan.trace.mutation_checks import check_captured, check_no_aliasing, check_writes
from fshard.plan.trace.recheck import check_same
from fshard.sharding import is_traced, is_transformed
from fshard.transforms._common import is_differentiating, positions
from fshard.transforms._jit_budget import Budgeted
from fshard.transforms._jit_run import Planned, agree_on, prepared, run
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


class Jitted(Generic[P, R]):
    """What `jit` returns. Its state is a cache of plans."""

    def __init__(
        self,
        f: Callable[P, R],
        donate: tuple[int, ...],
        dynamic: Dynamic | None,
        schedule: Schedule,
        compiled: bool,
        check: bool,
    ) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._donate, self._dynamic = f, donate, dynamic
        self._schedule, self._compiled, self._check = schedule, compiled, check
        self._forced = frozenset[str]()
        """The adjoints that this rank runs only because another needs them."""
        self._plans: dict[_Key, list[Planned]] = {}
        self._recent: OrderedDict[Planned, _Key] = OrderedDict()
        self._budgets: dict[Planned, Budgeted] = {}
        """Under a budget, all the plans for the recording of each one in the cache."""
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
        found = self._planned(arguments, arguments.worlds(), self._forced)
        return (self._budgets[found].planned if found in self._budgets else found).plan

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = Arguments(args, kwargs)
        if recorder.get() is not None or is_differentiating() or is_transformed():
            return self._f(*args, **kwargs)
        if torch.is_anomaly_enabled():
            warn("Anomaly detection cannot see into a plan, so jit runs the function as it is.")
            return self._f(*args, **kwargs)
        forced = self._forced
        while not is_traced(arguments.tensors):
            planned = self._ready(arguments, forced)
            if planned.recording.differentiable:
                break
            with job_wide(planned.meshes):
                if planned in self._budgets:
                    planned = self._budgets[planned].settle(planned.meshes)
                stops, needed = agree_on(planned, arguments, forced)
                if needed == forced:
                    self._forced = forced
                    return cast(R, run(planned, arguments, stops))
            forced = needed
        if arguments.layouts:
            warn(
                f"jit is off for this call of {self._title}, because an argument or a tensor that "
                "it closes over requires a gradient. So fsdp gathers the whole model at once. "
                "Detach that tensor, or take the gradient inside jit."
            )
        return self._f(*args, **kwargs)

    @property
    def _title(self) -> str:
        return getattr(self._f, "__name__", "a function")

    def _ready(self, arguments: Arguments, forced: frozenset[str]) -> Planned:
        """The plan, once it is known to be safe for these arguments."""
        worlds = arguments.worlds()
        try:
            planned = self._planned(arguments, worlds, forced)
            check_captured(planned.recording.captured)
            if planned.changed:
                check_no_aliasing(arguments, planned.recording.captured, planned.changed)
        except BaseException as error:
            for world in worlds:
                report_failure(world.full_mesh, error)
            raise
        return planned

    @_collector_paused()
    def _planned(
        self, arguments: Arguments, worlds: dict[World, None], forced: frozenset[str]
    ) -> Planned:
        if self._dynamic is not None:
            arguments.mark_dynamic(self._dynamic)
        key, sizes = ((arguments.context(), forced), *arguments.describe()), arguments.sizes()
        outgrown = []
        for found in self._plans.get(key, ()):
            if not found.recording.accepts(sizes):
                continue
            if found in self._budgets and not self._budgets[found].has_room(sizes):
                outgrown.append(found)
            else:
                self._recent.move_to_end(found)
                for check in found.recording.checks:
                    check()
                if self._check:
                    check_same(found.recording, record(self._f, arguments, dict(worlds), forced))
                return found
        found = self._make(arguments, worlds, forced)
        self._plans.setdefault(key, []).append(found)
        self._recent[found] = key
        for old in outgrown:
            if self._budgets[found].has_room(self._budgets[old].sizes):
                self._forget(old)
        if len(self._recent) > MOST_PLANS:
            self._forget(next(iter(self._recent)))
        if not outgrown:
            self._warn_of_changes(key, arguments)
        return found

    def _forget(self, planned: Planned) -> None:
        self._budgets.pop(planned, None)
        self._plans[key := self._recent.pop(planned)].remove(planned)
        if not self._plans[key]:
            del self._plans[key]

    def _make(
        self, arguments: Arguments, worlds: dict[World, None], forced: frozenset[str]
    ) -> Planned:
        count = len(arguments.structure.child(0).children())
        given = positions(self._donate, count, "donate")
        donated = tuple(i for i, position in enumerate(arguments.positions) if position in given)
        recording = record(self._f, arguments, worlds, forced)
        check_writes(recording.program, arguments, frozenset(donated))
        spare = {recording.program.inputs[i] for i in donated}
        build = functools.partial(prepared, recording, worlds, donated, self._compiled)
        with torch.inference_mode(False):
            if self._schedule.memory is None:
                program = run_passes(recording.program, self._schedule, spare, self._compiled)
                return build(program, summarize(program))
            search = Search(recording.program, self._schedule, spare, compiled=self._compiled)
            budgeted = Budgeted(search, build, arguments.sizes())
        self._budgets[budgeted.planned] = budgeted
        return budgeted.planned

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
        warn(f"jit keeps recording {self._title}: {name} keeps changing. {advice}")


def jit(
    f: Callable[P, R],
    *,
    donate: int | Iterable[int] = (),
    dynamic: Dynamic | None = None,
    schedule: Schedule = Schedule(),  # noqa: B008 (it is frozen)
    compile: bool = False,
    check: bool = False,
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
        check: Whether to record on every call, and raise at the first operation that differs from
            the plan. That is slow, and finds Python state that the plan has frozen.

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
    return Jitted(f, given, dynamic, schedule, compile, check)
