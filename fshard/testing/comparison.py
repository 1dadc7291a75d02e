"""`compare`: its arguments, and its report."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.failure import all_or_none
from fshard.distributed.connections import connections
from fshard.sharding.pytree import Tree
from fshard.testing.batches import StepData, moved
from fshard.testing.models import Builder, Loss
from fshard.testing.options import Options, checked_options
from fshard.testing.report import Report
from fshard.testing.runners.setups import PEERS, WRAPPERS, Wrap, default_group, obstacle, users_own
from fshard.testing.sync import from_each_rank
from fshard.testing.trial import NotRun, Peer, Trial
from fshard.utils.errors import FshardError, listing

_FROM_MODULES = ("loss", "input gradient", "gradient")
"""The quantities that a module's output or gradient can make differ."""


def compare(
    make_model: Callable[[], nn.Module],
    loss: Loss,
    batches: Iterable[Tree],
    mesh: Mesh,
    *,
    peer: str | Wrap = "fsdp2",
    **options: Any,
) -> Report:
    """Trains a model with fshard and with a peer, and compares every step. All ranks call this.

    Args:
        make_model: Builds the plain module, with no wrapper.
        loss: `loss(model, batch)` returns a scalar.
        batches: This rank's, one for each step.
        mesh: The job's full mesh.
        peer: "fsdp2", "fsdp1", "ddp" or "single". Or your own set-up: `peer(model)` returns the
            wrapped model, `(model, optimizer)` or `(model, optimizer, step)`, where `step(batch)`
            trains on one batch and returns its loss.
        options: They drive both sides: `dtype`, `narrow_reduce`, `reshard`, `prefetch`, `remat`,
            `microbatches`, `reduce`, `weight`, `offload`, `clip`, `optimizer`, `lr`,
            `evaluate_first`, `jit`, `compile`, `blocks`, `input_grads`, `tolerance`, `seed` and
            `ours`. Your own set-up is not changed by them: they say what it is meant to do.

    Returns:
        The report, the same on every rank.

    Example:
        >>> make_model, model_loss = lambda: torch.nn.Linear(4, 2), lambda model, x: model(x).mean()
        >>> fshard.testing.compare(make_model, model_loss, [x], mesh, peer="single").ok
        True
    """
    if not isinstance(mesh, Mesh) or mesh is not mesh.world.full_mesh:
        raise FshardError(f"compare needs the job's whole mesh, not {mesh!r}. Use make_mesh.")
    with all_or_none(mesh, "checking the arguments of compare"):
        other, chosen = _peer(peer), checked_options(options)
        if other.set_up is not None and connections(mesh).port is not None:
            raise FshardError(
                f'With processes=False, compare cannot run the peer "{other.name}", since '
                'torch.distributed needs a process for each rank. Pass peer="single", or launch '
                "with processes=True."
            )
        _check_axes(mesh, peer, chosen)
        data = [moved(batch, "cpu") for batch in batches]
        if not data:
            raise FshardError("batches is empty, so nothing would be compared. Pass one or more.")
    shown = {name: _shown(value) for name, value in chosen.changed().items()}
    fingerprints = [("the peer", other.name), ("the number of batches", str(len(data)))]
    fingerprints += shown.items()
    agree(mesh, fingerprints, "Pass compare the same options, and as many batches, on every rank.")

    report = Report(peer=other.name, options=shown)
    if isinstance(peer, str) and (reason := obstacle(peer, mesh, chosen)):
        return dataclasses.replace(report, not_run=reason)

    def feeds() -> Iterator[StepData]:
        for step, batch in enumerate(data):
            yield StepData(step, from_each_rank(mesh, "a batch", batch), mesh, chosen)

    group = contextlib.nullcontext() if other.set_up is None else default_group(mesh)
    with group, tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        build = Builder(make_model, mesh, chosen)
        trial = Trial(build, loss, mesh, other, chosen, folder)
        try:
            found = trial.run(feeds())
        except NotRun as error:
            return dataclasses.replace(report, not_run=str(error))
        if found and found[0].quantity in _FROM_MODULES and found[0].wrong != "both":
            module = Trial(build, loss, mesh, other, chosen, folder).locate(feeds(), found)
            report = dataclasses.replace(report, first_module=module)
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


def _peer(peer: str | Wrap) -> Peer:
    if callable(peer) and not isinstance(peer, nn.Module):
        name = getattr(peer, "__name__", "")
        name = name if name.isidentifier() and name not in ("fshard", "both") else "peer"
        return Peer(name, functools.partial(users_own, peer))
    if isinstance(peer, str) and peer in PEERS:
        return Peer(peer, WRAPPERS.get(peer))
    given = repr(peer) if isinstance(peer, str) else f"that is a {type(peer).__name__}"
    raise FshardError(
        f"There is no peer {given}. Pass one of {listing(PEERS)}, or a function that takes the "
        "plain model and returns it wrapped."
    )


def _check_axes(mesh: Mesh, peer: str | Wrap, options: Options) -> None:
    usual = [name for name, _ in mesh.axes] in (["shard"], ["replicate", "shard"])
    if not usual and isinstance(peer, str) and peer in WRAPPERS:
        raise FshardError(
            f'The peer {peer} cannot run on {mesh}. Use the axis "shard", or "replicate" then '
            '"shard", or pass a function of your own as the peer.'
        )
    if "shard" not in mesh.names and options.ours is None:
        raise FshardError(
            f'fshard shards along "shard", which {mesh} lacks. Add it, or pass `ours`.'
        )


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"({listing(map(_shown, value))})"
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return str(value).removeprefix("torch.")
