"""`fshard plan`: a training step for any number of ranks, with no weights and no processes."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from fshard.cli.arguments import nbytes, positive
from fshard.cli.plan import step
from fshard.cli.plan.step import PRECISIONS, Workload
from fshard.cli.train.config import add_flags, check_shared_flags
from fshard.cli.train.models import parameter_count
from fshard.core.mesh import Mesh, abstract_mesh
from fshard.plan.analysis import timeline
from fshard.plan.analysis.hardware import GPUS, NCCL_SHARE, Cluster
from fshard.plan.analysis.timeline import Rates, Timeline
from fshard.plan.report import svg, text
from fshard.plan.report.plan import Plan
from fshard.plan.report.text import duration
from fshard.plan.schedule import Schedule, with_defaults
from fshard.sharding import pytree
from fshard.utils.errors import FshardError, size
from fshard.utils.paths import explaining_os_errors

_AS_IN_TRAIN = (
    *("lora", "quantize", "tensor_parallel", "expert_parallel"),
    *("memory", "host_memory", "remat", "microbatches", "offload"),
)
_NAMES = {
    "frozen": "frozen weights",
    "moments": "AdamW moments",
    "weights": "gathered weights",
    "buffers": "transport buffers",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, kind: Any, default: Any, words: str, **more: Any) -> None:
        shown = words if default is None else f"{words} (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, help=shown, **more)

    add("--model", str, None, "a Hugging Face name, folder or config file (default: built-in)")
    add("--hardware", str.lower, "h100", "plan for hosts of eight such GPUs", choices=list(GPUS))
    add("--ranks", positive, 8, "ranks in all")
    add("--replicas", positive, 1, "groups of ranks that each hold a full copy: hybrid sharding")
    add("--batch", positive, 1, "sequences per rank")
    add("--length", positive, 2048, "tokens per sequence")
    add("--precision", str, "bf16", "of computation; shards are fp32", choices=PRECISIONS)
    add("--prefetch", nbytes, None, "buckets gathered ahead (default: 1)", metavar="N")
    add("--bucket-bytes", nbytes, None, "the most that small tensors are grouped into, say 4MiB")
    add("--keep-bytes", nbytes, None, "gathered weights kept for backward, or inf (default: 0)")
    add("--flops", float, None, "for the estimate: FLOP per second of one rank")
    add("--bandwidth", nbytes, None, "for the estimate: bytes that one rank sends per second")
    add("--latency", float, None, "for the estimate: seconds per collective")
    parser.add_argument("--schedule", action="store_true", help="list every collective")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add("--svg", Path, None, "write a picture of the plan", metavar="FILE")
    add_flags(parser, _AS_IN_TRAIN)
    parser.set_defaults(microbatches=1)


def run(options: argparse.Namespace) -> int:
    check_shared_flags(options)
    if options.batch < options.microbatches:
        raise FshardError(
            f"Each microbatch needs a sequence. Pass --batch {options.microbatches} or more."
        )
    schedule = Schedule(
        prefetch=options.prefetch,
        bucket_bytes=options.bucket_bytes,
        keep_bytes=options.keep_bytes,
        memory=options.memory,
        host_memory=options.host_memory,
    )
    mesh = abstract_mesh(_axes(options), device="meta")
    cluster, rates = _cluster(options, mesh)
    workload = _workload(options, mesh)
    plan = workload.plan(schedule, (cluster, NCCL_SHARE))
    line = timeline.simulate(plan, cluster, NCCL_SHARE)
    report = _report(workload, plan, line, rates, options)
    if options.json:
        print(json.dumps(report | {"plan": json.loads(plan.to_json())}, allow_nan=False))
    else:
        print("\n".join(_lines(report, plan, options)))
        if options.schedule:
            print(f"\n{plan}")
    if options.svg:
        with explaining_os_errors(f"Cannot write {options.svg}", "Give --svg another path."):
            options.svg.write_text(svg.svg(plan, line), encoding="utf-8")
    return 1 if report["fits"] is False else 0


def _workload(options: argparse.Namespace, mesh: Mesh) -> Workload:
    if options.model is None:
        model = step.built_in(remat=options.remat)
    else:
        model = step.hugging_face(
            options.model,
            mesh,
            remat=options.remat,
            lora=options.lora,
            narrow=options.precision != "fp32",
            quantized=options.quantize,
        )
    return Workload(
        model,
        mesh,
        (options.batch, options.length),
        options.precision,
        microbatches=options.microbatches,
        offload=options.offload != "none",  # The GPU does the same for the disk as for the host.
    )


def _cluster(options: argparse.Namespace, mesh: Mesh) -> tuple[Cluster, Rates]:
    """What to estimate on, and the rates that sum it up."""
    given = {name: x for name in Rates._fields if (x := getattr(options, name)) is not None}
    cluster = Cluster(GPUS[options.hardware], mesh.axes, **given)
    latency, bandwidth = cluster.rings(("shard",))[1]  # Large buckets mostly use LL128.
    flops = cluster.product_flops(half=options.precision != "fp32")
    rates = Rates(flops, bandwidth, latency)._replace(**given)
    timeline.check_rates(*rates)
    return cluster, rates


def _axes(options: argparse.Namespace) -> dict[str, int]:
    """Tensor parallelism comes last, which keeps it within a host."""
    inner = {"expert": options.expert_parallel, "tensor": options.tensor_parallel}
    shards, rest = divmod(options.ranks, options.replicas * math.prod(inner.values()))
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
    state = workload.state_bytes()
    resident, offloaded = (state, {}) if options.offload == "none" else ({}, state)
    inputs = {"inputs": kinds.pop("arguments") - sum(resident.values())}
    weights = pytree.leaves([workload.model.params, workload.model.frozen])
    choice = plan._choice
    given = with_defaults(Schedule(prefetch=options.prefetch, keep_bytes=options.keep_bytes))
    numbers = {name: getattr(choice or given, name) for name in ("prefetch", "keep_bytes")}
    return {
        "model": workload.model.name,
        "parameters": parameter_count(weights),
        "axes": dict(workload.mesh.axes),
        "batch": list(workload.batch),
        "precision": workload.precision,
        "settings": {"remat": options.remat or bool(choice and choice.recomputed)}
        | text.finite(numbers),
        "fits": choice and choice.needs <= choice.memory,
        "peak_bytes": plan.peak_bytes,
        "peak_by_kind": resident | inputs | kinds,
        "offloaded": offloaded,
        "sent_bytes": totals["sent_bytes"],
        "estimate": {"seconds": line.times[-1], "waiting": sum(line.stalls.values())}
        | text.finite(rates._asdict()),
        "hardware": options.hardware,
    }


def _lines(report: dict[str, Any], plan: Plan, options: argparse.Namespace) -> list[str]:
    estimate, settings = report["estimate"], report["settings"]
    budget = f"memory={options.memory or 0:.0f}"
    if options.host_memory is not None:
        budget += f", host_memory={options.host_memory:.0f}"
    by_hand = options.memory is None
    flags = {
        f"--prefetch {settings['prefetch']} --keep-bytes {settings['keep_bytes']}": by_hand,
        f"--memory {options.memory or 0:.0f}": not by_hand,
        "--remat": options.remat,
        f"--lora {options.lora}": options.lora,
        f"--quantize {options.quantize}": options.quantize,
        f"--microbatches {options.microbatches}": options.microbatches > 1,
        f"--offload {options.offload}": report["offloaded"],
    }
    shown = " ".join(flag for flag, applies in flags.items() if applies)
    tokens = math.prod(report["batch"]) / report["axes"].get("tensor", 1)
    speed = tokens / estimate["seconds"] if estimate["seconds"] else math.inf
    where = f" of {report['hardware'].upper()}s"
    verdicts = {
        None: [],
        True: ["", f"To fit in --memory, use fshard.Schedule({budget})"],
        False: [
            "",
            "Nothing fits in --memory: this is the smallest plan found. Shorten --batch or "
            "--length, or shard over more ranks.",
        ],
    }
    return [
        f"{report['model']}: {report['parameters']:,} parameters on {report['axes']}{where}",
        f"{' x '.join(map(str, report['batch']))} tokens per rank, {report['precision']}, {shown}",
        "",
        f"Peak memory per rank: {size(report['peak_bytes'])}",
        *_rows(report["peak_by_kind"]),
        *(["", "Offloaded, per rank", *_rows(report["offloaded"])] if report["offloaded"] else []),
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


def _rows(sizes: dict[str, int]) -> list[str]:
    return [f"  {_NAMES.get(kind, kind):<17}{size(nbytes):>10}" for kind, nbytes in sizes.items()]
