"""Many comparisons: the product of options, and a random search that shrinks what it finds."""

import itertools
import random
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fshard.cli.diff.models import KINDS, Data, stack
from fshard.core.mesh import Mesh
from fshard.testing import Report, compare
from fshard.testing.runners.setups import Wrap
from fshard.utils.errors import dtype_name

Settings = dict[str, Any]

AXES: dict[str, tuple[Settings, ...]] = {
    "precision": ({}, {"dtype": torch.bfloat16}, {"dtype": torch.bfloat16, "narrow_reduce": True}),
    "reshard": ({}, {"reshard": False}),
    "prefetch": ({}, {"prefetch": 0}),
    "remat": ({}, {"remat": True}),
    "accumulation": ({}, {"microbatches": 2}, {"microbatches": 2, "reduce": "once"}),
    "offload": ({}, {"offload": "host"}),
    "clip": ({}, {"clip": 0.1}),
    "optimizer": ({}, {"optimizer": "adamw"}),
    "evaluation": ({}, {"evaluate_first": 3}),
    "jit": ({}, {"jit": False}),
}
USUAL_AXES = ("precision", "reshard", "prefetch", "remat", "accumulation", "offload")


def matrix(axes: Sequence[str], fixed: Settings) -> list[Settings]:
    """Every combination along `axes`. An option in `fixed` has that value in all of them."""
    cells: list[Settings] = []
    for choices in itertools.product(*(AXES[axis] for axis in axes)):
        cell = {name: value for choice in choices for name, value in choice.items()} | fixed
        if cell not in cells:
            cells.append(cell)
    return cells


@dataclass(frozen=True)
class Case:
    """A small built-in model, its data and a set of options."""

    kinds: tuple[str, ...]
    width: int
    data: Data
    settings: Mapping[str, Any]

    def run(self, mesh: Mesh, peer: str | Wrap) -> Report:
        subject = stack(self.kinds, self.width, self.data, mesh)
        return compare(*subject, mesh, peer=peer, seed=self.data.seed, **self.settings)

    def command(self, mesh: Mesh, peer: str) -> str:
        """The command that runs this case again."""
        flags = {"peer": peer, "ranks": mesh.size, "replicas": dict(mesh.axes).get("replicate", 1)}
        flags |= {"model": ",".join(self.kinds), "width": self.width, **vars(self.data)}
        words = ["fshard", "diff"]
        for name, value in {**flags, **self.settings}.items():
            words.append(("--no-" if value is False else "--") + name.replace("_", "-"))
            if not isinstance(value, bool):
                words.append(dtype_name(value) if isinstance(value, torch.dtype) else str(value))
        return shlex.join(words)


def draw(source: random.Random, fixed: Settings) -> Case:
    settings = {k: x for axis in AXES.values() for k, x in source.choice(axis).items()} | fixed
    rows = settings.get("microbatches", 1) + source.randint(0, 3)
    data = Data(source.randint(2, 3), rows, source.randrange(1000))
    kinds = tuple(source.choices(KINDS, k=source.randint(1, 4)))
    return Case(kinds, source.randint(3, 9), data, settings)


def shrink(
    case: Case, report: Report, mesh: Mesh, peer: str | Wrap, fixed: Settings
) -> tuple[Case, Report]:
    """A case from which nothing can be taken without losing this kind of divergence."""
    for smaller in _smaller(case, fixed):
        again = smaller.run(mesh, peer)
        if _kind(again) == _kind(report):
            return shrink(smaller, again, mesh, peer, fixed)
    return case, report


def _kind(report: Report) -> tuple[str, str] | None:
    found = report.first_divergence
    return (found.quantity, found.wrong) if found else None


def _smaller(case: Case, fixed: Settings) -> Iterator[Case]:
    for name in [name for name in case.settings if name not in fixed]:
        settings = {other: x for other, x in case.settings.items() if other != name}
        if "dtype" in settings or not settings.get("narrow_reduce"):
            yield replace(case, settings=settings)
    for i, kind in enumerate(case.kinds):
        before, after = case.kinds[:i], case.kinds[i + 1 :]
        if before or after:
            yield replace(case, kinds=before + after)
        if kind != "linear":
            yield replace(case, kinds=(*before, "linear", *after))
    if case.data.steps > 1:
        yield replace(case, data=replace(case.data, steps=case.data.steps - 1))
    if case.data.rows > case.settings.get("microbatches", 1):
        yield replace(case, data=replace(case.data, rows=case.data.rows - 1))
    if case.width > 3:
        yield replace(case, width=max(3, case.width // 2))
