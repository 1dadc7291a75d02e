"""What `reproducible` costs beside `accumulate`, on the same microbatches.

python -m benchmarks.reproducible [--workloads real long] [--ranks 2] [--each 2] [--pairs 7]

Both train Hugging Face's Llama with clipping and AdamW, under `jit`, on one thread a rank.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fshard
from benchmarks import gauges, report
from benchmarks.contestants import RATE
from benchmarks.workloads import WORKLOADS, Llama, batch
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import local_tensor


def compare(mesh: fshard.Mesh, workload: str, each: int, pairs: int) -> list[str]:
    """A row of ratios. A microbatch is one batch of the workload, and a rank has `each`."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    size, adamw = WORKLOADS[workload], fshard.optim.adamw(RATE)
    apply, full, _, buffers = fshard.from_module(Llama(size))
    loss = fshard.fsdp(lambda params, tokens: apply(params, buffers, tokens)[0])
    params = fshard.shard(full, mesh)
    state = params, adamw.init(params)
    del params, full

    def jitted(gradient: Callable[..., Any]) -> Any:
        def step(params: Tree, moments: Tree, tokens: Tensor) -> Tree:
            grads, _ = fshard.optim.clip_by_global_norm(gradient(params, tokens)[1], 1.0)
            return adamw.step(params, grads, moments)

        return fshard.jit(step, donate=(0, 1))

    pieces = [batch(size, 0, i) for i in range(each * mesh.size)]
    ours = jitted(fshard.reproducible(loss, len(pieces))), torch.cat(pieces)
    theirs = jitted(fshard.accumulate(loss, each)), torch.cat(pieces[mesh.rank :: mesh.size])

    def run(step: Any, tokens: Tensor) -> None:
        nonlocal state
        state = step(*state, tokens)

    def sent(step: Any, tokens: Tensor) -> int:
        return sum(one.sent_bytes for one in step.plan(*state, tokens).collectives)

    def peak(step: Any, tokens: Tensor) -> float:
        held = sum(local_tensor(x).nbytes for x in pytree.leaves((state, tokens)))
        return fshard.pmax(held + gauges.allocated(lambda: run(step, tokens)), mesh).item()

    def seconds(step: Any, tokens: Tensor) -> float:
        fshard.psum(0, mesh).item()
        start = time.perf_counter()
        run(step, tokens)
        return fshard.pmax(time.perf_counter() - start, mesh).item()

    def pair(number: int) -> float:
        """Each goes first in every other pair."""
        if number % 2:
            return seconds(*ours) / seconds(*theirs)
        return 1 / (seconds(*theirs) / seconds(*ours))

    traffic = f"{sent(*ours):,} against {sent(*theirs):,}"
    memory = f"{peak(*ours) / peak(*theirs):.2f}"
    ratios = list(map(pair, range(pairs)))
    times = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    return [workload, traffic, memory, times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["real", "long"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--each", type=int, default=2, help="microbatches for each rank")
    parser.add_argument("--pairs", type=int, default=7, help="of timed steps")
    options = parser.parse_args()
    rows = [
        fshard.launch(
            compare, name, options.each, options.pairs, ranks=options.ranks, device="cpu"
        )[0]
        for name in options.workloads
    ]
    heads = ["Workload", "Bytes sent by a rank", "Peak over accumulate", "Time over accumulate"]
    print(report.markdown([heads, ["---", "--:", "--:", "--:"], *rows]))


if __name__ == "__main__":
    main()
