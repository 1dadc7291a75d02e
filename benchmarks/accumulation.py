"""What a budget saves across microbatches, over a slow link too, and what recording them costs.

python -m benchmarks.accumulation [--only sweep|recording|link]

`link` needs what `benchmarks.overlap` does.
"""

import argparse
import collections
import functools
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fshard
from benchmarks import gauges, overlap
from benchmarks.budget import MIB, Gpt2, chosen, table
from benchmarks.contestants import RATE, Step
from benchmarks.workloads import WORKLOADS, Decoder, Llama, Workload, batch
from fshard.sharding import pytree
from fshard.sharding.sharded import local_tensor
from fshard.utils.errors import OverBudgetError

MICROBATCHES = 8
SIZE = Workload(vocabulary=2048, width=192, layers=3, heads=3, rows=1, length=64)
DEFAULT, ONCE, HALFWAY = "FSDP2", "FSDP2, no resharding or sync", "fshard, halfway"
MODELS = {"decoder": Decoder, "Llama": Llama, "GPT-2": Gpt2}
Model = Callable[[Workload], nn.Module]


def sharded_loss(model: nn.Module, mesh: fshard.Mesh) -> tuple[Callable[..., Tensor], Any]:
    apply, params, _, buffers = fshard.from_module(model)
    return fshard.fsdp(lambda p, tokens: apply(p, buffers, tokens)[0]), fshard.shard(params, mesh)


def rows(size: Workload, mesh: fshard.Mesh, count: int = MICROBATCHES, step: int = 0) -> Tensor:
    return batch(size._replace(rows=count * size.rows), step, mesh.rank)


def sent(plan: fshard.Plan) -> int:
    return sum(comm.sent_bytes for comm in plan.collectives)


def sweep(mesh: fshard.Mesh, model: Model) -> list[str]:
    """A row of figures for ten budgets, from the least that fits to the most that helps."""
    torch.manual_seed(0)
    loss, params = sharded_loss(model(SIZE), mesh)
    gradient, args = fshard.accumulate(loss, MICROBATCHES), (params, rows(SIZE, mesh))
    given = sum(local_tensor(x).nbytes for x in pytree.leaves(args))
    once = 2 * (mesh.size - 1) * sum(local_tensor(x).nbytes for x in params.values())

    def within(memory: float) -> Any:
        return fshard.jit(gradient, schedule=fshard.Schedule(memory=memory, bucket_bytes=MIB // 4))

    def seeded(f: Callable[..., Any]) -> Any:
        torch.manual_seed(1 + mesh.rank)
        return f(*args)[1]

    try:
        within(0).plan(*args)
    except OverBudgetError as error:
        least = error.least
    least, most = fshard.pmax([least, chosen(within(math.inf).plan(*args))["needs"]], mesh)
    expected, shares, errors, traffic = seeded(gradient), [], [], []
    for budget in np.linspace(least.item(), most.item(), 10).tolist():
        step = within(budget)
        difference = fshard.tree.map(torch.sub, seeded(step), expected)
        errors.append((fshard.tree.norm(difference) / fshard.tree.norm(expected)).item())
        measured = given + gauges.allocated(functools.partial(step, *args))
        shares.append(fshard.pmax(measured / budget, mesh).item())
        traffic.append(sent(step.plan(*args)) / once)
    return [
        f"{least / MIB:.0f} to {most / MIB:.0f}",
        ", ".join(f"{x:.2f}" for x in traffic),
        "no" if traffic == sorted(traffic, reverse=True) else "yes",
        f"{min(shares):.2f} to {max(shares):.2f}" + " (over budget)" * (max(shares) > 1),
        f"{max(errors):.0e}",
    ]


def recording(model: Model) -> list[str]:
    """All that `jit` does before a first call: it records, and makes the plan."""
    mesh = fshard.abstract_mesh({"shard": 8})
    loss, params = sharded_loss(model(SIZE._replace(layers=4)), mesh)

    def seconds(count: int, extra_rows: int = 0) -> float:
        tokens, start = rows(SIZE, mesh, count + extra_rows), time.process_time()
        fshard.jit(fshard.accumulate(loss, count)).plan(params, tokens)
        return time.process_time() - start

    seconds(1)
    one, even, uneven = zip(
        *[(seconds(1), seconds(32), seconds(32, 8)) for _ in range(3)], strict=True
    )
    ratios = (statistics.median(np.divide(many, one)) for many in (even, uneven))
    return [f"{statistics.median(one):.2f}", *(f"{x:.2f}" for x in ratios)]


def planned(model: nn.Module, mesh: fshard.Mesh, *, memory: float) -> Step:
    loss, params = sharded_loss(model, mesh)
    gradient, adamw = fshard.accumulate(loss, MICROBATCHES), fshard.optim.adamw(RATE)

    def train(params: Any, moments: Any, tokens: Tensor) -> tuple[Any, Tensor]:
        loss, grads = gradient(params, tokens)
        return adamw.step(params, grads, moments), loss

    jitted = fshard.jit(train, donate=(0, 1), schedule=fshard.Schedule(memory=memory))
    state = params, adamw.init(params)

    def step(tokens: Tensor) -> Tensor:
        nonlocal state
        state, loss = jitted(*state, tokens)
        return loss

    return step


def fsdp2(model: nn.Module, mesh: fshard.Mesh, *, each: bool) -> Step:
    """Unless `each`, it neither reshards nor reduces before the last microbatch."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    options = {"mesh": init_device_mesh("cpu", (mesh.size,))}
    options |= {} if each else {"reshard_after_forward": False}
    for module in (*model.blocks, model):
        fully_shard(module, **options)
    adamw = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for x in model.parameters():  # Else the first step would reach its peak without them.
        moments = {name: torch.zeros_like(x) for name in ("exp_avg", "exp_avg_sq")}
        adamw.state[x] = {"step": torch.zeros(()), **moments}

    def step(tokens: Tensor) -> Tensor:
        total = torch.zeros(())
        for number, piece in enumerate(tokens.chunk(MICROBATCHES), 1):
            if not each:
                model.set_requires_gradient_sync(number == MICROBATCHES)
                model.set_reshard_after_backward(number == MICROBATCHES)
                model.set_is_last_backward(number == MICROBATCHES)
            loss = model(piece) / MICROBATCHES
            loss.backward()
            total += loss.detach()
        adamw.step()
        adamw.zero_grad()
        return total

    return step


def link(mesh: fshard.Mesh, size: Workload, rounds: int) -> list[list[str]]:
    """Each first step runs on the unlimited link, and gives the peak of tensors with the state."""
    steps, peaks, runs = {}, {}, collections.defaultdict(list)

    def add(name: str, contestant: Callable[..., Step], **options: Any) -> None:
        torch.manual_seed(0)
        model = Decoder(size)
        state = 3 * sum(x.nbytes for x in model.parameters()) // mesh.size
        steps[name] = step = contestant(model, mesh, **options)
        gauge = gauges.surely_allocated if contestant is fsdp2 else gauges.allocated
        held = state + gauge(lambda: step(rows(size, mesh)))
        peaks[name] = fshard.pmax(held, mesh).item()

    add(DEFAULT, fsdp2, each=True)
    add(ONCE, fsdp2, each=False)
    add(HALFWAY, planned, memory=(peaks[DEFAULT] + peaks[ONCE]) / 2)
    add("fshard", planned, memory=peaks[ONCE])
    if mesh.rank == 0:
        overlap.limit_link("1gbit")
    for name in (*[ONCE, "fshard"] * rounds, HALFWAY, DEFAULT):
        tokens = rows(size, mesh, step=1 + len(runs[name]))
        fshard.psum(0, mesh).item()
        start, before = time.perf_counter(), gauges.loopback_bytes()
        loss = fshard.pmean(steps[name](tokens), mesh).item()
        runs[name].append((time.perf_counter() - start, gauges.loopback_bytes() - before, loss))
        if mesh.rank == 0:
            print(f"{name}: {runs[name][-1][0]:.1f} s, {peaks[name] / MIB:.0f} MiB", flush=True)
    seconds = {name: statistics.median(x[0] for x in runs[name]) for name in steps}
    return [
        [
            name,
            f"{seconds[name]:.1f}",
            *(f"{seconds[peer] / seconds[name]:.2f}" for peer in (DEFAULT, ONCE)),
            *(f"{nbytes / MIB:.0f}" for nbytes in (peaks[name], runs[name][0][1])),
            f"{runs[name][0][2]:.5f}",
        ]
        for name in steps
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["sweep", "recording", "link"])
    parser.add_argument("--workload", choices=WORKLOADS, default="wide")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=2)
    options, ranks = parser.parse_args(), {"ranks": 2, "device": "cpu"}
    models = {name: MODELS[name] for name in options.models}
    if options.only in (None, "link"):
        overlap.enter_own_network()
    os.environ["FSHARD_SHARED_MEMORY"] = "0"  # The allocator would not see the shared buffers.
    if options.only in (None, "sweep"):
        heads = ["Model", "Budgets, MiB", "Bytes sent over one gather and one reduction"]
        heads += ["They ever rise", "Measured peak over budget", "Gradients differ by"]
        table(heads, [[name, *fshard.launch(sweep, x, **ranks)[0]] for name, x in models.items()])
    if options.only in (None, "recording"):
        heads = ["Model", "One microbatch, s", "32 over one", "32 of two sizes over one"]
        table(heads, [[name, *recording(x)] for name, x in models.items()])
    if options.only in (None, "link"):
        heads = ["Step", "Seconds", f"Speed over {DEFAULT}", f"Over {ONCE}", "Peak, MiB"]
        found = fshard.launch(link, WORKLOADS[options.workload], options.rounds, **ranks)[0]
        table([*heads, "MiB on the link", "Second loss"], found)


if __name__ == "__main__":
    main()
