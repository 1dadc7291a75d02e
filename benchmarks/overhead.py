"""What recording, planning and a cached call cost.

python -m benchmarks.overhead
"""

import statistics
import time
from collections.abc import Callable

import torch

import fshard
from benchmarks import contestants
from benchmarks.workloads import WORKLOADS, Llama, batch

SIZE = WORKLOADS["small"]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_call(mesh: fshard.Mesh, layers: int) -> float:
    step = contestants.planned_step(Llama(SIZE._replace(layers=layers)), mesh)
    return seconds(lambda: step.plan(batch(SIZE, 0, mesh.rank)))


def cached_call(mesh: fshard.Mesh, donate: int | tuple[int, ...]) -> float:
    """A call on 300 leaves that returns them: the key, the checks, agreement and the results."""
    tree = fshard.shard({f"w{i}": torch.zeros(4, 4) for i in range(300)}, mesh)
    step, times = fshard.jit(lambda tree: tree, donate=donate), []
    for _ in range(3000):
        start = time.perf_counter()
        tree = step(tree)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def many_leaves(mesh: fshard.Mesh, count: int) -> tuple[float, float]:
    """Seconds to shard a tree and take a first step, and for a later step."""
    sgd, start = fshard.optim.sgd(0.1), time.perf_counter()
    params = fshard.shard([torch.ones(4, 4) for _ in range(count)], mesh)
    gradient = fshard.grad(fshard.fsdp(lambda ws: sum(w.square().sum() for w in ws)))
    step = fshard.jit(lambda p: sgd.step(p, gradient(p), sgd.init(p))[0])
    step(params)
    return time.perf_counter() - start, min(seconds(lambda: step(params)) for _ in range(3))


def measure(mesh: fshard.Mesh) -> list[str]:
    torch.manual_seed(0)
    cold, few, many = (first_call(mesh, layers) for layers in (32, 8, 80))
    (first, later), (big_first, big_later) = many_leaves(mesh, 1000), many_leaves(mesh, 10000)
    return [
        f"10,000 leaves over 1,000: {big_first / first:.1f} first, {big_later / later:.1f} later",
        f"Recording and planning a 32-layer Llama, in a fresh process: {cold:.1f} s",
        f"8 layers: {few:.1f} s; 80 layers: {many:.1f} s; ratio {many / few:.1f}",
        f"A cached call on 300 leaves: {1000 * cached_call(mesh, ()):.2f} ms",
        f"The same with all of them donated: {1000 * cached_call(mesh, 0):.2f} ms",
    ]


if __name__ == "__main__":
    print("\n".join(fshard.launch(measure, ranks=2, device="cpu")[0]))
