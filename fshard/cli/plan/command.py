"""`fshard plan`: a training step for any number of ranks, with no weights and no processes."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from fshard.cli.arguments import nbytes, positive
from fshard.cli.plan import step
from fshard.cli.plan.step import PRECISIONS, Workload
from fshard.core.mesh import Mesh, abstract_mesh
from fshard.plan.analysis import timeline
from fshard.plan.analysis.hardware import GPUS, NCCL_SHARE, Cluster
from fshard.plan.analysis.timeline import Machine, Rates, Timeline
from fshard.plan.report import svg, text
from fshard.plan.report.plan import Plan
from fshard.plan.report.text import duration
from fshard.plan.schedule import Schedule, with_defaults
from fshard.utils.errors import FshardError, size

_RATES = Rates(flops=4e14, bandwidth=5e10, latency=3e-5)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, kind: Any, default: Any, words: str, **more: Any) -> None:
        shown = words if default is None else f"{words} (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, help=shown, **more)

    add("--model", str, None, "a Hugging Face name, folder or config file (default: built-in)")
    add("--hardware", str.lower, None, "plan for hosts of eight such GPUs", choices=list(GPUS))
    add("--ranks", positive, 8, "ranks in all")
    add("--replicas", positive, 1, "groups of ranks that each hold a full copy: hybrid sharding")
    add(
        "--tensor-parallel",
        positive,
        1,
        "ranks that split each layer of --model, and share a batch",
    )
    add("--expert-parallel", positive, 1, "ranks that split the experts of --model")
    add("--batch", positive, 1, "sequences per rank")
    add("--length", positive, 2048, "tokens per sequence")
    add("--precision", str, "bf16", "of computation; shards are fp32", choices=PRECISIONS)
    parser.add_argument("--remat", action="store_true", help="recompute each block in backward")
    add("--prefetch", nbytes, None, "buckets gathered ahead (default: 1)", metavar="N")
    add("--bucket-bytes", nbytes, None, "the most that small tensors are grouped into, say 4MiB")
    add("--keep-bytes", nbytes, None, "gathered weights kept for backward, or inf (default: 0)")
    add("--memory", nbytes, None, "plan the fastest step within this per rank, say 80GB")
    add("--flops", float, None, "for the estimate: FLOP per second of one rank")
    add("--bandwidth", nbytes, None, "for the estimate: bytes that one rank sends per second")
    add("--latency", float, None, "for the estimate: seconds per collective")
    parser.add_argument("--schedule", action="store_true", help="list every collective")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add("--svg", Path, None, "write a picture of the plan", metavar="FILE")


def run(options: argparse.Namespace) -> int:
    schedule = Schedule(
        prefetch=options.prefetch,
        bucket_bytes=options.bucket_bytes,
        keep_bytes=options.keep_bytes,
        memory=options.memory,
    )
    mesh = abstract_mesh(_axes(options), device="meta" if options.hardware else "cpu")
    machine, rates = _machine(options, mesh)
    model = step.load(options.model, mesh, remat=options.remat)
    workload = Workload(model, mesh, (options.batch, options.length), options.precision)
    crowding = NCCL_SHARE if options.hardware else 0
    plan = workload.plan(schedule, (machine, crowding))
    line = timeline.simulate(plan, machine, crowding)
    report = _report(workload, plan, line, rates, options)
    if options.json:
        print(json.dumps(report | {"plan": json.loads(plan.to_json())}, allow_nan=False))
    else:
        print("\n".join(_lines(report, plan, options.memory)))
        if options.schedule:
            print(f"\n{plan}")
    if options.svg:
        try:
            options.svg.write_text(svg.svg(plan, line), encoding="utf-8")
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


def _axes(options: argparse.Namespace) -> dict[str, int]:
    """Tensor parallelism comes last, which keeps it within a host."""
    inner = {"expert": options.expert_parallel, "tensor": options.tensor_parallel}
    if options.ranks % options.replicas:
        raise FshardError(
            f"{options.ranks} ranks do not split into {options.replicas} replicas. Make --ranks a "
            "multiple of it."
        )
    shards, rest = divmod(options.ranks // options.replicas, math.prod(inner.values()))
    if rest:
        raise FshardError(
            f"--ranks is {options.ranks}. Make it a multiple of the product of --replicas, "
            "--tensor-parallel and --expert-parallel."
        )
    axes = {"replicate": options.replicas, "shard": shards, **inner}
    return {name: size for name, size in axes.items() if size > 1 or name == "shard"}


def _report(
    workload: Workload, plan: Plan, line: Timeline, rates: Rates, options: argparse.Namespace
) -> dict[str, Any]:
    totals = text.totals(plan)
    kinds = totals["peak_by_kind"]
    resident = workload.resident_bytes()
    resident["inputs"] = kinds.pop("arguments") - sum(resident.values())
    choice = plan._choice
    given = with_defaults(Schedule(prefetch=options.prefetch, keep_bytes=options.keep_bytes))
    numbers = {name: getattr(choice or given, name) for name in ("prefetch", "keep_bytes")}
    return {
        "model": workload.model.name,
        "parameters": workload.parameters,
        "axes": dict(workload.mesh.axes),
        "batch": list(workload.batch),
        "precision": workload.precision,
        "settings": {"remat": options.remat or bool(choice and choice.recomputed)}
        | text.finite(numbers),
        "fits": choice and choice.needs <= choice.memory,
        "peak_bytes": plan.peak_bytes,
        "peak_by_kind": resident | kinds,
        "sent_bytes": totals["sent_bytes"],
        "estimate": {"seconds": line.times[-1], "waiting": sum(line.stalls.values())}
        | text.finite(rates._asdict()),
        "hardware": options.hardware,
    }


_NAMES = {"weights": "gathered weights", "buffers": "transport buffers", "moments": "AdamW moments"}


def _lines(report: dict[str, Any], plan: Plan, memory: float | None) -> list[str]:
    estimate, settings = report["estimate"], report["settings"]
    flags = f"--prefetch {settings['prefetch']} --keep-bytes {settings['keep_bytes']}"
    flags = flags + " --remat" * settings["remat"] if memory is None else f"--memory {memory:.0f}"
    tokens = math.prod(report["batch"]) / report["axes"].get("tensor", 1)
    speed = tokens / estimate["seconds"] if estimate["seconds"] else math.inf
    where = f" of {report['hardware'].upper()}s" if report["hardware"] else ""
    verdicts = {
        None: [],
        True: ["", f"To fit in --memory, use fshard.Schedule(memory={memory or 0:.0f})"],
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
        *(["", "The plan", *chosen] if (chosen := text.choices(plan)) else []),
        "",
        f"Sent per rank and step: {size(report['sent_bytes'])}",
        *text.traffic(plan),
        "",
        f"Estimated step time: {duration(estimate['seconds'])}, of which "
        f"{duration(estimate['waiting'])} waits for communication",
        f"  {speed:,.0f} tokens per second and rank",
        f"  not measured: it assumes {float(estimate['flops']):.3g} FLOP/s, "
        f"{float(estimate['bandwidth']):.3g} B/s and {duration(estimate['latency'])} a collective",
        *verdicts[report["fits"]],
    ]
