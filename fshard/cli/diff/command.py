"""`fshard diff`: train a model with fshard and with a peer, and compare them."""

import argparse
import dataclasses
import json
import random
import sys
import warnings
from collections.abc import Iterator

import torch

from fshard.cli.arguments import positive
from fshard.cli.diff.models import BUILT_IN, Data, imported, subject
from fshard.cli.diff.search import AXES, USUAL_AXES, Settings, draw, matrix, shrink
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import all_or_none
from fshard.distributed.job.launch import launch
from fshard.testing import Report, compare
from fshard.testing.options import OPTIMIZERS, Options
from fshard.testing.runners.setups import PEERS, Wrap
from fshard.utils.errors import FshardError

DIVERGED, NOTHING_RAN = 1, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        help=f"{', '.join(BUILT_IN)} (default: transformer); a Hugging Face name or "
        "directory; or module:function or file.py:function, which takes the mesh and returns "
        "(make_model, loss, batches)",
    )
    add(
        "--peer",
        nargs="+",
        type=_peer_name,
        default=["fsdp2"],
        help=f"{', '.join(PEERS)} (default: fsdp2); or module:function or file.py:function, which "
        "takes the model and returns it wrapped, (model, optimizer) or (model, optimizer, step)",
    )
    add("--ranks", type=positive, default=2, help="processes (default: 2)")
    add("--replicas", type=positive, default=1, help="copies of the shards, for a hybrid mesh")
    add("--device", choices=("cpu", "cuda"), help="default: a GPU for each rank, if there is one")
    add("--steps", type=positive, default=Data.steps, help="random batches (default: 3)")
    add("--rows", type=positive, default=Data.rows, help="in each rank's batch (default: 4)")
    add("--width", type=positive, default=7, help="of a built-in model (default: 7)")
    add("--seed", type=int, default=0, help="for weights, data and the search")
    add("--json", action="store_true", help="print one JSON object")

    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--matrix",
        nargs="*",
        choices=(*AXES, "all"),
        metavar="AXIS",
        help=f"run the product of options along some of: {', '.join(AXES)}; or all "
        f"(default: the first {len(USUAL_AXES)})",
    )
    add("--search", type=positive, metavar="N", help="try N random models and sets of options")

    add = parser.add_argument_group("options of both sides").add_argument
    switch = argparse.BooleanOptionalAction
    add("--dtype", choices=("bfloat16", "float16"), help="compute in this dtype")
    add("--narrow-reduce", action=switch, help="reduce gradients in --dtype too")
    add("--reshard", action=switch, help="free weights after forward (default: yes)")
    add("--prefetch", type=int, help="gathers ahead of the one in use (default: 1)")
    add("--remat", action=switch, help="recompute each block in backward")
    add("--microbatches", type=int, help="accumulate over this many")
    add("--reduce", choices=("each", "once"), help="when microbatches are reduced")
    add("--offload", choices=("host", "disk"), help="where shards are offloaded")
    add("--clip", type=float, help="the largest global norm of the gradient")
    add("--optimizer", choices=tuple(OPTIMIZERS), help="default: sgd")
    add("--lr", type=float, help="default: 0.01")
    add("--evaluate-first", type=int, metavar="N", help="evaluate N times before training")
    add("--jit", action=switch, help="default: wherever the step can be recorded")
    add("--compile", action=switch, help="compile both sides with Inductor")
    add("--input-grads", action=switch, help="compare the batch's gradients (default: yes)")
    add("--tolerance", type=float, help="the relative error allowed (default: by dtype)")


def _peer_name(text: str) -> str:
    if text not in PEERS and ":" not in text:
        raise argparse.ArgumentTypeError(
            f"{text!r} is none of {', '.join(PEERS)}, module:function or file.py:function"
        )
    return text


def _peers(mesh: Mesh, options: argparse.Namespace) -> list[tuple[str, str | Wrap]]:
    """Each peer as it was given, and as `compare` takes it."""
    with all_or_none(mesh, "finding the peer"):
        return [(name, name if name in PEERS else imported(name)) for name in options.peer]


def run(options: argparse.Namespace) -> int:
    if options.ranks % options.replicas:
        raise FshardError(
            f"{options.ranks} ranks do not divide into {options.replicas} replicas. "
            "Make --ranks a multiple of --replicas."
        )
    if options.search and options.model:
        raise FshardError("--search draws its own models. Leave out --model, or use --matrix.")
    for cell in _cells(options):
        Options(**cell, seed=options.seed)  # Refuses bad values before any process starts.
    axes = {"replicate": options.replicas, "shard": options.ranks // options.replicas}
    hybrid = axes if options.replicas > 1 else None
    return launch(on_rank, options, ranks=options.ranks, axes=hybrid, device=options.device)[0]


def on_rank(mesh: Mesh, options: argparse.Namespace) -> int:
    """Runs the comparisons, prints them from rank 0, and returns the exit status."""

    def say(text: object) -> None:
        if mesh.rank == 0:
            print(text, file=sys.stderr if options.json else sys.stdout, flush=True)

    many = options.search or options.matrix is not None
    reports, command = [], None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning)
        for report, command in (_searched if options.search else _listed)(mesh, options):
            reports.append(report)
            if many and not command:
                say(report.headline())
            elif not options.json:
                say(f"{report}\nThe smallest case found: {command}" if command else report)
    agreed, diverged = sum(r.ok for r in reports), sum(bool(r.divergences) for r in reports)
    counts = {"agreed": agreed, "diverged": diverged, "not_run": len(reports) - agreed - diverged}
    status = DIVERGED if diverged else 0 if agreed else NOTHING_RAN
    if options.json and mesh.rank == 0:
        found = [json.loads(report.to_json()) for report in reports]
        print(json.dumps({"ok": not status, **counts, "reproduce": command, "reports": found}))
    elif many:
        say(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()))
    return status


def _listed(mesh: Mesh, options: argparse.Namespace) -> Iterator[tuple[Report, str | None]]:
    data = Data(options.steps, options.rows, options.seed)
    found = subject(options.model or "transformer", options.width, data, mesh)
    for _, peer in _peers(mesh, options):
        for cell in _cells(options):
            yield compare(*found, mesh, peer=peer, seed=options.seed, **cell), None


def _searched(mesh: Mesh, options: argparse.Namespace) -> Iterator[tuple[Report, str | None]]:
    """Ends at the first divergence, shrunk, with the command that shows it."""
    source, fixed, peers = random.Random(options.seed), _settings(options), _peers(mesh, options)
    for _ in range(options.search):
        case = draw(source, fixed)
        for name, peer in peers:
            report = case.run(mesh, peer)
            if report.divergences:
                case, report = shrink(case, report, mesh, peer, fixed)
                yield report, case.command(mesh, name)
                return
            yield report, None


def _cells(options: argparse.Namespace) -> list[Settings]:
    axes = () if options.matrix is None else options.matrix or USUAL_AXES
    return matrix(list(AXES if "all" in axes else dict.fromkeys(axes)), _settings(options))


def _settings(options: argparse.Namespace) -> Settings:
    """The options of `compare` that were given as flags."""
    names = [field.name for field in dataclasses.fields(Options) if field.name != "seed"]
    given = {name: x for name in names if (x := getattr(options, name, None)) is not None}
    return given | ({"dtype": getattr(torch, given["dtype"])} if "dtype" in given else {})
