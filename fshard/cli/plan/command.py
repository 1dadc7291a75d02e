"""`fshard plan`: a training step for any number of ranks, with no weights and no processes."""

import argparse
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from fshard.cli.arguments import nbytes, positive
from fshard.cli.plan import fit, models
from fshard.cli.plan.fit import Choice
from fshard.cli.plan.step import PRECISIONS, Workload
from fshard.core.mesh import Mesh, abstract_mesh
from fshard.plan.report import svg, text, timeline
from fshard.plan.report.hardware import GPUS, NCCL_SHARE, Cluster
from fshard.plan.report.text import size
from fshard.plan.report.timeline import Machine, Rates, Timeline, duration
from fshard.plan.schedule import Schedule
from fshard.utils import FshardError

_RATES = Rates(flops=4e14, bandwidth=5e10, latency=3e-5)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, kind: Any, default: Any, words: str, **more: Any) -> None:
        shown = words if default is None else f"{words} (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, help=shown, **more)

    add("--model", str, None, "a Hugging Face name, folder or config file (default: built-in)")
    add("--hardware", str.lower, None, "plan for hosts of eight such GPUs", choices=list(GPUS))
    add("--ranks", positive, 8, "ranks in all")
    add("--replicas", positive, 1, "groups of ranks that each hold a full copy: hybrid sharding")
    add("--batch", positive, 1, "sequences per rank")
    add("--length", positive, 2048, "tokens per sequence")
    add("--precision", str, "bf16", "of computation; shards are fp32", choices=PRECISIONS)
    parser.add_argument("--remat", action="store_true", help="recompute each block in backward")
    add("--prefetch", nbytes, "1", "buckets gathered ahead", metavar="N")
    add("--bucket-bytes", nbytes, None, "the most that small tensors are grouped into, say 4MiB")
    add("--keep-bytes", nbytes, "0", "gathered weights kept for backward, or inf")
    add("--memory", nbytes, None, "choose --keep-bytes and --remat to fit in this, say 80GB")
    add("--flops", float, None, "for the estimate: FLOP per second of one rank")
    add("--bandwidth", nbytes, None, "for the estimate: bytes that one rank sends per second")
    add("--latency", float, None, "for the estimate: seconds per collective")
    parser.add_argument("--schedule", action="store_true", help="list every collective")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add("--svg", Path, None, "write a picture of the plan", metavar="FILE")


def run(options: argparse.Namespace) -> int:
    schedule = Schedule(prefetch=options.prefetch, keep_bytes=options.keep_bytes)
    if options.bucket_bytes is not None:
        schedule = dataclasses.replace(schedule, bucket_bytes=options.bucket_bytes)
    axes = _axes(options.ranks, options.replicas)
    mesh = abstract_mesh(axes, device="meta" if options.hardware else "cpu")
    machine, rates = _machine(options, mesh)
    model = models.load(options.model)
    workload = Workload(model, mesh, (options.batch, options.length), options.precision)
    if options.memory is None:
        choice = fit.planned(workload, schedule, options.remat)
    else:
        choice = fit.fit(workload, schedule, options.remat, options.memory)
    line = timeline.simulate(choice.plan, machine, NCCL_SHARE if options.hardware else 0)
    report = _report(workload, choice, line, rates, options.memory) | {"hardware": options.hardware}
    if options.json:
        print(json.dumps(report | {"plan": json.loads(choice.plan.to_json())}, allow_nan=False))
    else:
        print("\n".join(_lines(report, choice)))
        if options.schedule:
            print(f"\n{choice.plan}")
    if options.svg:
        try:
            options.svg.write_text(svg.svg(choice.plan, line), encoding="utf-8")
        except OSError as error:
            raise FshardError(
                f"Cannot write {options.svg}: {error.strerror}. Give --svg a path that can be."
            ) from error
    return int(report["fits"] is False)


def _machine(options: argparse.Namespace, mesh: Mesh) -> tuple[Machine, Rates]:
    """What to estimate on, and the rates that sum it up."""
    given = {name: x for name in Rates._fields if (x := getattr(options, name)) is not None}
    rates = _RATES._replace(**given)
    timeline.check_rates(*rates)
    if options.hardware is None:
        return rates, rates
    cluster = Cluster(GPUS[options.hardware], mesh.axes, **given)
    latency, bandwidth = cluster.rings(("shard",))[1]  # Large buckets mostly use LL128.
    flops = cluster.product_flops(half=options.precision != "fp32")
    return cluster, Rates(flops, bandwidth, latency)


def _axes(ranks: int, replicas: int) -> dict[str, int]:
    if ranks % replicas:
        raise FshardError(
            f"{ranks} ranks do not split into {replicas} replicas. Make --ranks a multiple of it."
        )
    return ({"replicate": replicas} if replicas > 1 else {}) | {"shard": ranks // replicas}


def _report(
    workload: Workload, choice: Choice, line: Timeline, rates: Rates, memory: float | None
) -> dict[str, Any]:
    totals = text.totals(choice.plan)
    kinds = totals["peak_by_kind"]
    resident = workload.resident_bytes()
    resident["inputs"] = kinds.pop("arguments") - sum(resident.values())
    numbers = {name: getattr(choice.schedule, name) for name in ("prefetch", "keep_bytes")}
    return {
        "model": workload.model.name,
        "parameters": workload.parameters,
        "axes": dict(workload.mesh.axes),
        "batch": list(workload.batch),
        "precision": workload.precision,
        "settings": {"remat": choice.remat} | _finite(numbers),
        "fits": None if memory is None else choice.plan.peak_bytes <= memory,
        "peak_bytes": choice.plan.peak_bytes,
        "peak_by_kind": resident | kinds,
        "sent_bytes": totals["sent_bytes"],
        "estimate": {"seconds": line.times[-1], "waiting": sum(line.stalls.values())}
        | _finite(rates._asdict()),
    }


def _finite(numbers: dict[str, float]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: "inf" if x == math.inf else x if x % 1 else int(x) for name, x in numbers.items()}


_NAMES = {"weights": "gathered weights", "buffers": "transport buffers", "moments": "AdamW moments"}


def _lines(report: dict[str, Any], choice: Choice) -> list[str]:
    estimate, settings = report["estimate"], report["settings"]
    flags = f"--prefetch {settings['prefetch']} --keep-bytes {settings['keep_bytes']}"
    flags += " --remat" * settings["remat"]
    speed = math.prod(report["batch"]) / estimate["seconds"] if estimate["seconds"] else math.inf
    where = f" of {report['hardware'].upper()}s" if report["hardware"] else ""
    verdicts = {
        None: [],
        True: ["", f"To fit in --memory, use {flags}"],
        False: [
            "",
            "Nothing fits in --memory: this is the smallest plan found. Shorten --batch or "
            "--length, or shard over more ranks.",
        ],
    }
    return [
        f"{report['model']}: {report['parameters']:,} parameters on {report['axes']}{where}",
        f"{' x '.join(map(str, report['batch']))} tokens per rank, {report['precision']}, {flags}",
        "",
        f"Peak memory per rank: {size(report['peak_bytes'])}",
        *(f"  {_NAMES.get(k, k):<17}{size(n):>10}" for k, n in report["peak_by_kind"].items()),
        "",
        f"Sent per rank and step: {size(report['sent_bytes'])}",
        *text.traffic(choice.plan),
        "",
        f"Estimated step time: {duration(estimate['seconds'])}, of which "
        f"{duration(estimate['waiting'])} waits for communication",
        f"  {speed:,.0f} tokens per second and rank",
        f"  not measured: it assumes {float(estimate['flops']):.3g} FLOP/s, "
        f"{float(estimate['bandwidth']):.3g} B/s and {duration(estimate['latency'])} a collective",
        *verdicts[report["fits"]],
    ]
