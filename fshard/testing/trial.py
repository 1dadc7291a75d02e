"""The sides of one comparison, stepped together."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import all_or_none
from fshard.testing.batches import Observation, StepData, rows
from fshard.testing.first_module import ModuleLog, first_module
from fshard.testing.models import Builder, Loss
from fshard.testing.options import Options
from fshard.testing.report import Divergence, Event, Redundancy
from fshard.testing.runners.fshard_runner import FshardRunner
from fshard.testing.runners.reference import ReferenceRunner
from fshard.testing.runners.setups import SetUp, SetupError
from fshard.testing.runners.torch_runner import TorchRunner
from fshard.testing.sync import RunnerError, attempt, from_each_rank
from fshard.testing.tolerance import ToleranceCheck
from fshard.utils.errors import FshardError, listing

R = TypeVar("R")

_UNEQUAL = (
    "The ranks' batches have {} rows, and a mean of their means is not the mean of all rows. "
    "Weigh them: pass `weight` here, and to fshard.accumulate in training."
)


@dataclass(frozen=True)
class Peer:
    """Without `set_up`, the peer is the run in one process."""

    name: str
    set_up: SetUp | None


class NotRun(Exception):
    """The sides cannot be compared, for the reason given."""


class _Diverged(Exception):
    def __init__(self, found: Sequence[Divergence]) -> None:
        self.found = found


class Trial:
    """One comparison. After each step that agrees, every side takes the peer's weights.

    So rounding does not compound, and the tolerances of the first step hold for the thousandth.
    """

    def __init__(
        self, build: Builder, loss: Loss, mesh: Mesh, peer: Peer, options: Options, folder: str
    ) -> None:
        self._build, self._loss, self._mesh, self._folder = build, loss, mesh, folder
        self._peer, self._set_up, self._options = peer.name, peer.set_up, options
        self._tolerance = ToleranceCheck(peer.name, build.state, options)
        self._unused: set[str] = set()
        self.steps = 0
        self.collectives: dict[str, tuple[Event, ...]] = {}
        self.redundant: dict[str, Redundancy] = {}
        self.notes: list[str] = []

    def run(self, feeds: Iterable[StepData]) -> Sequence[Divergence]:
        try:
            self._begin()
            for feed in feeds:
                self._prepare(feed)
                self._step(feed)
        except _Diverged as outcome:
            return outcome.found
        return []

    def locate(self, feeds: Iterable[StepData], found: Sequence[Divergence]) -> Divergence | None:
        """The first module at fault, by running again up to the step at which another `found`.

        Hooks could hide a fault or cause one, so the run that judges has none.
        """
        feeds, log, plain = iter(feeds), ModuleLog(), ModuleLog()
        if self.run(itertools.islice(feeds, found[0].step)):
            return None
        feed = next(feeds)
        side: Any = self._ours if found[0].wrong == "fshard" else self._theirs
        try:
            self._prepare(feed)
            attempt(self._mesh, lambda: self._single.run_alone(feed, plain.watching))
            with torch.compiler.set_stance("force_eager"):  # Compiled code ignores new hooks.
                attempt(self._mesh, lambda: side.watched_step(feed, log.watching))
        except (_Diverged, RunnerError):
            return None
        if side is self._ours and not self._ours.has_plain_cotangents():
            log.gradients.clear()
        mine = first_module(log, plain, found, self._tolerance)
        firsts = [x for x in from_each_rank(self._mesh, "the first module", mine) if x]
        return min(firsts, key=lambda x: x[0])[1] if firsts else None

    def _begin(self) -> None:
        self._theirs: TorchRunner | None = None
        self._fresh: TorchRunner | None = None  # A second peer, which is never evaluated.
        if self._set_up is not None:
            theirs = functools.partial(TorchRunner, set_up=self._set_up)
            self._theirs = self._made(self._peer, theirs)
            if self._options.evaluate_first:
                self._fresh = self._made(self._peer, theirs)
        spec = self._theirs.spec if self._theirs else None
        self.notes += self._theirs.notes if self._theirs else []
        if spec is not None:
            self._tolerance.adaptive = spec.cls is not torch.optim.SGD
            try:
                spec.for_fshard()
            except FshardError as error:
                raise NotRun(str(error)) from error
        self._single = ReferenceRunner(self._build(), self._loss, self._mesh, self._options, spec)
        ours = functools.partial(FshardRunner, folder=self._folder, spec=spec)
        self._ours = self._made("fshard", ours)

    def _prepare(self, feed: StepData) -> None:
        with all_or_none(self._mesh, "splitting the batches"):
            feed.weights()
        for _ in range(0 if feed.step else self._options.evaluate_first):
            self._check(feed, *self._observe("evaluate", feed))

    def _step(self, feed: StepData) -> None:
        ours, theirs, single = self._observe("step", feed)
        self.collectives = {}
        if self._ours.collectives is not None:
            self.collectives["fshard"] = self._ours.collectives
        if self._theirs is not None:
            self.collectives[self._peer] = self._theirs.log.collectives()
            for found in self._theirs.redundant(feed.step):
                self.redundant.setdefault(found.unit, found)
            if self._theirs.spec is not None:
                self._excuse_unused(ours, single)
            ours, single = map(self._theirs.comparable, (ours, single))
        elif self._single.in_turn:
            self.notes.append(f"One process took the batches in turn: {self._single.in_turn}.")
        self._check(feed, ours, theirs, single)
        self._check_schedule(feed)
        weights: Any = theirs["parameter"]
        self._tolerance.start = weights
        self._single.adopt(weights)
        self._ours.adopt(weights)
        self.steps += 1

    def _excuse_unused(self, ours: Observation, single: Observation) -> None:
        """torch.optim skips a weight that has no gradient, where fshard decays it."""
        if new := [k for k, x in single["gradient"].items() if x is None and k not in self._unused]:
            self._unused.update(new)
            self.notes.append(
                f"{listing(new, 3)} had no gradient in a step. fshard then steps with zeros, so "
                "the peer's update is checked against one process alone."
            )
        ours["parameter"] |= {name: single["parameter"][name] for name in self._unused}

    def _observe(self, method: str, feed: StepData) -> tuple[Observation, Observation, Observation]:
        def by(side: object) -> Callable[[], Observation]:
            return functools.partial(getattr(side, method), feed)

        def in_one_process() -> Observation:
            try:
                return attempt(self._mesh, by(self._single))
            except RunnerError as error:
                raise FshardError(
                    f"At step {feed.step} the loss fails in plain PyTorch, "
                    f"{str(error).rstrip('.')}. Make loss(model, batch) train in one process; if "
                    "it cannot be differentiated with respect to the batch, pass input_grads=False."
                ) from error

        # The peer goes first, since its step may set the learning rate that the others follow.
        try:
            theirs = self._attempt(self._peer, by(self._theirs)) if self._theirs else None
        except _Diverged:
            in_one_process()
            raise
        if self._theirs is not None and self._theirs.spec is not None:
            self._single.follow(self._theirs.spec)
            self._ours.follow(self._theirs.spec)
        single = in_one_process()
        try:
            return self._attempt("fshard", by(self._ours)), theirs or single, single
        finally:
            self.notes += self._ours.notes

    def _check(
        self, feed: StepData, ours: Observation, theirs: Observation, single: Observation
    ) -> None:
        counts = [rows(batch) for batch in feed.batches]
        unequal = len(set(counts)) > 1 and self._options.weight is None
        found = self._merged(self._tolerance.between(feed.step, ours, theirs, single), theirs)
        if not found and theirs is not single:
            found = self._merged(self._tolerance.shared(feed.step, ours, single), theirs)
            if found and not unequal:  # The loss is then the cause, and may be meant that way.
                self.notes.append(
                    f"Both sides differ alike from one process, in the {found[0].quantity}: the "
                    "loss is not a mean over rows. If it is a mean over tokens, pass `weight`."
                )
                return
        if found:
            if unequal:
                self.notes.append(_UNEQUAL.format(listing(counts)))
            raise _Diverged(found)

    def _merged(self, found: Iterable[Divergence], seen: Observation) -> list[Divergence]:
        """What any rank found, once each, in the order that a step computes it."""
        merged: dict[tuple[str, str], Divergence] = {}
        for one in itertools.chain(*from_each_rank(self._mesh, "divergences", list(found))):
            merged.setdefault((one.quantity, one.leaf), one)
        return sorted(merged.values(), key=lambda one: list(seen).index(one.quantity))

    def _check_schedule(self, feed: StepData) -> None:
        """Evaluation must not change how the peer trains, once its first step has set the order."""
        if self._fresh is None or self._theirs is None:
            return
        self._attempt(self._peer, functools.partial(self._fresh.step, feed))
        pairs = itertools.zip_longest(self._theirs.log.events, self._fresh.log.events)
        found = []
        for event, expected in itertools.islice((p for p in pairs if p[0] != p[1]), 1):
            now, then = (f"{e.kind} of {e.serves}" if e else "nothing" for e in (event, expected))
            detail = f"after evaluation {self._peer} runs {now} where a fresh one runs {then}"
            unit = (expected or event).serves
            found.append(Divergence(feed.step, "schedule", unit, math.inf, self._peer, detail))
        if feed.step and (found := self._merged(found, {"schedule": {}})):
            raise _Diverged(found)

    def _made(self, side: str, make: Callable[..., R]) -> R:
        model = self._build()
        return self._attempt(side, lambda: make(model, self._loss, self._mesh, self._options))

    def _attempt(self, side: str, work: Callable[[], R]) -> R:
        try:
            return attempt(self._mesh, work)
        except RunnerError as error:
            own = str(error.__cause__) if isinstance(error.__cause__, SetupError) else None
            if refusal := next(filter(None, from_each_rank(self._mesh, "a cause", own)), None):
                raise FshardError(refusal) from error
            found = Divergence(self.steps, "exception", "", math.inf, side, str(error))
            raise _Diverged([found]) from error
