"""`compare`: the sides, stepped together."""

import dataclasses
import functools
import itertools
import math
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from fshard.core import Mesh
from fshard.distributed import agree, all_or_none
from fshard.sharding import Tree
from fshard.testing.batches import Observation, StepData, moved, rows
from fshard.testing.models import Builder, Loss
from fshard.testing.options import Options, checked_options
from fshard.testing.report import Divergence, Event, Redundancy, Report
from fshard.testing.runners.fshard_runner import FshardRunner
from fshard.testing.runners.reference import ReferenceRunner
from fshard.testing.runners.torch_base import TorchRunner, default_group
from fshard.testing.runners.torch_wrappers import PEERS, WRAPPERS
from fshard.testing.sync import RunnerError, attempt, from_each_rank
from fshard.testing.tolerance import ToleranceCheck
from fshard.utils import FshardError, listing

R = TypeVar("R")

_UNEQUAL = (
    "The ranks' batches have {} rows, and a mean of their means is not the mean of all rows. "
    "Weigh them: pass `weight` here, and to fshard.accumulate in training."
)


def compare(
    make_model: Callable[[], nn.Module],
    loss: Loss,
    batches: Iterable[Tree],
    mesh: Mesh,
    *,
    peer: str = "fsdp2",
    **options: Any,
) -> Report:
    """Trains a model with fshard and with a peer, and compares every step. All ranks call this.

    Args:
        make_model: Builds the module.
        loss: `loss(model, batch)` returns a scalar.
        batches: This rank's, one for each step.
        mesh: The job's full mesh.
        peer: "fsdp2", "fsdp1", "ddp" or "single".
        options: They drive both sides: `dtype`, `narrow_reduce`, `reshard`, `prefetch`, `remat`,
            `microbatches`, `reduce`, `weight`, `offload`, `clip`, `optimizer`, `lr`,
            `evaluate_first`, `jit`, `compile`, `blocks`, `input_grads`, `tolerance` and `seed`.

    Returns:
        The report, the same on every rank.

    Example:
        >>> make_model, model_loss = lambda: torch.nn.Linear(4, 2), lambda model, x: model(x).mean()
        >>> fshard.testing.compare(make_model, model_loss, [x], mesh, peer="single").ok
        True
    """
    _check_mesh(mesh)
    with all_or_none(mesh, "checking the arguments of compare"):
        if peer not in PEERS:
            raise FshardError(f"There is no peer {peer!r}. Pass one of {listing(PEERS)}.")
        chosen = checked_options(options)
        data = [moved(batch, "cpu") for batch in batches]
        if not data:
            raise FshardError("batches is empty, so nothing would be compared. Pass one or more.")
    shown = {name: _shown(value) for name, value in chosen.changed().items()}
    fingerprints = [("the peer", peer), ("the number of batches", str(len(data))), *shown.items()]
    agree(mesh, fingerprints, "Pass compare the same options, and as many batches, on every rank.")

    report = Report(peer=peer, options=shown)
    if peer in WRAPPERS and (reason := WRAPPERS[peer].obstacle(mesh, chosen)):
        return dataclasses.replace(report, not_run=reason)
    feeds = (
        StepData(step, from_each_rank(mesh, "a batch", batch), mesh, chosen)
        for step, batch in enumerate(data)
    )
    with default_group(mesh), tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        trial = _Trial(Builder(make_model, mesh, chosen), loss, mesh, peer, chosen)
        found = trial.run(feeds, folder)
    if chosen.evaluate_first and len(data) == 1:
        trial.notes.append("It takes two batches to see whether evaluation changes the schedule.")
    report = dataclasses.replace(
        report,
        steps=trial.steps,
        divergences=tuple(found),
        collectives=trial.collectives,
        redundant_gathers=tuple(trial.redundant.values()),
        notes=tuple(dict.fromkeys(trial.notes)),
    )
    return from_each_rank(mesh, "the report", report)[0]


def assert_matches(
    make_model: Callable[[], nn.Module],
    loss: Loss,
    batches: Iterable[Tree],
    mesh: Mesh,
    **options: Any,
) -> Report:
    """`compare`, raising an `AssertionError` with the report unless both sides ran and agreed.

    Args:
        make_model, loss, batches, mesh, options: As for `compare`. `peer` is one of the options.

    Returns:
        The report.

    Example:
        >>> make_model, model_loss = lambda: torch.nn.Linear(4, 2), lambda model, x: model(x).mean()
        >>> report = fshard.testing.assert_matches(make_model, model_loss, [x], mesh, peer="single")
    """
    __tracebackhide__ = True
    report = compare(make_model, loss, batches, mesh, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report


def _check_mesh(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh) or mesh is not mesh.world.full_mesh:
        raise FshardError(f"compare needs the job's whole mesh, not {mesh!r}. Use make_mesh.")
    if [name for name, _ in mesh.axes] not in (["shard"], ["replicate", "shard"]):
        raise FshardError(
            f'The peers cannot run on {mesh}. Use the axis "shard", or "replicate" then "shard".'
        )


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"({listing(map(_shown, value))})"
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return str(value).removeprefix("torch.")


class _Diverged(Exception):
    def __init__(self, found: Sequence[Divergence]) -> None:
        self.found = found


class _Trial:
    """One comparison. After each step that agrees, every side takes the peer's weights.

    So rounding does not compound, and the tolerances of the first step hold for the thousandth.
    """

    def __init__(self, build: Builder, loss: Loss, mesh: Mesh, peer: str, options: Options) -> None:
        self._build, self._loss, self._mesh = build, loss, mesh
        self._peer, self._options = peer, options
        self._tolerance = ToleranceCheck(peer, build.state, options)
        self.steps = 0
        self.collectives: dict[str, tuple[Event, ...]] = {}
        self.redundant: dict[str, Redundancy] = {}
        self.notes: list[str] = []

    def run(self, feeds: Iterable[StepData], folder: str) -> Sequence[Divergence]:
        try:
            self._single = ReferenceRunner(self._build(), self._loss, self._mesh, self._options)
            self._ours = self._made("fshard", functools.partial(FshardRunner, folder=folder))
            kind = WRAPPERS.get(self._peer)
            self._theirs = self._made(self._peer, kind) if kind else None
            self._fresh: TorchRunner | None = None
            if kind and self._options.evaluate_first:
                self._fresh = self._made(self._peer, kind)
            for feed in feeds:
                with all_or_none(self._mesh, "splitting the batches"):
                    feed.weights()
                for _ in range(0 if feed.step else self._options.evaluate_first):
                    self._check(feed, *self._observe("evaluate", feed))
                self._step(feed)
        except _Diverged as outcome:
            return outcome.found
        return []

    def _step(self, feed: StepData) -> None:
        ours, theirs, single = self._observe("step", feed)
        self.collectives = {}
        if self._ours.collectives is not None:
            self.collectives["fshard"] = self._ours.collectives
        if self._theirs is not None:
            self.collectives[self._peer] = self._theirs.tap.collectives()
            for found in self._theirs.tap.redundant(feed.step, reshard=self._options.reshard):
                self.redundant.setdefault(found.unit, found)
        elif self._single.in_turn:
            self.notes.append(f"One process took the batches in turn: {self._single.in_turn}.")
        self._check(feed, ours, theirs, single)
        self._check_schedule(feed)
        weights: Any = theirs["parameter"]
        self._tolerance.start = weights
        self._single.adopt(weights)
        self._ours.adopt(weights)
        self.steps += 1

    def _observe(self, method: str, feed: StepData) -> tuple[Observation, Observation, Observation]:
        def by(side: object) -> Callable[[], Observation]:
            return functools.partial(getattr(side, method), feed)

        try:
            single = attempt(self._mesh, by(self._single))
        except RunnerError as error:
            raise FshardError(
                f"At step {feed.step} the loss fails in plain PyTorch, {str(error).rstrip('.')}. "
                "Make loss(model, batch) train in one process; if it cannot be differentiated "
                "with respect to the batch, pass input_grads=False."
            ) from error
        theirs = self._attempt(self._peer, by(self._theirs)) if self._theirs else single
        try:
            return self._attempt("fshard", by(self._ours)), theirs, single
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
            self.notes += [_UNEQUAL.format(listing(counts))] * unequal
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
        pairs = itertools.zip_longest(self._theirs.tap.events, self._fresh.tap.events)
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
            found = Divergence(self.steps, "exception", "", math.inf, side, str(error))
            raise _Diverged([found]) from error
