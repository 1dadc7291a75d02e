"""`jit`: record a whole step, plan its communication, and run the plan."""

import copy
import dataclasses
import functools
import inspect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast

import torch

from fshard.core.context import is_differentiating, recorder
from fshard.core.mesh import World
from fshard.distributed.agreement.failure import job_wide, report_failure
from fshard.distributed.in_process.turns import current_rank
from fshard.distributed.transport.activations import HostPool
from fshard.plan.call import Budgeted, Forced, Planned, agree_on, prepared, run
from fshard.plan.planner import make_plan
from fshard.plan.report.plan import Plan
from fshard.plan.schedule import Schedule
from fshard.plan.trace.capture import (
    Recording,
    check_captured,
    check_no_aliasing,
    check_writes,
    record,
)
from fshard.plan.trace.guards.checks import Miss
from fshard.plan.trace.guards.closure import Binding, collector_paused
from fshard.plan.trace.guards.places import is_value
from fshard.plan.trace.inputs import Arguments, Dynamic
from fshard.plan.trace.recheck import check_same
from fshard.sharding import pytree
from fshard.sharding.autograd import is_traced, is_transformed
from fshard.sharding.pytree import positions
from fshard.sharding.sharded import is_array
from fshard.sharding.streaming import Streaming
from fshard.utils.errors import FshardError, leaf, warn

P = ParamSpec("P")
R = TypeVar("R")
_Key = tuple[Any, ...]

MOST_PLANS = 64
"""How many plans one function keeps. The least recently used goes first."""
_WARN_AT = 4
"""How many recordings one argument or one piece of state may cause before it is pointed out."""


class _Cached(NamedTuple):
    planned: Planned
    budget: Budgeted | None
    """Under a budget, all the plans for the same recording."""


class Jitted(Generic[P, R]):
    """What `jit` returns. Its state is a cache of plans, and their pinned host memory."""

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
        binds = inspect.isfunction(f) or isinstance(f, Streaming)
        self._is_method = binds and _takes_self(inspect.unwrap(f))
        self._begin()

    def _begin(self) -> None:
        self._plans: dict[_Key, list[_Cached]] = {}
        self._recent: OrderedDict[_Cached, _Key] = OrderedDict()
        self._forced: dict[_Cached, Forced] = {}
        """For a plan without forced adjoints, those that its last call went on to need."""
        self._causes = Counter[str]()
        self._warned = False
        self._pool = HostPool()
        self._rank = current_rank()

    def _own(self) -> "Jitted[P, R]":
        """Ranks in one process must not share a cache of plans, so each calls its own copy."""
        if (rank := current_rank()) is None or rank is self._rank:
            return self
        if self not in rank.copies:
            rank.copies[self] = copy.copy(self)
            rank.copies[self]._begin()
        return cast(Jitted[P, R], rank.copies[self])

    def __get__(self, instance: object, _: object = None) -> Any:
        """On a method, binds `self`. Any other function in a class stays as if it were static."""
        if instance is None or not self._is_method:
            return self
        unbound: Any = self
        bound: Any = functools.partial(unbound, instance)
        bound.plan = functools.partial(unbound.plan, instance)
        return bound

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """The plan for these arguments. Nothing runs, and no other rank takes part."""
        if (own := self._own()) is not self:
            return own.plan(*args, **kwargs)
        arguments = self._arguments(args, kwargs)
        found, binding = self._planned(arguments, arguments.worlds(), frozenset())
        binding.undo()
        if found in self._forced:
            found, binding = self._planned(
                arguments, arguments.worlds(), self._forced[found].adjoints
            )
            binding.undo()
        return (found.budget or found).planned.plan

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        arguments = self._arguments(args, kwargs)
        if recorder.get() is not None or is_differentiating() or is_transformed():
            return self._f(*args, **kwargs)
        if torch.is_anomaly_enabled():
            warn("Anomaly detection cannot see into a plan, so jit runs the function as it is.")
            return self._f(*args, **kwargs)
        if (own := self._own()) is not self:
            return own(*args, **kwargs)
        forced, first = Forced(), None
        while not is_traced(arguments.tensors):
            found, binding = self._ready(arguments, forced.adjoints)
            if found.planned.recording.differentiable:
                binding.undo()
                break
            if first is None:
                first, forced = found, self._forced.pop(found, forced)
                if forced.adjoints:
                    continue
            with job_wide(meshes := found.planned.meshes):
                planned = found.budget.agree_on_plan(meshes) if found.budget else found.planned
                outcome = agree_on(planned, arguments, binding, forced)
                if not isinstance(outcome, Forced):
                    if forced.adjoints and first in self._recent:
                        self._forced[first] = forced.dated(meshes)
                    return cast(R, run(planned, arguments, binding, outcome, self._pool))
                binding.undo()
            forced = outcome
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

    def _arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Arguments:
        if self._is_method and args and 0 not in self._donate and not _is_data(args[0]):
            return Arguments((None, *args[1:]), kwargs, instance=args[0])
        return Arguments(args, kwargs)

    def _ready(self, arguments: Arguments, forced: frozenset[str]) -> tuple[_Cached, Binding]:
        """The plan, once it is known to be safe for these arguments."""
        worlds = arguments.worlds()
        try:
            found, binding = self._planned(arguments, worlds, forced)
            check_captured(binding.captured)
            if found.planned.changed:
                check_no_aliasing(arguments, binding.captured, found.planned.changed)
        except BaseException as error:
            for world in worlds:
                report_failure(world.full_mesh, error)
            raise
        return found, binding

    # Keys and plans are many objects and no cycles, so collections would make them superlinear.
    @collector_paused()
    def _planned(
        self, arguments: Arguments, worlds: dict[World, None], forced: frozenset[str]
    ) -> tuple[_Cached, Binding]:
        if self._dynamic is not None:
            arguments.mark_dynamic(self._dynamic)
        key, sizes = ((arguments.context(), forced), *arguments.describe()), arguments.sizes()
        outgrown, misses, other_sizes = [], dict[_Cached, Miss](), 0
        for found in self._plans.get(key, ()):
            recording = found.planned.recording
            if isinstance(binding := recording.closure.bind(arguments), Miss):
                misses[found] = binding
            elif not recording.accepts(sizes):
                other_sizes += 1
            elif found.budget and not found.budget.has_room(sizes):
                outgrown.append(found)
            else:
                self._recent.move_to_end(found)
                for check in recording.checks:
                    check()
                if self._check:
                    fresh = record(self._f, arguments, dict(worlds), forced)
                    check_same(recording, binding.captured, fresh)
                return found, binding
        found, binding = self._make(arguments, worlds, forced, misses.values())
        for old in outgrown:
            if found.budget and old.budget and found.budget.has_room(old.budget.sizes):
                self._forget(old)
        for old in list(self._recent):
            if old.planned.recording.closure.guards.is_dead or (
                old in misses and misses[old].outdated
            ):
                self._forget(old)
        if not (cause := found.planned.recording.closure.serves_once):
            self._plans.setdefault(key, []).insert(0, found)
            self._recent[found] = key
            cause = "" if other_sizes or outgrown else next((x.cause for x in misses.values()), "")
        if len(self._recent) > MOST_PLANS:
            self._forget(next(iter(self._recent)))
        if not outgrown and not self._warned:
            self._warn_of_changes(key, arguments, cause, other_sizes)
        return found, binding

    def _forget(self, old: _Cached) -> None:
        self._forced.pop(old, None)
        self._plans[key := self._recent.pop(old)].remove(old)
        if not self._plans[key]:
            del self._plans[key]

    def _make(
        self,
        arguments: Arguments,
        worlds: dict[World, None],
        forced: frozenset[str],
        misses: Iterable[Miss],
    ) -> tuple[_Cached, Binding]:
        count = len(arguments.structure.child(0).children())
        given = positions(self._donate, count, "donate")
        donated = tuple(i for i, position in enumerate(arguments.positions) if position in given)
        inputs = {id(x) for miss in misses for x in miss.inputs}
        recording = record(self._f, arguments, worlds, forced, inputs)
        # A plan must not keep this call's tensors alive.
        binding, recording = recording.binding, dataclasses.replace(recording, binding=Binding())
        try:
            return self._plan(recording, arguments, worlds, donated), binding
        except FshardError:
            binding.undo()
            raise

    def _plan(
        self,
        recording: Recording,
        arguments: Arguments,
        worlds: dict[World, None],
        donated: tuple[int, ...],
    ) -> _Cached:
        check_writes(recording.program, arguments, frozenset(donated))
        build = functools.partial(prepared, recording, worlds, donated, self._compiled)
        with torch.inference_mode(False):
            made = make_plan(recording.program, donated, self._schedule, compiled=self._compiled)
            if made.search is None:
                return _Cached(build(made.program, made.summary), None)
            budget = Budgeted(made.search, build, arguments.sizes())
        return _Cached(budget.planned, budget)

    def _warn_of_changes(
        self, key: _Key, arguments: Arguments, cause: str, other_sizes: int
    ) -> None:
        alike = [k for k in self._plans if k[0] == key[0]]
        forms = [set(column) for column in list(zip(*alike, strict=True))[1:]]
        most = max(forms, key=len, default=set())
        self._causes[cause] += 1
        if other_sizes + 1 >= _WARN_AT:
            name = arguments.name(next(iter(arguments.dynamic)))
            advice = "The function fixes its dynamic size, say by a Python loop. Pad it instead."
        elif len(most) >= _WARN_AT:
            place = forms.index(most)
            name = f"{leaf(arguments.paths[place])} of the arguments"
            advice = arguments.cure(place, most, self._dynamic)
        elif cause and self._causes[cause] >= _WARN_AT:
            name = cause
            advice = (
                "Keep a number that varies in a tensor, and count or draw outside the function."
            )
        else:
            return
        self._warned = True
        warn(f"jit keeps recording {self._title}: {name} keeps changing. {advice}")


def _takes_self(f: object) -> bool:
    return inspect.isfunction(f) and "self" in f.__code__.co_varnames[: f.__code__.co_argcount]


def _is_data(instance: object) -> bool:
    """Whether the `self` of a method is an argument like any other, and not state to guard."""
    frozen = getattr(getattr(instance, "__dataclass_params__", None), "frozen", False)
    others = [x for x in pytree.leaves(instance) if not is_array(x)]
    return not others or ((frozen or isinstance(instance, tuple)) and all(map(is_value, others)))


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

    It records again when Python state that `f` read has changed, such as a global or an attribute.
    Under differentiation, `vmap` or another `jit`, this is just `f`.

    Args:
        f: The step.
        donate: The positions of arguments to overwrite with results. They may not be used again.
        dynamic: `dynamic(path, tensor)` returns the dims of a plain tensor to keep symbolic. The
            path begins with the argument's position or keyword.
        schedule: How to trade memory for speed.
        compile: Whether to hand the computation to Inductor.
        check: Whether to record on every call, and raise at the first operation that differs from
            the plan. That is slow, and finds state that `jit` cannot see, such as a file.

    Returns:
        A function with the same results. Its method `plan` gives the `Plan` and runs nothing.

    Example:
        >>> step = fshard.jit(fshard.grad(fshard.fsdp(loss)))
        >>> [collective.kind for collective in step.plan(params, x).collectives]
        ['all_gather', 'reduce_scatter']
    """
    if not isinstance(schedule, Schedule):
        raise FshardError(f"schedule is {schedule!r}. Pass an fshard.Schedule.")
    if dynamic is not None and not callable(dynamic):
        raise FshardError(
            f"dynamic is {dynamic!r}. Pass a function that returns the dims of a tensor that vary. "
            'For dim 1 of the key "x" of argument 2: lambda path, x: [1] if path == "2.x" else [].'
        )
    given = (donate,) if isinstance(donate, int) else tuple(donate)
    return Jitted(f, given, dynamic, schedule, compile, check)
