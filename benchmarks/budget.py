"""What `Schedule(memory=...)` holds to, and what it gains over recomputing every block.

python -m benchmarks.budget [--only sweep|remat|8b] [--workloads ...]
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import fshard
from benchmarks import gauges, report
from benchmarks.contestants import functional, planned_step
from benchmarks.planning import LLAMAS, llama_config
from benchmarks.workloads import WORKLOADS, Decoder, Llama, Workload, batch
from fshard.sharding import pytree
from fshard.sharding.sharded import local_tensor
from fshard.utils.errors import OverBudgetError

MIB = 2**20
SIZE = Workload(vocabulary=8192, width=192, layers=6, heads=3, rows=2, length=256)
ROUNDS = 9


class Gpt2(nn.Module):
    """With dropout, biases and a tied head."""

    def __init__(self, size: Workload) -> None:
        super().__init__()
        sizes = {"n_embd": size.width, "n_layer": size.layers, "n_head": size.heads}
        tokens = {"vocab_size": size.vocabulary, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(**tokens, **sizes, use_cache=False)
        self.gpt2 = transformers.GPT2LMHeadModel(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.gpt2(input_ids=tokens[:, :-1], labels=tokens[:, :-1]).loss


def chosen(plan: fshard.Plan) -> dict[str, Any]:
    return json.loads(plan.to_json())["budget"]


def sweep(mesh: fshard.Mesh, model: Callable[[Workload], nn.Module]) -> list[str]:
    """A row of figures for ten budgets, from the least that fits to the most that helps."""
    torch.manual_seed(0)
    gradient, params = functional(model(SIZE), mesh, None)
    args = params, batch(SIZE, 0, mesh.rank)
    given = sum(local_tensor(x).nbytes for x in pytree.leaves(args))

    def within(memory: float) -> Any:
        return fshard.jit(gradient, schedule=fshard.Schedule(memory=memory))

    def seeded(f: Callable[..., Any]) -> Any:
        torch.manual_seed(1 + mesh.rank)
        return f(*args)[1]

    try:
        within(0).plan(*args)
    except OverBudgetError as error:
        least = error.least
    least, most = fshard.pmax([least, chosen(within(math.inf).plan(*args))["needs"]], mesh)
    expected, shares, errors, seconds = seeded(gradient), [], [], []
    for budget in np.linspace(least.item(), most.item(), 10).tolist():
        step = within(budget)
        difference = fshard.tree.map(torch.sub, seeded(step), expected)
        errors.append((fshard.tree.norm(difference) / fshard.tree.norm(expected)).item())
        measured = given + gauges.allocated(lambda step=step: step(*args))
        shares.append(fshard.pmax(measured / budget, mesh).item())
        seconds.append(chosen(step.plan(*args))["seconds"])
    return [
        f"{least / MIB:.0f} to {most / MIB:.0f}",
        f"{min(shares):.2f} to {max(shares):.2f}" + " (over budget)" * (max(shares) > 1),
        f"{max(errors):.0e}",
        f"{seconds[0] / seconds[-1]:.2f}",
        "no" if seconds == sorted(seconds, reverse=True) else "yes",
    ]


def against_remat(mesh: fshard.Mesh, workload: str) -> list[str]:
    torch.manual_seed(0)
    size = WORKLOADS[workload]
    tokens, steps = batch(size, 0, mesh.rank), []
    blocks = (type(Llama(size._replace(layers=1, vocabulary=8)).blocks[0]),)
    steps.append(planned_step(Llama(size), mesh, remat=blocks))
    memory = fshard.pmax(steps[0].plan(tokens).peak_bytes, mesh).item()
    steps.append(planned_step(Llama(size), mesh, schedule=fshard.Schedule(memory=memory)))

    def timed(step: Callable[[Tensor], Tensor]) -> float:
        fshard.psum(0, mesh).item()
        start = time.perf_counter()
        step(tokens)
        return fshard.pmax(time.perf_counter() - start, mesh).item()

    ratios = [timed(steps[0]) / timed(steps[1]) for _ in range(1 + ROUNDS)][1:]
    flops = [json.loads(step.plan(tokens).to_json())["flops"] for step in steps]
    speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    return [workload, f"{memory / MIB:.0f}", speed, f"{flops[1] / flops[0]:.2f}"]


def eight_billion() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama_config(*LLAMAS["8B"][0])))
        command = [sys.executable, "-m", "fshard", "plan", f"--model={folder}", "--json"]
        for flag in ("--remat", "--memory=21GiB"):
            start = time.perf_counter()
            words = [*command, "--hardware=h100", "--length=8192", flag]
            found = json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)
            print(
                f"8B on 8 H100s, {flag}: {found['peak_bytes'] / 2**30:.1f} GiB, an estimated "
                f"{found['estimate']['seconds']:.3f} s a step, "
                f"found in {time.perf_counter() - start:.0f} s"
            )


def table(heads: list[str], rows: list[list[str]]) -> None:
    print(report.markdown([heads, ["---"] + ["--:"] * (len(heads) - 1), *rows]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["sweep", "remat", "8b"])
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["real", "long", "wide"]
    )
    options, ranks = parser.parse_args(), {"ranks": 2, "device": "cpu"}
    if options.only in (None, "sweep"):
        heads = ["Model", "Budgets, MiB", "Measured peak over budget", "Gradients differ by"]
        heads += ["Estimated time, tightest over loosest", "It ever rises"]
        models = {"decoder": Decoder, "Llama": Llama, "GPT-2": Gpt2}
        table(heads, [[name, *fshard.launch(sweep, x, **ranks)[0]] for name, x in models.items()])
    if options.only in (None, "remat"):
        rows = [fshard.launch(against_remat, name, **ranks)[0] for name in options.workloads]
        table(["Workload", "MiB", "Speed over remat", "FLOP over remat"], rows)
    if options.only in (None, "8b"):
        eight_billion()


if __name__ == "__main__":
    main()
