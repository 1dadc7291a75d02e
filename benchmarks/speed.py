"""Step time and memory beside other ways to train.

python -m benchmarks.speed [--ranks N] [--precision bf16] [--device cpu] [--workloads ...] ...

Each contestant has processes of its own, with the same allocator settings. All are set up in
turn, and then take turns, so that a drift in the machine's speed touches all alike. A ratio is
taken within each round.
"""

import argparse
import json
import multiprocessing
import multiprocessing.reduction
import os
import platform
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fshard
from benchmarks import gauges, report
from benchmarks.contestants import ALONE, CONTESTANTS, PRECISIONS, Step, usual
from benchmarks.report import Results
from benchmarks.workloads import MODELS, WORKLOADS, batch
from fshard.distributed.agreement.consistency import all_gather_json

WARM_UP = 2
STEPS_A_TURN = {"small": 5, "wide": 1, "long": 1, "large": 5, "real": 1}
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2}
CROWDED = ("wide", "real")
"""All contestants at their peaks would not fit in 24 GiB, nor on one GPU with any workload. So each
returns its freed memory after a turn, and takes it back with an untimed step before the next."""


def compete(
    mesh: fshard.Mesh, name: str, model: str, workload: str, precision: str, turns: Connection
) -> dict[str, Any]:
    """One rank of a contestant. Rank 0 takes orders from `turns`: how many steps, or None."""
    size, losses = WORKLOADS[workload], []
    torch.manual_seed(0)
    module = MODELS[model](size)
    began = time.perf_counter()
    step = CONTESTANTS[name](module, mesh, dtype=PRECISIONS[precision])
    del module

    def timed() -> float:
        tokens = batch(size, len(losses), mesh.rank).to(mesh.device)
        fshard.psum(0, mesh).item()
        start = time.perf_counter()
        loss = step(tokens).item()
        seconds = time.perf_counter() - start
        losses.append(fshard.pmean(loss, mesh).item())
        return fshard.all_gather(seconds, mesh).max().item()

    timed()
    first = time.perf_counter() - began
    gauges.forget_peak()
    if mesh.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    sent = gauges.loopback_bytes()
    for _ in range(WARM_UP):
        timed()
    sent = (gauges.loopback_bytes() - sent) / WARM_UP / mesh.size
    example = batch(size, 0, mesh.rank).to(mesh.device)
    if hasattr(step, "sent"):  # The loopback device does not see shared memory.
        sent = max(sent, sum(step.sent(example)))

    answer, crowded = "ready", workload in CROWDED or mesh.device.type == "cuda"
    while True:
        if crowded:
            gauges.return_freed_memory()
            torch.cuda.empty_cache()
        fshard.psum(0, mesh).item()
        if mesh.rank == 0:
            turns.send(answer)
        # On the CPU: a collective would spin on a GPU during the other contestants' turns.
        steps = all_gather_json(mesh, turns.recv() if mesh.rank == 0 else None)[0]
        if not steps:
            break
        if crowded:
            timed()
        answer = statistics.median(timed() for _ in range(steps))
    peak = torch.cuda.max_memory_allocated() if mesh.device.type == "cuda" else gauges.resident()
    return {
        "first_step_seconds": first,
        "peak_bytes": peak,
        "sent_bytes": sent if mesh.device.type == "cpu" else None,
        "collectives": collectives(step, example),
        "losses": losses,
    }


def collectives(step: Step, tokens: Tensor) -> int:
    if hasattr(step, "sent"):
        return len(step.sent(tokens))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(tokens)
    return sum(event.name.startswith("c10d::") for event in profile.events())


def contest(model: str, workload: str, options: argparse.Namespace) -> Results:
    def hear(name: str) -> Any:
        while not pipes[name].poll(0.5):
            if jobs[name].done():
                jobs[name].result()
        return pipes[name].recv()

    names = options.contestants or usual(options.device == "cuda", options.ranks, workload)
    pipes, jobs, times = {}, {}, {name: [] for name in names}
    with ThreadPoolExecutor(len(times)) as threads:
        try:
            for name in times:
                pipes[name], theirs = multiprocessing.Pipe()
                work = (name, model, workload, options.precision)
                settings = {"ranks": options.ranks, "device": options.device, "timeout": 7200}
                jobs[name] = threads.submit(launch, work, theirs, **settings)
                hear(name)
            for number in range(options.rounds):
                for name in list(times)[:: -1 if number % 2 else 1]:
                    pipes[name].send(STEPS_A_TURN[workload])
                    times[name].append(hear(name))
        finally:
            for pipe in pipes.values():
                pipe.send(None)
    results = {}
    for name, job in jobs.items():
        peak = max(rank["peak_bytes"] for rank in job.result())
        results[name] = job.result()[0] | {"peak_bytes": peak, "step_seconds": times[name]}
    return results


def launch(
    work: tuple[str, ...], turns: Connection, *, ranks: int, **settings: Any
) -> list[dict[str, Any]]:
    """`fshard.launch` of `compete`, with a copy of the pipe's end for each rank to claim."""
    copies = [bytes(multiprocessing.reduction.ForkingPickler.dumps(turns)) for _ in range(ranks)]
    return fshard.launch(claim, work, copies, ranks=ranks, **settings)


def claim(mesh: fshard.Mesh, work: tuple[str, ...], copies: list[bytes]) -> dict[str, Any]:
    return compete(mesh, *work, multiprocessing.reduction.ForkingPickler.loads(copies[mesh.rank]))


def refuse_other_losses(results: Results, options: argparse.Namespace) -> None:
    alone = ALONE if options.ranks > 1 else ["limit"]
    trained = {name: r["losses"] for name, r in results.items() if name not in alone}
    first, expected = next(iter(trained.items()))
    for name, losses in trained.items():
        worst = max(abs(a - b) / b for a, b in zip(losses, expected, strict=True))
        if not worst < TOLERANCES[options.precision]:
            raise SystemExit(f"The losses of {name} differ from those of {first} by {worst:.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, known in (("workloads", WORKLOADS), ("models", MODELS), ("contestants", CONTESTANTS)):
        parser.add_argument(f"--{name}", nargs="+", choices=known)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    parser.add_argument("--ranks", type=int, help="default: one for each GPU; on the CPU, 2")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: bf16; on the CPU, fp32")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path, default=Path("build/speed"))
    options = parser.parse_args()
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    on_gpus = options.device == "cuda"
    options.ranks = options.ranks or (torch.cuda.device_count() if on_gpus else 2)
    options.precision = options.precision or ("bf16" if on_gpus else "fp32")
    options.models = options.models or list(MODELS)
    usual_workloads = ["large"] if on_gpus else ["real", "small", "wide", "long"]

    kind = torch.cuda.get_device_name() if on_gpus else "cpu"
    machine = f"{platform.machine()}, {os.cpu_count()} cores, {options.ranks} ranks on {kind}"
    print(f"{machine}, {options.precision}, torch {torch.__version__}\n", flush=True)
    found = {"machine": machine, "torch": torch.__version__, "precision": options.precision}
    found["contests"] = {}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for workload in options.workloads or usual_workloads:
        for model in ["llama"] if workload == "real" else options.models:
            results = found["contests"][f"{workload} {model}"] = contest(model, workload, options)
            print(report.table(f"{workload} {model}", results), flush=True)
            options.out.with_suffix(".json").write_text(json.dumps(found, indent=1))
            refuse_other_losses(results, options)
    print(report.summary(found["contests"]))
    options.out.with_suffix(".svg").write_text(report.chart(found["contests"]))
    print(f"Wrote {options.out}.json and {options.out}.svg")


if __name__ == "__main__":
    main()
