"""`fshard plan`: a training step for any number of ranks, with no weights and no processes."""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

from fshard.cli import plan_fit, plan_models
from fshard.cli.plan_fit import Choice
from fshard.cli.plan_step import PRECISIONS, Workload
from fshard.core.errors import FshardError
from fshard.core.mesh import abstract_mesh
from fshard.plan import render, timeline
from fshard.plan.render import size
from fshard.plan.schedule import Schedule
from fshard.plan.timeline import duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, kind: Any, default: Any, words: str, **more: Any) -> None:
        shown = words if default is None else f"{words} (default: %(default)s)"
        parser.add_argument(flag, type=kind, default=default, help=shown, **more)

    add("--model", str, None, "a Hugging Face name, folder or config file (default: built-in)")
    add("--ranks", _count, 8, "ranks in all")
    add("--replicas", _count, 1, "groups of ranks that each hold a whole copy: hybrid sharding")
    add("--batch", _count, 1, "sequences per rank")
    add("--length", _count, 2048, "tokens per sequence")
    add("--precision", str, "bf16", "of computation; shards are fp32", choices=PRECISIONS)
    parser.add_argument("--remat", action="store_true", help="recompute each block in backward")
    add("--prefetch", _bytes, "1", "buckets gathered ahead", metavar="N")
    add("--bucket-bytes", _bytes, "4MiB", "the most that small tensors are grouped into")
    add("--keep-bytes", _bytes, "0", "gathered weights kept for backward, or inf")
    add("--memory", _bytes, None, "choose --keep-bytes and --remat to fit in this, such as 80GB")
    add("--flops", float, 4e14, "for the estimate: FLOP per second of one rank")
    add("--bandwidth", _bytes, "50GB", "for the estimate: bytes that one rank sends per second")
    add("--latency", float, 3e-5, "for the estimate: seconds per collective")
    parser.add_argument("--schedule", action="store_true", help="list every collective")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add("--svg", Path, None, "write a picture of the plan", metavar="FILE")


def _count(word: str) -> int:
    if not word.isdecimal() or not int(word):
        raise argparse.ArgumentTypeError(f"{word!r} is not a whole number above 0")
    return int(word)


def _bytes(word: str) -> float:
    found = re.fullmatch(r"(inf|\d+\.?\d*(?:e\d\d?)?) *(?:([kmgt])(i?))?b?", word.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 4096, 80GB, 4MiB or inf")
    number, prefix, binary = found.groups()
    amount = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return int(amount) if prefix and math.isfinite(amount) else float(amount)


def run(options: argparse.Namespace) -> int:
    rates = {name: getattr(options, name) for name in ("flops", "bandwidth", "latency")}
    timeline.check_rates(**rates)
    schedule = Schedule(
        prefetch=options.prefetch, bucket_bytes=options.bucket_bytes, keep_bytes=options.keep_bytes
    )
    mesh = abstract_mesh(_axes(options.ranks, options.replicas))
    model = plan_models.load(options.model)
    workload = Workload(model, mesh, (options.batch, options.length), options.precision)
    if options.memory is None:
        choice = plan_fit.planned(workload, schedule, options.remat)
    else:
        choice = plan_fit.fit(workload, schedule, options.remat, options.memory)
    report = _report(workload, choice, rates, options.memory)
    if options.json:
        print(json.dumps(report | {"plan": json.loads(choice.plan.to_json())}, allow_nan=False))
    else:
        print("\n".join(_lines(report, choice)))
        if options.schedule:
            print(f"\n{choice.plan}")
    if options.svg:
        try:
            options.svg.write_text(choice.plan.to_svg(**rates), encoding="utf-8")
        except OSError as error:
            raise FshardError(
                f"Cannot write {options.svg}: {error.strerror}. Give --svg a path that can be."
            ) from error
    return int(report["fits"] is False)


def _axes(ranks: int, replicas: int) -> dict[str, int]:
    if ranks % replicas:
        raise FshardError(
            f"{ranks} ranks do not split into {replicas} replicas. Make --ranks a multiple of it."
        )
    return ({"replicate": replicas} if replicas > 1 else {}) | {"shard": ranks // replicas}


def _report(
    workload: Workload, choice: Choice, rates: dict[str, float], memory: float | None
) -> dict[str, Any]:
    totals, line = render.totals(choice.plan), timeline.estimate(choice.plan, **rates)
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
        | _finite(rates),
    }


def _finite(numbers: dict[str, float]) -> dict[str, Any]:
    """JSON has no infinity."""
    return {name: "inf" if x == math.inf else x if x % 1 else int(x) for name, x in numbers.items()}


_NAMES = {"weights": "gathered weights", "buffers": "wire buffers", "moments": "AdamW moments"}


def _lines(report: dict[str, Any], choice: Choice) -> list[str]:
    estimate, settings = report["estimate"], report["settings"]
    flags = f"--prefetch {settings['prefetch']} --keep-bytes {settings['keep_bytes']}"
    flags += " --remat" * settings["remat"]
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
        f"{report['model']}: {report['parameters']:,} parameters on {report['axes']}",
        f"{' x '.join(map(str, report['batch']))} tokens per rank, {report['precision']}, {flags}",
        "",
        f"Peak memory per rank: {size(report['peak_bytes'])}",
        *(f"  {_NAMES.get(k, k):<17}{size(n):>10}" for k, n in report["peak_by_kind"].items()),
        "",
        f"Sent per rank and step: {size(report['sent_bytes'])}",
        *render.traffic(choice.plan),
        "",
        f"Estimated step time: {duration(estimate['seconds'])}, of which "
        f"{duration(estimate['waiting'])} waits for the wire",
        f"  not measured: it assumes {float(estimate['flops']):.3g} FLOP/s, "
        f"{float(estimate['bandwidth']):.3g} B/s and {duration(estimate['latency'])} a collective",
        *verdicts[report["fits"]],
    ]
