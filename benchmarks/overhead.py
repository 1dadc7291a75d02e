"""What recording, planning and a cached call cost.

python -m benchmarks.overhead
"""

import statistics
import time

import torch

import fshard
from benchmarks import contestants
from benchmarks.workloads import WORKLOADS, Decoder, Llama, batch

SIZE = WORKLOADS["small"]


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def first_call(mesh, layers):
    step = contestants.ours(Llama(SIZE._replace(layers=layers)), mesh)
    return seconds(lambda: step.plan(batch(SIZE, 0, mesh.rank)))


def microbatches(mesh, count):
    apply, params, _, buffers = fshard.from_module(Decoder(SIZE))
    params = fshard.shard(params, mesh)
    step = fshard.jit(fshard.accumulate(fshard.fsdp(lambda p, x: apply(p, buffers, x)[0]), count))
    return seconds(lambda: step.plan(params, batch(SIZE._replace(rows=2 * count), 0, 0)))


def cached_call(mesh, donate):
    """A call on 300 leaves that returns them: the key, the checks, agreement and the results."""
    tree = fshard.shard({f"w{i}": torch.zeros(4, 4) for i in range(300)}, mesh)
    step, times = fshard.jit(lambda tree: tree, donate=donate), []
    for _ in range(200):
        start = time.perf_counter()
        tree = step(tree)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(mesh):
    cold, few, many = (first_call(mesh, layers) for layers in (32, 8, 80))
    one, several = microbatches(mesh, 1), microbatches(mesh, 32)
    return [
        f"Recording and planning a 32-layer Llama, in a fresh process: {cold:.1f} s",
        f"8 layers: {few:.1f} s; 80 layers: {many:.1f} s; ratio {many / few:.1f}",
        f"1 microbatch: {one:.1f} s; 32 microbatches: {several:.1f} s; ratio {several / one:.1f}",
        f"A cached call on 300 leaves: {1000 * cached_call(mesh, ()):.2f} ms",
        f"The same with all of them donated: {1000 * cached_call(mesh, 0):.2f} ms",
    ]


if __name__ == "__main__":
    print("\n".join(fshard.launch(measure, ranks=2, device="cpu")[0]))
